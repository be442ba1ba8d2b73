//! Tells the control tokens that a template wrote from those that a message only quotes.
//!
//! The conversation is rendered a second time, with a marker after the first character of each
//! quoted name. Wherever the template moves the text, the markers travel with it. Tokenizing
//! messages apart from the template would be simpler, but changes the tokens at every seam.

use std::collections::HashSet;

use crate::Tokenizer;

/// Where the name of a control token starts in a text, other than at one of its sorted `markers`.
pub(super) fn quoted_names(
    tokenizer: &Tokenizer,
    text: &str,
    markers: &[usize],
) -> impl Iterator<Item = usize> {
    tokenizer.control_starts(text).filter(|start| markers.binary_search(start).is_err())
}

pub(super) struct Guard {
    marker: char,
}

impl Guard {
    /// Picks a private-use character that `text` does not contain.
    pub fn absent_from(text: &str) -> Option<Self> {
        let mut private_use = '\u{f0000}'..=char::MAX;
        let taken: HashSet<char> = text.chars().filter(|c| private_use.contains(c)).collect();
        private_use.find(|c| !taken.contains(c)).map(|marker| Self { marker })
    }

    pub fn mark(&self, tokenizer: &Tokenizer, text: &str, markers: &[usize]) -> String {
        let mut marked = String::with_capacity(text.len());
        let mut copied = 0;
        for start in quoted_names(tokenizer, text, markers) {
            let after_first_char = text.ceil_char_boundary(start + 1);
            marked.push_str(&text[copied..after_first_char]);
            marked.push(self.marker);
            copied = after_first_char;
        }
        marked + &text[copied..]
    }

    /// Where the quoted names start in `plain`, in order. `None` unless `marked` is `plain` with
    /// markers added, since otherwise the markers changed what the template did.
    pub fn locate(&self, marked: &str, plain: &str) -> Option<Vec<usize>> {
        let mut starts = Vec::new();
        let mut rest = plain;
        for (index, between_markers) in marked.split(self.marker).enumerate() {
            if index > 0 {
                starts.push(plain.floor_char_boundary((plain.len() - rest.len()).checked_sub(1)?));
            }
            rest = rest.strip_prefix(between_markers)?;
        }
        rest.is_empty().then_some(starts)
    }
}
