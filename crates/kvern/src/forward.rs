//! The one forward pass: a model's description, turned into a program.

use std::collections::HashMap;

use kvern_formats::{CacheLayout, Matrix};
use kvern_model::{FeedForward, Model};
use kvern_ops::{
    Append, Attend, Attention, BufferId, Embed, GatedProject, Limits, Op, Program, Project, Rows,
};

use crate::error::require;
use crate::{Result, SessionOptions};

/// A model's program, with the landmarks that the engine needs in it.
pub(crate) struct Forward {
    pub program: Program,
    /// `[outputs, vocabulary]`
    pub logits: BufferId,
    /// The first op of each layer, and last that of the output projection.
    pub layer_starts: Vec<usize>,
    /// The ops from here on change no cache, so a step that wants no logits stops here.
    pub cache_ops_end: usize,
}

impl Forward {
    pub fn new(model: &Model, options: &SessionOptions) -> Result<Self> {
        let SessionOptions { step_tokens, step_outputs, .. } = *options;
        require!(step_tokens > 0, "a step must take at least one token");
        require!(step_outputs > 0, "a step must be able to give at least one output");
        let mut builder = Builder {
            program: Program::new(Limits::new(step_tokens, step_outputs.min(step_tokens))),
            buffers: HashMap::new(),
        };

        let mut rows = Rows::Tokens;
        let mut stream = builder.buffer(Role::Stream, rows, model.width)?;
        builder.program.push(Embed::new(model.embedding.clone(), stream))?;
        let mut layer_starts = Vec::new();
        for (index, layer) in model.layers.iter().enumerate() {
            layer_starts.push(builder.program.ops().len());
            builder.attention(&layer.attention, options, stream)?;
            // Past the last attention no token affects another, so only the wanted ones go on.
            if index + 1 == model.layers.len() {
                rows = Rows::Outputs;
                let selected = builder.buffer(Role::Stream, rows, model.width)?;
                builder.program.push(Op::SelectRows { input: stream, output: selected })?;
                stream = selected;
            }
            builder.feed_forward(&layer.feed_forward, rows, stream)?;
        }

        let Builder { mut program, .. } = builder;
        layer_starts.push(program.ops().len());
        let logits = program.add_buffer(rows, model.vocab_size)?;
        program.push(
            Project::new(stream, [(model.output.clone(), logits)])
                .with_norm(model.output_norm.clone()),
        )?;
        let last_append = program.ops().iter().rposition(|op| matches!(op, Op::Append(_)));
        let cache_ops_end = last_append.map_or(0, |index| index + 1);
        Ok(Self { program, logits, layer_starts, cache_ops_end })
    }
}

/// What a buffer is for. Layers of one shape take turns with the same buffers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Stream,
    Query,
    Key,
    Value,
    Attended,
    Hidden,
}

struct Builder {
    program: Program,
    /// By role, whether it has a row for every token, and width.
    buffers: HashMap<(Role, bool, usize), BufferId>,
}

impl Builder {
    fn buffer(&mut self, role: Role, rows: Rows, width: usize) -> Result<BufferId> {
        let key = (role, rows == Rows::Tokens, width);
        if !self.buffers.contains_key(&key) {
            let buffer = self.program.add_buffer(rows, width)?;
            self.buffers.insert(key, buffer);
        }
        Ok(self.buffers[&key])
    }

    fn attention(
        &mut self,
        block: &kvern_model::Attention,
        options: &SessionOptions,
        stream: BufferId,
    ) -> Result<()> {
        let query = self.buffer(Role::Query, Rows::Tokens, block.query.rows())?;
        let key = self.buffer(Role::Key, Rows::Tokens, block.key.rows())?;
        let value = self.buffer(Role::Value, Rows::Tokens, block.value.rows())?;
        let attended = self.buffer(Role::Attended, Rows::Tokens, block.output.cols())?;
        let SessionOptions { key_type, value_type, .. } = *options;
        let layout = CacheLayout::new(key_type, value_type, block.kv_heads, block.head_size)?;
        let cache = self.program.add_cache(layout);
        let attention = Attention::new([query, key, value], cache, block.heads);

        self.program.push(
            Project::new(
                stream,
                [
                    (block.query.clone(), query),
                    (block.key.clone(), key),
                    (block.value.clone(), value),
                ],
            )
            .with_norm(block.norm.clone()),
        )?;
        self.program.push(Append::new(attention.clone(), block.rope.clone()))?;
        self.program.push(Attend::new(attention, block.scale, attended))?;
        self.add_product(&block.output, attended, stream)
    }

    fn feed_forward(&mut self, block: &FeedForward, rows: Rows, stream: BufferId) -> Result<()> {
        let hidden = self.buffer(Role::Hidden, rows, block.gate.rows())?;
        self.program.push(
            GatedProject::new(stream, block.gate.clone(), block.up.clone(), hidden)
                .with_norm(block.norm.clone()),
        )?;
        self.add_product(&block.down, hidden, stream)
    }

    fn add_product(&mut self, matrix: &Matrix, input: BufferId, stream: BufferId) -> Result<()> {
        let targets = vec![(matrix.clone(), stream)];
        Ok(self.program.push(Project::new(input, targets).accumulating())?)
    }
}
