//! Reads one run of calls, from just after its opener.

use std::sync::Arc;

use super::Progress;
use super::held::{Held, Match};
use super::literal::LiteralReader;
use super::tagged::TaggedReader;
use crate::Part;
use crate::dialect::{Arguments, Dialect, Opener};
use crate::tools::Callable;

#[derive(Clone, Debug)]
enum State {
    Head,
    Literal(LiteralReader),
    /// With the index of the tool.
    Tagged(TaggedReader, Option<usize>),
    Tail,
}

#[derive(Clone, Debug)]
pub(super) struct CallReader {
    dialect: Arc<Dialect>,
    callable: Arc<Callable>,
    state: State,
    /// What has been read of the call in hand, which is given as text if the call comes to nothing.
    written: String,
    /// Where the run's opener starts in the reply.
    pub start: usize,
}

impl CallReader {
    /// `written` is the opener, and any white space before it.
    pub fn new(
        dialect: Arc<Dialect>,
        callable: Arc<Callable>,
        written: String,
        start: usize,
    ) -> Self {
        Self { dialect, callable, state: State::Head, written, start }
    }

    /// Whether this is certain to be a call, as it is not while it might be an answer in JSON. With a
    /// strict tool it is made one.
    pub fn is_certain(&self) -> bool {
        self.has_opener() || !matches!(self.state, State::Head) || self.callable.has_strict_tool()
    }

    fn has_opener(&self) -> bool {
        self.dialect.calls.opener != Opener::StartOfAnswer
    }

    /// After [`Progress::Broken`], what is still held is ordinary text.
    pub fn read(&mut self, held: &mut Held, parts: &mut Vec<Part>) -> Progress {
        loop {
            let position = held.position();
            let mut json = String::new();
            let progress = match &mut self.state {
                State::Head => self.head(held, &mut json, parts),
                State::Literal(reader) => Some(reader.read(held, &mut json)),
                State::Tagged(reader, tool) => {
                    let patterns = self.dialect.patterns.key_and_end.as_ref();
                    let tool = tool.map(|index| &self.callable.tools[index]);
                    Some(reader.read(patterns.expect("it has tags"), tool, held, &mut json))
                }
                State::Tail => match self.tail(held) {
                    Some(progress) => return progress,
                    None => continue,
                },
            };
            self.written += held.taken_since(position);
            parts.extend((!json.is_empty()).then_some(Part::CallArguments(json)));
            match progress {
                None => {}
                Some(Progress::Waiting) if !held.is_last => return Progress::Waiting,
                Some(Progress::Done) => {
                    parts.push(Part::CallEnd);
                    self.written.clear();
                    self.state = State::Tail;
                }
                Some(_) => {
                    let written = std::mem::take(&mut self.written);
                    match self.state {
                        State::Head if written.is_empty() => {}
                        State::Head => parts.push(Part::Content(written)),
                        _ => parts.push(Part::CallBroken(written)),
                    }
                    return Progress::Broken;
                }
            }
        }
    }

    /// `None` once the arguments are next.
    fn head(
        &mut self,
        held: &mut Held,
        json: &mut String,
        parts: &mut Vec<Part>,
    ) -> Option<Progress> {
        let mut outcome = Progress::Broken;
        for pattern in &self.dialect.patterns.heads {
            let (length, name) = match held.matches(pattern) {
                Match::Found((length, name)) => (length, name.trim()),
                Match::Undecided => {
                    outcome = Progress::Waiting;
                    continue;
                }
                Match::Absent => continue,
            };
            let tool = self.callable.position(name);
            if tool.is_none() && !self.has_opener() {
                return Some(Progress::Broken);
            }
            parts.push(Part::CallStart(name.to_owned()));
            held.take(length);
            self.state = match self.dialect.calls.arguments {
                Arguments::Literal(literals) => State::Literal(LiteralReader::new(literals, json)),
                Arguments::Tagged(tags) => State::Tagged(TaggedReader::new(tags, json), tool),
            };
            return None;
        }
        Some(outcome)
    }

    /// `None` if another call of the list is next. A reply may end without the tail.
    fn tail(&mut self, held: &mut Held) -> Option<Progress> {
        let patterns = &self.dialect.patterns;
        if let Some(Match::Found((length, _))) =
            patterns.next.as_ref().map(|next| held.matches(next))
        {
            held.take(length);
            self.state = State::Head;
            return None;
        }
        let is_punctuation = |c: char| c.is_whitespace() || "}]".contains(c);
        let length = match held.matches(&patterns.tail) {
            Match::Found((length, _)) => length,
            Match::Undecided => return Some(Progress::Waiting),
            Match::Absent => {
                held.rest().len() - held.rest().trim_start_matches(is_punctuation).len()
            }
        };
        held.take(length);
        Some(Progress::Done)
    }
}
