#![no_main]

#[path = "../corpus.rs"]
mod corpus;
#[path = "../checks/flags.rs"]
mod flags;

libfuzzer_sys::fuzz_target!(init: corpus::seed(flags::seeds()), |input: &[u8]| {
    flags::check(input);
});
