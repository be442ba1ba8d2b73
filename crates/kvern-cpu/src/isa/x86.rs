//! AVX-512 with VNNI, and AVX2.
//!
//! Holding an `Avx512` or an `Avx2` proves that the processor has those instructions, which is
//! all that the intrinsics that touch no memory ask for.

use std::arch::asm;
use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::{Avx2, Avx512, u32x16};

use super::{Indices, Isa, joined};

impl Isa for Avx512 {
    const ROW_BLOCK: usize = 6;
    const BIAS: u8 = 128;

    #[inline(always)]
    fn dot_small(self, sums: Self::i32s, small: Self::u32s, signed: Self::u32s) -> Self::i32s {
        // SAFETY: the token proves VNNI.
        unsafe { _mm512_dpbusd_epi32(sums.into(), small.into(), signed.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn load_halves(self, bytes: &[u8]) -> Self::f32s {
        // SAFETY: the token proves AVX-512, and the slice has the 32 bytes that are read.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(bytes[..32].as_ptr().cast())) }.simd_into(self)
    }

    #[inline(always)]
    fn store_halves(self, values: Self::f32s, bytes: &mut [u8]) {
        // SAFETY: the token proves AVX-512, and the slice has the 32 bytes that are written.
        unsafe {
            let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values.into());
            _mm256_storeu_si256(bytes[..32].as_mut_ptr().cast(), halves);
        }
    }

    #[inline(always)]
    fn store_low_bytes(self, words: Self::u32s, bytes: &mut [u8]) {
        // SAFETY: the token proves AVX-512, and the slice has the 16 bytes that are written.
        unsafe {
            _mm_storeu_si128(bytes[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(words.into()))
        }
    }

    #[inline(always)]
    fn low_halves(self, words: Self::u32s) -> Self::f32s {
        // SAFETY: the token proves AVX-512.
        unsafe { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(words.into())) }.simd_into(self)
    }

    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32; N], indices: &Indices<Self, N>) -> Self::u32s {
        // SAFETY: the token proves AVX-512, and every index is below `N`.
        unsafe { _mm512_i32gather_epi32::<4>(indices.0.into(), table.as_ptr().cast()) }
            .simd_into(self)
    }

    #[inline(always)]
    unsafe fn transposed_words(self, first: *const u8, stride: usize) -> [Self::u32s; 4] {
        let stride = opaque(stride);
        // SAFETY: the token proves AVX-512, and the caller that rows 0 to 15 are readable.
        unsafe {
            // Vector `i` takes rows i, i + 4, i + 8 and i + 12, one in each 128-bit lane.
            let mut rows = [_mm512_setzero_si512(); 4];
            for (i, vector) in rows.iter_mut().enumerate() {
                let row = first.add(i * stride);
                *vector = _mm512_castsi128_si512(_mm_loadu_si128(row.cast()));
                *vector =
                    _mm512_inserti32x4::<1>(*vector, _mm_loadu_si128(row.add(4 * stride).cast()));
                *vector =
                    _mm512_inserti32x4::<2>(*vector, _mm_loadu_si128(row.add(8 * stride).cast()));
                *vector =
                    _mm512_inserti32x4::<3>(*vector, _mm_loadu_si128(row.add(12 * stride).cast()));
            }
            transpose_within_lanes(self, rows)
        }
    }

