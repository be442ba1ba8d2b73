//! What comes before the layers, and after them.

use kvern_formats::Activation::{Identity, Tanh};
use kvern_formats::Norm;
use kvern_model::{LayerEmbedding, Model};
use kvern_ops::{BufferId, Columns, Elementwise, Embed, Normalize, Project};

use super::builder::Builder;
use crate::Result;

impl Builder {
    /// The residual stream as it starts.
    pub(super) fn embed(&mut self, model: &Model) -> Result<BufferId> {
        let mut stream = self.emit(model.width, |output| {
            Embed::new(model.embedding.clone(), output).with_scale(model.embedding_scale)
        })?;
        if let Some(norm) = &model.embedding_norm {
            stream =
                self.emit(model.width, |output| Normalize::new(stream, norm.clone(), output))?;
        }
        let Some(gate) = &model.output_gate else { return Ok(stream) };
        let copies = Columns::range(0, model.width).repeated(gate.count);
        self.emit(gate.count * model.width, |output| {
            Elementwise::new(stream, Identity, output).with_columns(copies)
        })
    }

    /// Each token's values for all the layers.
    pub(super) fn embed_for_layers(
        &mut self,
        embedding: &LayerEmbedding,
        stream: BufferId,
    ) -> Result<BufferId> {
        let values = self.emit(embedding.table.cols(), |output| {
            Embed::new(embedding.table.clone(), output).with_scale(embedding.scale)
        })?;
        let projected = self.project(&embedding.projection.clone().into(), stream)?;
        self.push(Normalize::new(projected, embedding.norm.clone(), values).accumulating())?;
        Ok(values)
    }

    pub(super) fn logits(&mut self, model: &Model, stream: BufferId) -> Result<BufferId> {
        let mut norm = model.output_norm.clone();
        if let Some(cap) = model.logit_cap {
            // The division by the cap goes into the norm's weights.
            let weights = Vec::from_iter(norm.weight.iter().map(|weight| weight / cap));
            norm = Norm::new(weights, norm.epsilon);
        }
        let logits = self.emit(model.vocab_size, |logits| {
            Project::new(stream, [(model.output.clone(), logits)]).with_norm(norm.unless_neutral())
        })?;
        match model.logit_cap {
            Some(cap) => self.emit(model.vocab_size, |output| {
                Elementwise::new(logits, Tanh, output).with_scale(cap)
            }),
            None => Ok(logits),
        }
    }
}
