//! The small ops between products, in which each row stands alone.

use kvern_formats::{Activation, Norm};

use crate::BufferId;

/// RMS normalisation of each run of `norm.weight.len()` columns: a whole row, or a head.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Normalize {
    /// `[rows, width]`
    pub input: BufferId,
    /// Its length divides the width.
    pub norm: Norm,
    /// `[rows, width]`
    pub output: BufferId,
    /// Whether the result is added to what the output holds.
    pub accumulate: bool,
}

impl Normalize {
    /// A norm that replaces what the output holds.
    pub fn new(input: BufferId, norm: Norm, output: BufferId) -> Self {
        Self { input, norm, output, accumulate: false }
    }

    /// The same, added to what the output holds.
    pub fn accumulating(self) -> Self {
        Self { accumulate: true, ..self }
    }
}

/// Which column of a buffer each column of an output reads: runs of columns, each read one or
/// more times. This takes a part of a row, a part of each head, or a head for each of its group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Columns {
    /// Where the first run starts.
    pub offset: usize,
    /// The columns in a run. It divides the output's width.
    pub run: usize,
    /// The columns from the start of one run to that of the next.
    pub step: usize,
    /// How many times in a row each run is read.
    pub repeats: usize,
}

impl Columns {
    /// `width` neighbouring columns from `offset`.
    pub fn range(offset: usize, width: usize) -> Self {
        Self::runs(offset, width, width)
    }

    /// Runs of `run` columns that start `step` apart, each read once.
    pub fn runs(offset: usize, run: usize, step: usize) -> Self {
        Self { offset, run, step, repeats: 1 }
    }

    /// The same, with each run read `repeats` times.
    pub fn repeated(self, repeats: usize) -> Self {
        Self { repeats, ..self }
    }

    /// The column that an output's `column` reads.
    #[inline]
    pub fn source(&self, column: usize) -> usize {
        self.offset + column / self.run / self.repeats * self.step + column % self.run
    }
}

/// `output = activation(input) * factor + addend`, value by value.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Elementwise {
    /// As many rows as the output, of any width that `columns` fits.
    pub input: BufferId,
    /// The columns of the input that are read. Without it, the input is as wide as the output.
    pub columns: Option<Columns>,
    /// Any activation.
    pub activation: Activation,
    /// `[rows, width]`; 1 when there is none.
    pub factor: Option<BufferId>,
    /// `[rows, width]`; 0 when there is none.
    pub addend: Option<BufferId>,
    /// `[rows, width]`
    pub output: BufferId,
}

impl Elementwise {
    /// `output = activation(input)`
    pub fn new(input: BufferId, activation: Activation, output: BufferId) -> Self {
        Self { input, columns: None, activation, factor: None, addend: None, output }
    }

    /// The same, of some of the input's columns.
    pub fn with_columns(self, columns: Columns) -> Self {
        Self { columns: Some(columns), ..self }
    }

    /// The same, times a buffer.
    pub fn with_factor(self, factor: BufferId) -> Self {
        Self { factor: Some(factor), ..self }
    }

    /// The same, plus a buffer.
    pub fn with_addend(self, addend: BufferId) -> Self {
        Self { addend: Some(addend), ..self }
    }
}
