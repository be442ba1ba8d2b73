//! From llama.cpp's GBNF to Lark.
//!
//! The two have the same operators, so this goes token by token. A rule that does not recurse
//! becomes a terminal, which llguidance follows with an automaton, hundreds of times as fast.

use std::collections::HashMap;
use std::fmt::Write;

use super::{Cause, check_size, find_terminals, literal, regex};

#[derive(Debug, PartialEq)]
enum Token<'a> {
    Name(&'a str),
    Defines,
    /// A string or a class of characters, in Lark.
    Terminal(String),
    /// A bracket, a bar or a repetition, which Lark writes the same.
    Operator(String),
}

/// Rules that begin with one named `start`, which is the grammar's `root`.
pub(super) fn to_lark(source: &str, start: &str) -> Result<String, Cause> {
    check_size(source.len())?;
    let tokens = tokenize(source)?;
    let rules = split_rules(&tokens)?;
    let indices: HashMap<_, _> =
        rules.iter().zip(0..).map(|((name, _), index)| (*name, index)).collect();
    let index_of =
        |name: &str| indices.get(name).copied().ok_or(format!("it has no rule named {name}"));

    let mut uses = Vec::new();
    for (_, body) in &rules {
        let names = body.iter().filter_map(|token| match token {
            Token::Name(name) => Some(index_of(name)),
            _ => None,
        });
        uses.push(names.collect::<Result<Vec<usize>, _>>()?);
    }
    let is_terminal = find_terminals(&uses);
    let name =
        |index: usize| format!("{}{index}", if is_terminal[index] { "GBNF" } else { "gbnf" });

    let mut lark = format!("{start}: {}\n", name(index_of("root")?));
    for (index, (rule, body)) in rules.iter().enumerate() {
        lark += &(name(index) + ":");
        let mut depth = 0_usize;
        // Lark wants an empty alternative spelled out.
        let mut is_empty = true;
        for token in *body {
            let text = match token {
                Token::Name(name_used) => &name(index_of(name_used)?),
                Token::Terminal(text) | Token::Operator(text) => text,
                Token::Defines => return Err(format!("the rule {rule} has a stray `::=`")),
            };
            let unbalanced = || format!("the rule {rule} closes a bracket that it has not opened");
            match text.as_str() {
                "(" => depth += 1,
                ")" => depth = depth.checked_sub(1).ok_or_else(unbalanced)?,
                _ => {}
            }
            let filler = if is_empty && (text == "|" || text == ")") { r#" """# } else { "" };
            let _ = write!(lark, "{filler} {text}");
            is_empty = text == "|" || text == "(";
        }
        if depth > 0 {
            return Err(format!("the rule {rule} leaves a bracket open"));
        }
        lark += if is_empty { " \"\"\n" } else { "\n" };
    }
    Ok(lark)
}

fn split_rules<'t, 'a>(tokens: &'t [Token<'a>]) -> Result<Vec<(&'a str, &'t [Token<'a>])>, Cause> {
    let mut rules = Vec::new();
    let mut rest = tokens;
    while let [Token::Name(name), Token::Defines, after @ ..] = rest {
        let next =
            after.windows(2).position(|pair| matches!(pair, [Token::Name(_), Token::Defines]));
        let (body, others) = after.split_at(next.unwrap_or(after.len()));
        rules.push((*name, body));
        rest = others;
    }
    if rest.is_empty() {
        Ok(rules)
    } else {
        Err("it must begin with a rule, as in `root ::= ...`".into())
    }
}

fn tokenize(source: &str) -> Result<Vec<Token<'_>>, Cause> {
    let mut tokens = Vec::new();
    let mut rest = source.trim_start_matches('\u{feff}').trim_start();
    while !rest.is_empty() {
        let start = rest;
        tokens.extend(next_token(&mut rest).map_err(|fault| {
            let line = source[..source.len() - start.len()].matches('\n').count() + 1;
            format!("line {line} has {fault}")
        })?);
        rest = rest.trim_start();
    }
    Ok(tokens)
}

