//! Rows in the published layouts, with no model and no device.

use std::ffi::c_char;

use kvern::CacheType;

use crate::arguments::{self, Buffer, Output};
use crate::status::{Failure, KVERN_UNSUPPORTED, KvernStatus, Result, guard};

/// For `kvern_decode_row`: apply `q4_polar`'s residual bit, which other types do not have.
pub const KVERN_DECODE_QJL: u32 = 1;

/// `pointer` must be null or a string.
pub(crate) unsafe fn named_type(pointer: *const c_char, name: &str) -> Result<CacheType> {
    // SAFETY: `string` has the same contract.
    let parsed = unsafe { arguments::string(pointer, name)? }.parse();
    parsed.map_err(|error| Failure::invalid(format!("`{name}`: {error}")))
}

fn row_bytes(ty: CacheType, width: usize) -> Result<usize> {
    ty.row_bytes(width).ok_or_else(|| match ty.is_sealed() {
        true => Failure::new(KVERN_UNSUPPORTED, format!("{ty} codes whole pages, not single rows")),
        false => Failure::invalid(format!("no memory could hold a row of {width} values")),
    })
}

/// The library makes the same check, but only after this crate has allocated for the row.
fn check_row(ty: CacheType, width: usize, byte_count: usize) -> Result {
    match row_bytes(ty, width)? {
        expected if expected == byte_count => Ok(()),
        expected => Err(Failure::invalid(format!(
            "a {ty} row of {width} values takes {expected} bytes, not {byte_count}"
        ))),
    }
}

/// The size of a row of `width` values, padded to whole blocks, in a cache type such as "tbq4_0".
/// "kv6", "kv4", "kv3" and "kv2" code whole pages, and give `KVERN_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_row_bytes(
    cache_type: *const c_char,
    width: usize,
    byte_count: *mut usize,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (ty, output) = unsafe {
            (named_type(cache_type, "cache_type")?, Output::new(byte_count, "byte_count")?)
        };
        output.set(row_bytes(ty, width)?)
    })
}

/// Encodes `width` values. `byte_count` must be what `kvern_row_bytes` gives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_encode_row(
    cache_type: *const c_char,
    values: *const f32,
    width: usize,
    bytes: *mut u8,
    byte_count: usize,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (ty, values, output) = unsafe {
            (
                named_type(cache_type, "cache_type")?,
                arguments::slice(values, width, "values")?,
                Buffer::new(bytes, byte_count, "bytes")?,
            )
        };
        check_row(ty, width, byte_count)?;
        let mut row = vec![0; byte_count];
        ty.encode_row(values, &mut row)?;
        output.fill(&row)
    })
}

/// Decodes `width` values. `byte_count` must be what `kvern_row_bytes` gives, and `flags` is 0 or
/// `KVERN_DECODE_QJL`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_decode_row(
    cache_type: *const c_char,
    bytes: *const u8,
    byte_count: usize,
    flags: u32,
    values: *mut f32,
    width: usize,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (ty, bytes, output) = unsafe {
            (
                named_type(cache_type, "cache_type")?,
                arguments::slice(bytes, byte_count, "bytes")?,
                Buffer::new(values, width, "values")?,
            )
        };
        arguments::check_flags(flags, KVERN_DECODE_QJL)?;
        check_row(ty, width, byte_count)?;
        let mut row = vec![0.0; width];
        ty.decode_row(bytes, &mut row, flags & KVERN_DECODE_QJL != 0)?;
        output.fill(&row)
    })
}
