//! From a request to the text that the model reads, and to what its reply must look like.

mod abilities;
pub(crate) mod builtin;
mod inline;
mod messages;

use std::sync::Arc;

use kvern::model::{ChatTemplate, Message, RenderedChat, Tokenizer, TooLong};
use serde_json::{Map, Value};

use self::abilities::Abilities;
use self::messages::{CALLS, take_reasoning};
use crate::dialect::{CallSyntax, Dialect, GENERIC, THINK, ThinkingSyntax};
use crate::parser::Start;
use crate::tools::Callable;
use crate::{ChatRequest, Error, Grammar, NextTurn, ReplyParser, Result, Tool, ToolChoice};

/// One template, and what is known of it.
#[derive(Debug)]
pub(crate) struct Layout {
    pub template: ChatTemplate,
    tokenizer: Tokenizer,
    dialect: Arc<Dialect>,
    abilities: Abilities,
    /// Whether the dialect's calls are the template's own, and not the generic ones.
    has_own_calls: bool,
    /// The same for its thinking.
    thinks: bool,
}

/// A conversation as the model reads it.
#[derive(Clone, Debug)]
pub struct Prompt {
    rendered: RenderedChat,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) dialect: Arc<Dialect>,
    pub(crate) callable: Option<Arc<Callable>>,
    pub(crate) grammar: Option<Grammar>,
    pub(crate) start: Start,
    /// Whether the reply may begin by opening its thinking.
    pub(crate) may_think: bool,
    pub(crate) thinking_budget: Option<usize>,
    /// Whether the prompt lists tools that must not be called.
    pub(crate) forbids_calls: bool,
    separate_reasoning: bool,
}

impl Prompt {
    /// The text, with the names of control tokens.
    pub fn text(&self) -> &str {
        self.rendered.text()
    }

    /// The tokens, unless there are more than `max_tokens`. Only the template writes control
    /// tokens: the name of one in a message is ordinary text.
    pub fn tokens(&self, max_tokens: usize) -> Result<Vec<u32>, TooLong> {
        self.rendered.encode_within(&self.tokenizer, max_tokens)
    }

    /// Whether the reply is a text of its own, and does not go on from a word of the prompt.
    pub fn starts_a_text(&self) -> bool {
        self.start != Start::Text
    }

    /// A parser for the reply.
    pub fn parser(&self) -> ReplyParser {
        let (dialect, callable) = (Arc::clone(&self.dialect), self.callable.clone());
        let tokenizer = self.tokenizer.clone();
        let mut parser =
            ReplyParser::new(dialect, callable, tokenizer, self.start, self.separate_reasoning);
        if self.start == Start::Thinking
            && self.text().trim_end().ends_with(self.dialect.thinking.open)
        {
            parser.skip_space_before_thinking();
        }
        parser
    }
}

/// What llama-server gives every template.
fn default_variables(thinking: bool) -> Map<String, Value> {
    let now = jiff::ZonedDateTime::now();
    let today = |format| jiff::fmt::strtime::format(format, &now).unwrap_or_default().into();
    Map::from_iter([
        ("enable_thinking".into(), thinking.into()),
        ("date_string".into(), today("%d %b %Y")),
        ("datetime".into(), today("%b %d %Y")),
        ("functions".into(), "[]".into()),
    ])
}

impl Layout {
    pub fn new(template: ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let calls = CallSyntax::of(template.source());
        let thinking = ThinkingSyntax::of(template.source());
        let abilities = Abilities::of(&template, thinking.unwrap_or(&THINK));
        let mut dialect = Dialect::new(calls.unwrap_or(&GENERIC), thinking.unwrap_or(&THINK));
        dialect.pads_thinking =
            abilities.pads_thinking && !(thinking.is_some() && abilities.inline_thinking);
        dialect.pads_answer = abilities.pads_thinking;
        dialect.pads_calls = calls.is_none() || abilities.pads_calls;
        Self {
            template,
            tokenizer: tokenizer.clone(),
            dialect: Arc::new(dialect),
            abilities,
            has_own_calls: calls.is_some(),
            thinks: thinking.is_some(),
        }
    }

    /// Whether the system message has to tell the model of its tools.
    fn needs_instructions(&self) -> bool {
        !self.has_own_calls || *self.dialect.calls == GENERIC && !self.abilities.lists_tools
    }

