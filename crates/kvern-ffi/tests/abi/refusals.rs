//! Arguments that are null, out of range or from another version.

use std::ffi::{c_char, c_void};
use std::ptr::{from_mut, null, null_mut};

use kvern_ffi::*;

use crate::support::*;

/// Calls a function once for each named argument, with null in its place. Those in brackets stay.
macro_rules! assert_refuses_null {
    ($function:ident($($([$plain:expr])? $($name:ident = $value:expr)?),+)) => {
        for nulled in [$($(stringify!($name),)?)+] {
            let status = unsafe {
                $function($($($plain)? $(null_if(nulled == stringify!($name), $value))?),+)
            };
            fails(status, KVERN_INVALID_ARGUMENT, "is null");
            assert!(string(kvern_last_error()).contains(nulled), "{}", stringify!($function));
        }
    };
}

/// For raw pointers and optional functions, whose null is all zeros.
unsafe fn null_if<T>(is_nulled: bool, value: T) -> T {
    if is_nulled { unsafe { std::mem::zeroed() } } else { value }
}

unsafe extern "C" fn ignore_text(_: *mut c_void, _: *const c_char, _: usize) -> i32 {
    0
}

unsafe extern "C" fn ignore_case(
    _: *mut c_void,
    _: *const c_char,
    _: i32,
    _: *const c_char,
) -> i32 {
    0
}

#[test]
fn every_null_argument_is_named() {
    let (model, device, session) = (model(), cpu(), session());
    let (text, ty, tokens) = (c"cpu".as_ptr(), c"f32".as_ptr(), [30u32].as_ptr());
    let (messages, layout, sampling) = (message(c"user", "Hi"), session_options(), greedy(1));
    let (on_case, on_text): (KvernCaseCallback, KvernTextCallback) =
        (Some(ignore_case), Some(ignore_text));
    // Room for any output but a struct.
    let mut room = [0u64; 64];
    let room = room.as_mut_ptr();

    assert_refuses_null!(kvern_list_devices(callback = None, [null_mut()]));
    assert_refuses_null!(kvern_device_open(name = text, [1], device = room.cast()));
    assert_refuses_null!(kvern_device_info(device = device.0, info = from_mut(&mut blank())));
    assert_refuses_null!(kvern_ops_test(
        device = device.0,
        filter = text,
        callback = on_case,
        [null_mut()]
    ));
    assert_refuses_null!(kvern_model_open(path = text, model = room.cast()));
    assert_refuses_null!(kvern_tokenize(
        model = model.0,
        text = text,
        [3],
        [0],
        tokens = room.cast(),
        [64],
        length = from_mut(&mut 0)
    ));
    assert_refuses_null!(kvern_detokenize(
        model = model.0,
        tokens = tokens,
        [1],
        text = room.cast(),
        [64],
        length = from_mut(&mut 0)
    ));
    assert_refuses_null!(kvern_chat_tokenize(
        model = model.0,
        messages = &raw const messages,
        [1],
        [0],
        tokens = room.cast(),
        [64],
        length = from_mut(&mut 0)
    ));
    assert_refuses_null!(kvern_chat_render(
        model = model.0,
        messages = &raw const messages,
        [1],
        [0],
        text = room.cast(),
        [64],
        length = from_mut(&mut 0)
    ));
    assert_refuses_null!(kvern_session_options_init(options = room.cast(), [layout.size]));
    assert_refuses_null!(kvern_generate_options_init(options = room.cast(), [sampling.size]));
    assert_refuses_null!(kvern_session_new(
        model = model.0,
        device = device.0,
        options = &raw const layout,
        session = room.cast()
    ));
    assert_refuses_null!(kvern_session_info(session = session.0, info = from_mut(&mut blank())));
    assert_refuses_null!(kvern_session_save(
        session = session.0,
        path = text,
        saved = from_mut(&mut blank())
    ));
    assert_refuses_null!(kvern_session_restore(
        session = session.0,
        path = text,
        saved = from_mut(&mut blank())
    ));
    assert_refuses_null!(kvern_generate(
        session = session.0,
        prompt = tokens,
        [1],
        options = &raw const sampling,
        callback = on_text,
        [null_mut()],
        summary = from_mut(&mut blank())
    ));
    assert_refuses_null!(kvern_row_bytes(cache_type = ty, [1], byte_count = from_mut(&mut 0)));
    assert_refuses_null!(kvern_encode_row(
        cache_type = ty,
        values = tokens.cast(),
        [1],
        bytes = room.cast(),
        [4]
    ));
    assert_refuses_null!(kvern_decode_row(
        cache_type = ty,
        bytes = tokens.cast(),
        [4],
        [0],
        values = room.cast(),
        [1]
    ));
}

#[test]
fn freeing_null_does_nothing() {
    ok(unsafe { kvern_session_free(null_mut()) });
    ok(unsafe { kvern_model_free(null_mut()) });
    ok(unsafe { kvern_device_free(null_mut()) });
}

