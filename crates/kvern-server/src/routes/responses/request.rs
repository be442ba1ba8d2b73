//! Reads the body of a request in OpenAI's Responses API.

use std::collections::HashMap;

use kvern::Message;
use kvern_chat::Tool;
use serde_json::Map;

use crate::app::App;
use crate::conversation::{self, Conversation, IMAGE_NOTE, MESSAGE_VALUES, text};
use crate::error::Result;
use crate::field::{Field, Kind, Object};
use crate::grammar;

/// The types of the tools that OpenAI's own servers run, and that clients offer unasked.
const HOSTED_TOOLS: [&str; 3] = ["web_search", "tool_search", "image_generation"];
const FILE_NOTE: &str = "[A file was left out here: this model reads only text.]";

/// A tool as its client knows it. The model knows it by one name, with the namespace in it.
#[derive(Clone)]
pub struct Origin {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// By the names that the model knows.
pub type Origins = HashMap<String, Origin>;

pub fn read(app: &App, body: &Object<'_>) -> Result<(Conversation, Origins)> {
    refuse_stored_state(body)?;
    let format = body.read("text", |field| field.object()?.read("format", grammar::of_format))?;
    let grammar = format.flatten().flatten().map(|grammar| ("text", grammar));
    let mut conversation = Conversation::new(app, body, "input", grammar)?;

    let messages = &mut conversation.request.messages;
    let instructions = body.read("instructions", Field::text)?.filter(|text| !text.is_empty());
    messages.extend(instructions.map(|text| Message::new("system", text)));
    match body.require("input")? {
        input if input.kind() == Kind::String => messages.push(Message::new("user", input.text()?)),
        input => input.items()?.try_for_each(|item| add_item(&item, messages))?,
    }

    let mut origins = Origins::new();
    for field in body.read("tools", Field::items)?.into_iter().flatten() {
        add_tools(&field.object()?, None, &mut conversation.request.tools, &mut origins)?;
    }
    match body.get("tool_choice") {
        None => {}
        Some(choice) if choice.kind() == Kind::Object => {
            let choice = choice.object()?;
            conversation.choose_tool(&choice.require("name")?, model_name(&choice)?)?;
        }
        Some(choice) => {
            conversation.set_tool_choice(&choice, &choice.text().unwrap_or_default())?
        }
    }
    if let Some(effort) =
        body.read("reasoning", |field| field.object()?.read("effort", Field::text))?.flatten()
    {
        conversation.set_effort(body, &effort)?;
    }
    Ok((conversation, origins))
}

fn refuse_stored_state(body: &Object<'_>) -> Result<()> {
    if let Some(field) = body.any(&["previous_response_id", "conversation", "prompt"]) {
        return Err(field.error(
            "is not supported, since nothing is stored: send the whole conversation in `input`, \
             and the cache will spare computing it again",
        ));
    }
    match body.get("background") {
        Some(field) if !field.is_false() => {
            Err(field.error("is not supported: leave it out, and stream"))
        }
        _ => Ok(()),
    }
}

fn join_names(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.to_owned(),
    }
}

/// For an object with a `name` and perhaps a `namespace`.
fn model_name(object: &Object<'_>) -> Result<String> {
    Ok(join_names(object.read("namespace", Field::text)?.as_deref(), &text(object, "name")?))
}

fn add_tools(
    entry: &Object<'_>,
    namespace: Option<&str>,
    tools: &mut Vec<Tool>,
    origins: &mut Origins,
) -> Result<()> {
    let kind = entry.require("type")?;
    let is_custom = match &*kind.text()? {
        "function" => false,
        "custom" => true,
        "namespace" if namespace.is_none() => return add_namespace(entry, tools, origins),
        other if HOSTED_TOOLS.iter().any(|hosted| other.starts_with(hosted)) => return Ok(()),
        _ => {
            return Err(
                kind.expected("function, custom or namespace, which the client runs itself")
            );
        }
    };
    let name = text(entry, "name")?;
    let mut tool = conversation::function(entry, join_names(namespace, &name), "parameters")?;
    if is_custom {
        tool = Tool::custom(
            tool.name,
            &tool.description,
            entry.read("format", input_grammar)?.flatten(),
        );
    }
    origins.insert(
        tool.name.clone(),
        Origin { name, namespace: namespace.map(Into::into), is_custom },
    );
    tools.push(tool);
    Ok(())
}

