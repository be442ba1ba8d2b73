//! Products of quantised weights and activations rounded to bytes.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;
use kvern_formats::WeightType;

use super::operands::{PANEL_DEPTH, Tokens, WeightTile};
use super::unpack::{self, Codes, RUN, Run, Sink, Unpack};
use crate::isa::{Isa, LaneRows, vectorized};
use crate::rounding::{peak, round_row};
use crate::tile::for_row_blocks;
use crate::vector::{load, prefetch_far, splat, store};

/// The vectors that one unpacked run takes in a panel: its quads, scales and offsets.
pub const RUN_VECTORS: usize = 12;

/// [`RUN`] activations, each `step * byte`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ActivationRun {
    quads: [u32; 8],
    step: f32,
    /// The sums of the rounded values, which the weights' offsets multiply.
    sum: f32,
    half_sums: [f32; 2],
}

/// Rounds one row of activations.
#[inline(always)]
pub fn quantise<S: Isa>(simd: S, values: &[f32], runs: &mut [ActivationRun]) {
    for (values, run) in values.as_chunks::<RUN>().0.iter().zip(runs) {
        let peak = peak(simd, values);
        for half in 0..2 {
            let scale = round_row(
                simd,
                &values[half * RUN / 2..][..RUN / 2],
                peak,
                &mut run.quads[4 * half..],
            );
            (run.step, run.half_sums[half]) = (scale.step, scale.step * scale.sum as f32);
        }
        run.sum = run.half_sums[0] + run.half_sums[1];
    }
}

/// Adds the products of `WIDE` runs of weights and one run of each of `TOKENS` tokens to `sums`.
#[inline(always)]
fn add_run<S: Isa, const WIDE: usize, const TOKENS: usize>(
    simd: S,
    codes: Codes,
    weights: [Run<S>; WIDE],
    tokens: [&ActivationRun; TOKENS],
    sums: &mut [[S::f32s; WIDE]; TOKENS],
) {
    // The optimiser would not unroll a loop this large, and would then copy the weights to index them.
    add_part(simd, codes, 0, weights, tokens, sums);
    if codes.parts() == 2 {
        add_part(simd, codes, 1, weights, tokens, sums);
    }
}

/// As [`add_run`], for the part of the runs that has one scale.
#[inline(always)]
fn add_part<S: Isa, const WIDE: usize, const TOKENS: usize>(
    simd: S,
    codes: Codes,
    part: usize,
    weights: [Run<S>; WIDE],
    tokens: [&ActivationRun; TOKENS],
    sums: &mut [[S::f32s; WIDE]; TOKENS],
) {
    let parts = codes.parts();
    let is_short = codes.short_quads() > 1;
    // The quads that are summed in one chain.
    let span = match codes {
        _ if S::HAS_SHORT_SUMS && is_short => codes.short_quads(),
        // A lone sum would wait on itself, so it is kept as two.
        _ if WIDE * TOKENS == 1 => 4 / parts,
        _ => 8 / parts,
    };
    let mut dots = [[S::i32s::splat(simd, 0); WIDE]; TOKENS];
    for first in (part * 8 / parts..(part + 1) * 8 / parts).step_by(span) {
        let mut short = [[S::i32s::splat(simd, 0); WIDE]; TOKENS];
        for quad in first..first + span {
            for token in 0..TOKENS {
                let activations = S::u32s::splat(simd, tokens[token].quads[quad]);
                for w in 0..WIDE {
                    let (dot, weights) = (&mut short[token][w], weights[w].quads[quad]);
                    *dot = match codes {
                        Codes::Wide => simd.dot_wide(*dot, weights, activations),
                        Codes::LargeHalved => simd.dot_small(*dot, weights, activations),
                        Codes::Nibbles | Codes::Small | Codes::Halved => {
                            simd.dot_short(*dot, weights, activations)
                        }
                    };
                }
            }
        }
        for token in 0..TOKENS {
            for w in 0..WIDE {
                let dot = short[token][w];
                dots[token][w] += if is_short { simd.widened(dot) } else { dot };
            }
        }
    }
    for token in 0..TOKENS {
        let ActivationRun { step, sum, half_sums, .. } = *tokens[token];
        for w in 0..WIDE {
            let total = &mut sums[token][w];
            let dot: S::f32s = dots[token][w].to_float();
            *total = dot.mul_add(weights[w].scales[part] * step, *total);
            if codes != Codes::Wide || S::BIAS != 0 {
                *total = weights[w].offsets[part]
                    .mul_add(if parts == 2 { half_sums[part] } else { sum }, *total);
            }
        }
    }
}

/// Reading across rows defeats the hardware's prefetcher, so each run fetches its share of the
/// rows that come next, in address order.
#[inline(always)]
fn fetch_ahead<S: Isa, U: Unpack>(simd: S, ahead: &mut *const u8) {
    let bytes = S::LANES * U::BYTES / U::RUNS;
    prefetch_far(simd, *ahead, bytes);
    *ahead = ahead.wrapping_add(bytes);
}

