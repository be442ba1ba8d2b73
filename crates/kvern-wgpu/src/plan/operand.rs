//! Weight matrices as the operands of kernels.

use std::slice;

use kvern_formats::{Matrix, WeightType};
use kvern_ops::Result;

use super::unpack::Weights;
use super::{Binding, Bindings, Planner};
use crate::shader::{Shader, wgsl};
use crate::weights::{Part, RUN};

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
    /// That of [`Matrix::scale`].
    pub scale: f32,
    pub matrix_rows: usize,
    /// The row of the output at which the part starts.
    pub first_row: usize,
    pub columns: usize,
    pub output: Binding,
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
}

/// A norm's epsilon as a parameter. A negative one says that there is no norm.
pub(super) fn epsilon_word(epsilon: Option<f32>) -> usize {
    epsilon.map_or(-1.0, |epsilon| epsilon.max(0.0)).to_bits() as usize
}

/// The `Params` of `weights/part.wgsl`, apart from the tokens.
#[derive(Clone, Copy)]
pub(super) struct PartParams {
    words: [usize; Self::WORDS],
    /// The workgroups along x.
    pub groups: usize,
}

impl PartParams {
    const COMMON: usize = NAMES.len() * PART_WORDS;
    const WORDS: usize = Self::COMMON + 6;

    /// For workgroups of `group_rows` rows, which take the operands in turn, or all at once.
    pub fn new(operands: &[Operand], group_rows: usize, at_once: bool) -> Self {
        let (mut words, mut groups) = ([0; Self::WORDS], 0);
        for (words, Operand { part, scale, matrix_rows, first_row, bias_start, .. }) in
            words.chunks_mut(PART_WORDS).zip(operands)
        {
            let (rows, first) = (&part.rows, if at_once { 0 } else { groups });
            groups = first + rows.len().div_ceil(group_rows);
            words.copy_from_slice(&[
                part.starts[0],
                part.row_bytes,
                rows.len(),
                *first_row,
                *matrix_rows,
                first,
                bias_start + rows.start,
                scale.to_bits() as usize,
            ]);
        }
        let first = &operands[0];
        words[Self::COMMON..].copy_from_slice(&[
            first.columns,
            first.runs(),
            0,
            first.combine as usize,
            epsilon_word(None),
            0,
        ]);
        Self { words, groups }
    }

    /// Adds the epsilon of the activations' norm, for the kernels that apply its factor.
    pub fn with_norm(mut self, epsilon: Option<f32>) -> Self {
        self.words[Self::COMMON + 4] = epsilon_word(epsilon);
        self
    }

    pub fn with_tokens(mut self, tokens: usize) -> [usize; Self::WORDS] {
        self.words[Self::COMMON + 2] = tokens;
        self.words
    }
}

impl Planner<'_, '_> {
    pub(super) fn operands(&mut self, matrix: &Matrix, output: Binding) -> Result<Vec<Operand>> {
        let operand = |part: Part| Operand {
            ty: matrix.ty(),
            scale: matrix.scale(),
            matrix_rows: matrix.rows(),
            first_row: part.rows.start,
            columns: matrix.cols(),
            output: output.clone(),
            combine: Combine::Replace,
            bias_start: 0,
            part,
        };
        Ok((self.place)(slice::from_ref(matrix))?.into_iter().map(operand).collect())
    }

    /// Adds the parameters and the unpack routines of some operands to a shader, and gives their
    /// weights' buffers. Grids may take `spare_bytes` of workgroup memory.
    pub(super) fn reading(
        &mut self,
        shader: Shader,
        operands: &[Operand],
        spare_bytes: usize,
    ) -> Result<(Shader, Bindings)> {
        let mut shader = shader.file(wgsl!("weights/part"));
        let mut all = Vec::new();
        for (name, Operand { ty, part, .. }) in NAMES.into_iter().zip(operands) {
            shader = shader.file_as(name, wgsl!("weights/matrix"));
            all.push(Weights { name, ty: *ty, part });
        }
        self.unpacking(shader, &all, spare_bytes)
    }
}
