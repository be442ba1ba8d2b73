//! `/v1/completions`: OpenAI's route that continues a plain prompt.

use std::collections::HashSet;

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use kvern::Token;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::completion;
use super::openai::{Choice, Envelope};
use crate::app::{App, Ready};
use crate::error::Result;
use crate::log::Record;
use crate::output::Array;
use crate::report::Ending;
use crate::respond;
use crate::settings::{MAX_ALTERNATIVES, Settings};
use crate::tokens::{Candidate, Probabilities};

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
        let submission = completion::submission(app, body, &settings)?;
        let texts = submission.requests.iter().map(|_| Text::default());
        let layout = Envelope::new(app, body, &settings, texts)?;
        Ok((submission, layout))
    })
    .await
}

#[derive(Default)]
struct Text {
    unsent: String,
    /// The characters of the tokens so far.
    offset: usize,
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

    fn push(&mut self, _: &App, token: &Token) {
        self.unsent += &token.text;
    }

    fn finish(&mut self, ending: &Ending) -> &'static str {
        self.unsent += &ending.outcome.text;
        ending.finish_reason()
    }

    fn take(&mut self, _: bool, probabilities: Option<Probabilities>) -> Members {
        let logprobs = probabilities.map(|probabilities| {
            let mut text_offset = Vec::new();
            for (chosen, _) in probabilities.rows() {
                text_offset.push(self.offset);
                self.offset += chosen.token.chars().count();
            }
            Logprobs { probabilities, text_offset }
        });
        Members { text: std::mem::take(&mut self.unsent), logprobs }
    }

    fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }
}

/// Serializes as OpenAI's columns, with llama-server's rows in `content`.
struct Logprobs {
    probabilities: Probabilities,
    text_offset: Vec<usize>,
}

impl Serialize for Logprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let rows = || self.probabilities.rows();
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("tokens", &Array(rows().map(|(chosen, _)| chosen.token)))?;
        map.serialize_entry("token_logprobs", &Array(rows().map(|(chosen, _)| chosen.logprob)))?;
        map.serialize_entry("top_logprobs", &Array(rows().map(|(_, others)| ByText(others))))?;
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
