//! Products of floating-point weights and f32 activations.

use std::array::from_fn;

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

/// The products of a tile and a few rows of `activations[_, cols]`, into `sums[tokens, 2 * LANES]`.
/// This tile may lack rows. A token's sums are added in one order, however many others there are.
pub fn matvec<S: Isa>(
    simd: S,
    ty: DenseType,
    tile: WeightTile<'_>,
    activations: &[f32],
    tokens: Tokens<'_>,
    sums: &mut [f32],
) {
    let (cols, width) = (tile.stride / ty.bytes(), 2 * S::LANES);
    let input = |index: usize| &activations[tokens.row(index) * cols..][..cols];
    // Each token takes a register for each chain.
    let most_at_once = if S::ROW_BLOCK == 6 { 4 } else { 2 };
    let mut first = 0;
    while first < tokens.len() {
        let sums = &mut sums[first * width..];
        first += match (tokens.len() - first).min(most_at_once) {
            4 => multiply_rows::<S, 4>(simd, ty, tile, from_fn(|i| input(first + i)), sums),
            1 => multiply_rows::<S, 1>(simd, ty, tile, [input(first)], sums),
            _ => multiply_rows::<S, 2>(simd, ty, tile, from_fn(|i| input(first + i)), sums),
        };
    }
}

/// Returns how many tokens it has taken.
#[inline(never)]
fn multiply_rows<S: Isa, const TOKENS: usize>(
    simd: S,
    ty: DenseType,
    tile: WeightTile<'_>,
    inputs: [&[f32]; TOKENS],
    sums: &mut [f32],
) -> usize {
    vectorized!(
        simd,
        for_dense_type!(ty, {
            let (cols, step) = (tile.stride / ty.bytes(), CHAINS * S::LANES);
            let (in_steps, in_vectors) = (cols - cols % step, cols - cols % S::LANES);
            for (index, row) in tile.bytes.chunks_exact(tile.stride).enumerate() {
                let mut chains = [[splat(simd, 0.0); CHAINS]; TOKENS];
                let steps = row.chunks_exact(step * ty.bytes());
                for (column, weights) in (0..in_steps).step_by(step).zip(steps) {
                    let ahead = weights.as_ptr().wrapping_add(PREFETCH_BYTES);
                    prefetch_far(simd, ahead, weights.len());
                    let mut vectors = [splat(simd, 0.0); CHAINS];
                    for i in 0..CHAINS {
                        vectors[i] = load_dense(simd, ty, &weights[i * S::LANES * ty.bytes()..]);
                    }
                    for token in 0..TOKENS {
                        let inputs = &inputs[token][column..][..step];
                        for i in 0..CHAINS {
                            let input = load(simd, &inputs[i * S::LANES..]);
                            chains[token][i] = vectors[i].mul_add(input, chains[token][i]);
                        }
                    }
                }
                for column in (in_steps..in_vectors).step_by(S::LANES) {
                    let weights = &row[column * ty.bytes()..];
                    let ahead = weights.as_ptr().wrapping_add(PREFETCH_BYTES);
                    prefetch_far(simd, ahead, S::LANES * ty.bytes());
                    let weights = load_dense(simd, ty, weights);
                    for token in 0..TOKENS {
                        let input = load(simd, &inputs[token][column..]);
                        chains[token][0] = weights.mul_add(input, chains[token][0]);
                    }
                }
                for token in 0..TOKENS {
                    let mut rest = 0.0;
                    for column in in_vectors..cols {
                        rest += value(ty, &row[column * ty.bytes()..]) * inputs[token][column];
                    }
                    let [a, b, c, d] = chains[token];
                    sums[token * 2 * S::LANES + index] = ((a + b) + (c + d)).reduce_sum() + rest;
                }
            }
        })
    );
    TOKENS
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
