//! A GGUF file's keys and values.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use kvern_formats::SharedBytes;

use crate::error::Result;
use crate::settings::Settings;

#[derive(Clone, Copy)]
pub(super) enum ValueType {
    Scalar(Scalar),
    String,
    Array,
}

/// A fixed-size type. Integers carry their size in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Scalar {
    Unsigned(usize),
    Signed(usize),
    F32,
    F64,
    Bool,
}

/// Ranges are positions in the file, and the header parser has checked them.
#[derive(Debug)]
pub(super) enum Value {
    Integer(i128),
    Float(f64),
    Bool(bool),
    String(Range<usize>),
    Scalars(Scalar, Range<usize>),
    /// Each is a 64-bit length and then its bytes.
    Strings(Range<usize>),
}

impl ValueType {
    pub fn from_id(id: u32) -> Option<Self> {
        Some(Self::Scalar(match id {
            0 => Scalar::Unsigned(1),
            1 => Scalar::Signed(1),
            2 => Scalar::Unsigned(2),
            3 => Scalar::Signed(2),
            4 => Scalar::Unsigned(4),
            5 => Scalar::Signed(4),
            6 => Scalar::F32,
            7 => Scalar::Bool,
            8 => return Some(Self::String),
            9 => return Some(Self::Array),
            10 => Scalar::Unsigned(8),
            11 => Scalar::Signed(8),
            12 => Scalar::F64,
            _ => return None,
        }))
    }
}

impl Scalar {
    pub fn bytes(self) -> usize {
        match self {
            Self::Unsigned(bytes) | Self::Signed(bytes) => bytes,
            Self::F32 => 4,
            Self::F64 => 8,
            Self::Bool => 1,
        }
    }

    pub fn decode(self, little_endian: &[u8]) -> Value {
        let bits = little_endian.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match self {
            Self::Unsigned(_) => Value::Integer(bits.into()),
            Self::Signed(bytes) => {
                let unused = 64 - 8 * bytes;
                Value::Integer(((bits << unused).cast_signed() >> unused).into())
            }
            Self::F32 => Value::Float(f32::from_bits(bits as u32).into()),
            Self::F64 => Value::Float(f64::from_bits(bits)),
            Self::Bool => Value::Bool(bits != 0),
        }
    }
}

impl Value {
    fn as_number(&self) -> Option<f64> {
        match *self {
            Self::Integer(value) => Some(value as f64),
            Self::Float(value) => Some(value),
            _ => None,
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Integer(value) => value.to_string(),
            Self::Float(value) => format!("{value:?}"),
            Self::Bool(value) => value.to_string(),
            Self::String(_) => "a string of bytes".to_owned(),
            Self::Scalars(..) => "an array of numbers".to_owned(),
            Self::Strings(_) => "an array of strings".to_owned(),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Metadata {
    path: PathBuf,
    file: SharedBytes,
    entries: BTreeMap<String, Value>,
}

impl Metadata {
    pub(super) fn new(path: &Path, file: SharedBytes, entries: BTreeMap<String, Value>) -> Self {
        Self { path: path.to_owned(), file, entries }
    }

    /// The whole file.
    pub(super) fn file(&self) -> &SharedBytes {
        &self.file
    }

    /// The keys that start with `prefix` and a dot.
    pub fn section<'a>(&'a self, prefix: &'a str) -> Section<'a> {
        Section { metadata: self, prefix, layer: None, handled: None }
    }

    /// An array of strings, which need not be UTF-8.
    pub(super) fn strings(
        &self,
        key: &str,
    ) -> Result<Option<impl Iterator<Item = &[u8]> + use<'_>>> {
        let bytes = self.get(key, "an array of strings", |value| match value {
            Value::Strings(range) => Some(&self.file[range.clone()]),
            _ => None,
        })?;
        Ok(bytes.map(|mut rest| {
            std::iter::from_fn(move || {
                let (len, tail) = rest.split_first_chunk()?;
                let (string, tail) = tail.split_at_checked(u64::from_le_bytes(*len) as usize)?;
                rest = tail;
                Some(string)
            })
        }))
    }

    /// An array of exactly `len` numbers.
    pub(super) fn numbers(&self, key: &str, len: usize) -> Result<Option<Vec<f64>>> {
        self.array(key, len, "numbers", Value::as_number)
    }

    /// An array of token ids, of any length. Negative ones mean "none".
    pub(super) fn ids(&self, key: &str) -> Result<Vec<u32>> {
        let len = match self.entries.get(key) {
            Some(Value::Scalars(scalar, range)) => range.len() / scalar.bytes(),
            _ => 0,
        };
        let numbers = self.array(key, len, "token ids", Value::as_number)?.unwrap_or_default();
        Ok(numbers.into_iter().filter(|&id| id >= 0.0).map(|id| id as u32).collect())
    }

    fn array<T>(
        &self,
        key: &str,
        len: usize,
        what: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        self.get(key, &format!("an array of {len} {what}"), |value| match value {
            Value::Scalars(scalar, range) if range.len() / scalar.bytes() == len => {
                let items = self.file[range.clone()].chunks_exact(scalar.bytes());
                items.map(|item| convert(&scalar.decode(item))).collect()
            }
            _ => None,
        })
    }

    fn get<T>(
        &self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let convert = |value| {
            convert(value).ok_or_else(|| self.bad_value(key, Value::describe(value), expected))
        };
        self.entries.get(key).map(convert).transpose()
    }
}

impl Settings for Metadata {
    fn path(&self) -> &Path {
        &self.path
    }

    fn integer(&self, key: &str) -> Result<Option<u64>> {
        self.get(key, "a whole number", |value| match *value {
            Value::Integer(value) => value.try_into().ok(),
            // Converters list some sizes for each layer, even when they are all the same.
            Value::Scalars(scalar, ref range) => {
                let mut items = self.file[range.clone()].chunks_exact(scalar.bytes());
                let first = items.next()?;
                match scalar.decode(first) {
                    Value::Integer(value) if items.all(|item| item == first) => {
                        value.try_into().ok()
                    }
                    _ => None,
                }
            }
            _ => None,
        })
    }

    fn number(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a number", Value::as_number)
    }

    fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false", |value| match *value {
            Value::Bool(value) => Some(value),
            _ => None,
        })
    }

    fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key, "UTF-8 text", |value| match value {
            Value::String(range) => str::from_utf8(&self.file[range.clone()]).ok(),
            _ => None,
        })
    }
}

