//! Products of quantised weights and activations rounded to bytes.

use std::marker::PhantomData;
use std::ops::Range;

use kvern_formats::WeightType;
use kvern_ops::Batch;

use super::operands::{PANEL_DEPTH, Tokens, WeightTile};
use super::panel::{Keep, PanelInput, RUN_VECTORS, add_panel};
use super::runs::{ActivationRun, add_run};
use super::unpack::{self, Codes, RUN, Run, Sink, Unpack};
use crate::isa::{Extension, Isa, LaneRows, MAX_LANES, Plain, vectorized, with_byte_dots};
use crate::vector::{prefetch_far, splat, store};

/// The most weights in a panel for a few tokens, whose time is that of reading memory. Nothing is
/// fetched while a panel is multiplied, so that must be brief. It is 256 columns of the widest tile,
/// and so whole blocks of every type.
const FEW_TOKENS_PANEL: usize = 256 * 2 * MAX_LANES;

/// Reading across rows defeats the hardware's prefetcher, so each run fetches its share of the
/// rows that come next, in address order. A whole block's share at once would be more than the
/// processor can have under way.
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
        add_run(Plain(self.simd), U::CODES, [run], [&self.activations[index]], &mut self.sums);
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

/// Stores each run in a panel, and fetches its share of the next tile.
struct KeepAndFetch<'a, S, U> {
    simd: S,
    keep: Keep<'a, U>,
    ahead: &'a mut *const u8,
}

impl<S: Isa, U: Unpack> Sink<S> for KeepAndFetch<'_, S, U> {
    #[inline(always)]
    fn take(&mut self, index: usize, run: Run<S>) {
        fetch_ahead::<S, U>(self.simd, self.ahead);
        self.keep.take(index, run);
    }
}

/// Unpacks some `runs` of a tile, which must be whole blocks, into a panel.
fn unpack_panel<S: Isa, U: Unpack>(
    simd: S,
    tile: WeightTile<'_>,
    runs: Range<usize>,
    panel: &mut [u32],
) {
    vectorized!(simd, {
        let (first, depth, width) = (runs.start, runs.len(), 2 * S::LANES);
        let fetched = first / U::RUNS * U::BYTES * width;
        let mut ahead = tile.bytes.as_ptr().wrapping_add(tile.bytes.len() + fetched);
        for half in 0..2 {
            let rows =
                LaneRows::new(simd, &tile.bytes[half * S::LANES * tile.stride..], tile.stride);
            for run in (0..depth).step_by(U::RUNS) {
                let panel = &mut panel[run * RUN_VECTORS * width + half * S::LANES..];
                let block = rows.part((first + run) / U::RUNS * U::BYTES, U::BYTES);
                let keep = Keep::<U> { panel, ty: PhantomData };
                U::block(simd, block, &mut KeepAndFetch { simd, keep, ahead: &mut ahead });
            }
        }
    });
}

/// The code that is particular to one quantised type.
pub struct Kernel<S> {
    ty: WeightType,
    pub codes: Codes,
    matvec: fn(S, WeightTile<'_>, &[ActivationRun], &mut [f32]),
    pub unpack_panel: fn(S, WeightTile<'_>, Range<usize>, &mut [u32]),
}

impl<S: Isa> Kernel<S> {
    fn of<U: Unpack>() -> Self {
        let (ty, codes) = (U::TYPE, U::CODES);
        Self { ty, codes, matvec: matvec::<S, U>, unpack_panel: unpack_panel::<S, U> }
    }

    /// Leaves the products of a tile and some rows of `activations[_, runs]` in
    /// `sums[tokens, 2 * LANES]`, which are zero.
    ///
    /// A panel of the tile is unpacked once, stays in the nearest cache, and meets every token.
    pub fn multiply(
        &self,
        (simd, extension): (S, Extension),
        tile: WeightTile<'_>,
        activations: &[ActivationRun],
        tokens: Tokens<'_>,
        panel: &mut [u32],
        sums: &mut [f32],
    ) {
        let runs = tile.stride / self.ty.block_bytes() * self.ty.block_values() / RUN;
        if tokens.len() == 1 {
            return (self.matvec)(simd, tile, &activations[tokens.row(0) * runs..][..runs], sums);
        }
        let panel_runs = match tokens.len() <= Batch::FEW_TOKENS {
            true => PANEL_DEPTH.min(FEW_TOKENS_PANEL / (2 * S::LANES)) / RUN,
            false => PANEL_DEPTH / RUN,
        };
        for first in (0..runs).step_by(panel_runs) {
            let depth = (runs - first).min(panel_runs);
            let panel = &mut panel[..depth * RUN_VECTORS * 2 * S::LANES];
            (self.unpack_panel)(simd, tile, first..first + depth, panel);
            let input = PanelInput { runs: &activations[first..], stride: runs, tokens };
            with_byte_dots!(simd, extension, |dots, WIDE| {
                add_panel::<_, WIDE>(dots, self.codes, panel, input, sums)
            });
        }
    }
}

/// The kernel of a quantised type, if it has one.
pub fn kernel<S: Isa>(ty: WeightType) -> Option<Kernel<S>> {
    Some(match ty {
        WeightType::Q8_0 => Kernel::of::<unpack::Q8_0>(),
        WeightType::Q4_0 => Kernel::of::<unpack::Q4_0>(),
        WeightType::Q4_1 => Kernel::of::<unpack::Q4_1>(),
        WeightType::Q5_0 => Kernel::of::<unpack::Q5_0>(),
        WeightType::Q5_1 => Kernel::of::<unpack::Q5_1>(),
        WeightType::Q2_0 => Kernel::of::<unpack::Q2_0>(),
        WeightType::Q1_0 => Kernel::of::<unpack::Q1_0>(),
        WeightType::Q4K => Kernel::of::<unpack::KQuant<false>>(),
        WeightType::Q5K => Kernel::of::<unpack::KQuant<true>>(),
        WeightType::Q6K => Kernel::of::<unpack::Q6K>(),
        WeightType::Q2K => Kernel::of::<unpack::Q2K>(),
        WeightType::Q3K => Kernel::of::<unpack::Q3K>(),
        WeightType::Iq4Nl => Kernel::of::<unpack::Iq4Nl>(),
        WeightType::Iq4Xs => Kernel::of::<unpack::Iq4Xs>(),
        WeightType::Mxfp4 => Kernel::of::<unpack::Mxfp4>(),
        WeightType::Nvfp4 => Kernel::of::<unpack::Nvfp4>(),
        WeightType::Iq3S => Kernel::of::<unpack::Iq3S>(),
        WeightType::Iq3Xxs => Kernel::of::<unpack::Iq3Xxs>(),
        WeightType::Iq2S => Kernel::of::<unpack::Iq2S>(),
        WeightType::Iq2Xs => Kernel::of::<unpack::Iq2Xs>(),
        WeightType::Iq2Xxs => Kernel::of::<unpack::Iq2Xxs>(),
        WeightType::Iq1S => Kernel::of::<unpack::Iq1S>(),
        WeightType::Iq1M => Kernel::of::<unpack::Iq1M>(),
        _ => return None,
    })
}