/// Takes a token, or a comment, from the start of a text that is not empty.
fn next_token<'a>(rest: &mut &'a str) -> Result<Option<Token<'a>>, Cause> {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    let start = *rest;
    if let Some(after) = start.strip_prefix("::=") {
        *rest = after;
        return Ok(Some(Token::Defines));
    }
    Ok(Some(match take(rest)? {
        '#' => {
            *rest = rest.split_once('\n').map_or("", |(_, after)| after);
            return Ok(None);
        }
        '"' => {
            let mut text = String::new();
            while !skip(rest, '"') {
                text.push(character(rest)?);
            }
            Token::Terminal(literal(&text))
        }
        '[' => Token::Terminal(regex(&class(rest)?)),
        '.' => Token::Terminal(regex("(?s:.)")),
        '{' => {
            let (counts, after) = rest.split_once('}').ok_or("a `{` with no `}`")?;
            let counts = String::from_iter(counts.chars().filter(|c| !c.is_whitespace()));
            let (least, most) = counts.split_once(',').unwrap_or((&counts, &counts));
            let is_count = |text: &str| text.parse::<u16>().is_ok();
            if !is_count(least) || !most.is_empty() && !is_count(most) {
                return Err("a repetition that is not {m}, {m,} or {m,n}, up to 65535".into());
            }
            *rest = after;
            Token::Operator(format!("{{{least},{most}}}"))
        }
        operator @ ('(' | ')' | '|' | '*' | '+' | '?') => Token::Operator(operator.into()),
        '<' | '!' => {
            return Err("a token by name or id, which is not supported: write its text".into());
        }
        first if is_in_name(first) => {
            let (name, after) =
                start.split_at(start.find(|c| !is_in_name(c)).unwrap_or(start.len()));
            *rest = after;
            Token::Name(name)
        }
        other => return Err(format!("a stray {other:?}")),
    }))
}

/// What follows a `[`, as a regular expression.
fn class(rest: &mut &str) -> Result<String, Cause> {
    let is_negated = skip(rest, '^');
    let mut ranges = String::new();
    while !skip(rest, ']') {
        let first = character(rest)?;
        let is_range = !rest.starts_with("-]") && skip(rest, '-');
        let last = if is_range { character(rest)? } else { first };
        let _ = write!(ranges, r"\x{{{:x}}}-\x{{{:x}}}", u32::from(first), u32::from(last));
    }
    Ok(match (is_negated, ranges.is_empty()) {
        (true, true) => "(?s:.)".into(),
        (false, true) => return Err("an empty class of characters".into()),
        _ => format!("[{}{ranges}]", if is_negated { "^" } else { "" }),
    })
}

/// One character of a string or a class, which may be escaped.
fn character(rest: &mut &str) -> Result<char, Cause> {
    if !skip(rest, '\\') {
        return take(rest);
    }
    let digits = match take(rest)? {
        'n' => return Ok('\n'),
        'r' => return Ok('\r'),
        't' => return Ok('\t'),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        mark if mark.is_ascii_punctuation() => return Ok(mark),
        other => return Err(format!("the unknown escape \\{other}")),
    };
    let code = rest.get(..digits).and_then(|digits| u32::from_str_radix(digits, 16).ok());
    let character = code.and_then(char::from_u32).ok_or("an escape that is no character's code")?;
    *rest = &rest[digits..];
    Ok(character)
}

fn take(rest: &mut &str) -> Result<char, Cause> {
    let first = rest.chars().next().ok_or("a string or a class that does not end")?;
    *rest = &rest[first.len_utf8()..];
    Ok(first)
}

fn skip(rest: &mut &str, character: char) -> bool {
    rest.strip_prefix(character).map(|after| *rest = after).is_some()
}
