//! Pre-tokenizer patterns, matched without backtracking.
//!
//! Nearly every such pattern ends in `\s+(?!\S)|\s+`, and that lookahead is the only thing in it
//! that a finite automaton cannot do. Backtracking engines run out of stack or budget on a long
//! run of spaces. Here the ending is matched as a plain `\s+`, which then gives back its last
//! character if text follows.

use std::ops::Range;
use std::path::Path;

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};
use regex_syntax::ast::{self, Ast};

use crate::error::{Error, Result};

pub(crate) const GPT2_PATTERN: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

const WHITESPACE_ENDING: &str = r"|\s+(?!\S)|\s+";
/// Far above any real pattern. Each `\p{L}` in one takes kilobytes to compile.
const MAX_SOURCE_BYTES: usize = 8192;
/// Room for the states that mixed scripts reach. With less, matching drops to a slower engine.
const AUTOMATON_CACHE_BYTES: usize = 16 << 20;

pub(crate) struct Pattern {
    /// Its first pattern is the source less any whitespace ending, and its second is `\s+`.
    regex: Regex,
}

impl Pattern {
    pub fn new(path: &Path, source: &str) -> Result<Self> {
        let refuse = |reason: &dyn std::fmt::Display| {
            let what = format!("a pre-tokenizer pattern with {reason} ({source})");
            Error::unsupported(path, what, "another tokenizer, or this model's GGUF")
        };
        if source.len() > MAX_SOURCE_BYTES {
            return Err(refuse(&format!("more than {MAX_SOURCE_BYTES} bytes")));
        }
        let patterns = match source.strip_suffix(WHITESPACE_ENDING) {
            Some(head) => vec![head, r"\s+"],
            None => vec![source],
        };
        let syntax =
            ast::parse::Parser::new().parse(patterns[0]).map_err(|error| match error.kind() {
                ast::ErrorKind::UnsupportedLookAround => refuse(&"look-around"),
                other => refuse(&format!("this fault: {other}")),
            })?;
        ast::visit(&syntax, NoPossessives).map_err(|()| refuse(&"a possessive quantifier"))?;
        let regex = Regex::builder()
            .configure(Regex::config().hybrid_cache_capacity(AUTOMATON_CACHE_BYTES))
            .build_many(&patterns)
            .map_err(|error| refuse(&format!("this fault: {error}")))?;
        Ok(Self { regex })
    }

    /// The non-empty matches in `text`, in order.
    pub fn matches(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        let mut position = 0;
        std::iter::from_fn(move || {
            while position < text.len() {
                let found = self.find(text, position)?;
                position = text.ceil_char_boundary(found.end.max(found.start + 1));
                if !found.is_empty() {
                    return Some(found);
                }
            }
            None
        })
    }

    fn find(&self, text: &str, from: usize) -> Option<Range<usize>> {
        // Most patterns match everywhere, and an anchored search needs no second pass for the start.
        let input = Input::new(text).range(from..);
        let found = self
            .regex
            .search(&input.clone().anchored(Anchored::Yes))
            .or_else(|| self.regex.search(&input))?;
        let mut range = found.range();
        if found.pattern().as_usize() == 1 && range.end < text.len() {
            let last_char = text.floor_char_boundary(range.end - 1);
            if last_char > range.start {
                range.end = last_char;
            }
        }
        Some(range)
    }
}

/// Rust's syntax reads the possessive `x?+` as `(?:x?)+`, which would match something else.
struct NoPossessives;

impl ast::Visitor for NoPossessives {
    type Output = ();
    type Err = ();

    fn finish(self) -> Result<(), ()> {
        Ok(())
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), ()> {
        match node {
            Ast::Repetition(outer) if matches!(*outer.ast, Ast::Repetition(_)) => Err(()),
            _ => Ok(()),
        }
    }
}
