//! Turns arguments that are written as an object into JSON, as they come.
//!
//! JSON, Python's keyword arguments and Gemma's objects differ only in their quotes, brackets and
//! constants, so one reader takes them all.

use serde_json::{Number, Value};

use super::held::{Held, Match};
use super::{Progress, push_escaped};
use crate::dialect::Literals;

/// A key or a constant that is not quoted is held until it ends.
const MAX_WORD_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Expected {
    Value,
    Key,
    Colon,
    Comma,
}

#[derive(Clone, Debug)]
pub(super) struct LiteralReader {
    /// For each open bracket, whether it is an object's.
    open: Vec<bool>,
    expected: Expected,
    /// Within a string, the quote that ends it.
    quote: Option<&'static str>,
    /// A comma is written only once something follows it.
    owes_comma: bool,
}

impl LiteralReader {
    /// Only a JSON call's head leaves the opening bracket to the arguments.
    pub fn new(literals: Literals, json: &mut String) -> Self {
        let mut reader =
            Self { open: Vec::new(), expected: Expected::Value, quote: None, owes_comma: false };
        if literals != Literals::Json {
            reader.open_bracket(true, json);
        }
        reader
    }

    pub fn read(&mut self, held: &mut Held, json: &mut String) -> Progress {
        loop {
            let progress = match self.quote {
                Some(quote) => self.in_string(quote, held, json),
                None => self.between_strings(held, json),
            };
            if let Some(progress) = progress {
                return progress;
            }
        }
    }

    /// Reads one thing. `None` if there is more to read.
    fn between_strings(&mut self, held: &mut Held, json: &mut String) -> Option<Progress> {
        held.take(held.rest().len() - held.rest().trim_start().len());
        let Some(next) = held.rest().chars().next() else { return Some(Progress::Waiting) };
        let starts_item = matches!(self.expected, Expected::Key | Expected::Value);
        match (next, self.expected, self.open.last().copied()) {
            ('{', Expected::Value, _) => self.open_bracket(true, json),
            (_, _, None) => return Some(Progress::Broken),
            ('[', Expected::Value, _) => self.open_bracket(false, json),
            ('}' | ')', Expected::Key | Expected::Comma, Some(true)) => {
                self.close_bracket('}', json)
            }
            (']', Expected::Value | Expected::Comma, Some(false)) => self.close_bracket(']', json),
            (':' | '=', Expected::Colon, _) => {
                json.push(':');
                self.expected = Expected::Value;
            }
            (',', Expected::Comma, Some(is_object)) => {
                self.owes_comma = true;
                self.expected = if is_object { Expected::Key } else { Expected::Value };
            }
            _ if starts_item => return self.item(held, json),
            _ => return Some(Progress::Broken),
        }
        held.take(1);
        self.open.is_empty().then_some(Progress::Done)
    }

    fn open_bracket(&mut self, is_object: bool, json: &mut String) {
        self.pay_comma(json);
        json.push(if is_object { '{' } else { '[' });
        self.open.push(is_object);
        self.expected = if is_object { Expected::Key } else { Expected::Value };
    }

    fn close_bracket(&mut self, bracket: char, json: &mut String) {
        json.push(bracket);
        self.open.pop();
        self.owes_comma = false;
        self.expected = Expected::Comma;
    }

    fn pay_comma(&mut self, json: &mut String) {
        if std::mem::take(&mut self.owes_comma) {
            json.push(',');
        }
    }

    fn end_item(&mut self) {
        self.expected =
            if self.expected == Expected::Key { Expected::Colon } else { Expected::Comma };
    }

    /// The start of a string, or a whole key or constant that has no quotes.
    fn item(&mut self, held: &mut Held, json: &mut String) -> Option<Progress> {
        for quote in ["\"", "'", Literals::GEMMA_QUOTE] {
            match held.starts_with(quote) {
                Match::Found(()) => {
                    held.take(quote.len());
                    self.pay_comma(json);
                    json.push('"');
                    self.quote = Some(quote);
                    return None;
                }
                Match::Undecided => return Some(Progress::Waiting),
                Match::Absent => {}
            }
        }
        let is_key = self.expected == Expected::Key;
        let ends_word = |c: char| if is_key { ":=".contains(c) } else { ",}])".contains(c) };
        let Some(length) = held.rest().find(ends_word) else {
            let may_end = held.rest().len() <= MAX_WORD_BYTES;
            return Some(if may_end { Progress::Waiting } else { Progress::Broken });
        };
        let value = match held.take(length).trim_end() {
            key if is_key => Value::from(key).to_string(),
            "true" | "True" => "true".into(),
            "false" | "False" => "false".into(),
            "null" | "None" => "null".into(),
            number if number.parse::<Number>().is_ok() => number.into(),
            _ => return Some(Progress::Broken),
        };
        self.pay_comma(json);
        json.push_str(&value);
        self.end_item();
        None
    }

    fn in_string(&mut self, quote: &str, held: &mut Held, json: &mut String) -> Option<Progress> {
        let has_escapes = quote != Literals::GEMMA_QUOTE;
        let (length, found) = held.before(&[quote, "\\"][..1 + usize::from(has_escapes)]);
        push_escaped(held.take(length), json);
        match found {
            None => Some(Progress::Waiting),
            Some("\\") => escape(held, json),
            Some(_) => {
                held.take(quote.len());
                json.push('"');
                self.quote = None;
                self.end_item();
                None
            }
        }
    }
}

/// Reads a backslash and what it escapes. One that escapes nothing stands for itself, as in Python.
fn escape(held: &mut Held, json: &mut String) -> Option<Progress> {
    let is_hex = |digits: &[u8]| digits.iter().all(u8::is_ascii_hexdigit);
    match &held.rest().as_bytes()[1..] {
        [] => return Some(Progress::Waiting),
        [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => json.push_str(held.take(2)),
        [b'\'', ..] => json.push_str(&held.take(2)[1..]),
        [b'u', digits @ ..] if digits.len() < 4 && is_hex(digits) => {
            return Some(Progress::Waiting);
        }
        [b'u', digits @ ..] if digits.get(..4).is_some_and(is_hex) => json.push_str(held.take(6)),
        _ => push_escaped(held.take(1), json),
    }
    None
}
