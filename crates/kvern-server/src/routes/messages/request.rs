//! Reads the body of a request in Anthropic's API.

use std::collections::HashMap;

use kvern::Message;
use kvern_chat::{NextTurn, Tool};
use serde_json::json;

use crate::app::App;
use crate::conversation::{self, Conversation, IMAGE_NOTE, MESSAGE_VALUES, text};
use crate::error::Result;
use crate::field::{Field, Object};
use crate::grammar;

/// Claude Code's first system block starts so, and differs between conversations. It means nothing
/// to a model, and would leave them no prefix in common.
const VERSION_MARKER: &str = "x-anthropic-billing-header:";
/// The types of the tools that Anthropic's own servers run. Clients offer them unasked.
const HOSTED_TOOLS: [&str; 3] = ["web_search", "web_fetch", "tool_search"];
const DOCUMENT_NOTE: &str = "[A document was left out here: this model reads only text.]";

pub fn read(app: &App, body: &Object<'_>) -> Result<Conversation> {
    let config = body.read("output_config", Field::object)?;
    let formats = [
        ("output_config", config.as_ref().and_then(|config| config.get("format"))),
        ("output_format", body.get("output_format")),
    ];
    let mut grammar = None;
    if let Some((name, field)) = formats.into_iter().find_map(|(name, field)| Some((name, field?)))
    {
        grammar = grammar::of_format(&field)?.map(|grammar| (name, grammar));
    }
    let mut conversation = Conversation::new(app, body, "messages", grammar)?;
    if let Some(field) = body.get("mcp_servers").filter(|field| field.json() != "[]") {
        return Err(
            field.error("is not supported: let the client run the tools, and list them in `tools`")
        );
    }

    let mut reader = Reader::default();
    for tool in body.read("tools", Field::items)?.into_iter().flatten() {
        reader.tool(&tool.object()?)?;
    }
    let system = body.read("system", |field| {
        conversation::content(field, "\n\n", |block, _| {
            Ok(Some(text(block, "text")?).filter(|text| !text.starts_with(VERSION_MARKER)))
        })
    })?;
    reader
        .messages
        .extend(system.filter(|text| !text.is_empty()).map(|text| Message::new("system", text)));
    for message in body.require("messages")?.items()? {
        reader.message(&message)?;
    }

    let request = &mut conversation.request;
    if reader
        .messages
        .last()
        .is_some_and(|it| it.role == "assistant" && !it.fields.contains_key("tool_calls"))
    {
        request.next_turn = NextTurn::Continue;
    }
    request.messages = reader.messages;
    request.tools = reader.tools;
    body.read("tool_choice", |field| tool_choice(field, &mut conversation))?;
    thinking(app, body, &mut conversation)?;
    if let Some(effort) = config.and_then(|config| config.get("effort")) {
        conversation.set_effort(body, &effort.text()?)?;
    }
    Ok(conversation)
}

