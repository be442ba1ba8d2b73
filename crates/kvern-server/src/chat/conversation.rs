//! From a chat request to a prompt, and to what its reply must look like.

use std::sync::Arc;

use kvern::{ChatTemplate, EncodeOptions, Message};
use serde_json::{Map, Value, json};

use super::reply::ReplyParser;
use super::tools::Tools;
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::field::{Field, Kind, Object};
use crate::grammar::{self, Source};
use crate::markers::{END_THINK, THINK};
use crate::prompt;
use crate::tokens::Spelled;

/// What a message and a tool call count for in the request's limit on JSON values.
const MESSAGE_VALUES: usize = 3;
const CALL_VALUES: usize = 5;

pub struct Conversation {
    template: ChatTemplate,
    messages: Vec<Message>,
    /// A last message from the assistant is the start of the reply.
    opening: String,
    awaits_reply: bool,
    tools: Option<Arc<Tools>>,
    separate_reasoning: bool,
}

impl Conversation {
    pub fn read(app: &App, body: &Object<'_>) -> Result<Self> {
        let template = app.model.template.as_ref().ok_or_else(|| {
            ApiError::invalid("the model has no usable chat template: use /v1/completions")
        })?;
        let field = body.require("messages")?;
        let mut messages: Vec<_> =
            field.items()?.map(|item| message(template, &item)).collect::<Result<_>>()?;
        let awaits_reply = body.flag("add_generation_prompt", true)?;
        let opening = messages.pop_if(|last| {
            awaits_reply && last.role == "assistant" && !last.fields.contains_key("tool_calls")
        });
        if messages.is_empty() {
            return Err(field.error("must hold a message to reply to"));
        }

        let mut variables = app.options.template_variables.clone();
        match body.read("reasoning_effort", Field::text)?.as_deref() {
            Some("none") => variables.insert("enable_thinking".into(), false.into()),
            Some(effort) => variables.insert("reasoning_effort".into(), effort.into()),
            None => None,
        };
        if let Some(field) = body.get("chat_template_kwargs") {
            field.object()?.read("enable_thinking", Field::boolean)?;
            variables.extend(field.to_map()?);
        }
        let (tools, definitions) = Tools::read(body, template)?.unzip();
        variables.extend(definitions.map(|definitions| ("tools".into(), definitions)));
        let separate = body.read("reasoning_format", |field| match &*field.text()? {
            "none" => Ok(false),
            "auto" | "deepseek" => Ok(true),
            _ => Err(field.expected(r#""auto", "deepseek" or "none""#)),
        })?;
        Ok(Self {
            template: template.with_variables(variables),
            messages,
            opening: opening.map(|message| message.content).unwrap_or_default(),
            awaits_reply,
            tools: tools.map(Arc::new),
            separate_reasoning: separate.unwrap_or(app.options.separate_reasoning),
        })
    }

    pub fn render(&self) -> Result<String> {
        Ok(self.template.render(&self.messages, self.awaits_reply)? + &self.opening)
    }

    /// The prompt, a parser for its reply, and the grammar that `body` holds the reply to.
    pub fn prepare(
        &self,
        app: &App,
        body: &Object<'_>,
    ) -> Result<(Vec<u32>, ReplyParser, Option<Source>)> {
        let tokenizer = &app.model.tokenizer;
        let limit = prompt::max_tokens(app);
        let too_long = |cause| prompt::too_long(app, "messages", cause);
        let encoded =
            self.template.encode_within(tokenizer, &self.messages, self.awaits_reply, limit);
        let mut prompt = encoded?.map_err(too_long)?;
        // Some templates open the thinking themselves, and some close it too, to turn it off.
        let tail = Spelled(tokenizer, &prompt[prompt.len().saturating_sub(16)..]).to_string();
        let mut is_thinking = tail.trim_end().ends_with(THINK);
        let mut may_think =
            self.template.source().contains(END_THINK) && !tail.trim_end().ends_with(END_THINK);
        if !self.opening.is_empty() {
            let opens_thought = self.opening.trim_start().starts_with(THINK);
            // If the template has opened the thinking, close it before the start of an answer.
            let seam = if is_thinking && !opens_thought { "\n</think>\n\n" } else { "" };
            let opening = self.opening.trim_start().strip_prefix(THINK).filter(|_| is_thinking);
            let text = [seam, opening.unwrap_or(&self.opening)].concat();
            let tokens =
                tokenizer.encode_within(&text, EncodeOptions::default(), limit - prompt.len());
            prompt.extend(tokens.map_err(too_long)?);
            is_thinking = opens_thought && !text.contains(END_THINK);
            may_think = false;
        }

        let thought = match (is_thinking, may_think) {
            (true, _) => "thought /\\n{0,2}/",
            (false, true) => "(\"<think>\" thought /\\n{0,2}/)?",
            (false, false) => "",
        };
        let grammar = self.answer_rules(body)?.map(|(source, rules)| {
            let lark =
                format!("start: {thought} answer\nthought[lazy]: /(?s:.*)<\\/think>/\n{rules}");
            Source::new(source, lark)
        });
        let parser = ReplyParser::new(self.separate_reasoning, is_thinking, self.tools.clone());
        Ok((prompt, parser, grammar.transpose()?))
    }

    /// The field that restricts what follows the thinking, and rules for it that start at `answer`.
    fn answer_rules(&self, body: &Object<'_>) -> Result<Option<(&'static str, String)>> {
        Ok(match (grammar::requested_json(body)?, &self.tools) {
            (_, Some(tools)) if tools.is_required => {
                Some(("tools", format!("answer: calls\n{}", tools.rules()?)))
            }
            (Some((source, json)), Some(tools)) => {
                Some((source, format!("answer: calls | json\njson: {json}\n{}", tools.rules()?)))
            }
            (Some((source, json)), None) => Some((source, format!("answer: {json}\n"))),
            (None, Some(tools)) if tools.functions.iter().any(|function| function.is_strict) => {
                Some(("tools", format!("answer: text_or_calls\n{}", tools.rules()?)))
            }
            (None, _) => None,
        })
    }
}

fn message(template: &ChatTemplate, field: &Field<'_>) -> Result<Message> {
    field.count_values(MESSAGE_VALUES)?;
    let object = field.object()?;
    let role_field = object.require("role")?;
    let role = role_field.text()?;
    let role = match &*role {
        "developer" => "system",
        role @ ("system" | "user" | "assistant" | "tool") => role,
        _ => return Err(role_field.expected("system, developer, user, assistant or tool")),
    };
    let text = match role {
        "assistant" => object.read("content", content)?.unwrap_or_default(),
        _ => content(&object.require("content")?)?,
    };
    let mut message = Message::new(role, text);
    for name in ["name", "tool_call_id", "reasoning_content"] {
        if let Some(text) = object.read(name, Field::text)? {
            message.fields.insert(name.into(), text.into());
        }
    }
    if let Some(field) = object.get("tool_calls") {
        let calls: Vec<_> = field.items()?.map(|call| tool_call(&call)).collect::<Result<_>>()?;
        if !calls.is_empty() {
            if !template.source().contains("tool_calls") {
                return Err(field.error("has no place in this model's chat template"));
            }
            message.fields.insert("tool_calls".into(), calls.into());
        }
    }
    Ok(message)
}

fn content(field: &Field<'_>) -> Result<String> {
    match field.kind() {
        Kind::String => return Ok(field.text()?.into_owned()),
        Kind::Array => {}
        _ => return Err(field.expected("a string or an array of parts")),
    }
    let mut text = String::new();
    for (index, part) in field.items()?.enumerate() {
        let part = part.object()?;
        let kind = part.require("type")?;
        if kind.text()? != "text" {
            return Err(kind.expected(r#""text", since only text is supported"#));
        }
        if index > 0 {
            text.push('\n');
        }
        text += &part.require("text")?.text()?;
    }
    Ok(text)
}

fn tool_call(field: &Field<'_>) -> Result<Value> {
    field.count_values(CALL_VALUES)?;
    let call = field.object()?;
    let function = call.require("function")?.object()?;
    let arguments = function.read("arguments", arguments)?.unwrap_or_default();
    let name = function.require("name")?.text()?;
    let id = call.read("id", Field::text)?.unwrap_or_default();
    let mut call = json!({ "id": id, "type": "function", "function": { "name": name } });
    call["function"]["arguments"] = arguments.into();
    Ok(call)
}

/// Clients send the arguments as a string of JSON, and templates want the object.
fn arguments(field: &Field<'_>) -> Result<Map<String, Value>> {
    if field.kind() != Kind::String {
        return field.to_map();
    }
    let json = field.text()?;
    if json.trim().is_empty() { Ok(Map::new()) } else { field.parse_map(&json) }
}
