//! One head's state on its way through some tokens.
//!
//! A lone token streams the state once. A prompt goes a chunk at a time, as matrix products. With
//! `S` the state before the chunk, and `g(s, t)` the product of the gates after token `s` up to `t`:
//!
//! ```text
//! output[t] = (query[t]·g(-1, t))ᵀ S + Σ_{s ≤ t} (Σ query[t]·key[s]·g(s, t)) value[s]
//! S ← g(-1, last)·S + Σ_s (key[s]·g(s, last)) value[s]ᵀ
//! ```
//!
//! Gates are only ever multiplied, never divided by, so those of 0 need no care.

use fearless_simd::prelude::*;
use kvern_formats::DenseType;

use crate::arena::Arena;
use crate::isa::{Isa, LaneRows, MAX_LANES, vectorized};
use crate::tile::{Ahead, Sums, Table, add_float_product};
use crate::vector::{
    add_multiple, fill, load, load_some, scale, splat, store, store_some, transpose_dense,
};

/// The work within a chunk grows with its square, and that on the state falls with its length.
pub const CHUNK: usize = 16;
/// A product of gates below this counts as 0, which keeps the arithmetic clear of slow subnormals.
const NEGLIGIBLE: f32 = 1e-15;

/// Where one token's operands go.
pub struct Token<'a> {
    pub query: &'a mut [f32],
    pub key: &'a mut [f32],
    pub value: &'a mut [f32],
    pub gate: &'a mut [f32],
    /// The delta rule's factor on the corrected value.
    pub strength: &'a mut f32,
}

/// Tables are `[CHUNK, width]` unless they say otherwise.
pub struct Chunk<'a> {
    size: usize,
    /// The head size, padded with zeros to whole pairs of vectors.
    width: usize,
    is_delta: bool,
    queries: &'a mut [f32],
    keys: &'a mut [f32],
    values: &'a mut [f32],
    /// Each token's gate, and then `g(s, t)` for the token `t` in hand.
    gates: &'a mut [f32],
    /// `[CHUNK]`
    strengths: &'a mut [f32],
    /// `[width]`: `g(-1, t)`.
    decay: &'a mut [f32],
    /// `key[t]·g(-1, t)` for the delta rule, and then the keys as `[width, CHUNK]`.
    spare: &'a mut [f32],
    /// Two of `[CHUNK, CHUNK]`: of each query, and of each key, with the keys up to it.
    scores: [&'a mut [f32]; 2],
    outputs: &'a mut [f32],
    /// `[size, width]`
    state: &'a mut [f32],
}

impl<'a> Chunk<'a> {
    pub fn new(arena: &mut Arena<'a>, size: usize, is_delta: bool) -> Self {
        let width = size.next_multiple_of(2 * MAX_LANES);
        Self {
            size,
            width,
            is_delta,
            queries: arena.take(CHUNK * width),
            keys: arena.take(CHUNK * width),
            values: arena.take(CHUNK * width),
            gates: arena.take(CHUNK * width),
            strengths: arena.take(CHUNK),
            decay: arena.take(width),
            spare: arena.take(CHUNK * width),
            scores: [arena.take(CHUNK * CHUNK), arena.take(CHUNK * CHUNK)],
            outputs: arena.take(CHUNK * width),
            state: arena.take(size * width),
        }
    }

