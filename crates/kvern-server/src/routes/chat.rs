//! `/v1/chat/completions`.

use std::iter;
use std::mem::take;

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use kvern::Token;
use serde::Serialize;
use serde_json::{Value, json};

use super::openai::{Choice, Envelope};
use crate::app::{App, Ready, random_id};
use crate::chat::{Call, Conversation, Part, ReplyParser};
use crate::error::{ApiError, Result};
use crate::log::Record;
use crate::report::Ending;
use crate::settings::{MAX_ALTERNATIVES, Settings};
use crate::tokens::Probabilities;
use crate::{markers, respond};

pub async fn post(
    Ready(app): Ready,
    Extension(record): Extension<Record>,
    body: Body,
) -> Result<Response> {
    respond::generate(app, record, body, |app, body| {
        let mut settings = Settings::read(app, body)?;
        settings.is_reply = true;
        let alternatives = body.read("top_logprobs", |field| field.within(0, MAX_ALTERNATIVES))?;
        if body.flag("logprobs", false)? {
            settings.alternatives = alternatives.or(settings.alternatives).or(Some(0));
        } else if alternatives.is_some_and(|count| count > 0) {
            return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true"));
        }
        let (prompt, parser, grammar) = Conversation::read(app, body)?.prepare(app, body)?;
        let submission = settings.submission(app, iter::once(Ok(prompt)), grammar)?;
        // The parser keeps the tools' schemas until the reply has ended.
        if let Some(tools) = body.get("tools") {
            submission.lease.grow(tools.tree_bytes())?;
        }
        let replies = submission.requests.iter().map(|_| Reply::new(parser.clone()));
        let layout = Envelope::new(app, body, &settings, replies)?;
        Ok((submission, layout))
    })
    .await
}

struct Reply {
    parser: ReplyParser,
    has_begun: bool,
    sent_calls: usize,
    // These three hold what has not been sent yet.
    reasoning: String,
    content: String,
    calls: Vec<Call>,
}

#[derive(Serialize)]
struct Members {
    /// A stream has `delta`, and a whole response has `message`.
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message>,
    logprobs: Option<Logprobs>,
}

#[derive(Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// Absent, null or a string.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<String>>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
}

#[derive(Serialize)]
struct Logprobs {
    content: Probabilities,
}

impl Reply {
    fn new(parser: ReplyParser) -> Self {
        Self {
            parser,
            has_begun: false,
            sent_calls: 0,
            reasoning: String::new(),
            content: String::new(),
            calls: Vec::new(),
        }
    }

    fn parse(&mut self, text: &str, is_last: bool) {
        for part in self.parser.push(text, is_last) {
            match part {
                Part::Reasoning(text) => self.reasoning += &text,
                Part::Content(text) => self.content += &text,
                Part::Call(call) => self.calls.push(call),
            }
        }
    }

    fn take_calls(&mut self, is_stream: bool) -> Vec<Value> {
        let entry = |Call { name, arguments }| {
            let mut entry = json!({
                "id": format!("call_{}", random_id()),
                "type": "function",
                "function": { "name": name, "arguments": arguments },
            });
            if is_stream {
                entry["index"] = self.sent_calls.into();
            }
            self.sent_calls += 1;
            entry
        };
        self.calls.drain(..).map(entry).collect()
    }
}

impl Choice for Reply {
    const ID_PREFIX: &'static str = "chatcmpl";
    const OBJECT: &'static str = "chat.completion";
    const CHUNK_OBJECT: &'static str = "chat.completion.chunk";
    type Members = Members;

    fn push(&mut self, app: &App, token: &Token) {
        self.parse(&token.text, false);
        if let Some(marker) = markers::of_token(&app.model.tokenizer, token.id) {
            self.parse(marker, false);
        }
    }

    fn finish(&mut self, ending: &Ending) -> &'static str {
        self.parse(&ending.outcome.text, true);
        match ending.finish_reason() {
            "stop" if self.sent_calls + self.calls.len() > 0 => "tool_calls",
            reason => reason,
        }
    }

    fn take(&mut self, is_stream: bool, probabilities: Option<Probabilities>) -> Members {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        // The first message always has `content`, which is null if there are calls instead.
        let content = match take(&mut self.content) {
            text if !text.is_empty() => Some(Some(text)),
            empty => is_first.then(|| self.calls.is_empty().then_some(empty)),
        };
        let message = Some(Message {
            role: is_first.then_some("assistant"),
            content,
            reasoning_content: take(&mut self.reasoning),
            tool_calls: self.take_calls(is_stream),
        });
        let logprobs = probabilities.map(|content| Logprobs { content });
        if is_stream {
            Members { delta: message, message: None, logprobs }
        } else {
            Members { delta: None, message, logprobs }
        }
    }

    fn has_unsent(&self) -> bool {
        !self.has_begun
            || !self.reasoning.is_empty()
            || !self.content.is_empty()
            || !self.calls.is_empty()
    }
}
