//! Reads the body of a chat completion.

use kvern::Message;
use kvern_chat::NextTurn;

use crate::app::App;
use crate::conversation::{self, Conversation, IMAGE_NOTE, MESSAGE_VALUES, text};
use crate::error::{ApiError, Result};
use crate::field::{Field, Kind, Object};

pub fn read(app: &App, body: &Object<'_>) -> Result<Conversation> {
    let mut conversation = Conversation::new(app, body, "messages", None)?;
    let request = &mut conversation.request;
    for item in body.require("messages")?.items()? {
        request.messages.push(message(&item)?);
    }
    request.next_turn = next_turn(body, &request.messages)?;

    for tool in body.read("tools", Field::items)?.into_iter().flatten() {
        let tool = tool.object()?;
        let kind = tool.require("type")?;
        if kind.text()? != "function" {
            return Err(kind.expected(r#""function" (/v1/responses takes custom tools)"#));
        }
        let function = tool.require("function")?.object()?;
        request.tools.push(conversation::function(
            &function,
            text(&function, "name")?,
            "parameters",
        )?);
    }
    match body.get("tool_choice") {
        None => {}
        Some(choice) if choice.kind() == Kind::Object => {
            let name = choice.object()?.require("function")?.object()?.require("name")?;
            conversation.choose_tool(&name, name.text()?.into_owned())?;
        }
        Some(choice) => {
            conversation.set_tool_choice(&choice, &choice.text().unwrap_or_default())?
        }
    }
    if let Some(effort) = body.read("reasoning_effort", Field::text)? {
        conversation.set_effort(body, &effort)?;
    }
    Ok(conversation)
}

/// A last message from the assistant is the start of the reply, unless the request says otherwise.
fn next_turn(body: &Object<'_>, messages: &[Message]) -> Result<NextTurn> {
    let is_started = messages
        .last()
        .is_some_and(|last| last.role == "assistant" && !last.fields.contains_key("tool_calls"));
    let continues = body.read("continue_final_message", Field::boolean)?;
    match (continues, body.read("add_generation_prompt", Field::boolean)?) {
        (Some(true), Some(true)) => Err(ApiError::field(
            "continue_final_message",
            "needs `add_generation_prompt` to be false",
        )),
        (Some(true), _) => Ok(NextTurn::Continue),
        (_, Some(false)) => Ok(NextTurn::Open),
        _ => Ok(if is_started { NextTurn::Continue } else { NextTurn::Reply }),
    }
}

fn message(field: &Field<'_>) -> Result<Message> {
    field.count_values(MESSAGE_VALUES)?;
    let object = field.object()?;
    let role_field = object.require("role")?;
    let role = role_field.text()?;
    let role = match &*role {
        "developer" => "system",
        role @ ("system" | "user" | "assistant" | "tool") => role,
        _ => return Err(role_field.expected("system, developer, user, assistant or tool")),
    };
    let mut message = match role {
        "assistant" => Message::new(role, object.read("content", content)?.unwrap_or_default()),
        _ => Message::new(role, content(&object.require("content")?)?),
    };
    for name in ["name", "tool_call_id"] {
        if let Some(text) = object.read(name, Field::text)? {
            message.fields.insert(name.into(), text.into());
        }
    }
    // vLLM's clients have the second name.
    let other_name = object.get("reasoning").filter(|field| field.kind() == Kind::String);
    if let Some(reasoning) = object.get("reasoning_content").or(other_name) {
        conversation::add_reasoning(&mut message, &reasoning.text()?);
    }
    for field in object.read("tool_calls", Field::items)?.into_iter().flatten() {
        let call = field.object()?;
        let function = call.require("function")?.object()?;
        let arguments = function.read("arguments", conversation::arguments)?.unwrap_or_default();
        let id = call.read("id", Field::text)?.unwrap_or_default();
        conversation::add_call(&mut message, &field, [&id, &text(&function, "name")?], arguments)?;
    }
    Ok(message)
}

fn content(field: &Field<'_>) -> Result<String> {
    conversation::content(field, "\n", |part, kind| match &*kind.text()? {
        "text" => text(part, "text").map(Some),
        "refusal" => text(part, "refusal").map(Some),
        "image_url" => Ok(Some(IMAGE_NOTE.into())),
        _ => Err(kind.expected(r#""text", since only text is supported"#)),
    })
}
