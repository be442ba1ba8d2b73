//! Arm's i8mm, whose `smmla` multiplies eight bytes of two tokens by eight bytes of two rows: twice
//! the work of an `sdot`.

use std::arch::aarch64::*;
use std::arch::asm;
use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Neon, u32x4};

use super::{ByteDots, Isa, Plain, Registers};

/// Made only by [`Self::detect`].
#[derive(Debug, Clone, Copy)]
pub struct I8mm(Neon);

impl I8mm {
    pub fn detect(simd: Neon) -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("i8mm").then_some(Self(simd))
    }

    /// Adds `[2 tokens][8] · [2 rows][8]` to the `[2 tokens][2 rows]` of `sums`.
    #[inline(always)]
    fn smmla(self, mut sums: uint64x2_t, tokens: uint64x2_t, rows: uint32x4_t) -> uint64x2_t {
        // SAFETY: the token proves i8mm, and the instruction touches only its operands.
        unsafe {
            asm!(
                ".arch_extension i8mm",
                "smmla {sums:v}.4s, {tokens:v}.16b, {rows:v}.16b",
                sums = inout(vreg) sums,
                tokens = in(vreg) tokens,
                rows = in(vreg) rows,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}

/// Only weights are multiplied in blocks. Attention keeps `sdot`.
impl ByteDots for I8mm {
    type Registers = Neon;
    const ROW_BLOCK: usize = Neon::ROW_BLOCK;
    const BIAS: u8 = Neon::BIAS;

    #[inline(always)]
    fn registers(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.vectorize(body)
    }

    #[inline(always)]
    fn dot_small(self, sums: u32x4<Neon>, small: u32x4<Neon>, signed: u32x4<Neon>) -> u32x4<Neon> {
        Plain(self.0).dot_small(sums, small, signed)
    }

    #[inline(always)]
    fn dot_wide(self, sums: u32x4<Neon>, biased: u32x4<Neon>, signed: u32x4<Neon>) -> u32x4<Neon> {
        Plain(self.0).dot_wide(sums, biased, signed)
    }

    /// Two quads of four rows become eight bytes of rows 0 and 1, and eight of rows 2 and 3.
    #[inline(always)]
    fn arrange(self, quads: &mut [u32]) {
        for pair in quads.chunks_exact_mut(4 * Neon::LANES) {
            let (even, odd) = pair.split_at_mut(2 * Neon::LANES);
            for (even, odd) in even.as_chunks_mut::<4>().0.iter_mut().zip(odd.chunks_exact_mut(4)) {
                let (first, second) = (self.0.load_ints(even), self.0.load_ints(odd));
                first.zip_low(second).store_slice(even);
                first.zip_high(second).store_slice(odd);
            }
        }
    }

    #[inline(always)]
    fn dot_block<const WIDE: usize, const TOKENS: usize>(
        self,
        weights: [[u32x4<Neon>; 8]; WIDE],
        tokens: [&[u32; 8]; TOKENS],
        quads: Range<usize>,
    ) -> Option<[[u32x4<Neon>; WIDE]; TOKENS]> {
        let mut dots = [[self.0.splat_int(0); WIDE]; TOKENS];
        for pair in 0..TOKENS.div_ceil(2) {
            // A last token without a partner is paired with itself.
            let (first, second) = (2 * pair, (2 * pair + 1).min(TOKENS - 1));
            // SAFETY: the token proves NEON, and each load reads the two words of its slice.
            unsafe {
                // `[WIDE][rows 0 and 1, rows 2 and 3]`
                let mut sums = [[vdupq_n_u64(0); 2]; WIDE];
                for quad in quads.clone().step_by(2) {
                    let both = vreinterpretq_u64_u32(vcombine_u32(
                        vld1_u32(tokens[first][quad..quad + 2].as_ptr()),
                        vld1_u32(tokens[second][quad..quad + 2].as_ptr()),
                    ));
                    for w in 0..WIDE {
                        for rows in 0..2 {
                            sums[w][rows] =
                                self.smmla(sums[w][rows], both, weights[w][quad + rows].into());
                        }
                    }
                }
                for w in 0..WIDE {
                    let [low, high] = sums[w];
                    dots[second][w] =
                        vreinterpretq_u32_u64(vzip2q_u64(low, high)).simd_into(self.0);
                    dots[first][w] = vreinterpretq_u32_u64(vzip1q_u64(low, high)).simd_into(self.0);
                }
            }
        }
        Some(dots)
    }
}
