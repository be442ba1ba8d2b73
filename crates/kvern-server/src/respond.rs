//! Sends what the engine generates: as one JSON body, or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use kvern::{Progress, Summary, Token};
use serde_json::Value;
use tokio::time::timeout;

use crate::app::App;
use crate::error::{ApiError, Result};
use crate::field::Object;
use crate::job::{Job, Submission};
use crate::log::Record;
use crate::output::Output;
use crate::report::Ending;
use crate::worker::{Update, token_bytes};

/// A comment this often keeps proxies from closing a stream that waits for its first token.
const PING: Duration = Duration::from_secs(30);
/// Events that are already waiting go out in one write, until it is this large.
const MAX_WRITE_BYTES: usize = 16 << 10;
/// In a response that is not streamed. Each takes some 70 bytes of JSON.
const MAX_PROBABILITIES: usize = 1_000_000;

/// How a route lays out its answer. `index` tells the texts of one body apart.
///
/// For a stream, `token` and `end` write events to `out`. Otherwise they get no `out`, and keep
/// what they are given for `whole`.
pub trait Layout: Send + 'static {
    fn token(&mut self, index: usize, token: Token, out: Option<&mut Output>) -> Result<()>;
    /// `is_last` once every text has ended.
    fn end(
        &mut self,
        index: usize,
        ending: Ending,
        is_last: bool,
        out: Option<&mut Output>,
    ) -> Result<()>;
    fn whole(&mut self, out: &mut Output) -> Result<()>;

    /// These three come only where the route has asked for them, and the first two only in a stream.
    fn progress(&mut self, _index: usize, _progress: Progress, _out: &mut Output) -> Result<()> {
        Ok(())
    }
    fn timings(&mut self, _index: usize, _summary: Summary) {}
    fn prompt_token(&mut self, _index: usize, _token: Token) {}

    /// The event that ends a stream which has failed.
    fn error_event(&mut self, error: &ApiError) -> String {
        format!("data: {}\n\n", error.to_json())
    }
}

/// Makes the engine's requests and a layout from a route's body.
type Reader<L> = fn(&Arc<App>, &Object<'_>) -> Result<(Submission, L)>;

/// Answers a request for text.
pub async fn generate<L: Layout>(
    app: Arc<App>,
    record: Record,
    body: Body,
    read: Reader<L>,
) -> Result<Response> {
    let shared = Arc::clone(&app);
    let (submission, layout) = app.bodies.read(body, move |body| read(&shared, body)).await?;
    let is_stream = submission.is_stream;
    let job = Job::submit(&app, submission, record).await?;
    if is_stream { Ok(stream(app, job, layout)) } else { whole(&app, job, layout).await }
}

/// Answers a request that needs no more than the tokenizer, with a small response.
pub async fn compute(
    app: Arc<App>,
    body: Body,
    route: fn(&App, &Object<'_>) -> Result<Value>,
) -> Result<Output> {
    let shared = Arc::clone(&app);
    let value = app.bodies.read(body, move |body| route(&shared, body)).await?;
    let mut out = Output::new(app.memory.response());
    out.value(&value).map(|()| out)
}

pub fn check_probabilities(count: usize) -> Result<()> {
    if count <= MAX_PROBABILITIES {
        return Ok(());
    }
    let message = format!(
        "the response is over the limit of {MAX_PROBABILITIES} log probabilities: stream it, or \
         ask for fewer texts, tokens or alternatives"
    );
    Err(ApiError::logged(StatusCode::BAD_REQUEST, message))
}

async fn whole(app: &App, mut job: Job, mut layout: impl Layout) -> Result<Response> {
    let mut probabilities = 0;
    while job.unfinished > 0 {
        match job.next().await {
            (index, Update::Token(token)) => {
                if token.log_probability.is_some() {
                    probabilities += 1 + token.alternatives.len();
                    check_probabilities(probabilities)?;
                } else {
                    // A layout keeps only the text and the id of such a token.
                    let kept = token.text.len() + size_of_val(&token.id);
                    job.tokens_lease.shrink(token_bytes(&token) - kept);
                }
                layout.token(index, token, None)?;
            }
            (index, Update::PromptToken(token)) => {
                probabilities += 1 + token.alternatives.len();
                check_probabilities(probabilities)?;
                layout.prompt_token(index, token);
            }
            (_, Update::Progress(_) | Update::Timings(_)) => {}
            (index, Update::Done(ending)) => {
                layout.end(index, *ending, job.unfinished == 0, None)?
            }
            (_, Update::Failed(error)) => return Err(*error),
        }
    }
    // Writing megabytes of JSON here would hold up the streams.
    let mut out = Output::new(app.memory.response());
    let write = move || {
        let _job = job;
        layout.whole(&mut out).map(|()| out.into_response())
    };
    tokio::task::spawn_blocking(write).await?
}

fn stream(app: Arc<App>, job: Job, layout: impl Layout) -> Response {
    let events = futures_util::stream::unfold(Some((app, job, layout)), |state| async move {
        let (app, mut job, mut layout) = state?;
        let mut out = Output::new(app.memory.response());
        let (bytes, goes_on) =
            match timeout(PING, write_events(&mut job, &mut layout, &mut out)).await {
                Ok(Ok(())) => (out.into_bytes(), job.unfinished > 0),
                Ok(Err(error)) => {
                    job.record.failed(&error);
                    (end_with(&out, &layout.error_event(&error)), false)
                }
                Err(_) if out.as_ref().is_empty() => (Bytes::from_static(b":\n\n"), true),
                Err(_) => (out.into_bytes(), true),
            };
        Some((Ok::<_, Infallible>(bytes), goes_on.then_some((app, job, layout))))
    });
    // nginx holds a response back unless it is told not to.
    let headers =
        [(CONTENT_TYPE, "text/event-stream"), (HeaderName::from_static("x-accel-buffering"), "no")];
    (headers, Body::from_stream(events)).into_response()
}

/// Waits for an event, and adds those that have come meanwhile. So a thread that falls behind the
/// engine makes fewer writes, and catches up.
async fn write_events(job: &mut Job, layout: &mut impl Layout, out: &mut Output) -> Result<()> {
    loop {
        match job.next().await {
            (index, Update::Token(token)) => {
                job.tokens_lease.shrink(token_bytes(&token));
                layout.token(index, token, Some(out))?;
            }
            (index, Update::PromptToken(token)) => layout.prompt_token(index, token),
            (index, Update::Progress(progress)) => layout.progress(index, progress, out)?,
            (index, Update::Timings(summary)) => layout.timings(index, *summary),
            (index, Update::Done(ending)) => {
                layout.end(index, *ending, job.unfinished == 0, Some(out))?
            }
            (_, Update::Failed(error)) => return Err(*error),
        }
        let written = out.as_ref().len();
        let wants_more = written == 0 || written < MAX_WRITE_BYTES && job.has_update();
        if job.unfinished == 0 || !wants_more {
            return Ok(());
        }
    }
}

/// The events in `out` that are whole, and then a last one.
fn end_with(out: &Output, event: &str) -> Bytes {
    let written = out.as_ref();
    let end = written.windows(2).rposition(|pair| pair == b"\n\n").map_or(0, |at| at + 2);
    [&written[..end], event.as_bytes()].concat().into()
}