/// In this API a model thinks only if it is asked to.
fn thinking(app: &App, body: &Object<'_>, conversation: &mut Conversation) -> Result<()> {
    let Some(thinking) = body.read("thinking", Field::object)? else {
        conversation.request.thinking = app.options.thinking.unwrap_or(false);
        return Ok(());
    };
    let kind = thinking.require("type")?;
    match &*kind.text()? {
        "disabled" => conversation.set_effort(body, "none")?,
        "enabled" | "adaptive" => {
            conversation.limit_thinking(thinking.read("budget_tokens", Field::count)?.flatten());
        }
        _ => return Err(kind.expected(r#""enabled", "adaptive" or "disabled""#)),
    }
    Ok(())
}

fn tool_choice(field: &Field<'_>, conversation: &mut Conversation) -> Result<()> {
    let choice = field.object()?;
    conversation.request.parallel_calls = !choice.flag("disable_parallel_tool_use", false)?;
    let kind = choice.require("type")?;
    match &*kind.text()? {
        "tool" => conversation.choose_tool(&choice.require("name")?, text(&choice, "name")?),
        "any" => conversation.set_tool_choice(field, "required"),
        name @ ("auto" | "none") => conversation.set_tool_choice(field, name),
        _ => Err(kind.expected(r#""auto", "any", "tool" or "none""#)),
    }
}

#[derive(Default)]
struct Reader {
    messages: Vec<Message>,
    tools: Vec<Tool>,
    /// The tools that the model learns of only from a search, by name.
    deferred: HashMap<String, Tool>,
}

impl Reader {
    fn tool(&mut self, tool: &Object<'_>) -> Result<()> {
        if let Some(field) = tool.get("type") {
            match &*field.text()? {
                "custom" => {}
                kind if HOSTED_TOOLS.iter().any(|hosted| kind.starts_with(hosted)) => return Ok(()),
                _ => return Err(field.expected(r#""custom", with an `input_schema`"#)),
            }
        }
        let mut function = conversation::function(tool, text(tool, "name")?, "input_schema")?;
        function.is_listed = !tool.flag("defer_loading", false)?;
        match function.is_listed {
            true => self.tools.push(function),
            false => _ = self.deferred.insert(function.name.clone(), function),
        }
        Ok(())
    }

    fn message(&mut self, field: &Field<'_>) -> Result<()> {
        field.count_values(MESSAGE_VALUES)?;
        let object = field.object()?;
        let (role, content) = (object.require("role")?, object.require("content")?);
        match &*role.text()? {
            "assistant" => self.messages.push(assistant(&content)?),
            "user" => self.user(&content)?,
            "system" | "developer" => {
                let text = self.text(&content)?;
                self.late_system(text);
            }
            _ => return Err(role.expected("user, assistant or system")),
        }
        Ok(())
    }

    /// Claude Code describes its environment after the first question. Before the question, that
    /// text is one more prefix that its conversations share.
    fn late_system(&mut self, text: String) {
        match &mut self.messages[..] {
            [question] | [_, question] if question.role == "user" => {
                question.content = [&text, "\n\n", &question.content].concat();
            }
            _ => self.messages.push(Message::new("system", text)),
        }
    }

    /// Each result is a message of its own, and the rest one more after them.
    fn user(&mut self, content: &Field<'_>) -> Result<()> {
        let before = self.messages.len();
        let text = conversation::content(content, "\n", |block, kind| {
            if kind.text()? != "tool_result" {
                return self.block_text(block, kind).map(Some);
            }
            kind.count_values(MESSAGE_VALUES)?;
            let result = block.read("content", |content| self.text(content))?.unwrap_or_default();
            let label = if block.flag("is_error", false)? { "Error: " } else { "" };
            let result =
                conversation::tool_result(text(block, "tool_use_id")?, label.to_owned() + &result);
            self.messages.push(result);
            Ok(None)
        })?;
        if !text.is_empty() || self.messages.len() == before {
            self.messages.push(Message::new("user", text));
        }
        Ok(())
    }

    fn text(&mut self, content: &Field<'_>) -> Result<String> {
        conversation::content(content, "\n", |block, kind| self.block_text(block, kind).map(Some))
    }

    fn block_text(&mut self, block: &Object<'_>, kind: &Field<'_>) -> Result<String> {
        let only_texts = |field: &Field<'_>| {
            conversation::content(field, "\n", |block, _| {
                Ok(block.read("text", Field::text)?.map(Into::into))
            })
        };
        match &*kind.text()? {
            "text" => text(block, "text"),
            "image" => Ok(IMAGE_NOTE.into()),
            "search_result" => only_texts(&block.require("content")?),
            "document" => {
                let source = block.require("source")?.object()?;
                match &*source.require("type")?.text()? {
                    "text" => text(&source, "data"),
                    "content" => only_texts(&source.require("content")?),
                    _ => Ok(DOCUMENT_NOTE.into()),
                }
            }
            "tool_reference" => Ok(self.reveal(text(block, "tool_name")?)),
            _ => Err(kind
                .expected("text, image, document, search_result, tool_result or tool_reference")),
        }
    }

    /// Describes a tool where a search has found it. The list at the start of the prompt stays as it
    /// was, and so does the cache.
    fn reveal(&mut self, name: String) -> String {
        let Some(tool) = self.deferred.remove(&name) else {
            return format!("You can call {name}.");
        };
        let definition =
            json!({ "name": name, "description": tool.description, "parameters": tool.parameters });
        self.tools.push(tool);
        format!("You can now call this function too: {definition}")
    }
}

fn assistant(content: &Field<'_>) -> Result<Message> {
    let mut message = Message::new("assistant", "");
    let said = conversation::content(content, "", |block, kind| {
        match &*kind.text()? {
            "text" => return text(block, "text").map(Some),
            "thinking" => {
                conversation::add_reasoning(&mut message, &block.require("thinking")?.text()?)
            }
            "tool_use" => {
                let arguments = block.read("input", conversation::arguments)?.unwrap_or_default();
                let names = [&*text(block, "id")?, &text(block, "name")?];
                conversation::add_call(&mut message, kind, names, arguments)?;
            }
            // These come from a conversation that Anthropic's servers began.
            other
                if other == "redacted_thinking"
                    || other == "server_tool_use"
                    || other.ends_with("_result") => {}
            _ => return Err(kind.expected("text, thinking or tool_use")),
        }
        Ok(None)
    })?;
    message.content = said;
    Ok(message)
}
