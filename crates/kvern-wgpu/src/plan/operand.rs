//! Weight matrices as the operands of kernels.

use kvern_formats::{IQ4_LEVELS, Matrix, WeightType};
use kvern_ops::{BufferId, Result};

use super::Planner;
use super::formats::float_name;
use crate::kernel::PARAMETER_WORDS;
use crate::shader::{Shader, wgsl};
use crate::weights::{Blocks, Part, RUN};

/// The names under which the matrices of one dispatch appear in its shader.
pub(super) const NAMES: [&str; 3] = ["first", "second", "third"];
const PART_WORDS: usize = 8;

/// What becomes of the value that an output holds, as `product/combine.wgsl` numbers it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Combine {
    Replace,
    Add,
    Gate,
}

/// A part of a matrix, with its output.
#[derive(Clone)]
pub(super) struct Operand {
    pub part: Part,
    pub ty: WeightType,
    pub matrix_rows: usize,
    pub columns: usize,
    pub output: BufferId,
    pub combine: Combine,
    /// Where the matrix's bias starts among those of its op.
    pub bias_start: usize,
}

impl Operand {
    pub fn runs(&self) -> usize {
        self.columns.div_ceil(RUN)
    }

    pub fn is_dense(&self) -> bool {
        self.ty.dense().is_some()
    }

    /// Adds the unpack routines of operands that are all dense, or all quantised.
    pub fn shader<'a>(
        mut shader: Shader,
        operands: impl IntoIterator<Item = &'a Self>,
    ) -> Result<Shader> {
        for (name, operand) in NAMES.into_iter().zip(operands) {
            if name == NAMES[0] {
                let (vectors, form) = if operand.is_dense() {
                    (8, wgsl!("weights/dense"))
                } else {
                    (3, wgsl!("weights/quantised"))
                };
                shader = shader
                    .count("INPUT_VECTORS", vectors)
                    .table("IQ4_LEVELS", IQ4_LEVELS.map(f32::from))
                    .file(wgsl!("weights/part"))
                    .file(form);
            }
            let blocks = Blocks::of(operand.ty)?;
            shader = shader
                .constant(format_args!("{name}_ALIGNED"), operand.part.is_aligned)
                .constant(format_args!("{name}_FLOAT"), float_name(operand.ty.dense()))
                .count(format_args!("{name}_BLOCK_VALUES"), blocks.values)
                .count(format_args!("{name}_BLOCK_BYTES"), blocks.bytes)
                .count(format_args!("{name}_BODY_START"), blocks.body.start)
                .count(format_args!("{name}_BODY_BYTES"), blocks.body.len())
                .count(format_args!("{name}_BODY_VECTORS"), blocks.body.len() / 16)
                .file_as(name, wgsl!("weights/blocks"))
                .file_as(name, blocks.unpack);
        }
        Ok(shader)
    }
}

/// The `Params` of `weights/part.wgsl`, apart from the tokens.
#[derive(Clone, Copy)]
pub(super) struct PartParams {
    words: [usize; PARAMETER_WORDS],
    /// The workgroups along x.
    pub groups: usize,
}

impl PartParams {
    const COMMON: usize = NAMES.len() * PART_WORDS;

    /// For workgroups of `group_rows` rows, which take the operands in turn, or all at once.
    pub fn new(operands: &[Operand], group_rows: usize, at_once: bool) -> Self {
        let (mut words, mut groups) = ([0; PARAMETER_WORDS], 0);
        for (words, Operand { part, matrix_rows, bias_start, .. }) in
            words.chunks_mut(PART_WORDS).zip(operands)
        {
            let (rows, first) = (&part.rows, if at_once { 0 } else { groups });
            groups = first + rows.len().div_ceil(group_rows);
            words.copy_from_slice(&[
                part.start,
                part.row_bytes,
                rows.len(),
                rows.start,
                *matrix_rows,
                first,
                groups,
                bias_start + rows.start,
            ]);
        }
        let first = &operands[0];
        words[Self::COMMON..][..4].copy_from_slice(&[
            first.columns,
            first.runs(),
            0,
            first.combine as usize,
        ]);
        Self { words, groups }
    }

    /// Adds the epsilon of a norm whose factor the kernel must apply.
    pub fn with_norm(mut self, epsilon: Option<f32>) -> Self {
        let bits = epsilon.unwrap_or(1.0).to_bits() as usize;
        self.words[Self::COMMON + 4..][..2].copy_from_slice(&[epsilon.is_some().into(), bits]);
        self
    }

    pub fn with_tokens(mut self, tokens: usize) -> [usize; PARAMETER_WORDS] {
        self.words[Self::COMMON + 2] = tokens;
        self.words
    }
}

impl Planner<'_, '_> {
    pub(super) fn operands(&mut self, matrix: &Matrix, output: BufferId) -> Result<Vec<Operand>> {
        let (ty, matrix_rows, columns) = (matrix.ty(), matrix.rows(), matrix.cols());
        let operand = |part| Operand {
            part,
            ty,
            matrix_rows,
            columns,
            output,
            combine: Combine::Replace,
            bias_start: 0,
        };
        Ok((self.place)(matrix)?.into_iter().map(operand).collect())
    }
}
