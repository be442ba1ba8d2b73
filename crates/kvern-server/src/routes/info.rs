//! What the server is: `/health`, `/props` and `/v1/models`.

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use super::Shared;
use crate::app::App;
use crate::chat::CallStyle;
use crate::error::Result;
use crate::field::Field;
use crate::settings::Settings;
use crate::{prompt, respond};

pub const BUILD: &str = concat!("kvern-", env!("CARGO_PKG_VERSION"));

pub async fn health() -> Response {
    respond::json(&json!({ "status": "ok" }))
}

pub async fn props(State(app): Shared) -> Result<Response> {
    let defaults = Settings::read(&app, &Field::root(&json!({})))?.to_json();
    let name = |id: Option<u32>| prompt::spell(&app.tokenizer, id.as_slice());
    let style = app.template.as_ref().and_then(CallStyle::of);
    Ok(respond::json(&json!({
        "default_generation_settings": { "params": defaults, "n_ctx": app.context },
        "total_slots": app.slots,
        "model_alias": app.name(),
        "model_path": app.model_path,
        "modalities": { "vision": false, "audio": false },
        "endpoint_slots": true,
        "endpoint_props": false,
        "endpoint_metrics": true,
        "chat_template": app.template.as_ref().map_or("", |template| template.source()),
        "chat_template_caps": {
            "supports_tools": style.is_some(),
            "supports_tool_calls": style.is_some(),
            "supports_parallel_tool_calls": style.is_some_and(|style| style != CallStyle::Llama),
        },
        "bos_token": name(app.tokenizer.bos()),
        "eos_token": name(app.end_tokens.first().copied()),
        "build_info": BUILD,
        "is_sleeping": false,
    })))
}

/// `models` is the list as Ollama's clients read it, which llama-server gives too.
pub async fn models(State(app): Shared) -> Response {
    let entry = json!({ "name": app.name(), "model": app.name(), "capabilities": ["completion"] });
    respond::json(&json!({ "object": "list", "data": [describe(&app)], "models": [entry] }))
}

/// The one model answers to any name, here as on the other routes.
pub async fn model(State(app): Shared) -> Response {
    respond::json(&describe(&app))
}

fn describe(app: &App) -> Value {
    json!({
        "id": app.name(),
        "object": "model",
        "created": app.started,
        "owned_by": "kvern",
        "meta": app.model_meta,
    })
}
