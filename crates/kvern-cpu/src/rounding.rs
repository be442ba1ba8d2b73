//! Rounding rows of values to signed bytes, for the byte dot products.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;

use crate::isa::Isa;
use crate::vector::{ROUNDER, load};

/// How a row of bytes stands for values: each is `step * byte`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ByteScale {
    pub step: f32,
    /// The sum of the bytes, which any bias or offset of the other operand multiplies.
    pub sum: i32,
}

/// The largest magnitude among whole vectors; NaN if any value is.
#[inline(always)]
pub fn peak<S: Isa>(simd: S, values: &[f32]) -> f32 {
    let mut largest = S::u32s::splat(simd, 0);
    for values in values.chunks_exact(S::LANES) {
        largest = largest.max(load(simd, values).abs().to_bits());
    }
    f32::from_bits(largest.reduce_max())
}

/// Rounds whole vectors to bytes, with `peak` becoming 127.
#[inline(always)]
pub fn round_row<S: Isa>(simd: S, values: &[f32], peak: f32, quads: &mut [u32]) -> ByteScale {
    let inverse = if peak > 1e-34 { 127.0 / peak } else { 0.0 };
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut quads[..values.len() / 4]);
    let mut sums = S::u32s::splat(simd, 0);
    for (values, bytes) in values.chunks_exact(S::LANES).zip(bytes.chunks_exact_mut(S::LANES)) {
        let rounded = load(simd, values).mul_add(inverse, ROUNDER).to_bits();
        simd.store_low_bytes(rounded, bytes);
        sums += rounded;
    }
    let rounders = ROUNDER.to_bits().wrapping_mul(values.len() as u32);
    ByteScale { step: peak * (1.0 / 127.0), sum: sums.reduce_sum().wrapping_sub(rounders) as i32 }
}

/// Takes from `values` what [`round_row`] made of them under `step`, and rounds the remainder.
#[inline(always)]
pub fn refine_row<S: Isa>(simd: S, values: &mut [f32], step: f32, quads: &mut [u32]) -> ByteScale {
    let bytes: &[i8] = bytemuck::cast_slice(quads);
    values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value -= step * f32::from(byte));
    // The remainder is at most half a step, and a little for rounding.
    round_row(simd, values, 0.501 * step, quads)
}
