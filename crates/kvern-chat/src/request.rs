//! What is asked of a chat model, whichever API or command it came through.

use kvern::Message;
use serde_json::{Map, Value, json};

/// A conversation, and what its next turn must be like.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatRequest {
    /// With the roles `system`, `user`, `assistant` and `tool`, in any order. They are rearranged
    /// only as far as the model's template needs.
    pub messages: Vec<Message>,
    /// Where the prompt ends.
    pub next_turn: NextTurn,
    /// What the model may call.
    pub tools: Vec<Tool>,
    /// Whether it must.
    pub tool_choice: ToolChoice,
    /// Whether a reply may have more than one call.
    pub parallel_calls: bool,
    /// What an answer that is not a call must look like. Thinking before it is free.
    pub grammar: Option<Grammar>,
    /// Whether a model that can think should.
    pub thinking: bool,
    /// After so many tokens of thinking, the model is made to end it.
    pub thinking_budget: Option<usize>,
    /// Whether thinking is set apart. Otherwise it is text, between `<think>` and `</think>`.
    pub separate_reasoning: bool,
    /// For the template to read, such as `reasoning_effort`.
    pub variables: Map<String, Value>,
}

impl ChatRequest {
    /// Asks for a reply, with thinking and no tools.
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            messages,
            next_turn: NextTurn::Reply,
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            grammar: None,
            thinking: true,
            thinking_budget: None,
            separate_reasoning: true,
            variables: Map::new(),
        }
    }
}

/// What follows the messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NextTurn {
    /// A new turn of the assistant's.
    Reply,
    /// The rest of the last message, which is the assistant's.
    Continue,
    /// Whatever the model makes of it: the prompt ends with the last message.
    Open,
}

/// Whether the reply calls a tool. The prompt lists all the tools in each case, so the cache serves all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    Auto,
    /// It calls none.
    None,
    /// It calls at least one.
    Required,
    /// It calls the one of this name, once.
    Named(String),
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tool {
    /// What the model calls it by.
    pub name: String,
    /// What it is for.
    pub description: String,
    /// A JSON schema of its arguments.
    pub parameters: Map<String, Value>,
    /// Whether to refuse a schema that cannot be enforced whole, instead of enforcing what can be.
    pub is_strict: bool,
    /// Whether the prompt's list of tools has it. Otherwise a message should describe it.
    pub is_listed: bool,
    /// For a custom tool, a Lark grammar of its one argument.
    pub(crate) input_grammar: Option<String>,
}

impl Tool {
    /// The name of a custom tool's one argument.
    pub const INPUT: &str = "input";

    /// With an empty schema, the tool takes no arguments.
    pub fn new(
        name: impl Into<String>,
        description: impl Into<String>,
        mut parameters: Map<String, Value>,
    ) -> Self {
        let is_empty = parameters.is_empty();
        parameters.entry("type").or_insert("object".into());
        if is_empty {
            parameters.insert("properties".into(), json!({}));
        }
        Self {
            name: name.into(),
            description: description.into(),
            parameters,
            is_strict: false,
            is_listed: true,
            input_grammar: None,
        }
    }

    /// A tool that takes one text, as OpenAI's custom tools do, perhaps held to a Lark grammar. The
    /// model sees a function with the argument [`Self::INPUT`].
    pub fn custom(name: impl Into<String>, description: &str, lark: Option<String>) -> Self {
        let description = match &lark {
            Some(lark) => format!("{description}\n\nThe input must follow this grammar:\n{lark}"),
            None => description.to_owned(),
        };
        let parameters = Map::from_iter([
            ("type".into(), "object".into()),
            ("properties".into(), json!({ Self::INPUT: { "type": "string" } })),
            ("required".into(), json!([Self::INPUT])),
        ]);
        Self {
            is_strict: lark.is_some(),
            input_grammar: lark,
            ..Self::new(name, description, parameters)
        }
    }

    /// As templates expect it.
    pub(crate) fn definition(&self) -> Value {
        let Self { name, description, parameters, .. } = self;
        let function =
            json!({ "name": name, "description": description, "parameters": parameters });
        json!({ "type": "function", "function": function })
    }
}

/// What a text is held to.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Grammar {
    /// A JSON schema, of which what can be enforced is.
    Schema(Map<String, Value>),
    /// A JSON schema that is refused unless all of it can be.
    StrictSchema(Map<String, Value>),
    /// A grammar in llama.cpp's GBNF.
    Gbnf(String),
}
