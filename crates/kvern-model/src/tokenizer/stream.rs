//! Tokens to text, one at a time.

use super::Tokenizer;

/// Decodes tokens as they are generated. A character that spans tokens is held back until it is
/// complete, invalid bytes become U+FFFD, and control tokens give no text.
#[derive(Clone, Debug)]
pub struct StreamDecoder {
    tokenizer: Tokenizer,
    strip_space: bool,
    /// The first bytes of an incomplete character.
    pending: Vec<u8>,
    text: String,
}

impl StreamDecoder {
    /// For a text of its own, such as a chat reply. The space that SentencePiece puts before a
    /// first word is dropped.
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self { strip_space: tokenizer.inner.prepends_space, ..Self::continuing(tokenizer) }
    }

    /// For tokens that continue a prompt, where a leading space separates two words.
    pub fn continuing(tokenizer: &Tokenizer) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            strip_space: false,
            pending: Vec::new(),
            text: String::new(),
        }
    }

    /// The text that this token completes, which may be empty.
    pub fn push(&mut self, id: u32) -> &str {
        self.text.clear();
        let mut bytes = self.tokenizer.token_bytes(id);
        if bytes.is_empty() || self.tokenizer.is_control(id) {
            return "";
        }
        if std::mem::take(&mut self.strip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.pending.extend_from_slice(bytes);

        let mut consumed = 0;
        for chunk in self.pending.utf8_chunks() {
            let invalid = chunk.invalid();
            self.text.push_str(chunk.valid());
            consumed += chunk.valid().len();
            let may_complete = consumed + invalid.len() == self.pending.len()
                && str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none());
            if !invalid.is_empty() && !may_complete {
                self.text.push(char::REPLACEMENT_CHARACTER);
                consumed += invalid.len();
            }
        }
        self.pending.drain(..consumed);
        &self.text
    }

    /// Ends the text: U+FFFD if it stopped inside a character, and otherwise nothing.
    pub fn finish(&mut self) -> &'static str {
        let rest = if self.pending.is_empty() { "" } else { "\u{fffd}" };
        self.pending.clear();
        rest
    }
}
