//! One file for each command: its flags, and what it prints.

pub mod bench;
pub mod chat;
pub mod completions;
pub mod devices;
pub mod ops;
pub mod perplexity;
pub mod plan;
pub mod report;
pub mod retrieval;
pub mod run;
pub mod serve;
pub mod tokenize;