/// Multiplies each run by one token's activations as soon as it is unpacked.
struct Multiply<'a, S: Isa, U> {
    simd: S,
    activations: &'a [ActivationRun],
    sums: [[S::f32s; 1]; 1],
    ahead: *const u8,
    ty: PhantomData<U>,
}

impl<S: Isa, U: Unpack> Sink<S> for Multiply<'_, S, U> {
    #[inline(always)]
    fn take(&mut self, index: usize, run: Run<S>) {
        fetch_ahead::<S, U>(self.simd, &mut self.ahead);
        add_run(self.simd, U::CODES, [run], [&self.activations[index]], &mut self.sums);
    }
}

/// The products of a tile and one token, into `sums[2 * LANES]`.
fn matvec<S: Isa, U: Unpack>(
    simd: S,
    tile: WeightTile<'_>,
    activations: &[ActivationRun],
    sums: &mut [f32],
) {
    vectorized!(simd, {
        for half in 0..2 {
            let bytes = &tile.bytes[half * S::LANES * tile.stride..];
            let rows = LaneRows::new(simd, bytes, tile.stride);
            let ahead = bytes.as_ptr().wrapping_add(S::LANES * tile.stride);
            let mut sink = Multiply::<S, U> {
                simd,
                activations,
                sums: [[splat(simd, 0.0)]],
                ahead,
                ty: PhantomData,
            };
            for (block, activations) in activations.chunks_exact(U::RUNS).enumerate() {
                sink.activations = activations;
                U::block(simd, rows.part(block * U::BYTES, U::BYTES), &mut sink);
            }
            store::<S>(sink.sums[0][0], &mut sums[half * S::LANES..]);
        }
    });
}

/// Stores runs in a panel: `[runs][2 halves of the tile][RUN_VECTORS][LANES]`.
struct Keep<'a, U> {
    panel: &'a mut [u32],
    ty: PhantomData<U>,
}

impl<S: Isa, U: Unpack> Sink<S> for Keep<'_, U> {
    #[inline(always)]
    fn take(&mut self, index: usize, run: Run<S>) {
        let kept = &mut self.panel[2 * index * RUN_VECTORS * S::LANES..][..RUN_VECTORS * S::LANES];
        for i in 0..8 {
            run.quads[i].store_slice(&mut kept[i * S::LANES..][..S::LANES]);
        }
        for part in 0..U::CODES.parts() {
            run.scales[part]
                .to_bits()
                .store_slice(&mut kept[(8 + 2 * part) * S::LANES..][..S::LANES]);
            run.offsets[part]
                .to_bits()
                .store_slice(&mut kept[(9 + 2 * part) * S::LANES..][..S::LANES]);
        }
    }
}

#[inline(always)]
fn kept_run<S: Isa>(simd: S, kept: &[u32]) -> Run<S> {
    let mut vectors = [S::u32s::splat(simd, 0); RUN_VECTORS];
    for i in 0..RUN_VECTORS {
        vectors[i] = S::u32s::from_slice(simd, &kept[i * S::LANES..][..S::LANES]);
    }
    let [quads @ .., scale, offset, second_scale, second_offset] = vectors;
    Run {
        quads,
        scales: [scale.bitcast(), second_scale.bitcast()],
        offsets: [offset.bitcast(), second_offset.bitcast()],
    }
}

/// Adds the products of a tile and some rows of `activations[_, runs]` to `sums[tokens, 2 * LANES]`.
///
/// A panel of the tile is unpacked once, stays in the nearest cache, and meets every token.
fn matmul<S: Isa, U: Unpack>(
    simd: S,
    tile: WeightTile<'_>,
    activations: &[ActivationRun],
    tokens: Tokens<'_>,
    panel: &mut [u32],
    sums: &mut [f32],
) {
    let runs = tile.stride / U::BYTES * U::RUNS;
    let mut ahead = tile.bytes.as_ptr().wrapping_add(tile.bytes.len());
    for first in (0..runs).step_by(PANEL_DEPTH / RUN) {
        let depth = (runs - first).min(PANEL_DEPTH / RUN);
        vectorized!(simd, {
            for half in 0..2 {
                let rows =
                    LaneRows::new(simd, &tile.bytes[half * S::LANES * tile.stride..], tile.stride);
                for run in (0..depth).step_by(U::RUNS) {
                    (0..U::RUNS).for_each(|_| fetch_ahead::<S, U>(simd, &mut ahead));
                    let panel = &mut panel[(2 * run + half) * RUN_VECTORS * S::LANES..];
                    let block = rows.part((first + run) / U::RUNS * U::BYTES, U::BYTES);
                    U::block(simd, block, &mut Keep::<U> { panel, ty: PhantomData });
                }
            }
        });
        let (panel, activations) =
            (&panel[..2 * depth * RUN_VECTORS * S::LANES], &activations[first..]);
        let add_panel = match U::CODES {
            Codes::Nibbles => add_panel::<S, 0>,
            Codes::Small => add_panel::<S, 1>,
            Codes::Halved => add_panel::<S, 2>,
            Codes::Wide => add_panel::<S, 3>,
            Codes::LargeHalved => add_panel::<S, 4>,
        };
        add_panel(simd, panel, activations, runs, tokens, sums);
    }
}

