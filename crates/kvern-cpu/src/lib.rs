//! kvern's CPU backend: AVX-512, AVX2 and NEON kernels, with their extensions, on a thread pool.
//!
//! Each kernel is written once, over vectors of any width, and compiled for every instruction
//! set. [`Level`] picks among them at run time.

// Kernels index several fixed-size arrays of registers by one counter, which reads best as is.
#![allow(clippy::needless_range_loop)]

mod activation;
mod arena;
mod backend;
mod cache;
mod convert;
mod experts;
mod indexer;
mod isa;
mod level;
mod machine;
mod matmul;
mod ngrams;
mod pool;
mod recurrent;
mod rotate;
mod rounding;
mod rows;
mod step;
mod streams;
mod team;
mod tile;
mod top_k;
mod vector;

pub use backend::{CpuBackend, default_threads};
pub use level::Level;
