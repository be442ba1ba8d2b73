//! A prompt on its way from a template to tokens.

use crate::tokenizer::{Limits, Tokenizer, TooLong};

/// A text in which some of the control tokens' names are those tokens, and others only quote them.
#[derive(Clone, Debug, Default)]
pub struct RenderedChat {
    pub(super) text: String,
    /// Where the quoted ones start, in order.
    pub(super) quoted: Vec<usize>,
}

impl RenderedChat {
    /// The text, in which the two look alike.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Adds text in which each name is a control token.
    pub fn push_markers(&mut self, text: &str) {
        self.text += text;
    }

    /// Adds text in which none is.
    pub fn push_text(&mut self, tokenizer: &Tokenizer, text: &str) {
        self.quoted.extend(tokenizer.control_starts(text).map(|start| self.text.len() + start));
        self.text += text;
    }

    /// The tokens, with one BOS if the model expects one, within [`Tokenizer::encode_within`]'s limits.
    pub fn encode_within(
        &self,
        tokenizer: &Tokenizer,
        max_tokens: usize,
    ) -> Result<Vec<u32>, TooLong> {
        tokenizer.encode_chat(&self.text, &self.quoted, Limits::new(max_tokens))
    }
}
