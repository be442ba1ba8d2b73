//! `/slots`: what each is doing, and saving, restoring and erasing one.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use axum::body::Body;
use axum::extract::Query;
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use serde_json::{Value, json};

use crate::app::{App, Ready};
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::output;
use crate::report::milliseconds;
use crate::worker::{Command, SlotAction, SlotOutcome, SlotTask, Status};

type Parameters = Query<HashMap<String, String>>;

/// Leaves room for the suffix of the file that a save writes first.
const MAX_NAME_BYTES: usize = 200;

pub async fn list(Ready(app): Ready, query: Parameters) -> Result<Response> {
    if !app.options.lists_slots {
        let message = "this server does not list its slots: start it without --no-slots";
        return Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, message));
    }
    let Status { slots, can_draft, .. } = app.status.get();
    if query.get("fail_on_no_slot").is_some_and(|value| value != "0" && value != "false")
        && slots.iter().all(|slot| slot.request.is_some())
    {
        return Err(ApiError::unavailable("no slot available"));
    }
    let slots = slots.iter().enumerate().map(|(id, slot)| {
        let is_busy = slot.request.is_some();
        json!({
            "id": id,
            "id_task": slot.request.map_or(-1, |request| u64::from(request) as i64),
            "n_ctx": app.context,
            "speculative": can_draft,
            "is_processing": is_busy,
            "n_past": slot.tokens,
            "next_token": [{
                "has_next_token": is_busy,
                "n_remain": slot.remaining_tokens.map_or(-1, |count| count as i64),
                "n_decoded": slot.generated_tokens,
            }],
        })
    });
    Ok(output::json(&slots.collect::<Value>()))
}

pub async fn act(Ready(app): Ready, uri: Uri, query: Parameters, body: Body) -> Result<Response> {
    let id = uri.path().trim_start_matches("/slots/");
    let slot = id.parse().ok().filter(|&slot: &usize| slot < app.slots).ok_or_else(|| {
        ApiError::field("id_slot", format!("must be from 0 to {}, not {id}", app.slots - 1))
    })?;
    let (action, [tokens, bytes, time]): (fn(PathBuf) -> SlotAction, _) =
        match query.get("action").map(String::as_str) {
            Some("save") => (SlotAction::Save, ["n_saved", "n_written", "save_ms"]),
            Some("restore") => (SlotAction::Restore, ["n_restored", "n_read", "restore_ms"]),
            Some("erase") => {
                app.bodies.discard(body).await?;
                let erased = perform(&app, slot, SlotAction::Erase).await?;
                return Ok(output::json(&json!({ "id_slot": slot, "n_erased": erased.tokens })));
            }
            _ => return Err(ApiError::field("action", "must be save, restore or erase")),
        };
    let folder = app.options.slot_folder.clone().ok_or_else(|| {
        let message = "slots can be saved and restored only if the server has --slot-save-path";
        ApiError::new(StatusCode::NOT_IMPLEMENTED, message)
    })?;
    let (name, path) =
        app.bodies.read(body, move |body| file(&folder, &body.require("filename")?)).await?;
    let outcome = perform(&app, slot, action(path)).await?;
    Ok(output::json(&json!({
        "id_slot": slot,
        "filename": name,
        tokens: outcome.tokens,
        bytes: outcome.bytes,
        "timings": { time: milliseconds(outcome.time) },
    })))
}

async fn perform(app: &App, slot: usize, action: SlotAction) -> Result<SlotOutcome> {
    let _place = app.reserve(1)?;
    app.ask(|reply| Command::Slot(SlotTask { slot, action, reply })).await
}

/// The name and path of a plain file in `folder`. The rules are those of every platform at once, so
/// that a folder can move between them.
fn file(folder: &Path, field: &Field<'_>) -> Result<(String, PathBuf)> {
    let name = &*field.text()?;
    let stem = name.split('.').next().unwrap_or(name).trim_end().to_ascii_uppercase();
    let is_port = stem.chars().count() == 4 && stem.ends_with(char::is_numeric);
    let is_device = matches!(&*stem, "CON" | "PRN" | "AUX" | "NUL" | "CONIN$" | "CONOUT$")
        || is_port && (stem.starts_with("COM") || stem.starts_with("LPT"));
    if !(1..=MAX_NAME_BYTES).contains(&name.len())
        || name.contains(|c: char| c.is_control() || r#"/\:*?"<>|"#.contains(c))
        || name.starts_with(['.', ' '])
        || name.ends_with(['.', ' '])
        || is_device
    {
        return Err(field.expected(&format!("a plain file name of up to {MAX_NAME_BYTES} bytes")));
    }
    let path = folder.join(name);
    // A link could lead out of the folder, and a pipe would block the engine.
    if path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(field.error("names something other than a plain file"));
    }
    Ok((name.to_owned(), path))
}
