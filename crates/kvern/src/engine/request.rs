//! What an engine is asked for, and what it answers.

use std::fmt;
use std::time::Duration;

use crate::{Error, Pooling, SamplerOptions, Summary};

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

    /// Whether any token may come next. The logits then stay on the device.
    fn is_free(&self) -> bool {
        false
    }

    /// Whether this token may come next, if that can be told more quickly than for all of them.
    /// Where enough of the likeliest may, the other logits stay on the device.
    fn allows(&mut self, _token: u32) -> Result<Option<bool>, String> {
        Ok(None)
    }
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
    /// One may have the whole name of a control token in it.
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
    /// Once it has been generated for so long, the text ends with its line.
    pub time_limit: Option<Duration>,
    /// The text ends before a line, other than its first, that has fewer spaces and tabs at its start.
    pub min_indent: usize,
    /// Asks for [`Event::Progress`].
    pub reports_progress: bool,
    /// Asks for [`Event::PromptToken`]. Nothing is reused, and each step takes only as much of the
    /// prompt as it has outputs to spare: see [`SessionOptions::step_outputs`](crate::SessionOptions).
    pub scores_prompt: bool,
    /// Asks for the prompt's [embedding](Outcome::embedding) in place of a text. One that needs
    /// more than the last token costs what [`Self::scores_prompt`] does.
    pub pooling: Option<Pooling>,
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
            time_limit: None,
            min_indent: 0,
            reports_progress: false,
            scores_prompt: false,
            pooling: None,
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
    /// The request has started, or a step has computed more of its prompt.
    Progress(Progress),
    /// The next of the prompt's tokens, from its second on, with its probabilities and no text.
    PromptToken(Token),
}

/// How far a prompt has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Progress {
    /// Its length.
    pub prompt_tokens: usize,
    /// How many of its tokens were in the cache already.
    pub reused_tokens: usize,
    /// How many are now.
    pub done_tokens: usize,
    /// The time that the others took.
    pub time: Duration,
}

/// One generated token.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// The text that is now certain. Part of a character or of a stop string is held back.
    pub text: String,
    /// The control tokens among that text, which have none of their own: where each is, and its id.
    pub controls: Vec<(usize, u32)>,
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
    /// As [`Token::controls`].
    pub controls: Vec<(usize, u32)>,
    /// With [`Request::pooling`], the last hidden state, after the output's norm.
    pub embedding: Vec<f32>,
    /// Which of [`Request::stop`] ended it.
    pub stop_string: Option<String>,
    /// The slot that holds its sequence, until another request takes that.
    pub slot: usize,
}
