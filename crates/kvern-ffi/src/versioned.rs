//! Structs that begin with their size, so that a later release can add fields at their end.
//!
//! A program that was compiled against an earlier header passes fewer bytes than our struct has.
//! Only those are read or written, and the fields that it lacks take their defaults. A struct that
//! is larger than ours is refused, because its further fields may ask for what we would ignore.
//!
//! The functions here have the contract of those in [`crate::arguments`], where a struct's length
//! is the size that it states.

use crate::arguments;
use crate::status::{Failure, KVERN_UNSUPPORTED, Result};

/// A struct of the ABI. To add a field, put it last, and leave no padding before or after it.
///
/// # Safety
///
/// The struct must be `#[repr(C)]` and begin with its size as a `usize`. Its other fields must be
/// numbers or raw pointers, for which any bytes are valid.
pub unsafe trait Versioned: Copy {
    /// Its size in the first release that had it, which never changes.
    const FIRST_SIZE: usize;
}

/// A struct that callers fill in.
pub trait Defaults: Versioned {
    /// What an `_init` function sets, and what the fields that a caller's struct lacks are taken
    /// to be.
    fn defaults() -> Self;
}

/// Checks that some release could have had this size. Every size is a whole number of words, and
/// so cannot end inside a pointer.
fn check_size<T: Versioned>(size: usize, name: &str) -> Result {
    let known = size_of::<T>();
    let sizes = || format!("`{name}` has the size {size}, where this library's has {known}");
    if size > known {
        let message =
            format!("{}: it is not initialised, or its header is of a later release", sizes());
        return Err(Failure::new(KVERN_UNSUPPORTED, message));
    }
    if size < T::FIRST_SIZE || !size.is_multiple_of(size_of::<usize>()) {
        let message =
            format!("{}: call its _init function, or set its `size` to its sizeof", sizes());
        return Err(Failure::invalid(message));
    }
    Ok(())
}

/// The size that a caller's struct states, once it has been checked.
unsafe fn stated_size<T: Versioned>(pointer: *const T, name: &str) -> Result<usize> {
    // SAFETY: every version of the struct begins with this field.
    let size = unsafe { *arguments::handle(pointer.cast::<usize>(), name)? };
    check_size::<T>(size, name)?;
    Ok(size)
}

/// Copies a caller's struct over the defaults.
pub unsafe fn read<T: Defaults>(pointer: *const T, name: &str) -> Result<T> {
    let mut value = T::defaults();
    // SAFETY: the pointer is valid for the size that it states, which is no more than `T`'s, and
    // any bytes make a valid `T`.
    unsafe {
        let size = stated_size(pointer, name)?;
        (&raw mut value).cast::<u8>().copy_from_nonoverlapping(pointer.cast(), size);
    }
    Ok(value)
}

/// Copies a caller's array of structs, which lie as far apart as the first one's size says.
pub unsafe fn read_array<T: Defaults>(start: *const T, count: usize, name: &str) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let mut first_size = None;
    let mut pointer = start;
    for index in 0..count {
        let item_name = format!("{name}[{index}]");
        // SAFETY: all the structs before this one had the same size, so this is where it lies.
        let size = unsafe { stated_size(pointer, &item_name)? };
        let stride = *first_size.get_or_insert(size);
        if size != stride {
            let message =
                format!("`{item_name}` has the size {size}, but `{name}[0]` has {stride}");
            return Err(Failure::invalid(message));
        }
        // SAFETY: as above.
        items.push(unsafe { read(pointer, &item_name)? });
        pointer = pointer.wrapping_byte_add(stride);
    }
    Ok(items)
}

/// The body of an `_init` function, whose struct is valid for `size` bytes but holds nothing yet.
pub unsafe fn initialise<T: Defaults>(pointer: *mut T, size: usize, name: &str) -> Result {
    arguments::check(pointer.cast::<usize>(), 1, name)?;
    check_size::<T>(size, name)?;
    StructOutput { pointer, size }.set(T::defaults())
}

/// Where a struct of results goes. Like [`arguments::Output`], it is checked before the work and
/// written after it.
pub struct StructOutput<T> {
    pointer: *mut T,
    /// The caller's size, which has been checked.
    size: usize,
}

