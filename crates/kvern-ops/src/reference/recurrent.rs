//! The ops that carry a state from token to token.

use kvern_formats::Activation;

use super::{Step, Table, dot};
use crate::{BufferId, CacheId, Convolve, EmbedNgrams, GatedDeltaNet, GatedLinearAttn, Region};

impl Step<'_> {
    /// Takes each span's state through its tokens. `advance(state, token)` gives an output row.
    fn recur(
        &mut self,
        cache: CacheId,
        output: BufferId,
        advance: impl Fn(&mut [f64], usize) -> Vec<f64>,
    ) {
        let len = self.program.state_len(cache);
        let mut outputs = Table::new();
        for span in self.batch.recurrences() {
            let mut cache = self.state.caches[cache.0].lock();
            let states: &mut [f32] =
                bytemuck::cast_slice_mut(cache.regions_mut()[Region::Slots as usize]);
            let start = |i: usize| span.from.map_or(0.0, |from| f64::from(states[from * len + i]));
            let mut state: Vec<f64> = (0..len).map(start).collect();
            for token in span.tokens() {
                outputs.push(advance(&mut state, token).into_iter().map(|v| v as f32).collect());
                if let Some(to) = self.batch.state_after(span, token) {
                    let kept = states[to * len..].iter_mut();
                    kept.zip(&state).for_each(|(kept, &v)| *kept = v as f32);
                }
            }
        }
        self.store(output, outputs);
    }

    pub(super) fn embed_ngrams(&mut self, op: &EmbedNgrams) {
        let tokens = self.batch.tokens();
        self.recur(op.state, op.output, |state, token| {
            let mut history = Vec::from_iter(state.iter().map(|&kept| kept as f32));
            let mut values = vec![0.0; op.table.width()];
            op.table.look_up(tokens[token], &history, &mut values);
            op.table.remember(tokens[token], &mut history);
            state.iter_mut().zip(history).for_each(|(kept, id)| *kept = id.into());
            values.into_iter().map(f64::from).collect()
        });
    }

    pub(super) fn convolve(&mut self, op: &Convolve) {
        let input = self.load(op.input);
        self.recur(op.state, op.output, |state, token| {
            let width = input[token].len();
            let mut recent = state.to_vec();
            recent.extend(input[token].iter().copied().map(f64::from));
            state.copy_from_slice(&recent[width..]);
            let sum = |column: usize| -> f64 {
                let taps = op.taps[column..].iter().step_by(width);
                let inputs = recent[column..].iter().step_by(width * op.dilation);
                taps.zip(inputs).map(|(&tap, input)| f64::from(tap) * input).sum()
            };
            (0..width).map(|column| f64::from(op.activation.apply(sum(column) as f32))).collect()
        });
    }

    pub(super) fn gated_linear_attn(&mut self, op: &GatedLinearAttn) {
        let size = op.head_size;
        let inputs = [op.query, op.key, op.value, op.gate].map(|buffer| self.load(buffer));
        self.recur(op.state, op.output, |state, token| {
            let heads = state.chunks_mut(size * size).enumerate().flat_map(|(head, state)| {
                let [query, key, value, gate] =
                    inputs.each_ref().map(|rows| scaled(&rows[token][head * size..][..size], 1.0));
                for (i, row) in state.chunks_mut(size).enumerate() {
                    row.iter_mut().zip(&value).for_each(|(s, v)| *s = gate[i] * *s + key[i] * v);
                }
                read(state, &query).into_iter().map(|sum| sum * f64::from(op.scale))
            });
            heads.collect()
        });
    }

    pub(super) fn gated_delta_net(&mut self, op: &GatedDeltaNet) {
        let size = op.head_size;
        let [input, alpha, beta] = [op.input, op.alpha, op.beta].map(|buffer| self.load(buffer));
        self.recur(op.state, op.output, |state, token| {
            let part = |index: usize| &input[token][index * size..][..size];
            let unit =
                |x| scaled(x, (dot(x, x) + f64::from(GatedDeltaNet::EPSILON)).sqrt().recip());
            let heads = state.chunks_mut(size * size).enumerate().flat_map(|(head, state)| {
                let query = unit(part(op.key_head(head)));
                let key = unit(part(op.key_heads + op.key_head(head)));
                let value = part(2 * op.key_heads + head);
                let alpha = f64::from(alpha[token][head]);
                let softplus = alpha.max(0.0) + (-alpha.abs()).exp().ln_1p();
                let decay = (f64::from(op.rates[head]) * softplus).exp();
                let strength = f64::from(Activation::Sigmoid.apply(beta[token][head]));

                state.iter_mut().for_each(|s| *s *= decay);
                let recalled = read(state, &key);
                for (i, row) in state.chunks_mut(size).enumerate() {
                    for (j, s) in row.iter_mut().enumerate() {
                        *s += key[i] * strength * (f64::from(value[j]) - recalled[j]);
                    }
                }
                read(state, &query).into_iter().map(|sum| sum / (size as f64).sqrt())
            });
            heads.collect()
        });
    }
}

fn scaled(values: &[f32], factor: f64) -> Vec<f64> {
    values.iter().map(|&value| f64::from(value) * factor).collect()
}

/// `Σᵢ weights[i]·state[i][j]` for each `j`.
fn read(state: &[f64], weights: &[f64]) -> Vec<f64> {
    let mut sums = vec![0.0; weights.len()];
    for (row, weight) in state.chunks(weights.len()).zip(weights) {
        sums.iter_mut().zip(row).for_each(|(sum, s)| *sum += weight * s);
    }
    sums
}
