//! Receives a request's JSON, whatever content type it claims: `curl -d` claims a form.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::{ApiError, Result};
use crate::field::{Field, Object};
use crate::memory::FREE_BYTES;

/// Room for about four million tokens.
const MAX_BYTES: usize = 16 << 20;
/// For all the bodies that are arriving or being parsed. Parsing takes a few times as much again.
const TOTAL_BYTES: usize = 64 << 20;
/// How long a body may wait for its share of that.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// A body has this long, and a second more for each [`MIN_BYTES_PER_SECOND`] that have come.
const GRACE: Duration = Duration::from_secs(30);
const MIN_BYTES_PER_SECOND: usize = 64 << 10;

pub struct Bodies {
    /// A permit for each byte.
    bytes: Arc<Semaphore>,
    grace: Duration,
}

impl Bodies {
    pub fn new() -> Self {
        Self { bytes: Arc::new(Semaphore::new(TOTAL_BYTES)), grace: GRACE }
    }

    /// Hands the body to `read` on another thread, since parsing, templates and tokenizing can each
    /// take long enough to hold up the streams.
    pub async fn read<T: Send + 'static>(
        &self,
        body: Body,
        read: impl FnOnce(&Object<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (bytes, permit) = self.receive(body).await?;
        let (client, _client_is_waiting) = oneshot::channel::<()>();
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            let bytes = bytes;
            if client.is_closed() {
                return Err(ApiError::invalid("the client has left"));
            }
            read(&Field::root(&bytes)?.object()?)
        });
        task.await?
    }

    pub async fn discard(&self, body: Body) -> Result<()> {
        self.receive(body).await.map(drop)
    }

    /// A small body never waits. A large one stops being read until there is room for all of it,
    /// so that many half-received bodies cannot block each other.
    async fn receive(&self, body: Body) -> Result<(Vec<u8>, Option<OwnedSemaphorePermit>)> {
        let declared = body.size_hint().exact().unwrap_or(MAX_BYTES as u64);
        if declared > MAX_BYTES as u64 {
            return Err(too_large());
        }
        let mut chunks = body.into_data_stream();
        let mut bytes = Vec::new();
        let mut permit = None;
        let mut started = Instant::now();
        loop {
            let earned = Duration::from_secs((bytes.len() / MIN_BYTES_PER_SECOND) as u64);
            let next = timeout_at(started + self.grace + earned, chunks.next()).await;
            let Some(chunk) = next.map_err(|_| self.too_slow())? else {
                return Ok((bytes, permit));
            };
            let chunk =
                chunk.map_err(|error| ApiError::invalid(format!("the body is broken: {error}")))?;
            let length = bytes.len() + chunk.len();
            if length > MAX_BYTES {
                return Err(too_large());
            }
            if length > FREE_BYTES && permit.is_none() {
                let waiting_since = Instant::now();
                permit = Some(self.reserve(declared as u32).await?);
                // The wait was not the client's fault.
                started += waiting_since.elapsed();
                bytes.reserve_exact((declared as usize).saturating_sub(bytes.len()));
            }
            bytes.extend_from_slice(&chunk);
        }
    }

    async fn reserve(&self, bytes: u32) -> Result<OwnedSemaphorePermit> {
        let permit = timeout(MAX_WAIT, Arc::clone(&self.bytes).acquire_many_owned(bytes)).await;
        permit.ok().and_then(Result::ok).ok_or_else(|| {
            ApiError::unavailable(format!(
                "other bodies have held the limit of {} MiB for {} s: try again later",
                TOTAL_BYTES >> 20,
                MAX_WAIT.as_secs()
            ))
        })
    }

    fn too_slow(&self) -> ApiError {
        let message = format!(
            "the body arrives too slowly: the limit is {} s, and 1 s more for each {} KiB",
            self.grace.as_secs(),
            MIN_BYTES_PER_SECOND >> 10
        );
        ApiError::logged(StatusCode::REQUEST_TIMEOUT, message)
    }
}

fn too_large() -> ApiError {
    let message = format!("the body is larger than the limit of {} MiB", MAX_BYTES >> 20);
    ApiError::logged(StatusCode::PAYLOAD_TOO_LARGE, message)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::pin::pin;

    use futures_util::{FutureExt, stream};

    use super::*;

    #[tokio::test]
    async fn a_body_that_drips_for_ever_meets_its_deadline() {
        let bodies = Bodies { grace: Duration::from_millis(50), ..Bodies::new() };
        let drips = stream::repeat(()).then(|()| async {
            tokio::time::sleep(Duration::from_millis(2)).await;
            Ok::<_, Infallible>(" ")
        });
        let error = bodies.discard(Body::from_stream(drips)).await.unwrap_err();
        assert_eq!(error.to_json()["error"]["code"], 408);
    }

    #[tokio::test]
    async fn a_large_body_waits_for_room_and_a_small_one_does_not() {
        let bodies = Bodies::new();
        let others = bodies.reserve(TOTAL_BYTES as u32).await.unwrap();
        bodies.discard(vec![b' '; FREE_BYTES].into()).await.unwrap();
        let mut large = pin!(bodies.discard(vec![b' '; FREE_BYTES + 1].into()));
        assert!(large.as_mut().now_or_never().is_none());
        drop(others);
        large.await.unwrap();
    }
}
