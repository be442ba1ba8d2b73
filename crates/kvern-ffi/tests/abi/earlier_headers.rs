//! Programs whose structs are smaller than today's.

use std::ffi::c_char;
use std::ptr::null_mut;

use kvern_ffi::*;

use crate::support::*;

/// `KvernSessionOptions` as the first release had it, and then whatever follows it in memory.
#[repr(C)]
#[derive(Clone, Copy)]
struct FirstSessionOptions {
    size: usize,
    key_type: *const c_char,
    value_type: *const c_char,
    context: usize,
    step_tokens: usize,
    gpu_layers: i64,
    neighbour: usize,
}

#[test]
fn the_first_releases_session_options_still_work() {
    let size = std::mem::offset_of!(FirstSessionOptions, neighbour);
    assert!(size < size_of::<KvernSessionOptions>());
    let mut options = FirstSessionOptions { neighbour: 77, ..blank() };
    ok(unsafe { kvern_session_options_init((&raw mut options).cast(), size) });
    assert_eq!((options.size, options.gpu_layers, options.neighbour), (size, -1, 77));

    options.context = 300;
    let mut session = null_mut();
    ok(unsafe { kvern_session_new(model().0, cpu().0, (&raw const options).cast(), &mut session) });
    let mut info = blank();
    ok(unsafe { kvern_session_info(session, &mut info) });
    assert_eq!(info.context, 300);
    ok(unsafe { kvern_session_free(session) });
}