    #[inline(always)]
    unsafe fn transposed_eight_words(self, first: *const u8, stride: usize) -> [Self::u32s; 8] {
        let stride = opaque(stride);
        // SAFETY: the token proves AVX-512, and the caller that rows 0 to 15 are readable.
        unsafe {
            // As above, but one load fetches both halves of a row, and a shuffle parts them.
            let [mut front, mut back] = [[_mm512_setzero_si512(); 4]; 2];
            for i in 0..4 {
                let mut pairs = [_mm512_setzero_si512(); 2];
                for (j, pair) in pairs.iter_mut().enumerate() {
                    let row = first.add((i + 8 * j) * stride);
                    *pair = _mm512_castsi256_si512(_mm256_loadu_si256(row.cast()));
                    *pair = _mm512_inserti32x8::<1>(
                        *pair,
                        _mm256_loadu_si256(row.add(4 * stride).cast()),
                    );
                }
                front[i] = _mm512_shuffle_i32x4::<0b10_00_10_00>(pairs[0], pairs[1]);
                back[i] = _mm512_shuffle_i32x4::<0b11_01_11_01>(pairs[0], pairs[1]);
            }
            joined(transpose_within_lanes(self, front), transpose_within_lanes(self, back))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        prefetch(address);
    }

    /// Into the second cache, which can wait for more lines at once than the first. The AVX2 kernels
    /// are bound by their arithmetic, and gain nothing from that.
    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        // SAFETY: every x86-64 processor has the instruction, and it cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

/// Transposes the 4 x 4 words that the vectors have in each 128-bit lane.
#[inline(always)]
fn transpose_within_lanes(simd: Avx512, [a, b, c, d]: [__m512i; 4]) -> [u32x16<Avx512>; 4] {
    // SAFETY: the token proves AVX-512.
    unsafe {
        let (low_ab, high_ab) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
        let (low_cd, high_cd) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
        [
            _mm512_unpacklo_epi64(low_ab, low_cd).simd_into(simd),
            _mm512_unpackhi_epi64(low_ab, low_cd).simd_into(simd),
            _mm512_unpacklo_epi64(high_ab, high_cd).simd_into(simd),
            _mm512_unpackhi_epi64(high_ab, high_cd).simd_into(simd),
        ]
    }
}

/// Hides a stride from the optimiser, which would otherwise work out all 16 rows' addresses ahead
/// of the loop, run out of registers, and fetch each from the stack.
#[inline(always)]
fn opaque(mut stride: usize) -> usize {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {0} */", inout(reg) stride, options(nomem, nostack, preserves_flags)) };
    stride
}

impl Isa for Avx2 {
    const ROW_BLOCK: usize = 3;
    const BIAS: u8 = 0;
    const HAS_SHORT_SUMS: bool = true;

    #[inline(always)]
    fn dot_small(self, sums: Self::i32s, small: Self::u32s, signed: Self::u32s) -> Self::i32s {
        sums + self.widened(self.dot_short(Self::i32s::splat(self, 0), small, signed))
    }

    #[inline(always)]
    fn dot_short(self, sums: Self::i32s, small: Self::u32s, signed: Self::u32s) -> Self::i32s {
        // SAFETY: the token proves AVX2.
        unsafe {
            // Each 16-bit sum takes two products from a call, and so stays within 2 · 128 · 127.
            let pairs = _mm256_maddubs_epi16(small.into(), signed.into());
            _mm256_add_epi16(sums.into(), pairs).simd_into(self)
        }
    }

    #[inline(always)]
    fn widened(self, sums: Self::i32s) -> Self::i32s {
        // SAFETY: the token proves AVX2.
        unsafe { _mm256_madd_epi16(sums.into(), _mm256_set1_epi16(1)).simd_into(self) }
    }

    #[inline(always)]
    fn dot_wide(self, sums: Self::i32s, biased: Self::u32s, signed: Self::u32s) -> Self::i32s {
        // SAFETY: the token proves AVX2.
        let (magnitudes, signed) = unsafe {
            (_mm256_abs_epi8(biased.into()), _mm256_sign_epi8(signed.into(), biased.into()))
        };
        self.dot_small(sums, magnitudes.simd_into(self), signed.simd_into(self))
    }

    #[inline(always)]
    fn load_halves(self, bytes: &[u8]) -> Self::f32s {
        // SAFETY: the token proves F16C, and the slice has the 16 bytes that are read.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(bytes[..16].as_ptr().cast())) }.simd_into(self)
    }

    #[inline(always)]
    fn store_halves(self, values: Self::f32s, bytes: &mut [u8]) {
        // SAFETY: the token proves F16C, and the slice has the 16 bytes that are written.
        unsafe {
            let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values.into());
            _mm_storeu_si128(bytes[..16].as_mut_ptr().cast(), halves);
        }
    }

    #[inline(always)]
    fn low_halves(self, words: Self::u32s) -> Self::f32s {
        let low: __m256i = (words & 0xffff).into();
        // SAFETY: the token proves AVX2 and F16C.
        unsafe {
            let halves =
                _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low));
            _mm256_cvtph_ps(halves).simd_into(self)
        }
    }

    #[inline(always)]
    unsafe fn transposed_words(self, first: *const u8, stride: usize) -> [Self::u32s; 4] {
        // SAFETY: the token proves AVX2, and the caller that rows 0 to 7 are readable.
        unsafe {
            // Vector `i` takes rows i and i + 4, one in each 128-bit lane.
            let mut rows = [_mm256_setzero_si256(); 4];
            for (i, vector) in rows.iter_mut().enumerate() {
                *vector = _mm256_loadu2_m128i(
                    first.add((i + 4) * stride).cast(),
                    first.add(i * stride).cast(),
                );
            }
            let [a, b, c, d] = rows;
            let (low_ab, high_ab) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (low_cd, high_cd) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            [
                _mm256_unpacklo_epi64(low_ab, low_cd).simd_into(self),
                _mm256_unpackhi_epi64(low_ab, low_cd).simd_into(self),
                _mm256_unpacklo_epi64(high_ab, high_cd).simd_into(self),
                _mm256_unpackhi_epi64(high_ab, high_cd).simd_into(self),
            ]
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        prefetch(address);
    }
}

#[inline(always)]
fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 processor has the instruction, and it cannot fault.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}
