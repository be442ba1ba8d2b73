//! Finds the tokens that are matched whole in the raw text: added tokens and control tokens.

use std::ops::Range;
use std::path::Path;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};

use super::{Edges, Token, TokenKind};
use crate::error::{Error, Result};

pub(super) struct Matcher {
    automaton: AhoCorasick,
    /// By the automaton's pattern number.
    entries: Vec<Entry>,
}

struct Entry {
    id: u32,
    is_control: bool,
    edges: Edges,
}

impl Matcher {
    /// Matches the tokens of these kinds, leftmost and then longest first.
    pub fn new(path: &Path, tokens: &[Token], kinds: &[TokenKind]) -> Result<Self> {
        let (spellings, entries): (Vec<_>, _) = (0..)
            .zip(tokens)
            .filter(|(_, token)| kinds.contains(&token.kind) && !token.spelling.is_empty())
            .map(|(id, token)| {
                (
                    &*token.spelling,
                    Entry { id, is_control: token.kind == TokenKind::Control, edges: token.edges },
                )
            })
            .unzip();
        // The default for few patterns is a DFA, which can take a kilobyte for each of their bytes.
        let automaton = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(spellings)
            .map_err(|error| {
                Error::invalid(path, format!("its added tokens cannot be indexed: {error}"))
            })?;
        Ok(Self { automaton, entries })
    }

    /// Every position at which some token's text starts, even inside another's.
    pub fn starts(&self, text: &str) -> impl Iterator<Item = usize> {
        let mut from = 0;
        std::iter::from_fn(move || {
            let start = self.automaton.find(Input::new(text).range(from..))?.start();
            from = start + 1;
            Some(start)
        })
    }

    /// The first token at or after `from`, and the text that it takes up. A control token does not
    /// match at any of the sorted positions in `inert`.
    pub fn next(&self, text: &str, from: usize, inert: &[usize]) -> Option<(u32, Range<usize>)> {
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let mut search_from = from;
        loop {
            let found = self.automaton.find(Input::new(text).range(search_from..))?;
            let Entry { id, is_control, edges } = self.entries[found.pattern()];
            let (before, after) = (&text[..found.start()], &text[found.end()..]);
            let is_inert = is_control && inert.binary_search(&found.start()).is_ok();
            if is_inert
                || edges.whole_word && (before.ends_with(is_word) || after.starts_with(is_word))
            {
                search_from = found.start() + 1;
                continue;
            }
            let start = if edges.strips_left {
                from + before[from..].trim_end().len()
            } else {
                found.start()
            };
            let end = if edges.strips_right {
                text.len() - after.trim_start().len()
            } else {
                found.end()
            };
            return Some((id, start..end));
        }
    }
}
