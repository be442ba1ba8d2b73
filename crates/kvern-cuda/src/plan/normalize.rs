//! The norm. In a step of one token a small kernel costs its start and little else, so this one takes
//! on the ops around it where it can.

use bytemuck::{Pod, Zeroable};
use kvern_formats::Activation;
use kvern_ops::{Elementwise, Normalize, Op, Program, StreamAction, Streams};

use super::Step;
use crate::kernel::{Kernel, WARP};

const WARPS: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameters {
    input: u64,
    weights: u64,
    output: u64,
    row: u64,
    gates: u64,
    copy: u64,
    runs: u32,
    epsilon: f32,
    copy_scale: f32,
    padding: u32,
}

/// A norm, and the ops that share its kernel.
pub(super) struct NormChain<'a> {
    /// Before it: adds a row to the streams that it measures.
    add: Option<&'a Streams>,
    norm: &'a Normalize,
    /// After it: scales its output.
    copy: Option<&'a Elementwise>,
}

impl<'a> NormChain<'a> {
    pub fn alone(norm: &'a Normalize) -> Self {
        Self { add: None, norm, copy: None }
    }

    pub const OPS: usize = 2;

    /// If `ops` start with a norm and one of those.
    pub fn find(program: &Program, ops: &'a [Op]) -> Option<Self> {
        match ops {
            [Op::Streams(add), Op::Normalize(norm), ..] => {
                // Each stream has a block of its own, so none may write what another reads.
                let is_chain = add.action == StreamAction::Add
                    && norm.input == add.streams
                    && add.shape(program) == [norm.runs, norm.run_len()]
                    && ![add.row, add.gates].contains(&norm.output);
                is_chain.then_some(Self { add: Some(add), ..Self::alone(norm) })
            }
            [Op::Normalize(norm), Op::Elementwise(copy), ..] => {
                // The copy may replace the norm's input, since one thread has each value of both.
                let is_chain = copy.input == norm.output
                    && copy.activation == Activation::Identity
                    && copy.columns.is_none()
                    && copy.factor.or(copy.addend).is_none();
                is_chain.then_some(Self { copy: Some(copy), ..Self::alone(norm) })
            }
            _ => None,
        }
    }
}

impl Step<'_> {
    pub(super) fn normalize(&mut self, NormChain { add, norm, copy }: NormChain) {
        let length = norm.run_len();
        let runs = self.rows(norm.input) * self.width(norm.input) / length;
        let parameters = Parameters {
            input: self.buffer(norm.input),
            weights: self.floats(&norm.norm.weight),
            output: self.buffer(norm.output),
            row: add.map_or(0, |add| self.buffer(add.row)),
            gates: add.map_or(0, |add| self.buffer(add.gates)),
            copy: copy.map_or(0, |copy| self.buffer(copy.output)),
            runs: runs as u32,
            epsilon: norm.norm.epsilon,
            copy_scale: copy.map_or(1.0, |copy| copy.scale),
            padding: 0,
        };
        let run_warps = if length <= 256 { 1 } else { WARPS };
        let kernel = Kernel::new("normalize", WARPS)
            .with_blocks(if norm.accumulate || add.is_some() { 2 } else { 3 })
            .with("length", length)
            .with("weight_runs", norm.runs)
            .with("run_threads", WARP * run_warps)
            .with("accumulates", norm.accumulate)
            .with("adds_row", add.is_some())
            .with("makes_copy", copy.is_some());
        self.push(kernel.launch([runs.div_ceil(WARPS / run_warps), 1, 1], 4 * WARP, parameters));
    }
}
