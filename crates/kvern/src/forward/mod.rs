//! The one forward pass: a model's description, turned into a program.

mod attention;
mod builder;
mod ends;
mod feed_forward;
mod liveness;
mod mtp;
mod recurrent;
mod streams;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use kvern_formats::Activation::Identity;
use kvern_model::{Layer, Mixer, Model};
use kvern_ops::{Batch, BufferId, CacheId, Columns, Elementwise, Limits, Op, Program, Rows, TopK};

use self::builder::Builder;
pub(crate) use self::mtp::MtpOps;
use crate::error::require;
use crate::logits::shortlist_len;
use crate::options::MAX_CHECKPOINTS;
use crate::{Error, Result, SessionOptions};

/// A model's program, with the landmarks that the engine needs in it.
pub(crate) struct Forward {
    pub program: Program,
    /// `[outputs, width]`: the last hidden states, before the output's norm.
    pub hidden: BufferId,
    /// How many ops give them.
    pub hidden_ops_end: usize,
    /// `[outputs, vocabulary]`
    pub logits: BufferId,
    /// Each output's likeliest tokens, from an op that only an engine runs.
    pub shortlists: BufferId,
    /// How many ops come before that one.
    pub logit_ops_end: usize,
    /// The first op of each layer, and last that of the output projection.
    pub layer_starts: Vec<usize>,
    /// The largest cache of each layer.
    pub layer_caches: Vec<CacheId>,
    /// The ops from here on change no cache, so a step that wants no logits stops here.
    pub cache_ops_end: usize,
    /// Where the model's MTP block is used.
    pub mtp: Option<MtpOps>,
    /// How many of the program's caches are the model's own. That block's follow.
    pub own_caches: usize,
    /// That of any draft model.
    pub draft: Option<Box<Forward>>,
}

impl Forward {
    pub fn new(model: &Model, options: &SessionOptions) -> Result<Self> {
        let SessionOptions { step_tokens, step_outputs, .. } = *options;
        require!(step_tokens > 0, "a step must take at least one token");
        require!(step_outputs > 0, "a step must be able to give at least one output");
        require!(
            options.checkpoints <= MAX_CHECKPOINTS,
            "a sequence keeps at most {MAX_CHECKPOINTS} checkpoints"
        );
        options.check_layer_types(model)?;
        options.drafts.check()?;
        let for_drafts = if options.drafts.are_on(model) { Batch::FEW_TOKENS } else { 0 };
        let limits = Limits::new(step_tokens, step_outputs.max(for_drafts).min(step_tokens));
        let plain = Self::build(model, options, Builder::with_own_buffers(limits))?;
        let assignment = liveness::assign_buffers(
            &plain.program,
            &[plain.hidden, plain.logits, plain.shortlists],
        );
        let shared =
            Self::build(model, options, Builder::with_shared_buffers(limits, assignment)?)?;
        let draft = options.draft_model().map(|(model, options)| Self::new(model, &options));
        Ok(Self { draft: draft.transpose()?.map(Box::new), ..shared })
    }

    /// The layer that an op belongs to. The embedding's is the first, and an MTP block's the output's.
    pub fn layer_of(&self, op: usize) -> usize {
        self.layer_starts.partition_point(|&start| start <= op).saturating_sub(1)
    }