impl<T: Versioned> StructOutput<T> {
    pub unsafe fn new(pointer: *mut T, name: &str) -> Result<Self> {
        // SAFETY: `stated_size` has the same contract.
        let size = unsafe { stated_size(pointer, name)? };
        Ok(Self { pointer, size })
    }

    /// Writes the fields that the caller's struct has. Its `size` stays its own.
    pub fn set(self, value: T) -> Result {
        let Self { pointer, size } = self;
        // SAFETY: its maker vouched for `size` bytes, which are no more than `T`'s, and checked that
        // the pointer is aligned for the `usize` with which they begin.
        unsafe {
            pointer.cast::<u8>().copy_from_nonoverlapping((&raw const value).cast(), size);
            pointer.cast::<usize>().write(size);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;
    use crate::status::{KVERN_INVALID_ARGUMENT, KVERN_OK, KvernStatus, guard, kvern_last_error};

    const WORD: usize = size_of::<usize>();
    /// Lies past the end of a caller's struct, where nothing may be read or written.
    const GUARD: usize = 0xdead;

    /// Its first release ended with `old`.
    #[repr(C)]
    #[derive(Debug, Clone, Copy, PartialEq)]
    struct Grown {
        size: usize,
        old: usize,
        new: usize,
    }

    // SAFETY: it is `#[repr(C)]`, begins with its size, and holds only numbers.
    unsafe impl Versioned for Grown {
        const FIRST_SIZE: usize = 2 * WORD;
    }

    impl Defaults for Grown {
        fn defaults() -> Self {
            Self { size: size_of::<Self>(), old: 1, new: 2 }
        }
    }

    /// The fields after `size` of each struct in `words`, or the status and the message.
    fn fields(words: &[usize], count: usize) -> Result<Vec<[usize; 2]>, (KvernStatus, String)> {
        let mut items = Vec::new();
        let status = guard(|| {
            // SAFETY: each test gives as many words as are read.
            items = unsafe { read_array(words.as_ptr().cast::<Grown>(), count, "items")? };
            Ok(())
        });
        if status == KVERN_OK {
            return Ok(items.iter().map(|item| [item.old, item.new]).collect());
        }
        // SAFETY: the message ends in a NUL, and lives until the next failure.
        let message = unsafe { CStr::from_ptr(kvern_last_error()) };
        Err((status, message.to_string_lossy().into_owned()))
    }

    #[test]
    fn an_array_is_walked_by_its_own_size_and_takes_defaults_for_what_it_lacks() {
        let earlier = [2 * WORD, 10, 2 * WORD, 20, 2 * WORD, 30, GUARD];
        assert_eq!(fields(&earlier, 3), Ok(vec![[10, 2], [20, 2], [30, 2]]));
        let current = [3 * WORD, 10, 11, 3 * WORD, 20, 21];
        assert_eq!(fields(&current, 2), Ok(vec![[10, 11], [20, 21]]));
    }

    #[test]
    fn a_size_that_no_release_so_far_has_had_is_refused() {
        for (words, expected, cause) in [
            ([WORD, 0, 0, 0, 0], KVERN_INVALID_ARGUMENT, "_init"),
            ([2 * WORD + 1, 0, 0, 0, 0], KVERN_INVALID_ARGUMENT, "_init"),
            ([4 * WORD, 0, 0, 0, 0], KVERN_UNSUPPORTED, "later release"),
            ([2 * WORD, 0, 3 * WORD, 0, 0], KVERN_INVALID_ARGUMENT, "but `items[0]` has"),
        ] {
            let (status, message) = fields(&words, 2).unwrap_err();
            assert_eq!(status, expected, "{message}");
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn an_earlier_struct_is_written_up_to_its_end_and_keeps_its_size() {
        let mut words = [0, 0, GUARD];
        // SAFETY: the words are valid for the size that is given.
        let status =
            guard(|| unsafe { initialise::<Grown>(words.as_mut_ptr().cast(), 2 * WORD, "") });
        assert_eq!((status, words), (KVERN_OK, [2 * WORD, 1, GUARD]));

        let result = Grown { size: size_of::<Grown>(), old: 7, new: 8 };
        // SAFETY: the words are valid for the size that they state.
        let status =
            guard(|| unsafe { StructOutput::new(words.as_mut_ptr().cast(), "")? }.set(result));
        assert_eq!((status, words), (KVERN_OK, [2 * WORD, 7, GUARD]));
    }
}
