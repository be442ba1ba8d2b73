//! Arithmetic on one row of values. Everything here is inlined into a vectorized caller.

use fearless_simd::prelude::*;
use kvern_formats::{DenseType, MAX_MAGNITUDE};

use crate::isa::{Isa, LaneRows, MAX_LANES};

/// Adding this to a small `f32` leaves it rounded, as an integer, in the low bits of the sum.
pub const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
pub fn splat<S: Isa>(simd: S, value: f32) -> S::f32s {
    S::f32s::splat(simd, value)
}

/// The first `LANES` values.
#[inline(always)]
pub fn load<S: Isa>(simd: S, values: &[f32]) -> S::f32s {
    S::f32s::from_slice(simd, &values[..S::LANES])
}

#[inline(always)]
pub fn store<S: Isa>(vector: S::f32s, values: &mut [f32]) {
    vector.store_slice(&mut values[..S::LANES]);
}

/// As [`load`], with zeros for what a short slice lacks.
#[inline(always)]
pub fn load_some<S: Isa>(simd: S, values: &[f32]) -> S::f32s {
    if values.len() >= S::LANES {
        return load(simd, values);
    }
    let mut padded = [0.0; MAX_LANES];
    padded[..values.len()].copy_from_slice(values);
    load(simd, &padded)
}

/// As [`store`], for as many lanes as there is room for.
#[inline(always)]
pub fn store_some<S: Isa>(vector: S::f32s, values: &mut [f32]) {
    if values.len() >= S::LANES {
        return store::<S>(vector, values);
    }
    let mut padded = [0.0; MAX_LANES];
    store::<S>(vector, &mut padded);
    values.copy_from_slice(&padded[..values.len()]);
}

/// The first `LANES` words of unaligned bytes.
#[inline(always)]
pub fn load_words<S: Isa>(simd: S, bytes: &[u8]) -> S::u32s {
    S::u8s::from_slice(simd, &bytes[..4 * S::LANES]).bitcast()
}

#[inline(always)]
pub fn to_float<S: Isa>(words: S::u32s) -> S::f32s {
    words.bitcast::<S::i32s>().to_float()
}

#[inline(always)]
pub fn dot<S: Isa>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let (a, b) = (a.chunks_exact(S::LANES), b[..a.len()].chunks_exact(S::LANES));
    let rest: f32 = a.remainder().iter().zip(b.remainder()).map(|(x, y)| x * y).sum();
    let mut sums = splat(simd, 0.0);
    for (a, b) in a.zip(b) {
        sums = load(simd, a).mul_add(load(simd, b), sums);
    }
    sums.reduce_sum() + rest
}

/// `sums += factor * values`, over whole vectors.
#[inline(always)]
pub fn add_multiple<S: Isa>(simd: S, sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sums, values) in sums.chunks_exact_mut(S::LANES).zip(values.chunks_exact(S::LANES)) {
        store::<S>(load(simd, values).mul_add(factor, load(simd, sums)), sums);
    }
}

/// `values *= factor`, over whole vectors.
#[inline(always)]
pub fn scale<S: Isa>(simd: S, values: &mut [f32], factor: f32) {
    for values in values.chunks_exact_mut(S::LANES) {
        store::<S>(load(simd, values) * factor, values);
    }
}

/// Sets whole vectors. For a short row this is quicker than a call to `memset`.
#[inline(always)]
pub fn fill<S: Isa>(simd: S, values: &mut [f32], value: f32) {
    for values in values.chunks_exact_mut(S::LANES) {
        store::<S>(splat(simd, value), values);
    }
}

/// `2^x` within 6·10⁻⁶, for `x` up to 126. It levels off at 2⁻⁸⁰, where products stay normal.
#[inline(always)]
pub fn exp2<S: Isa>(simd: S, x: S::f32s) -> S::f32s {
    let x = splat(simd, -80.0).max(x);
    let shifted = x + ROUNDER;
    let fraction = x - (shifted - ROUNDER);
    // A least-squares fit of the relative error on [-½, ½].
    let mut power = splat(simd, 0.009_590_214);
    for coefficient in [0.055_870_6, 0.240_236_8, 0.693_128, 1.0] {
        power = power.mul_add(fraction, coefficient);
    }
    (power.to_bits() + (shifted.to_bits() << 23)).bitcast()
}

/// The vector form of [`kvern_formats::finite`], with a limit of its own.
#[inline(always)]
pub fn finite_within<S: Isa>(simd: S, values: S::f32s, limit: f32) -> S::f32s {
    values.is_nan().select(splat(simd, 0.0), values.max(-limit).min(limit))
}

