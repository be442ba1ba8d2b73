//! What OpenAI's two generating routes share: the envelope around their choices.

use std::ops::Range;
use std::sync::Arc;

use kvern::{Progress, Summary, Token};
use serde::Serialize;
use serde_json::{Value, json};

use super::info::BUILD;
use crate::app::{App, random_id, unix_time};
use crate::error::Result;
use crate::field::{Field, Object};
use crate::job::Submission;
use crate::output::Output;
use crate::report::{self, Ending};
use crate::respond::Layout;
use crate::settings::Settings;
use crate::tokens::{Probabilities, Spelled};

/// One text as it is generated.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &'static str;
    /// The `object` of a whole response, and that of a chunk of a stream.
    const OBJECT: &'static str;
    const CHUNK_OBJECT: &'static str;
    /// The members of an entry of `choices` that are particular to the route.
    type Members: Serialize;

    fn push(&mut self, token: &Token);
    /// Takes the text that was still held back, and gives the `finish_reason`.
    fn finish(&mut self, ending: &Ending) -> &'static str;
    /// Takes what has come since the last call. `probabilities` are those of its tokens.
    fn take(&mut self, probabilities: Option<Probabilities>) -> Self::Members;
    fn has_unsent(&self) -> bool;
}

struct Text<C> {
    choice: C,
    probabilities: Probabilities,
    /// The times up to its last token, until they are sent.
    timings: Option<Summary>,
    finish_reason: Option<&'static str>,
}

pub struct Envelope<C> {
    app: Arc<App>,
    id: String,
    created: u64,
    is_stream: bool,
    wants_usage: bool,
    choices_per_prompt: usize,
    texts: Vec<Text<C>>,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
    /// llama-server's `__verbose`, for the last chunk.
    verbose: Option<Value>,
    /// How the last text ended, once all of them have.
    last_ending: Option<Ending>,
}

/// A whole response, or a chunk of a stream.
#[derive(Serialize)]
struct Chunk<'a, M> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    system_fingerprint: &'static str,
    choices: Vec<Entry<M>>,
    /// Times and counts, which the last chunk has, and others where they are asked for.
    #[serde(flatten)]
    reports: Option<Value>,
}

#[derive(Serialize)]
struct Entry<M> {
    #[serde(flatten)]
    members: M,
    index: usize,
    finish_reason: Option<&'static str>,
}

impl<C: Choice> Envelope<C> {
    pub fn new(
        app: &Arc<App>,
        body: &Object<'_>,
        settings: &Settings,
        submission: &Submission,
        choices: impl Iterator<Item = C>,
    ) -> Result<Self> {
        body.read("model", Field::text)?;
        let wants_usage =
            body.read("stream_options", |field| field.object()?.flag("include_usage", false))?;
        let mut verbose = None;
        if body.flag("verbose", app.options.verbose)? {
            let prompt = Spelled(&app.model.tokenizer, &submission.requests[0].prompt).to_string();
            submission.lease.grow(prompt.len())?;
            verbose = Some(json!({ "prompt": prompt, "generation_settings": settings.to_json() }));
        }
        let text = |choice| Text {
            choice,
            probabilities: Probabilities::new(&app.model.tokenizer),
            timings: None,
            finish_reason: None,
        };
        Ok(Self {
            app: Arc::clone(app),
            id: format!("{}-{}", C::ID_PREFIX, random_id()),
            created: unix_time(),
            is_stream: settings.stream,
            wants_usage: !settings.stream || wants_usage.unwrap_or(false),
            choices_per_prompt: settings.choices(),
            texts: choices.map(text).collect(),
            prompt_tokens: 0,
            cached_tokens: 0,
            completion_tokens: 0,
            verbose,
            last_ending: None,
        })
    }