    #[inline]
    pub fn token(&mut self, index: usize) -> Token<'_> {
        let tables = [&mut *self.queries, &mut *self.keys, &mut *self.values, &mut *self.gates];
        let [query, key, value, gate] = tables.map(|table| {
            let (row, padding) = table[index * self.width..][..self.width].split_at_mut(self.size);
            if !padding.is_empty() {
                padding.fill(0.0);
            }
            row
        });
        Token { query, key, value, gate, strength: &mut self.strengths[index] }
    }

    /// Takes a state, or zeros, through token 0.
    #[inline(never)]
    pub fn advance_one<S: Isa>(
        &mut self,
        simd: S,
        from: Option<&[f32]>,
        to: &mut [f32],
        output: &mut [f32],
    ) {
        vectorized!(simd, {
            let (size, width) = (self.size, self.width);
            let (query, key, gate) = (&*self.queries, &*self.keys, &*self.gates);
            let (value, sums) = (&mut self.values[..width], &mut self.outputs[..width]);
            fill(simd, self.decay, 0.0);
            let (from, stride) = from.map_or((&*self.decay, 0), |from| (from, size));
            if self.is_delta {
                for i in 0..size {
                    let (row, factor) = (&from[i * stride..][..size], -key[i] * gate[i]);
                    for j in (0..size).step_by(S::LANES) {
                        let less =
                            load_some(simd, &row[j..]).mul_add(factor, load(simd, &value[j..]));
                        store::<S>(less, &mut value[j..]);
                    }
                }
                scale(simd, value, self.strengths[0]);
            }
            fill(simd, sums, 0.0);
            for (i, new) in to.chunks_exact_mut(size).enumerate() {
                let (old, query, key, gate) =
                    (&from[i * stride..][..size], query[i], key[i], gate[i]);
                for j in (0..size).step_by(S::LANES) {
                    let state =
                        load_some(simd, &old[j..]).mul_add(gate, load(simd, &value[j..]) * key);
                    store_some::<S>(state, &mut new[j..]);
                    store::<S>(state.mul_add(query, load(simd, &sums[j..])), &mut sums[j..]);
                }
            }
            output.copy_from_slice(&sums[..size]);
        });
    }

    pub fn load_state(&mut self, from: Option<&[f32]>) {
        self.state.fill(0.0);
        let rows = from.unwrap_or_default().chunks_exact(self.size);
        for (padded, row) in self.state.chunks_exact_mut(self.width).zip(rows) {
            padded[..self.size].copy_from_slice(row);
        }
    }

    pub fn store_state(&self, to: &mut [f32]) {
        for (row, padded) in to.chunks_exact_mut(self.size).zip(self.state.chunks_exact(self.width))
        {
            row.copy_from_slice(&padded[..self.size]);
        }
    }

    /// Takes the loaded state through the first `len` tokens, and gives their outputs.
    pub fn advance<S: Isa>(&mut self, simd: S, len: usize) -> impl Iterator<Item = &[f32]> {
        let (size, width) = (self.size, self.width);
        // `sums[rows, width] += left[rows, depth] · right[depth, width]`
        let add_product =
            |sums: &mut [f32], rows, (left, stride): (&[f32], usize), depth, right: &[f32]| {
                let (left, right) =
                    (Table { values: left, stride }, Table { values: right, stride: width });
                let sums = Sums { values: sums, stride: width, rows, columns: width };
                add_float_product(simd, left, right, depth, sums, Ahead::NOTHING);
            };
        if self.is_delta {
            self.score::<S, true>(simd, len);
            add_product(self.values, len, (self.spare, width), size, self.state);
            self.correct_values(simd, len);
        } else {
            self.score::<S, false>(simd, len);
        }
        self.outputs.fill(0.0);
        add_product(self.outputs, len, (self.queries, width), size, self.state);
        add_product(self.outputs, len, (self.scores[0], CHUNK), len, self.values);
        self.decay_to_end(simd, len);
        add_product(self.state, size, (self.spare, CHUNK), len, self.values);
        self.outputs.chunks_exact(width).take(len).map(move |row| &row[..size])
    }

    /// Fills the scores, and decays each query from the chunk's start. For the delta rule, it
    /// leaves each key in `spare`, decayed likewise and negated.
    #[inline(never)]
    fn score<S: Isa, const IS_DELTA: bool>(&mut self, simd: S, len: usize) {
        vectorized!(simd, {
            let (width, keys, decay) = (self.width, &*self.keys, &mut *self.decay);
            let [query_scores, key_scores] = &mut self.scores;
            fill(simd, decay, 1.0);
            fill(simd, query_scores, 0.0);
            for (t, query) in self.queries.chunks_exact_mut(width).take(len).enumerate() {
                let (earlier, rest) = self.gates.split_at_mut(t * width);
                let (gate, key) = (&mut rest[..width], &keys[t * width..][..width]);
                for (s, gates) in earlier.chunks_exact_mut(width).enumerate() {
                    let (other, mut sums) = (&keys[s * width..][..width], [splat(simd, 0.0); 2]);
                    for i in (0..width).step_by(S::LANES) {
                        let decayed =
                            load(simd, &other[i..]) * decay_by(simd, &mut gates[i..], &gate[i..]);
                        sums[0] = decayed.mul_add(load(simd, &query[i..]), sums[0]);
                        if IS_DELTA {
                            sums[1] = decayed.mul_add(load(simd, &key[i..]), sums[1]);
                        }
                    }
                    query_scores[t * CHUNK + s] = sums[0].reduce_sum();
                    if IS_DELTA {
                        key_scores[t * CHUNK + s] = sums[1].reduce_sum();
                    }
                }
                let mut own = splat(simd, 0.0);
                for i in (0..width).step_by(S::LANES) {
                    let (plain, key) = (load(simd, &query[i..]), load(simd, &key[i..]));
                    let from_start = decay_by(simd, &mut decay[i..], &gate[i..]);
                    own = plain.mul_add(key, own);
                    store::<S>(plain * from_start, &mut query[i..]);
                    if IS_DELTA {
                        store::<S>(-key * from_start, &mut self.spare[t * width + i..]);
                    }
                }
                query_scores[t * CHUNK + t] = own.reduce_sum();
                fill(simd, gate, 1.0);
            }
        });
    }

    /// Takes from each value what the chunk's earlier tokens have stored under its key.
    #[inline(never)]
    fn correct_values<S: Isa>(&mut self, simd: S, len: usize) {
        vectorized!(simd, {
            let width = self.width;
            for t in 0..len {
                let (earlier, rest) = self.values.split_at_mut(t * width);
                for (stored, score) in earlier.chunks_exact(width).zip(&self.scores[1][t * CHUNK..])
                {
                    add_multiple(simd, &mut rest[..width], -score, stored);
                }
                scale(simd, &mut rest[..width], self.strengths[t]);
            }
        });
    }

    /// Decays the state and the keys to the chunk's end, and transposes the keys into `spare`.
    #[inline(never)]
    fn decay_to_end<S: Isa>(&mut self, simd: S, len: usize) {
        vectorized!(simd, {
            let (width, keys, spare) = (self.width, &mut *self.keys, &mut *self.spare);
            for (row, &decay) in self.state.chunks_exact_mut(width).zip(&*self.decay) {
                scale(simd, row, decay);
            }
            keys[..len * width].iter_mut().zip(&*self.gates).for_each(|(key, gate)| *key *= gate);
            for first in (0..len).step_by(S::LANES) {
                let rows =
                    LaneRows::new(simd, bytemuck::cast_slice(&keys[first * width..]), 4 * width);
                transpose_dense(simd, DenseType::F32, rows, width, &mut spare[first..], CHUNK);
            }
        });
    }
}

/// Multiplies the first vector of `products` by that of `gates`, and returns it.
#[inline(always)]
fn decay_by<S: Isa>(simd: S, products: &mut [f32], gates: &[f32]) -> S::f32s {
    let product = load(simd, products) * load(simd, gates);
    let product = product.abs().simd_lt(NEGLIGIBLE).select(splat(simd, 0.0), product);
    store::<S>(product, products);
    product
}
