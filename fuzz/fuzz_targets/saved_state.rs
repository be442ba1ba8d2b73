#![no_main]

#[path = "../corpus.rs"]
mod corpus;
#[path = "../checks/saved_state.rs"]
mod saved_state;

const TESTDATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../testdata");

libfuzzer_sys::fuzz_target!(init: corpus::seed(saved_state::seeds(TESTDATA.as_ref())), |input: &[u8]| {
    saved_state::check(TESTDATA.as_ref(), input);
});
