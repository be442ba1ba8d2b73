//! From JSON schemas to the rules of a grammar.

use serde_json::{Map, Value, json};

use super::cost;
use crate::error::{ApiError, Result};
use crate::field::{Field, Object};

/// Room to indent, but not to pad for ever, as small models otherwise do.
const SPACE: &str = r"( |\n{1,2}[ \t]{0,20})";

/// Makes rules of the schemas in one field of a request, which share the limit on their cost.
pub struct Schemas {
    field: &'static str,
    cost: f64,
}

impl Schemas {
    pub fn new(field: &'static str) -> Self {
        Self { field, cost: 0.0 }
    }

    /// Checks the limits of one schema, and returns its cost without counting it.
    pub fn check(&self, schema: &Value) -> Result<f64> {
        cost::estimate(schema).map_err(|cause| self.error(&cause))
    }

    /// The body of a rule for JSON that fits `schema`. `options` are llguidance's.
    pub fn rule(&mut self, schema: Map<String, Value>, options: Value) -> Result<String> {
        let mut schema = Value::Object(schema);
        self.cost += self.check(&schema)?;
        cost::check_cost(self.cost).map_err(|cause| self.error(&cause))?;
        // The parts of an `allOf` must leave room for each other's properties.
        if !schema.to_string().contains(r#""allOf":"#) {
            close(&mut schema);
        }
        schema["x-guidance"] = options;
        Ok(format!("%json {schema}"))
    }

    fn error(&self, cause: &str) -> ApiError {
        ApiError::field(self.field, format!("cannot be enforced: {cause}"))
    }
}

/// The JSON that a request asks for, if any: the field that asks, and the body of a rule.
pub fn requested_json(body: &Object<'_>) -> Result<Option<(&'static str, String)>> {
    let direct = body.read("json_schema", Field::to_map)?;
    let formatted = body.read("response_format", schema_of_format)?.flatten();
    let (field, schema) = match (direct, formatted) {
        (Some(_), Some(_)) => {
            return Err(ApiError::field("json_schema", "conflicts with `response_format`"));
        }
        (Some(schema), None) => ("json_schema", schema),
        (None, Some(schema)) => ("response_format", schema),
        (None, None) => return Ok(None),
    };
    let rule = Schemas::new(field).rule(schema, json!({ "whitespace_pattern": SPACE }))?;
    Ok(Some((field, rule)))
}

/// OpenAI puts the schema inside `json_schema`, and llama-server also takes it beside `type`.
fn schema_of_format(field: &Field<'_>) -> Result<Option<Map<String, Value>>> {
    let format = field.object()?;
    let kind = format.require("type")?;
    match &*kind.text()? {
        "text" => Ok(None),
        "json_object" => {
            let inner = format.read("json_schema", Field::object)?;
            let schema = inner.as_ref().unwrap_or(&format).read("schema", Field::to_map)?;
            Ok(schema.or_else(|| Some(Map::from_iter([("type".into(), "object".into())]))))
        }
        "json_schema" if format.get("schema").is_some() => format.read("schema", Field::to_map),
        "json_schema" => {
            format.require("json_schema")?.object()?.require("schema")?.to_map().map(Some)
        }
        _ => Err(kind.expected(r#""text", "json_object" or "json_schema""#)),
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
