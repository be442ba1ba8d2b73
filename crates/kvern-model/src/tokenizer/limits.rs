//! Bounds on the work of encoding a text that a stranger has sent.

use std::fmt;

/// Why [`Tokenizer::encode_within`](super::Tokenizer::encode_within) gave up on a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TooLong {
    /// It has more tokens than were allowed.
    Tokens,
    /// It has a run of over 262,144 characters that must be merged as one word, such as a single
    /// letter repeated. Merging takes about 100 bytes for each character.
    Word,
}

impl fmt::Display for TooLong {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tokens => write!(f, "the text has too many tokens"),
            Self::Word => {
                write!(
                    f,
                    "the text has a word that is over the limit of {MAX_WORD_CHARS} characters"
                )
            }
        }
    }
}

impl std::error::Error for TooLong {}

const MAX_WORD_CHARS: usize = 1 << 18;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    tokens: usize,
    pub word_chars: usize,
}

impl Limits {
    pub fn new(tokens: usize) -> Self {
        Self { tokens, word_chars: MAX_WORD_CHARS }
    }

    /// Limits that no text in memory can pass.
    pub const NONE: Self = Self { tokens: usize::MAX, word_chars: usize::MAX };

    pub fn check_tokens(self, ids: &[u32]) -> Result<(), TooLong> {
        if ids.len() > self.tokens { Err(TooLong::Tokens) } else { Ok(()) }
    }
}
