//! Holds a text to a grammar, with llguidance. Grammars are in its dialect of Lark.

use std::sync::Arc;

use kvern::Constraint;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::app::App;
use crate::chat;
use crate::error::{ApiError, Result};
use crate::field::Field;

/// llguidance has budgets of its own for the work of compiling, and of each token.
pub const MAX_BYTES: usize = 256 << 10;
/// Room to indent, but not to pad for ever, as small models otherwise do.
const SPACE: &str = r"( |\n{1,2}[ \t]{0,20})";

pub struct Compiler(ParserFactory);

impl Compiler {
    fn new(app: &App) -> Result<Self, String> {
        let word = |id| match app.tokenizer.token_bytes(id) {
            _ if app.end_tokens.contains(&id) => b"\xff<end>".to_vec(),
            _ if app.tokenizer.is_control(id) && chat::marker(&app.tokenizer, id).is_none() => {
                vec![]
            }
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => vec![],
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..app.vocab_size as u32).map(word).collect();
        let end = app.end_tokens.first().ok_or("the model has no token that ends a text")?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, *end), &words);
        let tokens: TokEnv =
            Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&app.end_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }
}

pub struct Grammar(Matcher);

impl Grammar {
    /// `source` is the name of the field that asked for it.
    pub fn compile(app: &App, source: &str, lark: String) -> Result<Self> {
        let refusal = |cause: &str| {
            // A position and the later lines point into the grammar, which the client never saw.
            let line = cause.lines().next().unwrap_or_default();
            let placed = line.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
            let cause = placed.map_or(line, |(_, cause)| cause);
            ApiError::field(source, format!("cannot be enforced: {cause}"))
        };
        if lark.len() > MAX_BYTES {
            return Err(refusal(&format!("it is over the limit of {} KiB", MAX_BYTES >> 10)));
        }
        let compiler = app.compiler.get_or_init(|| Compiler::new(app));
        let Compiler(factory) = compiler.as_ref().map_err(|cause| refusal(cause))?;
        let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
        matcher.compute_mask_or_eos().map_err(|error| refusal(&error.to_string()))?;
        Ok(Self(matcher))
    }

    pub fn constraint(&self) -> Box<dyn Constraint> {
        Box::new(Self(self.0.deep_clone()))
    }
}

impl Constraint for Grammar {
    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String> {
        let allowed = self.0.compute_mask_or_eos().map_err(|error| error.to_string())?;
        let words = allowed.as_slice().iter().chain(std::iter::repeat(&0));
        for (logits, word) in logits.chunks_mut(32).zip(words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        // Once the text is whole, only an end token can have been chosen.
        if self.0.is_stopped() {
            return Ok(());
        }
        self.0.consume_token(token).map_err(|error| error.to_string())
    }
}

/// The JSON that a request asks for, if any: the field that asks, and the body of a rule.
pub fn requested_json(body: &Field<'_>) -> Result<Option<(&'static str, String)>> {
    let rule = |schema: &Value| json_rule(schema, json!({ "whitespace_pattern": SPACE }));
    let schema = |field: &Field<'_>| field.object().map(|_| rule(field.value));
    let formatted = body.read("response_format", |format| {
        let kind = format.require("type")?;
        let holder = format.get("json_schema").unwrap_or_else(|| format.clone());
        match kind.text()? {
            "text" => Ok(None),
            "json_object" => Ok(holder
                .read("schema", schema)?
                .or_else(|| Some(rule(&json!({"type": "object"}))))),
            "json_schema" if format.get("schema").is_some() => format.read("schema", schema),
            "json_schema" => schema(&format.require("json_schema")?.require("schema")?).map(Some),
            _ => Err(kind.expected(r#""text", "json_object" or "json_schema""#)),
        }
    })?;
    match (body.read("json_schema", schema)?, formatted.flatten()) {
        (Some(_), Some(_)) => {
            Err(ApiError::field("json_schema", "conflicts with `response_format`"))
        }
        (Some(rule), None) => Ok(Some(("json_schema", rule))),
        (None, rule) => Ok(rule.map(|rule| ("response_format", rule))),
    }
}

/// The body of a rule for JSON that fits `schema`. `options` are llguidance's.
pub fn json_rule(schema: &Value, options: Value) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({}) };
    // The parts of an `allOf` must leave room for each other's properties.
    if !schema.to_string().contains(r#""allOf":"#) {
        close(&mut schema);
    }
    schema["x-guidance"] = options;
    format!("%json {schema}")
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
