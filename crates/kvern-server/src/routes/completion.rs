//! `/completion`: llama-server's own route, which continues a plain prompt.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use kvern::{Progress, Stop, Summary, Token};
use serde::Serialize;
use serde_json::Value;

use crate::app::{App, Ready};
use crate::error::Result;
use crate::field::{Field, Kind, Object};
use crate::job::Submission;
use crate::log::Record;
use crate::output::Output;
use crate::report::{self, Ending};
use crate::respond::{self, Layout};
use crate::settings::Settings;
use crate::tokens::{Probabilities, Spelled};
use crate::{grammar, prompt};

/// Limits on `response_fields`, well above what a response has.
const MAX_NAMES: usize = 100;
const MAX_NAME_BYTES: usize = 256;

pub async fn post(
    Ready(app): Ready,
    Extension(record): Extension<Record>,
    body: Body,
) -> Result<Response> {
    respond::generate(app, record, body, |app, body| {
        let settings = Settings::read(app, body)?;
        let prompts = prompt::list(&body.require("prompt")?, app.capacity())?;
        let prompts = prompts.iter().map(|field| prompt::read(app, field));
        let submission = settings.submission(app, prompts, grammar::for_whole_text(body)?)?;
        let layout = Completion::new(app, body, settings, &submission)?;
        Ok((submission, layout))
    })
    .await
}

fn response_fields(field: &Field<'_>) -> Result<BTreeSet<String>> {
    let name = |(index, item): (usize, Field<'_>)| {
        let name = item.text()?;
        if index >= MAX_NAMES || name.len() > MAX_NAME_BYTES {
            let fault = format!("may hold up to {MAX_NAMES} names of up to {MAX_NAME_BYTES} bytes");
            return Err(field.error(fault));
        }
        Ok(name.into_owned())
    };
    field.items()?.enumerate().map(name).collect()
}

pub struct Completion {
    app: Arc<App>,
    settings: Settings,
    return_tokens: bool,
    /// The only fields to give, if there are any.
    response_fields: BTreeSet<String>,
    texts: Vec<Text>,
}

struct Text {
    prompt: Arc<[u32]>,
    generated: usize,
    has_new_line: bool,
    ending: Option<Ending>,
    // These hold what has not been streamed yet.
    timings: Option<Value>,
    content: String,
    tokens: Vec<u32>,
    probabilities: Probabilities,
}

#[derive(Serialize)]
struct Chunk {
    index: usize,
    content: String,
    tokens: Vec<u32>,
    stop: bool,
    tokens_predicted: usize,
    tokens_evaluated: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_probabilities: Option<Probabilities>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_progress: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Value>,
}

/// A whole response, or the last event of a stream.
#[derive(Serialize)]
struct LastChunk<'a> {
    #[serde(flatten)]
    chunk: Chunk,
    id_slot: usize,
    model: &'a str,
    generation_settings: Value,
    prompt: Spelled<'a>,
    has_new_line: bool,
    truncated: bool,
    stop_type: &'static str,
    stopping_word: &'a str,
    tokens_cached: usize,
    cache: Value,
}

impl Text {
    fn new(app: &App, prompt: Arc<[u32]>) -> Self {
        Self {
            prompt,
            generated: 0,
            has_new_line: false,
            ending: None,
            timings: None,
            content: String::new(),
            tokens: Vec::new(),
            probabilities: Probabilities::new(&app.model.tokenizer),
        }
    }

    fn push(&mut self, text: &str) {
        self.has_new_line |= text.contains('\n');
        self.content += text;
    }

    /// Takes what has come since the last call.
    fn take_chunk(&mut self, index: usize) -> Chunk {
        Chunk {
            index,
            content: std::mem::take(&mut self.content),
            tokens: std::mem::take(&mut self.tokens),
            stop: false,
            tokens_predicted: self.generated,
            tokens_evaluated: self.prompt.len(),
            completion_probabilities: self.probabilities.take(),
            prompt_progress: None,
            timings: self.timings.take(),
        }
    }
}

impl Completion {
    pub fn new(
        app: &Arc<App>,
        body: &Object<'_>,
        settings: Settings,
        submission: &Submission,
    ) -> Result<Self> {
        let response_fields = body.read("response_fields", response_fields)?.unwrap_or_default();
        let return_tokens = body.flag("return_tokens", false)? || settings.stream;
        let mut texts = Vec::new();
        // The choices of a prompt share one copy of it.
        for choices in submission.requests.chunks(settings.choices()) {
            let prompt: Arc<[u32]> = choices[0].prompt[..].into();
            submission.lease.grow(size_of_val(&*prompt))?;
            texts.extend(choices.iter().map(|_| Text::new(app, Arc::clone(&prompt))));
        }
        Ok(Self { app: Arc::clone(app), settings, return_tokens, response_fields, texts })
    }

