//! `/infill`: fills the gap at an editor's cursor.

use std::iter;

use axum::Extension;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use kvern::EncodeOptions;

use super::completion::Completion;
use crate::app::{App, Ready};
use crate::error::{ApiError, Result};
use crate::field::{Field, Object};
use crate::log::Record;
use crate::settings::Settings;
use crate::{grammar, prompt, respond};

/// The room that is left for the filling, where the request does not say how long it may be.
const USUAL_FILLING_TOKENS: usize = 256;
const NO_TOKENS: &str = "the model has no tokens for filling in the middle: use one that was trained to, such as Qwen2.5-Coder";

pub async fn post(
    Ready(app): Ready,
    Extension(record): Extension<Record>,
    body: Body,
) -> Result<Response> {
    respond::generate(app, record, body, |app, body| {
        let settings = Settings::read(app, body)?;
        let mut before = tokens(app, &body.require("input_prefix")?)?;
        before.extend(body.read("prompt", |field| tokens(app, field))?.unwrap_or_default());
        let after = tokens(app, &body.require("input_suffix")?)?;
        let gap = Gap { files: other_files(app, body)?, before, after };
        let prompt = gap.prompt(app, &settings);
        let prompt = prompt.ok_or_else(|| ApiError::new(StatusCode::NOT_IMPLEMENTED, NO_TOKENS))?;
        let submission =
            settings.submission(app, iter::once(Ok(prompt)), grammar::for_whole_text(body)?)?;
        let layout = Completion::new(app, body, settings, &submission)?;
        Ok((submission, layout))
    })
    .await
}

/// For OpenAI's completions: the prompt for the gap between two texts.
pub fn between(
    app: &App,
    settings: &Settings,
    before: &Field<'_>,
    after: &Field<'_>,
) -> Result<Vec<u32>> {
    let gap = Gap { files: Vec::new(), before: tokens(app, before)?, after: tokens(app, after)? };
    gap.prompt(app, settings)
        .ok_or_else(|| after.error(format!("cannot be used, since {NO_TOKENS}")))
}

/// Source code is text, whatever names of control tokens it has.
fn tokens(app: &App, field: &Field<'_>) -> Result<Vec<u32>> {
    let too_long = |cause| field.error(format!("cannot be tokenized: {cause}"));
    prompt::tokens(app, field, EncodeOptions::default(), prompt::MAX_COUNTED_TOKENS, too_long)
}

/// The chunks of `input_extra`, laid out as the files of a repository where the model knows of that.
fn other_files(app: &App, body: &Object<'_>) -> Result<Vec<u32>> {
    let tokenizer = &app.model.tokenizer;
    let markers = tokenizer.infill_tokens();
    let heading = |marker: Option<u32>, name: &str| match marker {
        Some(marker) => {
            [vec![marker], tokenizer.encode(&format!("{name}\n"), EncodeOptions::default())]
                .concat()
        }
        None => Vec::new(),
    };
    let mut files = heading(markers.repository, "project");
    for field in body.read("input_extra", Field::items)?.into_iter().flatten() {
        field.count_values(1)?;
        let chunk = field.object()?;
        let text = chunk.require("text")?;
        text.text()?;
        let name = chunk.read("filename", Field::text)?.unwrap_or("file".into());
        files.extend(heading(markers.file, &name[..name.floor_char_boundary(256)]));
        files.extend(tokens(app, &text)?);
        if markers.file.is_none() {
            files.extend(tokenizer.encode("\n\n", EncodeOptions::default()));
        }
        // Only the last context's worth can be used.
        if files.len() > 2 * app.context {
            files.drain(..files.len() - app.context);
        }
    }
    files.extend(heading(markers.file, "file"));
    Ok(files)
}

struct Gap {
    files: Vec<u32>,
    before: Vec<u32>,
    after: Vec<u32>,
}

impl Gap {
    /// An editor sends all that it has. As in llama-server, what does not fit is left out: the other
    /// files first, and then what is furthest from the gap. `None` if the model cannot fill gaps.
    fn prompt(&self, app: &App, settings: &Settings) -> Option<Vec<u32>> {
        let tokenizer = &app.model.tokenizer;
        let markers = tokenizer.infill_tokens();
        let [prefix, suffix, middle] = [markers.prefix?, markers.suffix?, markers.middle?];
        let bos = tokenizer.bos().filter(|_| tokenizer.adds_bos());

        let filling = settings.max_tokens().unwrap_or(USUAL_FILLING_TOKENS).min(app.context / 2);
        let room = (app.context - filling).saturating_sub(4);
        // What comes before the gap tells more.
        let after = self.after.len().min(room - self.before.len().min(3 * room / 4));
        let before = self.before.len().min(room - after);
        let files = self.files.len().min(room - after - before);
        let parts: [&[u32]; 7] = [
            bos.as_slice(),
            &self.files[self.files.len() - files..],
            &[prefix],
            &self.before[self.before.len() - before..],
            &[suffix],
            &self.after[..after],
            &[middle],
        ];
        Some(parts.concat())
    }
}