/// `CODES` is a [`Codes`] by its position, so that the types of one kind share this code.
#[inline(never)]
fn add_panel<S: Isa, const CODES: usize>(
    simd: S,
    panel: &[u32],
    activations: &[ActivationRun],
    stride: usize,
    tokens: Tokens<'_>,
    sums: &mut [f32],
) {
    vectorized!(simd, {
        let (width, run_words) = (2 * S::LANES, RUN_VECTORS * S::LANES);
        let depth = panel.len() / (2 * run_words);
        let codes =
            [Codes::Nibbles, Codes::Small, Codes::Halved, Codes::Wide, Codes::LargeHalved][CODES];
        for_row_blocks!(S, tokens.len(), |first, TOKENS| {
            let sums = &mut sums[first * width..][..TOKENS * width];
            let mut block = [[splat(simd, 0.0); 2]; TOKENS];
            let mut rows = [activations; TOKENS];
            for token in 0..TOKENS {
                block[token] = [
                    load(simd, &sums[token * width..]),
                    load(simd, &sums[token * width + S::LANES..]),
                ];
                rows[token] = &activations[tokens.row(first + token) * stride..][..depth];
            }
            for (run, kept) in (0..depth).zip(panel.chunks_exact(2 * run_words)) {
                let mut runs = [&rows[0][run]; TOKENS];
                for token in 0..TOKENS {
                    runs[token] = &rows[token][run];
                }
                let weights = [kept_run(simd, kept), kept_run(simd, &kept[run_words..])];
                add_run(simd, codes, weights, runs, &mut block);
            }
            for token in 0..TOKENS {
                store::<S>(block[token][0], &mut sums[token * width..]);
                store::<S>(block[token][1], &mut sums[token * width + S::LANES..]);
            }
        });
    });
}

/// Leaves the products of a tile and some rows of `activations[_, runs]` in `sums`, which are zero.
type Kernel<S> = fn(S, WeightTile<'_>, &[ActivationRun], Tokens<'_>, &mut [u32], &mut [f32]);

/// The kernel of a quantised type, if it has one.
pub fn kernel<S: Isa>(ty: WeightType) -> Option<Kernel<S>> {
    Some(match ty {
        WeightType::Q8_0 => multiply::<S, unpack::Q8_0>,
        WeightType::Q4_0 => multiply::<S, unpack::Q4_0>,
        WeightType::Q4_1 => multiply::<S, unpack::Q4_1>,
        WeightType::Q5_0 => multiply::<S, unpack::Q5_0>,
        WeightType::Q5_1 => multiply::<S, unpack::Q5_1>,
        WeightType::Q2_0 => multiply::<S, unpack::Q2_0>,
        WeightType::Q1_0 => multiply::<S, unpack::Q1_0>,
        WeightType::Q4K => multiply::<S, unpack::KQuant<false>>,
        WeightType::Q5K => multiply::<S, unpack::KQuant<true>>,
        WeightType::Q6K => multiply::<S, unpack::Q6K>,
        WeightType::Q2K => multiply::<S, unpack::Q2K>,
        WeightType::Q3K => multiply::<S, unpack::Q3K>,
        WeightType::Iq4Nl => multiply::<S, unpack::Iq4Nl>,
        WeightType::Iq4Xs => multiply::<S, unpack::Iq4Xs>,
        WeightType::Mxfp4 => multiply::<S, unpack::Mxfp4>,
        WeightType::Nvfp4 => multiply::<S, unpack::Nvfp4>,
        WeightType::Iq3S => multiply::<S, unpack::Iq3S>,
        WeightType::Iq3Xxs => multiply::<S, unpack::Iq3Xxs>,
        WeightType::Iq2S => multiply::<S, unpack::Iq2S>,
        WeightType::Iq2Xs => multiply::<S, unpack::Iq2Xs>,
        WeightType::Iq2Xxs => multiply::<S, unpack::Iq2Xxs>,
        WeightType::Iq1S => multiply::<S, unpack::Iq1S>,
        WeightType::Iq1M => multiply::<S, unpack::Iq1M>,
        _ => return None,
    })
}

fn multiply<S: Isa, U: Unpack>(
    simd: S,
    tile: WeightTile<'_>,
    activations: &[ActivationRun],
    tokens: Tokens<'_>,
    panel: &mut [u32],
    sums: &mut [f32],
) {
    if tokens.len() == 1 {
        let runs = tile.stride / U::BYTES * U::RUNS;
        matvec::<S, U>(simd, tile, &activations[tokens.row(0) * runs..][..runs], sums);
    } else {
        matmul::<S, U>(simd, tile, activations, tokens, panel, sums);
    }
}
