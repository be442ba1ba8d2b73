//! What the kernels need beyond `fearless_simd`: byte dot products, f16 and strided loads.

#[cfg(target_arch = "x86_64")]
mod amx;
mod dots;
mod extension;
#[cfg(target_arch = "aarch64")]
mod i8mm;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_dots;

use fearless_simd::prelude::*;

#[cfg(target_arch = "x86_64")]
pub use self::amx::{Amx, TileRegisters};
pub use self::dots::{ByteDots, Floats, Ints, Plain, Registers};
pub use self::extension::Extension;
pub(crate) use self::extension::with_byte_dots;
#[cfg(target_arch = "aarch64")]
pub use self::i8mm::I8mm;
#[cfg(target_arch = "x86_64")]
pub use self::x86_dots::{Avx512Bw, AvxVnni};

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
    /// Whether [`Self::dot_short`] keeps its sums in 16 bits.
    const HAS_SHORT_SUMS: bool = false;

    /// `sums + Σ small·signed` over each quad, for bytes of `small` in `0..128`.
    fn dot_small(self, sums: Self::i32s, small: Self::u32s, signed: Self::u32s) -> Self::i32s;

    /// `sums + Σ (a + BIAS)·signed` over each quad, where `biased` holds `a + BIAS` for any signed
    /// byte `a`. No byte of `signed` may be -128.
    #[inline(always)]
    fn dot_wide(self, sums: Self::i32s, biased: Self::u32s, signed: Self::u32s) -> Self::i32s {
        self.dot_small(sums, biased, signed)
    }

    /// As [`Self::dot_small`], into sums that only [`Self::widened`] can read. The largest bytes
    /// of `small`, one from each call, must add up to at most 128.
    #[inline(always)]
    fn dot_short(self, sums: Self::i32s, small: Self::u32s, signed: Self::u32s) -> Self::i32s {
        self.dot_small(sums, small, signed)
    }

    /// The sums that [`Self::dot_short`] made from zeros.
    #[inline(always)]
    fn widened(self, sums: Self::i32s) -> Self::i32s {
        sums
    }

    /// The first `LANES` f16 values of `bytes`.
    fn load_halves(self, bytes: &[u8]) -> Self::f32s;

    /// Rounds to nearest into the first `LANES` f16 values of `bytes`.
    fn store_halves(self, values: Self::f32s, bytes: &mut [u8]);

    /// Stores the low byte of each lane in the first `LANES` bytes.
    #[inline(always)]
    fn store_low_bytes(self, words: Self::u32s, bytes: &mut [u8]) {
        let halves = words.narrow(words);
        bytes[..Self::LANES].copy_from_slice(&halves.narrow(halves).as_slice()[..Self::LANES]);
    }

    /// The f16 in the low half of each lane.
    fn low_halves(self, words: Self::u32s) -> Self::f32s;

    /// The entry at each lane's index.
    ///
    /// On Zen 3 these loads beat AVX2's gather instruction by a third, but only if the indices
    /// were stored well before. So a kernel works out those of a whole block first.
    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32; N], indices: &Indices<Self, N>) -> Self::u32s {
        let mut entries = [0; MAX_LANES];
        for (entry, &index) in entries.iter_mut().zip(indices.0.as_slice()) {
            // SAFETY: every index is below `N`.
            *entry = unsafe { *table.get_unchecked(index as usize) };
        }
        Self::u32s::from_slice(self, &entries[..Self::LANES])
    }

    /// Transposes 16 bytes of each of `LANES` rows: lane `r` of vector `i` is word `i` of row `r`.
    ///
    /// # Safety
    ///
    /// The 16 bytes at `first + r * stride` must be readable for each `r` below `LANES`.
    unsafe fn transposed_words(self, first: *const u8, stride: usize) -> [Self::u32s; 4];

    /// As [`Self::transposed_words`], for 32 bytes.
    ///
    /// # Safety
    ///
    /// The 32 bytes at `first + r * stride` must be readable for each `r` below `LANES`.
    #[inline(always)]
    unsafe fn transposed_eight_words(self, first: *const u8, stride: usize) -> [Self::u32s; 8] {
        // SAFETY: these are the two halves of what the caller vouches for.
        unsafe {
            joined(
                self.transposed_words(first, stride),
                self.transposed_words(first.add(16), stride),
            )
        }
    }

    /// Starts to bring a line into the cache. Any address is allowed.
    fn prefetch(self, address: *const u8);

    /// The same for a stream of weights, which is read only some thousands of bytes later.
    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        self.prefetch(address);
    }
}

/// An index below `N` in each lane.
#[derive(Clone, Copy)]
pub struct Indices<S: Isa, const N: usize>(S::u32s);

impl<S: Isa, const N: usize> Indices<S, N> {
    /// Takes the low bits of each word. `N` must be a power of two.
    #[inline(always)]
    pub fn new(words: S::u32s) -> Self {
        Self(words & const { N as u32 - 1 })
    }
}

#[inline(always)]
pub fn joined<V: Copy>([a, b, c, d]: [V; 4], [e, f, g, h]: [V; 4]) -> [V; 8] {
    [a, b, c, d, e, f, g, h]
}

/// Runs a block with the instructions of `$simd` enabled. What it calls must be inlined into it,
/// and a variable that it captures is not a constant inside it. The optimiser also reloads what is
/// captured after every store, so hot loops start by copying their operands into locals.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.vectorize(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// The same range of bytes in each of `LANES` rows, read with one row in each lane.
#[derive(Clone, Copy)]
pub struct LaneRows<'a, S> {
    simd: S,
    /// At least `LANES` rows.
    bytes: &'a [u8],
    stride: usize,
    /// `start + width` is at most the stride.
    start: usize,
    width: usize,
}

impl<'a, S: Isa> LaneRows<'a, S> {
    /// The first `LANES` rows of `bytes`.
    #[inline(always)]
    pub fn new(simd: S, bytes: &'a [u8], stride: usize) -> Self {
        assert!(stride <= bytes.len() / S::LANES);
        Self { simd, bytes, stride, start: 0, width: stride }
    }

    /// `width` bytes of each row, from `offset`.
    #[inline(always)]
    pub fn part(self, offset: usize, width: usize) -> Self {
        assert!(offset <= self.width && width <= self.width - offset);
        Self { start: self.start + offset, width, ..self }
    }

    /// The same range with `extra` more bytes in front, if the rows have them.
    #[inline(always)]
    pub fn extended_back(self, extra: usize) -> Option<Self> {
        Some(Self { start: self.start.checked_sub(extra)?, width: self.width + extra, ..self })
    }

    /// The four words at a byte offset.
    #[inline(always)]
    pub fn words(self, offset: usize) -> [S::u32s; 4] {
        let start = self.part(offset, 16).start;
        // SAFETY: `part` checks that these bytes lie in each row, and `new` that the rows exist.
        unsafe { self.simd.transposed_words(self.bytes.as_ptr().add(start), self.stride) }
    }

    /// The eight words at a byte offset.
    #[inline(always)]
    pub fn eight_words(self, offset: usize) -> [S::u32s; 8] {
        let start = self.part(offset, 32).start;
        // SAFETY: as for `words`.
        unsafe { self.simd.transposed_eight_words(self.bytes.as_ptr().add(start), self.stride) }
    }
}
