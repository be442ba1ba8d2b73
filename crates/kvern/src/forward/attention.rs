//! The attention block.

use kvern_formats::Activation::{Identity, Sigmoid};
use kvern_formats::{BLOCK_TOKENS, CacheLayout, Norm, Rope};
use kvern_model::{Attention as Block, IndexerBlock, Linear};
use kvern_ops::{
    Append, Attend, Attention, BufferId, Columns, Convolve, Elementwise, Indexer, Normalize,
    Project, Rotate, Target,
};

use super::builder::{Builder, Residual, target};
use crate::error::require;
use crate::{CacheType, Result};

/// What the block's first product gives.
struct Projected {
    query: BufferId,
    /// The keys and the values, unless the block reads another's cache.
    stored: Option<[BufferId; 2]>,
    /// A gate's logits, and which of them scales each value of the result.
    gate: Option<(BufferId, Columns)>,
}

impl Builder {
    /// `shared` is what this returned for the layer whose cache the block reads, if it has none of
    /// its own.
    pub(super) fn attention(
        &mut self,
        block: &Block,
        shared: Option<&Attention>,
        types: [CacheType; 2],
        residual: Residual,
    ) -> Result<Attention> {
        require!(
            block.cache_of_layer.is_some() == shared.is_some(),
            "a layer can read only the cache of an earlier attention layer"
        );
        require!(
            block.temperature.is_none() || block.head_norms.is_none(),
            "attention cannot have both a temperature and head norms"
        );
        let inner = block.output.cols();
        let indexer = block.indexer.as_ref();
        let blocks = indexer.map(|it| self.choose_blocks(block, it, residual.input)).transpose()?;
        let Projected { query, stored, gate } = self.project_heads(block, residual.input)?;
        let attention = match (stored, shared) {
            (Some([key, value]), _) => self.store(block, types, [query, key, value])?,
            (None, shared) => {
                let mut attention = shared.expect("that was required").clone();
                attention.query = self.turn_queries(block, query)?;
                attention
            }
        };

        let mut result = self.emit(inner, |output| {
            Attend::new(attention.clone(), block.scale, output)
                .with_learned_logits(block.learned_logits.clone())
                .with_blocks(blocks)
        })?;
        if let Some((gate, columns)) = gate {
            result = self.emit(inner, |output| {
                Elementwise::new(gate, Sigmoid, output).with_columns(columns).with_factor(result)
            })?;
        }
        let mut output = Linear::from(block.output.clone());
        output.bias = block.output_bias.clone();
        self.add_to_stream(&output, result, block.post_norm.as_ref(), residual)?;
        Ok(attention)
    }

    /// Each token's list of the blocks that it attends to.
    fn choose_blocks(
        &mut self,
        block: &Block,
        indexer: &IndexerBlock,
        input: BufferId,
    ) -> Result<BufferId> {
        let (width, size) = (indexer.query.rows(), indexer.key.rows());
        let query = self.value(width)?;
        let key = self.value(size)?;
        let targets = [(indexer.query.clone(), query), (indexer.key.clone(), key)];
        self.push(Project::new(input, targets).with_norm(block.norm.unless_neutral()))?;

        // At a block's last token this is the block's mean, and its state holds the unfinished block.
        let taps = vec![(BLOCK_TOKENS as f32).recip(); BLOCK_TOKENS * size];
        let recent = self.program.add_state((BLOCK_TOKENS - 1) * size);
        let mean = self.emit(size, |output| Convolve::new(key, taps.into(), recent, output))?;
        let mut turn = |input, width, norm: &Norm| {
            let normed = self.emit(width, |output| Normalize::new(input, norm.clone(), output))?;
            self.emit(width, |output| Rotate::new(normed, size, block.rope.clone(), output))
        };
        let operands =
            [turn(query, width, &indexer.norms[0])?, turn(mean, size, &indexer.norms[1])?];
        let index = self.program.add_index(size);
        self.emit(indexer.budget, |output| Indexer::new(operands, &block.rope, index, output))
    }

    fn project_heads(&mut self, block: &Block, stream: BufferId) -> Result<Projected> {
        let size = block.head_size;
        let inner = block.output.cols();
        let mut targets: Vec<Target> = Vec::new();
        let mut add = |builder: &mut Self, linear: &Linear| -> Result<BufferId> {
            let output = builder.value(linear.matrix.rows())?;
            targets.push(target(linear, output));
            Ok(output)
        };
        let mut query = add(self, &block.query)?;
        let mut stored = None;
        if block.cache_of_layer.is_none() {
            let key = add(self, &block.key)?;
            stored =
                Some([key, if block.values_are_keys { key } else { add(self, &block.value)? }]);
        }
        let mut gate = None;
        if let Some(matrix) = &block.gate {
            let columns = match matrix.rows() == inner {
                true => Columns::range(0, inner),
                false => Columns::runs(0, 1, 1).repeated(size),
            };
            gate = Some((add(self, &matrix.clone().into())?, columns));
        }
        self.push(Project::new(stream, targets).with_norm(block.norm.unless_neutral()))?;

        if block.is_gated {
            let [query_columns, gate_columns] =
                [0, size].map(|offset| Columns::runs(offset, size, 2 * size));
            gate = Some((query, gate_columns));
            query = self.emit(inner, |output| {
                Elementwise::new(query, Identity, output).with_columns(query_columns)
            })?;
        }
        Ok(Projected { query, stored, gate })
    }

    /// Turns the queries and keys, and puts the keys and values in a new cache.
    fn store(
        &mut self,
        block: &Block,
        types: [CacheType; 2],
        [mut query, key, mut value]: [BufferId; 3],
    ) -> Result<Attention> {
        let size = block.head_size;
        let layout = CacheLayout::new(types[0], types[1], block.kv_heads, size)?;
        let cache = match block.window {
            Some(window) => self.program.add_window_cache(layout, window),
            None => self.program.add_cache(layout),
        };
        if let Some(norm) = &block.value_norm {
            let width = block.value.matrix.rows();
            value = self.emit(width, |output| Normalize::new(value, norm.clone(), output))?;
        }
        if block.temperature.is_some() {
            // A factor commutes with RoPE, which the next op applies.
            let no_turns = Rope::new(block.rope.pairing(), Vec::new());
            query = self.emit(block.output.cols(), |output| {
                Rotate::new(query, size, no_turns, output).with_temperature(block.temperature)
            })?;
        }
        let attention = Attention::new([query, key, value], cache, block.heads);
        let append = Append::new(attention.clone(), block.rope.clone());
        self.push(append.with_head_norms(block.head_norms.clone()))?;
        Ok(attention)
    }

    /// Does to the queries what [`Self::store`] would.
    fn turn_queries(&mut self, block: &Block, mut query: BufferId) -> Result<BufferId> {
        let inner = block.output.cols();
        if let Some([norm, _]) = &block.head_norms {
            query = self.emit(inner, |output| Normalize::new(query, norm.clone(), output))?;
        }
        self.emit(inner, |output| {
            Rotate::new(query, block.head_size, block.rope.clone(), output)
                .with_temperature(block.temperature)
        })
    }
}
