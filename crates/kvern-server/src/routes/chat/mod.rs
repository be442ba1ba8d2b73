//! `/v1/chat/completions`.

pub mod request;

use std::mem::take;

use axum::Extension;
use axum::body::Body;
use axum::response::Response;
use kvern::Token;
use kvern_chat::{Part, ReplyParser};
use serde::Serialize;

use super::openai::{Choice, Envelope};
use crate::app::{Ready, random_id};
use crate::error::{ApiError, Result};
use crate::log::Record;
use crate::report::Ending;
use crate::respond;
use crate::settings::{MAX_ALTERNATIVES, Settings};
use crate::tokens::Probabilities;

pub async fn post(
    Ready(app): Ready,
    Extension(record): Extension<Record>,
    body: Body,
) -> Result<Response> {
    respond::generate(app, record, body, |app, body| {
        let mut settings = Settings::read(app, body)?;
        let alternatives = body.read("top_logprobs", |field| field.within(0, MAX_ALTERNATIVES))?;
        if body.flag("logprobs", false)? {
            settings.alternatives = alternatives.or(settings.alternatives).or(Some(0));
        } else if alternatives.is_some_and(|count| count > 0) {
            return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true"));
        }
        let (submission, parser) =
            request::read(app, body)?.submission(app, body, &mut settings)?;
        let replies =
            submission.requests.iter().map(|_| Reply::new(parser.clone(), settings.stream));
        let layout = Envelope::new(app, body, &settings, &submission, replies)?;
        Ok((submission, layout))
    })
    .await
}

struct Reply {
    parser: ReplyParser,
    is_stream: bool,
    has_begun: bool,
    calls_begun: usize,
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
    tool_calls: Vec<Call>,
}

/// A call, or in a stream the next piece of one. Only the first piece has the id, type and name.
#[derive(Default, Serialize)]
struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function,
}

#[derive(Default, Serialize)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

#[derive(Serialize)]
struct Logprobs {
    content: Probabilities,
}

impl Reply {
    fn new(parser: ReplyParser, is_stream: bool) -> Self {
        let (reasoning, content, calls) = Default::default();
        Self { parser, is_stream, has_begun: false, calls_begun: 0, reasoning, content, calls }
    }

    fn add(&mut self, part: Part) {
        match part {
            Part::Reasoning(text) => self.reasoning += &text,
            Part::Content(text) => self.content += &text,
            Part::CallStart(name) => {
                self.calls.push(Call {
                    index: self.is_stream.then_some(self.calls_begun),
                    id: Some(format!("call_{}", random_id())),
                    kind: Some("function"),
                    function: Function { name: Some(name), arguments: String::new() },
                });
                self.calls_begun += 1;
            }
            Part::CallArguments(json) => match self.calls.last_mut() {
                Some(call) => call.function.arguments += &json,
                None => self.calls.push(Call {
                    index: Some(self.calls_begun - 1),
                    function: Function { name: None, arguments: json },
                    ..Call::default()
                }),
            },
            // A stream cannot take back what it has sent of the call.
            Part::CallBroken(text) if !self.is_stream => {
                self.calls.pop();
                self.calls_begun -= 1;
                self.content += &text;
            }
            _ => {}
        }
    }
}

impl Choice for Reply {
    const ID_PREFIX: &'static str = "chatcmpl";
    const OBJECT: &'static str = "chat.completion";
    const CHUNK_OBJECT: &'static str = "chat.completion.chunk";
    type Members = Members;

    fn push(&mut self, token: &Token) {
        let text = self.parser.spell(&token.text, &token.controls);
        self.parser.push(&text).into_iter().for_each(|part| self.add(part));
    }

    fn finish(&mut self, ending: &Ending) -> &'static str {
        let text = self.parser.spell(&ending.outcome.text, &ending.outcome.controls);
        self.parser.finish(&text).into_iter().for_each(|part| self.add(part));
        match ending.finish_reason() {
            "stop" if self.calls_begun > 0 => "tool_calls",
            reason => reason,
        }
    }

    fn take(&mut self, probabilities: Option<Probabilities>) -> Members {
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
            tool_calls: take(&mut self.calls),
        });
        let logprobs = probabilities.map(|content| Logprobs { content });
        if self.is_stream {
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
