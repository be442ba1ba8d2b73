//! Writing to the terminal, without the panic that `println!` has for a closed pipe.

use std::fmt;
use std::io::{self, Write};

use anyhow::{Result, anyhow};
use serde::Serialize;

/// Writes a line to standard error. A failure is ignored, since there is nowhere left to say so.
macro_rules! note {
    ($($message:tt)+) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stderr(), $($message)+);
    }};
}
pub(crate) use note;

/// Writes to standard output at once.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
    written.map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => anyhow!(ClosedPipe),
        _ => anyhow!("cannot write to standard output: {error}"),
    })
}

/// Whoever read standard output has all that they want, as `head` does. That is no failure.
#[derive(Debug)]
pub struct ClosedPipe;

impl fmt::Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

pub fn print_line(text: &str) -> Result<()> {
    print(text).and_then(|()| print("\n"))
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_line(&serde_json::to_string_pretty(value)?)
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

pub fn parameter_count(count: u64) -> String {
    match count as f64 {
        few @ ..1e6 => format!("{:.0}K", few / 1e3),
        some @ ..1e9 => format!("{:.0}M", some / 1e6),
        many => format!("{:.1}B", many / 1e9),
    }
}

/// A Markdown table whose columns line up, and which can be printed a row at a time.
pub struct Table {
    /// Each column's width, and whether it is aligned to the left.
    columns: Vec<(usize, bool)>,
}

impl Table {
    /// Prints the header, from each column's title and least width. A negative width aligns the
    /// column to the left.
    pub fn start<'a>(columns: impl AsRef<[(&'a str, isize)]>) -> Result<Self> {
        let columns = columns.as_ref();
        let layout =
            |&(title, width): &(&str, isize)| (width.unsigned_abs().max(title.len()), width < 0);
        let table = Self { columns: columns.iter().map(layout).collect() };
        table.row(columns.iter().map(|(title, _)| title))?;
        let rule = |&(width, is_left)| "-".repeat(width - 1) + if is_left { "-" } else { ":" };
        table.row(table.columns.iter().map(rule))?;
        Ok(table)
    }

    pub fn row(&self, cells: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        let mut line = "|".to_owned();
        for (cell, &(width, is_left)) in cells.into_iter().zip(&self.columns) {
            let cell = cell.as_ref();
            line +=
                &if is_left { format!(" {cell:width$} |") } else { format!(" {cell:>width$} |") };
        }
        print_line(&line)
    }
}
