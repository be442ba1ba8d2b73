//! The parser's part for thinking.
//!
//! Models draft calls while they think, and those are not made. But some also make a real call
//! without ever ending their thinking. So from the first opener on the thinking is held back, until
//! it is known which of the two has happened.

use super::{ReplyParser, Start, State};
use crate::Part;
use crate::dialect::THINK;

/// How many of the last openers are tried as the start of the calls that end a reply.
const MAX_TRIES: usize = 16;

impl ReplyParser {
    /// Whether the white space around the thinking is dropped.
    fn trims_thinking(&self) -> bool {
        self.separate_reasoning && self.dialect.pads_thinking
    }

    pub(crate) fn skip_space_before_thinking(&mut self) {
        self.skips_space = self.trims_thinking();
    }

    pub(super) fn open_thinking(&mut self, parts: &mut Vec<Part>) -> State {
        self.skip_space_before_thinking();
        self.push_marker(THINK.open, parts);
        State::Thinking
    }

    pub(super) fn think(&mut self, parts: &mut Vec<Part>) -> Option<State> {
        let thinking = self.dialect.thinking;
        let markers = [&[thinking.close], self.openers()].concat();
        let (length, found) = self.held.before(&markers);
        let is_closed = found == Some(thinking.close);
        let text = self.take_before_space(length, found.is_some(), self.trims_thinking());
        let space = length - text.len();
        match self.draft.is_empty() {
            true => self.push_reasoning(text, parts),
            false => self.draft += &text,
        }

        if is_closed {
            let draft = std::mem::take(&mut self.draft);
            self.push_reasoning(draft, parts);
            self.push_marker(THINK.close, parts);
            self.held.take(space + thinking.close.len());
            self.thinking_end = Some(self.held.position());
            if thinking.channels.is_some() {
                return Some(State::Header);
            }
            self.skips_space = self.separate_reasoning && self.dialect.pads_answer;
            return Some(State::Answer);
        }
        if let Some(opener) = found {
            self.draft += self.held.take(space + opener.len());
            return Some(State::Thinking);
        }
        if self.held.is_last {
            self.settle_draft(parts);
        }
        None
    }

    /// The reply has ended in its thinking. Calls that nothing follows were meant.
    fn settle_draft(&mut self, parts: &mut Vec<Part>) {
        let mut draft = std::mem::take(&mut self.draft);
        let starts =
            self.openers().iter().flat_map(|opener| draft.rmatch_indices(opener).take(MAX_TRIES));
        let mut starts = Vec::from_iter(starts.map(|(at, _)| at));
        starts.sort_unstable();
        let calls = starts.into_iter().find_map(|at| Some((at, self.only_calls(&draft[at..])?)));
        if let Some((at, _)) = calls {
            draft.truncate(draft[..at].trim_end().len());
        }
        self.push_reasoning(draft, parts);
        parts.extend(calls.into_iter().flat_map(|(_, calls)| calls));
    }

    /// The parts of a text, if it is whole calls and nothing else.
    fn only_calls(&self, text: &str) -> Option<Vec<Part>> {
        let (dialect, callable) = (self.dialect.clone(), self.callable.clone());
        let parts =
            Self::new(dialect, callable, self.tokenizer.clone(), Start::Text, true).finish(text);
        let is_text = |part: &Part| matches!(part, Part::Content(_) | Part::CallBroken(_));
        (!parts.iter().any(is_text)).then_some(parts)
    }

    fn push_reasoning(&self, text: String, parts: &mut Vec<Part>) {
        let part = if self.separate_reasoning { Part::Reasoning } else { Part::Content };
        parts.extend((!text.is_empty()).then(|| part(text)));
    }

    /// Thinking that is not set apart has the same tags for every model.
    fn push_marker(&self, marker: &str, parts: &mut Vec<Part>) {
        parts.extend((!self.separate_reasoning).then(|| Part::Content(marker.into())));
    }
}
