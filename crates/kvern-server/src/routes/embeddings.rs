//! `/v1/embeddings` and `/embedding`, and what `/v1/rerank` shares with them.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use kvern::{Pooling, Request, Token};
use serde::Serialize;
use serde_json::json;

use crate::app::{App, Ready};
use crate::error::{ApiError, Result};
use crate::field::{Field, Object};
use crate::job::Submission;
use crate::log::Record;
use crate::output::{Array, Output};
use crate::prompt;
use crate::report::Ending;
use crate::respond::{self, Layout};

/// As in OpenAI's API.
pub const MAX_INPUTS: usize = 2048;

/// Writes a response, given each input's embedding and the tokens of them all.
type Writer = Box<dyn Fn(&mut [Vec<f32>], usize, &mut Output) -> Result<()> + Send>;

/// Gathers embeddings.
pub struct Batch {
    embeddings: Vec<Vec<f32>>,
    tokens: usize,
    write: Writer,
}

impl Batch {
    /// A prompt is read only once there is room for those before it.
    pub fn submit(
        app: &App,
        pooling: Pooling,
        prompts: impl Iterator<Item = Result<Vec<u32>>>,
        write: Writer,
    ) -> Result<(Submission, Self)> {
        let lease = app.memory.request();
        let mut requests = Vec::new();
        for prompt in prompts {
            let prompt = prompt?;
            if prompt.len() > app.context {
                return Err(app.too_long(prompt.len(), true));
            }
            let vectors = if pooling == Pooling::None { prompt.len() } else { 1 };
            lease.grow(4 * (prompt.len() + vectors * app.model.width))?;
            let mut request = Request::new(prompt);
            request.pooling = Some(pooling);
            requests.push(request);
        }
        let tokens = requests.iter().map(|request| request.prompt.len()).sum();
        let batch = Self { embeddings: vec![Vec::new(); requests.len()], tokens, write };
        // Each leaves its slot as soon as it is computed, so a batch may be longer than the queue.
        let places = requests.len().min(app.slots);
        Ok((
            Submission {
                requests,
                places,
                grammar: None,
                is_stream: false,
                wants_timings: false,
                lease,
            },
            batch,
        ))
    }
}

impl Layout for Batch {
    fn token(&mut self, _: usize, _: Token, _: Option<&mut Output>) -> Result<()> {
        Ok(())
    }

    fn end(&mut self, index: usize, ending: Ending, _: bool, _: Option<&mut Output>) -> Result<()> {
        self.embeddings[index] = ending.outcome.embedding;
        Ok(())
    }

    fn whole(&mut self, out: &mut Output) -> Result<()> {
        (self.write)(&mut self.embeddings, self.tokens, out)
    }
}

/// OpenAI's route: one vector for each input.
pub async fn openai(
    Ready(app): Ready,
    Extension(record): Extension<Record>,
    body: Body,
) -> Result<Response> {
    respond::generate(app, record, body, |app, body| {
        let pooling = pooling(app)?;
        if pooling == Pooling::None {
            let fault =
                "this route gives one vector for a text: use /embedding, or another --pooling";
            return Err(ApiError::invalid(fault));
        }
        let is_base64 = body.read("encoding_format", |field| match &*field.text()? {
            format @ ("float" | "base64") => Ok(format == "base64"),
            _ => Err(field.expected(r#""float" or "base64""#)),
        })?;
        let width = body.read("dimensions", |field| field.within(1, app.model.width))?;
        let norm = norm(body)?;
        let model = app.name().to_owned();
        let write = move |embeddings: &mut [Vec<f32>], tokens, out: &mut Output| {
            for embedding in &mut *embeddings {
                embedding.truncate(width.unwrap_or(usize::MAX));
                normalize(embedding, norm);
            }
            let entries = embeddings.iter().enumerate().map(|(index, values)| {
                let bytes = || Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
                let embedding = match is_base64 {
                    Some(true) => Vector::Base64(BASE64_STANDARD.encode(bytes())),
                    _ => Vector::Floats(values),
                };
                Entry { object: Some("embedding"), index, embedding }
            });
            let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
            out.value(&List { object: "list", model: &model, usage, data: Array(entries) })
        };
        Batch::submit(app, pooling, prompts(app, body)?, Box::new(write))
    })
    .await
}

/// llama-server's route: a list of vectors for each input, which has one unless nothing is pooled.
pub async fn native(
    Ready(app): Ready,
    Extension(record): Extension<Record>,
    body: Body,
) -> Result<Response> {
    respond::generate(app, record, body, |app, body| {
        let (pooling, norm, width) = (pooling(app)?, norm(body)?, app.model.width);
        let write = move |embeddings: &mut [Vec<f32>], _, out: &mut Output| {
            if pooling != Pooling::None {
                embeddings.iter_mut().for_each(|embedding| normalize(embedding, norm));
            }
            let entries = embeddings.iter().enumerate().map(|(index, values)| Entry {
                object: None,
                index,
                embedding: Array(values.chunks(width)),
            });
            out.value(&Array(entries))
        };
        Batch::submit(app, pooling, prompts(app, body)?, Box::new(write))
    })
    .await
}

#[derive(Serialize)]
struct List<'a, T> {
    object: &'static str,
    model: &'a str,
    usage: serde_json::Value,
    data: T,
}

#[derive(Serialize)]
struct Entry<T> {
    #[serde(skip_serializing_if = "Option::is_none")]
    object: Option<&'static str>,
    index: usize,
    embedding: T,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

fn pooling(app: &App) -> Result<Pooling> {
    match app.options.pooling {
        None | Some(Pooling::Rank) => {
            let message =
                "this server gives no embeddings: start it with --embeddings, and without --rerank";
            Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, message))
        }
        Some(pooling) => Ok(pooling),
    }
}

fn prompts<'a>(
    app: &'a Arc<App>,
    body: &Object<'a>,
) -> Result<impl Iterator<Item = Result<Vec<u32>>> + use<'a>> {
    let field = body.get("content").map_or_else(|| body.require("input"), Ok)?;
    Ok(prompt::list(&field, MAX_INPUTS)?.into_iter().map(|field| prompt::read(app, &field)))
}

/// llama-server's `embd_normalize`: the order of the norm, 0 for the largest value, and -1 for none.
fn norm(body: &Object<'_>) -> Result<Option<usize>> {
    Ok(body.read("embd_normalize", Field::count)?.unwrap_or(Some(2)))
}

fn normalize(values: &mut [f32], norm: Option<usize>) {
    let magnitudes = values.iter().map(|&value| f64::from(value).abs());
    let length = match norm {
        None => return,
        // This fills the range of 16-bit integers.
        Some(0) => magnitudes.fold(0.0, f64::max) / 32760.0,
        Some(order) => {
            magnitudes.map(|it| it.powf(order as f64)).sum::<f64>().powf(1.0 / order as f64)
        }
    };
    if length > 0.0 {
        values.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
    }
}
