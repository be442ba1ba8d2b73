//! Products of quantised weights and many tokens on AMX, as bf16.
//!
//! Bytes would need their sums scaled after every run, which takes longer than AMX takes to make
//! them. As bf16 the weights carry their own scales, and the sums stay in the tile registers.
//!
//! In both operands a word holds value `j` of a run and value `j + 16`.

use std::ops::Range;

use fearless_simd::Avx512;
use fearless_simd::prelude::*;
use kvern_formats::Gating;

use super::operands::{Linear, PANEL_DEPTH, Tokens, WeightTile};
use super::panel::{RUN_VECTORS, kept_run};
use super::quantised::kernel;
use super::sums::{Output, apply_gating, scale_and_bias};
use super::unpack::{Codes, RUN};
use crate::arena::{Arena, Disjoint};
use crate::isa::{Amx, Isa, TileRegisters, vectorized};
use crate::team::Team;
use crate::vector::{load, prefetch_far, to_float};

/// The tokens, and the features, of one [`TileRegisters::add_block`]. With fewer tokens than this,
/// converting the weights would take longer than multiplying them as bytes.
pub const BLOCK: usize = 2 * Amx::SIDE;
/// The most tokens and features in an item of work. A gated product's sums, and two panels' depth
/// of its tokens, each take a quarter of the second cache.
const ITEM_TOKENS: usize = 256;
const ITEM_FEATURES: usize = 256;
/// The runs that are unpacked at once: the longest block of any type.
const UNPACKED_RUNS: usize = 8;

type Floats = fearless_simd::f32x16<Avx512>;

/// Rounds to bf16, with halves away from zero.
#[inline(always)]
fn pairs(low: Floats, high: Floats) -> fearless_simd::u32x16<Avx512> {
    ((low.to_bits() + 0x8000) >> 16) | ((high.to_bits() + 0x8000) & 0xffff_0000)
}

/// The words that `[tokens, cols]` of activations take, as `[tokens / 16][runs][16][16 pairs]`.
/// The rows that fill up the last block may hold anything, since their sums are dropped.
pub fn activation_words(tokens: usize, cols: usize) -> usize {
    tokens.next_multiple_of(BLOCK) * cols / 2
}

/// Rounds one token's activations into their place among all of them.
///
/// # Safety
///
/// No other thread may be using this token's words.
pub unsafe fn round_token(simd: Avx512, row: &[f32], token: usize, words: &Disjoint<'_, u32>) {
    vectorized!(simd, {
        let first =
            token / Amx::SIDE * (row.len() / RUN) * Amx::WORDS + token % Amx::SIDE * Amx::SIDE;
        for (run, values) in row.as_chunks::<RUN>().0.iter().enumerate() {
            // SAFETY: that is what the caller promises.
            let words = unsafe { words.part(first + run * Amx::WORDS, Amx::SIDE) };
            pairs(load(simd, values), load(simd, &values[RUN / 2..])).store_slice(words);
        }
    });
}

/// Turns a panel of codes into `[runs][16 pairs][BLOCK]` of weights.
fn convert_panel(simd: Avx512, codes: Codes, panel: &[u32], weights: &mut [u32]) {
    vectorized!(simd, {
        let runs = panel.chunks_exact(RUN_VECTORS * BLOCK);
        for (kept, weights) in runs.zip(weights.as_chunks_mut::<{ 2 * Amx::WORDS }>().0) {
            for first_row in [0, Avx512::LANES] {
                let run = kept_run(simd, &kept[first_row..], BLOCK);
                let last = codes.parts() - 1;
                let (high_scale, high_offset) = (run.scales[last], run.offsets[last]);
                for quad in 0..4 {
                    for byte in 0..4 {
                        // Under AVX-512's bias, every type's codes are unsigned.
                        let low = to_float::<Avx512>((run.quads[quad] >> (8 * byte)) & 0xff);
                        let high = to_float::<Avx512>((run.quads[quad + 4] >> (8 * byte)) & 0xff);
                        let start = (4 * quad + byte as usize) * BLOCK + first_row;
                        pairs(
                            low.mul_add(run.scales[0], run.offsets[0]),
                            high.mul_add(high_scale, high_offset),
                        )
                        .store_slice(&mut weights[start..][..Avx512::LANES]);
                    }
                }
            }
        }
    });
}

