//! JSON as a template's values. Each key and string goes through `convert`.

use minijinja::Value;
use serde_json::{Map, Value as Json};

pub(super) fn pairs(
    object: &Map<String, Json>,
    convert: &mut dyn FnMut(&str) -> Value,
) -> Vec<(Value, Value)> {
    object.iter().map(|(key, json)| (convert(key), value(json, convert))).collect()
}

fn value(json: &Json, convert: &mut dyn FnMut(&str) -> Value) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(truth) => (*truth).into(),
        Json::Number(number) => {
            let whole = number.as_i64().map(Value::from).or(number.as_u64().map(Value::from));
            whole.unwrap_or_else(|| number.as_f64().into())
        }
        Json::String(text) => convert(text),
        Json::Array(items) => items.iter().map(|item| value(item, convert)).collect(),
        Json::Object(object) => Value::from_pairs(pairs(object, convert)),
    }
}
