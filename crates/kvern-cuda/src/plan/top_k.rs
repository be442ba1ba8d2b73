//! The likeliest tokens of each output.

use bytemuck::{Pod, Zeroable};
use kvern_ops::{Program, Result, TopK};

use super::{MOST_BLOCKS, Needs, Step};
use crate::kernel::{Kernel, WARP};

const THREADS: usize = 1024;
/// The part of a row that a block reads.
const SLICE_COLUMNS: usize = 16 * THREADS;
/// The kernel's `Slice` and `Shared`.
const SLICE_BYTES: usize = 4 * (THREADS + 2);
const SHARED_BYTES: usize = 8 * (THREADS + TopK::MAX_COUNT) + 2 * 4 * WARP + 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameters {
    input: u64,
    output: u64,
    slices: u64,
    counters: u64,
    width: u32,
    count: u32,
}

impl Needs {
    pub(super) fn add_top_k(&mut self, program: &Program, op: &TopK) -> Result<()> {
        let input = program.buffer(op.input)?;
        self.add_work([input.max_rows * input.width.div_ceil(SLICE_COLUMNS) * SLICE_BYTES]);
        Ok(())
    }
}

impl Step<'_> {
    pub(super) fn top_k(&mut self, op: &TopK) {
        let (rows, width) = (self.rows(op.input), self.width(op.input));
        let row_slices = width.div_ceil(SLICE_COLUMNS);
        let [slices] = self.work([rows * row_slices * SLICE_BYTES]);
        for first in (0..rows).step_by(MOST_BLOCKS) {
            let row_start = |id| self.buffer(id) + (4 * first * self.width(id)) as u64;
            let parameters = Parameters {
                input: row_start(op.input),
                output: row_start(op.output),
                slices,
                counters: self.memory.counters.address(),
                width: width as u32,
                count: op.count as u32,
            };
            let grid = [row_slices, MOST_BLOCKS.min(rows - first), 1];
            self.push(Kernel::new("top_k", THREADS / WARP).launch(grid, SHARED_BYTES, parameters));
        }
    }
}
