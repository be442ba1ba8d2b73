//! A model's MTP block, after the rest of its program.
//!
//! Every step runs it as far as its keys and values, from the model's hidden states. A draft's passes
//! run it alone and whole: the first from the hidden state that the last step kept, and each later one
//! from what the pass before has left in that one's place.

use std::ops::Range;

use kvern_formats::Activation::Identity;
use kvern_formats::Norm;
use kvern_model::{Mixer, Model, MtpBlock};
use kvern_ops::{
    BufferId, Columns, Convolve, Elementwise, Embed, Normalize, Op, Project, Rows, TopK,
};

use super::builder::Builder;
use crate::logits::shortlist_len;
use crate::{Error, Result, SessionOptions};

/// The ops of a draft's passes.
#[derive(Clone)]
pub(crate) struct MtpOps {
    pub first_pass: Range<usize>,
    pub later_passes: Range<usize>,
}

impl Builder {
    /// `stream` has every token's, after the model's last layer. The block's logits and their shortlists
    /// take the place of the model's, which nobody needs by then.
    pub(super) fn mtp(
        &mut self,
        model: &Model,
        block: &MtpBlock,
        options: &SessionOptions,
        stream: BufferId,
        [logits, shortlists]: [BufferId; 2],
    ) -> Result<MtpOps> {
        self.rows = Rows::Tokens;
        let width = block.hidden_projection.cols();
        let hidden = self.value(width)?;
        self.hand_on(stream, &model.output_norm, hidden)?;

        let first = self.program.ops().len();
        let state = self.program.add_state(width);
        let shift = [vec![1.0; width], vec![0.0; width]].concat();
        let previous =
            self.emit(width, |output| Convolve::new(hidden, shift.into(), state, output))?;
        let later = self.program.ops().len();

        let mut stream = self.join(model, block, previous)?;
        let (layer, types) = (&block.layer, [options.key_type, options.value_type]);
        let Mixer::Attention(attention) = &layer.mixer else {
            return Err(Error::Invalid("an MTP block must have attention".into()));
        };
        let residual = self.enter(layer.gates.as_ref().map(|[first, _]| first), stream)?;
        self.attention(attention, None, types, residual)?;
        stream = self.after_mixer(layer, false, None, stream)?;
        let norm = block.output_norm.as_ref().unwrap_or(&model.output_norm);
        self.hand_on(stream, norm, previous)?;

        self.rows = Rows::Outputs;
        let wanted = self.emit(width, |output| Op::SelectRows { input: stream, output })?;
        let joined = self.enter(block.output_gate.as_ref(), wanted)?.input;
        let output = block.output.as_ref().unwrap_or(&model.output).clone();
        self.push(
            Project::new(joined, [(output, logits)]).with_norm(norm.clone().unless_neutral()),
        )?;
        self.push(TopK::new(logits, shortlist_len(model.vocab_size), shortlists))?;
        let end = self.program.ops().len();
        Ok(MtpOps { first_pass: first..end, later_passes: later..end })
    }

    /// The hidden state that the next position reads.
    fn hand_on(&mut self, stream: BufferId, norm: &Norm, hidden: BufferId) -> Result<()> {
        match norm.clone().unless_neutral() {
            Some(norm) => self.push(Normalize::new(stream, norm, hidden)),
            None => self.push(Elementwise::new(stream, Identity, hidden)),
        }
    }

    /// The block's residual streams as they start.
    fn join(&mut self, model: &Model, block: &MtpBlock, previous: BufferId) -> Result<BufferId> {
        let (width, all) = (model.width, block.hidden_projection.cols());
        let table = block.embedding.as_ref().unwrap_or(&model.embedding);
        let embedded = self.emit(width, |output| Embed::new(table.clone(), output))?;
        let mut stream = self.emit(width, |output| {
            Project::new(embedded, [(block.embedding_projection.clone(), output)])
                .with_norm(block.embedding_norm.clone())
        })?;
        if all > width {
            let copies = Columns::range(0, width).repeated(all / width);
            stream = self.emit(all, |output| {
                Elementwise::new(stream, Identity, output).with_columns(copies)
            })?;
        }
        let normed = self.emit(all, |output| {
            Normalize::new(previous, block.hidden_norm.clone(), output).with_runs(all / width)
        })?;
        self.add_to_stream(&block.hidden_projection.clone().into(), normed, None, stream)?;
        Ok(stream)
    }
}
