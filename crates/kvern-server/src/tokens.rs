//! Tokens as responses show them: their text, and their probabilities. Both are far larger than
//! the ids, so they are worked out only as they are written.

use std::borrow::Cow;
use std::fmt;

use kvern::{Token, Tokenizer};
use serde::{Serialize, Serializer};

use crate::output::Array;

/// The text of some tokens, with the names of control tokens.
pub struct Spelled<'a>(pub &'a Tokenizer, pub &'a [u32]);

impl fmt::Display for Spelled<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(tokenizer, ids) = self;
        let is_continuation = |byte: &u8| byte & 0xc0 == 0x80;
        let mut pending = Vec::new();
        for &id in *ids {
            let bytes = tokenizer.token_bytes(id);
            // A character has at most three continuation bytes.
            let is_between_characters = bytes.first().is_some_and(|byte| !is_continuation(byte))
                || pending.iter().rev().take(3).all(is_continuation);
            if is_between_characters {
                f.write_str(&String::from_utf8_lossy(&pending))?;
                pending.clear();
            }
            pending.extend_from_slice(bytes);
        }
        f.write_str(&String::from_utf8_lossy(&pending))
    }
}

impl Serialize for Spelled<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A token and its log probability.
#[derive(Serialize)]
pub struct Candidate<'a> {
    id: u32,
    pub token: Cow<'a, str>,
    bytes: &'a [u8],
    pub logprob: f32,
}

/// The probabilities of generated tokens, if the request asked for them. They serialize as
/// llama-server's rows: one for each token, with its likeliest alternatives.
pub struct Probabilities {
    tokenizer: Tokenizer,
    tokens: Vec<Token>,
}

impl Probabilities {
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self { tokenizer: tokenizer.clone(), tokens: Vec::new() }
    }

    pub fn push(&mut self, token: Token) {
        if token.log_probability.is_some() {
            self.tokens.push(token);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Takes those that have come since the last call, if there are any.
    pub fn take(&mut self) -> Option<Self> {
        let tokens = std::mem::take(&mut self.tokens);
        (!tokens.is_empty()).then(|| Self { tokenizer: self.tokenizer.clone(), tokens })
    }

    /// Each token, and its alternatives.
    pub fn rows(
        &self,
    ) -> impl Iterator<Item = (Candidate<'_>, impl Iterator<Item = Candidate<'_>> + Clone)> + Clone
    {
        let candidate = move |id, logprob: f32| {
            let bytes = self.tokenizer.token_bytes(id);
            // JSON has no infinity.
            let logprob = logprob.max(f32::MIN);
            Candidate { id, token: String::from_utf8_lossy(bytes), bytes, logprob }
        };
        self.tokens.iter().filter_map(move |token| {
            let others = token.alternatives.iter().map(move |&(id, log)| candidate(id, log));
            Some((candidate(token.id, token.log_probability?), others))
        })
    }
}

impl Serialize for Probabilities {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Row<'a, T> {
            #[serde(flatten)]
            chosen: Candidate<'a>,
            top_logprobs: T,
        }
        let row = |(chosen, others)| Row { chosen, top_logprobs: Array(others) };
        serializer.collect_seq(self.rows().map(row))
    }
}
