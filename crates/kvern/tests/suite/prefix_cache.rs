//! What one request has computed, others reuse, in any slot.

use kvern::CacheType::*;

use crate::requests::*;
use crate::support::*;

fn joined(prefix: &[u32], seed: u64) -> Vec<u32> {
    [prefix, &text(seed, 20)].concat()
}

#[test]
fn another_slot_reuses_all_whole_pages_of_a_long_prefix_and_answers_alike() {
    let prefix = text(0, 4000);
    for device in devices() {
        for &ty in affordable(device, &[Kv4, F16, Tbq4_0], &[Kv4]) {
            let prefix = affordable(device, &prefix, &prefix[..300]);
            let mut engine = engine(&tiny_model(), device, ty, 2, 9000);
            ask(&mut engine, request(&joined(prefix, 1), 4));
            let before = engine.usage().held_tokens;
            let mut second = request(&joined(prefix, 2), 8);
            second.slot = Some(1);
            let second = ask(&mut engine, second);
            assert_eq!(second.reused(), prefix.len() / 128 * 128);
            assert_eq!(engine.usage().held_tokens, before + 128, "the pages are shared");
            second.assert_like(&alone(&mut engine, &joined(prefix, 2), 8));
        }
    }
}

#[test]
fn a_conversation_goes_on_from_its_last_token() {
    for model in models() {
        let mut engine = engine(&model, cpu(), Kv4, 2, 1024);
        let first = ask(&mut engine, request(&text(0, 150), 10));
        ask(&mut engine, request(&text(1, 150), 10));
        let second =
            ask(&mut engine, request(&joined(&[text(0, 150), first.ids()].concat(), 2), 1));
        assert_eq!((second.reused(), second.done().slot), (159, first.done().slot));
    }
}

#[test]
fn requests_that_come_together_compute_their_common_prefix_once() {
    let mut engine = engine(&tiny_model(), cpu(), Kv4, 4, 8192);
    let prompts = [1, 2, 3, 4].map(|seed| joined(&text(0, 1100), seed));
    let answers = ask_all(&mut engine, prompts.iter().map(|prompt| request(prompt, 4)));
    assert_eq!(answers.iter().map(Answer::reused).sum::<usize>(), 3 * 1024);
    answers[3].assert_like(&alone(&mut engine, &prompts[3], 4));
}

#[test]
fn going_back_into_a_shared_page_leaves_it_whole_for_the_others() {
    let (mut engine, prompt) = (engine(&tiny_model(), cpu(), F16, 1, 1024), text(0, 300));
    let first = ask(&mut engine, request(&prompt, 4));
    assert_eq!(ask(&mut engine, request(&joined(&prompt[..200], 1), 4)).reused(), 128);
    let again = ask(&mut engine, request(&prompt, 4));
    assert_eq!(again.reused(), 256);
    again.assert_like(&first);
}

#[test]
fn the_least_recently_used_pages_go_first_and_from_the_end() {
    let mut engine = engine(&tiny_model(), cpu(), Kv4, 1, 6 * 128);
    let mut reused = |seed, length| ask(&mut engine, request(&text(seed, length), 1)).reused();
    assert_eq!([reused(0, 260), reused(1, 260), reused(0, 260)], [0, 0, 256]);
    assert_eq!([reused(2, 260), reused(0, 260), reused(1, 260)], [0, 256, 128]);
}

#[test]
fn layers_that_forget_reuse_a_prompts_end_and_then_where_texts_have_parted() {
    for model in models().skip(1) {
        let (mut engine, prefix) = (engine(&model, cpu(), Kv4, 2, 4096), text(0, 400));
        let mut in_slot = |prompt: &[u32], slot| {
            let mut request = request(prompt, 4);
            request.slot = Some(slot);
            ask(&mut engine, request)
        };
        let long = |seed| [&prefix[..], &text(seed, 450)].concat();
        let first = in_slot(&long(1), 0);
        let again = in_slot(&long(1), 1);
        assert_eq!(again.reused(), 768, "{}", model.architecture);
        again.assert_like(&first);
        assert_eq!(in_slot(&long(2), 0).reused(), 0);
        let third = in_slot(&long(3), 1);
        assert_eq!(third.reused(), 384);
        third.assert_like(&alone(&mut engine, &long(3), 4));
    }
}

#[test]
fn an_erased_slot_is_gone_from_the_cache_and_a_restored_one_serves_any_slot() {
    let folder = tempfile::tempdir().unwrap();
    let (path, prompt) = (folder.path().join("slot"), text(0, 300));
    for model in models() {
        let mut engine = engine(&model, cpu(), Kv4, 2, 1024);
        let first = ask(&mut engine, request(&prompt, 4));
        assert_eq!(engine.save_slot(0, &path).unwrap().tokens, 303);
        assert_eq!((engine.erase_slot(0).unwrap(), engine.usage().held_tokens), (303, 0));
        assert_eq!(ask(&mut engine, request(&prompt, 1)).reused(), 0);

        let mut engine = crate::requests::engine(&model, cpu(), Kv4, 2, 1024);
        engine.restore_slot(0, &path).unwrap();
        let mut again = request(&prompt, 4);
        again.slot = Some(1);
        let again = ask(&mut engine, again);
        assert_eq!(again.reused(), 256);
        again.assert_like(&first);
    }
}

#[test]
fn a_restore_waits_for_its_slot_and_for_pages() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut engine) =
        (folder.path().join("slot"), engine(&tiny_model(), cpu(), Kv4, 2, 512));
    ask(&mut engine, request(&text(0, 300), 1));
    engine.save_slot(0, &path).unwrap();
    let id = engine.submit(request(&text(1, 300), 50)).unwrap();
    engine.step();
    assert!(engine.restore_slot(1, &path).unwrap_err().to_string().contains("is running"));
    assert!(matches!(engine.restore_slot(0, &path), Err(kvern::Error::PoolFull)));
    engine.cancel(id);
    assert_eq!(engine.restore_slot(0, &path).unwrap().tokens, 300);
    assert!(engine.usage().held_tokens <= 512);
}
