//! Checked access to a model's settings, the same for GGUF metadata and `config.json`.

use std::fmt::Display;
use std::path::Path;

use crate::error::{Error, Result};

/// The largest size in a model's settings, so that the product of two cannot overflow.
pub(crate) const MAX_SIZE: usize = 0x7fff_ffff;

/// Whether a number is above zero and finite, also as an `f32`.
pub(crate) fn is_positive(number: f64) -> bool {
    number > 0.0 && (number as f32).is_normal()
}

/// Named values. An absent key is `None`, and a value of the wrong type is an error.
pub(crate) trait Settings {
    /// The file to blame.
    fn path(&self) -> &Path;
    fn integer(&self, key: &str) -> Result<Option<u64>>;
    /// Accepts integers too.
    fn number(&self, key: &str) -> Result<Option<f64>>;
    fn flag(&self, key: &str) -> Result<Option<bool>>;
    fn text(&self, key: &str) -> Result<Option<&str>>;

    /// How errors spell `key`.
    fn full_name(&self, key: &str) -> String {
        key.to_owned()
    }

    /// A size from 1 to [`MAX_SIZE`].
    fn size(&self, key: &str) -> Result<Option<usize>> {
        match self.integer(key)? {
            None => Ok(None),
            Some(size) if (1..=MAX_SIZE as u64).contains(&size) => Ok(Some(size as usize)),
            Some(size) => Err(self.bad_value(key, size, "a size from 1 to 2^31 - 1")),
        }
    }

    /// A number above zero that is finite as an `f32`.
    fn positive(&self, key: &str) -> Result<Option<f64>> {
        match self.number(key)? {
            Some(number) if !is_positive(number) => {
                Err(self.bad_value(key, number, "a positive number"))
            }
            number => Ok(number),
        }
    }

    /// As [`Settings::size`], for a key in which 0 means "not set".
    fn size_unless_zero(&self, key: &str) -> Result<Option<usize>> {
        if self.integer(key)? == Some(0) { Ok(None) } else { self.size(key) }
    }

    /// As [`Settings::positive`], for a key in which 0 means "not set".
    fn positive_unless_zero(&self, key: &str) -> Result<Option<f64>> {
        if self.number(key)? == Some(0.0) { Ok(None) } else { self.positive(key) }
    }

    fn required_size(&self, key: &str) -> Result<usize> {
        self.size(key)?.ok_or_else(|| self.missing(key))
    }

    fn required_positive(&self, key: &str) -> Result<f64> {
        self.positive(key)?.ok_or_else(|| self.missing(key))
    }

    fn required_text(&self, key: &str) -> Result<&str> {
        self.text(key)?.ok_or_else(|| self.missing(key))
    }

    /// Refuses a setting that would change the maths, unless it is absent or `neutral`.
    fn refuse_unless(&self, key: &str, neutral: f64) -> Result<()> {
        match self.number(key)? {
            Some(value) if value != neutral => Err(self.unsupported(key, value, neutral)),
            _ => Ok(()),
        }
    }

    /// As [`Settings::refuse_unless`], for a flag.
    fn refuse_flag_unless(&self, key: &str, neutral: bool) -> Result<()> {
        match self.flag(key)? {
            Some(value) if value != neutral => Err(self.unsupported(key, value, neutral)),
            _ => Ok(()),
        }
    }

    fn missing(&self, key: &str) -> Error {
        Error::invalid(self.path(), format!("{} is missing", self.full_name(key)))
    }

    fn bad_value(&self, key: &str, found: impl Display, expected: impl Display) -> Error {
        Error::invalid(
            self.path(),
            format!("{} should be {expected}, but is {found}", self.full_name(key)),
        )
    }

    fn unsupported(&self, key: &str, found: impl Display, supported: impl Display) -> Error {
        let name = self.full_name(key);
        Error::unsupported(
            self.path(),
            format!("{name} = {found}"),
            format!("{name} = {supported}"),
        )
    }
}
