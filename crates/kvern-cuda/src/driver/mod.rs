//! The CUDA driver, behind types that free what they own. Nothing else calls it.

mod bulk;
mod card;
mod memory;
mod module;
mod stream;

use std::ffi::CStr;
use std::mem::MaybeUninit;

use cudarc::driver::sys::{self, CUresult};
use kvern_ops::{Error, Result};

pub(crate) use self::bulk::Bulk;
pub(crate) use self::card::{Context, Traits, cards};
pub(crate) use self::memory::{Allocation, Mapping, Pinned, Rows};
pub(crate) use self::module::Module;
pub(crate) use self::stream::{Event, Graph, Stream};

/// Turns a status into an error that says what was being done.
fn check(doing: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver gives a static string, or leaves the pointer null.
    let text = unsafe {
        sys::cuGetErrorString(status, &mut text);
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
    };
    let message = format!("CUDA failed {doing}: {} ({})", text.unwrap_or_default(), status as u32);
    Err(match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory(message),
        _ => Error::Device(message),
    })
}

/// What a call of the driver writes through its pointer.
///
/// # Safety
///
/// `call` must write a valid value when it succeeds.
unsafe fn fetch<T>(doing: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    check(doing, call(value.as_mut_ptr()))?;
    // SAFETY: the call succeeded.
    Ok(unsafe { value.assume_init() })
}
