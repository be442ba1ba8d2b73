//! The tools of a request, and the grammar of a call to one of them.

use std::fmt::Write;

use kvern::ChatTemplate;
use serde_json::{Map, Value, json};

use crate::error::{ApiError, Result};
use crate::field::{Field, Kind, Object};
use crate::grammar::{MAX_BYTES, Schemas};
use crate::markers::CALL;

/// How a model writes a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallStyle {
    /// `<tool_call>{"name": ..., "arguments": ...}</tool_call>`: Qwen 2.5 and 3.
    Hermes,
    /// `<tool_call><function=NAME><parameter=KEY>...`: Qwen 3.5 and Coder.
    Xml,
    /// `{"name": ..., "parameters": ...}` as the whole reply: Llama 3.
    Llama,
}

impl CallStyle {
    pub fn of(template: &ChatTemplate) -> Option<Self> {
        let has = |words: [&str; 2]| words.iter().all(|word| template.source().contains(word));
        [
            (Self::Xml, [CALL, "<parameter="]),
            (Self::Hermes, [CALL, "arguments"]),
            (Self::Llama, ["ipython", r#""parameters""#]),
        ]
        .into_iter()
        .find_map(|(style, words)| has(words).then_some(style))
    }
}

pub struct Function {
    pub name: String,
    /// A JSON schema.
    pub parameters: Value,
    pub is_strict: bool,
}

pub struct Tools {
    pub style: CallStyle,
    /// Those that the reply may call.
    pub functions: Vec<Function>,
    pub is_required: bool,
    pub is_parallel: bool,
}

impl Tools {
    /// The tools, and their definitions for the template. `None` if the reply is to call nothing.
    pub fn read(body: &Object<'_>, template: &ChatTemplate) -> Result<Option<(Self, Value)>> {
        let mut functions = Vec::new();
        let mut definitions = Vec::new();
        for tool in body.read("tools", Field::items)?.into_iter().flatten() {
            let definition = Value::Object(tool.to_map()?);
            functions.push(function(&tool.object()?, &definition)?);
            definitions.push(definition);
        }
        let mut is_parallel = body.flag("parallel_tool_calls", true)?;
        let is_required = match body.get("tool_choice") {
            None => false,
            Some(choice) if choice.kind() == Kind::Object => {
                let name = choice.object()?.require("function")?.object()?.require("name")?;
                let wanted = name.text()?;
                functions.retain(|function| function.name == wanted);
                if functions.is_empty() {
                    return Err(name.expected("the name of one of `tools`"));
                }
                is_parallel = false;
                true
            }
            Some(choice) => match choice.text().ok().as_deref() {
                Some("none") => return Ok(None),
                Some("auto") => false,
                Some("required") if functions.is_empty() => {
                    return Err(choice.error("needs `tools`"));
                }
                Some("required") => true,
                _ => return Err(choice.expected(r#""none", "auto", "required" or a function"#)),
            },
        };
        if functions.is_empty() {
            return Ok(None);
        }
        let style = CallStyle::of(template).ok_or_else(|| {
            let fault = "needs a chat template that calls tools as Qwen's or Llama 3's does";
            ApiError::field("tools", fault)
        })?;
        Ok(Some((Self { style, functions, is_required, is_parallel }, definitions.into())))
    }

    pub fn find(&self, name: &str) -> Option<&Function> {
        self.functions.iter().find(|function| function.name == name)
    }

    /// Rules with the spacing of the templates. `calls` is a reply of calls alone, and
    /// `text_or_calls` is any reply whose calls are valid.
    pub fn rules(&self) -> Result<String> {
        let mut schemas = Schemas::new("tools");
        let names: Vec<_> = (0..self.functions.len()).map(|index| format!("f{index}")).collect();
        let mut rules = String::from(match self.style {
            // Its template refuses a turn with two calls.
            CallStyle::Llama => "calls: call\ntext_or_calls: call | /(\\s*[^\\s{](?s:.*))?/\n",
            _ if self.is_parallel => {
                "calls: \"<tool_call>\" call (\"\\n<tool_call>\" call)*\n\
                 text_or_calls: (lead call)* /(?s:.*)/\n"
            }
            _ => "calls: \"<tool_call>\" call\ntext_or_calls: lead call | /(?s:.*)/\n",
        });
        rules +=
            "lead[lazy]: /(?s:.*)<tool_call>/\nverbatim[lazy]: /(?s:.*)\\n<\\/parameter>\\n/\n";
        let _ = writeln!(rules, "call: {}", names.join(" | "));
        for (rule, function) in names.iter().zip(&self.functions) {
            // A grammar of this size is refused anyway.
            if rules.len() > MAX_BYTES {
                break;
            }
            let name = Value::from(function.name.as_str());
            let parameters = || function.parameters.as_object().cloned().unwrap_or_default();
            let mut whole = || function.json_rule(parameters(), &mut schemas);
            let (start, arguments, end) = match self.style {
                CallStyle::Hermes => {
                    (format!("\n{{\"name\": {name}, \"arguments\": "), whole()?, "}\n</tool_call>")
                }
                CallStyle::Llama => {
                    (format!("{{\"name\": {name}, \"parameters\": "), whole()?, "}")
                }
                CallStyle::Xml => (
                    format!("\n<function={}>\n", function.name),
                    function.xml_rules(rule, &mut schemas)?,
                    "</function>\n</tool_call>",
                ),
            };
            let [start, end] = [&*start, end].map(Value::from);
            let _ = writeln!(rules, "{rule}: {start} {rule}_in {end}\n{rule}_in: {arguments}");
        }
        Ok(rules)
    }
}

impl Function {
    /// Whether the XML style writes this argument as it is, rather than as JSON.
    pub fn is_text(&self, key: &str) -> bool {
        let schema = &self.parameters["properties"][key];
        let target = schema["$ref"].as_str().and_then(|to| self.parameters.pointer(to.get(1..)?));
        allows(target.unwrap_or(schema), "string")
    }

    pub fn is_nullable(&self, key: &str) -> bool {
        allows(&self.parameters["properties"][key], "null")
    }

    /// As OpenAI does, only a strict function is refused for a keyword that cannot be enforced.
    fn json_rule(&self, schema: Map<String, Value>, schemas: &mut Schemas) -> Result<String> {
        let options = json!({
            "whitespace_flexible": false,
            "item_separator": ", ",
            "key_separator": ": ",
            "lenient": !self.is_strict,
            "coerce_one_of": !self.is_strict,
        });
        schemas.rule(schema, options)
    }

    /// The body of a rule for the arguments, and after it the rules that it names.
    fn xml_rules(&self, prefix: &str, schemas: &mut Schemas) -> Result<String> {
        const END: &str = r#""\n</parameter>\n""#;
        schemas.check(&self.parameters)?;
        let properties = self.parameters["properties"].as_object().into_iter().flatten();
        let required = self.parameters["required"].as_array().map_or(&[][..], Vec::as_slice);
        let mut body = String::from(r#""""#);
        let mut rules = String::new();
        for (index, (key, schema)) in properties.enumerate() {
            // Each rule repeats the definitions. A grammar of this size is refused anyway.
            if body.len() + rules.len() > MAX_BYTES {
                break;
            }
            let rule = format!("{prefix}_{index}");
            let words = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
            let words: Vec<_> =
                words.filter(|word| word.is_string()).map(Value::to_string).collect();
            let value = if !words.is_empty() {
                format!("({}) {END}", words.join(" | "))
            } else if self.is_text(key) {
                "verbatim".to_owned()
            } else {
                let mut schema = schema.as_object().cloned().unwrap_or_default();
                for name in ["$defs", "definitions"] {
                    schema
                        .extend(self.parameters.get(name).map(|defs| (name.into(), defs.clone())));
                }
                let _ = write!(rules, "\n{rule}: {}", self.json_rule(schema, schemas)?);
                format!("{rule} {END}")
            };
            let start = Value::from(format!("<parameter={key}>\n"));
            let optional = if required.iter().any(|name| name == key) { "" } else { "?" };
            let _ = write!(body, " ({start} {value}){optional}");
        }
        Ok(body + &rules)
    }
}

fn allows(schema: &Value, kind: &str) -> bool {
    let list = |keyword| schema[keyword].as_array().into_iter().flatten();
    schema["type"] == kind
        || list("type").any(|name| name == kind)
        || kind == "string" && list("enum").chain(schema.get("const")).any(Value::is_string)
        || list("anyOf").chain(list("oneOf")).any(|choice| allows(choice, kind))
}

/// `definition` is `tool` as a tree.
fn function(tool: &Object<'_>, definition: &Value) -> Result<Function> {
    let kind = tool.require("type")?;
    if kind.text()? != "function" {
        return Err(kind.expected(r#""function""#));
    }
    let function = tool.require("function")?.object()?;
    function.read("parameters", Field::object)?;
    let mut parameters =
        definition["function"]["parameters"].as_object().cloned().unwrap_or_default();
    if parameters.is_empty() {
        parameters.insert("additionalProperties".into(), false.into());
    }
    parameters.entry("type").or_insert("object".into());
    Ok(Function {
        name: function.require("name")?.text()?.into_owned(),
        parameters: parameters.into(),
        is_strict: function.flag("strict", false)?,
    })
}
