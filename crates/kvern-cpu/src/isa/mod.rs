//! What the kernels need beyond `fearless_simd`: byte dot products, f16 and strided loads.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use fearless_simd::prelude::*;

/// The most 32-bit lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// An instruction set. In a vector of `u32`, each lane holds a *quad* of four bytes.
pub trait Isa: Simd {
    /// The number of 32-bit lanes.
    const LANES: usize = Self::f32s::LEN;
    /// How many rows of sums, two vectors each, fit the registers when each sum needs two.
    const ROW_BLOCK: usize;
    /// What must be added to each byte of the first operand of [`Self::dot_wide`].
    const BIAS: u8;

    /// `sums + Σ small·signed` over each quad, for bytes of `small` in `0..128`.
    fn dot_small(self, sums: Self::i32s, small: Self::u32s, signed: Self::u32s) -> Self::i32s;

    /// `sums + Σ (a + BIAS)·signed` over each quad, where `biased` holds `a + BIAS` for any signed
    /// byte `a`. No byte of `signed` may be -128.
    #[inline(always)]
    fn dot_wide(self, sums: Self::i32s, biased: Self::u32s, signed: Self::u32s) -> Self::i32s {
        self.dot_small(sums, biased, signed)
    }

    /// The first `LANES` f16 values of `bytes`.
    fn load_halves(self, bytes: &[u8]) -> Self::f32s;

    /// Rounds to nearest into the first `LANES` f16 values of `bytes`.
    fn store_halves(self, values: Self::f32s, bytes: &mut [u8]);

    /// The f16 in the low half of each lane.
    fn low_halves(self, words: Self::u32s) -> Self::f32s;

    /// Transposes 16 bytes of each of `LANES` rows: lane `r` of vector `i` is word `i` of row `r`.
    ///
    /// # Safety
    ///
    /// The 16 bytes at `first + r * stride` must be readable for each `r` below `LANES`.
    unsafe fn transposed_words(self, first: *const u8, stride: usize) -> [Self::u32s; 4];

    /// Starts to bring a line into the cache. Any address is allowed.
    fn prefetch(self, address: *const u8);
}

/// Runs a block with the instructions of `$simd` enabled. What it calls must be inlined into it.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.vectorize(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// `LANES` equal rows of bytes, read a column at a time with one row in each lane.
#[derive(Clone, Copy)]
pub struct LaneRows<'a, S> {
    simd: S,
    /// From the current column of the first row. `LANES - 1` strides and `width` bytes follow.
    first: *const u8,
    stride: usize,
    width: usize,
    rows: std::marker::PhantomData<&'a [u8]>,
}

impl<'a, S: Isa> LaneRows<'a, S> {
    /// The first `LANES` rows of `bytes`.
    #[inline(always)]
    pub fn new(simd: S, bytes: &'a [u8], stride: usize) -> Self {
        assert!(stride <= bytes.len() / S::LANES);
        Self { simd, first: bytes.as_ptr(), stride, width: stride, rows: std::marker::PhantomData }
    }

    /// `width` bytes of each row, from `offset`.
    #[inline(always)]
    pub fn part(self, offset: usize, width: usize) -> Self {
        assert!(offset <= self.width && width <= self.width - offset);
        Self { first: self.first.wrapping_add(offset), width, ..self }
    }

    /// The four words at a byte offset.
    #[inline(always)]
    pub fn words(self, offset: usize) -> [S::u32s; 4] {
        // SAFETY: `part` checks that the 16 bytes lie inside each row, and `new` that the rows
        // lie inside the borrowed slice.
        unsafe { self.simd.transposed_words(self.part(offset, 16).first, self.stride) }
    }
}
