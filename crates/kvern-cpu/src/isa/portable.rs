//! Plain Rust, for processors that have none of the other instruction sets.

use fearless_simd::Fallback;
use fearless_simd::prelude::*;
use half::f16;

use super::Isa;

impl Isa for Fallback {
    const ROW_BLOCK: usize = 4;
    const BIAS: u8 = 0;

    #[inline(always)]
    fn dot_small(self, sums: Self::i32s, small: Self::u32s, signed: Self::u32s) -> Self::i32s {
        let (a, b): ([i8; 16], [i8; 16]) = (bytemuck::cast(*small), bytemuck::cast(*signed));
        let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
        Self::i32s::from_fn(self, |lane| {
            sums[lane] + (4 * lane..4 * lane + 4).map(product).sum::<i32>()
        })
    }

    #[inline(always)]
    fn load_halves(self, bytes: &[u8]) -> Self::f32s {
        Self::f32s::from_fn(self, |lane| {
            f16::from_le_bytes([bytes[2 * lane], bytes[2 * lane + 1]]).to_f32()
        })
    }

    #[inline(always)]
    fn store_halves(self, values: Self::f32s, bytes: &mut [u8]) {
        bytes[..8]
            .copy_from_slice(values.map(|value| f16::from_f32(value).to_le_bytes()).as_flattened());
    }

    #[inline(always)]
    fn low_halves(self, words: Self::u32s) -> Self::f32s {
        Self::f32s::from_fn(self, |lane| f16::from_bits(words[lane] as u16).to_f32())
    }

    #[inline(always)]
    unsafe fn transposed_words(self, first: *const u8, stride: usize) -> [Self::u32s; 4] {
        // SAFETY: the caller promises 16 readable bytes in each of the four rows.
        let rows: [[u32; 4]; 4] = std::array::from_fn(|row| unsafe {
            first.add(row * stride).cast::<[u32; 4]>().read_unaligned()
        });
        std::array::from_fn(|word| Self::u32s::from_fn(self, |row| rows[row][word]))
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}
}
