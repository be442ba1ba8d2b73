//! How each family of models marks its thinking and writes its calls.
//!
//! The parser and the grammars both work from these tables, so they cannot disagree.

mod calls;
mod thinking;

use kvern::Tokenizer;
use regex_automata::meta::Regex;

pub(crate) use self::calls::{Arguments, CallSyntax, GENERIC, Literals, Opener, Tags};
pub(crate) use self::thinking::{Channels, THINK, ThinkingSyntax};

/// Room to indent, but not to pad for ever, as small models otherwise do.
pub(crate) const SPACE: &str = r"(?:[ \n][ \n\t]{0,20})?";
const ANY_NAME: &str = r#"[^"<>\[\]{}()\n]+?"#;

/// One model's rows of the tables, with their patterns compiled.
#[derive(Debug)]
pub(crate) struct Dialect {
    pub calls: &'static CallSyntax,
    pub thinking: &'static ThinkingSyntax,
    pub patterns: Patterns,
    /// Whether the template writes white space around thinking, after it, and before a call. Where it does
    /// not, the model's own is kept, so that the turn renders back to the same tokens.
    pub pads_thinking: bool,
    pub pads_answer: bool,
    pub pads_calls: bool,
}

/// Each matches at the start of a text. One with a name captures it.
#[derive(Debug)]
pub(crate) struct Patterns {
    pub heads: Vec<Regex>,
    pub next: Option<Regex>,
    pub tail: Regex,
    /// Of [`Tags`].
    pub key_and_end: Option<[Regex; 2]>,
}

impl Dialect {
    pub fn new(calls: &'static CallSyntax, thinking: &'static ThinkingSyntax) -> Self {
        let compile = |pattern: &str| {
            let pattern = expand(pattern, &format!("({ANY_NAME})"), Spacing::Free);
            Regex::new(&format!("^(?:{pattern})")).expect("the tables' patterns are valid")
        };
        let list_start = calls.list.map_or("", |list| list.start);
        let heads = calls.heads.iter().map(|head| compile(&format!("(?:{list_start})?{head}")));
        let patterns = Patterns {
            heads: heads.collect(),
            next: calls.list.map(|list| compile(list.next)),
            tail: compile(calls.tail),
            key_and_end: match calls.arguments {
                Arguments::Tagged(tags) => Some([tags.key, tags.end].map(compile)),
                Arguments::Literal(_) => None,
            },
        };
        Self { calls, thinking, patterns, pads_thinking: true, pads_answer: true, pads_calls: true }
    }

    /// Whether this dialect reads a control token of this name.
    pub fn has_marker(&self, name: &[u8]) -> bool {
        let markers = self.calls.markers.iter().chain(self.thinking.markers);
        markers.into_iter().any(|marker| marker.as_bytes() == name)
    }
}

/// The control tokens of a vocabulary that any dialect reads.
pub(crate) fn marker_tokens(tokenizer: &Tokenizer) -> Vec<u32> {
    let of_calls = calls::ALL.iter().flat_map(|syntax| syntax.markers);
    let names = of_calls.chain(thinking::ALL.iter().flat_map(|syntax| syntax.markers));
    let tokens = names.filter_map(|name| tokenizer.special_token(name));
    tokens.filter(|&id| tokenizer.is_control(id)).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Spacing {
    /// As the templates write.
    Usual,
    Free,
}

/// A pattern of the tables as a regular expression, given one for its name.
pub(crate) fn expand(pattern: &str, name: &str, spacing: Spacing) -> String {
    let spaced = match spacing {
        Spacing::Usual => pattern.replace('~', ""),
        Spacing::Free => pattern.replace(r"\n", "~").replace(' ', "~").replace('~', SPACE),
    };
    spaced.replace("NAME", name)
}
