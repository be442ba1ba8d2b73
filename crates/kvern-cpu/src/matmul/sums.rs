//! What is done with the `[tokens, 2 * LANES]` sums of a tile.

use std::ops::Range;

use kvern_formats::Gating;

use super::operands::{Linear, Tokens};
use crate::activation::gated;
use crate::arena::Disjoint;
use crate::isa::{Isa, vectorized};
use crate::vector::{load, scale, splat, store};

/// Applies the matrix's own scale, and the bias of these `rows`.
pub fn scale_and_bias<S: Isa>(
    simd: S,
    Linear { matrix, bias }: Linear<'_>,
    rows: &Range<usize>,
    sums: &mut [f32],
) {
    if matrix.scale() != 1.0 {
        vectorized!(simd, scale(simd, sums, matrix.scale()));
    }
    if let Some(bias) = bias {
        vectorized!(simd, {
            let bias = &bias[rows.clone()];
            for sums in sums.chunks_exact_mut(2 * S::LANES) {
                sums.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
            }
        });
    }
}

/// `gates = gating(gates, ups)`
pub fn apply_gating<S: Isa>(simd: S, gating: Gating, gates: &mut [f32], ups: &[f32]) {
    vectorized!(simd, {
        #[allow(clippy::redundant_locals, reason = "a copy is not read again after each store")]
        let gating = gating;
        for (gates, ups) in gates.chunks_exact_mut(S::LANES).zip(ups.chunks_exact(S::LANES)) {
            store::<S>(gated(simd, gating, load(simd, gates), load(simd, ups)), gates);
        }
    });
}

/// Where the sums of a product go.
pub struct Output<'a> {
    /// `[tokens, features]`
    pub values: Disjoint<'a, f32>,
    pub features: usize,
    /// Whether the sums are added to what is there.
    pub accumulate: bool,
}

impl Output<'_> {
    /// # Safety
    ///
    /// No other thread may be using these features of these tokens.
    pub unsafe fn write_tile<S: Isa>(
        &self,
        simd: S,
        sums: &[f32],
        tokens: Tokens<'_>,
        features: Range<usize>,
    ) {
        vectorized!(simd, {
            for (index, sums) in sums.chunks_exact(2 * S::LANES).take(tokens.len()).enumerate() {
                let start = tokens.row(index) * self.features + features.start;
                // SAFETY: that is what the caller promises.
                let output = unsafe { self.values.part(start, features.len()) };
                write(simd, output, sums, self.accumulate);
            }
        });
    }
}

/// Stores or adds one token's part of a tile.
#[inline(always)]
fn write<S: Isa>(simd: S, output: &mut [f32], sums: &[f32], accumulate: bool) {
    if output.len() == 2 * S::LANES {
        for start in [0, S::LANES] {
            let held = if accumulate { load(simd, &output[start..]) } else { splat(simd, 0.0) };
            store::<S>(held + load(simd, &sums[start..]), &mut output[start..]);
        }
    } else {
        for (output, sum) in output.iter_mut().zip(sums) {
            *output = if accumulate { *output + sum } else { *sum };
        }
    }
}
