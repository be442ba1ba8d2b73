//! Products of floating-point weights and f32 activations.

use fearless_simd::prelude::*;
use kvern_formats::DenseType;

use super::operands::{PANEL_DEPTH, Tokens, WeightTile};
use crate::isa::{Isa, LaneRows, vectorized};
use crate::tile::{Ahead, Sums, Table, add_product_of_rows};
use crate::vector::{for_dense_type, load, load_dense, prefetch_far, splat, transpose_dense};

/// Floats take four times the room of bytes, so their panels are shallower.
pub const DENSE_PANEL_DEPTH: usize = PANEL_DEPTH / 2;
const PREFETCH_BYTES: usize = 4096;
const CHAINS: usize = 4;

/// The products of a tile and one token, into `sums[2 * LANES]`. This tile may lack rows.
pub fn matvec<S: Isa>(
    simd: S,
    ty: DenseType,
    tile: WeightTile<'_>,
    activations: &[f32],
    sums: &mut [f32],
) {
    vectorized!(
        simd,
        for_dense_type!(ty, {
            let step = CHAINS * S::LANES;
            for (row, sum) in tile.bytes.chunks_exact(tile.stride).zip(sums) {
                let (weights, inputs) =
                    (row.chunks_exact(step * ty.bytes()), activations.chunks_exact(step));
                let vectors = weights.remainder().chunks_exact(S::LANES * ty.bytes());
                let last_inputs = inputs.remainder().chunks_exact(S::LANES);
                let mut rest = 0.0;
                for (weight, input) in
                    vectors.remainder().chunks_exact(ty.bytes()).zip(last_inputs.remainder())
                {
                    rest += value(ty, weight) * input;
                }
                let mut chains = [splat(simd, 0.0); CHAINS];
                for (weights, inputs) in vectors.zip(last_inputs) {
                    prefetch_far(
                        simd,
                        weights.as_ptr().wrapping_add(PREFETCH_BYTES),
                        weights.len(),
                    );
                    chains[0] =
                        load_dense(simd, ty, weights).mul_add(load(simd, inputs), chains[0]);
                }
                for (weights, inputs) in weights.zip(inputs) {
                    prefetch_far(
                        simd,
                        weights.as_ptr().wrapping_add(PREFETCH_BYTES),
                        weights.len(),
                    );
                    for i in 0..CHAINS {
                        let weights = load_dense(simd, ty, &weights[i * S::LANES * ty.bytes()..]);
                        chains[i] = weights.mul_add(load(simd, &inputs[i * S::LANES..]), chains[i]);
                    }
                }
                *sum = ((chains[0] + chains[1]) + (chains[2] + chains[3])).reduce_sum() + rest;
            }
        })
    );
}

fn value(ty: DenseType, bytes: &[u8]) -> f32 {
    let mut value = [0.0];
    ty.decode(bytes, &mut value);
    value[0]
}

/// Adds the products of a tile and some rows of `activations[_, cols]` to `sums[tokens, 2 * LANES]`.
pub fn matmul<S: Isa>(
    simd: S,
    ty: DenseType,
    tile: WeightTile<'_>,
    activations: &[f32],
    tokens: Tokens<'_>,
    panel: &mut [f32],
    sums: &mut [f32],
) {
    let (cols, width) = (tile.stride / ty.bytes(), 2 * S::LANES);
    for first in (0..cols).step_by(DENSE_PANEL_DEPTH) {
        let depth = (cols - first).min(DENSE_PANEL_DEPTH);
        let (start, whole) = (first * ty.bytes(), depth - depth % 16);
        vectorized!(
            simd,
            for_dense_type!(ty, {
                for half in 0..2 {
                    let rows = LaneRows::new(
                        simd,
                        &tile.bytes[half * S::LANES * tile.stride..],
                        tile.stride,
                    );
                    transpose_dense(
                        simd,
                        ty,
                        rows.part(start, whole * ty.bytes()),
                        whole,
                        &mut panel[half * S::LANES..],
                        2 * S::LANES,
                    );
                }
            })
        );
        for column in whole..depth {
            for (row, bytes) in tile.bytes.chunks_exact(tile.stride).enumerate() {
                panel[column * width + row] = value(ty, &bytes[start + column * ty.bytes()..]);
            }
        }
        let sums = Sums { rows: sums.len() / width, values: sums, stride: width, columns: width };
        let left = Table { values: &activations[first..], stride: cols };
        let next_tile = tile.bytes.as_ptr().wrapping_add(tile.bytes.len() + start * width);
        let ahead = Ahead::new(next_tile, 8 * ty.bytes());
        let right = Table { values: panel, stride: width };
        add_product_of_rows(simd, left, move |index| tokens.row(index), right, depth, sums, ahead);
    }
}
