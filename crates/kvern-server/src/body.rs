//! Receives a request's JSON, whatever content type it claims: `curl -d` claims a form.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;

use crate::app::App;
use crate::error::{ApiError, Result};
use crate::field::Field;

/// Room for about four million tokens.
const MAX_BYTES: usize = 16 << 20;
const MAX_PAUSE: Duration = Duration::from_secs(60);

/// Hands the body to `read` on a thread of its own, since parsing, templates, tokenizing and
/// compiling a grammar can each take long enough to hold up the streams.
pub async fn read<T: Send + 'static>(
    app: &Arc<App>,
    body: Body,
    read: impl FnOnce(&Arc<App>, &Field<'_>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (app, bytes) = (Arc::clone(app), receive(body).await?);
    let task = tokio::task::spawn_blocking(move || {
        let json = serde_json::from_slice(&bytes)
            .map_err(|error| ApiError::invalid(format!("the body is not valid JSON: {error}")))?;
        let root = Field::root(&json);
        root.object()?;
        read(&app, &root)
    });
    task.await
        .map_err(|error| ApiError::internal(format!("reading the request failed: {error}")))?
}

pub async fn receive(body: Body) -> Result<Vec<u8>> {
    let too_large = || {
        let message = format!("the body is larger than the limit of {} MiB", MAX_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let stalled = |_| {
        let message = format!("the body stopped arriving for {} s", MAX_PAUSE.as_secs());
        ApiError::new(StatusCode::REQUEST_TIMEOUT, message)
    };
    if body.size_hint().lower() > MAX_BYTES as u64 {
        return Err(too_large());
    }
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = tokio::time::timeout(MAX_PAUSE, chunks.next()).await.map_err(stalled)? {
        let chunk =
            chunk.map_err(|error| ApiError::invalid(format!("the body is broken: {error}")))?;
        if bytes.len() + chunk.len() > MAX_BYTES {
            return Err(too_large());
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}
