//! Layers with a window or a recurrent state forget, and sequences go back all the same.

use kvern::CacheType::*;
use kvern::{Error, Generator, Input, Message, ModelFiles, Sampler, SamplerOptions};
use kvern::{SequenceId, Session, SessionOptions, plan};

use crate::support::*;

const FORGETFUL: [&str; 3] = ["gemma3", "qwen35", "rwkv6qwen2"];
/// Kernels may round to f16. A wrong state or page gives a hundred times this.
const ERROR: f32 = 0.01;

/// Feeds the fixture's tokens up to `end`, and checks the last one's logits.
#[track_caller]
fn feed_to(family: &Family, session: &mut Session, sequence: SequenceId, end: usize) {
    let held = session.tokens(sequence).unwrap();
    assert_eq!(held, &family.tokens[..held.len()]);
    let rest = &family.tokens[held.len()..end];
    family.check(session.feed(sequence, rest).unwrap(), end - 1, 1, ERROR, "a feed");
}

#[test]
fn any_run_of_feeds_and_rollbacks_leaves_no_trace_and_stays_within_the_plan() {
    let mut random = fastrand::Rng::with_seed(0);
    for family in FORGETFUL.map(Family::new) {
        let model = family.model();
        for (checkpoints, step_tokens) in [(0, 128), (1, 512), (2, 50), (3, 256)] {
            let mut options = SessionOptions::default();
            (options.key_type, options.value_type, options.context) = (F32, F32, Some(2000));
            (options.checkpoints, options.step_tokens) = (checkpoints, step_tokens);
            let (mut session, sequence) = start(&model, cpu(), &options);
            for _ in 0..40 {
                let held = session.tokens(sequence).unwrap().len();
                // A detour of prompts and single tokens, which is then undone.
                for _ in 0..random.usize(..4) {
                    let count = *random.choice(&[1, 1, 5, 20, 127, 128, 400]).unwrap();
                    session.feed(sequence, &vec![9; count]).unwrap();
                }
                let length =
                    held.saturating_sub(*random.choice(&[0, 0, 1, 30, 200]).unwrap()).min(400);
                if random.bool() {
                    session.truncate(sequence, length).unwrap();
                    assert_eq!(session.tokens(sequence).unwrap().len(), length);
                } else {
                    session.reuse_prefix(sequence, &family.tokens[..=length]).unwrap();
                }
                let end = (length + random.choice([1, 3, 17, 133, 261]).unwrap()).min(420);
                feed_to(&family, &mut session, sequence, end);
            }
            assert!(session.memory().cache <= plan(&model, cpu(), &options).unwrap().memory.cache);
        }
    }
}

#[test]
fn a_prompt_sent_again_costs_only_its_last_page_and_goes_on_alike() {
    for device in devices() {
        for name in affordable(device, &FORGETFUL, &["gemma3", "rwkv6qwen2"]) {
            let family = Family::new(name);
            let (mut session, sequence) = start(&family.model(), device, &options(Kv4, Kv4));
            let first = session.feed(sequence, &family.tokens[..300]).unwrap().to_vec();
            // An answer long enough for the window and the rolling checkpoint to move on.
            session.feed(sequence, &[9; 83]).unwrap();
            for _ in 0..3 {
                session.feed(sequence, &[9]).unwrap();
            }
            let answer = [9; 128];
            for tokens in [&answer[..126], &answer, &answer] {
                session.step(&[Input::new(sequence, tokens, 0)]).unwrap();
            }
            assert_eq!(session.reuse_prefix(sequence, &family.tokens[..300]).unwrap(), 256);
            let again = session.feed(sequence, &family.tokens[256..300]).unwrap();
            // As in `sequences`, rounding can tip a code when the steps differ.
            assert_close(again, &first, 0.02, (family.name, &device.info().name));
        }
    }
}

#[test]
fn the_latest_prompts_each_keep_a_checkpoint() {
    for family in FORGETFUL.map(Family::new) {
        let (mut session, sequence) = start(&family.model(), cpu(), &options(F16, F16));
        // Prompts that end at 520, 1040 and 1560, and then single tokens past a boundary.
        for _ in 0..3 {
            session.feed(sequence, &[9; 520]).unwrap();
        }
        for _ in 1560..1800 {
            session.feed(sequence, &[9]).unwrap();
        }
        let mut kept_of =
            |shared| session.reuse_prefix(sequence, &[vec![9; shared], vec![8]].concat()).unwrap();
        assert_eq!(kept_of(1800), 1800);
        assert!(kept_of(1795) >= 1792);
        assert!(kept_of(1550) >= 1536);
        assert_eq!(kept_of(1300), 1024);
        assert_eq!(kept_of(600), 0, "{}: the first prompt's has made way", family.name);
    }
}

