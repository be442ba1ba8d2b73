//! A grammar that has yet to be compiled.

use super::calls::{ToolRules, run_rules, tool_rules};
use super::writer::Writer;
use super::{Cause, check_size, cost, gbnf, literal, schema, until};
use crate::dialect::Spacing;
use crate::guide::Follower;
use crate::parser::Start;
use crate::{Error, Grammar, Prompt, Result};

/// What a text is held to. Making them is quick, and [compiling](crate::Compiler::compile) may not be.
#[derive(Clone, Debug)]
pub struct Rules {
    /// All of the grammar but the tools. It is empty if there is none.
    pub(super) frame: String,
    pub(super) tools: Vec<ToolRules>,
    /// Whether the request has a schema or grammar for its answer.
    pub(super) has_answer_grammar: bool,
    /// Whether the request stands even if the grammar cannot be had.
    pub(super) is_optional: bool,
    /// For a chat's reply.
    pub(super) follower: Option<Follower>,
}

impl Rules {
    /// Holds a whole text to a grammar.
    pub fn whole_text(grammar: &Grammar) -> Result<Self> {
        Ok(Self {
            frame: format!("start: text\n{}", text_rules(grammar).map_err(Error::Grammar)?),
            tools: Vec::new(),
            has_answer_grammar: true,
            is_optional: false,
            follower: None,
        })
    }

    /// A rough size of the compiled grammar, and of each clone of its [`Guide`](crate::Guide).
    pub fn compiled_bytes(&self) -> [usize; 2] {
        let bytes =
            self.frame.len() + self.tools.iter().map(|tool| tool.exact.len()).sum::<usize>();
        [64 * bytes, 4 * bytes]
    }

    /// Whether the text ends when the grammar does.
    pub fn ends_the_text(&self) -> bool {
        self.follower.as_ref().is_none_or(Follower::holds_answer)
    }

    /// The error for a grammar that does not compile, which names what asked for it.
    pub fn refusal(&self, cause: String) -> Error {
        if self.has_answer_grammar { Error::Grammar(cause) } else { Error::Tools(cause) }
    }
}

/// Rules that begin with one named `text`.
fn text_rules(grammar: &Grammar) -> Result<String, Cause> {
    let (schema, is_strict) = match grammar {
        Grammar::Gbnf(source) => return gbnf::to_lark(source, "text"),
        Grammar::Schema(schema) => (schema, false),
        Grammar::StrictSchema(schema) => (schema, true),
    };
    let (schema, cost) = schema::prepare(schema, is_strict)?;
    cost::check_cost(cost)?;
    let mut writer = Writer::new("text");
    let json = writer.json(schema, is_strict, Spacing::Free)?;
    writer.define("text", &json)?;
    Ok(writer.text)
}

impl Prompt {
    /// What the reply is held to, or `None` if it is free.
    pub fn rules(&self) -> Result<Option<Rules>> {
        let callable = self.callable.as_deref();
        let is_required = callable.is_some_and(|callable| callable.is_required);
        let grammar = self.grammar.as_ref().filter(|_| !is_required);
        let holds_answer = is_required || grammar.is_some();
        if !holds_answer
            && callable.is_none()
            && self.thinking_budget.is_none()
            && !self.forbids_calls
        {
            return Ok(None);
        }
        let mut rules = Rules {
            frame: String::new(),
            tools: Vec::new(),
            has_answer_grammar: grammar.is_some(),
            is_optional: !holds_answer
                && callable.is_none_or(|callable| !callable.has_strict_tool()),
            follower: Some(Follower::new(self, holds_answer)),
        };

        let mut answers = Vec::new();
        if let Some(callable) = callable {
            match tool_rules(self.dialect.calls, callable) {
                Ok(tools) => rules.tools = tools,
                Err(cause) if rules.is_optional => {
                    tracing::warn!("calls are not held to their schemas: {cause}");
                    return Ok(Some(rules));
                }
                Err(cause) => return Err(Error::Tools(cause)),
            }
            rules.frame += &run_rules(self.dialect.calls, callable);
            answers.push("runs".to_owned());
        }
        if let Some(grammar) = grammar {
            rules.frame += &text_rules(grammar).map_err(Error::Grammar)?;
            let channels =
                self.dialect.thinking.channels.as_ref().filter(|_| self.start != Start::Text);
            answers.push(format!("{} text", literal(channels.map_or("", |it| it.answer))));
        }
        if holds_answer {
            rules.frame += &self.start_rules(&answers.join(" | "));
        } else if callable.is_some() {
            // The token that ends a call may go on past it.
            rules.frame += "start: run /(?s:.*)/\n";
        }
        check_size(rules.compiled_bytes()[1] / 4).map_err(|cause| rules.refusal(cause))?;
        Ok(Some(rules))
    }

    /// A whole turn. A guide shows the grammar only the two markers of the thinking.
    fn start_rules(&self, answer: &str) -> String {
        let thinking = self.dialect.thinking;
        let seam = thinking.channels.as_ref().map_or(r"/\n{0,2}/".into(), |it| literal(it.start));
        let thought = format!("{} thought {seam}", literal(thinking.open));
        let thought = match (self.start, self.may_think) {
            (Start::Thinking, _) => thought,
            (_, true) => format!("({thought})?"),
            (_, false) => String::new(),
        };
        format!("start: {thought} ({answer})\nthought[lazy]: {}\n", until(thinking.close))
    }
}
