//! A sequence's logits depend on its tokens alone: not on batching, neighbours or its past.

use kvern::CacheType::{self, *};
use kvern::{Device, Error, Input, SequenceId, Session};

use crate::support::*;

const VOCABULARY: usize = 320;

/// The bound on the difference between two ways of computing the same logits. For the coded
/// types, a rounding error can tip a code to its neighbour, which error feedback then spreads.
const TYPES: [(CacheType, f32); 3] = [(F16, 0.003), (Q8_0, 0.01), (Kv4, 0.02)];

/// Calls `test` with a fresh session, and the logits of the whole text in one step.
fn for_each_setup(test: impl Fn(&mut Session, SequenceId, &[u32], &dyn Fn(&[f32], usize))) {
    let (model, (tokens, _)) = (tiny_model(), expected());
    for device in devices() {
        for &(ty, bound) in affordable(device, &TYPES, &TYPES[2..]) {
            let (mut session, sequence) = start(&model, device, &options(ty, ty));
            let whole = all_logits(&mut session, sequence, &tokens, 512);
            let check = |found: &[f32], position: usize| {
                let wanted = &whole[position * VOCABULARY..][..found.len()];
                assert_close(found, wanted, bound, (&device.info().name, ty, position));
            };
            let (mut session, sequence) = start(&model, device, &options(ty, ty));
            test(&mut session, sequence, &tokens, &check);
        }
    }
}

#[test]
fn the_size_of_a_step_changes_nothing() {
    for_each_setup(|session, sequence, tokens, check| {
        for step in [1, 7, 100, 128] {
            session.truncate(sequence, 0).unwrap();
            check(&all_logits(session, sequence, tokens, step), 0);
        }
    });
}

#[test]
fn a_rollback_leaves_no_trace() {
    for_each_setup(|session, sequence, tokens, check| {
        // In the open page, on a boundary, in a sealed page, and among the sinks.
        for length in [270, 256, 200, 2] {
            let detour = [&tokens[..length], &[9; 300][length..]].concat();
            session.truncate(sequence, 0).unwrap();
            session.feed(sequence, &detour).unwrap();
            session.truncate(sequence, length).unwrap();
            assert_eq!(session.tokens(sequence).unwrap(), &tokens[..length]);
            check(&all_logits(session, sequence, &tokens[length..], 512), length);
        }
    });
}

#[test]
fn a_prompt_that_lost_its_middle_is_computed_again_from_there() {
    for_each_setup(|session, sequence, tokens, check| {
        session.feed(sequence, &[&tokens[..150], &[9; 40], &tokens[150..]].concat()).unwrap();
        let kept = session.reuse_prefix(sequence, tokens).unwrap();
        assert!(kept == 150 || kept == 128, "{kept}");
        check(&all_logits(session, sequence, &tokens[kept..], 512), kept);
    });
}

#[test]
fn sequences_in_one_step_do_not_see_each_other() {
    for_each_setup(|session, first, tokens, check| {
        let [second, stranger] = [(); 2].map(|()| session.add_sequence().unwrap());
        session.feed(first, &tokens[..250]).unwrap();
        let (mut of_first, mut of_second) = (Vec::new(), Vec::new());
        for round in 0..8 {
            let inputs = [
                Input::new(stranger, &[11; 64], 0),
                Input::new(first, &tokens[250 + round..][..1], 1),
                Input::new(second, &tokens[32 * round..][..32], 32),
            ];
            session.step(&inputs).unwrap();
            of_first.extend(session.logits().take(1).flatten());
            of_second.extend(session.logits().skip(1).flatten());
        }
        check(&of_first, 250);
        check(&of_second, 0);

        let cache = session.memory().cache;
        session.remove_sequence(stranger).unwrap();
        let heir = session.add_sequence().unwrap();
        check(&all_logits(session, heir, tokens, 512), 0);
        assert_eq!(session.memory().cache, cache, "the slot and the pages are reused");
    });
}

fn kept_of(device: &Device, ty: CacheType, held: usize, shared: usize, length: usize) -> usize {
    let (mut session, sequence) = start(&tiny_model(), device, &options(ty, ty));
    session.feed(sequence, &vec![5; held]).unwrap();
    let prompt = [vec![5; shared], vec![6; length - shared]].concat();
    let kept = session.reuse_prefix(sequence, &prompt).unwrap();
    assert_eq!(session.tokens(sequence).unwrap(), &prompt[..kept]);
    kept
}

#[test]
fn a_prefix_is_kept_as_far_as_the_cache_is_exact() {
    assert_eq!(kept_of(cpu(), Kv4, 300, 300, 310), 300);
    assert_eq!(kept_of(cpu(), Kv4, 300, 260, 310), 260);
    assert_eq!(kept_of(cpu(), Kv4, 300, 255, 310), 128);
    assert_eq!(kept_of(cpu(), Tbq4_0, 300, 255, 310), 255);
    assert_eq!(kept_of(cpu(), Kv4, 300, 300, 300), 299, "the last token has to give logits");
    assert_eq!(kept_of(cpu(), Kv4, 256, 256, 256), 128);
}

#[test]
fn chunks_end_on_page_boundaries() {
    let mut options = options(Kv4, Kv4);
    options.step_tokens = 300;
    let (mut session, sequence) = start(&tiny_model(), cpu(), &options);
    assert_eq!(session.next_chunk(sequence, 300).unwrap(), 300);
    assert_eq!(session.next_chunk(sequence, 301).unwrap(), 256);
    session.feed(sequence, &[5; 100]).unwrap();
    assert_eq!(session.next_chunk(sequence, 301).unwrap(), 28);
}

#[test]
fn a_refused_step_changes_nothing() {
    let mut options = options(Kv4, Kv4);
    options.context = Some(200);
    let (mut session, sequence) = start(&tiny_model(), cpu(), &options);
    let removed = session.add_sequence().unwrap();
    session.remove_sequence(removed).unwrap();
    session.add_sequence().unwrap();
    session.feed(sequence, &[5; 120]).unwrap();

    let too_long = session.feed(sequence, &[5; 81]).unwrap_err();
    assert!(matches!(too_long, Error::ContextFull { tokens: 201, context: 200, .. }));
    assert!(session.feed(sequence, &[]).is_err());
    assert!(session.feed(sequence, &[5, 320]).is_err());
    assert!(session.feed(removed, &[5]).is_err());
    let input = |tokens, outputs| Input::new(sequence, tokens, outputs);
    for inputs in [
        &[][..],
        &[input(&[320], 1)],
        &[input(&[5; 9], 1)],
        &[input(&[5], 2)],
        &[input(&[5], 1), input(&[6], 1)],
    ] {
        assert!(session.step(inputs).is_err(), "{inputs:?}");
    }
    assert_eq!(session.tokens(sequence).unwrap(), [5; 120]);
    session.feed(sequence, &[5; 80]).unwrap();
}
