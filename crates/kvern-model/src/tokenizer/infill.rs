//! The tokens with which a model is asked to fill in the middle of a text.

use super::{Definition, TokenKind};

/// Those of them that a vocabulary has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct InfillTokens {
    /// Comes before the text that precedes the gap.
    pub prefix: Option<u32>,
    /// Comes before the text that follows it.
    pub suffix: Option<u32>,
    /// Comes before what fills it.
    pub middle: Option<u32>,
    /// Pads a training example.
    pub padding: Option<u32>,
    /// Comes before the name of a repository.
    pub repository: Option<u32>,
    /// Comes before each of its files.
    pub file: Option<u32>,
}

/// Finds by name those that the files do not give. A filled gap ends at any that starts something else.
pub(super) fn mark(definition: &mut Definition) {
    let Definition { tokens, infill, ends, .. } = definition;
    let roles: [(_, &[&str]); 6] = [
        (
            &mut infill.prefix,
            &["<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "▁<PRE>"],
        ),
        (
            &mut infill.suffix,
            &["<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "▁<SUF>"],
        ),
        (
            &mut infill.middle,
            &["<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "▁<MID>"],
        ),
        (&mut infill.padding, &["<|fim_pad|>", "<fim_pad>", "<fim-pad>"]),
        (&mut infill.repository, &["<|repo_name|>", "<|fim_repo|>", "<reponame>", "<repo_name>"]),
        (&mut infill.file, &["<|file_sep|>", "<|file_separator|>", "<file_sep>"]),
    ];
    for (id, names) in roles {
        let by_name = || tokens.iter().position(|token| names.contains(&&*token.spelling));
        *id =
            id.filter(|&id| (id as usize) < tokens.len()).or_else(|| by_name().map(|id| id as u32));
    }
    for id in [infill.padding, infill.repository, infill.file].into_iter().flatten() {
        tokens[id as usize].kind = TokenKind::Control;
        ends.push(id);
    }
}
