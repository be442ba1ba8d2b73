//! `/completion`: llama-server's own route, which continues a plain prompt.

use std::mem::take;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use kvern::{Request, Stop, Token};
use serde_json::{Value, json};

use super::Shared;
use crate::app::App;
use crate::error::Result;
use crate::field::Field;
use crate::grammar::{self, Grammar};
use crate::report::{self, Ending};
use crate::respond::{self, Layout};
use crate::settings::Settings;
use crate::{body, prompt};

/// More than a response has fields.
const MAX_NAMES: usize = 100;

pub async fn post(State(app): Shared, body: Body) -> Result<Response> {
    let (requests, layout) = body::read(&app, body, |app, body| {
        let settings = Settings::read(app, body)?;
        let names = body.read("response_fields", |field| {
            if field.items()?.count() > MAX_NAMES {
                return Err(field.error(format!("may hold up to {MAX_NAMES} names")));
            }
            field.items()?.map(|name| name.text().map(str::to_owned)).collect()
        })?;
        let return_tokens = body.flag("return_tokens", false)?;
        let requests = requests(app, body, &settings)?;
        let text = |request: &Request| Text {
            prompt: prompt::spell(&app.tokenizer, &request.prompt),
            prompt_tokens: request.prompt.len(),
            ..Text::default()
        };
        let (texts, names) = (requests.iter().map(text).collect(), names.unwrap_or_default());
        Ok((requests, Completion { app: Arc::clone(app), settings, return_tokens, names, texts }))
    })
    .await?;
    respond::generate(&app, requests, layout).await
}

/// The requests of a body that has a `prompt`.
pub fn requests(app: &App, body: &Field<'_>, settings: &Settings) -> Result<Vec<Request>> {
    let prompts = prompt::list(app, &body.require("prompt")?)?;
    let grammar = grammar::requested_json(body)?
        .map(|(source, json)| Grammar::compile(app, source, format!("start: {json}\n")));
    settings.requests(app, &prompts, grammar.transpose()?.as_ref())
}

struct Completion {
    app: Arc<App>,
    settings: Settings,
    return_tokens: bool,
    /// The only fields to give, if there are any.
    names: Vec<String>,
    texts: Vec<Text>,
}

#[derive(Default)]
struct Text {
    prompt: String,
    prompt_tokens: usize,
    generated: usize,
    has_new_line: bool,
    /// What has not been streamed.
    content: String,
    tokens: Vec<u32>,
    probabilities: Vec<Value>,
    result: Value,
}

impl Completion {
    /// A chunk with what the text has gathered.
    fn flush(&mut self, index: usize) -> Value {
        let text = &mut self.texts[index];
        let mut chunk = json!({
            "index": index,
            "content": take(&mut text.content),
            "tokens": take(&mut text.tokens),
            "stop": false,
            "tokens_predicted": text.generated,
            "tokens_evaluated": text.prompt_tokens,
        });
        if !text.probabilities.is_empty() {
            chunk["completion_probabilities"] = take(&mut text.probabilities).into();
        }
        chunk
    }

    fn select(&self, result: Value) -> Value {
        let field =
            |name: &String| Some((name.clone(), result.pointer(&format!("/{name}"))?.clone()));
        if self.names.is_empty() { result } else { self.names.iter().filter_map(field).collect() }
    }
}

impl Layout for Completion {
    const LAST_EVENT: &'static str = "";

    fn is_stream(&self) -> bool {
        self.settings.stream
    }

    fn token(&mut self, index: usize, token: &Token, out: &mut Vec<Value>) {
        let text = &mut self.texts[index];
        text.generated += 1;
        text.has_new_line |= token.text.contains('\n');
        text.content += &token.text;
        text.tokens.extend((self.return_tokens || self.settings.stream).then_some(token.id));
        text.probabilities.extend(report::probabilities(&self.app.tokenizer, token));
        if self.settings.stream {
            out.push(self.flush(index));
        }
    }

    fn end(&mut self, index: usize, ending: Ending, is_last: bool, out: &mut Vec<Value>) {
        let (outcome, summary) = (&ending.outcome, ending.outcome.summary);
        self.texts[index].content += &outcome.text;
        self.texts[index].has_new_line |= outcome.text.contains('\n');
        // Clients expect no text in a stream's last chunk.
        if self.settings.stream && !outcome.text.is_empty() {
            out.push(self.flush(index));
        }
        let mut result = self.flush(index);
        for (name, value) in [
            ("stop", true.into()),
            ("id_slot", outcome.slot.into()),
            ("model", self.app.name().into()),
            ("tokens_predicted", ending.predicted().into()),
            ("generation_settings", self.settings.to_json()),
            ("prompt", take(&mut self.texts[index].prompt).into()),
            ("has_new_line", self.texts[index].has_new_line.into()),
            ("truncated", (summary.stop == Some(Stop::ContextFull)).into()),
            ("stop_type", ending.stop_type().into()),
            ("stopping_word", outcome.stop_string.as_deref().unwrap_or_default().into()),
            ("tokens_cached", (summary.prompt_tokens + summary.decode_steps).into()),
            ("timings", ending.timings()),
            ("cache", ending.cache(self.app.context)),
        ] {
            result[name] = value;
        }
        self.texts[index].result = self.select(result);
        match &mut self.texts[..] {
            texts if self.settings.stream || texts.len() == 1 => {
                out.push(texts[index].result.take())
            }
            texts if is_last => out.push(texts.iter_mut().map(|text| text.result.take()).collect()),
            _ => {}
        }
    }
}
