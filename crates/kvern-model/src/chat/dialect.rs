//! Jinja as transformers sets it up, since that is what templates are written against.

use std::error::Error as _;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use regex_automata::meta::Regex;

use super::sandbox;
use super::tojson::tojson;

/// What a template passed to `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

pub(super) fn compile(name: &'static str, source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.add_filter("tojson", tojson);
    // minijinja iterates over `none`, but templates guard with `tools is iterable` as in Python.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    // Jinja reads any line ending in a template as "\n".
    let source = without_generation_tags(&source.replace("\r\n", "\n"));
    sandbox::compile(&mut environment, name, &source)?;
    Ok(environment)
}

/// The template's own words, if `error` came from `raise_exception`.
pub(super) fn raised_reason(error: &Error) -> Option<&str> {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.find_map(|cause| cause.downcast_ref::<Raised>()).map(|raised| raised.0.as_str())
}

/// `{% generation %}` marks the assistant's text for training, and renders its body unchanged.
fn without_generation_tags(source: &str) -> String {
    let tag =
        Regex::new(r"(?-u)\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}").expect("the pattern is valid");
    let mut rewritten = String::with_capacity(source.len());
    let mut copied = 0;
    for found in tag.find_iter(source) {
        rewritten.push_str(&source[copied..found.start()]);
        rewritten.push_str(
            &source[found.range()]
                .replace("endgeneration", "endif")
                .replace("generation", "if true"),
        );
        copied = found.end();
    }
    rewritten + &source[copied..]
}

fn raise_exception(reason: Value) -> Result<Value, Error> {
    let reason = reason.as_str().unwrap_or("it gave no reason").to_owned();
    Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(reason)))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, format!("strftime_now: {error}")))
}
