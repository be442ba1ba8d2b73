//! Nests the Lark grammar of a custom tool in that of a call.
//!
//! Many models write the tool's input inside a JSON string. Each terminal is then rewritten to match
//! its text as that is escaped.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex_automata::meta::Regex;
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Repetition};
use serde_json::Value;

use super::{Cause, check_size, find_terminals, regex};

/// The terminals that can be imported and have characters that JSON escapes.
const COMMON: [(&str, &str); 9] = [
    ("CR", r"\r"),
    ("LF", r"\n"),
    ("NEWLINE", r"(\r?\n)+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("WS_INLINE", r"[ \t]+"),
    ("ESCAPED_STRING", r#""([^"\\]|\\.)*""#),
    ("SH_COMMENT", r"#[^\n]*"),
    ("CPP_COMMENT", r"//[^\n]*"),
    ("SQL_COMMENT", r"--[^\n]*"),
];

/// A comment, a range, a string, a pattern, an import, any other directive, a brace, the head of a
/// rule, or a name.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let string = r#""(?:\\.|[^"\\\n])*""#;
    let kinds = [
        r"(?://|#)[^\n]*",
        &format!(r"{string} *\.\. *{string}|{string}i?"),
        r"/(?:\\.|[^/\\])+/[imslux]*",
        r"%import[^\n]*|%[a-z]+|[{}]",
        r"(?m:^)[ \t]*[?!]?_?[a-z][a-z0-9_]*[ \t]*:",
        r"[A-Za-z_][A-Za-z0-9_]*",
    ];
    Regex::new(&kinds.join("|")).expect("the pattern is valid")
});

/// The body of a rule that is the whole of `grammar`.
pub(super) fn nested(grammar: &str, is_in_json: bool) -> Result<String, Cause> {
    check_size(grammar.len())?;
    let terminals = rules_to_promote(grammar);
    let promoted =
        |name: &str| terminals.contains(name).then(|| format!("RULE_{}", name.to_uppercase()));
    let mut lark = String::from("%lark {\n");
    lark.extend(promoted("start").map(|start| format!("start: {start}\n")));
    let (mut copied, mut depth) = (0, 0_usize);
    for found in TOKEN.find_iter(grammar) {
        lark += &grammar[copied..found.start()];
        copied = found.end();
        let token = &grammar[found.range()];
        lark +=
            &match token {
                "{" | "}" => {
                    let after = if token == "{" { Some(depth + 1) } else { depth.checked_sub(1) };
                    depth = after.ok_or("its grammar has a stray `}`")?;
                    token.to_owned()
                }
                _ if token.starts_with("//") || token.starts_with('#') => String::new(),
                _ if token.starts_with(['"', '/']) || token.starts_with("%import") => {
                    if is_in_json { escaped(token)? } else { token.to_owned() }
                }
                _ if token.starts_with('%') && token != "%ignore" => {
                    return Err(format!(
                        "its grammar has {token}, and only %import and %ignore are supported"
                    ));
                }
                _ => match defined_rule(token) {
                    Some(name) => promoted(name).map_or(token.to_owned(), |name| name + ":"),
                    None => promoted(token).unwrap_or(token.to_owned()),
                },
            };
        check_size(lark.len())?;
    }
    Ok(lark + &grammar[copied..] + "\n}")
}

/// The name in a token that is the head of a rule.
fn defined_rule(token: &str) -> Option<&str> {
    let head = token.strip_suffix(':').filter(|_| !token.starts_with(['#', '/', '%']))?;
    Some(head.trim().trim_start_matches(['?', '!']))
}

/// The rules that can be terminals. llguidance's lexer never goes back, so it cannot tell whether a
/// backslash goes on with one terminal or begins the next. Within one terminal, it need not.
fn rules_to_promote(grammar: &str) -> HashSet<&str> {
    let tokens = Vec::from_iter(TOKEN.find_iter(grammar).map(|found| &grammar[found.range()]));
    // A terminal has no place for what is ignored, for an alias, or for an attribute or a priority.
    let mut between = TOKEN.split(grammar).map(|span| &grammar[span]);
    if tokens.contains(&"%ignore")
        || between.any(|text| text.contains("->") || text.contains("]:") || text.contains('.'))
    {
        return HashSet::new();
    }
    let names = Vec::from_iter(tokens.iter().filter_map(|token| defined_rule(token)));
    let indices: HashMap<_, _> = names.iter().zip(0..).collect();
    let mut uses: Vec<Vec<usize>> = Vec::new();
    for token in &tokens {
        match (defined_rule(token), uses.last_mut()) {
            (Some(_), _) => uses.push(Vec::new()),
            (None, Some(used)) => used.extend(indices.get(token)),
            (None, None) => {}
        }
    }
    names
        .iter()
        .zip(find_terminals(&uses))
        .filter(|(_, is_terminal)| *is_terminal)
        .map(|(name, _)| *name)
        .collect()
}

