//! From a chat request to a prompt, and to what its reply must look like.

use std::sync::Arc;

use kvern::{ChatTemplate, EncodeOptions, Message};
use serde_json::{Value, json};

use super::tools::Tools;
use super::{END_THINK, ReplyParser, THINK};
use crate::app::App;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::grammar::{self, Grammar};
use crate::prompt;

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
    pub fn read(app: &App, body: &Field<'_>) -> Result<Self> {
        let template = app.template.as_ref().ok_or_else(|| {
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
        match body.read("reasoning_effort", Field::text)? {
            Some("none") => variables.insert("enable_thinking".into(), false.into()),
            Some(effort) => variables.insert("reasoning_effort".into(), effort.into()),
            None => None,
        };
        if let Some(field) = body.get("chat_template_kwargs") {
            field.read("enable_thinking", Field::boolean)?;
            variables.extend(field.object()?.clone());
        }
        let tools = Tools::read(body, template)?;
        if tools.is_some() {
            variables.insert("tools".into(), body.require("tools")?.value.clone());
        }
        let separate = body.read("reasoning_format", |field| match field.text()? {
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
        body: &Field<'_>,
    ) -> Result<(Vec<u32>, ReplyParser, Option<Grammar>)> {
        let mut prompt = self.template.encode(&app.tokenizer, &self.messages, self.awaits_reply)?;
        // Some templates open the thinking themselves, and some close it too, to turn it off.
        let tail = prompt::spell(&app.tokenizer, &prompt[prompt.len().saturating_sub(16)..]);
        let mut is_thinking = tail.trim_end().ends_with(THINK);
        let mut may_think =
            self.template.source().contains(END_THINK) && !tail.trim_end().ends_with(END_THINK);
        if !self.opening.is_empty() {
            let opens_thought = self.opening.trim_start().starts_with(THINK);
            // An opening that is an answer comes after the thinking.
            let seam = if is_thinking && !opens_thought { "\n</think>\n\n" } else { "" };
            let opening = self.opening.trim_start().strip_prefix(THINK).filter(|_| is_thinking);
            let text = [seam, opening.unwrap_or(&self.opening)].concat();
            prompt.extend(app.tokenizer.encode(&text, EncodeOptions::default()));
            (is_thinking, may_think) = (opens_thought && !text.contains(END_THINK), false);
        }

        let thought = match (is_thinking, may_think) {
            (true, _) => "thought /\\n{0,2}/",
            (false, true) => "(\"<think>\" thought /\\n{0,2}/)?",
            (false, false) => "",
        };
        let grammar = self.answer_rules(body)?.map(|(source, rules)| {
            let lark =
                format!("start: {thought} answer\nthought[lazy]: /(?s:.*)<\\/think>/\n{rules}");
            Grammar::compile(app, source, lark)
        });
        let parser = ReplyParser::new(self.separate_reasoning, is_thinking, self.tools.clone());
        Ok((prompt, parser, grammar.transpose()?))
    }

    /// The field that restricts what follows the thinking, and rules for it that start at `answer`.
    fn answer_rules(&self, body: &Field<'_>) -> Result<Option<(&'static str, String)>> {
        Ok(match (grammar::requested_json(body)?, &self.tools) {
            (_, Some(tools)) if tools.is_required => {
                Some(("tools", format!("answer: calls\n{}", tools.rules())))
            }
            (Some((source, json)), Some(tools)) => {
                Some((source, format!("answer: calls | json\njson: {json}\n{}", tools.rules())))
            }
            (Some((source, json)), None) => Some((source, format!("answer: {json}\n"))),
            (None, Some(tools)) if tools.functions.iter().any(|function| function.is_strict) => {
                Some(("tools", format!("answer: text_or_calls\n{}", tools.rules())))
            }
            (None, _) => None,
        })
    }
}

fn message(template: &ChatTemplate, field: &Field<'_>) -> Result<Message> {
    let role_field = field.require("role")?;
    let role = match role_field.text()? {
        "developer" => "system",
        role @ ("system" | "user" | "assistant" | "tool") => role,
        _ => return Err(role_field.expected("system, developer, user, assistant or tool")),
    };
    let text = match role {
        "assistant" => field.read("content", content)?.unwrap_or_default(),
        _ => content(&field.require("content")?)?,
    };
    let mut message = Message::new(role, text);
    for name in ["name", "tool_call_id", "reasoning_content"] {
        if let Some(text) = field.read(name, Field::text)? {
            message.fields.insert(name.into(), text.into());
        }
    }
    if let Some(field) = field.get("tool_calls") {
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
    let text = |part: Field<'_>| {
        let kind = part.require("type")?;
        match kind.text()? {
            "text" => part.require("text")?.text().map(str::to_owned),
            _ => Err(kind.expected(r#""text", since only text is supported"#)),
        }
    };
    match field.value {
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) => Ok(field.items()?.map(text).collect::<Result<Vec<_>>>()?.join("\n")),
        _ => Err(field.expected("a string or an array of parts")),
    }
}

/// Clients send the arguments as a string of JSON, and templates want the object.
fn tool_call(field: &Field<'_>) -> Result<Value> {
    let function = field.require("function")?;
    let arguments = function.read("arguments", |field| match field.value {
        Value::String(text) if text.trim().is_empty() => Ok(json!({})),
        Value::String(text) => serde_json::from_str(text)
            .map(Value::Object)
            .map_err(|error| field.error(format!("must hold a JSON object: {error}"))),
        _ => field.object().map(|_| field.value.clone()),
    })?;
    let (name, arguments) = (function.require("name")?.text()?, arguments.unwrap_or(json!({})));
    let id = field.read("id", Field::text)?.unwrap_or_default();
    Ok(
        json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } }),
    )
}
