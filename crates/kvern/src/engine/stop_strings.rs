//! Finds stop strings in a text that comes in pieces, without ever giving out part of one.

use std::ops::Range;

use crate::Result;
use crate::error::require;

const MAX_COUNT: usize = 256;
const MAX_BYTES: usize = 1024;

/// Text that is given out, with the places and ids of the control tokens in it.
pub(super) type Released = (String, Vec<(usize, u32)>);

pub(super) struct StopStrings {
    strings: Vec<String>,
    /// The end of the text so far, where that is the start of a stop string.
    held: String,
    /// The names of control tokens in `held`. A stop string has each one whole or not at all.
    names: Vec<(Range<usize>, u32)>,
    pub found: Option<String>,
}

impl StopStrings {
    /// An empty string stops nothing.
    pub fn new(mut strings: Vec<String>) -> Result<Self> {
        strings.retain(|string| !string.is_empty());
        let count = strings.len();
        let longest = strings.iter().map(String::len).max().unwrap_or(0);
        require!(count <= MAX_COUNT, "there can be {MAX_COUNT} stop strings, not {count}");
        require!(longest <= MAX_BYTES, "a stop string can have {MAX_BYTES} bytes, not {longest}");
        Ok(Self { strings, held: String::new(), names: Vec::new(), found: None })
    }

    /// As [`Self::push`], for a control token.
    pub fn push_control(&mut self, id: u32, name: &str) -> Released {
        self.names.push((self.held.len()..self.held.len() + name.len(), id));
        self.push(name)
    }

    /// Takes the next piece, and returns what can no longer be part of a stop string.
    pub fn push(&mut self, piece: &str) -> Released {
        self.held.push_str(piece);
        let held = &self.held;
        let is_boundary =
            |at: usize| !self.names.iter().any(|(name, _)| name.start < at && at < name.end);
        let first_match = |string: &String| {
            let mut starts = held.match_indices(string.as_str()).map(|(start, _)| start);
            starts.find(|&start| is_boundary(start) && is_boundary(start + string.len()))
        };
        let matches = self.strings.iter().filter_map(|string| Some((first_match(string)?, string)));
        if let Some((start, string)) = matches.min() {
            self.found = Some(string.clone());
            let released = self.release(start);
            self.finish();
            return released;
        }
        let opens_one = |&start: &usize| {
            is_boundary(start) && self.strings.iter().any(|it| it.starts_with(&held[start..]))
        };
        let certain = held.char_indices().map(|(start, _)| start).find(opens_one);
        self.release(certain.unwrap_or(held.len()))
    }

    /// What is still held back when the text ends.
    pub fn finish(&mut self) -> Released {
        self.release(self.held.len())
    }

    fn release(&mut self, end: usize) -> Released {
        let (mut text, mut controls, mut copied) = (String::new(), Vec::new(), 0);
        for (name, id) in self.names.extract_if(.., |(name, _)| name.end <= end) {
            text += &self.held[copied..name.start];
            controls.push((text.len(), id));
            copied = name.end;
        }
        text += &self.held[copied..end];
        self.held.drain(..end);
        for (name, _) in &mut self.names {
            *name = name.start - end..name.end - end;
        }
        (text, controls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given_out(stops: &[&str], pieces: &[&str]) -> (Vec<String>, Option<String>) {
        let mut stops = StopStrings::new(stops.iter().map(|&it| it.into()).collect()).unwrap();
        let mut texts = Vec::from_iter(pieces.iter().map(|piece| stops.push(piece).0));
        texts.push(stops.finish().0);
        (texts, stops.found)
    }

    #[test]
    fn a_string_across_pieces_is_found_and_none_of_it_is_given_out() {
        let (texts, found) = given_out(&["éab", "zz"], &["xé", "a", "éa", "b!"]);
        assert_eq!(texts, ["x", "", "éa", "", ""]);
        assert_eq!(found.as_deref(), Some("éab"));
    }

    #[test]
    fn the_earliest_string_wins_and_a_false_start_comes_out_at_the_end() {
        assert_eq!(
            given_out(&["c", "b"], &["abc"]),
            (vec!["a".into(), "".into()], Some("b".into()))
        );
        assert_eq!(given_out(&["", "aab"], &["aaa"]), (vec!["a".into(), "aa".into()], None));
    }

    #[test]
    fn a_control_token_keeps_its_place_and_stops_only_as_a_whole() {
        let mut stops = StopStrings::new(["ab", "end", "x<b>"].map(String::from).into()).unwrap();
        assert_eq!(stops.push("1a"), ("1".into(), vec![]));
        assert_eq!(stops.push_control(7, "<end>"), ("a".into(), vec![(1, 7)]));
        assert_eq!(stops.push("bx"), ("b".into(), vec![]));
        assert_eq!(stops.push_control(8, "<b>"), (String::new(), vec![]));
        assert_eq!(stops.found.as_deref(), Some("x<b>"));
    }
}
