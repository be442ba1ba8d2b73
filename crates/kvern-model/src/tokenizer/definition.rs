//! What a file says about a tokenizer, in the form that GGUF and `tokenizer.json` share.

use std::borrow::Cow;

use super::{InfillTokens, Spelling, Step};

pub(crate) struct Definition<'a> {
    /// By id.
    pub tokens: Vec<Token<'a>>,
    pub spelling: Spelling,
    pub merges: Merges<'a>,
    /// Turn text into the pieces within which tokens merge.
    pub steps: Vec<Step>,
    /// A piece that is in the vocabulary becomes that token, whatever the merges would give.
    pub whole_words: bool,
    /// A character with no token becomes tokens spelled `<0xNN>`, one for each byte.
    pub byte_fallback: bool,
    pub unknown: Option<u32>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub infill: InfillTokens,
    /// Go before and after a text when special tokens are added.
    pub prefix: Vec<u32>,
    pub suffix: Vec<u32>,
    /// The tokens that the files say end generation.
    pub ends: Vec<u32>,
    /// Those that they say must never be generated.
    pub suppressed: Vec<u32>,
}

#[derive(Clone)]
pub(crate) struct Token<'a> {
    pub spelling: Cow<'a, str>,
    pub kind: TokenKind,
    pub edges: Edges,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TokenKind {
    /// Made by merging.
    Normal,
    /// Text that is matched whole, before any splitting.
    Added,
    /// Structure rather than text. Matched like `Added`, but only on request.
    Control,
    /// Padding, which stands for nothing.
    Unused,
}

/// How an added or control token treats the text around it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Edges {
    /// It swallows the whitespace on this side.
    pub strips_left: bool,
    pub strips_right: bool,
    /// It does not match inside a word.
    pub whole_word: bool,
}

/// The spellings of a left and a right token.
pub(crate) type Merge<'a> = (Cow<'a, str>, Cow<'a, str>);

pub(crate) enum Merges<'a> {
    /// The pairs that may merge, best first.
    Listed(Vec<Merge<'a>>),
    /// A score for each token: any pair that spells a token may merge, highest score first.
    Scored(Vec<f64>),
}

impl<'a> Definition<'a> {
    pub fn new(tokens: Vec<Token<'a>>, spelling: Spelling, merges: Merges<'a>) -> Self {
        Self {
            tokens,
            spelling,
            merges,
            steps: Vec::new(),
            whole_words: false,
            byte_fallback: false,
            unknown: None,
            bos: None,
            eos: None,
            infill: InfillTokens::default(),
            prefix: Vec::new(),
            suffix: Vec::new(),
            ends: Vec::new(),
            suppressed: Vec::new(),
        }
    }

    /// The id of a token, by a linear search.
    pub fn find(&self, spelling: &str) -> Option<u32> {
        self.tokens.iter().rposition(|token| token.spelling == spelling).map(|id| id as u32)
    }
}

impl TokenKind {
    pub fn is_text(self) -> bool {
        matches!(self, Self::Normal | Self::Added)
    }
}

impl<'a> Token<'a> {
    pub fn new(spelling: Cow<'a, str>, kind: TokenKind) -> Self {
        Self { spelling, kind, edges: Edges::default() }
    }
}
