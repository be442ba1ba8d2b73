//! Generating, cancelling, threads, and saved state.

use std::thread;

use kvern::{CacheType, Device, DeviceChoice, Generator, ModelFiles};
use kvern::{Sampler, SamplerOptions, Session, SessionOptions};
use kvern_ffi::*;

use crate::support::*;

fn info(session: &Handle<KvernSession>) -> KvernSessionInfo {
    let mut info = blank();
    ok(unsafe { kvern_session_info(session.0, &mut info) });
    info
}

#[test]
fn the_options_give_the_text_that_they_give_in_the_library() -> kvern::Result<()> {
    let (key_type, value_type) = (c"q8_0".as_ptr(), c"kv3".as_ptr());
    let session = session_with(KvernSessionOptions { key_type, value_type, ..session_options() });
    let options = KvernGenerateOptions {
        seed: 11,
        temperature: 1.5,
        top_k: 30,
        top_p: 0.8,
        min_p: 0.1,
        repeat_penalty: 1.3,
        repeat_last_n: 20,
        flags: KVERN_GENERATE_CONTINUATION,
        ..sampling(24)
    };
    let (text, summary) = generate(&session, &prompt(150), options);

    let (mut layout, mut draws) = (SessionOptions::default(), SamplerOptions::default());
    (layout.key_type, layout.value_type) = (CacheType::Q8_0, CacheType::Kv3);
    (draws.seed, draws.temperature, draws.top_k, draws.top_p) = (Some(11), 1.5, 30, 0.8);
    (draws.min_p, draws.repeat_penalty, draws.repeat_last_n) = (0.1, 1.3, 20);
    let (files, device) =
        (ModelFiles::open(TINY_LLAMA)?, Device::open(&DeviceChoice::Cpu, Some(2))?);
    let direct = Session::new(&files.model()?, &device, &layout)?;
    let mut generator = Generator::new(direct, files.tokenizer()?, Sampler::new(draws)?)?;
    let (mut generation, mut expected) =
        (generator.complete(&prompt(150), Some(24))?, String::new());
    while let Some(piece) = generation.next_text()? {
        expected.push_str(piece);
    }

    assert_eq!(text, expected);
    assert_eq!((summary.prompt_tokens, summary.generated_tokens), (150, 24));
    assert_eq!((summary.stop, summary.seed), (KVERN_STOP_MAX_TOKENS, 11));
    let info = info(&session);
    assert_eq!((info.context, info.layers, info.gpu_layers), (1024, 3, 0));
    assert_eq!(info.cache_bytes, generator.session().memory().cache);
    Ok(())
}

#[test]
fn the_reported_seed_repeats_a_text() {
    let (text, summary) = generate(&session(), &prompt(5), sampling(16));
    let again = KvernGenerateOptions { seed: summary.seed, ..sampling(16) };
    assert_eq!(generate(&session(), &prompt(5), again).0, text);
}

#[test]
fn a_cancelled_text_stops_at_once_and_leaves_the_session_whole() {
    let (cancelled, mut calls) = (session(), 0);
    let (status, summary) = stream(cancelled.0, &prompt(9), greedy(-1), &mut |_| {
        calls += 1;
        calls == 3
    });
    ok(status);
    assert_eq!((calls, summary.generated_tokens, summary.stop), (3, 3, KVERN_STOP_CANCELLED));

    let (text, summary) = generate(&cancelled, &prompt(9), greedy(8));
    assert_eq!((text, summary.reused_tokens), (generate(&session(), &prompt(9), greedy(8)).0, 8));
}

#[test]
fn a_full_context_refuses_a_prompt_and_ends_a_text() {
    let session = session_with(KvernSessionOptions { context: 12, ..session_options() });
    fails(
        stream(session.0, &prompt(13), greedy(1), &mut |_| true).0,
        KVERN_CONTEXT_FULL,
        "13 tokens",
    );
    assert_eq!(generate(&session, &prompt(10), greedy(-1)).1.stop, KVERN_STOP_CONTEXT_FULL);
}

