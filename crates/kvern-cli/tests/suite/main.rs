//! The `kvern` command, run as its users run it.

mod completions;
mod cuda;
mod errors;
mod fuzz_seeds;
mod generate;
mod hub;
mod measure;
mod mock_hub;
mod ops;
mod rope;
mod support;
