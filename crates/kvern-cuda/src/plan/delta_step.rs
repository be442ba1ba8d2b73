//! Four ops of a delta net layer in one kernel, for steps with few tokens of each sequence.

use bytemuck::{Pod, Zeroable};
use kvern_formats::HeadSharing;
use kvern_ops::{Convolve, Elementwise, GatedDeltaNet, Normalize, Op, Result};

use super::Step;
use super::recurrent::States;
use super::rows::activation_code;
use crate::kernel::{Kernel, WARP};

/// The kernel's `Shared` and `Token`, which are mostly rows of the widest head.
const SHARED_BYTES: usize = 4 * 33 * 128;
const TOKEN_BYTES: usize = 4 * (5 * 128 + 8);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Parameters {
    recent: States,
    states: States,
    /// The convolution's input, alphas, betas and gates.
    inputs: [u64; 4],
    /// The taps, the rates and the norm's weights.
    constants: [u64; 3],
    /// Each op's.
    outputs: [u64; 4],
    key_heads: u32,
    has_tiled_heads: u32,
    epsilon: f32,
    norm_epsilon: f32,
    whole_spans: u32,
    padding: u32,
}

/// Ops that each feed the next.
pub(super) struct DeltaStep<'a> {
    convolve: &'a Convolve,
    delta: &'a GatedDeltaNet,
    normalize: &'a Normalize,
    gate: &'a Elementwise,
}

impl<'a> DeltaStep<'a> {
    pub const OPS: usize = 4;

    /// If `ops` start with such a chain.
    pub fn find(ops: &'a [Op]) -> Option<Self> {
        let [
            Op::Convolve(convolve),
            Op::GatedDeltaNet(delta),
            Op::Normalize(normalize),
            Op::Elementwise(gate),
            ..,
        ] = ops
        else {
            return None;
        };
        let is_chain = delta.input == convolve.output
            && normalize.input == delta.output
            && gate.factor == Some(normalize.output);
        let is_plain = normalize.norm.weight.len() == delta.head_size
            && normalize.runs == 1
            && convolve.dilation == 1
            && !normalize.accumulate
            && gate.scale == 1.0
            && gate.columns.is_none()
            && gate.addend.is_none();
        // One block writes while another still reads. Of the outputs, only those that hold a head's
        // results may share a buffer, since one thread writes a value of each, in order.
        let inputs = [convolve.input, delta.alpha, delta.beta, gate.input];
        let results = [delta.output, normalize.output, gate.output];
        let are_apart = !results.contains(&convolve.output)
            && !inputs.iter().any(|id| results.contains(id) || *id == convolve.output);
        (is_chain && is_plain && are_apart).then_some(Self { convolve, delta, normalize, gate })
    }
}

impl Step<'_> {
    pub(super) fn delta_step(&mut self, ops: &DeltaStep) -> Result<()> {
        let DeltaStep { convolve, delta, normalize, gate } = ops;
        let parameters = Parameters {
            recent: self.states(convolve.state)?,
            states: self.states(delta.state)?,
            inputs: [convolve.input, delta.alpha, delta.beta, gate.input].map(|id| self.buffer(id)),
            constants: [&convolve.taps, &delta.rates, &normalize.norm.weight]
                .map(|values| self.floats(values)),
            outputs: [convolve.output, delta.output, normalize.output, gate.output]
                .map(|id| self.buffer(id)),
            key_heads: delta.key_heads as u32,
            has_tiled_heads: (delta.sharing == HeadSharing::Tiled).into(),
            epsilon: GatedDeltaNet::EPSILON,
            norm_epsilon: normalize.norm.epsilon,
            whole_spans: self.shape.whole_recurrences as u32,
            padding: 0,
        };
        let kernel = Kernel::new("delta_step", 4 * delta.head_size / WARP)
            .with_blocks(2)
            .with("size", delta.head_size)
            .with("taps", convolve.taps.len() / self.width(convolve.input))
            .with("activation", activation_code(convolve.activation))
            .with("gate_activation", activation_code(gate.activation));
        self.push(kernel.launch(
            [delta.heads(), self.shape.recurrences, 1],
            SHARED_BYTES + self.shape.longest_recurrence * TOKEN_BYTES,
            parameters,
        ));
        Ok(())
    }
}
