//! The cache takes what the plan says, and nothing else grows with the context.

use kvern::CacheType::*;
use kvern::{SessionOptions, plan};

use crate::support::*;

#[test]
fn the_cache_of_llama_8b_at_8192_tokens_has_its_published_size() {
    let model = wide_cache_model(32);
    for device in devices() {
        for (keys, values, mebibytes) in
            [(F16, F16, 1024), (Tbq4K, Tbq4K, 260), (Tbq4K, Tbq3K, 228)]
        {
            let mut options = options(keys, values);
            options.context = Some(8192);
            let planned = plan(&model, device, &options).unwrap();
            assert_eq!(planned.memory.cache, mebibytes << 20);
            assert_eq!(planned.bits_per_value, mebibytes as f64 / 64.0);

            let (mut session, sequence) = start(&model, device, &options);
            assert_eq!(session.memory().cache, 0, "nothing is allocated ahead");
            session.reserve(sequence, 8192).unwrap();
            assert_eq!(session.memory().cache, mebibytes << 20);
        }
    }
}

#[test]
fn a_full_context_takes_what_was_planned() {
    let (model, (tokens, _)) = (tiny_model(), expected());
    for device in devices() {
        let mut options = SessionOptions::default();
        options.context = Some(tokens.len());
        let planned = plan(&model, device, &options).unwrap();
        let (mut session, sequence) = start(&model, device, &options);
        session.feed(sequence, &tokens).unwrap();
        let found = session.memory();
        assert_eq!(found.cache, planned.memory.cache);
        assert!(found.scratch <= planned.memory.scratch, "{found:?} and {planned:?}");
        assert!(planned.bits_per_value > planned.page_bits_per_value);
    }
}

#[test]
fn the_longest_context_is_the_last_that_fits() {
    let model = wide_cache_model(32);
    let mut options = SessionOptions::default();
    let longest = plan(&model, cpu(), &options).unwrap().longest_context;
    assert_eq!(longest.is_some(), cpu().info().memory_bytes.is_some());
    if let Some((longest, size)) = longest.zip(cpu().info().memory_bytes) {
        let mut total = |context| {
            options.context = Some(context);
            let memory = plan(&model, cpu(), &options).unwrap().memory;
            memory.weights + memory.cache + memory.scratch
        };
        assert!(total(longest) <= size && total(longest + 1) > size);
    }
}

#[test]
fn the_cache_grows_in_small_steps_and_never_past_the_context() {
    let mut options = options(F16, F16);
    options.context = Some(100 * 128);
    let (mut session, sequence) = start(&tiny_model(), cpu(), &options);
    let page_bytes = 2 * 128 * 2 * 128 * 2; // layers, tokens, sides, values, bytes
    let mut sizes = Vec::new();
    for needed in 1..=100 {
        session.reserve(sequence, needed * 128).unwrap();
        let pages = session.memory().cache as usize / page_bytes;
        assert!((needed..=(needed + needed / 8).min(100)).contains(&pages), "{pages} for {needed}");
        sizes.push(pages);
    }
    sizes.dedup();
    assert!(sizes.len() < 40, "{sizes:?}");
}

#[test]
fn scratch_does_not_grow_with_the_prompt() {
    let mut options = SessionOptions::default();
    (options.context, options.step_tokens) = (Some(8192), 128);
    let mut model = tiny_model();
    model.layers.truncate(1);
    for device in devices() {
        let (mut session, sequence) = start(&model, device, &options);
        session.feed(sequence, &[5; 128]).unwrap();
        let early = session.memory();
        session.feed(sequence, affordable(device, &[5; 8000], &[5; 1000])).unwrap();
        let late = session.memory();
        // Page tables do grow, by four bytes a page.
        assert!(late.scratch <= early.scratch + 4096, "{early:?}, then {late:?}");
        assert!(late.cache > early.cache);
    }
}