/// The metadata under one prefix, such as an architecture's name.
#[derive(Clone, Copy)]
pub(crate) struct Section<'a> {
    metadata: &'a Metadata,
    prefix: &'a str,
    /// A layer's index, and the number of layers.
    layer: Option<[usize; 2]>,
    handled: Option<&'static str>,
}

impl Section<'_> {
    /// The keys as one layer sees them: an integer may be an array, with an item for each layer.
    pub fn at_layer(self, index: usize, layers: usize) -> Self {
        Self { layer: Some([index, layers]), ..self }
    }

    /// The keys without one number that a family applies itself, and that would otherwise be refused.
    pub fn without(self, key: &'static str) -> Self {
        Self { handled: Some(key), ..self }
    }

    pub fn prefix(&self) -> &str {
        self.prefix
    }

    pub fn is_array(&self, key: &str) -> bool {
        matches!(self.metadata.entries.get(&self.full_name(key)), Some(Value::Scalars(..)))
    }

    /// An array of exactly `len` whole numbers, with all of their 64 bits.
    pub fn integers(&self, key: &str, len: usize) -> Result<Vec<u64>> {
        let whole = |item: &Value| match *item {
            Value::Integer(value) => value.try_into().ok(),
            _ => None,
        };
        let found = self.metadata.array(&self.full_name(key), len, "whole numbers", whole)?;
        found.ok_or_else(|| self.missing(key))
    }

    /// An array of indices, which is empty if the key is absent.
    pub fn indices(&self, key: &str) -> Result<Vec<u32>> {
        self.metadata.ids(&self.full_name(key))
    }

    /// An array of exactly `len` flags, which may be written as numbers.
    pub fn flags(&self, key: &str, len: usize) -> Result<Option<Vec<bool>>> {
        self.metadata.array(&self.full_name(key), len, "flags", |item| match *item {
            Value::Bool(flag) => Some(flag),
            _ => item.as_number().map(|number| number != 0.0),
        })
    }
}

impl Settings for Section<'_> {
    fn path(&self) -> &Path {
        self.metadata.path()
    }

    fn full_name(&self, key: &str) -> String {
        format!("{}.{key}", self.prefix)
    }

    fn integer(&self, key: &str) -> Result<Option<u64>> {
        let name = self.full_name(key);
        let Some([index, layers]) = self.layer.filter(|_| self.is_array(key)) else {
            return self.metadata.integer(&name);
        };
        let whole = |item: &Value| item.as_number().filter(|n| *n >= 0.0 && n.fract() == 0.0);
        let items = self.metadata.array(&name, layers, "integers", whole)?;
        Ok(items.map(|items| items[index] as u64))
    }

    fn number(&self, key: &str) -> Result<Option<f64>> {
        if self.handled == Some(key) {
            return Ok(None);
        }
        self.metadata.number(&self.full_name(key))
    }

    fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.metadata.flag(&self.full_name(key))
    }

    fn text(&self, key: &str) -> Result<Option<&str>> {
        self.metadata.text(&self.full_name(key))
    }
}
