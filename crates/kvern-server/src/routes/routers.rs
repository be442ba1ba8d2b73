//! What routers for vLLM and SGLang ask of a replica: a request's tokens, the load, and the model.

use axum::body::Body;
use axum::response::Response;
use serde::Serialize;
use serde_json::json;

use super::info::BUILD;
use super::{chat, messages, responses};
use crate::app::{App, Ready};
use crate::error::Result;
use crate::output::{self, Output};
use crate::prompt;
use crate::routes::text::answer;

/// As much of vLLM's rendered request as a router reads.
#[derive(Serialize)]
struct Rendered {
    token_ids: Vec<u32>,
}

fn write(app: &App, value: &impl Serialize) -> Result<Output> {
    let mut out = Output::new(app.memory.response());
    out.value(value).map(|()| out)
}

pub async fn render_chat(Ready(app): Ready, body: Body) -> Result<Output> {
    answer(app, body, |app, body| {
        write(app, &Rendered { token_ids: chat::request::read(app, body)?.all_tokens(app)? })
    })
    .await
}

pub async fn render_messages(Ready(app): Ready, body: Body) -> Result<Output> {
    answer(app, body, |app, body| {
        write(app, &Rendered { token_ids: messages::request::read(app, body)?.all_tokens(app)? })
    })
    .await
}

pub async fn render_response(Ready(app): Ready, body: Body) -> Result<Output> {
    answer(app, body, |app, body| {
        write(app, &Rendered { token_ids: responses::request::read(app, body)?.0.all_tokens(app)? })
    })
    .await
}

/// A list, with one for each prompt.
pub async fn render_completion(Ready(app): Ready, body: Body) -> Result<Output> {
    answer(app, body, |app, body| {
        let mut out = Output::new(app.memory.response());
        for (index, field) in
            prompt::list(&body.require("prompt")?, app.capacity())?.iter().enumerate()
        {
            out.text(if index == 0 { "[" } else { "," })?;
            out.value(&Rendered { token_ids: prompt::read(app, field)? })?;
        }
        out.text("]").map(|()| out)
    })
    .await
}

pub async fn load(Ready(app): Ready) -> Response {
    let usage = app.status.get().usage;
    output::json(&json!({ "load": usage.running + usage.waiting }))
}

pub async fn describe(Ready(app): Ready) -> Response {
    output::json(&json!({
        "model_path": app.name(),
        "served_model_name": app.name(),
        "is_generation": true,
        "context_length": app.context,
        "max_running_requests": app.slots,
        "max_total_num_tokens": app.status.get().usage.pool_tokens,
        "version": BUILD,
    }))
}
