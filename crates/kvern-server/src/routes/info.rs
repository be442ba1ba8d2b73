//! What the server is: `/health`, `/props` and `/v1/models`.

use axum::response::Response;
use serde_json::{Value, json};

use crate::app::{App, Ready};
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::output;
use crate::settings::Settings;
use crate::tokens::Spelled;

pub const BUILD: &str = concat!("kvern-", env!("CARGO_PKG_VERSION"));

pub async fn health(Ready(app): Ready) -> Result<Response> {
    match app.status.get().failure {
        Some(cause) => Err(ApiError::unavailable(format!("the device has failed: {cause}"))),
        None => Ok(output::json(&json!({ "status": "ok" }))),
    }
}

pub async fn props(Ready(app): Ready) -> Result<Response> {
    let defaults = Settings::read(&app, &Field::root(b"{}")?.object()?)?.to_json();
    let name = |id: Option<u32>| Spelled(&app.model.tokenizer, id.as_slice()).to_string();
    let format = app.model.format.as_ref().ok();
    Ok(output::json(&json!({
        "default_generation_settings": { "params": defaults, "n_ctx": app.context },
        "total_slots": app.slots,
        "model_alias": app.name(),
        "model_path": app.model.path,
        "modalities": { "vision": false, "audio": false },
        "endpoint_slots": app.options.lists_slots,
        "endpoint_props": false,
        "endpoint_metrics": true,
        "chat_template": format.map_or("", |format| format.template().source()),
        "chat_template_caps": {
            "supports_tools": format.is_some(),
            "supports_tool_calls": format.is_some(),
            "supports_parallel_tool_calls": format.is_some(),
            "supports_system_role": format.is_some(),
        },
        "bos_token": name(app.model.tokenizer.bos()),
        "eos_token": name(app.model.tokenizer.eos()),
        "build_info": BUILD,
        "is_sleeping": false,
    })))
}

/// `models` is the list as Ollama's clients read it, which llama-server gives too.
pub async fn models(Ready(app): Ready) -> Response {
    let entry = json!({ "name": app.name(), "model": app.name(), "capabilities": ["completion"] });
    output::json(&json!({ "object": "list", "data": [describe(&app)], "models": [entry] }))
}

/// The one model answers to any name, here as on the other routes.
pub async fn model(Ready(app): Ready) -> Response {
    output::json(&describe(&app))
}

fn describe(app: &App) -> Value {
    json!({
        "id": app.name(),
        "object": "model",
        "created": app.started,
        "owned_by": "kvern",
        "meta": app.model.meta,
    })
}