/// The first `LANES` values of a floating-point type.
#[inline(always)]
pub fn load_dense<S: Isa>(simd: S, ty: DenseType, bytes: &[u8]) -> S::f32s {
    match ty {
        DenseType::F32 => load_words(simd, bytes).bitcast(),
        DenseType::F16 => simd.load_halves(bytes),
        DenseType::BF16 => {
            let mut words = [0; MAX_LANES];
            for (word, half) in words.iter_mut().zip(bytes[..2 * S::LANES].as_chunks().0) {
                *word = u32::from(u16::from_le_bytes(*half)) << 16;
            }
            S::u32s::from_slice(simd, &words[..S::LANES]).bitcast()
        }
    }
}

/// As [`DenseType::decode`].
#[inline(always)]
pub fn decode_dense<S: Isa>(simd: S, ty: DenseType, bytes: &[u8], values: &mut [f32]) {
    let whole = values.len() - values.len() % S::LANES;
    let (values, rest) = values.split_at_mut(whole);
    let stored = bytes[..whole * ty.bytes()].chunks_exact(S::LANES * ty.bytes());
    for (values, stored) in values.chunks_exact_mut(S::LANES).zip(stored) {
        store::<S>(load_dense(simd, ty, stored), values);
    }
    if !rest.is_empty() {
        ty.decode(&bytes[whole * ty.bytes()..], rest);
    }
}

/// As [`DenseType::encode`], and then fills the rest of `bytes` with zeros.
#[inline(always)]
pub fn encode_dense<S: Isa>(simd: S, ty: DenseType, values: &[f32], bytes: &mut [u8]) {
    let (bytes, padding) = bytes.split_at_mut(values.len() * ty.bytes());
    let mut values = values.chunks_exact(S::LANES);
    let mut parts = bytes.chunks_exact_mut(S::LANES * ty.bytes());
    for (values, bytes) in (&mut values).zip(&mut parts) {
        let limit =
            if ty == DenseType::F16 { half::f16::MAX.to_f32_const() } else { MAX_MAGNITUDE };
        let values = finite_within(simd, load(simd, values), limit);
        match ty {
            DenseType::F32 => values.to_bytes().store_slice(bytes),
            DenseType::F16 => simd.store_halves(values, bytes),
            DenseType::BF16 => {
                let bits = values.to_bits();
                let nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
                for (half, word) in bytes.as_chunks_mut().0.iter_mut().zip(nearest_even.as_slice())
                {
                    *half = (*word as u16).to_le_bytes();
                }
            }
        }
    }
    if !values.remainder().is_empty() {
        ty.encode(values.remainder(), parts.into_remainder());
    }
    if !padding.is_empty() {
        padding.fill(0);
    }
}

/// Expands `count` values of each of `LANES` rows, into `columns[value * stride + row]`.
/// `count` must be a multiple of 16.
#[inline(always)]
pub fn transpose_dense<S: Isa>(
    simd: S,
    ty: DenseType,
    rows: LaneRows<'_, S>,
    count: usize,
    columns: &mut [f32],
    stride: usize,
) {
    let (per_word, parts) = (4 / ty.bytes(), count * ty.bytes() / 32);
    for part in 0..parts {
        let columns =
            &mut columns[part * 8 * per_word * stride..][..(8 * per_word - 1) * stride + S::LANES];
        let words = rows.eight_words(32 * part);
        for index in 0..8 {
            let word = words[index];
            let (first, second) = match ty {
                DenseType::F32 => (word.bitcast(), None),
                DenseType::F16 => (simd.low_halves(word), Some(simd.low_halves(word >> 16))),
                DenseType::BF16 => ((word << 16).bitcast(), Some((word & 0xffff_0000).bitcast())),
            };
            store::<S>(first, &mut columns[index * per_word * stride..]);
            if let Some(second) = second {
                store::<S>(second, &mut columns[(2 * index + 1) * stride..]);
            }
        }
    }
}

/// Prefetches `bytes` from `start`.
#[inline(always)]
pub fn prefetch<S: Isa>(simd: S, start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        simd.prefetch(start.wrapping_add(64 * line));
    }
}

/// The same with [`Isa::prefetch_far`].
#[inline(always)]
pub fn prefetch_far<S: Isa>(simd: S, start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        simd.prefetch_far(start.wrapping_add(64 * line));
    }
}

/// Runs `$body` with `$ty` as a constant, so that the loops inside are compiled for each type.
macro_rules! for_dense_type {
    ($ty:ident, $body:expr) => {
        match $ty {
            DenseType::F32 => {
                let $ty = DenseType::F32;
                $body
            }
            DenseType::F16 => {
                let $ty = DenseType::F16;
                $body
            }
            DenseType::BF16 => {
                let $ty = DenseType::BF16;
                $body
            }
        }
    };
}
pub(crate) use for_dense_type;
