//! The rules for one tool's arguments, in any syntax.
//!
//! llguidance compiles schemas to JSON itself. For the other syntaxes this walks the schema, and
//! hands it the parts that are JSON there too, such as numbers.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::writer::{MAX_FREE_PROPERTIES, Member, Writer};
use super::{Cause, lark, literal, regex, until};
use crate::Tool;
use crate::dialect::{Arguments, Literals, Spacing, Tags, expand};
use crate::tools::{list, resolve};

/// The keywords that the walk enforces, or that restrict nothing.
const WALKED: [&str; 21] = [
    "$defs",
    "$ref",
    "$schema",
    "additionalProperties",
    "anyOf",
    "const",
    "definitions",
    "enum",
    "exclusiveMaximum",
    "exclusiveMinimum",
    "items",
    "maxItems",
    "maxLength",
    "maximum",
    "minItems",
    "minLength",
    "minimum",
    "multipleOf",
    "properties",
    "required",
    "type",
];
const ANY_KEY: &str = r"[A-Za-z0-9_$.\-]{1,64}";
const PYTHON_STRING: &str = r#""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"#;

pub(super) struct ArgumentRules<'a> {
    pub writer: &'a mut Writer,
    pub tool: &'a Tool,
    /// The tool's schema, prepared.
    pub root: &'a Map<String, Value>,
    pub spacing: Spacing,
    /// The rules of the references that have been followed, and under the empty one that of any value.
    pub references: HashMap<String, String>,
}

