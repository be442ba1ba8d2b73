//! The types whose codes are indices into a grid: `IQ3`, `IQ2` and `IQ1`.
//!
//! One gather fetches an entry for each row, as the positions of its values among the grid's
//! levels. A sign joins each position as its fourth bit, and a byte shuffle makes that a code.

use fearless_simd::prelude::*;
use kvern_formats::{Grid, IQ1_DELTA, WeightType};

use super::{
    Codes, NIBBLES, NibbleTable, Run, Sink, Unpack, add_where_set, from_byte, look_up, nibble_table,
};
use crate::isa::{Isa, LaneRows, joined};
use crate::vector::to_float;

/// A grid, in the form that the kernels read.
struct Codebook<const ENTRIES: usize> {
    /// The positions of values 0 to 3 in the low nibbles, and of any others in the high ones.
    entries: [u32; ENTRIES],
    /// The code of each position, and from 8 on of its negative.
    codes: NibbleTable,
    /// The code that stands for 0.
    zero: u8,
}

impl<const ENTRIES: usize> Codebook<ENTRIES> {
    /// The codes count in steps of `unit`, which must divide every level.
    const fn new(ty: WeightType, unit: i8) -> Self {
        let Some(Grid { width, levels, values }) = ty.grid() else { panic!("there is no grid") };
        assert!(values.len() == ENTRIES * *width);
        let mut entries = [0; ENTRIES];
        let mut i = 0;
        while i < values.len() {
            let mut position = 0;
            while levels[position] != values[i] {
                position += 1;
            }
            entries[i / *width] |= (position as u32) << (i % 4 * 8 + i % *width / 4 * 4);
            i += 1;
        }

        let mut signed = [0; 16];
        let mut position = 0;
        while position < levels.len() {
            assert!(levels[position] % unit == 0);
            signed[position] = levels[position] / unit;
            signed[position + 8] = -signed[position];
            position += 1;
        }
        let zero = signed[levels.len() - 1] as u8;
        Self { entries, codes: nibble_table(signed, zero), zero }
    }

    /// The positions of a run's values, from its four indices into a grid of width 8.
    #[inline(always)]
    fn positions<S: Isa>(&self, simd: S, indices: [S::u32s; 4]) -> [S::u32s; 8] {
        let mut quads = joined(indices, indices);
        for i in 0..4 {
            let entry = simd.gather(&self.entries, indices[i]);
            quads[2 * i] = entry & NIBBLES;
            quads[2 * i + 1] = (entry >> 4) & NIBBLES;
        }
        quads
    }

    /// A run whose value `i` is negative where bit `i` of `signs` is set.
    #[inline(always)]
    fn signed_run<S: Isa>(
        &self,
        simd: S,
        positions: [S::u32s; 8],
        signs: S::u32s,
        scales: [S::f32s; 2],
    ) -> Run<S> {
        let quads = look_up(simd, &self.codes, add_where_set(simd, positions, signs, 8));
        Run::centred(quads, scales, f32::from(self.zero))
    }
}

static IQ3_S: Codebook<512> = Codebook::new(WeightType::Iq3S, 1);
static IQ3_XXS: Codebook<256> = Codebook::new(WeightType::Iq3Xxs, 2);
static IQ2_S: Codebook<1024> = Codebook::new(WeightType::Iq2S, 1);
static IQ2_XS: Codebook<512> = Codebook::new(WeightType::Iq2Xs, 1);
static IQ2_XXS: Codebook<256> = Codebook::new(WeightType::Iq2Xxs, 1);
static IQ1: Codebook<2048> = Codebook::new(WeightType::Iq1S, 1);

/// The `d` that starts a block, and the 64 bytes after it as two words for each run.
#[inline(always)]
fn scale_and_word_pairs<S: Isa>(simd: S, block: LaneRows<'_, S>) -> (S::f32s, [[S::u32s; 8]; 2]) {
    (simd.low_halves(block.words(0)[0]), [block.eight_words(2), block.eight_words(34)])
}

/// Four indices. Each is a byte of `low`, under the bits that start every `stride` bits of `high`.
/// What lies above a whole index is left there, since a gather ignores it.
#[inline(always)]
fn indices<S: Isa>(low: S::u32s, high: S::u32s, stride: u32) -> [S::u32s; 4] {
    let mut indices = [low; 4];
    for i in 0..4 {
        indices[i] = ((low >> (8 * i as u32)) & 0xff) | ((high >> (stride * i as u32)) << 8);
    }
    indices
}

