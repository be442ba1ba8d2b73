//! A *panel*: some columns of a tile of quantised weights, unpacked once to meet many tokens.
//!
//! It is `[runs][RUN_VECTORS][2 * LANES]`. A run's vectors are its eight quads, and then a scale
//! and an offset for each of its parts.

use std::marker::PhantomData;

use fearless_simd::prelude::*;

use super::operands::Tokens;
use super::runs::{ActivationRun, add_run};
use super::unpack::{Codes, Run, Sink, Unpack};
use crate::isa::{ByteDots, Isa, Registers, vectorized};
use crate::tile::for_row_blocks;

pub const RUN_VECTORS: usize = 12;

/// Stores the runs of a block, for `LANES` of a tile's rows.
pub struct Keep<'a, U> {
    /// From the first of those rows in the block's first run.
    pub panel: &'a mut [u32],
    pub ty: PhantomData<U>,
}

impl<S: Isa, U: Unpack> Sink<S> for Keep<'_, U> {
    #[inline(always)]
    fn take(&mut self, index: usize, run: Run<S>) {
        let width = 2 * S::LANES;
        let kept = &mut self.panel[index * RUN_VECTORS * width..][..RUN_VECTORS * width - S::LANES];
        for i in 0..8 {
            run.quads[i].store_slice(&mut kept[i * width..][..S::LANES]);
        }
        for part in 0..U::CODES.parts() {
            run.scales[part].to_bits().store_slice(&mut kept[(8 + 2 * part) * width..][..S::LANES]);
            run.offsets[part]
                .to_bits()
                .store_slice(&mut kept[(9 + 2 * part) * width..][..S::LANES]);
        }
    }
}

/// One register of rows of a run, whose first word is `kept[0]`, in a panel of `width` rows.
#[inline(always)]
pub fn kept_run<R: Registers>(registers: R, kept: &[u32], width: usize) -> Run<R> {
    let mut quads = [registers.splat_int(0); 8];
    for i in 0..8 {
        quads[i] = registers.load_ints(&kept[i * width..]);
    }
    let floats: &[f32] = bytemuck::cast_slice(&kept[8 * width..]);
    Run {
        quads,
        scales: [registers.load_floats(floats), registers.load_floats(&floats[2 * width..])],
        offsets: [
            registers.load_floats(&floats[width..]),
            registers.load_floats(&floats[3 * width..]),
        ],
    }
}

/// The activations that meet a panel.
#[derive(Clone, Copy)]
pub struct PanelInput<'a> {
    /// `[_, stride]`, from the panel's first run.
    pub runs: &'a [ActivationRun],
    pub stride: usize,
    pub tokens: Tokens<'a>,
}

/// Adds the products of a panel and some tokens to `sums[tokens, tile]`, where a tile is `WIDE`
/// registers. This may leave the panel in another order.
pub fn add_panel<D: ByteDots, const WIDE: usize>(
    dots: D,
    codes: Codes,
    panel: &mut [u32],
    input: PanelInput<'_>,
    sums: &mut [f32],
) {
    let add = match codes {
        Codes::Nibbles => add_panel_of::<D, WIDE, 0>,
        Codes::Small => add_panel_of::<D, WIDE, 1>,
        Codes::Halved => add_panel_of::<D, WIDE, 2>,
        Codes::Wide => add_panel_of::<D, WIDE, 3>,
        Codes::LargeHalved => add_panel_of::<D, WIDE, 4>,
    };
    add(dots, panel, input, sums);
}

/// `CODES` is a [`Codes`] by its position, so that the types of one kind share this code.
#[inline(never)]
fn add_panel_of<D: ByteDots, const WIDE: usize, const CODES: usize>(
    dots: D,
    panel: &mut [u32],
    PanelInput { runs: activations, stride, tokens }: PanelInput<'_>,
    sums: &mut [f32],
) {
    vectorized!(dots, {
        let (registers, lanes) = (dots.registers(), D::Registers::WIDTH);
        let width = WIDE * lanes;
        let depth = panel.len() / (RUN_VECTORS * width);
        let codes =
            [Codes::Nibbles, Codes::Small, Codes::Halved, Codes::Wide, Codes::LargeHalved][CODES];
        for kept in panel.chunks_exact_mut(RUN_VECTORS * width) {
            dots.arrange(&mut kept[..8 * width]);
        }
        for_row_blocks!(D, tokens.len(), |first, TOKENS| {
            let sums = &mut sums[first * width..][..TOKENS * width];
            let mut block = [[registers.splat_float(0.0); WIDE]; TOKENS];
            let mut rows = [activations; TOKENS];
            for token in 0..TOKENS {
                for w in 0..WIDE {
                    block[token][w] = registers.load_floats(&sums[token * width + w * lanes..]);
                }
                rows[token] = &activations[tokens.row(first + token) * stride..][..depth];
            }
            for (run, kept) in (0..depth).zip(panel.chunks_exact(RUN_VECTORS * width)) {
                let mut runs = [&rows[0][run]; TOKENS];
                for token in 0..TOKENS {
                    runs[token] = &rows[token][run];
                }
                let mut weights = [kept_run(registers, kept, width); WIDE];
                for w in 1..WIDE {
                    weights[w] = kept_run(registers, &kept[w * lanes..], width);
                }
                add_run(dots, codes, weights, runs, &mut block);
            }
            for token in 0..TOKENS {
                for w in 0..WIDE {
                    registers.store_floats(block[token][w], &mut sums[token * width + w * lanes..]);
                }
            }
        });
    });
}
