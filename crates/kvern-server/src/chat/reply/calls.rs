//! Reads the text of a tool call.

use serde_json::{Map, Value};

use crate::chat::tools::{Function, Tools};

#[derive(Debug, PartialEq)]
pub struct Call {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

pub enum Fault {
    /// More text could still make a call of it.
    Unfinished,
    Malformed,
}

/// What stands between `<tool_call>` and its closing tag, in either style.
pub fn tagged(body: &str, tools: &Tools) -> Result<Call, Fault> {
    if let Some(rest) = body.trim_start().strip_prefix("<function=") {
        return xml(rest.trim_end().strip_suffix("</function>").ok_or(Fault::Unfinished)?, tools);
    }
    match serde_json::from_str(body) {
        Ok(call) => from_json(&call).ok_or(Fault::Malformed),
        Err(error) if error.is_eof() => Err(Fault::Unfinished),
        Err(_) => Err(Fault::Malformed),
    }
}

/// A reply that is nothing but calls. JSON that names none of the tools is an ordinary answer.
pub fn bare(mut text: &str, tools: &Tools) -> Option<Vec<Call>> {
    let mut calls = Vec::new();
    while !text.is_empty() {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
        let call = values.next()?.ok()?;
        tools.find(call["name"].as_str()?)?;
        calls.push(from_json(&call)?);
        text = text[values.byte_offset()..]
            .trim_start_matches(|c: char| c == ';' || c.is_whitespace());
    }
    Some(calls)
}

fn from_json(call: &Value) -> Option<Call> {
    let arguments = match call.get("arguments").or(call.get("parameters")) {
        None => Map::new(),
        Some(Value::String(text)) => serde_json::from_str(text).ok()?,
        Some(arguments) => arguments.as_object()?.clone(),
    };
    Some(call_of(call["name"].as_str()?, arguments))
}

/// What stands between `<function=` and `</function>`.
fn xml(text: &str, tools: &Tools) -> Result<Call, Fault> {
    const START: &str = "<parameter=";
    const END: &str = "</parameter>";
    let (name, mut rest) = text.split_once('>').ok_or(Fault::Malformed)?;
    let mut arguments = Map::new();
    while !rest.trim_start().is_empty() {
        let parameter = rest.trim_start().strip_prefix(START).and_then(|rest| rest.split_once('>'));
        let (key, tail) = parameter.ok_or(Fault::Malformed)?;
        // A value may quote the closing tag.
        let closes = |&(at, _): &(usize, &str)| {
            let after = tail[at + END.len()..].trim_start();
            after.is_empty() || after.starts_with(START)
        };
        let (end, _) = tail.match_indices(END).find(closes).ok_or(Fault::Unfinished)?;
        let value = tail[..end].strip_prefix('\n').unwrap_or(&tail[..end]);
        let value = value.strip_suffix('\n').unwrap_or(value);
        arguments.insert(key.to_owned(), typed(value, key, tools.find(name)));
        rest = &tail[end + END.len()..];
    }
    Ok(call_of(name, arguments))
}

/// The XML style quotes nothing, so only the schema tells `"5"` from 5. Templates write the
/// constants as Python does, and models have learnt that.
fn typed(text: &str, key: &str, function: Option<&Function>) -> Value {
    let is_text = function.is_some_and(|function| function.is_text(key));
    match text.trim() {
        "null" | "None" if !is_text || function.is_some_and(|f| f.is_nullable(key)) => Value::Null,
        _ if is_text => text.into(),
        "True" => true.into(),
        "False" => false.into(),
        json => serde_json::from_str(json).unwrap_or_else(|_| text.into()),
    }
}

fn call_of(name: &str, arguments: Map<String, Value>) -> Call {
    Call { name: name.to_owned(), arguments: Value::Object(arguments).to_string() }
}