    /// Takes what the texts at `indices` have gathered since the last call.
    fn take_chunk(&mut self, indices: Range<usize>, is_last: bool) -> Chunk<'_, C::Members> {
        let mut timings = None;
        let entry = |index: usize| {
            let text = &mut self.texts[index];
            timings =
                text.timings.take().map(|summary| json!({ "timings": report::timings(&summary) }));
            let members = text.choice.take(text.probabilities.take());
            Entry { members, index, finish_reason: text.finish_reason }
        };
        let choices = indices.map(entry).collect();
        Chunk {
            id: &self.id,
            object: if self.is_stream { C::CHUNK_OBJECT } else { C::OBJECT },
            created: self.created,
            model: self.app.name(),
            system_fingerprint: BUILD,
            choices,
            reports: self
                .last_ending
                .as_ref()
                .filter(|_| is_last)
                .map(|last| self.reports(last))
                .or(timings),
        }
    }

    fn reports(&self, ending: &Ending) -> Value {
        let mut reports =
            json!({ "timings": ending.timings(), "cache": ending.cache(self.app.context) });
        if let Some(verbose) = &self.verbose {
            reports["__verbose"] = verbose.clone();
        }
        if self.wants_usage {
            reports["usage"] = json!({
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.completion_tokens,
                "total_tokens": self.prompt_tokens + self.completion_tokens,
                "prompt_tokens_details": { "cached_tokens": self.cached_tokens },
            });
        }
        reports
    }

    fn stream_unsent(&mut self, index: usize, out: Option<&mut Output>) -> Result<()> {
        let text = &self.texts[index];
        match out {
            Some(out) if text.choice.has_unsent() || !text.probabilities.is_empty() => {
                out.event(&self.take_chunk(index..index + 1, false))
            }
            _ => Ok(()),
        }
    }
}

impl<C: Choice> Layout for Envelope<C> {
    fn progress(&mut self, index: usize, progress: Progress, out: &mut Output) -> Result<()> {
        let reports = Some(json!({ "prompt_progress": report::progress(&progress) }));
        out.event(&Chunk { reports, ..self.take_chunk(index..index + 1, false) })
    }

    fn timings(&mut self, index: usize, summary: Summary) {
        self.texts[index].timings = Some(summary);
    }

    fn prompt_token(&mut self, index: usize, token: Token) {
        self.texts[index].probabilities.push(token);
    }

    fn token(&mut self, index: usize, token: Token, mut out: Option<&mut Output>) -> Result<()> {
        // The first chunk of a chat gives only the role.
        let timings = self.texts[index].timings.take();
        self.stream_unsent(index, out.as_deref_mut())?;
        let text = &mut self.texts[index];
        text.timings = timings;
        text.choice.push(&token);
        text.probabilities.push(token);
        self.stream_unsent(index, out)
    }

    fn end(
        &mut self,
        index: usize,
        ending: Ending,
        is_last: bool,
        mut out: Option<&mut Output>,
    ) -> Result<()> {
        self.completion_tokens += ending.predicted();
        if index.is_multiple_of(self.choices_per_prompt) {
            self.prompt_tokens += ending.outcome.summary.prompt_tokens;
            self.cached_tokens += ending.outcome.summary.reused_tokens;
        }
        let finish_reason = self.texts[index].choice.finish(&ending);
        self.stream_unsent(index, out.as_deref_mut())?;
        self.texts[index].finish_reason = Some(finish_reason);
        self.last_ending = is_last.then_some(ending);

        let Some(out) = out else { return Ok(()) };
        // The usage comes in a chunk of its own, with no choices.
        let usage_follows = is_last && self.wants_usage;
        out.event(&self.take_chunk(index..index + 1, is_last && !usage_follows))?;
        if usage_follows {
            out.event(&self.take_chunk(0..0, true))?;
        }
        out.text(if is_last { "data: [DONE]\n\n" } else { "" })
    }

    fn whole(&mut self, out: &mut Output) -> Result<()> {
        out.value(&self.take_chunk(0..self.texts.len(), true))
    }
}
