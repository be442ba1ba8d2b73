//! `kvern._native`, on which the Python files of the package are built.
//!
//! Arrays cross as bytes, and messages, tools and schemas as JSON. No call holds the GIL while it
//! computes, and none keeps Python from a signal for longer than one pass through the model.

mod error;
mod jobs;
mod model;
mod options;
mod rows;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::prelude::*;

use crate::error::{ContextFullError, Error, Result};

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add("ContextFullError", module.py().get_type::<ContextFullError>())?;
    module.add_class::<model::Model>()?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(download, module)?)?;
    module.add_function(wrap_pyfunction!(rows::row_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(rows::encode_rows, module)?)?;
    module.add_function(wrap_pyfunction!(rows::decode_rows, module)?)
}

/// The `kvern` command.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    let status = py.detach(|| kvern_cli::main(arguments));
    // Python knows nothing of Rust's buffer. If this fails, nobody is reading.
    let _ = std::io::stdout().flush();
    status
}

#[pyfunction]
fn download(py: Python<'_>, repository: String) -> Result<PathBuf> {
    interruptibly(py, move || {
        kvern_cli::download(&repository).map_err(|error| Error::new_err(error.to_string()).into())
    })
}

/// For work that has no steps to stop between. After Ctrl-C it goes on unseen, and its result is dropped.
fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, mut receiver) = mpsc::channel();
    // As much as a main thread has, since the CPU's kernels and a GPU's compiler may run on it.
    let thread = std::thread::Builder::new().stack_size(8 << 20);
    thread.spawn(move || drop(sender.send(work()))).map_err(PyErr::from)?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(Duration::from_millis(50))) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => return Err(error::after_panic()),
        }
    }
}