/// Its description goes before that of its first tool.
fn add_namespace(entry: &Object<'_>, tools: &mut Vec<Tool>, origins: &mut Origins) -> Result<()> {
    /// Each of its tools gets a copy of the name.
    const MAX_NAME_BYTES: usize = 256;
    let (name, first) = (text(entry, "name")?, tools.len());
    if name.len() > MAX_NAME_BYTES {
        return Err(entry
            .require("name")?
            .error(format!("is over the limit of {MAX_NAME_BYTES} bytes")));
    }
    for field in entry.require("tools")?.items()? {
        add_tools(&field.object()?, Some(&name), tools, origins)?;
    }
    if let (Some(tool), Some(description)) =
        (tools.get_mut(first), entry.read("description", Field::text)?)
    {
        tool.description = format!("{description}\n\n{}", tool.description).trim().into();
    }
    Ok(())
}

/// A custom tool's `format`, in Lark.
fn input_grammar(field: &Field<'_>) -> Result<Option<String>> {
    let format = field.object()?;
    if format.require("type")?.text()? == "text" {
        return Ok(None);
    }
    let (syntax, definition) = (format.require("syntax")?, text(&format, "definition")?);
    match &*syntax.text()? {
        "lark" => Ok(Some(definition)),
        "regex" => {
            let pattern = definition.strip_prefix('^').unwrap_or(&definition);
            let pattern =
                pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\')).unwrap_or(pattern);
            Ok(Some(format!("start: /{}/", pattern.replace(r"\/", "/").replace('/', r"\/"))))
        }
        _ => Err(syntax.expected(r#""lark" or "regex""#)),
    }
}

/// A turn of the assistant's comes as several items: its thinking, its text and its calls.
fn add_item(field: &Field<'_>, messages: &mut Vec<Message>) -> Result<()> {
    field.count_values(MESSAGE_VALUES)?;
    let item = field.object()?;
    let kind = item.read("type", Field::text)?.unwrap_or("message".into());
    match &*kind {
        "message" => {
            let role = item.require("role")?;
            let said = content(&item.require("content")?)?;
            match &*role.text()? {
                "assistant" => turn(messages, |turn| turn.content.is_empty()).content = said,
                "system" | "developer" => messages.push(Message::new("system", said)),
                "user" => messages.push(Message::new("user", said)),
                _ => return Err(role.expected("system, developer, user or assistant")),
            }
        }
        "reasoning" => {
            let whole = item.read("content", content)?.filter(|text| !text.is_empty());
            if let Some(text) =
                whole.or(item.read("summary", content)?).filter(|text| !text.is_empty())
            {
                conversation::add_reasoning(turn(messages, |_| false), &text);
            }
        }
        "function_call" | "custom_tool_call" => {
            let arguments = match kind == "function_call" {
                true => item.read("arguments", conversation::arguments)?.unwrap_or_default(),
                false => Map::from_iter([(Tool::INPUT.into(), text(&item, "input")?.into())]),
            };
            let names = [&*text(&item, "call_id")?, &model_name(&item)?];
            conversation::add_call(turn(messages, |_| true), field, names, arguments)?;
        }
        "function_call_output" | "custom_tool_call_output" => {
            let output = content(&item.require("output")?)?;
            messages.push(conversation::tool_result(text(&item, "call_id")?, output));
        }
        // These come from a conversation that OpenAI's servers began.
        other if HOSTED_TOOLS.iter().any(|hosted| other.starts_with(hosted)) => {}
        _ => {
            let wanted = "message, reasoning, or the call or output of a function or a custom tool";
            return Err(item.require("type")?.expected(wanted));
        }
    }
    Ok(())
}

/// The last message, if it is the assistant's and `goes_on`, or else a new one.
fn turn(messages: &mut Vec<Message>, goes_on: impl Fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == "assistant" && goes_on(last)) {
        messages.push(Message::new("assistant", ""));
    }
    messages.last_mut().expect("there is one now")
}

fn content(field: &Field<'_>) -> Result<String> {
    conversation::content(field, "\n", |part, kind| match &*kind.text()? {
        "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => {
            text(part, "text").map(Some)
        }
        "refusal" => text(part, "refusal").map(Some),
        "input_image" => Ok(Some(IMAGE_NOTE.into())),
        "input_file" => Ok(Some(FILE_NOTE.into())),
        _ => Err(kind.expected(r#""input_text" or "output_text", since only text is supported"#)),
    })
}
