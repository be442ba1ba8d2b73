//! The routes that do not generate: `/tokenize`, `/detokenize`, `/apply-template`, and the count of
//! a chat's tokens.

use std::sync::Arc;

use axum::body::Body;
use kvern::EncodeOptions;
use kvern::model::TooLong;
use serde::Serialize;
use serde_json::json;

use super::chat;
use crate::app::{App, Ready};
use crate::error::Result;
use crate::field::Object;
use crate::output::{Array, Output};
use crate::prompt::{self, MAX_COUNTED_TOKENS as MAX_TOKENS};
use crate::respond;
use crate::tokens::Spelled;

#[derive(Serialize)]
struct Entry<'a> {
    id: u32,
    piece: Piece<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Piece<'a> {
    Text(&'a str),
    /// Part of a character.
    Bytes(&'a [u8]),
}

pub async fn tokenize(Ready(app): Ready, body: Body) -> Result<Output> {
    answer(app, body, |app, body| {
        let options = EncodeOptions::default()
            .add_special(body.flag("add_special", false)?)
            .parse_special(body.flag("parse_special", true)?);
        let with_pieces = body.flag("with_pieces", false)?;
        let content = body.require("content")?;
        let tokens = prompt::tokens(app, &content, options, MAX_TOKENS, |cause| match cause {
            TooLong::Tokens => content.error(format!("is over the limit of {MAX_TOKENS} tokens")),
            other => content.error(format!("cannot be tokenized: {other}")),
        })?;
        if !with_pieces {
            return object(app, "tokens", &tokens);
        }
        let entries = tokens.iter().map(|&id| {
            let bytes = app.model.tokenizer.token_bytes(id);
            Entry { id, piece: str::from_utf8(bytes).map_or(Piece::Bytes(bytes), Piece::Text) }
        });
        object(app, "tokens", &Array(entries))
    })
    .await
}

pub async fn detokenize(Ready(app): Ready, body: Body) -> Result<Output> {
    answer(app, body, |app, body| {
        let tokens = body.require("tokens")?.items()?.map(|item| prompt::token(app, &item));
        let tokens: Vec<_> = tokens.collect::<Result<_>>()?;
        object(app, "content", &Spelled(&app.model.tokenizer, &tokens))
    })
    .await
}

pub async fn apply_template(Ready(app): Ready, body: Body) -> Result<Output> {
    answer(app, body, |app, body| {
        let prompt = chat::request::read(app, body)?.prompt(app)?;
        let text = prompt.text();
        // `/completion` adds the BOS, and would otherwise get two.
        let tokenizer = &app.model.tokenizer;
        let bos = tokenizer.bos().filter(|_| tokenizer.adds_bos());
        let prompt = text.strip_prefix(&Spelled(tokenizer, bos.as_slice()).to_string());
        object(app, "prompt", &prompt.unwrap_or(text))
    })
    .await
}

pub async fn count_tokens(Ready(app): Ready, body: Body) -> Result<Output> {
    respond::compute(app, body, |app, body| {
        let count = chat::request::read(app, body)?.count_tokens(app)?;
        Ok(json!({ "object": "response.input_tokens", "input_tokens": count }))
    })
    .await
}

pub async fn answer(
    app: Arc<App>,
    body: Body,
    route: fn(&App, &Object<'_>) -> Result<Output>,
) -> Result<Output> {
    let shared = Arc::clone(&app);
    app.bodies.read(body, move |body| route(&shared, body)).await
}

/// A response with one member.
fn object(app: &App, name: &str, value: &impl Serialize) -> Result<Output> {
    let mut out = Output::new(app.memory.response());
    out.text(&format!(r#"{{"{name}":"#))?;
    out.value(value)?;
    out.text("}")?;
    Ok(out)
}
