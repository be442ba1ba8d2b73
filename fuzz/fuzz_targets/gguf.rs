#![no_main]

#[path = "../corpus.rs"]
mod corpus;
#[path = "../checks/gguf.rs"]
mod gguf;

const TESTDATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../testdata");

libfuzzer_sys::fuzz_target!(init: corpus::seed(gguf::seeds(TESTDATA.as_ref())), |input: &[u8]| {
    let _ = gguf::check(input);
});
