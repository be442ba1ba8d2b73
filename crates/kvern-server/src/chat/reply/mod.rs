//! Sorts a reply, as it is generated, into thinking, text and tool calls.
//!
//! A call is held back until it is whole, so that one that turns out malformed or cut short can
//! still be given as text.

mod calls;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::calls::Call;
use super::tools::{CallStyle, Tools};
use crate::markers::{CALL, END_CALL, END_THINK, THINK};

#[derive(Debug, PartialEq)]
pub enum Part {
    Reasoning(String),
    Content(String),
    Call(Call),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Nothing but space has come, or the start of `<think>`.
    Start,
    Thinking,
    /// Before the first character of the answer.
    Answer,
    Text,
    /// What is held starts with `<tool_call>`, perhaps after space.
    TaggedCall,
    /// The answer starts with a brace, and is held to its end.
    BareCall,
}

#[derive(Clone)]
pub struct ReplyParser {
    tools: Option<Arc<Tools>>,
    state: State,
    held: String,
    /// Whether to drop white space, as that after a marker is not part of the text.
    skips_space: bool,
    has_called: bool,
}

impl ReplyParser {
    /// `is_thinking` if the prompt has opened the thinking.
    pub(super) fn new(
        separate_reasoning: bool,
        is_thinking: bool,
        tools: Option<Arc<Tools>>,
    ) -> Self {
        let state = match (separate_reasoning, is_thinking) {
            (false, _) => State::Answer,
            (true, false) => State::Start,
            (true, true) => State::Thinking,
        };
        let skips_space = state == State::Thinking;
        Self { tools, state, held: String::new(), skips_space, has_called: false }
    }

    /// The parts that are certain once `text` has come. With `is_last`, all that remain.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Part> {
        self.held.push_str(text);
        let mut parts = Vec::new();
        loop {
            if self.skips_space {
                self.held.drain(..self.held.len() - self.held.trim_start().len());
                self.skips_space = self.held.is_empty();
            }
            match self.advance(is_last, &mut parts) {
                Some(state) => self.state = state,
                None => return parts,
            }
        }
    }

    /// The next state, or `None` when it takes more text to go on.
    fn advance(&mut self, is_last: bool, parts: &mut Vec<Part>) -> Option<State> {
        let style = self.tools.as_ref().map(|tools| tools.style);
        let start = self.held.trim_start();
        match self.state {
            State::Start if start.starts_with(THINK) => {
                self.skip_past(THINK);
                Some(State::Thinking)
            }
            State::Start => (is_last || !THINK.starts_with(start)).then_some(State::Answer),
            State::Thinking => {
                self.release_until(END_THINK, is_last, Part::Reasoning, parts).then(|| {
                    self.skip_past(END_THINK);
                    State::Answer
                })
            }
            State::Answer if style != Some(CallStyle::Llama) => Some(State::Text),
            State::Answer if start.starts_with('{') => Some(State::BareCall),
            State::Answer => (is_last || !start.is_empty()).then_some(State::Text),
            State::Text if matches!(style, None | Some(CallStyle::Llama)) => {
                self.release(self.held.len(), Part::Content, parts);
                None
            }
            State::Text => {
                self.release_until(CALL, is_last, Part::Content, parts).then_some(State::TaggedCall)
            }
            State::TaggedCall => self.tagged_call(is_last, parts).then_some(State::Text),
            State::BareCall if is_last => {
                if let Some(calls) = calls::bare(&self.held, self.tools.as_ref()?) {
                    self.held.clear();
                    calls.into_iter().for_each(|call| self.add_call(call, parts));
                }
                Some(State::Text)
            }
            State::BareCall => None,
        }
    }

    /// Whether the call that is held has been dealt with.
    fn tagged_call(&mut self, is_last: bool, parts: &mut Vec<Part>) -> bool {
        let (Some(tools), Some((_, rest))) = (&self.tools, self.held.split_once(CALL)) else {
            return false;
        };
        // An argument may quote the closing tag, and a model may end without one.
        let tags = rest.match_indices(END_CALL).map(|(at, _)| (at, at + END_CALL.len()));
        for (body_end, end) in tags.chain(is_last.then_some((rest.len(), rest.len()))) {
            let taken = self.held.len() - rest.len() + end;
            match calls::tagged(&rest[..body_end], tools) {
                Ok(call) => {
                    self.held.drain(..taken);
                    self.skips_space = true;
                    self.add_call(call, parts);
                }
                Err(calls::Fault::Unfinished) if !is_last || body_end < end => continue,
                Err(_) => self.release(taken, Part::Content, parts),
            }
            return true;
        }
        false
    }

    fn add_call(&mut self, call: Call, parts: &mut Vec<Part>) {
        if !self.has_called || self.tools.as_ref().is_some_and(|tools| tools.is_parallel) {
            parts.push(Part::Call(call));
        }
        self.has_called = true;
    }

    /// Releases what is certain to come before `marker` and the space that leads up to it, and
    /// says whether the marker is there.
    fn release_until(
        &mut self,
        marker: &str,
        is_last: bool,
        part: fn(String) -> Part,
        parts: &mut Vec<Part>,
    ) -> bool {
        let found = self.held.find(marker);
        let partial = (1..marker.len()).rfind(|&length| self.held.ends_with(&marker[..length]));
        let end = match found {
            None if is_last => self.held.len(),
            _ => self.held[..found.unwrap_or(self.held.len() - partial.unwrap_or(0))]
                .trim_end()
                .len(),
        };
        self.release(end, part, parts);
        found.is_some()
    }

    fn release(&mut self, end: usize, part: fn(String) -> Part, parts: &mut Vec<Part>) {
        if end > 0 {
            parts.push(part(self.held.drain(..end).collect()));
        }
    }

    fn skip_past(&mut self, marker: &str) {
        self.held.drain(..self.held.find(marker).map_or(0, |at| at + marker.len()));
        self.skips_space = true;
    }
}
