//! Finds stop strings in a text that comes in pieces, without ever giving out part of one.

use crate::Result;
use crate::error::require;

const MAX_COUNT: usize = 256;
const MAX_BYTES: usize = 1024;

pub(super) struct StopStrings {
    strings: Vec<String>,
    /// The end of the text so far, where that is the start of a stop string.
    held: String,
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
        Ok(Self { strings, held: String::new(), found: None })
    }

    /// Takes the next piece, and returns what can no longer be part of a stop string.
    pub fn push(&mut self, piece: &str) -> String {
        let Self { strings, held, found } = self;
        held.push_str(piece);
        let matches = strings.iter().filter_map(|string| Some((held.find(string)?, string)));
        if let Some((start, string)) = matches.min() {
            held.truncate(start);
            *found = Some(string.clone());
            return std::mem::take(held);
        }
        let opens_one = |&start: &usize| strings.iter().any(|it| it.starts_with(&held[start..]));
        let certain = held.char_indices().map(|(start, _)| start).find(opens_one);
        let rest = held.split_off(certain.unwrap_or(held.len()));
        std::mem::replace(held, rest)
    }

    /// What is still held back when the text ends.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given_out(stops: &[&str], pieces: &[&str]) -> (Vec<String>, Option<String>) {
        let mut stops = StopStrings::new(stops.iter().map(|&it| it.into()).collect()).unwrap();
        let mut texts = Vec::from_iter(pieces.iter().map(|piece| stops.push(piece)));
        texts.push(stops.finish());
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
}