/// One thread's working memory.
pub struct Workspace<'a> {
    panels: Panels<'a>,
    /// Two of `[tiles][tokens][BLOCK]`, for a gated product.
    sums: [&'a mut [f32]; 2],
}

struct Panels<'a> {
    codes: &'a mut [u32],
    weights: &'a mut [u32],
    ragged: &'a mut [u8],
}

impl<'a> Workspace<'a> {
    /// For up to `tokens`, and matrices with rows of up to `row_bytes`.
    pub fn new(arena: &mut Arena<'a>, tokens: usize, row_bytes: usize) -> Self {
        let sums = tokens.next_multiple_of(BLOCK).min(ITEM_TOKENS) * ITEM_FEATURES;
        let panels = Panels {
            codes: arena.take(UNPACKED_RUNS * RUN_VECTORS * BLOCK),
            weights: arena.take(PANEL_DEPTH / 2 * BLOCK),
            ragged: arena.take(BLOCK * row_bytes),
        };
        Self { panels, sums: [arena.take(sums), arena.take(sums)] }
    }
}

/// Some tokens, from the start of a block, and some features.
struct Item {
    tokens: Range<usize>,
    features: Range<usize>,
}

impl Item {
    /// The sums that each tile has.
    fn tile_sums(&self) -> usize {
        self.tokens.len().next_multiple_of(BLOCK) * BLOCK
    }

    /// Each tile's features, and its part of `sums`.
    fn tiles<'s>(
        &self,
        sums: &'s mut [f32],
    ) -> impl Iterator<Item = (Range<usize>, &'s mut [f32])> {
        let Range { start, end } = self.features;
        let features =
            (start..end).step_by(BLOCK).map(move |first| first..(first + BLOCK).min(end));
        features.zip(sums.chunks_exact_mut(self.tile_sums()))
    }
}

/// Activations that [`round_token`] has rounded.
#[derive(Clone, Copy)]
pub struct Rounded<'a> {
    pub amx: Amx,
    pub tokens: usize,
    pub words: &'a [u32],
}

