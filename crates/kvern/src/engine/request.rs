//! What an engine is asked for, and what it answers.

use std::fmt;

use crate::{Error, SamplerOptions, Summary};

/// Names a request of an [`Engine`](crate::Engine). Later requests have greater ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

impl From<RequestId> for u64 {
    fn from(id: RequestId) -> Self {
        id.0
    }
}

/// Holds a text to a grammar. An error ends its request, with that reason.
pub trait Constraint: Send {
    /// Sets the logit of each token that cannot come next to minus infinity. To let the text end,
    /// leave a token that ends it.
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String>;

    /// Takes the token that was chosen, unless it ended the text.
    fn accept(&mut self, token: u32) -> Result<(), String>;
}

/// A prompt, and how to continue it.
#[non_exhaustive]
pub struct Request {
    /// At least one token.
    pub prompt: Vec<u32>,
    /// The most tokens to generate. With none, the context is the limit.
    pub max_tokens: Option<usize>,
    /// How they are chosen.
    pub sampler: SamplerOptions,
    /// The text ends before the first of these that it comes to: at most 256, of 1,024 bytes each.
    pub stop: Vec<String>,
    /// Whether to use what the cache has of the prompt.
    pub reuse: bool,
    /// The slot to wait for, where it is not the engine's choice.
    pub slot: Option<usize>,
    /// Whether the text is one of its own, as in [`Generator::reply`](crate::Generator::reply).
    pub is_reply: bool,
    /// Asks for each token's probability, and for so many of the likeliest tokens in its place.
    pub alternatives: Option<usize>,
    /// A grammar that the text must follow.
    pub constraint: Option<Box<dyn Constraint>>,
}

impl Request {
    /// A request with the default sampling and no limits, which reuses what it can.
    pub fn new(prompt: Vec<u32>) -> Self {
        Self {
            prompt,
            max_tokens: None,
            sampler: SamplerOptions::default(),
            stop: Vec::new(),
            reuse: true,
            slot: None,
            is_reply: false,
            alternatives: None,
            constraint: None,
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("prompt_tokens", &self.prompt.len())
            .field("max_tokens", &self.max_tokens)
            .finish_non_exhaustive()
    }
}

/// What a step did for a request. The last is `Done` or `Failed`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A token was generated. One that ends the text is not reported.
    Token(Token),
    /// The text has ended.
    Done(Outcome),
    /// The request cannot go on. The others can.
    Failed(Error),
}

/// One generated token.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// The text that is now certain. Part of a character or of a stop string is held back.
    pub text: String,
    /// With [`Request::alternatives`], the natural logarithm of the model's own probability for
    /// it, before any constraint or sampling.
    pub log_probability: Option<f32>,
    /// The likeliest tokens in order, each with the same.
    pub alternatives: Vec<(u32, f32)>,
}

/// How a request ended.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// Its counts, and why it stopped. The times include the work on requests that ran beside it.
    pub summary: Summary,
    /// The text that was still held back.
    pub text: String,
    /// Which of [`Request::stop`] ended it.
    pub stop_string: Option<String>,
    /// The slot that holds its sequence, until another request takes that.
    pub slot: usize,
}
