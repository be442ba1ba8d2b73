//! NEON with the dot-product extension. Rust has no stable intrinsics for `sdot`, for f16 or for
//! prefetching, so those are single instructions of assembly.

use std::arch::aarch64::*;
use std::arch::asm;

use fearless_simd::Neon;
use fearless_simd::prelude::*;

use super::Isa;

impl Isa for Neon {
    const ROW_BLOCK: usize = 6;
    const BIAS: u8 = 0;

    #[inline(always)]
    fn dot_small(self, sums: Self::i32s, small: Self::u32s, signed: Self::u32s) -> Self::i32s {
        let mut sums: int32x4_t = sums.into();
        // SAFETY: this crate takes a `Neon` token only from `Level::available`, which checks for
        // the extension. The instruction touches only its operands.
        unsafe {
            asm!(
                ".arch_extension dotprod",
                "sdot {sums:v}.4s, {a:v}.16b, {b:v}.16b",
                sums = inout(vreg) sums,
                a = in(vreg) uint32x4_t::from(small),
                b = in(vreg) uint32x4_t::from(signed),
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums.simd_into(self)
    }

    #[inline(always)]
    fn load_halves(self, bytes: &[u8]) -> Self::f32s {
        // SAFETY: the token proves NEON, and the slice has the 8 bytes that are read.
        widen(unsafe { vreinterpret_u16_u8(vld1_u8(bytes[..8].as_ptr())) }).simd_into(self)
    }

    #[inline(always)]
    fn store_halves(self, values: Self::f32s, bytes: &mut [u8]) {
        let halves: uint8x8_t;
        // SAFETY: `fcvtn` is part of NEON, and the slice has the 8 bytes that are written.
        unsafe {
            asm!(
                "fcvtn {halves:v}.4h, {values:v}.4s",
                halves = lateout(vreg) halves,
                values = in(vreg) float32x4_t::from(values),
                options(pure, nomem, nostack),
            );
            vst1_u8(bytes[..8].as_mut_ptr(), halves);
        }
    }

    #[inline(always)]
    fn low_halves(self, words: Self::u32s) -> Self::f32s {
        // SAFETY: the token proves NEON.
        widen(unsafe { vmovn_u32(words.into()) }).simd_into(self)
    }

    #[inline(always)]
    unsafe fn transposed_words(self, first: *const u8, stride: usize) -> [Self::u32s; 4] {
        // SAFETY: the token proves NEON, and the caller that rows 0 to 3 are readable.
        unsafe {
            let row = |index: usize| vreinterpretq_u32_u8(vld1q_u8(first.add(index * stride)));
            let (even, odd) = (vzipq_u32(row(0), row(2)), vzipq_u32(row(1), row(3)));
            let (low, high) = (vzipq_u32(even.0, odd.0), vzipq_u32(even.1, odd.1));
            [
                low.0.simd_into(self),
                low.1.simd_into(self),
                high.0.simd_into(self),
                high.1.simd_into(self),
            ]
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch cannot fault, and changes nothing that a program can see.
        unsafe {
            asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}

#[inline(always)]
fn widen(halves: uint16x4_t) -> float32x4_t {
    let values: float32x4_t;
    // SAFETY: `fcvtl` is part of NEON, which every AArch64 target of Rust's has.
    unsafe {
        asm!(
            "fcvtl {values:v}.4s, {halves:v}.4h",
            values = lateout(vreg) values,
            halves = in(vreg) halves,
            options(pure, nomem, nostack),
        );
    }
    values
}
