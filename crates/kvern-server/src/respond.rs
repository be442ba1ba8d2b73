//! Sends what the engine generates: as one JSON body, or as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use kvern::{Request, Token};
use serde_json::Value;

use crate::app::{App, Job};
use crate::error::Result;
use crate::report::Ending;
use crate::worker::Update;

/// A comment this often keeps proxies from closing a stream that waits for its first token.
const PING: Duration = Duration::from_secs(30);

/// How a route lays out its answer. `index` tells the requests of one body apart. What is pushed to
/// `out` is an event of the stream; without a stream, the one value that is pushed is the body.
pub trait Layout: Send + 'static {
    /// What follows a stream's last value.
    const LAST_EVENT: &'static str;

    fn is_stream(&self) -> bool;
    fn token(&mut self, index: usize, token: &Token, out: &mut Vec<Value>);
    /// `is_last` once every request has ended.
    fn end(&mut self, index: usize, ending: Ending, is_last: bool, out: &mut Vec<Value>);
}

pub fn json(value: &impl std::fmt::Display) -> Response {
    ([(CONTENT_TYPE, "application/json; charset=utf-8")], value.to_string()).into_response()
}

pub async fn generate(
    app: &App,
    requests: Vec<Request>,
    mut layout: impl Layout,
) -> Result<Response> {
    let mut job = app.generate(requests).await?;
    if !layout.is_stream() {
        let mut out = Vec::new();
        while job.unfinished > 0 {
            advance(&mut job, &mut layout, &mut out).await?;
        }
        return Ok(json(&out.pop().unwrap_or_default()));
    }
    let events = futures_util::stream::unfold(Some((job, layout)), |state| async move {
        let (mut job, mut layout) = state?;
        let (text, goes_on) = next_events(&mut job, &mut layout).await;
        Some((Ok::<_, Infallible>(text), goes_on.then_some((job, layout))))
    });
    // nginx holds a response back unless it is told not to.
    let headers =
        [(CONTENT_TYPE, "text/event-stream"), (HeaderName::from_static("x-accel-buffering"), "no")];
    Ok((headers, Body::from_stream(events)).into_response())
}

async fn advance(job: &mut Job, layout: &mut impl Layout, out: &mut Vec<Value>) -> Result<()> {
    match job.next().await {
        (index, Update::Token(token)) => layout.token(index, &token, out),
        (index, Update::Done(ending)) => layout.end(index, ending, job.unfinished == 0, out),
        (_, Update::Failed(error)) => return Err(error),
    }
    Ok(())
}

/// The next text to send, and whether more will follow.
async fn next_events<L: Layout>(job: &mut Job, layout: &mut L) -> (String, bool) {
    let mut out = Vec::new();
    let some = async {
        while out.is_empty() && job.unfinished > 0 {
            advance(job, layout, &mut out).await?;
        }
        Result::<()>::Ok(())
    };
    let event = |value: &Value| format!("data: {value}\n\n");
    match tokio::time::timeout(PING, some).await {
        Err(_) => (":\n\n".to_owned(), true),
        Ok(Err(error)) => (event(&error.to_json()), false),
        Ok(Ok(())) if job.unfinished > 0 => (out.iter().map(event).collect(), true),
        Ok(Ok(())) => (out.iter().map(event).collect::<String>() + L::LAST_EVENT, false),
    }
}
