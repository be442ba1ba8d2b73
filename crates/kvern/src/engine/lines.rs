//! The limits that end a text at a line, which editors set for completions of code.

use std::time::Duration;

use crate::Stop;

pub(super) struct LineLimits {
    time_limit: Option<Duration>,
    min_indent: usize,
    /// The spaces and tabs so far, while the text is at the start of a line other than its first.
    indent: Option<usize>,
}

impl LineLimits {
    pub fn new(time_limit: Option<Duration>, min_indent: usize) -> Self {
        Self { time_limit, min_indent, indent: None }
    }

    /// Takes the next piece, `elapsed` after the first. If the text ends in it: how much of it is
    /// kept, and why.
    pub fn push(&mut self, piece: &str, elapsed: Duration) -> Option<(usize, Stop)> {
        for (at, character) in piece.char_indices() {
            self.indent = match (character, self.indent) {
                (' ' | '\t', Some(indent)) => Some(indent + 1),
                (_, Some(indent)) if indent < self.min_indent => return Some((at, Stop::Dedent)),
                ('\n', _) => Some(0),
                _ => None,
            };
        }
        let is_late = self.time_limit.is_some_and(|limit| elapsed > limit);
        (is_late && piece.contains('\n')).then_some((piece.len(), Stop::TimeLimit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_ends_where_it_leaves_its_block_or_with_its_line_once_it_is_late() {
        let mut limits = LineLimits::new(Some(Duration::from_secs(1)), 2);
        let (early, late) = (Duration::ZERO, Duration::from_secs(2));
        assert_eq!(limits.push("a\n ", early), None);
        assert_eq!(limits.push("\tb", late), None);
        assert_eq!(limits.push(";\n  ", late), Some((4, Stop::TimeLimit)));
        assert_eq!(limits.push("c\n }", early), Some((3, Stop::Dedent)));
    }
}