#[test]
fn a_session_in_a_call_refuses_its_callback_and_other_threads() {
    let (busy, other, mut statuses) = (session(), session(), Vec::new());
    let folder = tempfile::tempdir().unwrap();
    let path = c_path(folder.path().join("state"));
    let read_info = |session: &Handle<_>| unsafe { kvern_session_info(session.0, &mut blank()) };
    let (status, _) = stream(busy.0, &prompt(4), greedy(1), &mut |_| {
        statuses = vec![
            stream(other.0, &prompt(4), greedy(1), &mut |_| true).0,
            stream(busy.0, &prompt(4), greedy(1), &mut |_| true).0,
            thread::scope(|scope| scope.spawn(|| read_info(&busy)).join().unwrap()),
            unsafe { kvern_session_save(busy.0, path.as_ptr(), &mut blank()) },
            unsafe { kvern_session_restore(busy.0, path.as_ptr(), &mut blank()) },
            unsafe { kvern_session_free(busy.0) },
        ];
        false
    });
    ok(status);
    assert_eq!((statuses[0], &statuses[1..]), (KVERN_OK, &[KVERN_BUSY; 5][..]));
    ok(read_info(&busy));
}

#[test]
fn sessions_of_one_model_and_device_run_at_once_on_small_stacks() {
    /// What Apple's systems give every thread but the first.
    const STACK_BYTES: usize = 512 << 10;
    let handles = (model(), cpu());
    let run = || {
        let ((model, device), mut session) = (&handles, std::ptr::null_mut());
        ok(unsafe { kvern_session_new(model.0, device.0, &session_options(), &mut session) });
        let mut whole = String::new();
        let (status, _) = stream(session, &prompt(140), greedy(8), &mut |text| {
            whole.push_str(text);
            false
        });
        ok(status);
        ok(unsafe { kvern_session_free(session) });
        whole
    };
    let expected = run();
    thread::scope(|scope| {
        let spawn = |()| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run);
        for worker in [(); 3].map(spawn) {
            assert_eq!(worker.unwrap().join().unwrap(), expected);
        }
    });
}

#[test]
fn a_restored_session_goes_on_as_the_saved_one_does() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("state");
    let (path, first, second) = (c_path(&file), session(), session());
    let restore = |session: &Handle<_>, info: &mut KvernSavedInfo| unsafe {
        kvern_session_restore(session.0, path.as_ptr(), info)
    };
    fails(restore(&second, &mut blank()), KVERN_STATE_ERROR, "state");

    generate(&first, &prompt(200), greedy(0));
    let (mut saved, mut restored): (KvernSavedInfo, KvernSavedInfo) = (blank(), blank());
    ok(unsafe { kvern_session_save(first.0, path.as_ptr(), &mut saved) });
    ok(restore(&second, &mut restored));
    assert_eq!((saved.tokens, saved.bytes), (200, file.metadata().unwrap().len()));
    assert_eq!((restored.tokens, restored.bytes), (saved.tokens, saved.bytes));

    let (text, summary) = generate(&second, &prompt(210), greedy(8));
    assert_eq!((text, summary.reused_tokens), (generate(&first, &prompt(210), greedy(8)).0, 200));

    let other =
        session_with(KvernSessionOptions { key_type: c"f16".as_ptr(), ..session_options() });
    fails(restore(&other, &mut blank()), KVERN_STATE_ERROR, "f16");
}

#[test]
fn a_cancelled_prompt_gives_no_text_and_what_was_computed_is_reused() {
    unsafe extern "C" fn cancel_midway(_: *mut std::ffi::c_void, done: usize, total: usize) -> i32 {
        (done > 0 && done < total).into()
    }
    let (session, prompt) = (session(), prompt(700));
    let options = KvernGenerateOptions { on_progress: Some(cancel_midway), ..greedy(4) };
    let (text, summary) = generate(&session, &prompt, options);
    assert_eq!((&*text, summary.stop, summary.prompt_tokens), ("", KVERN_STOP_CANCELLED, 700));
    let (_, summary) = generate(&session, &prompt, greedy(4));
    assert_eq!((summary.reused_tokens, summary.generated_tokens), (512, 4));
}
