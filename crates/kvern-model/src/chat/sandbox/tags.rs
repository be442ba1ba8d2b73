//! Finds a template's tags and their words, by minijinja's rules.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

/// The largest real templates have 17 KB.
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// Each word of a tag, each bracket and each `elif` can add a level to minijinja's recursion.
const MAX_WORDS: usize = 2048;
const MAX_BRACKETS: usize = 32;
const MAX_ELIFS: usize = 1024;
/// Names are compared and copied without charge.
const MAX_NAME_BYTES: usize = 256;
/// Starts the names that the rewriting adds, so that a template cannot redefine them.
const RESERVED: &str = "__kvern";

/// A comment or a raw block, or else (as the second pattern) the start of a tag.
fn marker_pattern() -> Regex {
    let tag = |name| format!(r"\{{%[-+]?[ \t\n\f\r]*{name}[ \t\n\f\r]*[-+]?%\}}");
    let inert = format!(r"(?s)\{{#.*?(?:#\}}|\z)|{}.*?(?:{}|\z)", tag("raw"), tag("endraw"));
    Regex::new_many(&[inert.as_str(), r"\{[{%][-+]?"]).expect("the patterns are valid")
}

fn word_pattern() -> Regex {
    let kinds = [
        r#"'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*""#,
        r"0[bBoOxX][0-9a-fA-F_]+|[0-9][0-9_]*(?:\.[0-9][0-9_]*)?(?:[eE][-+]?[0-9]+)?",
        r"[A-Za-z_][A-Za-z0-9_]*",
        r"//|\*\*|[=!<>]=|[-+*/%.,:~|=<>()\[\]{}]",
    ];
    Regex::new(&format!("(?s){}", kinds.join("|"))).expect("the pattern is valid")
}

/// Replaces the inside of each tag with `rewrite(is_statement, words)`. Lines keep their numbers.
pub(super) fn rewrite_each(
    source: &str,
    rewrite: impl Fn(bool, &[&str]) -> Result<String, String>,
) -> Result<String, String> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(format!("it is longer than {MAX_SOURCE_BYTES} bytes"));
    }
    let (markers, word_pattern) = (marker_pattern(), word_pattern());
    let (mut output, mut rest, mut elifs) = (String::new(), source, 0);
    while let Some(marker) = markers.find(rest) {
        let is_statement = rest[marker.start()..].starts_with("{%");
        output.push_str(&rest[..marker.end()]);
        rest = &rest[marker.end()..];
        if marker.pattern().as_usize() == 0 {
            continue;
        }
        let before = &source[..source.len() - rest.len()];
        let locate = |reason| format!("{reason} (in line {})", newlines(before) + 1);
        let end = if is_statement { "%}" } else { "}}" };
        let (words, after) = words(&word_pattern, rest, end).map_err(locate)?;
        elifs += usize::from(words.first() == Some(&"elif"));
        if elifs > MAX_ELIFS {
            return Err(locate(format!("it has more than {MAX_ELIFS} elif tags")));
        }
        let inside = rewrite(is_statement, &words).map_err(locate)?;
        let lost_lines = newlines(&rest[..rest.len() - after.len()]) - newlines(&inside);
        output.extend([" ", &inside, " ", &"\n".repeat(lost_lines)]);
        rest = after;
    }
    Ok(output + rest)
}

/// The words of a tag, and the text from its `end` on.
fn words<'a>(
    pattern: &Regex,
    mut rest: &'a str,
    end: &str,
) -> Result<(Vec<&'a str>, &'a str), String> {
    let (mut words, mut brackets) = (Vec::new(), 0usize);
    loop {
        rest = rest.trim_ascii_start();
        if brackets == 0 && rest.strip_prefix(['-', '+']).unwrap_or(rest).starts_with(end) {
            return Ok((words, rest));
        }
        let found = pattern.search(&Input::new(rest).anchored(Anchored::Yes));
        let mut len = found.ok_or_else(|| unexpected(rest.matches(|_| true).next()))?.end();
        // `pairs.0.1` has two indices, and no fraction.
        if words.last() == Some(&".") {
            len = rest[..len].find('.').filter(|&at| at > 0 && is_number(rest)).unwrap_or(len);
        }
        let word;
        (word, rest) = rest.split_at(len);
        match word {
            "(" | "[" | "{" => brackets += 1,
            ")" | "]" | "}" => {
                brackets = brackets.checked_sub(1).ok_or_else(|| unexpected(Some(word)))?;
            }
            _ if is_name(word) && (len > MAX_NAME_BYTES || word.starts_with(RESERVED)) => {
                return Err(format!("a name is reserved or over {MAX_NAME_BYTES} bytes long"));
            }
            _ => {}
        }
        words.push(word);
        if words.len() > MAX_WORDS || brackets > MAX_BRACKETS {
            return Err(format!(
                "a tag has over {MAX_WORDS} words or {MAX_BRACKETS} open brackets"
            ));
        }
    }
}

pub(super) fn unexpected(word: Option<&str>) -> String {
    word.map_or_else(|| "a tag is incomplete".to_owned(), |word| format!("unexpected `{word}`"))
}

pub(super) fn is_name(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
}

pub(super) fn is_number(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_digit())
}

pub(super) fn is_string(word: &str) -> bool {
    word.starts_with(['\'', '"'])
}

fn newlines(text: &str) -> usize {
    text.matches('\n').count()
}
