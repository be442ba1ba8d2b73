//! `/v1/rerank`, in the form of Jina's and Cohere's APIs, and of Text Embeddings Inference.

use axum::Extension;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use kvern::Pooling;
use serde_json::{Value, json};

use super::embeddings::{Batch, MAX_INPUTS};
use crate::app::Ready;
use crate::error::{ApiError, Result};
use crate::field::{Field, Kind};
use crate::log::Record;
use crate::output::Output;
use crate::{prompt, respond};

pub async fn post(
    Ready(app): Ready,
    Extension(record): Extension<Record>,
    body: Body,
) -> Result<Response> {
    respond::generate(app, record, body, |app, body| {
        let reranker = app.model.reranker.clone().ok_or_else(|| {
            ApiError::new(StatusCode::NOT_IMPLEMENTED, "this server does not rerank: start it with --rerank")
        })?;
        let query = body.require("query")?.text()?;
        // Text Embeddings Inference has `texts`, and a bare list for an answer.
        let is_bare = body.get("texts").is_some();
        let (name, score_name) = if is_bare { ("texts", "score") } else { ("documents", "relevance_score") };
        let field = body.require(name)?;
        let documents = field.items()?.take(MAX_INPUTS + 1).map(|item| document(&item));
        let documents: Vec<_> = documents.collect::<Result<_>>()?;
        if !(1..=MAX_INPUTS).contains(&documents.len()) {
            return Err(field.error(format!("must hold 1 to {MAX_INPUTS} documents")));
        }
        let count = body.read("top_n", |field| field.within(1, usize::MAX))?.unwrap_or(usize::MAX);
        let returns_text = body.flag("return_text", false)? || body.flag("return_documents", false)?;
        let texts = returns_text.then(|| documents.clone());

        let prompts = documents.iter().map(|document| {
            let tokens = reranker.prompt(&query, document, prompt::max_tokens(app));
            tokens.map_err(|cause| prompt::too_long(app, name, cause))
        });
        let (scorer, model) = (reranker.clone(), app.name().to_owned());
        let write = move |embeddings: &mut [Vec<f32>], tokens, out: &mut Output| {
            let mut scores = Vec::from_iter(embeddings.iter().map(|it| scorer.score(it)).enumerate());
            scores.sort_by(|a, b| b.1.total_cmp(&a.1));
            let entry = |&(index, score): &(usize, f32)| {
                let mut entry = json!({ "index": index, score_name: score });
                match &texts {
                    Some(texts) if is_bare => entry["text"] = texts[index].as_str().into(),
                    Some(texts) => entry["document"] = json!({ "text": texts[index] }),
                    None => {}
                }
                entry
            };
            let results: Value = scores.iter().take(count).map(entry).collect();
            let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
            match is_bare {
                true => out.value(&results),
                false => out.value(&json!({ "model": model, "object": "list", "usage": usage, "results": results })),
            }
        };
        let (submission, batch) = Batch::submit(app, Pooling::Rank, prompts, Box::new(write))?;
        submission.lease.grow(if returns_text { field.json().len() } else { 0 })?;
        Ok((submission, batch))
    })
    .await
}

fn document(field: &Field<'_>) -> Result<String> {
    match field.kind() {
        Kind::Object => Ok(field.object()?.require("text")?.text()?.into_owned()),
        _ => Ok(field.text()?.into_owned()),
    }
}
