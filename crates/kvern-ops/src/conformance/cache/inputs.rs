//! A scenario's program, and the data that goes into it.

use kvern_formats::{BLOCK_TOKENS, CacheLayout, Rope, RopePairing};

use super::{Data, Scenario};
use crate::conformance::Check;
use crate::random::Random;
use crate::{Append, Attend, Attention, Batch, Limits, Program, Rows};

impl Scenario {
    pub(super) fn program(&self, layout: CacheLayout) -> Check<Program> {
        let mut program = Program::new(Limits::new(400, 1));
        let mut buffer = |heads: usize| program.add_buffer(Rows::Tokens, heads * self.head_size);
        let operands = [buffer(self.heads)?, buffer(self.kv_heads)?, buffer(self.kv_heads)?];
        let output = buffer(self.heads)?;
        let cache = match self.window {
            Some(window) => program.add_window_cache(layout, window),
            None => program.add_cache(layout),
        };
        let attention = Attention::new(operands, cache, self.heads);
        // One shape turns only part of each head. A bias lives in dimensions that barely turn.
        let pairs = if self.head_size == 96 { 24 } else { self.head_size / 2 };
        let speed = if matches!(self.data, Data::Offset | Data::Peaked) { 0.0 } else { 1.0 };
        let frequencies =
            (0..pairs).map(|i| speed * 1e4f64.powf(-(i as f64) / pairs as f64)).collect();
        let pairing = if self.head_size.is_multiple_of(64) {
            RopePairing::Adjacent
        } else {
            RopePairing::Halves
        };
        let norms = [1, 2].map(|seed| Random::new(seed).norm(self.head_size));
        let append = Append::new(attention.clone(), Rope::new(pairing, frequencies));
        program.push(append.with_head_norms(self.has_head_norms.then_some(norms)))?;
        // The first head's takes about half the weight at the greatest depth, and the others less.
        let logits = (0..self.heads).map(|head| 9.0 - 3.0 * (head % 5) as f32);
        let attend = Attend::new(attention, (self.head_size as f32).sqrt().recip(), output);
        let blocks = self.budget.map(|budget| program.add_buffer(Rows::Tokens, budget));
        let attend = attend.with_blocks(blocks.transpose()?);
        program
            .push(attend.with_learned_logits(self.has_learned_logits.then(|| logits.collect())))?;
        Ok(program)
    }

    /// Each token's list of `budget` blocks, as an indexer would give it.
    pub(super) fn chosen_blocks(batch: &Batch, budget: usize) -> Vec<f32> {
        let list = |position: usize| {
            let mut blocks = Vec::from_iter(0..(position + 1) / BLOCK_TOKENS);
            fastrand::Rng::with_seed(position as u64).shuffle(&mut blocks);
            // The sinks are read in a way of their own, and so every other token has them.
            blocks.sort_by_key(|&block| block != 0 || position % 2 == 1);
            blocks.truncate(budget);
            blocks.sort_unstable();
            blocks.resize(budget, 0);
            blocks
        };
        batch.positions().flat_map(list).map(|block| block as f32).collect()
    }

    /// Queries, keys and values for a step. Each has a mean, as real ones do.
    pub(super) fn inputs(&self, random: &mut Random, tokens: usize) -> [Vec<f32>; 3] {
        let key_offset =
            if self.data == Data::Offset { 600.0 / (self.head_size as f32).sqrt() } else { 0.5 };
        let shapes =
            [(self.heads, 1.5, 0.7), (self.kv_heads, 1.0, key_offset), (self.kv_heads, 2.0, 1.0)];
        let mut inputs = shapes.map(|(heads, deviation, offset)| {
            let mean =
                Random::new(heads as u64 + deviation as u64).normal(heads * self.head_size, offset);
            let noise = random.normal(tokens * mean.len(), deviation);
            noise
                .iter()
                .zip(mean.iter().cycle())
                .map(|(noise, mean)| noise + mean)
                .collect::<Vec<_>>()
        });
        if self.data == Data::Drifting {
            let drift = random.normal(self.kv_heads * self.head_size, 0.5);
            inputs[1].iter_mut().zip(drift.iter().cycle()).for_each(|(key, drift)| *key += drift);
        }
        if self.data == Data::Peaked {
            // Token 9 scores 5.6 above the others, whose weights are then under half a byte's step.
            let [queries, keys, values] = &mut inputs;
            let (width, peak) =
                (self.kv_heads * self.head_size, 5.6 / (self.head_size as f32).sqrt());
            queries.fill(1.0);
            keys.iter_mut()
                .enumerate()
                .for_each(|(i, key)| *key = if i / width == 9 { peak } else { *key / 100.0 });
            let common = Random::new(0).normal(width, 10.0);
            values
                .iter_mut()
                .zip(common.iter().cycle())
                .for_each(|(value, common)| *value += common);
        }
        if self.data == Data::Extreme {
            if tokens > 2 {
                inputs[0][3] = f32::NAN;
            }
            for values in &mut inputs[1..] {
                let mut rows = values.chunks_mut(self.kv_heads * self.head_size).step_by(9);
                for (extreme, row) in
                    [-125_000.0, f32::NAN, f32::INFINITY].into_iter().zip(&mut rows)
                {
                    row[7] = extreme;
                }
                rows.for_each(|row| row.fill(0.0));
            }
        }
        inputs
    }
}
