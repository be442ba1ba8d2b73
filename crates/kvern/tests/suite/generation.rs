//! Streams of text, and the ways in which they end.

use kvern::{
    EncodeOptions, Error, Generation, Generator, Model, Sampler, SamplerOptions, Session,
    SessionOptions, Stop,
};

use crate::support::*;

const END: u32 = 1;

fn generator(session: Session) -> Generator {
    let sampler = Sampler::new(SamplerOptions::greedy()).unwrap();
    Generator::new(session, tiny_files().tokenizer().unwrap(), sampler).unwrap()
}

fn pieces(generation: &mut Generation<'_>) -> Vec<String> {
    std::iter::from_fn(|| generation.next_text().unwrap().map(str::to_owned)).collect()
}

pub fn greedy_text(session: Session, prompt: &[u32], tokens: usize) -> Vec<String> {
    let pieces = pieces(&mut generator(session).complete(prompt, Some(tokens)).unwrap());
    assert!(pieces.len() >= tokens, "the text ended early: {pieces:?}");
    pieces
}

/// A model that follows each of these distinct tokens with the next, whatever came before.
fn reciting(script: &[u32]) -> Model {
    let mut model = tiny_model();
    let is_at = |index: usize, token: usize| script.get(index) == Some(&(token as u32));
    let (vocabulary, width) = (model.vocab_size, model.width);
    model.embedding = matrix(vocabulary, width, |token, index| is_at(index, token).into());
    model.output = matrix(vocabulary, width, |token, index| is_at(index + 1, token).into());
    for layer in &mut model.layers {
        for output in [&mut attention(&mut layer.mixer).output, &mut layer.feed_forward.down] {
            *output = matrix(output.rows(), output.cols(), |_, _| 0.0);
        }
    }
    model
}

/// The pieces that come out when the model writes these bytes, one token each, and then ends.
fn recite(bytes: &[u8]) -> Vec<String> {
    let tokenizer = tiny_files().tokenizer().unwrap();
    let token = |byte: &u8| (0..320).find(|&id| tokenizer.token_bytes(id) == [*byte]).unwrap();
    let script: Vec<_> = [0].into_iter().chain(bytes.iter().map(token)).chain([END]).collect();
    let session = Session::new(&reciting(&script), cpu(), &SessionOptions::default()).unwrap();
    let mut generator = generator(session);
    let mut generation = generator.complete(&[0], None).unwrap();
    let pieces = pieces(&mut generation);
    let summary = generation.summary();
    assert_eq!((summary.stop, summary.generated_tokens), (Some(Stop::End), bytes.len()));
    pieces
}

#[test]
fn a_character_is_held_back_until_it_is_whole() {
    assert_eq!(recite("a臼b".as_bytes()), ["a", "", "", "臼", "b"]);
}

#[test]
fn stray_and_unfinished_bytes_are_replaced() {
    assert_eq!(recite(b"a\xffb\xe8"), ["a", "\u{fffd}", "b", "", "\u{fffd}"]);
}

#[test]
fn the_end_of_the_context_is_a_clear_stop() {
    let mut options = SessionOptions::default();
    options.context = Some(130);
    for device in devices() {
        let mut sampling = SamplerOptions::greedy();
        sampling.banned = vec![0, 1, 2, 3];
        let session = Session::new(&tiny_model(), device, &options).unwrap();
        let (tokenizer, sampler) = (tiny_files().tokenizer().unwrap(), Sampler::new(sampling));
        let mut generator = Generator::new(session, tokenizer, sampler.unwrap()).unwrap();
        let too_long = generator.complete(&[5; 131], None).unwrap_err();
        assert!(matches!(too_long, Error::ContextFull { tokens: 131, context: 130, .. }));

        let mut generation = generator.complete(&[5; 125], Some(1000)).unwrap();
        pieces(&mut generation);
        let summary = generation.summary();
        assert_eq!((summary.stop, summary.generated_tokens), (Some(Stop::ContextFull), 6));
        assert_eq!(generation.next_text().unwrap(), None);
    }
}

#[test]
fn a_second_prompt_reuses_the_first_and_gets_the_same_text_as_alone() {
    let session = || {
        let options = options(kvern::CacheType::F32, kvern::CacheType::F32);
        Session::new(&tiny_model(), cpu(), &options).unwrap()
    };
    let tokenizer = tiny_files().tokenizer().unwrap();
    let first = tokenizer.encode("The stones wear smooth", EncodeOptions::default());
    let second = [&first[..], &expected().0[1..40]].concat();

    let mut generator = generator(session());
    let mut generation = generator.complete(&first, Some(5)).unwrap();
    pieces(&mut generation);
    assert_eq!(generation.summary().stop, Some(Stop::MaxTokens));
    let mut generation = generator.complete(&second, Some(8)).unwrap();
    assert_eq!(pieces(&mut generation), greedy_text(session(), &second, 8));
    assert_eq!(generation.summary().reused_tokens, first.len());
}

#[test]
fn a_generator_draws_as_its_sampler_does_across_texts_and_leaves_its_logits() {
    let mut sampling = SamplerOptions::default();
    (sampling.seed, sampling.temperature, sampling.banned) = (Some(3), 2.0, vec![0, 1, 2, 3]);
    let (mut session, sequence) = start(&tiny_model(), cpu(), &SessionOptions::default());
    let mut sampler = Sampler::new(sampling).unwrap();
    let own_session = Session::new(&tiny_model(), cpu(), &SessionOptions::default()).unwrap();
    let tokenizer = tiny_files().tokenizer().unwrap();
    let mut generator = Generator::new(own_session, tokenizer, sampler.clone()).unwrap();
    // Texts that are dropped unread, in the middle, and at their end.
    for (prompt, reads) in [(10, 0), (11, 3), (12, 6)] {
        let mut generation = generator.complete(&[prompt; 5], Some(6)).unwrap();
        session.truncate(sequence, 0).unwrap();
        let mut logits = session.feed(sequence, &[prompt; 5]).unwrap().to_vec();
        for read in 1..=reads {
            generation.next_text().unwrap().unwrap();
            let token = sampler.sample(&logits, &[]).unwrap();
            if read < reads {
                logits = session.feed(sequence, &[token]).unwrap().to_vec();
            }
        }
        assert_eq!(generation.summary().generated_tokens, reads);
        assert_eq!(generator.session().logits().next().unwrap(), logits);
    }
}
