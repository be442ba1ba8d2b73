//! One item of a response's output, and the events that stream it.

use kvern_chat::Tool;
use serde_json::{Value, json};

use super::request::{Origin, Origins};
use crate::app::random_id;
use crate::routes::blocks::Kind;

enum Content {
    Reasoning,
    Message,
    /// With the id that its result will have.
    Call(Origin, String),
}

pub struct Item {
    id: String,
    content: Content,
    /// For a call, its arguments as JSON.
    text: String,
    /// How much of that has been streamed.
    sent: usize,
    pub status: &'static str,
}

impl Item {
    pub fn new(kind: Kind, origins: &Origins) -> Self {
        let (prefix, content) = match kind {
            Kind::Thinking => ("rs", Content::Reasoning),
            Kind::Text => ("msg", Content::Message),
            Kind::Call(name) => {
                let origin = origins.get(&name).cloned();
                let origin = origin.unwrap_or(Origin { name, namespace: None, is_custom: false });
                let prefix = if origin.is_custom { "ctc" } else { "fc" };
                (prefix, Content::Call(origin, format!("call_{}", random_id())))
            }
        };
        let id = format!("{prefix}_{}", random_id());
        Self { id, content, text: String::new(), sent: 0, status: "in_progress" }
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.content, Content::Reasoning)
    }

    fn is_custom(&self) -> bool {
        matches!(&self.content, Content::Call(origin, _) if origin.is_custom)
    }

    /// The text, the arguments, or a custom tool's input.
    fn value(&self) -> Value {
        if !self.is_custom() {
            return self.text.as_str().into();
        }
        let arguments: Value = serde_json::from_str(&self.text).unwrap_or_default();
        arguments[Tool::INPUT].as_str().unwrap_or_default().into()
    }

    /// The one part of a message or of thinking.
    fn part(&self) -> Option<Value> {
        match self.content {
            Content::Reasoning => Some(json!({ "type": "reasoning_text", "text": self.text })),
            Content::Message => Some(
                json!({ "type": "output_text", "text": self.text, "annotations": [], "logprobs": [] }),
            ),
            Content::Call(..) => None,
        }
    }

    pub fn to_json(&self) -> Value {
        let parts = Vec::from_iter(self.part().filter(|_| self.status != "in_progress"));
        let mut item = match &self.content {
            Content::Reasoning => json!({ "type": "reasoning", "summary": [], "content": parts }),
            Content::Message => json!({ "type": "message", "role": "assistant", "content": parts }),
            Content::Call(Origin { name, namespace, is_custom }, call_id) => {
                let [kind, member] = if *is_custom {
                    ["custom_tool_call", "input"]
                } else {
                    ["function_call", "arguments"]
                };
                let mut call =
                    json!({ "type": kind, "call_id": call_id, "name": name, member: self.value() });
                if let Some(namespace) = namespace {
                    call["namespace"] = namespace.as_str().into();
                }
                call
            }
        };
        item["id"] = self.id.as_str().into();
        item["status"] = self.status.into();
        item
    }

    /// What its events are named after, and the member in which the last has the whole text.
    fn stream_names(&self) -> [&'static str; 2] {
        match &self.content {
            Content::Reasoning => ["reasoning_text", "text"],
            Content::Message => ["output_text", "text"],
            Content::Call(..) if self.is_custom() => ["custom_tool_call_input", "input"],
            Content::Call(..) => ["function_call_arguments", "arguments"],
        }
    }

    fn event(&self, name: &str, member: &str, value: Value) -> Value {
        let mut event =
            json!({ "type": format!("response.{name}"), "item_id": self.id, member: value });
        if !matches!(self.content, Content::Call(..)) {
            event["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            event["logprobs"] = json!([]);
        }
        event
    }

    pub fn opening_events(&self) -> Vec<Value> {
        let added = json!({ "type": "response.output_item.added", "item": self.to_json() });
        let part = self.part().map(|part| self.event("content_part.added", "part", part));
        [added].into_iter().chain(part).collect()
    }

    /// Adds to the text, and gives the event for that.
    pub fn append(&mut self, more: &str) -> Option<Value> {
        self.text += more;
        let delta = if self.is_custom() { self.unsent_input()? } else { more.to_owned() };
        Some(self.event(&format!("{}.delta", self.stream_names()[0]), "delta", delta.into()))
    }

    /// The new part of the string in `{"input":"..."}`. A piece of the arguments ends between two
    /// escapes, which can be the halves of one character.
    fn unsent_input(&mut self) -> Option<String> {
        let start = self.sent.max(format!(r#"{{"{}":""#, Tool::INPUT).len());
        let unsent = self.text.get(start..).filter(|text| !text.is_empty())?;
        let closed = format!("\"{unsent}\"");
        let mut strings = serde_json::Deserializer::from_str(&closed).into_iter::<String>();
        let input = strings.next()?.ok()?;
        // After the string's own closing quote, nothing is left to send.
        self.sent = if strings.byte_offset() < closed.len() { usize::MAX } else { self.text.len() };
        Some(input).filter(|input| !input.is_empty())
    }

    pub fn closing_events(&self) -> Vec<Value> {
        let [name, member] = self.stream_names();
        let mut done = self.event(&format!("{name}.done"), member, self.value());
        if let Content::Call(origin, _) = &self.content {
            done["name"] = origin.name.as_str().into();
        }
        let part = self.part().map(|part| self.event("content_part.done", "part", part));
        let item = json!({ "type": "response.output_item.done", "item": self.to_json() });
        [done].into_iter().chain(part).chain([item]).collect()
    }
}
