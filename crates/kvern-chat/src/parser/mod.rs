//! Sorts a reply, as it is generated, into thinking, text and tool calls.
//!
//! Text is given out as soon as it cannot be the start of a marker, and each byte is read a bounded
//! number of times, so a long reply costs no more for each token than a short one.

mod call;
mod held;
mod literal;
mod tagged;
mod thinking;

use std::sync::Arc;

use kvern::Tokenizer;
use serde_json::Value;

use self::call::CallReader;
use self::held::{Held, Match};
use crate::Part;
use crate::dialect::{Channels, Dialect, Opener};
use crate::tools::Callable;

/// White space is held back in case a marker follows, but no more than this.
const MAX_HELD_SPACE: usize = 256;
const MAX_HEADER_BYTES: usize = 256;

/// How far a reader of part of a call has come.
#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Waiting,
    Done,
    Broken,
}

/// What a prompt leaves the model in the middle of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Start {
    /// The turn, which may open with thinking.
    Turn,
    Thinking,
    /// The answer, of which the prompt has the start.
    Text,
}

#[derive(Clone, Debug)]
enum State {
    /// Nothing but space has come, or the start of the marker that opens the thinking.
    Turn,
    /// In the header of a message, for a dialect with channels.
    Header,
    Thinking,
    /// Before the first character of the answer.
    Answer,
    Text,
    Call(Box<CallReader>),
}

/// A streaming parser of one reply.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    dialect: Arc<Dialect>,
    callable: Option<Arc<Callable>>,
    tokenizer: Tokenizer,
    separate_reasoning: bool,
    state: State,
    held: Held,
    /// Whether to drop white space, as that after a marker is not part of the text.
    skips_space: bool,
    /// The thinking from the first thing in it that looks like a call: see [`thinking`].
    draft: String,
    /// Where in the reply the latest thinking ended.
    thinking_end: Option<usize>,
    calls_begun: usize,
    has_ended_calls: bool,
    last_character: Option<char>,
}

impl ReplyParser {
    pub(crate) fn new(
        dialect: Arc<Dialect>,
        callable: Option<Arc<Callable>>,
        tokenizer: Tokenizer,
        start: Start,
        separate_reasoning: bool,
    ) -> Self {
        let state = match start {
            Start::Turn if dialect.thinking.channels.is_some() => State::Header,
            Start::Turn => State::Turn,
            Start::Thinking => State::Thinking,
            Start::Text => State::Text,
        };
        Self {
            dialect,
            callable,
            tokenizer,
            separate_reasoning,
            state,
            held: Held::default(),
            skips_space: false,
            draft: String::new(),
            thinking_end: None,
            calls_begun: 0,
            has_ended_calls: false,
            last_character: None,
        }
    }

