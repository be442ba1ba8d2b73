//! A JSON object that remembers where it came from, so that errors can name the file and field.

use std::path::Path;
use std::sync::Arc;

use regex_automata::meta::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::disk;
use crate::error::{Error, Result};
use crate::settings::Settings;

/// A field that is `null` counts as absent.
pub(crate) struct Json {
    path: Arc<Path>,
    /// The fields that lead to this object, each followed by a dot.
    prefix: String,
    fields: Map<String, Value>,
}

pub(super) fn parse<'a, T: Deserialize<'a>>(path: &Path, text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| match error.is_eof() {
        true => Error::truncated(path, error),
        false => Error::invalid(path, format!("unexpected JSON: {error}")),
    })
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. As strings, they fail only a setting that
/// kvern reads, and by its name.
fn quote_non_finite(text: &str) -> String {
    let word = Regex::new(r#""(?:[^"\\]|\\.?)*"?|-?Infinity|NaN"#).expect("the pattern is valid");
    let (mut quoted, mut copied) = (String::new(), 0);
    for found in word.find_iter(text).filter(|found| !text[found.range()].starts_with('"')) {
        quoted.extend([&text[copied..found.start()], "\"", &text[found.range()], "\""]);
        copied = found.end();
    }
    quoted + &text[copied..]
}

/// Some tools write 8192.0.
fn whole(value: &Value) -> Option<u64> {
    value.as_f64().filter(|x| *x >= 0.0 && x.fract() == 0.0).map(|x| x as u64)
}

impl Json {
    /// `None` if there is no such file.
    pub(super) fn read(path: &Path) -> Result<Option<Self>> {
        let Some(text) = disk::read_text(path)? else {
            return Ok(None);
        };
        let fields = parse(path, &text).or_else(|_| parse(path, &quote_non_finite(&text)))?;
        Ok(Some(Self::new(path, fields)))
    }

    pub(super) fn new(path: &Path, fields: Map<String, Value>) -> Self {
        Self { path: path.into(), prefix: String::new(), fields }
    }

    /// Adds those fields of an object that this one lacks. A `null` here stays.
    pub fn with_defaults(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.fields.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    pub fn with_field(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.fields.insert(key.to_owned(), value.into());
        self
    }

    /// A list of exactly `len` strings.
    pub fn texts(&self, key: &str, len: usize) -> Result<Option<Vec<&str>>> {
        self.get(key, &format!("a list of {len} strings"), |value| {
            value.as_array().filter(|items| items.len() == len)?.iter().map(Value::as_str).collect()
        })
    }

    /// For each of a list of exactly `len` numbers or flags, whether it is other than 0.
    pub fn flags(&self, key: &str, len: usize) -> Result<Option<Vec<bool>>> {
        let is_set = |item: &Value| item.as_bool().or(item.as_f64().map(|number| number != 0.0));
        self.get(key, &format!("a list of {len} numbers"), |value| {
            value.as_array().filter(|items| items.len() == len)?.iter().map(is_set).collect()
        })
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        self.get(key, "an object", |value| self.child(key, value))
    }

    pub fn required_objects(&self, key: &str) -> Result<Vec<Self>> {
        let children =
            |value: &Value| value.as_array()?.iter().map(|item| self.child(key, item)).collect();
        self.get(key, "a list of objects", children)?.ok_or_else(|| self.missing(key))
    }

    /// A token id or a list of them. Negative ids mean "none".
    pub fn ids(&self, key: &str) -> Result<Vec<u32>> {
        let ids = self.get(key, "a token id or a list of them", |value| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let present = items.iter().filter(|item| item.as_f64().is_none_or(|id| id >= 0.0));
            present.map(|item| whole(item)?.try_into().ok()).collect()
        })?;
        Ok(ids.unwrap_or_default())
    }

    fn child(&self, key: &str, value: &Value) -> Option<Self> {
        let fields = value.as_object()?.clone();
        Some(Self { path: self.path.clone(), prefix: format!("{}{key}.", self.prefix), fields })
    }

    fn get<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.value(key)
            .map(|value| convert(value).ok_or_else(|| self.bad_value(key, value, expected)))
            .transpose()
    }
}

impl Settings for Json {
    fn path(&self) -> &Path {
        &self.path
    }

    fn full_name(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    fn integer(&self, key: &str) -> Result<Option<u64>> {
        self.get(key, "a whole number", whole)
    }

    fn number(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a number", Value::as_f64)
    }

    fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false", Value::as_bool)
    }

    fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key, "a string", Value::as_str)
    }
}
