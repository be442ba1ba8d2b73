//! A reply, in the parts in which it streams and as a whole.

use kvern::Message;
use serde_json::{Value, json};

/// The next piece of a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// Some of the thinking.
    Reasoning(String),
    /// Some of the answer.
    Content(String),
    /// A call to the tool of this name begins.
    CallStart(String),
    /// Some of its arguments. Together they are a JSON object.
    CallArguments(String),
    /// The arguments are whole.
    CallEnd,
    /// They never will be, as the reply was cut short. This is the call as the model wrote it.
    CallBroken(String),
}

/// A call to a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The tool's.
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// The [`Part`]s of a reply, put together. A call that was cut short is text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// The thinking.
    pub reasoning: String,
    /// The answer.
    pub content: String,
    /// The calls, in order.
    pub calls: Vec<ToolCall>,
}

impl Reply {
    /// Adds the next part.
    pub fn push(&mut self, part: &Part) {
        match part {
            Part::Reasoning(text) => self.reasoning += text,
            Part::Content(text) => self.content += text,
            Part::CallStart(name) => {
                self.calls.push(ToolCall { name: name.clone(), arguments: String::new() });
            }
            Part::CallArguments(json) => {
                if let Some(call) = self.calls.last_mut() {
                    call.arguments += json;
                }
            }
            Part::CallEnd => {}
            Part::CallBroken(text) => {
                self.calls.pop();
                self.content += text;
            }
        }
    }

    /// The assistant's message, for the next request. Answer its calls with `tool` messages, in order.
    pub fn into_message(self) -> Message {
        let mut message = Message::new("assistant", self.content);
        if !self.reasoning.is_empty() {
            message.fields.insert("reasoning_content".into(), self.reasoning.into());
        }
        let entry = |ToolCall { name, arguments }| {
            let arguments: Value = serde_json::from_str(&arguments).unwrap_or_else(|_| json!({}));
            json!({ "type": "function", "function": { "name": name, "arguments": arguments } })
        };
        if !self.calls.is_empty() {
            message.fields.insert("tool_calls".into(), self.calls.into_iter().map(entry).collect());
        }
        message
    }
}

impl FromIterator<Part> for Reply {
    fn from_iter<I: IntoIterator<Item = Part>>(parts: I) -> Self {
        let mut reply = Self::default();
        parts.into_iter().for_each(|part| reply.push(&part));
        reply
    }
}
