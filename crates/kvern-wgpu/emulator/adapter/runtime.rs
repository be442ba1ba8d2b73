//! The calls into `runtime.cpp`.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;
use std::sync::{LazyLock, Mutex};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::gpu::lock;

/// A kernel's library has these two symbols.
#[derive(Debug, Clone, Copy)]
pub(super) struct Entry {
    pub run: unsafe extern "C" fn(buffers: *const c_void),
    /// The address of two pointers: to the start of its threadgroup variables, and to their end.
    pub memory: usize,
}

type Allocate = unsafe extern "C" fn(usize, *mut *mut u8) -> *mut c_void;
type Release = unsafe extern "C" fn(*mut c_void);
type Dispatch = unsafe extern "C" fn(
    unsafe extern "C" fn(*const c_void),
    *const *mut u8,
    *const [u32; 3],
    u32,
    usize,
) -> *const c_char;

pub(super) fn lanes() -> String {
    std::env::var("KVERN_EMULATOR_LANES").expect("emulator/run sets it")
}

/// Kernels find its functions by name, so it is global, and stays loaded.
pub(super) static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let path = super::folder().expect("the emulator is on").join(format!("runtime{}.so", lanes()));
    // SAFETY: it is our own library, whose initialisers only construct its variables.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) }.expect("emulator/run has built it")
});

/// Zeros, followed by a page that cannot be touched.
#[derive(Debug)]
pub(super) struct Guarded {
    pub start: NonNull<u8>,
    handle: *mut c_void,
}

// SAFETY: it only owns a mapping, which any thread may free.
unsafe impl Send for Guarded {}
// SAFETY: it has no methods that use the memory.
unsafe impl Sync for Guarded {}

impl Guarded {
    pub fn new(bytes: usize) -> Self {
        let mut start = std::ptr::null_mut();
        // SAFETY: the type is that of the function in `runtime.cpp`.
        let handle = unsafe { LIBRARY.get::<Allocate>(b"allocate").unwrap()(bytes, &mut start) };
        Self { start: NonNull::new(start).expect("there is memory"), handle }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: the type is that of the function, and the handle came from `allocate`.
        unsafe { LIBRARY.get::<Release>(b"release").unwrap()(self.handle) }
    }
}

/// Runs a kernel to its end.
///
/// # Safety
///
/// `buffers` must have a pointer for each of its slots, and it must keep inside them.
pub(super) unsafe fn dispatch(
    entry: Entry,
    buffers: &[*mut u8],
    groups: [u32; 3],
    threads: u32,
) -> Result<(), String> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = lock(&ONE_AT_A_TIME);
    // SAFETY: the type is that of the function, no other thread is in it, and what it returns is null
    // or a constant string.
    unsafe {
        let dispatch = LIBRARY.get::<Dispatch>(b"dispatch").unwrap();
        let failure = dispatch(entry.run, buffers.as_ptr(), &groups, threads, entry.memory);
        if failure.is_null() {
            Ok(())
        } else {
            Err(CStr::from_ptr(failure).to_string_lossy().into())
        }
    }
}