/// As [`indices`], into a grid of 256 entries.
#[inline(always)]
fn byte_indices<S: Isa>(word: S::u32s) -> [S::u32s; 4] {
    [word, word >> 8, word >> 16, word >> 24]
}

/// `d * (2s + 1)`, for the stored scale `s` in the lowest `bits` of a word.
#[inline(always)]
fn odd_multiple<S: Isa>(d: S::f32s, word: S::u32s, bits: u32) -> S::f32s {
    to_float::<S>(word & ((1 << bits) - 1)).mul_add(d + d, d)
}

/// Completes each byte of seven signs with an eighth, so that an even number of them are set.
#[inline(always)]
fn with_eighth_signs<S: Isa>(sevens: S::u32s) -> S::u32s {
    let mut parity = sevens ^ (sevens << 4);
    parity ^= parity << 2;
    parity ^= parity << 1;
    sevens | (parity & 0x8080_8080)
}

/// A run's signs, from the four sets of seven at the bottom of a word.
#[inline(always)]
fn packed_signs<S: Isa>(word: S::u32s) -> S::u32s {
    let halves = (word & 0x3fff) | ((word << 2) & 0x3fff_0000);
    with_eighth_signs::<S>((halves & 0x007f_007f) | ((halves << 1) & 0x7f00_7f00))
}

pub struct Iq3S;

impl Unpack for Iq3S {
    const TYPE: WeightType = WeightType::Iq3S;
    const CODES: Codes = Codes::Small;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let (d, words) = scale_and_word_pairs(simd, block);
        let ninth_bits = block.words(66);
        let signs = block.eight_words(74);
        let scales = block.words(94)[3];
        for (index, &[first, second]) in words.as_flattened().as_chunks().0.iter().enumerate() {
            let high = from_byte::<S>(&ninth_bits, index);
            let mut quads =
                joined(indices::<S>(first, high, 1), indices::<S>(second, high >> 4, 1));
            for quad in &mut quads {
                *quad = simd.gather(&IQ3_S.entries, *quad);
            }
            let scale = odd_multiple::<S>(d, scales >> (4 * index as u32), 4);
            sink.take(index, IQ3_S.signed_run(simd, quads, signs[index], [scale; 2]));
        }
    }
}

pub struct Iq3Xxs;

impl Unpack for Iq3Xxs {
    const TYPE: WeightType = WeightType::Iq3Xxs;
    const CODES: Codes = Codes::Halved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let (d, words) = scale_and_word_pairs(simd, block);
        let signs_and_scales = block.eight_words(66);
        for (index, &[first, second]) in words.as_flattened().as_chunks().0.iter().enumerate() {
            let mut quads = joined(byte_indices::<S>(first), byte_indices::<S>(second));
            for quad in &mut quads {
                *quad = simd.gather(&IQ3_XXS.entries, *quad);
            }
            // The format's factor is a quarter, and the codes count in twos.
            let scale = odd_multiple::<S>(d * 0.5, signs_and_scales[index] >> 28, 4);
            let signs = packed_signs::<S>(signs_and_scales[index]);
            sink.take(index, IQ3_XXS.signed_run(simd, quads, signs, [scale; 2]));
        }
    }
}

/// The scales of a run of `IQ2_S` or `IQ2_XS`, from the lowest two nibbles of a word.
#[inline(always)]
fn iq2_scales<S: Isa>(d: S::f32s, word: S::u32s) -> [S::f32s; 2] {
    [odd_multiple::<S>(d * 0.125, word, 4), odd_multiple::<S>(d * 0.125, word >> 4, 4)]
}

pub struct Iq2S;

impl Unpack for Iq2S {
    const TYPE: WeightType = WeightType::Iq2S;
    const CODES: Codes = Codes::LargeHalved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let (d, [low, signs]) = scale_and_word_pairs(simd, block);
        let high_and_scales = block.words(66);
        for index in 0..8 {
            let high = from_byte::<S>(&high_and_scales, index);
            let positions = IQ2_S.positions(simd, indices::<S>(low[index], high, 2));
            let scales = iq2_scales::<S>(d, from_byte::<S>(&high_and_scales, 8 + index));
            sink.take(index, IQ2_S.signed_run(simd, positions, signs[index], scales));
        }
    }
}

