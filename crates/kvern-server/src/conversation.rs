//! What the three chat APIs share: from a request in no API's terms to the engine's.

use std::iter;

use kvern::Message;
use kvern::model::TooLong;
use kvern_chat::{ChatRequest, Prompt, ReplyParser, Tool, ToolChoice};
use serde_json::{Map, Value, json};

use crate::app::App;
use crate::error::{ApiError, Result};
use crate::field::{Field, Kind, Object};
use crate::grammar::{self, Requested, Source};
use crate::job::Submission;
use crate::prompt;
use crate::settings::Settings;

/// What a message and a tool call count for in the request's limit on JSON values.
pub const MESSAGE_VALUES: usize = 3;
const CALL_VALUES: usize = 5;
/// Stands for an image, so that the model can say why it does not know what is in it.
pub const IMAGE_NOTE: &str = "[An image was left out here: this model reads only text.]";

pub struct Conversation {
    pub request: ChatRequest,
    /// The fields with the messages, and with any grammar for the answer.
    messages_field: &'static str,
    grammar_field: &'static str,
}

impl Conversation {
    /// With the server's defaults, and the fields that llama-server adds to every chat API. `grammar`
    /// is from the API's own field for one.
    pub fn new(
        app: &App,
        body: &Object<'_>,
        messages_field: &'static str,
        grammar: Option<Requested>,
    ) -> Result<Self> {
        let options = &app.options;
        let mut request = ChatRequest::new(Vec::new());
        request.thinking = options.thinking.unwrap_or(true);
        request.thinking_budget = options.thinking_budget;
        request.variables = options.template_variables.clone();
        request.parallel_calls = body.flag("parallel_tool_calls", true)?;
        if let Some(field) = body.get("chat_template_kwargs") {
            field.object()?.read("enable_thinking", Field::boolean)?;
            request.variables.extend(field.to_map()?);
        }
        let separate = body.read("reasoning_format", |field| match &*field.text()? {
            "none" => Ok(false),
            "auto" | "deepseek" => Ok(true),
            _ => Err(field.expected(r#""auto", "deepseek" or "none""#)),
        })?;
        request.separate_reasoning = separate.unwrap_or(options.separate_reasoning);
        let (grammar_field, grammar) = grammar::requested(body, grammar)?.unzip();
        request.grammar = grammar;

        let grammar_field = grammar_field.unwrap_or_default();
        let mut conversation = Self { request, messages_field, grammar_field };
        if let Some(field) = body.any(&["thinking_budget_tokens", "reasoning_budget_tokens"]) {
            conversation.limit_thinking(field.count()?);
        }
        Ok(conversation)
    }

    /// A request can ask for less thinking than the server's flags allow, but not for more. Agents
    /// ask for the most with every request.
    pub fn limit_thinking(&mut self, budget: Option<usize>) {
        let own = &mut self.request.thinking_budget;
        *own = own.iter().copied().chain(budget).min();
    }

    /// Takes an effort such as `low` for the template, unless `chat_template_kwargs` has one.
    pub fn set_effort(&mut self, body: &Object<'_>, effort: &str) -> Result<()> {
        let (name, value) = match effort {
            "none" => ("enable_thinking", Value::from(false)),
            "minimal" => ("reasoning_effort", "low".into()),
            "xhigh" | "max" => ("reasoning_effort", "high".into()),
            other => ("reasoning_effort", other.into()),
        };
        let given = body.read("chat_template_kwargs", Field::object)?;
        if given.is_none_or(|variables| variables.get(name).is_none()) {
            self.request.variables.insert(name.into(), value);
        }
        Ok(())
    }

    /// Asks for a call to the tool that `field` names, whose name to the model is `name`.
    pub fn choose_tool(&mut self, field: &Field<'_>, name: String) -> Result<()> {
        if !self.request.tools.iter().any(|tool| tool.name == name) {
            return Err(field.expected("the name of one of `tools`"));
        }
        self.request.tool_choice = ToolChoice::Named(name);
        Ok(())
    }

    /// OpenAI's words for a choice of no particular tool.
    pub fn set_tool_choice(&mut self, field: &Field<'_>, choice: &str) -> Result<()> {
        self.request.tool_choice = match choice {
            "none" => ToolChoice::None,
            "auto" => ToolChoice::Auto,
            "required" if self.request.tools.is_empty() => return Err(field.error("needs `tools`")),
            "required" => ToolChoice::Required,
            _ => return Err(field.expected(r#""none", "auto", "required" or a function"#)),
        };
        Ok(())
    }

    pub fn prompt(&self, app: &App) -> Result<Prompt> {
        let format = app.model.format.as_ref().map_err(|cause| {
            ApiError::invalid(format!(
                "the model has no usable chat template ({cause}): use /v1/completions, or start the \
                 server with --chat-template"
            ))
        })?;
        if self.request.messages.is_empty() {
            return Err(ApiError::field(self.messages_field, "must hold a message to reply to"));
        }
        format.prompt(&self.request).map_err(|error| match error {
            kvern_chat::Error::Invalid(fault) => {
                ApiError::field(self.messages_field, format!("cannot be answered: {fault}"))
            }
            other => grammar::refusal(other, self.grammar_field),
        })
    }

    /// The length of the prompt, which need not fit the context.
    pub fn count_tokens(&self, app: &App) -> Result<usize> {
        Ok(self.all_tokens(app)?.len())
    }

    /// Those tokens.
    pub fn all_tokens(&self, app: &App) -> Result<Vec<u32>> {
        self.prompt(app)?.tokens(prompt::MAX_COUNTED_TOKENS).map_err(|cause| {
            let fault = match cause {
                TooLong::Tokens => {
                    format!("is over the limit of {} tokens", prompt::MAX_COUNTED_TOKENS)
                }
                other => format!("cannot be tokenized: {other}"),
            };
            ApiError::field(self.messages_field, fault)
        })
    }

    /// The engine's requests, and a parser for each one's reply.
    pub fn submission(
        &self,
        app: &App,
        body: &Object<'_>,
        settings: &mut Settings,
    ) -> Result<(Submission, ReplyParser)> {
        let prompt = self.prompt(app)?;
        let tokens = prompt.tokens(prompt::max_tokens(app));
        let tokens = tokens.map_err(|cause| prompt::too_long(app, self.messages_field, cause))?;
        let field = self.grammar_field;
        let rules = prompt.rules().map_err(|error| grammar::refusal(error, field))?;
        settings.is_reply = prompt.starts_a_text();
        let source = rules.map(|rules| Source { rules, field });
        let submission = settings.submission(app, iter::once(Ok(tokens)), source)?;
        // The parser keeps the tools' schemas until the reply has ended.
        if let Some(tools) = body.get("tools") {
            submission.lease.grow(tools.tree_bytes())?;
        }
        Ok((submission, prompt.parser()))
    }
}

/// A string, or the texts that `part` makes of a list's items, with `separator` between them.
pub fn content(
    field: &Field<'_>,
    separator: &str,
    mut part: impl FnMut(&Object<'_>, &Field<'_>) -> Result<Option<String>>,
) -> Result<String> {
    match field.kind() {
        Kind::String => return Ok(field.text()?.into_owned()),
        Kind::Array => {}
        _ => return Err(field.expected("a string or an array of parts")),
    }
    let mut joined: Option<String> = None;
    for item in field.items()? {
        let object = item.object()?;
        match (&mut joined, part(&object, &object.require("type")?)?) {
            (Some(joined), Some(text)) => joined.extend([separator, &text]),
            (None, first) => joined = first,
            (_, None) => {}
        }
    }
    Ok(joined.unwrap_or_default())
}

/// A member that must be a string.
pub fn text(object: &Object<'_>, name: &str) -> Result<String> {
    Ok(object.require(name)?.text()?.into_owned())
}

/// A tool that has a `name`, a `description`, and a schema in the member `schema`.
pub fn function(object: &Object<'_>, name: String, schema: &str) -> Result<Tool> {
    object.require("name")?.count_values(CALL_VALUES)?;
    if name.is_empty() {
        return Err(object.require("name")?.error("is empty"));
    }
    let description = object.read("description", Field::text)?.unwrap_or_default();
    let mut tool =
        Tool::new(name, description, object.read(schema, Field::to_map)?.unwrap_or_default());
    tool.is_strict = object.flag("strict", false)?;
    Ok(tool)
}

/// Adds a call, which `field` holds, to an assistant's message.
pub fn add_call(
    message: &mut Message,
    field: &Field<'_>,
    [id, name]: [&str; 2],
    arguments: Map<String, Value>,
) -> Result<()> {
    field.count_values(CALL_VALUES)?;
    let mut call = json!({ "id": id, "type": "function", "function": { "name": name } });
    call["function"]["arguments"] = arguments.into();
    if let Value::Array(calls) = message.fields.entry("tool_calls").or_insert(json!([])) {
        calls.push(call);
    }
    Ok(())
}

/// Adds to the thinking of an assistant's message.
pub fn add_reasoning(message: &mut Message, text: &str) {
    if let Value::String(reasoning) = message.fields.entry("reasoning_content").or_insert("".into())
    {
        reasoning.push_str(text);
    }
}

pub fn tool_result(call_id: String, text: String) -> Message {
    let mut message = Message::new("tool", text);
    message.fields.insert("tool_call_id".into(), call_id.into());
    message
}

/// OpenAI's clients send arguments as a string of JSON, and templates want the object. A client
/// sends back a call that was cut short too, which then has no arguments.
pub fn arguments(field: &Field<'_>) -> Result<Map<String, Value>> {
    if field.kind() != Kind::String {
        return field.to_map();
    }
    let json = field.text()?;
    match serde_json::from_str::<serde::de::IgnoredAny>(&json) {
        Err(error) if error.is_eof() => Ok(Map::new()),
        _ => field.parse_map(&json),
    }
}