    fn write_last_chunk(&mut self, index: usize, ending: &Ending, out: &mut Output) -> Result<()> {
        let text = &mut self.texts[index];
        let outcome = &ending.outcome;
        let last = LastChunk {
            chunk: Chunk {
                stop: true,
                tokens_predicted: ending.predicted(),
                timings: Some(ending.timings()),
                ..text.take_chunk(index)
            },
            id_slot: outcome.slot,
            model: self.app.name(),
            generation_settings: self.settings.to_json(),
            prompt: Spelled(&self.app.model.tokenizer, &text.prompt),
            has_new_line: text.has_new_line,
            truncated: outcome.summary.stop == Some(Stop::ContextFull),
            stop_type: ending.stop_type(),
            stopping_word: outcome.stop_string.as_deref().unwrap_or_default(),
            tokens_cached: outcome.summary.prompt_tokens + outcome.summary.decode_steps,
            cache: ending.cache(self.app.context),
        };
        if self.response_fields.is_empty() {
            return out.value(&last);
        }
        let mut all_fields = Output::new(self.app.memory.response());
        all_fields.value(&last)?;
        select(&Field::root(all_fields.as_ref())?.object()?, &self.response_fields, out)
    }
}

/// Writes an object with what each path, such as `timings/prompt_n`, leads to in `response`.
fn select(response: &Object<'_>, paths: &BTreeSet<String>, out: &mut Output) -> Result<()> {
    let find = |path: &str| {
        let mut names = path.split('/');
        let outermost = response.get(names.next()?)?;
        names.try_fold(outermost, |field, name| match field.kind() {
            Kind::Array => field.items().ok()?.nth(name.parse().ok()?),
            _ => field.object().ok()?.get(name),
        })
    };
    out.text("{")?;
    let found = paths.iter().filter_map(|path| Some((path, find(path)?)));
    for (index, (path, field)) in found.enumerate() {
        out.text(if index == 0 { "" } else { "," })?;
        out.value(path)?;
        out.text(":")?;
        out.text(field.json())?;
    }
    out.text("}")
}

impl Layout for Completion {
    fn progress(&mut self, index: usize, progress: Progress, out: &mut Output) -> Result<()> {
        out.event(&Chunk {
            prompt_progress: Some(report::progress(&progress)),
            timings: self.settings.wants_timings.then(|| report::timings_so_far(&progress)),
            ..self.texts[index].take_chunk(index)
        })
    }

    fn timings(&mut self, index: usize, summary: Summary) {
        self.texts[index].timings = Some(report::timings(&summary));
    }

    fn token(&mut self, index: usize, token: Token, out: Option<&mut Output>) -> Result<()> {
        let text = &mut self.texts[index];
        text.generated += 1;
        text.push(&token.text);
        text.tokens.extend(self.return_tokens.then_some(token.id));
        text.probabilities.push(token);
        out.map_or(Ok(()), |out| out.event(&text.take_chunk(index)))
    }

    fn end(
        &mut self,
        index: usize,
        ending: Ending,
        _: bool,
        out: Option<&mut Output>,
    ) -> Result<()> {
        let text = &mut self.texts[index];
        text.push(&ending.outcome.text);
        let Some(out) = out else {
            text.ending = Some(ending);
            return Ok(());
        };
        // Clients expect no text in a stream's last chunk.
        if !text.content.is_empty() {
            out.event(&text.take_chunk(index))?;
        }
        out.text("data: ")?;
        self.write_last_chunk(index, &ending, out)?;
        out.text("\n\n")
    }

    /// One text is an object, and several are a list.
    fn whole(&mut self, out: &mut Output) -> Result<()> {
        let endings: Vec<_> = self.texts.iter_mut().filter_map(|text| text.ending.take()).collect();
        if let [ending] = &endings[..] {
            return self.write_last_chunk(0, ending, out);
        }
        for (index, ending) in endings.iter().enumerate() {
            out.text(if index == 0 { "[" } else { "," })?;
            self.write_last_chunk(index, ending, out)?;
        }
        out.text("]")
    }
}
