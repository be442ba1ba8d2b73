//! A running softmax over pages of scores, and the rounding of its weights to bytes.
//!
//! Each step is its own loop over the queries. A reduction across a vector is a long chain of
//! dependent instructions, and short loops let the processor overlap many of them.

use fearless_simd::prelude::*;
use kvern_formats::PAGE_TOKENS;

use crate::arena::Arena;
use crate::isa::{Isa, vectorized};
use crate::rounding::{ByteScale, peak, refine_row, round_row};
use crate::vector::{exp2, load, scale, splat, store};

/// One query's scores or weights for a page.
pub type PageRow = [f32; PAGE_TOKENS];

/// For each query, in base 2.
pub struct Softmax<'a> {
    /// The highest score so far, to which all weights are relative.
    pub highest: &'a mut [f32],
    pub total: &'a mut [f32],
    /// The last page's part of the total.
    pub page_total: &'a mut [f32],
}

/// Which rows of a page each query sees.
#[derive(Clone, Copy)]
pub struct Visible {
    /// The row of the first `group` queries, which may lie past the page; each later group's is
    /// the next.
    pub first_row: usize,
    pub group: usize,
    /// How many rows a query sees, up to its own.
    pub reach: usize,
}

impl<'a> Softmax<'a> {
    pub fn new(arena: &mut Arena<'a>, queries: usize) -> Self {
        Self {
            highest: arena.take(queries),
            total: arena.take(queries),
            page_total: arena.take(queries),
        }
    }

    pub fn reset(&mut self) {
        self.highest.fill(f32::MIN);
        self.total.fill(0.0);
    }

    /// Turns a page's scores into weights. Where a score is a new high, it rescales that query's
    /// row in each of the tables of `sums`.
    #[inline(never)]
    pub fn weigh<S: Isa>(
        &mut self,
        simd: S,
        scores: &mut [PageRow],
        visible: Option<Visible>,
        sums: [(&mut [f32], usize); 2],
    ) {
        let mask = |scores: &mut [PageRow], value: f32| {
            let Some(Visible { first_row, group, reach }) = visible else { return };
            for (end, scores) in (first_row + 1..).zip(scores.chunks_mut(group)) {
                for scores in scores {
                    scores[..end.saturating_sub(reach).min(PAGE_TOKENS)].fill(value);
                    scores[end.min(PAGE_TOKENS)..].fill(value);
                }
            }
        };
        mask(scores, f32::NEG_INFINITY);
        vectorized!(simd, {
            let (scores, mut sums) = (&mut *scores, sums);
            let (highest, total, page_total) =
                (&mut *self.highest, &mut *self.total, &mut *self.page_total);
            // `page_total` holds each page's highest score for a moment.
            for (scores, page_high) in scores.iter().zip(&mut *page_total) {
                let mut highs = [load(simd, scores), load(simd, &scores[S::LANES..])];
                for index in 2..PAGE_TOKENS / S::LANES {
                    highs[index % 2] =
                        highs[index % 2].max(load(simd, &scores[index * S::LANES..]));
                }
                *page_high = highs[0].max(highs[1]).reduce_max();
            }
            for (query, (highest, &page_high)) in highest.iter_mut().zip(&*page_total).enumerate() {
                if page_high > *highest {
                    let factor = exp2(simd, splat(simd, *highest - page_high))[0];
                    for (sums, width) in &mut sums {
                        scale(simd, &mut sums[query * *width..][..*width], factor);
                    }
                    total[query] *= factor;
                    *highest = page_high;
                }
            }
            for (scores, &highest) in scores.iter_mut().zip(&*highest) {
                for scores in scores.chunks_exact_mut(S::LANES) {
                    store::<S>(exp2(simd, load(simd, scores) - highest), scores);
                }
            }
            mask(scores, 0.0);
            for ((weights, page_total), total) in scores.iter().zip(page_total).zip(total) {
                let mut totals = [load(simd, weights), load(simd, &weights[S::LANES..])];
                for index in 2..PAGE_TOKENS / S::LANES {
                    totals[index % 2] += load(simd, &weights[index * S::LANES..]);
                }
                *page_total = (totals[0] + totals[1]).reduce_sum();
                *total += *page_total;
            }
        });
    }
}

/// Weights times their rows' steps, as bytes under one step for each query.
pub struct RoundedWeights<'a> {
    /// What is still to be rounded.
    exact: &'a mut [PageRow],
    /// `[queries, PAGE_TOKENS / 4]`
    pub quads: &'a mut [u32],
    pub scales: &'a mut [ByteScale],
}

impl<'a> RoundedWeights<'a> {
    pub fn new(arena: &mut Arena<'a>, queries: usize) -> Self {
        Self {
            exact: arena.take(queries),
            quads: arena.take(queries * PAGE_TOKENS / 4),
            scales: arena.take(queries),
        }
    }

    /// Rounds `weights * steps`.
    #[inline(never)]
    pub fn round<S: Isa>(&mut self, simd: S, weights: &[PageRow], steps: &PageRow) {
        vectorized!(simd, {
            let (exact, scales, steps) = (&mut *self.exact, &mut *self.scales, *steps);
            for ((exact, weights), scale) in exact.iter_mut().zip(weights).zip(&mut *scales) {
                for row in (0..PAGE_TOKENS).step_by(S::LANES) {
                    store::<S>(
                        load(simd, &weights[row..]) * load(simd, &steps[row..]),
                        &mut exact[row..],
                    );
                }
                scale.step = peak(simd, exact);
            }
            for ((exact, quads), scale) in
                exact.iter_mut().zip(self.quads.chunks_exact_mut(PAGE_TOKENS / 4)).zip(scales)
            {
                *scale = round_row(simd, exact, scale.step, quads);
            }
        });
    }

    /// Rounds what the last rounding left over.
    #[inline(never)]
    pub fn refine<S: Isa>(&mut self, simd: S) {
        vectorized!(simd, {
            let quads = self.quads.chunks_exact_mut(PAGE_TOKENS / 4);
            for ((exact, quads), scale) in self.exact.iter_mut().zip(quads).zip(&mut *self.scales) {
                *scale = refine_row(simd, exact, scale.step, quads);
            }
        });
    }
}
