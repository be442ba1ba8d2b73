//! One flag of the [`TABLE`].

use std::ffi::{OsStr, OsString};

use super::table::{Answer, TABLE};

const PREFIX: &str = "LLAMA_ARG_";
const TRUE: [&str; 4] = ["1", "true", "on", "enabled"];
const FALSE: [&str; 4] = ["0", "false", "off", "disabled"];

#[derive(Clone, Copy)]
pub struct Row {
    pub answer: Answer,
    text: &'static str,
}

impl Row {
    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().flat_map(|&(answer, rows)| rows.iter().map(move |&text| Self { answer, text }))
    }

    fn words(self) -> impl Iterator<Item = &'static str> {
        self.text.split(' ')
    }

    fn after(self, prefix: &str) -> Option<&'static str> {
        self.words().find_map(|word| word.strip_prefix(prefix))
    }

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.words().filter(|word| word.starts_with('-'))
    }

    /// The first, without its dashes.
    pub fn long_name(self) -> &'static str {
        self.after("--").expect("every flag has a long name")
    }

    /// How many values must follow it.
    pub fn values(self) -> usize {
        self.words().filter(|word| *word == "_" || word.starts_with('=')).count()
    }

    pub fn may_take(self, value: &OsStr) -> bool {
        self.after("[").is_some_and(|list| {
            list.split(['|', ']']).any(|word| !word.is_empty() && value == word)
        })
    }

    /// The value with which it asks for nothing.
    pub fn neutral_value(self) -> Option<f64> {
        self.after("=")?.parse().ok()
    }

    /// The variable that turns it on or gives its value.
    pub fn variable(self) -> Option<String> {
        self.after("$").map(|name| format!("{PREFIX}{}", name.replace('!', "NO_")))
    }

    /// If the environment asks for it: the variable that does, and any value.
    pub fn asked_by(
        self,
        environment: &dyn Fn(&str) -> Option<OsString>,
    ) -> Option<(String, Option<OsString>)> {
        let variable = self.variable()?;
        let value = environment(&variable);
        let is_among = |value: &OsString, words: [&str; 4]| {
            words.iter().any(|word| value.eq_ignore_ascii_case(word))
        };
        if let Some(name) = self.after("$!") {
            let positive = format!("{PREFIX}{name}");
            let is_off = environment(&positive).is_some_and(|value| is_among(&value, FALSE));
            return value.map(|_| (variable, None)).or(is_off.then_some((positive, None)));
        }
        let value = value.filter(|value| !value.is_empty())?;
        match self.values() > 0 || self.after("[").is_some() {
            true => Some((variable, Some(value))),
            false => is_among(&value, TRUE).then_some((variable, None)),
        }
    }
}

/// Whether a word can be the value of a switch such as `-fa`, which may also stand alone before a prompt.
pub fn is_switch_value(word: &OsStr) -> bool {
    let is_known = |part| TRUE.contains(&part) || FALSE.contains(&part) || part == "auto";
    word.to_str().is_some_and(|text| text.split(',').all(is_known))
}
