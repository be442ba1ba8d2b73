//! The small ops between products, in which each row stands alone.

use kvern_formats::{Activation, Matrix, Norm};

use super::definition::{Definition, check_distinct, used_features};
use crate::error::require;
use crate::{BufferId, BufferSpec, CacheId, Feature, OpKind, Program, Result, Rows};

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
    /// The norm's weights are those of so many runs, each of which is measured apart.
    #[doc(hidden)]
    pub runs: usize,
}

impl Normalize {
    /// A norm that replaces what the output holds.
    pub fn new(input: BufferId, norm: Norm, output: BufferId) -> Self {
        Self { input, norm, output, accumulate: false, runs: 1 }
    }

    /// The same, added to what the output holds.
    pub fn accumulating(self) -> Self {
        Self { accumulate: true, ..self }
    }

    /// The same, with weights that cover so many runs.
    #[doc(hidden)]
    pub fn with_runs(self, runs: usize) -> Self {
        Self { runs, ..self }
    }

    /// The columns that are measured together.
    #[doc(hidden)]
    pub fn run_len(&self) -> usize {
        self.norm.weight.len() / self.runs
    }
}

impl<'a> Definition<'a> for &'a Normalize {
    fn kind(self) -> OpKind {
        OpKind::Norm
    }

    fn reads(self) -> Vec<BufferId> {
        [self.input].into_iter().chain(self.accumulate.then_some(self.output)).collect()
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        None
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        used_features([(Feature::NormRuns, self.runs != 1)])
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct([self.input, self.output])?;
        let BufferSpec { rows, width, .. } = *program.buffer(self.input)?;
        let run = self.norm.weight.len();
        require!(width.is_multiple_of(run), "a norm over {run} features does not divide {width}");
        require!(run.is_multiple_of(self.runs), "{run} weights are not {} runs", self.runs);
        program.check_f32(self.input, rows, width)?;
        program.check_f32(self.output, rows, width)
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

/// `output = activation(input) * scale * factor + addend`, value by value.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Elementwise {
    /// As many rows as the output, of any width that `columns` fits.
    pub input: BufferId,
    /// The columns of the input that are read. Without it, the input is as wide as the output.
    pub columns: Option<Columns>,
    /// Any activation.
    pub activation: Activation,
    /// Any finite number.
    pub scale: f32,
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
        Self { input, columns: None, activation, scale: 1.0, factor: None, addend: None, output }
    }

    /// The same, of some of the input's columns.
    pub fn with_columns(self, columns: Columns) -> Self {
        Self { columns: Some(columns), ..self }
    }

    /// The same, times a number.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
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

impl<'a> Definition<'a> for &'a Elementwise {
    fn kind(self) -> OpKind {
        OpKind::Elementwise
    }

    fn reads(self) -> Vec<BufferId> {
        [Some(self.input), self.factor, self.addend].into_iter().flatten().collect()
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        None
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        used_features([(Feature::ElementwiseScale, self.scale != 1.0)])
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct(self.reads().into_iter().chain([self.output]))?;
        require!(self.scale.is_finite(), "the scale is {}", self.scale);
        let BufferSpec { rows, width, .. } = *program.buffer(self.output)?;
        for id in [Some(self.output), self.factor, self.addend].into_iter().flatten() {
            program.check_f32(id, rows, width)?;
        }
        let Some(columns @ Columns { offset, run, step, repeats }) = self.columns else {
            return program.check_f32(self.input, rows, width);
        };
        let available = program.buffer(self.input)?.width;
        let fits = width.is_multiple_of(run.saturating_mul(repeats)) && {
            let last = (width / run / repeats - 1).saturating_mul(step).saturating_add(offset);
            last.saturating_add(run).max(step) <= available
        };
        require!(fits, "{columns:?} does not take {width} columns from {available}");
        program.check_f32(self.input, rows, available)
    }
}

/// The fields of [`crate::Op::SelectRows`].
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the variant documents them")]
pub struct SelectRows {
    pub input: BufferId,
    pub output: BufferId,
}

impl<'a> Definition<'a> for SelectRows {
    fn kind(self) -> OpKind {
        OpKind::SelectRows
    }

    fn reads(self) -> Vec<BufferId> {
        vec![self.input]
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        None
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        Vec::new()
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct([self.input, self.output])?;
        let width = program.buffer(self.input)?.width;
        program.check_f32(self.input, Rows::Tokens, width)?;
        program.check_f32(self.output, Rows::Outputs, width)
    }
}
