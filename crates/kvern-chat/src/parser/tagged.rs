//! Turns arguments that are written between tags into JSON, as they come.
//!
//! Such values have no quotes, so only the tool's schema tells `"5"` from 5.

use regex_automata::meta::Regex;
use serde_json::Value;

use super::held::{Held, Match};
use super::{Progress, push_escaped};
use crate::Tool;
use crate::dialect::Tags;

/// Templates write constants as Python does, and models have learnt that.
const NULLS: [&str; 2] = ["null", "None"];

#[derive(Clone, Debug)]
enum State {
    BeforeKey,
    /// At the start of a string, which may turn out to be null.
    BeforeText {
        is_nullable: bool,
    },
    /// In a string, which is passed on as it comes.
    Text,
    /// In any other value, which is gathered until it ends.
    Other(String),
}

#[derive(Clone, Debug)]
pub(super) struct TaggedReader {
    tags: Tags,
    state: State,
    has_arguments: bool,
}

impl TaggedReader {
    pub fn new(tags: Tags, json: &mut String) -> Self {
        json.push('{');
        Self { tags, state: State::BeforeKey, has_arguments: false }
    }

    /// `tool` is `None` for a call to one that the request does not have.
    pub fn read(
        &mut self,
        [key, end]: &[Regex; 2],
        tool: Option<&Tool>,
        held: &mut Held,
        json: &mut String,
    ) -> Progress {
        let Tags { padding, close, .. } = self.tags;
        let padded_close = [padding, close].concat();
        loop {
            match &mut self.state {
                State::BeforeKey => match (held.matches(key), held.matches(end)) {
                    (Match::Found((length, name)), _) => {
                        self.begin_argument(name, tool, json);
                        held.take(length);
                    }
                    (_, Match::Found((length, _))) => {
                        held.take(length);
                        json.push('}');
                        return Progress::Done;
                    }
                    (Match::Absent, Match::Absent) => return Progress::Broken,
                    _ => return Progress::Waiting,
                },
                State::BeforeText { is_nullable } => {
                    let nulls = NULLS.iter().filter(|_| *is_nullable);
                    let mut nulls = nulls.map(|null| [padding, null, &padded_close].concat());
                    let is_possible =
                        |null: &String| !matches!(held.starts_with(null), Match::Absent);
                    match nulls.find(is_possible) {
                        Some(null) if held.rest().len() < null.len() => return Progress::Waiting,
                        Some(_) => self.state = State::Other(String::new()),
                        None if held.rest().is_empty() => return Progress::Waiting,
                        None => {
                            held.take(if held.rest().starts_with(padding) {
                                padding.len()
                            } else {
                                0
                            });
                            json.push('"');
                            self.state = State::Text;
                        }
                    }
                }
                State::Text => {
                    let (length, found) = held.before(&[&padded_close, close]);
                    push_escaped(held.take(length), json);
                    let Some(found) = found else { return Progress::Waiting };
                    held.take(found.len());
                    json.push('"');
                    self.state = State::BeforeKey;
                }
                State::Other(text) => {
                    let (length, found) = held.before(&[close]);
                    text.push_str(held.take(length));
                    let Some(found) = found else { return Progress::Waiting };
                    held.take(found.len());
                    json.push_str(&typed(text, padding).to_string());
                    self.state = State::BeforeKey;
                }
            }
        }
    }

    fn begin_argument(&mut self, key: &str, tool: Option<&Tool>, json: &mut String) {
        if std::mem::replace(&mut self.has_arguments, true) {
            json.push(',');
        }
        json.push_str(&Value::from(key).to_string());
        json.push(':');
        self.state = match tool.filter(|tool| tool.allows(key, "string")) {
            Some(tool) => State::BeforeText { is_nullable: tool.allows(key, "null") },
            None => State::Other(String::new()),
        };
    }
}

/// A value that is not known to be a string. It is one if it is nothing else.
fn typed(text: &str, padding: &str) -> Value {
    match text.trim() {
        "None" => Value::Null,
        "True" => true.into(),
        "False" => false.into(),
        json => serde_json::from_str(json).unwrap_or_else(|_| {
            let text = text.strip_prefix(padding).unwrap_or(text);
            text.strip_suffix(padding).unwrap_or(text).into()
        }),
    }
}