#[test]
fn what_cannot_be_opened_is_named_and_gives_no_handle() {
    let (mut model, mut device) = (null_mut(), null_mut());
    let mut open_model = |path| unsafe { kvern_model_open(path, &mut model) };
    fails(open_model(c"missing.gguf".as_ptr()), KVERN_MODEL_ERROR, "missing.gguf");
    fails(open_model(c"Cargo.toml".as_ptr()), KVERN_MODEL_ERROR, "Cargo.toml");
    let mut open_device = |name, threads| unsafe { kvern_device_open(name, threads, &mut device) };
    fails(open_device(c"Glide0".as_ptr(), 0), KVERN_DEVICE_ERROR, "Glide0");
    fails(open_device(c"cpu".as_ptr(), usize::MAX), KVERN_INVALID_ARGUMENT, "threads");
    fails(open_device(c"c\xffpu".as_ptr(), 0), KVERN_INVALID_ARGUMENT, "not UTF-8 at byte 1");
    assert!(model.is_null() && device.is_null());
}

#[test]
fn bad_session_options_are_named() {
    let (model, device, good) = (model(), cpu(), session_options());
    let load = |options| unsafe { kvern_session_new(model.0, device.0, &options, &mut null_mut()) };
    for (options, cause) in [
        (KvernSessionOptions { size: 0, ..good }, "_init"),
        (KvernSessionOptions { key_type: null(), ..good }, "`options.key_type` is null"),
        (KvernSessionOptions { value_type: c"kv9".as_ptr(), ..good }, "kv9"),
        (KvernSessionOptions { context: usize::MAX, ..good }, "context"),
        (KvernSessionOptions { step_tokens: 0, ..good }, "step"),
        (KvernSessionOptions { gpu_layers: -2, ..good }, "gpu_layers"),
    ] {
        fails(load(options), KVERN_INVALID_ARGUMENT, cause);
    }
    let huge = KvernSessionOptions { step_tokens: usize::MAX, ..good };
    fails(load(huge), KVERN_OUT_OF_MEMORY, "too large");
    fails(load(KvernSessionOptions { size: good.size + 8, ..good }), KVERN_UNSUPPORTED, "later");
}

#[test]
fn bad_prompts_and_sampling_options_are_named() {
    let (session, good) = (session(), greedy(1));
    for (prompt, options, cause) in [
        (&[][..], good, "empty"),
        (&[30, 9999], good, "9999"),
        (&[30], KvernGenerateOptions { flags: 6, ..good }, "flags 0x6"),
        (&[30], KvernGenerateOptions { max_tokens: -2, ..good }, "max_tokens"),
        (&[30], KvernGenerateOptions { seed: -2, ..good }, "seed"),
        (&[30], KvernGenerateOptions { temperature: f32::NAN, ..good }, "temperature"),
    ] {
        fails(stream(session.0, prompt, options, &mut |_| true).0, KVERN_INVALID_ARGUMENT, cause);
    }
    assert_eq!(generate(&session, &[30], good).1.prompt_tokens, 1);
}

#[test]
fn bad_text_tokens_and_sizes_are_named() {
    let (model, invalid) = (model(), KVERN_INVALID_ARGUMENT);
    let tokenize = |text: &[u8], length, flags| unsafe {
        kvern_tokenize(model.0, text.as_ptr().cast(), length, flags, null_mut(), 0, &mut 0)
    };
    fails(tokenize(b"ab\xc3", 3, 0), invalid, "`text` is not UTF-8 at byte 2");
    fails(tokenize(b"ab", usize::MAX, 0), invalid, "`text` has a length");
    fails(tokenize(b"ab", 2, 4), invalid, "flags 0x4");
    fails(unsafe { kvern_detokenize(model.0, &9999, 1, null_mut(), 0, &mut 0) }, invalid, "9999");
    fails(unsafe { kvern_row_bytes(c"f32".as_ptr(), usize::MAX, &mut 0) }, invalid, "no memory");

    let mut info = KvernDeviceInfo { size: 0, ..blank() };
    fails(unsafe { kvern_device_info(cpu().0, &mut info) }, invalid, "`info` has the size 0");
    assert!(info.name.is_null());
}

#[test]
fn each_thread_keeps_its_own_last_error_through_later_successes() {
    fails(unsafe { kvern_model_open(null(), &mut null_mut()) }, KVERN_INVALID_ARGUMENT, "`path`");
    let elsewhere = std::thread::spawn(|| {
        assert_eq!(string(kvern_last_error()), "");
        fails(unsafe { kvern_row_bytes(null(), 1, &mut 0) }, KVERN_INVALID_ARGUMENT, "cache_type");
    });
    elsewhere.join().unwrap();
    drop(cpu());
    assert_eq!(string(kvern_last_error()), "`path` is null");
}
