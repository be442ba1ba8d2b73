//! kvern's C ABI. `include/kvern.h` is written from this crate, and `docs/embedding.md` shows it in use.
//!
//! # Safety
//!
//! Every function has the same contract, which the top of the header states: a pointer is null or
//! valid for its length, and a handle came from this library and has not been freed.

#![expect(clippy::missing_safety_doc, reason = "the contract above is that of every function")]

mod arguments;
mod codec;
mod device;
mod generate;
mod model;
mod ops_test;
mod session;
mod status;
mod versioned;

use std::ffi::c_char;

pub use codec::*;
pub use device::*;
pub use generate::*;
pub use model::*;
pub use ops_test::*;
pub use session::*;
pub use status::*;

/// The ABI that this header describes. Within one version, functions, fields, flags and statuses
/// are only ever added.
pub const KVERN_ABI_VERSION: u32 = 1;

/// The library's `KVERN_ABI_VERSION`. Check that it is your header's.
#[unsafe(no_mangle)]
pub extern "C" fn kvern_abi_version() -> u32 {
    KVERN_ABI_VERSION
}

/// The library's release, such as "0.1.0". The string lives for ever.
#[unsafe(no_mangle)]
pub extern "C" fn kvern_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
