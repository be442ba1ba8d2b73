//! The text that has come, but that the parser has not dealt with yet.

use regex_automata::meta::Regex;

/// A pattern that has not matched within so many bytes will not. It bounds the work for each token.
const MAX_PATTERN_BYTES: usize = 512;

#[derive(Clone, Debug, Default)]
pub(super) struct Held {
    text: String,
    /// How much of `text` has been taken.
    taken: usize,
    /// How many bytes of the reply came before `text`.
    dropped: usize,
    /// Whether no more will come.
    pub is_last: bool,
}

/// What a text does, as far as can be told yet.
pub(super) enum Match<T> {
    Found(T),
    /// More text could still make it match.
    Undecided,
    Absent,
}

impl Held {
    pub fn push(&mut self, text: &str) {
        self.text.drain(..self.taken);
        self.dropped += std::mem::take(&mut self.taken);
        self.text.push_str(text);
    }

    pub fn rest(&self) -> &str {
        &self.text[self.taken..]
    }

    /// Where [`Self::rest`] starts in the whole reply.
    pub fn position(&self) -> usize {
        self.dropped + self.taken
    }

    pub fn take(&mut self, length: usize) -> &str {
        self.taken += length;
        &self.text[self.taken - length..self.taken]
    }

    /// What has been taken since `position`, which must be since the last push.
    pub fn taken_since(&self, position: usize) -> &str {
        &self.text[position - self.dropped..self.taken]
    }

    pub fn starts_with(&self, marker: &str) -> Match<()> {
        match self.rest() {
            rest if rest.starts_with(marker) => Match::Found(()),
            rest if marker.starts_with(rest) && !self.is_last => Match::Undecided,
            _ => Match::Absent,
        }
    }

    /// The length of the text that is certain to come before any of `markers`, and the marker that
    /// follows it, if one does.
    pub fn before<'m>(&self, markers: &[&'m str]) -> (usize, Option<&'m str>) {
        let rest = self.rest();
        for (at, _) in rest.char_indices() {
            if let Some(marker) = markers.iter().find(|marker| rest[at..].starts_with(**marker)) {
                return (at, Some(marker));
            }
            if !self.is_last && markers.iter().any(|marker| marker.starts_with(&rest[at..])) {
                return (at, None);
            }
        }
        (rest.len(), None)
    }

    /// The length of a match at the start, and what its first group has captured.
    pub fn matches(&self, pattern: &Regex) -> Match<(usize, &str)> {
        let rest = self.rest();
        let start = &rest[..rest.floor_char_boundary(MAX_PATTERN_BYTES)];
        let mut groups = pattern.create_captures();
        pattern.captures(start, &mut groups);
        match groups.get_match() {
            Some(whole) => {
                Match::Found((whole.end(), groups.get_group(1).map_or("", |name| &start[name])))
            }
            None if self.is_last || start.len() < rest.len() => Match::Absent,
            None => Match::Undecided,
        }
    }
}
