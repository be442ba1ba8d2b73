//! `/v1/messages`: Anthropic's API.

pub mod request;

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use kvern::{Progress, Stop, Token};
use serde_json::{Value, json};

use super::blocks::{Blocks, Change, Kind};
use crate::app::{App, Ready, random_id};
use crate::error::{Api, ApiError, Result};
use crate::log::Record;
use crate::output::Output;
use crate::report::Ending;
use crate::respond::{self, Layout};
use crate::settings::Settings;

pub async fn post(
    Ready(app): Ready,
    Extension(record): Extension<Record>,
    body: Body,
) -> Result<Response> {
    respond::generate(app, record, body, |app, body| {
        let mut settings = Settings::read(app, body)?;
        settings.keep_to_one_plain_text()?;
        // The first event has the count of cached tokens.
        settings.reports_progress = settings.stream;
        let (submission, parser) =
            request::read(app, body)?.submission(app, body, &mut settings)?;
        let layout = Reply {
            app: Arc::clone(app),
            id: format!("msg_{}", random_id()),
            blocks: Blocks::new(parser),
            content: Vec::new(),
            has_begun: false,
            ending: None,
        };
        Ok((submission, layout))
    })
    .await
}

pub async fn count_tokens(Ready(app): Ready, body: Body) -> Result<Output> {
    respond::compute(app, body, |app, body| {
        Ok(json!({ "input_tokens": request::read(app, body)?.count_tokens(app)? }))
    })
    .await
}

struct Reply {
    app: Arc<App>,
    id: String,
    blocks: Blocks,
    /// Each block, and its text. A stream keeps no text.
    content: Vec<(Kind, String)>,
    has_begun: bool,
    ending: Option<Ending>,
}

/// Here `input_tokens` are only those that were not cached.
fn usage(prompt_tokens: usize, reused_tokens: usize, output_tokens: usize) -> Value {
    json!({
        "input_tokens": prompt_tokens - reused_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": reused_tokens,
        "output_tokens": output_tokens,
    })
}

fn block(kind: &Kind, text: &str) -> Value {
    match kind {
        Kind::Thinking => json!({ "type": "thinking", "thinking": text, "signature": "" }),
        Kind::Text => json!({ "type": "text", "text": text }),
        Kind::Call(name) => {
            let input: Value = serde_json::from_str(text).unwrap_or_else(|_| json!({}));
            json!({ "type": "tool_use", "id": format!("toolu_{}", random_id()), "name": name, "input": input })
        }
    }
}

impl Reply {
    fn message(&self, content: Vec<Value>, usage: Value) -> Value {
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.app.name(),
            "content": content,
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage,
        })
    }

    /// The `stop_reason` and `stop_sequence`, and the usage.
    fn outcome(&self, ending: &Ending) -> (Value, Value) {
        let summary = ending.outcome.summary;
        let has_called = self.content.iter().any(|(kind, _)| matches!(kind, Kind::Call(_)));
        let reason = match summary.stop {
            Some(Stop::End) if has_called => "tool_use",
            Some(Stop::End) => "end_turn",
            Some(Stop::StopString) => "stop_sequence",
            Some(Stop::ContextFull) => "model_context_window_exceeded",
            _ => "max_tokens",
        };
        let stop = json!({ "stop_reason": reason, "stop_sequence": ending.outcome.stop_string });
        (stop, usage(summary.prompt_tokens, summary.reused_tokens, ending.predicted()))
    }

    fn apply(&mut self, changes: Vec<Change>, mut out: Option<&mut Output>) -> Result<()> {
        changes.into_iter().try_for_each(|change| match out.as_deref_mut() {
            Some(out) => self.send(change, out),
            None => {
                self.keep(change);
                Ok(())
            }
        })
    }

    fn keep(&mut self, change: Change) {
        match (change, self.content.last_mut()) {
            (Change::Open(kind), _) => self.content.push((kind, String::new())),
            (Change::Append(more), Some((_, text))) => *text += &more,
            (Change::Abandon(written), Some(last)) => *last = (Kind::Text, written),
            _ => {}
        }
    }

    fn send(&mut self, change: Change, out: &mut Output) -> Result<()> {
        let index = self.content.len().saturating_sub(1);
        let delta =
            |delta| json!({ "type": "content_block_delta", "index": index, "delta": delta });
        match (change, self.content.last().map(|(kind, _)| kind)) {
            (Change::Open(kind), _) => {
                let block = block(&kind, "");
                let index = self.content.len();
                self.content.push((kind, String::new()));
                out.typed_event(&json!({ "type": "content_block_start", "index": index, "content_block": block }))
            }
            (Change::Append(text), kind) => out.typed_event(&delta(match kind {
                Some(Kind::Thinking) => json!({ "type": "thinking_delta", "thinking": text }),
                Some(Kind::Call(_)) => json!({ "type": "input_json_delta", "partial_json": text }),
                _ => json!({ "type": "text_delta", "text": text }),
            })),
            (Change::Close | Change::Abandon(_), kind) => {
                if kind == Some(&Kind::Thinking) {
                    out.typed_event(&delta(json!({ "type": "signature_delta", "signature": "" })))?;
                }
                out.typed_event(&json!({ "type": "content_block_stop", "index": index }))
            }
        }
    }
}

impl Layout for Reply {
    fn progress(&mut self, _: usize, progress: Progress, out: &mut Output) -> Result<()> {
        if std::mem::replace(&mut self.has_begun, true) {
            return Ok(());
        }
        let message =
            self.message(Vec::new(), usage(progress.prompt_tokens, progress.reused_tokens, 0));
        out.typed_event(&json!({ "type": "message_start", "message": message }))
    }

    fn token(&mut self, _: usize, token: Token, out: Option<&mut Output>) -> Result<()> {
        let changes = self.blocks.push(&token);
        self.apply(changes, out)
    }

    fn end(
        &mut self,
        _: usize,
        ending: Ending,
        _: bool,
        mut out: Option<&mut Output>,
    ) -> Result<()> {
        let changes = self.blocks.finish(&ending);
        self.apply(changes, out.as_deref_mut())?;
        let Some(out) = out else {
            self.ending = Some(ending);
            return Ok(());
        };
        let (stop, usage) = self.outcome(&ending);
        out.typed_event(&json!({ "type": "message_delta", "delta": stop, "usage": usage }))?;
        out.typed_event(&json!({ "type": "message_stop" }))
    }

    fn whole(&mut self, out: &mut Output) -> Result<()> {
        let (mut stop, usage) = self.outcome(self.ending.as_ref().expect("the text has ended"));
        let content = self.content.iter().map(|(kind, text)| block(kind, text));
        let mut message = self.message(content.collect(), usage);
        for name in ["stop_reason", "stop_sequence"] {
            message[name] = stop[name].take();
        }
        out.value(&message)
    }

    fn error_event(&mut self, error: &ApiError) -> String {
        format!("event: error\ndata: {}\n\n", error.to_json_for(Api::Anthropic))
    }
}
