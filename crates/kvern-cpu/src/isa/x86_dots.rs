//! The extensions of AVX2: VNNI on its own registers, and the AVX-512 of Skylake and Cascade Lake.
//!
//! Each token is made only by its `detect`, so it proves what that checks.

use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::{Avx2, u32x8};

use super::{ByteDots, Isa, Registers};

/// Calls `$body` with `$features` enabled, beside all that an `Avx2` token proves. With fewer, the
/// functions of `fearless_simd` could not be inlined into it.
macro_rules! over_avx2 {
    ($features:literal, $body:expr) => {{
        #[target_feature(
            enable = "avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,fxsr,lzcnt,movbe,popcnt,xsave"
        )]
        #[target_feature(enable = $features)]
        #[inline]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        enabled($body)
    }};
}

/// Flipping these bits adds 128 to signed bytes.
const SIGN_BITS: u32 = 0x8080_8080;

#[derive(Debug, Clone, Copy)]
pub struct AvxVnni(Avx2);

impl AvxVnni {
    pub fn detect(simd: Avx2) -> Option<Self> {
        is_x86_feature_detected!("avxvnni").then_some(Self(simd))
    }
}

impl ByteDots for AvxVnni {
    type Registers = Avx2;
    const ROW_BLOCK: usize = 4;
    const BIAS: u8 = Avx2::BIAS;
    const EXTRA_BIAS: u8 = 128;

    #[inline(always)]
    fn registers(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: the token proves these features.
        unsafe { over_avx2!("avxvnni", body) }
    }

    #[inline(always)]
    fn dot_small(self, sums: u32x8<Avx2>, small: u32x8<Avx2>, signed: u32x8<Avx2>) -> u32x8<Avx2> {
        // SAFETY: the token proves AVX-VNNI.
        unsafe { _mm256_dpbusd_avx_epi32(sums.into(), small.into(), signed.into()) }
            .simd_into(self.0)
    }

    #[inline(always)]
    fn dot_wide(self, sums: u32x8<Avx2>, biased: u32x8<Avx2>, signed: u32x8<Avx2>) -> u32x8<Avx2> {
        self.dot_small(sums, biased ^ SIGN_BITS, signed)
    }
}

/// AVX-512 F and BW, in whose registers a pair of AVX2's fits.
#[derive(Debug, Clone, Copy)]
pub struct Zmm(Avx2);

impl Registers for Zmm {
    const WIDTH: usize = 16;
    type Ints = __m512i;
    type Floats = __m512;

    #[inline(always)]
    fn load_ints(self, words: &[u32]) -> __m512i {
        // SAFETY: the token proves AVX-512, and the slice has the 16 words that are read.
        unsafe { _mm512_loadu_si512(words[..16].as_ptr().cast()) }
    }

    #[inline(always)]
    fn splat_int(self, word: u32) -> __m512i {
        // SAFETY: the token proves AVX-512.
        unsafe { _mm512_set1_epi32(word.cast_signed()) }
    }

    #[inline(always)]
    fn add_ints(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: the token proves AVX-512.
        unsafe { _mm512_add_epi32(a, b) }
    }

    #[inline(always)]
    fn ints_to_floats(self, sums: __m512i) -> __m512 {
        // SAFETY: the token proves AVX-512.
        unsafe { _mm512_cvtepi32_ps(sums) }
    }

    #[inline(always)]
    fn load_floats(self, values: &[f32]) -> __m512 {
        // SAFETY: the token proves AVX-512, and the slice has the 16 values that are read.
        unsafe { _mm512_loadu_ps(values[..16].as_ptr()) }
    }

    #[inline(always)]
    fn store_floats(self, floats: __m512, values: &mut [f32]) {
        // SAFETY: the token proves AVX-512, and the slice has the 16 values that are written.
        unsafe { _mm512_storeu_ps(values[..16].as_mut_ptr(), floats) }
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> __m512 {
        // SAFETY: the token proves AVX-512.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn mul_floats(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: the token proves AVX-512.
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add_floats(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: the token proves AVX-512.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn fetch(self, address: *const u8) {
        self.0.prefetch(address);
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Avx512Bw<const VNNI: bool>(Zmm);

impl<const VNNI: bool> Avx512Bw<VNNI> {
    pub fn detect(simd: Avx2) -> Option<Self> {
        let has_all = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        has_all.then_some(Self(Zmm(simd)))
    }
}

/// Without VNNI these are AVX2's sequences, twice as wide.
impl<const VNNI: bool> ByteDots for Avx512Bw<VNNI> {
    type Registers = Zmm;
    const ROW_BLOCK: usize = 6;
    const BIAS: u8 = Avx2::BIAS;
    const EXTRA_BIAS: u8 = if VNNI { 128 } else { 0 };
    const HAS_SHORT_SUMS: bool = !VNNI;

    #[inline(always)]
    fn registers(self) -> Zmm {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: the token proves these features.
        unsafe {
            if VNNI {
                over_avx2!("avx512f,avx512bw,avx512vnni", body)
            } else {
                over_avx2!("avx512f,avx512bw", body)
            }
        }
    }

    #[inline(always)]
    fn dot_small(self, sums: __m512i, small: __m512i, signed: __m512i) -> __m512i {
        if VNNI {
            return self.dot_short(sums, small, signed);
        }
        self.0.add_ints(sums, self.widened(self.dot_short(self.0.splat_int(0), small, signed)))
    }

    #[inline(always)]
    fn dot_wide(self, sums: __m512i, biased: __m512i, signed: __m512i) -> __m512i {
        // SAFETY: the token proves AVX-512 BW.
        unsafe {
            if VNNI {
                let unsigned = _mm512_xor_si512(biased, self.0.splat_int(SIGN_BITS));
                return self.dot_small(sums, unsigned, signed);
            }
            // The signs move to the other operand.
            let is_negative = _mm512_movepi8_mask(biased);
            let signed = _mm512_mask_sub_epi8(signed, is_negative, _mm512_setzero_si512(), signed);
            self.dot_small(sums, _mm512_abs_epi8(biased), signed)
        }
    }

    #[inline(always)]
    fn dot_short(self, sums: __m512i, small: __m512i, signed: __m512i) -> __m512i {
        // SAFETY: the token proves AVX-512 BW, and VNNI where it says so.
        unsafe {
            if VNNI {
                _mm512_dpbusd_epi32(sums, small, signed)
            } else {
                _mm512_add_epi16(sums, _mm512_maddubs_epi16(small, signed))
            }
        }
    }

    #[inline(always)]
    fn widened(self, sums: __m512i) -> __m512i {
        // SAFETY: the token proves AVX-512 BW.
        if VNNI { sums } else { unsafe { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) } }
    }
}
