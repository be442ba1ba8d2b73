//! `/v1/chat/completions`.

use std::mem::take;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use kvern::Token;
use serde_json::{Value, json};

use super::Shared;
use super::openai::{Choice, Envelope};
use crate::app::{App, random_id};
use crate::chat::{self, Conversation, Part, ReplyParser};
use crate::error::{ApiError, Result};
use crate::report::Ending;
use crate::settings::{MAX_ALTERNATIVES, Settings};
use crate::{body, respond};

pub async fn post(State(app): Shared, body: Body) -> Result<Response> {
    let (requests, layout) = body::read(&app, body, |app, body| {
        let mut settings = Settings::read(app, body)?;
        settings.is_reply = true;
        let alternatives = body.read("top_logprobs", |field| field.within(0, MAX_ALTERNATIVES))?;
        if body.flag("logprobs", false)? {
            settings.alternatives = alternatives.or(settings.alternatives).or(Some(0));
        } else if alternatives.is_some_and(|count| count > 0) {
            return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true"));
        }
        let (prompt, parser, grammar) = Conversation::read(app, body)?.prepare(app, body)?;
        let requests = settings.requests(app, &[prompt], grammar.as_ref())?;
        let replies = requests.iter().map(|_| Reply::new(parser.clone()));
        let layout = Envelope::new(app, body, &settings, replies)?;
        Ok((requests, layout))
    })
    .await?;
    respond::generate(&app, requests, layout).await
}

struct Reply {
    parser: ReplyParser,
    has_begun: bool,
    sent_calls: usize,
    /// What has not been sent.
    reasoning: String,
    content: String,
    calls: Vec<Value>,
}

impl Reply {
    fn new(parser: ReplyParser) -> Self {
        let (reasoning, content, calls) = Default::default();
        Self { parser, has_begun: false, sent_calls: 0, reasoning, content, calls }
    }

    fn parse(&mut self, text: &str, is_last: bool) {
        for part in self.parser.push(text, is_last) {
            match part {
                Part::Reasoning(text) => self.reasoning += &text,
                Part::Content(text) => self.content += &text,
                Part::Call { name, arguments } => self.calls.push(json!({
                    "id": format!("call_{}", random_id()),
                    "type": "function",
                    "function": { "name": name, "arguments": arguments },
                })),
            }
        }
    }
}

impl Choice for Reply {
    const ID_PREFIX: &'static str = "chatcmpl";
    const OBJECTS: [&'static str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn push(&mut self, app: &App, token: &Token) {
        self.parse(&token.text, false);
        if let Some(marker) = chat::marker(&app.tokenizer, token.id) {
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

    fn flush(&mut self, is_stream: bool, probabilities: Vec<Value>) -> Value {
        let mut message = json!({});
        if !std::mem::replace(&mut self.has_begun, true) {
            message =
                json!({ "role": "assistant", "content": self.calls.is_empty().then_some("") });
        }
        let texts = [("content", &mut self.content), ("reasoning_content", &mut self.reasoning)];
        for (name, text) in texts.into_iter().filter(|(_, text)| !text.is_empty()) {
            message[name] = take(text).into();
        }
        if !self.calls.is_empty() {
            for call in self.calls.iter_mut().filter(|_| is_stream) {
                call["index"] = self.sent_calls.into();
                self.sent_calls += 1;
            }
            message["tool_calls"] = take(&mut self.calls).into();
        }
        let mut choice =
            json!({ if is_stream { "delta" } else { "message" }: message, "logprobs": null });
        if !probabilities.is_empty() {
            choice["logprobs"]["content"] = probabilities.into();
        }
        choice
    }

    fn has_news(&self) -> bool {
        !(self.has_begun
            && self.reasoning.is_empty()
            && self.content.is_empty()
            && self.calls.is_empty())
    }
}