pub struct Iq2Xs;

impl Unpack for Iq2Xs {
    const TYPE: WeightType = WeightType::Iq2Xs;
    const CODES: Codes = Codes::LargeHalved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let (d, words) = scale_and_word_pairs(simd, block);
        let [_, _, scale_bytes @ ..] = block.words(58);
        for (index, &[first, second]) in words.as_flattened().as_chunks().0.iter().enumerate() {
            let positions = IQ2_XS.positions(simd, [first, first >> 16, second, second >> 16]);
            // The top seven bits of each half-word go to a byte of their own.
            let low = ((first >> 9) & 0x7f) | ((first >> 17) & 0x7f00);
            let high = ((second << 7) & 0x007f_0000) | ((second >> 1) & 0x7f00_0000);
            let signs = with_eighth_signs::<S>(low | high);
            let scales = iq2_scales::<S>(d, from_byte::<S>(&scale_bytes, index));
            sink.take(index, IQ2_XS.signed_run(simd, positions, signs, scales));
        }
    }
}

pub struct Iq2Xxs;

impl Unpack for Iq2Xxs {
    const TYPE: WeightType = WeightType::Iq2Xxs;
    const CODES: Codes = Codes::LargeHalved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let (d, words) = scale_and_word_pairs(simd, block);
        for (index, &[first, second]) in words.as_flattened().as_chunks().0.iter().enumerate() {
            let positions = IQ2_XXS.positions(simd, byte_indices::<S>(first));
            let scale = odd_multiple::<S>(d * 0.125, second >> 28, 4);
            let signs = packed_signs::<S>(second);
            sink.take(index, IQ2_XXS.signed_run(simd, positions, signs, [scale; 2]));
        }
    }
}

/// A run of `IQ1_S` or `IQ1_M`. The lowest bit of each of `lowered` says whether the offset is
/// subtracted from that entry's values.
#[inline(always)]
fn iq1_run<S: Isa>(
    simd: S,
    indices: [S::u32s; 4],
    lowered: [S::u32s; 4],
    scales: [S::f32s; 2],
) -> Run<S> {
    // A code counts in steps of twice the offset, so the levels -1, 0 and 1 are four steps apart.
    const STEP: f32 = 2.0 * IQ1_DELTA;
    let mut quads = IQ1.positions(simd, indices);
    for i in 0..8 {
        let code = quads[i] << 2;
        quads[i] = (lowered[i / 2] & 1).simd_eq(0).select(code | 0x0101_0101, code);
    }
    Run::centred(quads, [scales[0] * STEP, scales[1] * STEP], 4.5)
}

pub struct Iq1S;

impl Unpack for Iq1S {
    const TYPE: WeightType = WeightType::Iq1S;
    const CODES: Codes = Codes::Nibbles;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let d = simd.low_halves(block.words(0)[0]);
        let low = block.eight_words(2);
        let half_words = block.words(34);
        for index in 0..8 {
            let high = from_byte::<S>(&half_words, 2 * index);
            let scale = odd_multiple::<S>(d, high >> 12, 3);
            let indices = indices::<S>(low[index], high, 3);
            sink.take(index, iq1_run(simd, indices, [high >> 15; 4], [scale; 2]));
        }
    }
}

pub struct Iq1M;

impl Unpack for Iq1M {
    const TYPE: WeightType = WeightType::Iq1M;
    const CODES: Codes = Codes::Halved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let low = block.eight_words(0);
        let nibbles = block.words(32);
        let [_, _, first, second] = block.words(40);
        // `d` is the top nibbles of those four half-words.
        let low_byte = ((first >> 12) & 0xf) | ((first >> 24) & 0xf0);
        let high_byte = ((second >> 4) & 0xf00) | ((second >> 16) & 0xf000);
        let d = simd.low_halves(low_byte | high_byte);
        for index in 0..8 {
            let high = from_byte::<S>(&nibbles, 2 * index);
            let lowered = [high >> 3, high >> 7, high >> 11, high >> 15];
            let stored = from_byte::<S>(&[first, second], index / 2 * 2) >> (index as u32 % 2 * 6);
            let scales = [odd_multiple::<S>(d, stored, 3), odd_multiple::<S>(d, stored >> 3, 3)];
            sink.take(index, iq1_run(simd, indices::<S>(low[index], high, 4), lowered, scales));
        }
    }
}
