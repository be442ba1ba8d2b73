//! Normalising and splitting: everything that happens to text before its characters merge.

use std::ops::Range;

use unicode_normalization::UnicodeNormalization;

use super::spelling::spell_bytes;
use super::{Pattern, SPACE_MARK};

/// Rewrites one piece of text, or cuts it into several.
pub(crate) enum Step {
    Nfc,
    Nfkc,
    /// Replaces each space with [`SPACE_MARK`].
    MarkSpaces,
    /// Puts [`SPACE_MARK`] in front, so that a first word is spelled like any other.
    PrependSpace(Prepend),
    Split(Pattern, Matches),
    /// Rewrites the text in the byte-level alphabet.
    SpellBytes,
}

#[derive(Clone, Copy)]
pub(crate) enum Prepend {
    Always,
    IfAbsent,
    /// As `IfAbsent`, but not to text that follows a special token.
    IfAbsentAtStart,
}

/// What a split does with its pattern's matches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Matches {
    /// Each is a piece, as is the text between two.
    Isolated,
    /// As `Isolated`, but matches that touch form one piece.
    Grouped,
    /// Each is a piece, and the text between them is dropped.
    Only,
    StartPieces,
    EndPieces,
}

impl Step {
    pub fn isolate(pattern: Pattern) -> Self {
        Self::Split(pattern, Matches::Isolated)
    }
}

/// Passes `text` through `steps`, and each piece that results to `emit`. `at_start` says that
/// nothing comes before `text` in the input. It stops at the first error from `emit`.
pub(super) fn run<E>(
    steps: &[Step],
    text: &str,
    at_start: bool,
    emit: &mut dyn FnMut(&str) -> Result<(), E>,
) -> Result<(), E> {
    if text.is_empty() {
        return Ok(());
    }
    let Some((step, rest)) = steps.split_first() else {
        return emit(text);
    };
    let rewritten = match step {
        Step::Nfc => text.nfc().collect(),
        Step::Nfkc => text.nfkc().collect(),
        Step::MarkSpaces => text.replace(' ', SPACE_MARK),
        Step::SpellBytes => spell_bytes(text),
        Step::PrependSpace(when) => {
            let is_wanted = match when {
                Prepend::Always => true,
                Prepend::IfAbsent => !text.starts_with(SPACE_MARK),
                Prepend::IfAbsentAtStart => at_start && !text.starts_with(SPACE_MARK),
            };
            [if is_wanted { SPACE_MARK } else { "" }, text].concat()
        }
        Step::Split(pattern, matches) => {
            return split(pattern, *matches, text, |piece| {
                run(rest, &text[piece.clone()], at_start && piece.start == 0, emit)
            });
        }
    };
    run(rest, &rewritten, at_start, emit)
}

/// Emits the pieces in order. Some may be empty.
fn split<E>(
    pattern: &Pattern,
    behavior: Matches,
    text: &str,
    mut emit: impl FnMut(Range<usize>) -> Result<(), E>,
) -> Result<(), E> {
    if behavior == Matches::Only {
        return pattern.matches(text).try_for_each(emit);
    }
    let mut piece_start = 0;
    let mut cut = |position| emit(std::mem::replace(&mut piece_start, position)..position);
    let mut matches = pattern.matches(text).peekable();
    while let Some(mut found) = matches.next() {
        while let Some(touching) =
            matches.next_if(|next| behavior == Matches::Grouped && next.start == found.end)
        {
            found.end = touching.end;
        }
        if behavior != Matches::EndPieces {
            cut(found.start)?;
        }
        if behavior != Matches::StartPieces {
            cut(found.end)?;
        }
    }
    cut(text.len())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn pieces(step: Step, text: &str) -> String {
        let mut pieces = Vec::new();
        let Ok(()) = run::<std::convert::Infallible>(&[step], text, true, &mut |piece| {
            pieces.push(piece.to_owned());
            Ok(())
        });
        pieces.join("|")
    }

    #[test]
    fn each_split_behavior_places_the_matches() {
        let cases = [
            (Matches::Isolated, "-|a|-|-|b"),
            (Matches::Grouped, "-|a|--|b"),
            (Matches::Only, "-|-|-"),
            (Matches::StartPieces, "-a|-|-b"),
            (Matches::EndPieces, "-|a-|-|b"),
        ];
        for (behavior, expected) in cases {
            let dash = Pattern::new(Path::new("test"), "-").unwrap();
            assert_eq!(pieces(Step::Split(dash, behavior), "-a--b"), expected);
        }
    }

    #[test]
    fn normal_forms_compose() {
        assert_eq!(pieces(Step::Nfc, "e\u{301}²"), "é²");
        assert_eq!(pieces(Step::Nfkc, "e\u{301}²"), "é2");
    }
}
