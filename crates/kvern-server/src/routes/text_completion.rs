//! `/v1/completions`: OpenAI's route that continues a plain prompt.

use std::collections::HashSet;

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use kvern::Token;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::infill;
use super::openai::{Choice, Envelope};
use crate::app::{App, Ready};
use crate::error::Result;
use crate::log::Record;
use crate::output::Array;
use crate::report::Ending;
use crate::settings::{MAX_ALTERNATIVES, Settings};
use crate::tokens::{Candidate, Probabilities, Spelled};
use crate::{grammar, prompt, respond};

pub async fn post(
    Ready(app): Ready,
    Extension(record): Extension<Record>,
    body: Body,
) -> Result<Response> {
    respond::generate(app, record, body, |app, body| {
        let mut settings = Settings::read(app, body)?;
        if let Some(field) = body.get("logprobs").filter(|field| !field.is_false()) {
            settings.alternatives = Some(field.within(0, MAX_ALTERNATIVES)?);
        }
        let echoes = body.flag("echo", false)?;
        settings.scores_prompt = echoes && settings.alternatives.is_some();
        let suffix = body.get("suffix").filter(|field| field.json() != r#""""#);
        if let Some(field) = suffix.as_ref().filter(|_| echoes) {
            return Err(field.error("cannot be used with `echo`: leave one out"));
        }

        let prompts = prompt::list(&body.require("prompt")?, app.capacity())?;
        let prompts = prompts.iter().map(|field| match &suffix {
            Some(suffix) => infill::between(app, &settings, field, suffix),
            None => prompt::read(app, field),
        });
        let submission = settings.submission(app, prompts, grammar::for_whole_text(body)?)?;
        let mut texts = Vec::new();
        for request in &submission.requests {
            let text = if echoes { Text::echoing(app, &request.prompt) } else { Text::default() };
            submission.lease.grow(text.unsent.len())?;
            texts.push(text);
        }
        let layout = Envelope::new(app, body, &settings, &submission, texts.into_iter())?;
        Ok((submission, layout))
    })
    .await
}

#[derive(Default)]
struct Text {
    unsent: String,
    /// The characters of the tokens so far.
    offset: usize,
    /// The first token of a prompt that is echoed, which has no probability, until it is sent.
    first_token: Option<String>,
}

impl Text {
    /// A BOS that the server has added is no part of the text.
    fn echoing(app: &App, prompt: &[u32]) -> Self {
        let tokenizer = &app.model.tokenizer;
        let has_bos = tokenizer.adds_bos() && prompt.first() == tokenizer.bos().as_ref();
        let first_token = Spelled(tokenizer, &prompt[..1]).to_string();
        Self {
            unsent: Spelled(tokenizer, &prompt[has_bos.into()..]).to_string(),
            offset: if has_bos { 0 } else { first_token.chars().count() },
            first_token: Some(first_token),
        }
    }
}

#[derive(Serialize)]
struct Members {
    text: String,
    logprobs: Option<Logprobs>,
}

impl Choice for Text {
    const ID_PREFIX: &'static str = "cmpl";
    const OBJECT: &'static str = "text_completion";
    const CHUNK_OBJECT: &'static str = "text_completion";
    type Members = Members;

    fn push(&mut self, token: &Token) {
        self.unsent += &token.text;
    }

    fn finish(&mut self, ending: &Ending) -> &'static str {
        self.unsent += &ending.outcome.text;
        ending.finish_reason()
    }

    fn take(&mut self, probabilities: Option<Probabilities>) -> Members {
        let logprobs = probabilities.map(|probabilities| {
            let first_token = self.first_token.take();
            let mut text_offset = Vec::from_iter(first_token.as_ref().map(|_| 0));
            for (chosen, _) in probabilities.rows() {
                text_offset.push(self.offset);
                self.offset += chosen.token.chars().count();
            }
            Logprobs { first_token, probabilities, text_offset }
        });
        Members { text: std::mem::take(&mut self.unsent), logprobs }
    }

    fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }
}

/// Serializes as OpenAI's columns, with llama-server's rows in `content`.
struct Logprobs {
    first_token: Option<String>,
    probabilities: Probabilities,
    text_offset: Vec<usize>,
}

impl Serialize for Logprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let rows = || self.probabilities.rows();
        let mut map = serializer.serialize_map(None)?;
        let first = || self.first_token.iter();
        let tokens = first().map(Into::into).chain(rows().map(|(chosen, _)| chosen.token));
        let own = first().map(|_| None).chain(rows().map(|(chosen, _)| Some(chosen.logprob)));
        let others = first().map(|_| None).chain(rows().map(|(_, others)| Some(ByText(others))));
        map.serialize_entry("tokens", &Array(tokens))?;
        map.serialize_entry("token_logprobs", &Array(own))?;
        map.serialize_entry("top_logprobs", &Array(others))?;
        map.serialize_entry("text_offset", &self.text_offset)?;
        map.serialize_entry("content", &self.probabilities)?;
        map.end()
    }
}

/// Serializes alternatives as an object from text to log probability. Parts of characters all
/// have the same text, which stands for the likeliest of them.
struct ByText<I>(I);

impl<'a, I: Iterator<Item = Candidate<'a>> + Clone> Serialize for ByText<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut seen = HashSet::new();
        let distinct = self.0.clone().filter(|other| seen.insert(other.token.clone()));
        serializer.collect_map(distinct.map(|other| (other.token, other.logprob)))
    }
}