#[test]
fn a_boundary_that_a_step_ran_across_has_no_state_to_go_back_to() {
    for family in FORGETFUL.map(Family::new) {
        let (mut session, sequence) = start(&family.model(), cpu(), &options(F32, F32));
        // The second prompt would like its checkpoint at 256.
        for end in [261, 266] {
            feed_to(&family, &mut session, sequence, end);
        }
        session.truncate(sequence, 257).unwrap();
        feed_to(&family, &mut session, sequence, 258);
    }
}

#[test]
fn a_chat_does_not_start_over_when_its_answer_is_rewritten() {
    for name in ["gemma3", "qwen35"] {
        let files = ModelFiles::open(Family::path(name, "model.gguf")).unwrap();
        let (tokenizer, template) =
            (files.tokenizer().unwrap(), files.chat_template().unwrap().unwrap());
        let session =
            Session::new(&files.model().unwrap(), cpu(), &SessionOptions::default()).unwrap();
        let sampler = Sampler::new(SamplerOptions::default()).unwrap();
        let mut generator = Generator::new(session, tokenizer.clone(), sampler).unwrap();
        let (mut messages, mut last_prompt) = (Vec::new(), 0);
        for _ in 0..3 {
            messages.push(Message::new("user", "Who turns the stone today? ".repeat(30)));
            let prompt = template.encode(&tokenizer, &messages, true).unwrap();
            let mut reply = generator.reply(&prompt, Some(300)).unwrap();
            while reply.next_text().unwrap().is_some() {}
            assert!(
                reply.summary().reused_tokens + 128 + 16 > last_prompt,
                "{:?}",
                reply.summary()
            );
            messages.push(Message::new("assistant", "Nobody."));
            last_prompt = prompt.len();
        }
        assert!(last_prompt > 600);
    }
}

#[test]
fn sequences_in_one_step_keep_their_own_states_and_windows() {
    for device in devices() {
        for family in FORGETFUL.map(Family::new) {
            let (mut session, first) = start(&family.model(), device, &options(F32, F32));
            let [second, stranger] = [(); 2].map(|()| session.add_sequence().unwrap());
            feed_to(&family, &mut session, first, 252);
            for round in 0..8 {
                let inputs = [
                    Input::new(stranger, &[11; 64], 0),
                    Input::new(first, &family.tokens[252 + round..][..1], 1),
                    Input::new(second, &family.tokens[32 * round..][..32], 1),
                ];
                session.step(&inputs).unwrap();
                for (logits, position) in session.logits().zip([252 + round, 32 * round + 31]) {
                    family.check(logits, position, 1, ERROR, &device.info().name);
                }
            }
            session.remove_sequence(stranger).unwrap();
            let heir = session.add_sequence().unwrap();
            feed_to(&family, &mut session, heir, 300);
        }
    }
}

#[test]
fn a_step_that_fails_after_it_has_run_changes_nothing() {
    for device in devices() {
        for family in FORGETFUL.map(Family::new) {
            // Token 7 spoils every state that it reaches.
            let mut model = family.model();
            let table = model.embedding.clone();
            let mut row = vec![0.0; table.cols()];
            model.embedding = matrix(table.rows(), table.cols(), |token, column| {
                table.ty().decode(table.row(token), &mut row);
                if token == 7 { f32::NAN } else { row[column] }
            });
            let (mut session, sequence) = start(&model, device, &options(F32, F32));
            for end in [200, 256] {
                feed_to(&family, &mut session, sequence, end);
                assert!(matches!(session.feed(sequence, &[7]), Err(Error::NonFiniteLogits)));
                assert!(session.step(&[Input::new(sequence, &[9, 9, 7], 1)]).is_err());
                assert_eq!(session.tokens(sequence).unwrap().len(), end);
            }
            feed_to(&family, &mut session, sequence, 300);
        }
    }
}

#[test]
fn windows_and_states_take_no_more_for_a_long_context() {
    // Gemma has one layer of 256 values that keeps every position, and two with a window of 100.
    let page = 128 * 2 * 256 * 2;
    let windows = 2 * (3 + 1 + 4) * page;
    // Two states for a step, three checkpoints, and three for drafts.
    let states = 8 * 2 * (2 * 64 * 64 + 2 * 128) * 4;
    for (name, for_each_page, fixed) in [("gemma3", page, windows), ("rwkv6qwen2", 0, states)] {
        let (model, mut options) = (Family::new(name).model(), options(F16, F16));
        for device in devices() {
            options.context = Some(131_072);
            assert_eq!(
                plan(&model, device, &options).unwrap().memory.cache,
                1024 * for_each_page + fixed
            );
        }
        options.context = Some(4096);
        let (mut session, sequence) = start(&model, cpu(), &options);
        session.reserve(sequence, 4096).unwrap();
        for _ in 0..4 {
            session.feed(sequence, &[9; 1024]).unwrap();
        }
        assert_eq!(session.memory().cache, 32 * for_each_page + fixed);
    }
}