impl Rounded<'_> {
    /// Writes `first · self`, or with a second matrix `gating(first · self, second · self)`.
    pub fn project<S: Isa>(
        &self,
        team: &mut Team<'_, S>,
        first: Linear<'_>,
        second: Option<(Linear<'_>, Gating)>,
        output: &Output<'_>,
    ) {
        let (simd, rows) = (self.amx.simd(), first.matrix.rows());
        let row_bytes = second.map_or(0, |(up, _)| up.matrix.row_bytes());
        let row_bytes = row_bytes.max(first.matrix.row_bytes());
        let chunks = self.tokens.div_ceil(ITEM_TOKENS);
        let item_tokens = self.tokens.div_ceil(chunks).next_multiple_of(BLOCK);
        // Each thread should have two items or more.
        let item_features =
            (rows / (2 * team.threads()) / BLOCK * BLOCK).clamp(BLOCK, ITEM_FEATURES);
        let columns = rows.div_ceil(item_features);

        team.for_each(self.tokens.div_ceil(item_tokens) * columns, |worker, index| {
            let (token, feature) = (index / columns * item_tokens, index % columns * item_features);
            let item = Item {
                tokens: token..(token + item_tokens).min(self.tokens),
                features: feature..(feature + item_features).min(rows),
            };
            let Workspace { mut panels, sums: [sums, second_sums] } =
                Workspace::new(&mut worker.arena(), self.tokens, row_bytes);
            let mut registers = self.amx.tile_registers();
            self.multiply(&mut registers, first, &item, &mut panels, sums);
            if let Some((up, gating)) = second {
                self.multiply(&mut registers, up, &item, &mut panels, second_sums);
                let used = item.features.len().div_ceil(BLOCK) * item.tile_sums();
                apply_gating(simd, gating, &mut sums[..used], second_sums);
            }
            let tokens = Tokens::Consecutive { first: token, len: item.tokens.len() };
            for (features, sums) in item.tiles(sums) {
                // SAFETY: each item has its own block of tokens and features.
                unsafe { output.write_tile(simd, sums, tokens, features) };
            }
        });
    }

    /// Leaves an item's products in `sums[tiles][tokens][BLOCK]`.
    ///
    /// A panel of one tile stays in the nearest cache and meets every token. The same columns of
    /// the tokens stay in the second, and meet every tile.
    fn multiply(
        &self,
        registers: &mut TileRegisters,
        linear: Linear<'_>,
        item: &Item,
        panels: &mut Panels<'_>,
        sums: &mut [f32],
    ) {
        let (simd, matrix) = (self.amx.simd(), linear.matrix);
        let kernel = kernel::<Avx512>(matrix.ty()).expect("the backend supports the type");
        let (runs, stride) = (matrix.cols() / RUN, matrix.row_bytes());
        item.tiles(sums).for_each(|(_, sums)| sums.fill(0.0));
        for first in (0..runs).step_by(PANEL_DEPTH / RUN) {
            let end = (first + PANEL_DEPTH / RUN).min(runs);
            for (rows, sums) in item.tiles(sums) {
                let tile = WeightTile::padded(matrix, &rows, BLOCK, panels.ragged);
                for start in (first..end).step_by(UNPACKED_RUNS) {
                    let part = start..(start + UNPACKED_RUNS).min(end);
                    let codes = &mut panels.codes[..part.len() * RUN_VECTORS * BLOCK];
                    (kernel.unpack_panel)(simd, tile, part, codes);
                    let weights = &mut panels.weights[(start - first) * 2 * Amx::WORDS..];
                    convert_panel(simd, kernel.codes, codes, weights);
                }
                let weights = &panels.weights[..(end - first) * 2 * Amx::WORDS];

                // The panel that comes next, which is fetched a few rows at a time meanwhile.
                let (next_row, next_run) = if rows.end < item.features.end {
                    (rows.end, first)
                } else {
                    (item.features.start, end)
                };
                let next = matrix
                    .data()
                    .as_ptr()
                    .wrapping_add(next_row * stride + next_run * stride / runs);
                // The tokens' next columns come from another core's cache, so each tile fetches a share.
                let tile_index = (rows.start - item.features.start) / BLOCK;
                let share = (PANEL_DEPTH / RUN).div_ceil(item.features.len().div_ceil(BLOCK));
                let next_runs = (end + tile_index * share).min(runs)
                    ..(end + (tile_index + 1) * share).min(runs);
                let blocks = sums.len() / (BLOCK * BLOCK);
                for (block, sums) in
                    sums.as_chunks_mut::<{ BLOCK * BLOCK }>().0.iter_mut().enumerate()
                {
                    for row in block * BLOCK / blocks..(block + 1) * BLOCK / blocks {
                        prefetch_far(
                            simd,
                            next.wrapping_add(row * stride),
                            (end - first) * stride / runs,
                        );
                    }
                    let group = item.tokens.start / Amx::SIDE + 2 * block;
                    for group in [group, group + 1] {
                        let words = &self.words[(group * runs + next_runs.start) * Amx::WORDS..];
                        prefetch_far(simd, words.as_ptr().cast(), 4 * Amx::WORDS * next_runs.len());
                    }
                    let tokens = [group, group + 1]
                        .map(|group| &self.words[(group * runs + first) * Amx::WORDS..]);
                    registers.add_block(tokens, weights, sums);
                }
            }
        }
        item.tiles(sums).for_each(|(rows, sums)| scale_and_bias(simd, linear, &rows, sums));
    }
}
