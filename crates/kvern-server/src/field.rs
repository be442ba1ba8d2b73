//! Reads a request's JSON in place, so that each error names its field. A null counts as absent.
//!
//! A `serde_json::Value` tree can take a hundred times the memory of its text. So a [`Field`] is a
//! slice of the body, which is parsed only when it is asked for. The few fields that must become
//! trees, such as schemas, share a limit on their number of values.

use std::borrow::Cow;
use std::cell::Cell;
use std::rc::Rc;
use std::{fmt, iter};

use serde::de::IgnoredAny;
use serde_json::{Map, Number, Value};

use crate::error::{ApiError, Result};

const MAX_MEMBERS: usize = 1024;
const MAX_VALUES: usize = 100_000;
/// An error quotes a value of up to this many bytes.
const MAX_QUOTED_BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

/// A JSON value, and where it is in the request.
#[derive(Clone)]
pub struct Field<'a> {
    /// Valid JSON, with no space around it.
    json: &'a str,
    path: Rc<str>,
    /// For an item, whose `path` is its array's. A prompt may have millions of them.
    index: Option<usize>,
    /// How many values of the whole request have been counted against [`MAX_VALUES`].
    values: Rc<Cell<usize>>,
}

/// A JSON object whose members have been found, but not parsed.
pub struct Object<'a> {
    field: Field<'a>,
    members: Vec<(Cow<'a, str>, &'a str)>,
}

impl<'a> Object<'a> {
    pub fn get(&self, name: &str) -> Option<Field<'a>> {
        let (_, json) = self.members.iter().rfind(|(key, _)| key == name)?;
        Some(self.field.member(name, json)).filter(|field| field.kind() != Kind::Null)
    }

    /// The first of several names for one thing that is present.
    pub fn any(&self, names: &[&str]) -> Option<Field<'a>> {
        names.iter().find_map(|name| self.get(name))
    }

    pub fn require(&self, name: &str) -> Result<Field<'a>> {
        self.get(name).ok_or_else(|| self.field.member(name, "null").error("is required"))
    }

    /// What `read` makes of a member, if it is present.
    pub fn read<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Field<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(name).as_ref().map(read).transpose()
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.read(name, Field::boolean)?.unwrap_or(default))
    }
}

impl<'a> Field<'a> {
    /// Checks the syntax of a whole body.
    pub fn root(bytes: &'a [u8]) -> Result<Self> {
        let invalid = |error: &dyn fmt::Display| {
            ApiError::invalid(format!("the body is not valid JSON: {error}"))
        };
        let json = str::from_utf8(bytes).map_err(|error| invalid(&error))?;
        serde_json::from_str::<IgnoredAny>(json).map_err(|error| invalid(&error))?;
        Ok(Self { json: json.trim_ascii(), path: "".into(), index: None, values: Rc::default() })
    }

