//! The stacks of experts' matrices as the operands of kernels.

use std::sync::Arc;

use kvern_formats::{Matrix, WeightType};
use kvern_ops::{Error, Result};

use crate::plan::unpack::Weights;
use crate::plan::{Bindings, Planner};
use crate::shader::{Shader, wgsl};
use crate::units::mebibytes;
use crate::weights::{Part, RUN};

/// The size of a `Stack` of `experts/routes.wgsl`.
pub(super) const STACK_WORDS: usize = 7;

/// One matrix for each expert of a bank, on the device.
pub(super) struct Stack {
    pub ty: WeightType,
    /// Of one expert.
    pub rows: usize,
    pub columns: usize,
    /// Each has some whole experts, and takes a dispatch of its own.
    pub parts: Vec<Part>,
    /// Where its tables start among the op's facts.
    places: usize,
    biases: Option<usize>,
}

impl Stack {
    pub fn runs(&self) -> usize {
        self.columns.div_ceil(RUN)
    }
}

/// A part of a stack, under the name that it has in a shader.
#[derive(Clone, Copy)]
pub(super) struct StackPart<'a> {
    pub name: &'static str,
    pub stack: &'a Stack,
    pub part: &'a Part,
}

impl StackPart<'_> {
    /// Its `Stack` of `experts/routes.wgsl`.
    pub fn params(&self) -> [usize; STACK_WORDS] {
        let Self { stack, part, .. } = self;
        [
            part.matrices.start,
            part.matrices.end,
            stack.rows,
            stack.columns,
            part.row_bytes,
            stack.places,
            stack.biases.unwrap_or(0),
        ]
    }

    /// Its type and shape, for a profile.
    pub fn label(&self) -> String {
        format!(" {} {}x{}", self.stack.ty, self.stack.rows, self.stack.columns)
    }
}

impl Planner<'_, '_> {
    /// Places a stack, and adds its tables to `facts`, as `experts/facts.wgsl` reads them.
    pub(super) fn stack(
        &mut self,
        matrices: &[Matrix],
        bias: Option<&Arc<[f32]>>,
        facts: &mut Vec<f32>,
    ) -> Result<Stack> {
        let first = &matrices[0];
        let parts = (self.place)(matrices)?;
        if parts[0].rows.len() < first.rows() {
            return Err(Error::Unsupported(format!(
                "an expert's matrix of {} rows takes {}, and this GPU binds at most {} rows of it",
                first.rows(),
                mebibytes(first.data().len() as u64),
                parts[0].rows.len()
            )));
        }
        let places = facts.len();
        for (&start, matrix) in parts.iter().flat_map(|part| &part.starts).zip(matrices) {
            // Constants are only ever copied, so they can carry bits.
            facts.extend([f32::from_bits(start as u32), matrix.scale()]);
        }
        let biases = bias.map(|_| facts.len());
        facts.extend(bias.into_iter().flat_map(|bias| bias.iter()));
        Ok(Stack {
            ty: first.ty(),
            rows: first.rows(),
            columns: first.cols(),
            parts,
            places,
            biases,
        })
    }

    /// Adds the unpack routines of some parts to a shader, with the files that multiply by each,
    /// and gives their buffers. Grids may take `spare_bytes` of workgroup memory.
    pub(super) fn reading_stacks(
        &mut self,
        shader: Shader,
        files: impl Fn(WeightType) -> Vec<&'static str>,
        parts: &[StackPart],
        spare_bytes: usize,
    ) -> Result<(Shader, Bindings)> {
        let mut shader = shader.file(wgsl!("experts/facts"));
        let mut all = Vec::new();
        for &StackPart { name, stack, part } in parts {
            shader = shader
                .constant(format_args!("{name}_IS_PACKED"), part.is_packed())
                .constant(format_args!("{name}_HAS_BIAS"), stack.biases.is_some())
                .file_as(name, wgsl!("experts/stack"));
            shader = files(stack.ty).into_iter().fold(shader, |all, file| all.file_as(name, file));
            all.push(Weights { name, ty: stack.ty, part });
        }
        self.unpacking(shader, &all, spare_bytes)
    }
}
