//! The crate's error: one line that names the file, the cause and what to try.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// The result of reading a model's files.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong, for callers that react differently to each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file is missing or cannot be read.
    Io,
    /// A file is truncated, contradicts itself or is not a model.
    Invalid,
    /// The model is well formed, but needs something that kvern does not implement.
    Unsupported,
    /// The model has no vocabulary, so it works on token ids alone.
    NoVocabulary,
    /// The chat template cannot be compiled or run.
    Template,
    /// The chat template refused these messages.
    ChatRefused,
    /// An option that the caller gave is out of range, or does not apply to this model.
    BadOption,
}

/// Why a model, tokenizer or chat template could not be used. Displays as a single line.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {message}", one_line(&path.to_string_lossy()))]
pub struct Error {
    kind: ErrorKind,
    path: PathBuf,
    message: String,
}

impl Error {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The file or folder at fault.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The cause and what to try, without the path.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub(crate) fn new(
        kind: ErrorKind,
        path: &Path,
        cause: impl Display,
        advice: impl Display,
    ) -> Self {
        let message = format!("{}; {advice}", one_line(&cause.to_string()));
        Self { kind, path: path.to_owned(), message }
    }

    pub(crate) fn io(path: &Path, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound if path.is_symlink() => {
                Self::new(ErrorKind::Io, path, "this links to a missing file", "download it again")
            }
            io::ErrorKind::NotFound => {
                Self::new(ErrorKind::Io, path, "no such file or folder", "check the path")
            }
            _ => Self::new(ErrorKind::Io, path, error, "check that it is a file you may read"),
        }
    }

    pub(crate) fn invalid(path: &Path, cause: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, path, cause, "download or convert the model again")
    }

    pub(crate) fn truncated(path: &Path, detail: impl Display) -> Self {
        let cause = format!("the file is truncated or damaged: {detail}");
        Self::new(ErrorKind::Invalid, path, cause, "download it again")
    }

    /// `what` is not supported, and `instead` lists what is.
    pub(crate) fn unsupported(path: &Path, what: impl Display, instead: impl Display) -> Self {
        let cause = format!("{what} is not supported");
        Self::new(ErrorKind::Unsupported, path, cause, format!("use a model with {instead}"))
    }
}

/// Causes quote text from the file, which may be huge or hold line breaks and terminal escapes.
pub(crate) fn one_line(text: &str) -> String {
    const MAX_CHARS: usize = 600;
    let mut chars = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut line: String = chars.by_ref().take(MAX_CHARS).collect();
    if chars.next().is_some() {
        line.push('…');
    }
    line
}
