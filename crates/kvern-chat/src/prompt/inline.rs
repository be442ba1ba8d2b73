//! Writes tools, calls and thinking into the text of messages, for a template that has no place for them.

use kvern::Message;
use serde_json::Value;

use super::Layout;
use crate::dialect::{Arguments, Literals};

/// For the system message. The syntax is [`crate::dialect::GENERIC`].
pub(super) fn tool_instructions(tools: &[Value]) -> String {
    let mut text = String::from("You can call these functions:\n<tools>\n");
    for tool in tools {
        text += &literal(tool, Literals::Json);
        text.push('\n');
    }
    text + "</tools>\n\n\
        To call one, write its name and arguments as JSON, in this form:\n\
        <tool_call>\n{\"name\": \"function_name\", \"arguments\": {\"argument\": \"value\"}}\n</tool_call>\n\
        The result comes back between <tool_response> tags. If no function is needed, just answer."
}

impl Layout {
    /// Puts thinking before the text of a turn, as the model wrote it.
    pub(super) fn inline_reasoning(&self, turn: &mut Message, reasoning: &str) {
        let thinking = self.dialect.thinking;
        let text = std::mem::take(&mut turn.content);
        push_marker(turn, thinking.open);
        let padding = if self.dialect.pads_thinking { thinking.padding } else { "" };
        turn.content.extend([padding, reasoning, padding]);
        push_marker(turn, thinking.close);
        turn.content.extend([self.after_thinking(), &text]);
    }

    /// Puts calls after it. The templates that leave this to the caller have JSON or Python.
    pub(super) fn inline_calls(&self, turn: &mut Message, calls: &[Value]) {
        let syntax = self.dialect.calls;
        let is_python = syntax.arguments == Arguments::Literal(Literals::Python);
        let written = calls.iter().map(|call| {
            let Some(name) = call["function"]["name"].as_str() else { return String::new() };
            let arguments = &call["function"]["arguments"];
            if !is_python {
                let arguments = literal(arguments, Literals::Json);
                return format!(r#"{{"name": {}, "arguments": {arguments}}}"#, Value::from(name));
            }
            let pair = |(key, value)| format!("{key}={}", literal(value, Literals::Python));
            let pairs = Vec::from_iter(arguments.as_object().into_iter().flatten().map(pair));
            format!("{name}({})", pairs.join(", "))
        });

        let start_line = |turn: &mut Message| {
            if !turn.content.is_empty() && !turn.content.ends_with('\n') {
                turn.content.push('\n');
            }
        };
        if syntax.list.is_some() {
            start_line(turn);
            push_marker(turn, syntax.usual_opener());
            turn.content += &format!("[{}]", Vec::from_iter(written).join(", "));
            if is_python {
                push_marker(turn, "<|tool_call_end|>");
            }
            return;
        }
        for call in written {
            start_line(turn);
            push_marker(turn, "<tool_call>");
            turn.content += &format!("\n{call}\n");
            push_marker(turn, "</tool_call>");
        }
    }
}

/// Adds a marker, which is a control token if the vocabulary has it as one.
fn push_marker(message: &mut Message, marker: &str) {
    message.markers.push(message.content.len());
    message.content += marker;
}

/// A value with the spaces that templates write in JSON, and perhaps with Python's constants.
fn literal(value: &Value, literals: Literals) -> String {
    match (value, literals) {
        (Value::Array(items), _) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|it| literal(it, literals))).join(", "))
        }
        (Value::Object(members), _) => {
            let pair = |(key, value): (&String, _)| {
                format!("{}: {}", Value::from(key.as_str()), literal(value, literals))
            };
            format!("{{{}}}", Vec::from_iter(members.iter().map(pair)).join(", "))
        }
        (Value::Bool(true), Literals::Python) => "True".into(),
        (Value::Bool(false), Literals::Python) => "False".into(),
        (Value::Null, Literals::Python) => "None".into(),
        _ => value.to_string(),
    }
}
