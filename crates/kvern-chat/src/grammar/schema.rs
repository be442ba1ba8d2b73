//! Readies a JSON schema for llguidance.

use serde_json::{Map, Value};

use super::{Cause, cost};

/// The formats that llguidance can enforce. By the specification, a format is only a remark.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];
/// These restrict nothing, and are most of the bytes of a tool's schema.
const REMARKS: [&str; 5] = ["$comment", "default", "description", "examples", "title"];

/// The schema to enforce and its cost, or which limit it is past. Unless it `is_strict`, that is
/// without the patterns that no automaton can follow, such as those that look ahead.
pub(super) fn prepare(schema: &Map<String, Value>, is_strict: bool) -> Result<(Value, f64), Cause> {
    let mut schema = Value::Object(schema.clone());
    let cost = cost::estimate(&schema)?;
    // The parts of an `allOf` must leave room for each other's properties.
    if !schema.to_string().contains(r#""allOf":"#) {
        close(&mut schema);
    }
    prune(&mut schema, is_strict);
    Ok((schema, cost))
}

fn prune(schema: &mut Value, is_strict: bool) {
    let Some(schema) = schema.as_object_mut() else { return };
    schema.retain(|keyword, value| match (keyword.as_str(), &*value) {
        ("format", Value::String(name)) => FORMATS.contains(&name.as_str()),
        ("pattern", Value::String(pattern)) => is_strict || is_regular(pattern),
        ("uniqueItems", Value::Bool(false)) => false,
        (keyword, _) => !REMARKS.contains(&keyword),
    });
    for (keyword, value) in schema {
        match (keyword.as_str(), value) {
            ("const" | "enum", _) => {}
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(members),
            ) => {
                members.values_mut().for_each(|member| prune(member, is_strict));
            }
            (_, Value::Array(items)) => items.iter_mut().for_each(|item| prune(item, is_strict)),
            (_, value) => prune(value, is_strict),
        }
    }
}

/// A pattern that is wrong in another way counts, so that the client hears of its mistake.
fn is_regular(pattern: &str) -> bool {
    use regex_syntax::ast::ErrorKind::{UnsupportedBackreference, UnsupportedLookAround};
    match regex_syntax::ast::parse::Parser::new().parse(pattern) {
        Ok(_) => ![r"\b", r"\B"].iter().any(|boundary| pattern.contains(boundary)),
        Err(error) => !matches!(error.kind(), UnsupportedLookAround | UnsupportedBackreference),
    }
}

/// Keeps objects to the properties that they list, as llama-server does, unless they say more.
fn close(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    let open =
        ["additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"];
    let listed = schema.get("properties").and_then(Value::as_object);
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let has_properties = listed.is_some();
    if let Some(listed) = listed.filter(|listed| !listed.is_empty())
        && required.all(|name| name.as_str().is_some_and(|name| listed.contains_key(name)))
        && !open.iter().any(|keyword| schema.contains_key(*keyword))
    {
        schema.insert("additionalProperties".into(), false.into());
    }
    for (keyword, value) in schema {
        match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(members)) => {
                members.values_mut().for_each(close);
            }
            ("anyOf" | "oneOf" | "prefixItems", Value::Array(items)) if !has_properties => {
                items.iter_mut().for_each(close);
            }
            ("items" | "additionalProperties", value) => close(value),
            _ => {}
        }
    }
}