    /// The parts that are certain once `text` has come. Control tokens are spelled in it.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.held.push(text);
        let mut parts = Vec::new();
        loop {
            if self.skips_space {
                let rest = self.held.rest();
                self.held.take(rest.len() - rest.trim_start().len());
                self.skips_space = self.held.rest().is_empty();
            }
            match self.advance(&mut parts) {
                Some(state) => self.state = state,
                None => break,
            }
        }
        parts.retain(|part| self.is_wanted(part));
        parts
    }

    /// The same for the end of the reply, with all that was held back.
    pub fn finish(&mut self, text: &str) -> Vec<Part> {
        self.held.is_last = true;
        self.push(text)
    }

    /// Puts the names of this dialect's control tokens into a text that lacks them, as an engine's
    /// does. Each of `controls` is a place in the text and a token.
    pub fn spell(&self, text: &str, controls: &[(usize, u32)]) -> String {
        let mut spelled = String::new();
        let mut copied = 0;
        for &(at, id) in controls {
            let name = self.tokenizer.token_bytes(id);
            if let Some(before) = text.get(copied..at).filter(|_| self.dialect.has_marker(name)) {
                spelled.extend([before, &String::from_utf8_lossy(name)]);
                copied = at;
            }
        }
        spelled + &text[copied..]
    }

    /// Whether the model is thinking now.
    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Thinking)
    }

    pub(crate) fn thinking_end(&self) -> Option<usize> {
        self.thinking_end
    }

    /// Where in the reply the run of calls that the model is writing began.
    pub(crate) fn call_start(&self) -> Option<usize> {
        match &self.state {
            State::Call(reader) if reader.is_certain() => Some(reader.start),
            _ => None,
        }
    }

    pub(crate) fn has_called(&self) -> bool {
        self.calls_begun > 0
    }

    /// Drops the calls after the first, where only one is wanted.
    fn is_wanted(&mut self, part: &Part) -> bool {
        self.calls_begun += usize::from(matches!(part, Part::CallStart(_)));
        matches!(part, Part::Reasoning(_) | Part::Content(_))
            || self.calls_begun == 1
            || self.callable.as_ref().is_some_and(|callable| callable.is_parallel)
    }

    /// The next state, or `None` when it takes more text to go on.
    fn advance(&mut self, parts: &mut Vec<Part>) -> Option<State> {
        let thinking = self.dialect.thinking;
        let rest = self.held.rest();
        let start = rest.trim_start();
        let is_blank = start.is_empty() && rest.len() < MAX_HELD_SPACE && !self.held.is_last;
        match &mut self.state {
            State::Turn | State::Answer if is_blank => None,
            State::Turn if start.starts_with(thinking.open) => {
                self.held.take(rest.len() - start.len() + thinking.open.len());
                Some(self.open_thinking(parts))
            }
            State::Turn if !start.is_empty() && thinking.open.starts_with(start) => {
                self.held.is_last.then_some(State::Answer)
            }
            State::Turn => Some(State::Answer),
            State::Header => self.header(thinking.channels.as_ref()?, parts),
            State::Thinking => self.think(parts),
            State::Answer => Some(self.start_answer()),
            State::Text => self.text(parts),
            State::Call(reader) => match reader.read(&mut self.held, parts) {
                Progress::Waiting => None,
                Progress::Broken => Some(State::Text),
                Progress::Done => {
                    self.has_ended_calls = true;
                    self.skips_space = true;
                    self.last_character = None;
                    Some(State::Answer)
                }
            },
        }
    }

    /// Llama 3's calls have no opener, and a semicolon between them.
    fn start_answer(&mut self) -> State {
        if self.dialect.calls.opener != Opener::StartOfAnswer {
            return State::Text;
        }
        let rest = self.held.rest();
        let space = rest.len() - rest.trim_start().len();
        match rest.trim_start().chars().next() {
            Some('{') => self.open_call(space, 0),
            Some(';') if self.has_ended_calls => {
                self.held.take(space + 1);
                State::Answer
            }
            _ => State::Text,
        }
    }

    /// Takes so much white space, and an opener of so many bytes.
    fn open_call(&mut self, space: usize, opener: usize) -> State {
        let Some(callable) = self.callable.clone() else { return State::Text };
        let start = self.held.position() + space;
        let written = self.held.take(space + opener).to_owned();
        State::Call(Box::new(CallReader::new(Arc::clone(&self.dialect), callable, written, start)))
    }

    fn header(&mut self, channels: &Channels, parts: &mut Vec<Part>) -> Option<State> {
        match self.held.starts_with(channels.start) {
            Match::Found(()) => _ = self.held.take(channels.start.len()),
            Match::Undecided => return None,
            Match::Absent => {}
        }
        let (length, body) = self.held.before(&[channels.body]);
        let header = &self.held.rest()[..length];
        if self.callable.is_some() && is_to_a_tool(header) {
            return Some(self.open_call(0, 0));
        }
        let is_thinking = header.contains(channels.thinking);
        let Some(body) = body else {
            // A reply that is cut off in a header has no more to say. One with no header is an answer.
            let is_cut_off = header.starts_with("<|") || header.starts_with(" to=");
            return match self.held.is_last {
                true if is_cut_off => None,
                is_last => (is_last || length > MAX_HEADER_BYTES).then_some(State::Text),
            };
        };
        self.held.take(length + body.len());
        Some(if is_thinking { self.open_thinking(parts) } else { State::Text })
    }

    fn text(&mut self, parts: &mut Vec<Part>) -> Option<State> {
        let thinking = self.dialect.thinking;
        let end_of_message = [thinking.close];
        let markers = if thinking.channels.is_some() { &end_of_message } else { self.openers() };
        let (length, found) = self.held.before(markers);
        let pads = !markers.is_empty() && self.dialect.pads_calls;
        let text = self.take_before_space(length, found.is_some(), pads);
        let space = length - text.len();
        self.last_character = text.chars().next_back().or(self.last_character);
        parts.extend((!text.is_empty()).then_some(Part::Content(text)));

        let marker = found?;
        if thinking.channels.is_some() {
            self.held.take(space + marker.len());
            return Some(State::Header);
        }
        // A model that explains its own syntax quotes it as code.
        if space == 0 && self.last_character == Some('`') {
            parts.push(Part::Content(self.held.take(marker.len()).to_owned()));
            self.last_character = None;
            return Some(State::Text);
        }
        Some(self.open_call(space, marker.len()))
    }

    fn openers(&self) -> &'static [&'static str] {
        match self.dialect.calls.opener {
            Opener::Markers(markers) if self.callable.is_some() => markers,
            _ => &[],
        }
    }

    /// Takes `length` bytes. If the template `pads` a marker, that is without the white space at their
    /// end, which a marker follows or may yet follow.
    fn take_before_space(&mut self, length: usize, has_marker: bool, pads: bool) -> String {
        let text = &self.held.rest()[..length];
        let may_precede_marker = pads && (has_marker || !self.held.is_last);
        let end = match may_precede_marker {
            true => text.trim_end().len().max(length.saturating_sub(MAX_HELD_SPACE)),
            false => length,
        };
        self.held.take(text.ceil_char_boundary(end)).to_owned()
    }
}

/// Whether the start of a header names a recipient who is neither the model nor the user.
fn is_to_a_tool(header: &str) -> bool {
    let Some((_, recipient)) = header.split_once("to=") else { return false };
    let recipient = recipient.split([' ', '<']).next().unwrap_or_default();
    !["self", "user"].iter().any(|other| other.starts_with(recipient))
}

/// Adds text to a JSON string.
fn push_escaped(text: &str, json: &mut String) {
    let quoted = Value::from(text).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}
