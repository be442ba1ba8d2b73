//! The process's real peak. This test is a program of its own, so that no other adds to it.
#![cfg(target_os = "linux")]

#[allow(dead_code)]
#[path = "suite/support.rs"]
mod support;

use kvern::SessionOptions;

fn peak_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    1024 * line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
}

#[test]
fn a_long_prompt_adds_its_compressed_cache_and_no_expanded_copy() {
    const CONTEXT: usize = 32_768;
    /// An f16 copy of this cache would take 128 MiB, and of one head's keys 8.
    const SLACK: u64 = 6 << 20;

    let mut options = SessionOptions::default();
    (options.context, options.step_tokens) = (Some(CONTEXT), 128);
    // With one layer only the last step attends, which is quick and still reads the whole cache.
    let model = support::wide_cache_model(1);
    let (mut session, sequence) = support::start(&model, support::cpu(), &options);
    let tokens: Vec<_> = (0..CONTEXT as u32).map(|index| index % 317).collect();
    session.feed(sequence, &tokens[..256]).unwrap();

    let before = peak_bytes();
    session.feed(sequence, &tokens[256..CONTEXT - 1]).unwrap();
    session.feed(sequence, &tokens[CONTEXT - 1..]).unwrap();
    let (grown, cache) = (peak_bytes() - before, session.memory().cache);
    assert!((cache / 2..cache + SLACK).contains(&grown), "{grown} bytes for a cache of {cache}");
    assert!(cache < 36 << 20, "{cache}");
}
