//! Messages and tools in OpenAI's JSON, for kvern's own command and Python package.

use kvern::Message;
use serde_json::{Map, Value};

use crate::Tool;

/// Each call's arguments become a text of JSON, as OpenAI's API has them.
pub fn from_message(message: &Message) -> Value {
    let mut fields = Map::from_iter([
        ("role".to_owned(), message.role.as_str().into()),
        ("content".to_owned(), message.content.as_str().into()),
    ]);
    fields.extend(message.fields.clone());
    for arguments in arguments_of_calls(&mut fields) {
        *arguments = arguments.to_string().into();
    }
    fields.into()
}

fn arguments_of_calls(fields: &mut Map<String, Value>) -> impl Iterator<Item = &mut Value> {
    let calls = fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.filter_map(|call| call.pointer_mut("/function/arguments"))
}

/// The error says what is wrong with which message.
pub fn to_messages(list: &Value) -> Result<Vec<Message>, String> {
    let entries = list.as_array().ok_or("the messages must be a list")?.iter().zip(1..);
    entries
        .map(|(entry, number)| {
            to_message(entry).map_err(|lack| format!("message {number} needs {lack}"))
        })
        .collect()
}

fn to_message(entry: &Value) -> Result<Message, &'static str> {
    let role = entry["role"].as_str().ok_or("a role")?;
    let content = match &entry["content"] {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        parts => {
            let texts = parts.as_array().and_then(|all| {
                all.iter().map(|it| it["text"].as_str()).collect::<Option<Vec<_>>>()
            });
            texts.ok_or("text for its content")?.join("\n")
        }
    };
    let mut message = Message::new(if role == "developer" { "system" } else { role }, content);
    for name in ["tool_calls", "tool_call_id", "name", "reasoning_content"] {
        message.fields.extend(
            Some(&entry[name]).filter(|it| !it.is_null()).map(|it| (name.to_owned(), it.clone())),
        );
    }
    for arguments in arguments_of_calls(&mut message.fields) {
        if let Some(text) = arguments.as_str() {
            *arguments = serde_json::from_str(text).map_err(|_| "JSON for its call's arguments")?;
        }
    }
    Ok(message)
}

/// Anthropic's form will do too. The error says what is wrong with which tool.
pub fn to_tools(list: &Value) -> Result<Vec<Tool>, String> {
    let entries = list.as_array().ok_or("the tools must be a JSON list")?.iter().zip(1..);
    entries
        .map(|(entry, number)| to_tool(entry).map_err(|lack| format!("tool {number} needs {lack}")))
        .collect()
}

fn to_tool(entry: &Value) -> Result<Tool, &'static str> {
    let function = entry.get("function").unwrap_or(entry);
    let name = function["name"].as_str().ok_or("a name")?;
    let parameters = match function.get("parameters").or(function.get("input_schema")) {
        Some(schema) => schema.as_object().ok_or("an object for its schema")?.clone(),
        None => Map::new(),
    };
    let mut tool =
        Tool::new(name, function["description"].as_str().unwrap_or_default(), parameters);
    tool.is_strict = function["strict"] == true;
    Ok(tool)
}
