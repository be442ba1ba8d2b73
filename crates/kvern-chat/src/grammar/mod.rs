//! From tools, schemas and GBNF to grammars for llguidance, in its dialect of Lark.

mod arguments;
mod calls;
mod compiler;
mod cost;
mod gbnf;
mod lark;
mod rules;
mod schema;
mod shape;
mod writer;

pub use self::compiler::Compiler;
pub(crate) use self::compiler::{Vocabulary, describe};
pub use self::rules::Rules;

/// The limit on a grammar's text.
const MAX_BYTES: usize = 256 << 10;

/// Why something cannot be enforced.
type Cause = String;

fn check_size(bytes: usize) -> Result<(), Cause> {
    match bytes {
        ..=MAX_BYTES => Ok(()),
        _ => Err(format!("it is over the limit of {} KiB", MAX_BYTES >> 10)),
    }
}

/// A regular expression as a terminal of Lark.
fn regex(pattern: &str) -> String {
    if pattern.is_empty() {
        return r#""""#.into();
    }
    let mut terminal = String::from("/");
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => terminal.extend([character].into_iter().chain(characters.next())),
            '/' => terminal.push_str(r"\/"),
            '\n' => terminal.push_str(r"\n"),
            _ => terminal.push(character),
        }
    }
    terminal + "/"
}

/// A terminal for exactly this text.
fn literal(text: &str) -> String {
    regex(&regex_syntax::escape(text))
}

/// The body of a rule that is marked `[lazy]`: any text, up to and with the first `end`.
fn until(end: &str) -> String {
    regex(&format!("(?s:.*){}", regex_syntax::escape(end)))
}

/// Which rules never recurse, and so can be terminals. `uses` has the rules that each one names.
fn find_terminals(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut users = vec![Vec::new(); uses.len()];
    for (user, used) in uses.iter().enumerate() {
        used.iter().for_each(|&rule| users[rule].push(user));
    }
    let mut undecided_uses = Vec::from_iter(uses.iter().map(Vec::len));
    let mut found = Vec::from_iter((0..uses.len()).filter(|&rule| uses[rule].is_empty()));
    while let Some(terminal) = found.pop() {
        for &user in &users[terminal] {
            undecided_uses[user] -= 1;
            found.extend((undecided_uses[user] == 0).then_some(user));
        }
    }
    undecided_uses.into_iter().map(|count| count == 0).collect()
}