    /// Whether the template lays out a message's calls, in the syntax that the parser reads.
    fn writes_calls(&self) -> bool {
        self.has_own_calls && self.abilities.calls
    }

    /// The white space between the end of the thinking and the answer.
    fn after_thinking(&self) -> &str {
        let usual = if *self.dialect.thinking == THINK { "\n\n" } else { "" };
        self.abilities.after_thinking.as_deref().unwrap_or(usual)
    }

    pub fn prompt(&self, request: &ChatRequest) -> Result<Prompt> {
        let mut messages = request.messages.clone();
        let opening = match request.next_turn {
            NextTurn::Continue => Some(take_opening(&mut messages)?),
            NextTurn::Reply | NextTurn::Open => None,
        };
        if messages.is_empty() {
            return Err(Error::Invalid("there is no message to reply to".into()));
        }

        let mut variables =
            default_variables(request.thinking && request.thinking_budget != Some(0));
        variables.extend(request.variables.clone());
        let tools =
            Vec::from_iter(request.tools.iter().filter(|it| it.is_listed).map(Tool::definition));
        let messages = self.adapt(messages, &tools);
        if !tools.is_empty() && !self.needs_instructions() {
            variables.insert("tools".into(), tools.into());
        }
        let is_thinking_off = variables["enable_thinking"] == false;
        let mut rendered = self.template.with_variables(variables).lay_out(
            &self.tokenizer,
            &messages,
            request.next_turn != NextTurn::Open,
        )?;

        // Some templates open the thinking themselves, and some close it too, to turn it off.
        let thinking = self.dialect.thinking;
        let ends_with =
            |rendered: &RenderedChat, marker| rendered.text().trim_end().ends_with(marker);
        let mut start =
            if ends_with(&rendered, thinking.open) { Start::Thinking } else { Start::Turn };
        if let Some(opening) = opening {
            start = self.continue_turn(&mut rendered, start, opening);
        } else if start == Start::Thinking && is_thinking_off {
            rendered.push_markers(thinking.close);
            start = Start::Turn;
        }
        Ok(Prompt {
            may_think: self.thinks && start == Start::Turn && !ends_with(&rendered, thinking.close),
            rendered,
            tokenizer: self.tokenizer.clone(),
            dialect: Arc::clone(&self.dialect),
            callable: Callable::of(request)?.map(Arc::new),
            grammar: request.grammar.clone(),
            start,
            thinking_budget: request.thinking_budget,
            forbids_calls: !request.tools.is_empty() && request.tool_choice == ToolChoice::None,
            separate_reasoning: request.separate_reasoning,
        })
    }

    /// Adds the start of the assistant's turn to a prompt that ends at `start`, and says where that
    /// leaves the model.
    fn continue_turn(
        &self,
        rendered: &mut RenderedChat,
        mut start: Start,
        mut turn: Message,
    ) -> Start {
        let thinking = self.dialect.thinking;
        let mut reasoning = take_reasoning(&mut turn, true);
        let mut opens_thinking = !reasoning.is_empty();
        if let Some(unclosed) = turn.content.trim_start().strip_prefix(THINK.open) {
            reasoning = unclosed.trim_start().to_owned();
            opens_thinking = true;
            turn.content.clear();
        }
        if opens_thinking && start != Start::Thinking {
            rendered.push_markers(&[thinking.open, thinking.padding].concat());
            start = Start::Thinking;
        }
        rendered.push_text(&self.tokenizer, &reasoning);
        if turn.content.is_empty() {
            return start;
        }

        let seam = match (start, &thinking.channels) {
            (Start::Thinking, _) => {
                [thinking.padding, thinking.close, self.after_thinking(), &thinking.before_answer()]
                    .concat()
            }
            (_, Some(channels)) => channels.answer.to_owned(),
            (_, None) => String::new(),
        };
        rendered.push_markers(&seam);
        rendered.push_text(&self.tokenizer, &turn.content);
        Start::Text
    }
}

fn take_opening(messages: &mut Vec<Message>) -> Result<Message> {
    let last = messages.pop_if(|last| last.role == "assistant" && !last.fields.contains_key(CALLS));
    let fault = "only an assistant's message without calls can be continued";
    last.ok_or_else(|| Error::Invalid(fault.into()))
}
