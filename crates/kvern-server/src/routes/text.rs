//! The routes that need no model: `/tokenize`, `/detokenize` and `/apply-template`.

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use kvern::EncodeOptions;
use serde_json::{Value, json};

use super::Shared;
use crate::chat::Conversation;
use crate::error::Result;
use crate::{body, prompt, respond};

pub async fn tokenize(State(app): Shared, body: Body) -> Result<Response> {
    body::read(&app, body, |app, body| {
        let options = EncodeOptions::default()
            .add_special(body.flag("add_special", false)?)
            .parse_special(body.flag("parse_special", true)?);
        let with_pieces = body.flag("with_pieces", false)?;
        let tokens = prompt::tokens(app, &body.require("content")?, options)?;
        let entry = |id| {
            if !with_pieces {
                return format!("{id}");
            }
            let bytes = app.tokenizer.token_bytes(id);
            let piece = str::from_utf8(bytes).map_or_else(|_| bytes.into(), Value::from);
            format!(r#"{{"id":{id},"piece":{piece}}}"#)
        };
        // Written as text, since millions of JSON values would take gigabytes.
        let mut list: String = tokens.into_iter().map(|id| entry(id) + ",").collect();
        list.pop();
        Ok(respond::json(&format_args!(r#"{{"tokens":[{list}]}}"#)))
    })
    .await
}

pub async fn detokenize(State(app): Shared, body: Body) -> Result<Response> {
    body::read(&app, body, |app, body| {
        let tokens = body.require("tokens")?.items()?.map(|item| prompt::token(app, &item));
        let content = prompt::spell(&app.tokenizer, &tokens.collect::<Result<Vec<_>>>()?);
        Ok(respond::json(&json!({ "content": content })))
    })
    .await
}

pub async fn apply_template(State(app): Shared, body: Body) -> Result<Response> {
    body::read(&app, body, |app, body| {
        let text = Conversation::read(app, body)?.render()?;
        // `/completion` adds the BOS, and would otherwise get two.
        let bos = app.tokenizer.bos().filter(|_| app.tokenizer.adds_bos());
        let prompt = text.strip_prefix(&prompt::spell(&app.tokenizer, bos.as_slice()));
        Ok(respond::json(&json!({ "prompt": prompt.unwrap_or(&text) })))
    })
    .await
}
