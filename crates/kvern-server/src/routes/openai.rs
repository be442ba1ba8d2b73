//! What OpenAI's two generating routes share: the envelope around their choices.

use std::sync::Arc;

use kvern::Token;
use serde_json::{Value, json};

use super::info::BUILD;
use crate::app::{App, random_id, unix_time};
use crate::error::Result;
use crate::field::Field;
use crate::report::{self, Ending};
use crate::respond::Layout;
use crate::settings::Settings;

/// One text as it is generated.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &'static str;
    /// The `object` of a whole response, and of a chunk.
    const OBJECTS: [&'static str; 2];

    fn push(&mut self, app: &App, token: &Token);
    /// Takes the text that was still held back, and gives the `finish_reason`.
    fn finish(&mut self, ending: &Ending) -> &'static str;
    /// Takes what has come since the last call, as an entry of `choices`. `probabilities` are
    /// those of its tokens.
    fn flush(&mut self, is_stream: bool, probabilities: Vec<Value>) -> Value;
    fn has_news(&self) -> bool;
}

struct Entry<C> {
    choice: C,
    probabilities: Vec<Value>,
    finish_reason: Option<&'static str>,
}

pub struct Envelope<C> {
    app: Arc<App>,
    id: String,
    created: u64,
    is_stream: bool,
    wants_usage: bool,
    choices_per_prompt: usize,
    entries: Vec<Entry<C>>,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
}

impl<C: Choice> Envelope<C> {
    pub fn new(
        app: &Arc<App>,
        body: &Field<'_>,
        settings: &Settings,
        choices: impl Iterator<Item = C>,
    ) -> Result<Self> {
        body.read("model", Field::text)?;
        let wants_usage =
            body.read("stream_options", |field| field.flag("include_usage", false))?;
        let entry = |choice| Entry { choice, probabilities: Vec::new(), finish_reason: None };
        Ok(Self {
            app: Arc::clone(app),
            id: format!("{}-{}", C::ID_PREFIX, random_id()),
            created: unix_time(),
            is_stream: settings.stream,
            wants_usage: wants_usage.unwrap_or(false),
            choices_per_prompt: settings.choices(),
            entries: choices.map(entry).collect(),
            prompt_tokens: 0,
            cached_tokens: 0,
            completion_tokens: 0,
        })
    }

    /// A chunk or a whole response, with what the choices at `indices` have gathered.
    fn flush(&mut self, indices: std::ops::Range<usize>) -> Value {
        let choices = indices.map(|index| {
            let entry = &mut self.entries[index];
            let probabilities = std::mem::take(&mut entry.probabilities);
            let mut choice = entry.choice.flush(self.is_stream, probabilities);
            choice["index"] = index.into();
            choice["finish_reason"] = entry.finish_reason.into();
            choice
        });
        let choices = choices.collect();
        let mut response = json!({
            "id": self.id,
            "object": C::OBJECTS[usize::from(self.is_stream)],
            "created": self.created,
            "model": self.app.name(),
            "system_fingerprint": BUILD,
        });
        response["choices"] = choices;
        response
    }

    fn with_usage(&self, mut response: Value) -> Value {
        response["usage"] = json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": { "cached_tokens": self.cached_tokens },
        });
        response
    }

    fn stream_news(&mut self, index: usize, out: &mut Vec<Value>) {
        let entry = &self.entries[index];
        if self.is_stream && (entry.choice.has_news() || !entry.probabilities.is_empty()) {
            out.push(self.flush(index..index + 1));
        }
    }
}

impl<C: Choice> Layout for Envelope<C> {
    const LAST_EVENT: &'static str = "data: [DONE]\n\n";

    fn is_stream(&self) -> bool {
        self.is_stream
    }

    fn token(&mut self, index: usize, token: &Token, out: &mut Vec<Value>) {
        // The first chunk of a chat gives only the role.
        self.stream_news(index, out);
        let entry = &mut self.entries[index];
        entry.choice.push(&self.app, token);
        entry.probabilities.extend(report::probabilities(&self.app.tokenizer, token));
        self.stream_news(index, out);
    }

    fn end(&mut self, index: usize, ending: Ending, is_last: bool, out: &mut Vec<Value>) {
        self.completion_tokens += ending.predicted();
        if index.is_multiple_of(self.choices_per_prompt) {
            self.prompt_tokens += ending.outcome.summary.prompt_tokens;
            self.cached_tokens += ending.outcome.summary.reused_tokens;
        }
        let finish_reason = self.entries[index].choice.finish(&ending);
        self.stream_news(index, out);
        self.entries[index].finish_reason = Some(finish_reason);
        if self.is_stream {
            out.push(self.flush(index..index + 1));
        }
        if !is_last {
            return;
        }
        if !self.is_stream || self.wants_usage {
            let last = self.flush(0..if self.is_stream { 0 } else { self.entries.len() });
            out.push(self.with_usage(last));
        }
        if let Some(last) = out.last_mut() {
            last["timings"] = ending.timings();
            last["cache"] = ending.cache(self.app.context);
        }
    }
}
