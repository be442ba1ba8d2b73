//! The ops that carry a state from token to token.

use bytemuck::{Pod, Zeroable};
use kvern_formats::HeadSharing;
use kvern_ops::{CacheId, Convolve, Error, GatedDeltaNet, GatedLinearAttn, Region, Result};

use super::rows::activation_code;
use super::{MOST_BLOCKS, Step, limit};
use crate::kernel::Kernel;
use crate::tables::Table;

const WARPS: usize = 4;
const GLA_WARPS: usize = 8;
/// The tokens in a kernel's ring in shared memory.
const STAGED_TOKENS: usize = 3 * 16;
const CONVOLVED_TOKENS: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct States {
    start: u64,
    recurrences: u64,
    len: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ConvolveParameters {
    states: States,
    input: u64,
    taps: u64,
    output: u64,
    width: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Gla {
    states: States,
    /// Queries, keys, values, gates and the output.
    buffers: [u64; 5],
    scale: f32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Delta {
    states: States,
    /// The input, alphas and betas.
    inputs: [u64; 3],
    rates: u64,
    output: u64,
    key_heads: u32,
    has_tiled_heads: u32,
    epsilon: f32,
    padding: u32,
}

/// Refuses a shape that the kernels with a square state do not take.
pub(super) fn check_heads(heads: usize, head_size: usize) -> Result<()> {
    if !matches!(head_size, 64 | 128) {
        return Err(Error::Unsupported(format!(
            "the CUDA kernels take heads of 64 or 128, not {head_size}"
        )));
    }
    limit("heads", heads, MOST_BLOCKS)
}

impl Step<'_> {
    pub(super) fn states(&self, id: CacheId) -> Result<States> {
        Ok(States {
            start: self.memory.cache(id)?.address(Region::Slots),
            recurrences: self.table(Table::Recurrences),
            len: self.program.state_len(id) as u64,
        })
    }

    pub(super) fn convolve(&mut self, op: &Convolve) -> Result<()> {
        let width = self.width(op.input);
        let parameters = ConvolveParameters {
            states: self.states(op.state)?,
            input: self.buffer(op.input),
            taps: self.floats(&op.taps),
            output: self.buffer(op.output),
            width: width as u32,
            padding: 0,
        };
        let kernel = Kernel::new("convolve", WARPS)
            .with("taps", op.taps.len() / width)
            .with("dilation", op.dilation)
            .with("activation", activation_code(op.activation));
        let grid = [
            width.div_ceil(kernel.threads),
            self.shape.longest_recurrence.div_ceil(CONVOLVED_TOKENS * op.dilation) * op.dilation,
            self.shape.recurrences,
        ];
        self.push(kernel.launch(grid, 0, parameters));
        Ok(())
    }

    pub(super) fn gla(&mut self, op: &GatedLinearAttn) -> Result<()> {
        let buffers = [op.query, op.key, op.value, op.gate, op.output].map(|id| self.buffer(id));
        let parameters =
            Gla { states: self.states(op.state)?, buffers, scale: op.scale, padding: 0 };
        let (module, strip) = if op.head_size == 64 { ("gla_64", 64) } else { ("gla_128", 32) };
        let has_short_spans = self.shape.has_short_spans();
        let shared_bytes = if has_short_spans {
            4 * GLA_WARPS * strip
        } else {
            4 * STAGED_TOKENS * (3 * op.head_size + strip)
        };
        let kernel = Kernel::new(module, GLA_WARPS).with("has_short_spans", has_short_spans);
        self.push(kernel.launch(
            [op.head_size / strip, op.heads, self.shape.recurrences],
            shared_bytes,
            parameters,
        ));
        Ok(())
    }

    pub(super) fn delta_net(&mut self, op: &GatedDeltaNet) -> Result<()> {
        const STRIP: usize = 32;
        const FACTORS: usize = 8;
        let parameters = Delta {
            states: self.states(op.state)?,
            inputs: [op.input, op.alpha, op.beta].map(|id| self.buffer(id)),
            rates: self.floats(&op.rates),
            output: self.buffer(op.output),
            key_heads: op.key_heads as u32,
            has_tiled_heads: (op.sharing == HeadSharing::Tiled).into(),
            epsilon: GatedDeltaNet::EPSILON,
            padding: 0,
        };
        let kernel = Kernel::new(if op.head_size == 64 { "delta_64" } else { "delta_128" }, WARPS);
        let grid = [op.head_size / STRIP, op.heads(), self.shape.recurrences];
        self.push(kernel.launch(
            grid,
            4 * STAGED_TOKENS * (2 * op.head_size + STRIP + FACTORS),
            parameters,
        ));
        Ok(())
    }
}
