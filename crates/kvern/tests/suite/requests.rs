//! Driving an engine, for the tests of batching and of the prefix cache.

use std::collections::HashMap;

use kvern::{CacheType, Device, Engine, EngineOptions, Event, Model, Outcome, Request, RequestId};
use kvern::{SamplerOptions, Session, Token};

use crate::support::*;

pub fn engine(model: &Model, device: &Device, ty: CacheType, slots: usize, pool: usize) -> Engine {
    let mut sizes = EngineOptions::default();
    (sizes.slots, sizes.pool_tokens) = (slots, Some(pool));
    let mut options = options(ty, ty);
    options.context = Some(pool);
    Engine::new(model, tiny_files().tokenizer().unwrap(), device, &options, &sizes).unwrap()
}

/// Tokens that every test model has.
pub fn text(seed: u64, length: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.u32(10..60)).collect()
}

/// Greedy, for exactly `count` tokens.
pub fn request(prompt: &[u32], count: usize) -> Request {
    static ENDS: std::sync::LazyLock<Vec<u32>> = std::sync::LazyLock::new(|| {
        let tokenizer = tiny_files().tokenizer().unwrap();
        (0..320).filter(|&id| tokenizer.is_end_of_generation(id)).collect()
    });
    let mut request = Request::new(prompt.to_vec());
    (request.max_tokens, request.alternatives) = (Some(count), Some(3));
    request.sampler = SamplerOptions::greedy();
    request.sampler.banned = ENDS.clone();
    request
}

#[derive(Default)]
pub struct Answer {
    pub tokens: Vec<Token>,
    pub outcome: Option<Outcome>,
    pub error: Option<kvern::Error>,
}

impl Answer {
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }

    #[track_caller]
    pub fn done(&self) -> &Outcome {
        self.outcome.as_ref().unwrap_or_else(|| panic!("not done: {:?}", self.error))
    }

    pub fn reused(&self) -> usize {
        self.done().summary.reused_tokens
    }

    /// The same tokens with the same probabilities. Those of another context differ by far more.
    #[track_caller]
    pub fn assert_like(&self, other: &Self) {
        assert_eq!(self.ids(), other.ids());
        for (a, b) in self.tokens.iter().zip(&other.tokens) {
            let (a, b) = (a.log_probability.unwrap(), b.log_probability.unwrap());
            assert!((a - b).abs() < 0.01, "{a} against {b}");
        }
    }
}

/// Checks an answer by a plain session that is fed the same tokens, alone and one at a time. Each
/// token must have the probability that it has there, and be the likeliest, within `tolerance`.
/// Unlike [`Answer::assert_like`], this bears rounding that tips a near tie.
#[track_caller]
pub fn assert_as_alone(session: &mut Session, prompt: &[u32], answer: &Answer, tolerance: f32) {
    let sequence = session.add_sequence().unwrap();
    let banned = request(prompt, 0).sampler.banned;
    let mut next = prompt;
    for token in &answer.tokens {
        let logits = session.feed(sequence, next).unwrap();
        let log_sum = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let allowed = (0..).zip(logits).filter(|(id, _)| !banned.contains(id));
        let highest = allowed.map(|(_, &logit)| logit).fold(f32::MIN, f32::max);
        let found = token.log_probability.unwrap();
        for expected in [logits[token.id as usize] - log_sum, highest - log_sum] {
            assert!((found - expected).abs() < tolerance, "{found} against {expected}");
        }
        next = std::slice::from_ref(&token.id);
    }
    session.remove_sequence(sequence).unwrap();
}

pub type Answers = HashMap<RequestId, Answer>;

pub fn step(engine: &mut Engine, answers: &mut Answers) {
    for (id, event) in engine.step() {
        let answer = answers.entry(id).or_default();
        assert!(answer.outcome.is_none() && answer.error.is_none(), "an event after the last");
        match event {
            Event::Token(token) => answer.tokens.push(token),
            Event::Done(outcome) => answer.outcome = Some(outcome),
            Event::Failed(error) => answer.error = Some(error),
            other => panic!("{other:?}"),
        }
    }
    let usage = engine.usage();
    assert!(usage.held_tokens <= usage.pool_tokens, "{usage:?}");
}

pub fn finish(engine: &mut Engine, answers: &mut Answers) {
    for _ in 0..10_000 {
        if engine.is_idle() {
            return;
        }
        step(engine, answers);
    }
    panic!("the engine is stuck: {engine:?}");
}

pub fn ask_all(engine: &mut Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Answer> {
    let ids = Vec::from_iter(requests.into_iter().map(|request| engine.submit(request).unwrap()));
    let mut answers = Answers::new();
    finish(engine, &mut answers);
    ids.iter().map(|id| answers.remove(id).unwrap()).collect()
}

pub fn ask(engine: &mut Engine, request: Request) -> Answer {
    ask_all(engine, [request]).remove(0)
}

/// What the prompt gives with nothing beside it, and nothing reused.
pub fn alone(engine: &mut Engine, prompt: &[u32], count: usize) -> Answer {
    let mut request = request(prompt, count);
    request.reuse = false;
    let answer = ask(engine, request);
    assert_eq!((answer.reused(), answer.tokens.len()), (0, count));
    answer
}

/// Llama, and a model with each way of forgetting.
pub fn models() -> impl Iterator<Item = Model> {
    let others = ["gemma3", "qwen35", "rwkv6qwen2", "gemma4-e", "lfm2", "qwen4"]
        .map(|name| Family::new(name).model());
    [tiny_model()].into_iter().chain(others)
}