    fn build(model: &Model, options: &SessionOptions, mut builder: Builder) -> Result<Self> {
        let mut stream = builder.embed(model)?;
        let layer_values = model.layer_embedding.as_ref();
        let layer_values =
            layer_values.map(|it| builder.embed_for_layers(it, stream)).transpose()?;
        let mut layer_starts = Vec::new();
        let mut layer_caches = Vec::new();
        // By layer, for the later ones that read its cache.
        let mut attentions = HashMap::new();
        for (index, layer) in model.layers.iter().enumerate() {
            layer_starts.push(builder.program.ops().len());
            if let Some(block) = &layer.ngrams {
                stream = builder.add_ngrams(block, stream)?;
            }
            let residual = builder.enter(layer.gates.as_ref().map(|[first, _]| first), stream)?;
            layer_caches.push(match &layer.mixer {
                Mixer::Attention(block) => {
                    let shared = block.cache_of_layer.and_then(|layer| attentions.get(&layer));
                    let types = options.types_of(index, block);
                    let attention = builder.attention(block, shared, types, residual)?;
                    attentions.entry(index).or_insert(attention).cache
                }
                Mixer::DeltaNet(block) => builder.delta_net(block, residual)?,
                Mixer::TimeMix(block) => builder.time_mix(block, stream)?,
                Mixer::ShortConv(block) => builder.short_conv(block, stream)?,
                _ => {
                    return Err(Error::Invalid(format!(
                        "layer {index} is of a kind that this engine lacks"
                    )));
                }
            });
            let selects_rows = index + 1 == model.layers.len() && !model.may_have_mtp();
            stream = builder.after_mixer(layer, selects_rows, layer_values, stream)?;
        }

        layer_starts.push(builder.program.ops().len());
        // An MTP block reads every token's stream. Which rows a product has decides its rounding, so
        // they go so far even without the block.
        let mut wanted = stream;
        if model.may_have_mtp() {
            builder.rows = Rows::Outputs;
            let width = builder.program.buffer(stream)?.width;
            wanted = builder.emit(width, |output| Op::SelectRows { input: stream, output })?;
        }
        let hidden = builder.enter(model.output_gate.as_ref(), wanted)?.input;
        let hidden_ops_end = builder.program.ops().len();
        let logits = builder.logits(model, hidden)?;
        let logit_ops_end = builder.program.ops().len();
        let count = shortlist_len(model.vocab_size);
        let shortlists =
            builder.emit(TopK::output_width(count), |output| TopK::new(logits, count, output))?;
        let own_caches = builder.program.caches().len();
        let block = model.mtp.as_ref().filter(|_| options.drafts.uses_mtp(model));
        let mtp =
            block.map(|block| builder.mtp(model, block, options, stream, [logits, shortlists]));
        let program = builder.program;
        let changes_cache = |op: &Op| op.cache().is_some() && !matches!(op, Op::Attend(_));
        let cache_ops_end =
            program.ops().iter().rposition(changes_cache).map_or(0, |index| index + 1);
        Ok(Self {
            program,
            hidden,
            hidden_ops_end,
            logits,
            shortlists,
            layer_starts,
            layer_caches,
            cache_ops_end,
            logit_ops_end,
            mtp: mtp.transpose()?,
            own_caches,
            draft: None,
        })
    }
}

impl Builder {
    /// The rest of a layer. Returns the stream, which may have moved.
    fn after_mixer(
        &mut self,
        layer: &Layer,
        selects_rows: bool,
        layer_values: Option<BufferId>,
        mut stream: BufferId,
    ) -> Result<BufferId> {
        let width = self.program.buffer(stream)?.width;
        let mut input = None;
        if let Some(block) = &layer.input {
            let no_values = || Error::Invalid("a layer reads an embedding that is missing".into());
            let all = layer_values.ok_or_else(no_values)?;
            let size = block.gate.rows();
            let own = self.emit(size, |output| {
                Elementwise::new(all, Identity, output)
                    .with_columns(Columns::range(block.offset, size))
            })?;
            input = Some((block, own));
        }
        // Past the last mixer no token affects another, so only the wanted ones go on.
        if selects_rows {
            self.rows = Rows::Outputs;
            stream = self.emit(width, |output| Op::SelectRows { input: stream, output })?;
            if let Some((block, own)) = &mut input {
                *own =
                    self.emit(block.gate.rows(), |output| Op::SelectRows { input: *own, output })?;
            }
        }
        let residual = self.enter(layer.gates.as_ref().map(|[_, second]| second), stream)?;
        self.feed_forward(&layer.feed_forward, residual)?;
        if let Some((block, own)) = input {
            self.layer_input(block, own, stream)?;
        }
        if layer.scale == 1.0 {
            return Ok(stream);
        }
        self.emit(width, |output| {
            Elementwise::new(stream, Identity, output).with_scale(layer.scale)
        })
    }
}
