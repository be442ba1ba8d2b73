//! The blocks in which each token stands alone.

use kvern_formats::Activation::{Gelu, Identity};
use kvern_model::{FeedForward, LayerInput, ParallelExperts};
use kvern_ops::{BufferId, Elementwise, Experts, GatedProject, Normalize};

use super::builder::Builder;
use crate::error::require;
use crate::{Error, Result};

impl Builder {
    pub(super) fn feed_forward(&mut self, block: &FeedForward, stream: BufferId) -> Result<()> {
        if let Some(mixture) = &block.experts {
            require!(block.post_norm.is_none(), "a mixture of experts cannot end in a norm");
            return self.push(Experts::new(stream, block.norm.clone(), mixture.clone()));
        }
        let hidden = self.emit(block.gate.rows(), |output| {
            GatedProject::new(stream, block.gate.clone(), block.up.clone(), output)
                .with_norm(block.norm.clone())
                .with_activation(block.activation)
        })?;
        let down = block.down.clone().into();
        let Some(experts) = &block.parallel_experts else {
            return self.add_to_stream(&down, hidden, block.post_norm.as_ref(), stream);
        };
        let post_norm = block.post_norm.clone();
        let post_norm = post_norm.ok_or_else(|| {
            Error::Invalid("experts beside a dense block need a last norm".into())
        })?;
        let dense = self.project(&down, hidden)?;
        let sum = self.add_parallel_experts(experts, dense, stream)?;
        self.push(Normalize::new(sum, post_norm, stream).accumulating())
    }

    /// The sum of the dense block's result and the experts', each after its norm.
    fn add_parallel_experts(
        &mut self,
        ParallelExperts { norm, mixture, result_norms: [dense_norm, experts_norm], .. }: &ParallelExperts,
        dense: BufferId,
        stream: BufferId,
    ) -> Result<BufferId> {
        let width = mixture.width();
        let sum = self.emit(width, |output| Normalize::new(dense, dense_norm.clone(), output))?;
        // The op adds to what it reads. So it gets a copy of the stream, which is then taken off again.
        let copy = self.emit(width, |output| Elementwise::new(stream, Identity, output))?;
        self.push(Experts::new(copy, norm.clone(), mixture.clone()))?;
        let result = self.emit(width, |output| {
            Elementwise::new(stream, Identity, output).with_scale(-1.0).with_addend(copy)
        })?;
        self.push(Normalize::new(result, experts_norm.clone(), sum).accumulating())?;
        Ok(sum)
    }

    /// `values` are the layer's own of the second embedding.
    pub(super) fn layer_input(
        &mut self,
        block: &LayerInput,
        values: BufferId,
        stream: BufferId,
    ) -> Result<()> {
        let gate = self.project(&block.gate.clone().into(), stream)?;
        let gated = self.emit(block.gate.rows(), |output| {
            Elementwise::new(gate, Gelu, output).with_factor(values)
        })?;
        self.add_to_stream(&block.output.clone().into(), gated, Some(&block.post_norm), stream)
    }
}