/// An import or a terminal, for text inside a JSON string.
fn escaped(token: &str) -> Result<String, Cause> {
    if let Some(import) = token.strip_prefix("%import") {
        return imports(import);
    }
    let unquote = |string: &str| {
        serde_json::from_str::<String>(string.trim())
            .map_err(|_| format!("{string} is not a valid string"))
    };
    let is_range = |(first, last): &(&str, &str)| {
        first.trim().len() > 2 && first.trim().ends_with('"') && last.trim().starts_with('"')
    };
    let pattern = if let Some((pattern, flags)) =
        token.strip_prefix('/').and_then(|it| it.rsplit_once('/'))
    {
        format!("(?{}:{})", flags.replace(['l', 'u'], ""), pattern)
    } else if let Some((first, last)) = token.split_once("..").filter(is_range) {
        let [first, last] = [unquote(first)?, unquote(last)?].map(|end| regex_syntax::escape(&end));
        format!("[{first}-{last}]")
    } else {
        let string = token.strip_suffix('i').unwrap_or(token);
        format!("(?{}:{})", &token[string.len()..], regex_syntax::escape(&unquote(string)?))
    };
    escaped_pattern(&pattern)
}

/// What follows `%import`: `common.A`, `common.A -> B` or `common (A, B)`.
fn imports(import: &str) -> Result<String, Cause> {
    let names =
        import.trim().strip_prefix("common").ok_or("only Lark's `common` can be imported")?;
    let mut lines = String::new();
    for entry in names.trim_matches(['.', ' ', '(', ')']).split(',') {
        let (name, alias) = entry.split_once("->").unwrap_or((entry, entry));
        let (name, alias) = (name.trim(), alias.trim());
        lines += &match COMMON.iter().find(|(known, _)| *known == name) {
            Some((_, pattern)) => format!("{alias}: {}\n", escaped_pattern(pattern)?),
            None => format!("%import common.{name} -> {alias}\n"),
        };
    }
    Ok(lines)
}

fn escaped_pattern(pattern: &str) -> Result<String, Cause> {
    let parsed = ParserBuilder::new().build().parse(pattern);
    let parsed = parsed.map_err(|error| super::describe(&error))?;
    Ok(regex(&escape(&parsed)?.to_string()))
}

fn escape(pattern: &Hir) -> Result<Hir, Cause> {
    let all = |parts: &[Hir]| parts.iter().map(escape).collect::<Result<Vec<_>, _>>();
    let text = |text: &str| {
        let quoted = Value::from(text).to_string();
        Hir::literal(&quoted.as_bytes()[1..quoted.len() - 1])
    };
    Ok(match pattern.kind() {
        HirKind::Empty => Hir::empty(),
        HirKind::Literal(literal) => text(&String::from_utf8_lossy(&literal.0)),
        HirKind::Class(class) => {
            let mut plain = match class {
                Class::Unicode(class) => class.clone(),
                Class::Bytes(class) => {
                    class.to_unicode_class().ok_or("a pattern matches parts of characters")?
                }
            };
            let ranges = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')];
            let mut special =
                ClassUnicode::new(ranges.map(|(from, to)| ClassUnicodeRange::new(from, to)));
            special.intersect(&plain);
            plain.difference(&special);
            let special = special.iter().flat_map(|range| range.start()..=range.end());
            // The other control characters would take six each, and no tool wants them.
            let wanted = special.filter(|character| "\n\r\t\"\\".contains(*character));
            let escapes = wanted.map(|character| text(&character.to_string()));
            Hir::alternation(escapes.chain([Hir::class(Class::Unicode(plain))]).collect())
        }
        HirKind::Look(_) => return Err("a pattern in its grammar has an anchor".into()),
        HirKind::Repetition(repetition) => Hir::repetition(Repetition {
            sub: escape(&repetition.sub)?.into(),
            ..repetition.clone()
        }),
        HirKind::Capture(capture) => escape(&capture.sub)?,
        HirKind::Concat(parts) => Hir::concat(all(parts)?),
        HirKind::Alternation(parts) => Hir::alternation(all(parts)?),
    })
}
