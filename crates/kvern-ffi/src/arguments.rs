//! From a caller's pointers to Rust's values, with every check that can be made of them.
//!
//! Each `unsafe fn` here needs its pointers to be null or valid, for their lengths, while the
//! result lives. `name` is the argument's name in the header.

use std::ffi::{CStr, c_char};
use std::path::Path;

use crate::status::{Failure, KVERN_BUFFER_TOO_SMALL, Result};

pub fn check<T>(pointer: *const T, length: usize, name: &str) -> Result {
    let fault = if length == 0 {
        return Ok(());
    } else if pointer.is_null() {
        "is null"
    } else if !pointer.is_aligned() {
        "is not aligned for its type"
    } else if std::alloc::Layout::array::<T>(length).is_err() {
        "has a length that no memory could hold"
    } else {
        return Ok(());
    };
    Err(Failure::invalid(format!("`{name}` {fault}")))
}

pub fn callback<F>(function: Option<F>) -> Result<F> {
    function.ok_or_else(|| Failure::invalid("`callback` is null"))
}

/// A flag from a later header is refused, not ignored.
pub fn check_flags(flags: u32, known: u32) -> Result {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(Failure::invalid(format!("this function has no flags {unknown:#x}"))),
    }
}

/// A count for which -1 means none.
pub fn optional_count(count: i64, name: &str) -> Result<Option<u64>> {
    match count {
        ..-1 => Err(Failure::invalid(format!("`{name}` must be -1 or more, not {count}"))),
        _ => Ok(u64::try_from(count).ok()),
    }
}

pub unsafe fn handle<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: it is valid once it is not null.
    check(pointer, 1, name).map(|()| unsafe { &*pointer })
}

/// Drops what [`Output::set_handle`] gave out, if anything.
pub unsafe fn free<T>(pointer: *mut T) -> Result {
    if !pointer.is_null() {
        // SAFETY: it came from `Box::into_raw`, and the caller gives it up.
        drop(unsafe { Box::from_raw(pointer) });
    }
    Ok(())
}

pub unsafe fn slice<'a, T>(pointer: *const T, length: usize, name: &str) -> Result<&'a [T]> {
    check(pointer, length, name)?;
    // SAFETY: it is valid for its length, aligned, not null, and no larger than a slice may be.
    Ok(if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(pointer, length) } })
}

fn utf8<'a>(bytes: &'a [u8], name: &str) -> Result<&'a str> {
    str::from_utf8(bytes).map_err(|error| {
        Failure::invalid(format!("`{name}` is not UTF-8 at byte {}", error.valid_up_to()))
    })
}

pub unsafe fn text<'a>(pointer: *const c_char, length: usize, name: &str) -> Result<&'a str> {
    // SAFETY: `slice` has the same contract.
    utf8(unsafe { slice(pointer.cast(), length, name)? }, name)
}

unsafe fn terminated<'a>(pointer: *const c_char, name: &str) -> Result<&'a [u8]> {
    // SAFETY: it is not null, so it is a string that ends in a NUL.
    check(pointer, 1, name).map(|()| unsafe { CStr::from_ptr(pointer) }.to_bytes())
}

/// Text that ends in a NUL.
pub unsafe fn string<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: `terminated` has the same contract.
    utf8(unsafe { terminated(pointer, name)? }, name)
}

pub unsafe fn path<'a>(pointer: *const c_char) -> Result<&'a Path> {
    // SAFETY: `terminated` has the same contract.
    let bytes = unsafe { terminated(pointer, "path")? };
    #[cfg(unix)]
    let path = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes);
    #[cfg(not(unix))]
    let path = utf8(bytes, "path")?;
    Ok(Path::new(path))
}

/// Where a result goes. It is checked before the work, and written after it. It holds no
/// reference, since the memory may be uninitialised, or be an input too.
pub struct Output<T>(*mut T);

impl<T> Output<T> {
    pub unsafe fn new(pointer: *mut T, name: &str) -> Result<Self> {
        check(pointer, 1, name).map(|()| Self(pointer))
    }

    pub fn set(self, value: T) -> Result {
        // SAFETY: its maker vouched for the pointer, which is aligned and not null.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

impl<T: Send + Sync> Output<*mut T> {
    pub fn set_handle(self, value: T) -> Result {
        self.set(Box::into_raw(Box::new(value)))
    }
}

/// Where a result of any length goes.
pub struct Buffer<T> {
    start: *mut T,
    capacity: usize,
    name: &'static str,
}

impl<T: Copy> Buffer<T> {
    pub unsafe fn new(start: *mut T, capacity: usize, name: &'static str) -> Result<Self> {
        check(start, capacity, name).map(|()| Self { start, capacity, name })
    }

    /// Copies all of `items`, or none.
    pub fn fill(self, items: &[T]) -> Result {
        let (Self { start, capacity, name }, needed) = (self, items.len());
        if needed > capacity {
            let message = format!("`{name}` has room for {capacity}, and {needed} are needed");
            return Err(Failure::new(KVERN_BUFFER_TOO_SMALL, message));
        }
        if needed > 0 {
            // SAFETY: its maker vouched for `capacity` items, and `start` is aligned and not null.
            unsafe { start.copy_from(items.as_ptr(), needed) };
        }
        Ok(())
    }

    /// Reports the length, whether or not the items fit.
    pub fn fill_counted(self, items: &[T], length: Output<usize>) -> Result {
        length.set(items.len())?;
        self.fill(items)
    }
}
