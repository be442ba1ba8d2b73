//! The recurrent blocks, in which tokens see earlier ones through a state. Each returns the cache
//! that holds most of its memory.

use kvern_formats::Activation::{Complement, Decay, Identity, Sigmoid, Silu, Tanh};
use kvern_formats::Matrix;
use kvern_model::{DeltaNet, Linear, ShortConv, TimeMix};
use kvern_ops::{
    BufferId, CacheId, Columns, Convolve, Elementwise, GatedDeltaNet, GatedLinearAttn, Normalize,
    Project, Target,
};

use super::builder::{Builder, Residual, target};
use crate::Result;

impl Builder {
    pub(super) fn short_conv(&mut self, block: &ShortConv, stream: BufferId) -> Result<CacheId> {
        let width = block.input.rows();
        let input = self.value(width)?;
        let before = self.value(width)?;
        let after = self.value(width)?;
        let targets = [(&block.before, before), (&block.after, after), (&block.input, input)];
        let targets = targets.map(|(matrix, output)| Target::new(matrix.clone(), output));
        self.push(Project::new(stream, targets).with_norm(block.norm.clone()))?;

        let gated = self
            .emit(width, |output| Elementwise::new(input, Identity, output).with_factor(before))?;
        let recent = self.program.add_state(block.convolution.len().saturating_sub(width));
        let convolved = self.emit(width, |output| {
            Convolve::new(gated, block.convolution.clone(), recent, output)
        })?;
        let result = self.emit(width, |output| {
            Elementwise::new(convolved, Identity, output).with_factor(after)
        })?;
        self.add_to_stream(&block.output.clone().into(), result, None, stream)?;
        Ok(recent)
    }

    pub(super) fn delta_net(&mut self, block: &DeltaNet, residual: Residual) -> Result<CacheId> {
        let channels = block.input.rows();
        let inner = block.gate.rows();
        let heads = block.rates.len();
        let input = self.value(channels)?;
        let gate = self.value(inner)?;
        let alpha = self.value(heads)?;
        let beta = self.value(heads)?;
        let plain = |matrix: &Matrix, output| Target::new(matrix.clone(), output);
        let targets = [
            plain(&block.input, input),
            plain(&block.gate, gate),
            target(&block.alpha, alpha),
            plain(&block.beta, beta),
        ];
        self.push(Project::new(residual.input, targets).with_norm(block.norm.unless_neutral()))?;

        let recent = self.program.add_state(block.convolution.len().saturating_sub(channels));
        let convolved = self.emit(channels, |output| {
            Convolve::new(input, block.convolution.clone(), recent, output).with_activation(Silu)
        })?;
        let state = self.program.add_state(inner.saturating_mul(block.head_size));
        let recalled = self.emit(inner, |output| {
            let shape = [block.key_heads, block.head_size];
            GatedDeltaNet::new([convolved, alpha, beta], block.rates.clone(), shape, state, output)
                .with_sharing(block.sharing)
        })?;
        let normed =
            self.emit(inner, |output| Normalize::new(recalled, block.head_norm.clone(), output))?;
        let gated = self.emit(inner, |output| {
            Elementwise::new(gate, block.gate_activation, output).with_factor(normed)
        })?;
        self.add_to_stream(&block.output.clone().into(), gated, None, residual)?;
        Ok(state)
    }

    pub(super) fn time_mix(&mut self, block: &TimeMix, stream: BufferId) -> Result<CacheId> {
        let width = block.output.cols();
        let size = block.head_size;
        let linears = [
            &block.decay_down.clone().into(),
            &block.key,
            &block.value,
            &block.query,
            &block.gate.clone().into(),
        ];
        let [low_decay, shared_key, shared_value, query, gate] =
            self.blended_products(block, linears, stream)?;

        let bent =
            self.emit(block.decay_down.rows(), |output| Elementwise::new(low_decay, Tanh, output))?;
        let exponent = self.project(&block.decay_up, bent)?;
        let decay = self.emit(width, |output| Elementwise::new(exponent, Decay, output))?;
        let forgotten = self.emit(width, |output| Elementwise::new(decay, Complement, output))?;
        let for_each_head = Columns::runs(0, size, size).repeated(width / block.key.matrix.rows());
        let spread =
            |shared, output| Elementwise::new(shared, Identity, output).with_columns(for_each_head);
        let key = self.emit(width, |output| spread(shared_key, output).with_factor(forgotten))?;
        let value = self.emit(width, |output| spread(shared_value, output))?;

        let state = self.program.add_state(width.saturating_mul(size));
        let shape = [width.checked_div(size).unwrap_or(0), size];
        let recalled = self.emit(width, |output| {
            GatedLinearAttn::new([query, key, value, decay], shape, state, output)
        })?;
        let gated = self
            .emit(width, |output| Elementwise::new(gate, Sigmoid, output).with_factor(recalled))?;
        self.add_to_stream(&block.output.clone().into(), gated, None, stream)?;
        Ok(state)
    }

    /// The five products of a [`TimeMix`], each of its own blend of a token and the one before.
    fn blended_products(
        &mut self,
        block: &TimeMix,
        linears: [&Linear; 5],
        stream: BufferId,
    ) -> Result<[BufferId; 5]> {
        let width = block.first_shares.len();
        let normed =
            self.emit(width, |output| Normalize::new(stream, block.norm.clone(), output))?;
        // `shares * previous + (own - shares) * token`
        let mut shift = |shares: &[f32], own: f32| {
            let taps = shares.iter().copied().chain(shares.iter().map(|share| own - share));
            let previous = self.program.add_state(width);
            self.emit(width, |output| Convolve::new(normed, taps.collect(), previous, output))
        };
        let change = shift(&vec![1.0; width], 0.0)?;
        let first_blend = shift(&block.first_shares, 1.0)?;
        let low = self.project(&block.shares_down.clone().into(), first_blend)?;

        let mut products = [stream; 5];
        for (index, up) in block.shares_up.iter().enumerate() {
            let rank = up.matrix.cols();
            let bent = self.emit(rank, |output| {
                Elementwise::new(low, Tanh, output).with_columns(Columns::range(index * rank, rank))
            })?;
            let shares = self.project(up, bent)?;
            let blend = self.emit(width, |output| {
                Elementwise::new(shares, Identity, output).with_factor(change).with_addend(normed)
            })?;
            products[index] = self.project(linears[index], blend)?;
        }
        Ok(products)
    }
}
