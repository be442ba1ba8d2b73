//! Several residual streams: how a block reads them and adds to them, and the n-grams that they gain.

use kvern_formats::Activation::{Identity, Silu};
use kvern_formats::Norm;
use kvern_model::{NgramBlock, StreamGate};
use kvern_ops::{
    BufferId, Convolve, Elementwise, EmbedNgrams, Normalize, Project, StreamAction, Streams, Target,
};

use super::builder::{Builder, Residual};
use crate::Result;

impl Builder {
    /// Begins a block. With no gate there is one stream, which the block reads as it is.
    pub(super) fn enter(
        &mut self,
        gate: Option<&StreamGate>,
        stream: BufferId,
    ) -> Result<Residual> {
        let Some(StreamGate { count, norm, down, up, inject, .. }) = gate else {
            return Ok(stream.into());
        };
        let normed = self.emit(down.cols(), |output| {
            Normalize::new(stream, norm.clone(), output).with_runs(*count)
        })?;
        let narrow = self.value(down.rows())?;
        let mut targets = vec![Target::new(down.clone(), narrow)];
        let mut streams = None;
        if let Some(inject) = inject {
            let weights = self.value(inject.rows())?;
            targets.push(Target::new(inject.clone(), weights));
            streams = Some([stream, weights]);
        }
        self.push(Project::new(normed, targets))?;
        let bent = self.emit(down.rows(), |output| Elementwise::new(narrow, Silu, output))?;
        let gates = self.project(&up.clone().into(), bent)?;
        let input = self.emit(up.rows() / count, |row| {
            Streams::new(StreamAction::Read, [normed, gates, row])
        })?;
        Ok(Residual { input, streams })
    }

    /// Returns the streams, which have moved.
    pub(super) fn add_ngrams(&mut self, block: &NgramBlock, stream: BufferId) -> Result<BufferId> {
        let NgramBlock { table, norms: [key_norm, stream_norm, last_norm], convolution, .. } =
            block;
        let (all, width) = (block.key.rows(), block.value.rows());
        let history = self.program.add_state(table.history_len());
        let rows =
            self.emit(table.width(), |output| EmbedNgrams::new(table.clone(), history, output))?;
        let key = self.value(all)?;
        let value = self.value(width)?;
        self.push(Project::new(rows, [(block.key.clone(), key), (block.value.clone(), value)]))?;

        let normalize = |input, norm: &Norm, output| {
            Normalize::new(input, norm.clone(), output).with_runs(all / width)
        };
        let key = self.emit(all, |output| normalize(key, key_norm, output))?;
        // It holds the normalised streams at first.
        let gated = self.emit(all, |output| normalize(stream, stream_norm, output))?;
        self.push(Streams::new(StreamAction::Spread, [gated, key, value]))?;

        let normed = self.emit(all, |output| normalize(gated, last_norm, output))?;
        let dilation = table.history_len() + 1;
        let recent = self.program.add_state(convolution.len().saturating_sub(all) * dilation);
        let convolved = self.emit(all, |output| {
            Convolve::new(normed, convolution.clone(), recent, output)
                .with_dilation(dilation)
                .with_activation(Silu)
        })?;
        let add = |a, b, output| Elementwise::new(a, Identity, output).with_addend(b);
        let gained = self.emit(all, |output| add(gated, convolved, output))?;
        self.emit(all, |output| add(gained, stream, output))
    }
}
