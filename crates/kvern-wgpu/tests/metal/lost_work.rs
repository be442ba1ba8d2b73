//! Command buffers that fail in silence.

use kvern::{CacheType, Error, Input, Result, ops};
use kvern_wgpu::emulator::{command_buffers, lose_command_buffers};

use crate::{generator, metal, prompt, session, text};

#[track_caller]
fn assert_interrupted<T: std::fmt::Debug>(outcome: Result<T>, lost: u64) {
    let is_interrupted = matches!(outcome, Err(Error::Backend(ops::Error::Interrupted(_))));
    assert!(is_interrupted, "without command buffer {lost}: {outcome:?}");
}

/// The steps fill a page, seal it, and grow the cache. One model has recurrent states too.
#[test]
#[ignore = "needs the Metal emulator"]
fn a_step_that_loses_any_command_buffer_fails_and_changes_nothing() -> Result<()> {
    let (device, tokens) = (metal(), prompt(131));
    for family in ["qwen3", "qwen35"] {
        let mut plain = session(family, &device, CacheType::Kv4)?;
        let mut troubled = session(family, &device, CacheType::Kv4)?;
        let (sequence, troubled_sequence) = (plain.add_sequence()?, troubled.add_sequence()?);
        for range in [0..126, 126..127, 127..128, 128..131] {
            let before = command_buffers();
            plain.step(&[Input::new(sequence, &tokens[range.clone()], 1)])?;
            assert!(command_buffers() - before >= 3, "a step takes several");

            let input = [Input::new(troubled_sequence, &tokens[range.clone()], 1)];
            for lost in 0.. {
                let before = command_buffers();
                lose_command_buffers(lost..lost + 1);
                let outcome = troubled.step(&input);
                lose_command_buffers(0..0);
                if command_buffers() - before <= lost {
                    outcome?;
                    break;
                }
                assert_interrupted(outcome, lost);
                assert_eq!(troubled.tokens(troubled_sequence)?, &tokens[..range.start]);
            }
            assert!(troubled.logits().eq(plain.logits()), "{family}, tokens {range:?}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs the Metal emulator"]
fn a_load_that_loses_any_command_buffer_fails() -> Result<()> {
    let before = command_buffers();
    session("qwen3", &metal(), CacheType::Kv4)?;
    let (device, count) = (metal(), command_buffers() - before);
    let failures = (0..count).filter(|&lost| {
        let before = command_buffers();
        lose_command_buffers(lost..lost + 1);
        let outcome = session("qwen3", &device, CacheType::Kv4);
        let is_lost = command_buffers() - before > lost;
        is_lost.then(|| assert_interrupted(outcome, lost)).is_some()
    });
    assert!(failures.count() > 4);
    Ok(())
}

#[test]
#[ignore = "needs the Metal emulator"]
fn an_app_goes_on_after_it_has_been_in_the_background() -> Result<()> {
    let device = metal();
    let expected = text(&mut generator("qwen3", &device, CacheType::Kv4)?)?;
    let mut generator = generator("qwen3", &device, CacheType::Kv4)?;
    // It leaves in the middle of the answer, and tries again too early.
    lose_command_buffers(15..u64::MAX);
    assert_interrupted(text(&mut generator), 15);
    assert_interrupted(text(&mut generator), 15);
    lose_command_buffers(0..0);

    let mut again = generator.complete(&prompt(122), Some(1))?;
    while again.next_text()?.is_some() {}
    assert_eq!(again.summary().reused_tokens, 121);
    drop(again);
    assert_eq!(text(&mut generator)?, expected);
    Ok(())
}
