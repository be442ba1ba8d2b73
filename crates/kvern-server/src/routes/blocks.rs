//! A reply as a list of blocks, which is how Anthropic's messages and OpenAI's responses give it.

use kvern::Token;
use kvern_chat::{Part, ReplyParser};

use crate::report::Ending;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Thinking,
    Text,
    /// With the name of the tool.
    Call(String),
}

/// What happens to the last block.
pub enum Change {
    Open(Kind),
    Append(String),
    Close,
    /// Closes a call that was cut short. This is the call as the model wrote it.
    Abandon(String),
}

pub struct Blocks {
    parser: ReplyParser,
    open: Option<Kind>,
}

impl Blocks {
    pub fn new(parser: ReplyParser) -> Self {
        Self { parser, open: None }
    }

    pub fn push(&mut self, token: &Token) -> Vec<Change> {
        let text = self.parser.spell(&token.text, &token.controls);
        let parts = self.parser.push(&text);
        self.changes(parts)
    }

    pub fn finish(&mut self, ending: &Ending) -> Vec<Change> {
        let text = self.parser.spell(&ending.outcome.text, &ending.outcome.controls);
        let parts = self.parser.finish(&text);
        let mut changes = self.changes(parts);
        changes.extend(self.open.take().map(|_| Change::Close));
        changes
    }

    fn changes(&mut self, parts: Vec<Part>) -> Vec<Change> {
        let mut changes = Vec::new();
        for part in parts {
            let (kind, text) = match part {
                Part::Reasoning(text) => (Some(Kind::Thinking), Some(text)),
                Part::Content(text) => (Some(Kind::Text), Some(text)),
                Part::CallStart(name) => (Some(Kind::Call(name)), None),
                Part::CallArguments(json) => (self.open.clone(), Some(json)),
                Part::CallBroken(text) => {
                    changes.extend(self.open.take().map(|_| Change::Abandon(text)));
                    continue;
                }
                _ => (None, None),
            };
            if kind != self.open {
                changes.extend(self.open.take().map(|_| Change::Close));
                changes.extend(kind.clone().map(Change::Open));
                self.open = kind;
            }
            changes.extend(text.map(Change::Append));
        }
        changes
    }
}
