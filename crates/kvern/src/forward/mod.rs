//! The one forward pass: a model's description, turned into a program.

mod builder;
mod liveness;
mod mixers;
#[cfg(test)]
mod tests;

use kvern_model::{Mixer, Model};
use kvern_ops::{BufferId, CacheId, Embed, Limits, Op, Program, Project, Rows, TopK};

use self::builder::Builder;
use crate::error::require;
use crate::logits::shortlist_len;
use crate::options::MAX_CHECKPOINTS;
use crate::{Error, Result, SessionOptions};

/// A model's program, with the landmarks that the engine needs in it.
pub(crate) struct Forward {
    pub program: Program,
    /// `[outputs, vocabulary]`
    pub logits: BufferId,
    /// Each output's likeliest tokens, from the program's last op, which only an engine runs.
    pub shortlists: BufferId,
    /// The first op of each layer, and last that of the output projection.
    pub layer_starts: Vec<usize>,
    /// The largest cache of each layer.
    pub layer_caches: Vec<CacheId>,
    /// The ops from here on change no cache, so a step that wants no logits stops here.
    pub cache_ops_end: usize,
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
        let limits = Limits::new(step_tokens, step_outputs.min(step_tokens));
        let plain = Self::build(model, options, Builder::with_own_buffers(limits))?;
        let assignment =
            liveness::assign_buffers(&plain.program, &[plain.logits, plain.shortlists]);
        Self::build(model, options, Builder::with_shared_buffers(limits, assignment)?)
    }

    fn build(model: &Model, options: &SessionOptions, mut builder: Builder) -> Result<Self> {
        let mut stream = builder.emit(model.width, |output| {
            Embed::new(model.embedding.clone(), output).with_scale(model.embedding_scale)
        })?;
        let mut layer_starts = Vec::new();
        let mut layer_caches = Vec::new();
        for (index, layer) in model.layers.iter().enumerate() {
            layer_starts.push(builder.program.ops().len());
            layer_caches.push(match &layer.mixer {
                Mixer::Attention(block) => builder.attention(block, options, stream)?,
                Mixer::DeltaNet(block) => builder.delta_net(block, stream)?,
                Mixer::TimeMix(block) => builder.time_mix(block, stream)?,
                _ => {
                    return Err(Error::Invalid(format!(
                        "layer {index} is of a kind that this engine lacks"
                    )));
                }
            });
            // Past the last mixer no token affects another, so only the wanted ones go on.
            if index + 1 == model.layers.len() {
                builder.rows = Rows::Outputs;
                stream =
                    builder.emit(model.width, |output| Op::SelectRows { input: stream, output })?;
            }
            builder.feed_forward(&layer.feed_forward, stream)?;
        }

        layer_starts.push(builder.program.ops().len());
        let logits = builder.emit(model.vocab_size, |logits| {
            Project::new(stream, [(model.output.clone(), logits)])
                .with_norm(model.output_norm.clone())
        })?;
        let count = shortlist_len(model.vocab_size);
        let shortlists =
            builder.emit(TopK::output_width(count), |output| TopK::new(logits, count, output))?;
        let program = builder.program;
        let changes_cache = |op: &Op| op.cache().is_some() && !matches!(op, Op::Attend(_));
        let cache_ops_end =
            program.ops().iter().rposition(changes_cache).map_or(0, |index| index + 1);
        Ok(Self { program, logits, shortlists, layer_starts, layer_caches, cache_ops_end })
    }
}
