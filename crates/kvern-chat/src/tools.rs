//! The tools that one reply may call, and what their schemas say of each argument's type.

use serde_json::{Map, Value};

use crate::{ChatRequest, Error, Result, Tool, ToolChoice};

/// How many subschemas are searched for an argument's type. References may run in circles.
const MAX_SEARCHED: usize = 256;

#[derive(Debug)]
pub(crate) struct Callable {
    pub tools: Vec<Tool>,
    pub is_required: bool,
    pub is_parallel: bool,
}

impl Callable {
    /// `None` if the reply is to call nothing.
    pub fn of(request: &ChatRequest) -> Result<Option<Self>> {
        let (is_required, name) = match &request.tool_choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto => (false, None),
            ToolChoice::Required => (true, None),
            ToolChoice::Named(name) => (true, Some(name)),
        };
        let is_chosen = |tool: &&Tool| name.is_none_or(|name| tool.name == *name);
        let tools = Vec::from_iter(request.tools.iter().filter(is_chosen).cloned());
        if tools.is_empty() && is_required {
            return Err(Error::Invalid("a call is required, but no such tool is given".into()));
        }
        let is_parallel = request.parallel_calls && name.is_none();
        Ok((!tools.is_empty()).then_some(Self { tools, is_required, is_parallel }))
    }

    pub fn has_strict_tool(&self) -> bool {
        self.tools.iter().any(|tool| tool.is_strict)
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.tools.iter().position(|tool| tool.name == name)
    }
}

impl Tool {
    /// Whether the schema lets the argument `key` be of a JSON type such as `string`, however it says so.
    pub(crate) fn allows(&self, key: &str, json_type: &str) -> bool {
        let is_argument = |schema: &Map<String, Value>| {
            let argument = schema.get("properties").and_then(|listed| listed.get(key)?.as_object());
            argument.is_some_and(|argument| self.any_choice(argument, |it| has_type(it, json_type)))
        };
        self.any_choice(&self.parameters, is_argument)
    }

    /// Whether `test` holds for `schema`, or for one that it refers to or combines.
    fn any_choice(
        &self,
        schema: &Map<String, Value>,
        test: impl Fn(&Map<String, Value>) -> bool,
    ) -> bool {
        let mut pending = vec![schema];
        for _ in 0..MAX_SEARCHED {
            let Some(schema) = pending.pop() else { break };
            if test(schema) {
                return true;
            }
            let choices = ["anyOf", "oneOf", "allOf"].map(|keyword| list(schema, keyword));
            pending.extend(choices.into_iter().flatten().filter_map(Value::as_object));
            pending
                .extend(schema.get("$ref").and_then(|to| resolve(&self.parameters, to.as_str()?)));
        }
        false
    }
}

/// The part of `root` that a `$ref` points to.
pub(crate) fn resolve<'a>(
    root: &'a Map<String, Value>,
    reference: &str,
) -> Option<&'a Map<String, Value>> {
    let Some(path) = reference.strip_prefix("#/") else {
        return (reference == "#").then_some(root);
    };
    let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    root.get(first)?.pointer(rest)?.as_object()
}

/// The items of a keyword that takes a list.
pub(crate) fn list<'a>(schema: &'a Map<String, Value>, keyword: &str) -> &'a [Value] {
    schema.get(keyword).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn has_type(schema: &Map<String, Value>, json_type: &str) -> bool {
    let is_of_type = |value: &Value| match value {
        Value::String(_) => json_type == "string",
        Value::Bool(_) => json_type == "boolean",
        Value::Null => json_type == "null",
        _ => false,
    };
    schema.get("type").into_iter().chain(list(schema, "type")).any(|name| name == json_type)
        || schema.get("const").into_iter().chain(list(schema, "enum")).any(is_of_type)
}
