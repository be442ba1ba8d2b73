//! kvern's errors as Python's exceptions.

use pyo3::exceptions::PyException;
use pyo3::{PyErr, create_exception};

create_exception!(kvern, Error, PyException, "A model, a device or a request cannot be used.");
create_exception!(kvern, ContextFullError, Error, "A prompt is longer than the context.");

/// An exception that `?` can make of any of kvern's errors.
pub struct Failure(PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

pub fn invalid(cause: impl ToString) -> Failure {
    Failure(Error::new_err(cause.to_string()))
}

pub fn after_panic() -> Failure {
    invalid("kvern has panicked, which is a bug: its message is on standard error")
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<kvern::Error> for Failure {
    fn from(error: kvern::Error) -> Self {
        match error {
            kvern::Error::ContextFull { .. } => Self(ContextFullError::new_err(error.to_string())),
            error => invalid(error),
        }
    }
}

impl From<kvern_chat::Error> for Failure {
    fn from(error: kvern_chat::Error) -> Self {
        invalid(error)
    }
}

impl From<kvern::model::Error> for Failure {
    fn from(error: kvern::model::Error) -> Self {
        invalid(error)
    }
}

impl From<kvern::formats::Error> for Failure {
    fn from(error: kvern::formats::Error) -> Self {
        invalid(error)
    }
}
