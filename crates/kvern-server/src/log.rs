//! One line of the log for each request. It has no prompt, output, key or query in it.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use crate::error::{ApiError, Cause};
use crate::report::{Ending, milliseconds};

/// Proxies and dashboards ask for these every few seconds.
const POLLED: [&str; 6] =
    ["/health", "/v1/health", "/health_generate", "/get_load", "/metrics", "/slots"];
/// The client chooses the method and the path, so only this much of them is logged.
const MAX_REQUEST_CHARS: usize = 120;

/// A middleware that gives each request a [`Record`], as an extension.
pub async fn record(mut request: Request, next: Next) -> Response {
    let method = request.method();
    let path = request.uri().path();
    let characters = method.as_str().chars().chain([' ']).chain(path.chars());
    let record = Record(Arc::new(Mutex::new(Line {
        request: characters.take(MAX_REQUEST_CHARS).flat_map(char::escape_default).collect(),
        is_polling: matches!(*method, Method::GET | Method::HEAD) && POLLED.contains(&path),
        started: Instant::now(),
        status: None,
        cause: None,
        work: None,
    })));
    request.extensions_mut().insert(record.clone());
    let mut response = next.run(request).await;
    let mut line = record.line();
    line.status = Some(response.status());
    line.cause = response.extensions_mut().remove();
    response
}

/// What is known of a request so far. The line is logged when the last clone is dropped, which
/// for a stream is when it ends or its client leaves.
#[derive(Clone)]
pub struct Record(Arc<Mutex<Line>>);

impl Record {
    /// The engine has taken `texts` requests, with `prompt_tokens` in all.
    pub fn submitted(&self, texts: usize, prompt_tokens: usize) {
        self.line().work = Some(Work { unfinished: texts, prompt_tokens, ..Work::default() });
    }

    pub fn token(&self) {
        let line = &mut *self.line();
        if let Some(work) = &mut line.work {
            work.generated_tokens += 1;
            work.first_token.get_or_insert_with(|| line.started.elapsed());
        }
    }

    pub fn ended(&self, ending: &Ending) {
        if let Some(work) = &mut self.line().work {
            work.unfinished -= 1;
            work.cached_tokens += ending.outcome.summary.reused_tokens;
            work.stop_type = ending.stop_type();
        }
    }

    /// For an error that comes after the response's status has been sent.
    pub fn failed(&self, error: &ApiError) {
        self.line().cause = Some(error.cause());
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Line {
    /// The method and the path, escaped.
    request: String,
    is_polling: bool,
    started: Instant,
    /// `None` if the client left before there was a response.
    status: Option<StatusCode>,
    cause: Option<Cause>,
    work: Option<Work>,
}

/// Sums over the texts of one request.
#[derive(Default)]
struct Work {
    unfinished: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    generated_tokens: usize,
    first_token: Option<Duration>,
    /// Of the last text to end.
    stop_type: &'static str,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = self.status.as_ref().map_or("-", StatusCode::as_str);
        let total = milliseconds(self.started.elapsed());
        write!(f, "{} {status} total_ms={total:.1}", self.request)?;
        if let Some(work) = &self.work {
            if let Some(time) = work.first_token {
                write!(f, " first_token_ms={:.1}", milliseconds(time))?;
            }
            write!(f, " prompt={}", work.prompt_tokens)?;
            // The engine says how much it reused only at the end.
            if work.unfinished == 0 {
                write!(f, " cached={}", work.cached_tokens)?;
            }
            write!(f, " generated={}", work.generated_tokens)?;
        }
        match (&self.cause, self.status, &self.work) {
            (Some(Cause(cause)), ..) => write!(f, " {cause}"),
            (None, Some(_), None) => Ok(()),
            (None, Some(_), Some(Work { unfinished: 0, stop_type, .. })) => {
                write!(f, " end={stop_type}")
            }
            (None, ..) => f.write_str(" end=cancelled"),
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        // A 503 is an ordinary answer to a poll: the model is loading, or every slot is busy.
        let is_routine =
            matches!(self.status, Some(StatusCode::OK | StatusCode::SERVICE_UNAVAILABLE) | None);
        if self.is_polling && is_routine {
            tracing::debug!("{self}");
        } else if self.cause.is_some() {
            tracing::warn!("{self}");
        } else {
            tracing::info!("{self}");
        }
    }
}