    pub fn json(&self) -> &'a str {
        self.json
    }

    pub fn kind(&self) -> Kind {
        match self.json.bytes().next() {
            Some(b'n') => Kind::Null,
            Some(b't' | b'f') => Kind::Boolean,
            Some(b'"') => Kind::String,
            Some(b'[') => Kind::Array,
            Some(b'{') => Kind::Object,
            _ => Kind::Number,
        }
    }

    pub fn is_false(&self) -> bool {
        self.json == "false"
    }

    pub fn boolean(&self) -> Result<bool> {
        self.json.parse().map_err(|_| self.expected("true or false"))
    }

    /// Borrows from the body unless the string has escapes.
    pub fn text(&self) -> Result<Cow<'a, str>> {
        if self.kind() != Kind::String {
            return Err(self.expected("a string"));
        }
        self.unquote(self.json)
    }

    pub fn number(&self) -> Result<f32> {
        let number = self.json.parse::<f32>().ok();
        number.filter(|number| number.is_finite()).ok_or_else(|| self.expected("a number"))
    }

    /// Takes 4.0 for 4, since some languages have one kind of number.
    pub fn integer(&self) -> Result<i64> {
        let whole = || {
            let number = self.json.parse::<Number>().ok()?.as_f64()?;
            (number.fract() == 0.0).then_some(number as i64)
        };
        self.json.parse().ok().or_else(whole).ok_or_else(|| self.expected("a whole number"))
    }

    pub fn within(&self, least: usize, most: usize) -> Result<usize> {
        let count = usize::try_from(self.integer()?).ok();
        let count = count.filter(|count| (least..=most).contains(count));
        count.ok_or_else(|| self.expected(&format!("from {least} to {most}")))
    }

    /// A count, or `None` for the -1 that stands for no particular one.
    pub fn count(&self) -> Result<Option<usize>> {
        match self.integer()? {
            -1 => Ok(None),
            count => count.try_into().map(Some).map_err(|_| self.expected("-1 or more")),
        }
    }

    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        if self.kind() != Kind::Array {
            return Err(self.expected("an array"));
        }
        let array = Self { path: self.path().into(), ..self.clone() };
        let item = move |(index, json)| Self { json, index: Some(index), ..array.clone() };
        Ok(children(self.json).enumerate().map(item))
    }

    /// Each member in turn, with its name. There may be any number of them.
    pub fn members(&self) -> Result<impl Iterator<Item = Result<(Cow<'a, str>, Self)>>> {
        Ok(self.pairs()?.map(|pair| {
            let (name, json) = pair?;
            let field = self.member(&name, json);
            Ok((name, field))
        }))
    }

    pub fn object(&self) -> Result<Object<'a>> {
        let members: Vec<_> = self.pairs()?.take(MAX_MEMBERS + 1).collect::<Result<_>>()?;
        if members.len() > MAX_MEMBERS {
            return Err(self.error(format!("is over the limit of {MAX_MEMBERS} fields")));
        }
        Ok(Object { field: self.clone(), members })
    }

    /// An object as a tree, which counts against the request's limit on values.
    pub fn to_map(&self) -> Result<Map<String, Value>> {
        if self.kind() != Kind::Object {
            return Err(self.expected("an object"));
        }
        self.parse_map(self.json)
    }

    /// As [`Self::to_map`], for JSON that this field holds in a string.
    pub fn parse_map(&self, json: &str) -> Result<Map<String, Value>> {
        self.count_values(values_in(json))?;
        serde_json::from_str(json)
            .map_err(|error| self.error(format!("must hold a JSON object: {error}")))
    }

    /// About how much memory this would take as a tree.
    pub fn tree_bytes(&self) -> usize {
        self.json.len() + values_in(self.json) * 2 * size_of::<Value>()
    }

    /// Counts values that the caller is about to build from this field.
    pub fn count_values(&self, count: usize) -> Result<()> {
        self.values.set(self.values.get() + count);
        if self.values.get() > MAX_VALUES {
            return Err(self.error(format!(
                "brings the request over its limit of {MAX_VALUES} JSON values in messages, \
                 tools, schemas and template variables"
            )));
        }
        Ok(())
    }

    pub fn expected(&self, what: &str) -> ApiError {
        let found = match self.kind() {
            Kind::Array => "an array",
            Kind::Object => "an object",
            _ if self.json.len() <= MAX_QUOTED_BYTES => self.json,
            Kind::String => "a long string",
            _ => "a long number",
        };
        self.error(format!("must be {what}, not {found}"))
    }

    pub fn error(&self, fault: impl fmt::Display) -> ApiError {
        match self.path().as_str() {
            "" => ApiError::invalid(format!("the body {fault}")),
            path => ApiError::field(path, fault),
        }
    }

    fn pairs(&self) -> Result<impl Iterator<Item = Result<(Cow<'a, str>, &'a str)>>> {
        if self.kind() != Kind::Object {
            return Err(self.expected("an object"));
        }
        let mut children = children(self.json);
        let pairs = iter::from_fn(move || children.next().zip(children.next()));
        Ok(pairs.map(|(name, json)| Ok((self.unquote(name)?, json))))
    }

    /// The check of the syntax lets half a surrogate pair through, so this can fail.
    fn unquote(&self, string: &'a str) -> Result<Cow<'a, str>> {
        if !string.contains('\\') {
            return Ok(Cow::Borrowed(&string[1..string.len() - 1]));
        }
        let text = serde_json::from_str(string);
        text.map(Cow::Owned).map_err(|error| self.error(format!("is not valid JSON: {error}")))
    }

    fn member(&self, name: &str, json: &'a str) -> Self {
        let name = &name[..name.floor_char_boundary(MAX_QUOTED_BYTES)];
        let path = match self.path().as_str() {
            "" => name.into(),
            parent => format!("{parent}.{name}").into(),
        };
        Self { json, path, index: None, values: Rc::clone(&self.values) }
    }

    fn path(&self) -> String {
        match self.index {
            Some(index) => format!("{}[{index}]", self.path),
            None => self.path.to_string(),
        }
    }
}

/// The items of a valid array, or the names and values of a valid object in turn.
fn children(json: &str) -> impl Iterator<Item = &str> {
    let mut rest = &json[1..json.len() - 1];
    iter::from_fn(move || {
        rest = rest.trim_start_matches([',', ':', ' ', '\t', '\r', '\n']);
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        let (child, tail) = rest.split_at(values.byte_offset());
        rest = tail;
        Some(child)
    })
}

/// No fewer than the values in `json`: each but the outermost follows a comma or a bracket.
fn values_in(json: &str) -> usize {
    let mut count = 1;
    let mut is_in_string = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_found_whatever_the_spacing_and_the_escapes() {
        let json =
            " {\"a\" :\t[ 1 ,\"],\\\"\" , {\"b\":null},4.0e0 ]\r\n, \"n\":1, \"\\u006e\":2} ";
        let body = Field::root(json.as_bytes()).unwrap().object().unwrap();
        let items = Vec::from_iter(body.require("a").unwrap().items().unwrap());
        assert_eq!(items.len(), 4);
        assert_eq!(items[1].text().unwrap(), "],\"");
        let missing = items[2].object().unwrap().require("b").err().unwrap();
        assert_eq!(missing.to_string(), "`a[2].b` is required");
        assert_eq!(items[3].integer().unwrap(), 4);
        assert_eq!(body.require("n").unwrap().integer().unwrap(), 2);
        assert_eq!(values_in(json), 9);
    }
}
