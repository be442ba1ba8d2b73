//! Handles that free themselves, and calls that take closures.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::zeroed;
use std::ptr::null_mut;

use kvern_ffi::*;

pub const TINY_LLAMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/tiny-llama/hf");

pub fn string(pointer: *const c_char) -> String {
    unsafe { CStr::from_ptr(pointer) }.to_str().unwrap().to_owned()
}

pub fn c_path(path: impl AsRef<std::path::Path>) -> CString {
    CString::new(path.as_ref().as_os_str().as_encoded_bytes()).unwrap()
}

#[track_caller]
pub fn ok(status: KvernStatus) {
    assert_eq!(status, KVERN_OK, "{}", string(kvern_last_error()));
}

#[track_caller]
pub fn fails(status: KvernStatus, expected: KvernStatus, cause: &str) {
    let message = string(kvern_last_error());
    assert_eq!(status, expected, "{message}");
    assert!(message.contains(cause), "{message}");
}

/// One of the ABI's structs, as C's `{.size = sizeof(T)}` makes it.
pub fn blank<T: Copy>() -> T {
    let mut value = unsafe { zeroed::<T>() };
    unsafe { (&raw mut value).cast::<usize>().write(size_of::<T>()) };
    value
}

pub fn message(role: &'static CStr, content: &'static (impl AsRef<[u8]> + ?Sized)) -> KvernMessage {
    let content = content.as_ref();
    let (role, content_length) = (role.as_ptr(), content.len());
    KvernMessage { role, content: content.as_ptr().cast(), content_length, ..blank() }
}

/// Asks for the length, and then for the items.
#[track_caller]
pub fn collect<T: Default + Clone>(
    call: impl Fn(*mut T, usize, *mut usize) -> KvernStatus,
) -> Vec<T> {
    let mut length = usize::MAX;
    let status = call(null_mut(), 0, &raw mut length);
    assert_eq!(status, if length == 0 { KVERN_OK } else { KVERN_BUFFER_TOO_SMALL });
    let mut items = vec![T::default(); length];
    ok(call(items.as_mut_ptr(), items.len(), &raw mut length));
    assert_eq!(length, items.len());
    items
}

pub struct Handle<T>(pub *mut T, unsafe extern "C" fn(*mut T) -> KvernStatus);

unsafe impl<T> Send for Handle<T> {}
unsafe impl<T> Sync for Handle<T> {}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        ok(unsafe { self.1(self.0) });
    }
}

pub fn model_at(path: impl AsRef<std::path::Path>) -> Handle<KvernModel> {
    let mut model = null_mut();
    ok(unsafe { kvern_model_open(c_path(path).as_ptr(), &mut model) });
    Handle(model, kvern_model_free)
}

pub fn model() -> Handle<KvernModel> {
    model_at(TINY_LLAMA)
}

pub fn cpu() -> Handle<KvernDevice> {
    let mut device = null_mut();
    ok(unsafe { kvern_device_open(c"cpu".as_ptr(), 2, &mut device) });
    Handle(device, kvern_device_free)
}

pub fn session_options() -> KvernSessionOptions {
    let mut options = blank();
    ok(unsafe { kvern_session_options_init(&mut options, size_of::<KvernSessionOptions>()) });
    options
}

/// Its model and its device are freed before it is used.
pub fn session_with(options: KvernSessionOptions) -> Handle<KvernSession> {
    let mut session = null_mut();
    ok(unsafe { kvern_session_new(model().0, cpu().0, &options, &mut session) });
    Handle(session, kvern_session_free)
}

pub fn session() -> Handle<KvernSession> {
    session_with(session_options())
}

pub fn sampling(max_tokens: i64) -> KvernGenerateOptions {
    let mut options = blank();
    ok(unsafe { kvern_generate_options_init(&mut options, size_of::<KvernGenerateOptions>()) });
    KvernGenerateOptions { max_tokens, ..options }
}

pub fn greedy(max_tokens: i64) -> KvernGenerateOptions {
    KvernGenerateOptions { temperature: 0.0, ..sampling(max_tokens) }
}

/// Ordinary tokens of the tiny model.
pub fn prompt(length: u32) -> Vec<u32> {
    (0..length).map(|index| 20 + index * 7 % 250).collect()
}

/// `on_text` returns whether to cancel.
pub fn stream(
    session: *mut KvernSession,
    prompt: &[u32],
    options: KvernGenerateOptions,
    mut on_text: &mut dyn FnMut(&str) -> bool,
) -> (KvernStatus, KvernSummary) {
    unsafe extern "C" fn relay(closure: *mut c_void, text: *const c_char, length: usize) -> i32 {
        let text = str::from_utf8(unsafe { std::slice::from_raw_parts(text.cast(), length) });
        unsafe { (*closure.cast::<&mut dyn FnMut(&str) -> bool>())(text.unwrap()).into() }
    }
    let (mut summary, closure) = (blank(), (&raw mut on_text).cast());
    let (start, length) = (prompt.as_ptr(), prompt.len());
    let status = unsafe {
        kvern_generate(session, start, length, &options, Some(relay), closure, &mut summary)
    };
    (status, summary)
}

#[track_caller]
pub fn generate(
    session: &Handle<KvernSession>,
    prompt: &[u32],
    options: KvernGenerateOptions,
) -> (String, KvernSummary) {
    let mut whole = String::new();
    let (status, summary) = stream(session.0, prompt, options, &mut |text| {
        whole.push_str(text);
        false
    });
    ok(status);
    (whole, summary)
}