impl ArgumentRules<'_> {
    /// Lark for all that stands between a call's head and its tail.
    pub fn all(&mut self, syntax: Arguments) -> Result<String, Cause> {
        let root = self.root;
        match syntax {
            Arguments::Tagged(tags) => self.tagged(tags),
            Arguments::Literal(Literals::Json) => self.json_object(),
            Arguments::Literal(Literals::Python) => {
                self.object(root, Literals::Python, "NAME~=~", r"~\)")
            }
            Arguments::Literal(Literals::Gemma) => {
                self.object(root, Literals::Gemma, "NAME:~", r"~\}")
            }
        }
    }

    fn pattern(&self, pattern: &str, name: &str) -> String {
        regex(&expand(pattern, name, self.spacing))
    }

    /// A rule for a part of the schema as JSON. It takes along the definitions that it may refer to.
    fn json(&mut self, schema: &Value) -> Result<String, Cause> {
        let mut schema = schema.clone();
        if schema.is_object() && schema.to_string().contains(r#""$ref":"#) {
            for name in ["$defs", "definitions"] {
                if let Some(definitions) = self.root.get(name) {
                    schema[name] = definitions.clone();
                }
            }
        }
        self.writer.json(schema, self.tool.is_strict, self.spacing)
    }

    /// The properties of a schema, each made a pair by `pair`. `None` if any key may come.
    fn members(
        &mut self,
        schema: &Map<String, Value>,
        mut pair: impl FnMut(&mut Self, &str, &Value) -> Result<String, Cause>,
    ) -> Result<Option<Vec<Member>>, Cause> {
        let is_open = schema.get("additionalProperties").is_some_and(|rest| *rest != false);
        let properties = schema.get("properties").and_then(Value::as_object).filter(|_| !is_open);
        let Some(properties) = properties else { return Ok(None) };
        if properties.len() > MAX_FREE_PROPERTIES {
            let cause =
                format!("an object has more than the limit of {MAX_FREE_PROPERTIES} properties");
            return if self.tool.is_strict { Err(cause) } else { Ok(None) };
        }
        let member = |(key, value): (&String, &Value)| {
            let is_required = list(schema, "required").iter().any(|name| name == key);
            Ok(Member { pair: pair(self, key, value)?, is_required })
        };
        properties.iter().map(member).collect::<Result<_, _>>().map(Some)
    }

    fn keeps_order(&self) -> bool {
        self.spacing == Spacing::Usual
    }

    fn json_object(&mut self) -> Result<String, Cause> {
        if let Some(grammar) = &self.tool.input_grammar {
            let input = self.writer.rule(lark::nested(grammar, true)?)?;
            let start = self.pattern(r#"\{~"NAME": ""#, Tool::INPUT);
            return Ok(format!("{start} {input} {}", self.pattern(r#""~\}"#, "")));
        }
        // llguidance keeps to the order of the schema, so a plain object is put together here.
        let root = self.root;
        let keywords = [
            "$defs",
            "$schema",
            "additionalProperties",
            "definitions",
            "properties",
            "required",
            "type",
        ];
        let is_plain = root.keys().all(|keyword| keywords.contains(&keyword.as_str()))
            && !refers_to_its_own_parts(root);
        let is_empty = root.get("properties").is_some_and(|listed| *listed == json!({}));
        let pair = |rules: &mut Self, key: &str, schema: &Value| {
            let key = regex_syntax::escape(&Value::from(key).to_string());
            Ok(format!("{} {}", rules.pattern("NAME: ", &key), rules.json(schema)?))
        };
        if is_plain
            && (is_empty || !self.keeps_order())
            && let Some(members) = self.members(root, pair)?
        {
            let [open, comma, close] = [r"\{~", "~, ", r"~\}"].map(|it| self.pattern(it, ""));
            return Ok(format!("{open} {}", self.writer.members(members, false, &comma, &close)?));
        }
        self.writer.json(root.clone().into(), self.tool.is_strict, self.spacing)
    }

    fn tagged(&mut self, tags: Tags) -> Result<String, Cause> {
        let end = self.pattern(tags.end, "");
        let pair = |rules: &mut Self, key: &str, schema: &Value| {
            let value = rules.tagged_value(tags, key, schema)?;
            Ok(format!("{} {value}", rules.pattern(tags.key, &regex_syntax::escape(key))))
        };
        match self.members(self.root, pair)? {
            Some(members) => self.writer.members(members, self.keeps_order(), "", &end),
            None => {
                let text = self.writer.lazy_rule(until(tags.close))?;
                Ok(format!("({} {text})* {end}", self.pattern(tags.key, ANY_KEY)))
            }
        }
    }

    /// A value with its padding and its closing tag.
    fn tagged_value(&mut self, tags: Tags, key: &str, schema: &Value) -> Result<String, Cause> {
        let padding = regex_syntax::escape(tags.padding);
        let before = match self.spacing {
            Spacing::Free if !padding.is_empty() => format!("(?:{padding})?"),
            _ => padding,
        };
        let after = before.clone() + &regex_syntax::escape(tags.close);
        let between = |value: &str| format!("{} ({value}) {}", regex(&before), regex(&after));
        if let Some(grammar) = &self.tool.input_grammar {
            let input = self.writer.rule(lark::nested(grammar, false)?)?;
            let close = [tags.padding, tags.close].concat();
            return Ok(format!("{} {input} {}", literal(tags.padding), literal(&close)));
        }

        let constants = [("null", "null|None"), ("boolean", "True|False")];
        let constants = constants.into_iter().filter(|(name, _)| self.tool.allows(key, name));
        let mut choices = Vec::from_iter(constants.map(|(_, words)| words.to_owned()));
        if !self.tool.allows(key, "string") {
            let mut choices = Vec::from_iter(choices.iter().map(|words| regex(words)));
            choices.push(self.json(schema)?);
            return Ok(between(&choices.join(" | ")));
        }
        match self.words(schema, 0) {
            Some(words) => choices.extend(words.iter().map(|word| regex_syntax::escape(word))),
            None => return self.text(schema, &before, &after, tags.close),
        }
        Ok(regex(&format!("{before}(?:{}){after}", choices.join("|"))))
    }

    /// The strings that a schema allows, if it lists them all.
    fn words(&self, schema: &Value, depth: usize) -> Option<Vec<String>> {
        let schema = schema.as_object().filter(|_| depth < 4)?;
        if let Some(target) = schema.get("$ref") {
            return self.words(&resolve(self.root, target.as_str()?)?.clone().into(), depth + 1);
        }
        let choices = [list(schema, "anyOf"), list(schema, "oneOf")].concat();
        if !choices.is_empty() {
            let strings = choices.iter().filter(|choice| choice["type"] != "null");
            let words: Option<Vec<_>> =
                strings.map(|choice| self.words(choice, depth + 1)).collect();
            return Some(words?.concat());
        }
        let values = Vec::from_iter(schema.get("const").into_iter().chain(list(schema, "enum")));
        let word = |value: &&Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        (!values.is_empty()).then(|| values.iter().map(word).collect())
    }

    /// A string that is written as it is, between two patterns. The second ends with `close`.
    fn text(
        &mut self,
        schema: &Value,
        before: &str,
        after: &str,
        close: &str,
    ) -> Result<String, Cause> {
        let mut conditions = Vec::from_iter(schema["pattern"].as_str().and_then(whole_match));
        let [least, most] = ["minLength", "maxLength"].map(|bound| schema[bound].as_u64());
        if least.or(most).is_some() {
            let most = most.map(|most| most.to_string()).unwrap_or_default();
            conditions.push(format!("(?s:.{{{},{most}}})", least.unwrap_or(0)));
        }
        if conditions.is_empty() {
            let start = if self.spacing == Spacing::Usual { before } else { "" };
            let close = regex_syntax::escape(close);
            return self.writer.lazy_rule(regex(&format!("{start}(?s:.*){close}")));
        }
        let conditions = Vec::from_iter(conditions.iter().map(|condition| regex(condition)));
        let has_close = regex(&format!("(?s:.*){}(?s:.*)", regex_syntax::escape(close)));
        // With a choice of padding, a bound on the length would be unclear.
        let [before, after] =
            [before, after].map(|it| regex(&it.replace("(?:", "").replace(")?", "")));
        self.writer
            .terminal(format!("{before} ({} & ~{has_close}) {after}", conditions.join(" & ")))
    }

    /// The members of an object in Python's or Gemma's syntax, and the pattern `close`.
    fn object(
        &mut self,
        schema: &Map<String, Value>,
        literals: Literals,
        key: &str,
        close: &str,
    ) -> Result<String, Cause> {
        let comma = self.pattern(if literals == Literals::Gemma { "~,~" } else { "~, " }, "");
        let close = self.pattern(close, "");
        let pair = |rules: &mut Self, name: &str, schema: &Value| {
            let value = rules.value(schema, literals)?;
            Ok(format!("{} {value}", rules.pattern(key, &regex_syntax::escape(name))))
        };
        match self.members(schema, pair)? {
            Some(members) => self.writer.members(members, self.keeps_order(), &comma, &close),
            None => {
                let rest = schema.get("additionalProperties").unwrap_or(&Value::Null);
                let pair =
                    format!("{} {}", self.pattern(key, ANY_KEY), self.value(rest, literals)?);
                Ok(format!("({pair} ({comma} {pair})*)? {close}"))
            }
        }
    }

    /// A rule for a value in one of those syntaxes.
    fn value(&mut self, whole: &Value, literals: Literals) -> Result<String, Cause> {
        let no_keywords = Map::new();
        let schema = whole.as_object().unwrap_or(&no_keywords);
        let is_enforced =
            |keyword: &&String| WALKED.contains(&keyword.as_str()) || *keyword == "pattern";
        if let Some(keyword) =
            schema.keys().find(|it| !is_enforced(it)).filter(|_| self.tool.is_strict)
        {
            return Err(format!("this model's syntax for calls has no way to keep to `{keyword}`"));
        }
        if let Some(grammar) = &self.tool.input_grammar {
            let quote =
                literal(if literals == Literals::Gemma { Literals::GEMMA_QUOTE } else { "\"" });
            let input = self.writer.rule(lark::nested(grammar, literals != Literals::Gemma)?)?;
            return self.writer.rule(format!("{quote} {input} {quote}"));
        }
        if let Some(reference) = schema.get("$ref").and_then(Value::as_str) {
            let target = resolve(self.root, reference).cloned().unwrap_or_default();
            return self.once(reference, |rules| rules.value(&target.into(), literals));
        }

        let mut choices = Vec::new();
        for choice in ["anyOf", "oneOf"].into_iter().flat_map(|keyword| list(schema, keyword)) {
            choices.push(self.value(choice, literals)?);
        }
        for constant in schema.get("const").into_iter().chain(list(schema, "enum")) {
            choices.push(self.constant(constant, literals)?);
        }
        let types = schema.get("type").into_iter().chain(list(schema, "type"));
        for name in
            types.filter_map(Value::as_str).filter(|_| choices.is_empty()).collect::<Vec<_>>()
        {
            choices.push(self.typed(name, whole, literals)?);
        }
        if !choices.is_empty() {
            return self.writer.rule(choices.join(" | "));
        }
        let types = ["string", "number", "boolean", "null", "array", "object"];
        self.once("", |rules| rules.value(&json!({ "type": types }), literals))
    }

    /// A rule that may refer to itself, and so gets its name before its body.
    fn once(
        &mut self,
        reference: &str,
        body: impl FnOnce(&mut Self) -> Result<String, Cause>,
    ) -> Result<String, Cause> {
        if let Some(name) = self.references.get(reference) {
            return Ok(name.clone());
        }
        let name = self.writer.new_name();
        self.references.insert(reference.to_owned(), name.clone());
        let body = body(self)?;
        self.writer.define(&name, &body).map(|()| name)
    }

    fn constant(&mut self, value: &Value, literals: Literals) -> Result<String, Cause> {
        let quote = Literals::GEMMA_QUOTE;
        Ok(match (value, literals) {
            (Value::String(text), Literals::Gemma) => literal(&[quote, text, quote].concat()),
            (Value::String(text), _) if !text.contains(['\'', '\\']) => {
                format!("{} | {}", literal(&format!("'{text}'")), literal(&value.to_string()))
            }
            (Value::Bool(true), _) => regex("[tT]rue"),
            (Value::Bool(false), _) => regex("[fF]alse"),
            (Value::Null, _) => regex("null|None"),
            (Value::Array(_) | Value::Object(_), _) => self.value(&Value::Null, literals)?,
            _ => literal(&value.to_string()),
        })
    }

    fn typed(&mut self, name: &str, schema: &Value, literals: Literals) -> Result<String, Cause> {
        let is_gemma = literals == Literals::Gemma;
        let has_bounds =
            ["pattern", "minLength", "maxLength"].iter().any(|it| schema.get(it).is_some());
        match name {
            "boolean" => Ok(regex("[tT]rue|[fF]alse")),
            "null" => Ok(regex("null|None")),
            "string" if is_gemma => {
                let quote = Literals::GEMMA_QUOTE;
                let text = self.text(schema, "", &regex_syntax::escape(quote), quote)?;
                Ok(format!("{} {text}", literal(quote)))
            }
            "string" if !has_bounds => Ok(regex(PYTHON_STRING)),
            "array" => {
                let item = self.value(&schema["items"], literals)?;
                let [open, comma, close] = [r"\[~", if is_gemma { "~,~" } else { "~, " }, r"~\]"]
                    .map(|pattern| self.pattern(pattern, ""));
                let least = schema["minItems"].as_u64().unwrap_or(0);
                let most = schema["maxItems"].as_u64().map(|most| most.max(1) - 1);
                let most = most.map(|most| most.to_string()).unwrap_or_default();
                let items = format!("{item} ({comma} {item}){{{},{most}}}", least.max(1) - 1);
                Ok(format!("{open} ({items}){} {close}", if least == 0 { "?" } else { "" }))
            }
            "object" => {
                let key = if is_gemma { "NAME:~" } else { r#"(?:"NAME"|'NAME'): "# };
                let schema = schema.as_object().cloned().unwrap_or_default();
                let members = self.object(&schema, literals, key, r"~\}")?;
                Ok(format!("{} {members}", self.pattern(r"\{~", "")))
            }
            _ => {
                let mut schema = schema.clone();
                schema["type"] = name.into();
                self.json(&schema)
            }
        }
    }
}

/// Whether a `$ref` points anywhere but into the definitions, so that a property cannot stand alone.
fn refers_to_its_own_parts(schema: &Map<String, Value>) -> bool {
    let text = Value::from(schema.clone()).to_string();
    let mut targets = text.split(r#""$ref":"#).skip(1);
    targets
        .any(|target| !target.starts_with("\"#/$defs/") && !target.starts_with("\"#/definitions/"))
}

/// A schema's pattern, which may match anywhere, as one for the whole text. `None` if it has anchors
/// other than at its ends.
fn whole_match(pattern: &str) -> Option<String> {
    let start = if pattern.starts_with('^') { "" } else { "(?s:.*)" };
    let end = if pattern.ends_with('$') && !pattern.ends_with(r"\$") { "" } else { "(?s:.*)" };
    let inner = &pattern[usize::from(start.is_empty())..];
    let inner = inner.strip_suffix('$').filter(|_| end.is_empty()).unwrap_or(inner);
    let is_anchored = inner.replace("[^", "").replace(r"\$", "").contains(['^', '$']);
    (!is_anchored).then(|| format!("{start}(?:{inner}){end}"))
}
