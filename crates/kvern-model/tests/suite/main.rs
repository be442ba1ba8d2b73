//! Tests through the public API. They are one binary, so that the crate is linked once.

mod chat;
mod experts;
mod families;
#[path = "../../../../fuzz/checks/gguf.rs"]
mod fuzz_check;
mod gguf_files;
mod gguf_writer;
mod hf_files;
mod hostile_templates;
mod llama_cpp_vocabularies;
mod qwen4;
mod rope;
mod support;
mod tiny_llama;
mod tokenizer;
