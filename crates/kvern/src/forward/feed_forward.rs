//! The blocks in which each token stands alone.

use kvern_formats::Activation::Gelu;
use kvern_formats::{Mixture, Norm};
use kvern_model::{FeedForward, LayerInput, ParallelExperts};
use kvern_ops::{BufferId, Elementwise, Experts, GatedProject, Normalize, StreamAction, Streams};

use super::builder::{Builder, Residual};
use crate::error::require;
use crate::{Error, Result};

impl Builder {
    pub(super) fn feed_forward(&mut self, block: &FeedForward, residual: Residual) -> Result<()> {
        let stream = residual.input;
        if let Some(mixture) = &block.experts {
            require!(block.post_norm.is_none(), "a mixture of experts cannot end in a norm");
            let Some([streams, gates]) = residual.streams else {
                return self.push(Experts::new(stream, block.norm.clone(), mixture.clone()));
            };
            let result = self.experts_alone(&block.norm, mixture, stream)?;
            return self.push(Streams::new(StreamAction::Add, [streams, gates, result]));
        }
        let hidden = self.emit(block.gate.rows(), |output| {
            GatedProject::new(stream, block.gate.clone(), block.up.clone(), output)
                .with_norm(block.norm.clone())
                .with_activation(block.activation)
                .transient()
        })?;
        let down = block.down.clone().into();
        let Some(experts) = &block.parallel_experts else {
            return self.add_to_stream(&down, hidden, block.post_norm.as_ref(), residual);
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
        let result = self.experts_alone(norm, mixture, stream)?;
        self.push(Normalize::new(result, experts_norm.clone(), sum).accumulating())?;
        Ok(sum)
    }

    /// A mixture's result, where it is not simply added to its input.
    fn experts_alone(
        &mut self,
        norm: &Norm,
        mixture: &Mixture,
        input: BufferId,
    ) -> Result<BufferId> {
        self.emit(mixture.width(), |output| {
            Experts::new(input, norm.clone(), mixture.clone()).with_output(output)
        })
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
