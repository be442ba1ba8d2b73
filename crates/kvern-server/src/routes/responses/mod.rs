//! `/v1/responses`: OpenAI's newer API, without the conversations that it stores.

mod item;
pub mod request;

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use kvern::{Progress, Summary, Token};
use serde_json::{Value, json};

use self::item::Item;
use self::request::Origins;
use super::blocks::{Blocks, Change};
use crate::app::{App, Ready, random_id, unix_time};
use crate::error::{Api, ApiError, Result};
use crate::field::Object;
use crate::log::Record;
use crate::output::Output;
use crate::report::{self, Ending};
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
        if body
            .read("top_logprobs", |field| field.within(0, usize::MAX))?
            .is_some_and(|count| count > 0)
        {
            return Err(ApiError::field(
                "top_logprobs",
                "is not supported here: use /v1/chat/completions",
            ));
        }
        // The first events go out as soon as the request has started.
        let wants_progress = std::mem::replace(&mut settings.reports_progress, settings.stream);
        let (conversation, origins) = request::read(app, body)?;
        let (submission, parser) = conversation.submission(app, body, &mut settings)?;
        let layout = Reply {
            envelope: envelope(app, body)?,
            blocks: Blocks::new(parser),
            origins,
            items: Vec::new(),
            reasoning_tokens: 0,
            events: 0,
            wants_progress,
            timings: None,
            ending: None,
        };
        Ok((submission, layout))
    })
    .await
}

pub async fn count_tokens(Ready(app): Ready, body: Body) -> Result<Output> {
    respond::compute(app, body, |app, body| {
        let count = request::read(app, body)?.0.count_tokens(app)?;
        Ok(json!({ "object": "response.input_tokens", "input_tokens": count }))
    })
    .await
}

/// A response before it has any output. It does not repeat the request's tools, which can be large.
fn envelope(app: &Arc<App>, body: &Object<'_>) -> Result<Value> {
    let choice = body.get("tool_choice").and_then(|field| field.text().ok());
    Ok(json!({
        "id": format!("resp_{}", random_id()),
        "object": "response",
        "created_at": unix_time(),
        "model": app.name(),
        "status": "in_progress",
        "error": null,
        "incomplete_details": null,
        "output": [],
        "parallel_tool_calls": body.flag("parallel_tool_calls", true)?,
        "tool_choice": choice.as_deref().unwrap_or("auto"),
        "tools": [],
        "store": false,
        "usage": null,
    }))
}

struct Reply {
    envelope: Value,
    blocks: Blocks,
    origins: Origins,
    items: Vec<Item>,
    reasoning_tokens: usize,
    /// How many have been sent.
    events: usize,
    wants_progress: bool,
    timings: Option<Summary>,
    ending: Option<Ending>,
}

impl Reply {
    fn numbered(&mut self, mut event: Value) -> Value {
        event["sequence_number"] = self.events.into();
        self.events += 1;
        event
    }

    fn apply(&mut self, changes: Vec<Change>, mut out: Option<&mut Output>) -> Result<()> {
        for change in changes {
            let events = match (change, self.items.last_mut()) {
                (Change::Open(kind), _) => {
                    let item = Item::new(kind, &self.origins);
                    let events = item.opening_events();
                    self.items.push(item);
                    events
                }
                (Change::Append(text), Some(item)) => Vec::from_iter(item.append(&text)),
                (closing, Some(item)) => {
                    item.status =
                        if matches!(closing, Change::Close) { "completed" } else { "incomplete" };
                    item.closing_events()
                }
                (_, None) => continue,
            };
            let Some(out) = out.as_deref_mut() else { continue };
            for mut event in events {
                event["output_index"] = (self.items.len() - 1).into();
                if let Some(summary) = &self.timings {
                    event["timings"] = report::timings(summary);
                }
                out.typed_event(&self.numbered(event))?;
            }
        }
        Ok(())
    }

    fn response(&self, ending: &Ending) -> Value {
        let summary = ending.outcome.summary;
        let mut response = self.envelope.clone();
        if ending.finish_reason() == "length" {
            response["status"] = "incomplete".into();
            response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        } else {
            response["status"] = "completed".into();
        }
        response["output"] = self.items.iter().map(Item::to_json).collect();
        response["usage"] = json!({
            "input_tokens": summary.prompt_tokens,
            "input_tokens_details": { "cached_tokens": summary.reused_tokens },
            "output_tokens": ending.predicted(),
            "output_tokens_details": { "reasoning_tokens": self.reasoning_tokens },
            "total_tokens": summary.prompt_tokens + ending.predicted(),
        });
        response
    }
}

impl Layout for Reply {
    fn progress(&mut self, _: usize, progress: Progress, out: &mut Output) -> Result<()> {
        let is_first = self.events == 0;
        if is_first {
            out.typed_event(
                &self.numbered(json!({ "type": "response.created", "response": self.envelope })),
            )?;
        }
        let mut event = json!({ "type": "response.in_progress", "response": self.envelope });
        if self.wants_progress {
            event["prompt_progress"] = report::progress(&progress);
        }
        if is_first || self.wants_progress {
            out.typed_event(&self.numbered(event))
        } else {
            Ok(())
        }
    }

    fn timings(&mut self, _: usize, summary: Summary) {
        self.timings = Some(summary);
    }

    fn token(&mut self, _: usize, token: Token, out: Option<&mut Output>) -> Result<()> {
        let changes = self.blocks.push(&token);
        self.apply(changes, out)?;
        self.reasoning_tokens += usize::from(self.items.last().is_some_and(Item::is_reasoning));
        Ok(())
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
        let response = self.response(&ending);
        let name = format!("response.{}", response["status"].as_str().unwrap_or_default());
        out.typed_event(
            &self.numbered(
                json!({ "type": name, "response": response, "timings": ending.timings() }),
            ),
        )
    }

    fn whole(&mut self, out: &mut Output) -> Result<()> {
        out.value(&self.response(self.ending.as_ref().expect("the text has ended")))
    }

    fn error_event(&mut self, error: &ApiError) -> String {
        let mut response = self.envelope.clone();
        response["status"] = "failed".into();
        response["error"] = error.to_json_for(Api::Responses)["error"].take();
        let event = self.numbered(json!({ "type": "response.failed", "response": response }));
        format!("event: response.failed\ndata: {event}\n\n")
    }
}
