//! Reads a request's JSON, so that each refusal names its field. A null counts as absent.

use serde_json::{Map, Value};

use crate::error::{ApiError, Result};

#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn get(&self, name: &str) -> Option<Self> {
        let value = self.value.get(name).filter(|value| !value.is_null())?;
        Some(Self { value, path: self.path_of(name) })
    }

    /// The first of several names for one thing that is present.
    pub fn any(&self, names: &[&str]) -> Option<Self> {
        names.iter().find_map(|name| self.get(name))
    }

    pub fn require(&self, name: &str) -> Result<Self> {
        self.object()?;
        self.get(name).ok_or_else(|| ApiError::field(&self.path_of(name), "is required"))
    }

    /// A member as one of the readers below sees it, if it is present.
    pub fn read<T>(&self, name: &str, read: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        self.object()?;
        self.get(name).as_ref().map(read).transpose()
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.read(name, Self::boolean)?.unwrap_or(default))
    }

    pub fn boolean(&self) -> Result<bool> {
        self.value.as_bool().ok_or_else(|| self.expected("true or false"))
    }

    pub fn text(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.expected("a string"))
    }

    pub fn number(&self) -> Result<f32> {
        let number = self.value.as_f64().map(|number| number as f32);
        number.filter(|number| number.is_finite()).ok_or_else(|| self.expected("a number"))
    }

    /// Takes 4.0 for 4, since some languages have one kind of number.
    pub fn integer(&self) -> Result<i64> {
        let whole = self.value.as_f64().filter(|number| number.fract() == 0.0);
        let integer = self.value.as_i64().or(whole.map(|number| number as i64));
        integer.ok_or_else(|| self.expected("a whole number"))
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

    pub fn object(&self) -> Result<&'a Map<String, Value>> {
        self.value.as_object().ok_or_else(|| self.expected("an object"))
    }

    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let items = self.value.as_array().ok_or_else(|| self.expected("an array"))?;
        let path = self.path.clone();
        Ok(items
            .iter()
            .enumerate()
            .map(move |(i, value)| Self { value, path: format!("{path}[{i}]") }))
    }

    pub fn expected(&self, what: &str) -> ApiError {
        let found = match self.value {
            Value::Array(_) => "an array".to_owned(),
            Value::Object(_) => "an object".to_owned(),
            Value::String(text) if text.len() > 60 => "a long string".to_owned(),
            short => short.to_string(),
        };
        self.error(format!("must be {what}, not {found}"))
    }

    pub fn error(&self, fault: impl std::fmt::Display) -> ApiError {
        match self.path.as_str() {
            "" => ApiError::invalid(format!("the body {fault}")),
            path => ApiError::field(path, fault),
        }
    }

    fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) }
    }
}
