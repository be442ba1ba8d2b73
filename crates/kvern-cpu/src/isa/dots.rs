//! The instructions of the innermost loops of products of bytes.
//!
//! Those loops are most of a prompt's time, and many processors have an *extension* that suits
//! them better than their [`Isa`] does. So they are written over the two traits here, and compiled
//! once more for each extension. Sums of bytes are exact, so an extension changes no result.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::Isa;

/// Vectors of 32-bit lanes, and the little that a product does with them besides its dots.
pub trait Registers: Copy {
    /// The number of lanes.
    const WIDTH: usize;
    /// Quads of bytes, or their signed sums.
    type Ints: Copy;
    type Floats: Copy;

    /// The first `WIDTH` words.
    fn load_ints(self, words: &[u32]) -> Self::Ints;
    fn splat_int(self, word: u32) -> Self::Ints;
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Takes the lanes as signed.
    fn ints_to_floats(self, sums: Self::Ints) -> Self::Floats;

    /// The first `WIDTH` values.
    fn load_floats(self, values: &[f32]) -> Self::Floats;
    fn store_floats(self, floats: Self::Floats, values: &mut [f32]);
    fn splat_float(self, value: f32) -> Self::Floats;
    fn mul_floats(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`
    fn mul_add_floats(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    /// As [`Isa::prefetch`].
    fn fetch(self, address: *const u8);
}

impl<S: Isa> Registers for S {
    const WIDTH: usize = S::LANES;
    type Ints = S::u32s;
    type Floats = S::f32s;

    #[inline(always)]
    fn load_ints(self, words: &[u32]) -> S::u32s {
        S::u32s::from_slice(self, &words[..S::LANES])
    }

    #[inline(always)]
    fn splat_int(self, word: u32) -> S::u32s {
        S::u32s::splat(self, word)
    }

    #[inline(always)]
    fn add_ints(self, a: S::u32s, b: S::u32s) -> S::u32s {
        a + b
    }

    #[inline(always)]
    fn ints_to_floats(self, sums: S::u32s) -> S::f32s {
        sums.bitcast::<S::i32s>().to_float()
    }

    #[inline(always)]
    fn load_floats(self, values: &[f32]) -> S::f32s {
        S::f32s::from_slice(self, &values[..S::LANES])
    }

    #[inline(always)]
    fn store_floats(self, floats: S::f32s, values: &mut [f32]) {
        floats.store_slice(&mut values[..S::LANES]);
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> S::f32s {
        S::f32s::splat(self, value)
    }

    #[inline(always)]
    fn mul_floats(self, a: S::f32s, b: S::f32s) -> S::f32s {
        a * b
    }

    #[inline(always)]
    fn mul_add_floats(self, a: S::f32s, b: S::f32s, c: S::f32s) -> S::f32s {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn fetch(self, address: *const u8) {
        self.prefetch(address);
    }
}

pub type Ints<D> = <<D as ByteDots>::Registers as Registers>::Ints;
pub type Floats<D> = <<D as ByteDots>::Registers as Registers>::Floats;

/// Dot products of bytes. A value proves that the processor has their instructions.
///
/// What has the name of an item of [`Isa`] has its meaning too.
pub trait ByteDots: Copy {
    type Registers: Registers;
    /// How many rows of sums fit the registers, each row as wide as a tile.
    const ROW_BLOCK: usize;
    /// That of the [`Isa`] which prepares the operands.
    const BIAS: u8;
    /// What [`Self::dot_wide`] itself adds to each byte of `biased`, for an instruction that takes
    /// only unsigned bytes there. The caller starts its sums so as to cancel it.
    const EXTRA_BIAS: u8 = 0;
    const HAS_SHORT_SUMS: bool = false;

    fn registers(self) -> Self::Registers;

    /// Runs `body` with the instructions enabled, for [`super::vectorized`].
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    fn dot_small(self, sums: Ints<Self>, small: Ints<Self>, signed: Ints<Self>) -> Ints<Self>;

    fn dot_wide(self, sums: Ints<Self>, biased: Ints<Self>, signed: Ints<Self>) -> Ints<Self>;

    #[inline(always)]
    fn dot_short(self, sums: Ints<Self>, small: Ints<Self>, signed: Ints<Self>) -> Ints<Self> {
        self.dot_small(sums, small, signed)
    }

    #[inline(always)]
    fn widened(self, sums: Ints<Self>) -> Ints<Self> {
        sums
    }

    /// Puts the `[8 quads][tile]` of a run of weights in the order that [`Self::dot_block`] takes.
    #[inline(always)]
    fn arrange(self, _quads: &mut [u32]) {}

    /// Where an instruction multiplies several rows by several tokens: the sums over some `quads`
    /// of a run, for `WIDE` vectors of rows and each token.
    #[inline(always)]
    fn dot_block<const WIDE: usize, const TOKENS: usize>(
        self,
        _weights: [[Ints<Self>; 8]; WIDE],
        _tokens: [&[u32; 8]; TOKENS],
        _quads: Range<usize>,
    ) -> Option<[[Ints<Self>; WIDE]; TOKENS]> {
        None
    }
}

/// An instruction set's own dot products.
#[derive(Clone, Copy)]
pub struct Plain<S>(pub S);

impl<S: Isa> ByteDots for Plain<S> {
    type Registers = S;
    const ROW_BLOCK: usize = S::ROW_BLOCK;
    const BIAS: u8 = S::BIAS;
    const HAS_SHORT_SUMS: bool = S::HAS_SHORT_SUMS;

    #[inline(always)]
    fn registers(self) -> S {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.vectorize(body)
    }

    #[inline(always)]
    fn dot_small(self, sums: S::u32s, small: S::u32s, signed: S::u32s) -> S::u32s {
        self.0.dot_small(sums.bitcast(), small, signed).bitcast()
    }

    #[inline(always)]
    fn dot_wide(self, sums: S::u32s, biased: S::u32s, signed: S::u32s) -> S::u32s {
        self.0.dot_wide(sums.bitcast(), biased, signed).bitcast()
    }

    #[inline(always)]
    fn dot_short(self, sums: S::u32s, small: S::u32s, signed: S::u32s) -> S::u32s {
        self.0.dot_short(sums.bitcast(), small, signed).bitcast()
    }

    #[inline(always)]
    fn widened(self, sums: S::u32s) -> S::u32s {
        self.0.widened(sums.bitcast()).bitcast()
    }
}
