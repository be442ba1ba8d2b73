//! The types whose codes are indices into a grid: `IQ3`, `IQ2` and `IQ1`.
//!
//! A gather fetches an entry for each row, as the positions of its values among the grid's
//! levels. A sign joins each position as its fourth bit, and a byte shuffle makes that a code.

use fearless_simd::prelude::*;
use kvern_formats::{Grid, IQ1_DELTA, WeightType};

use super::{
    Codes, NIBBLES, NibbleTable, Run, Sink, Unpack, from_byte, look_up, nibble_table, repeat_byte,
};
use crate::isa::{Indices, Isa, LaneRows, joined};
use crate::vector::to_float;

/// A grid, in the form that the kernels read.
struct Codebook<const ENTRIES: usize> {
    /// The positions of values 0 to 3 in the low nibbles, and of any others in the high ones.
    entries: [u32; ENTRIES],
    /// The code of each position, and from 8 on of its negative.
    codes: NibbleTable,
    /// Where 0 lies among the codes, which may be between two.
    zero: f32,
}

impl<const ENTRIES: usize> Codebook<ENTRIES> {
    /// The codes count up from the most negative value, in steps of `step`.
    const fn new(ty: WeightType, step: i8) -> Self {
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

        let highest = levels[levels.len() - 1];
        let mut codes = [0; 16];
        let mut position = 0;
        while position < levels.len() {
            assert!((highest + levels[position]) % step == 0);
            codes[position] = (highest + levels[position]) / step;
            codes[position + 8] = (highest - levels[position]) / step;
            position += 1;
        }
        Self { entries, codes: nibble_table(codes, 0), zero: highest as f32 / step as f32 }
    }

    /// The entries for a run's four indices into a grid of width 8.
    #[inline(always)]
    fn of_eights<S: Isa>(&self, simd: S, indices: &[Indices<S, ENTRIES>; 4]) -> [S::u32s; 4] {
        let mut entries = [S::u32s::splat(simd, 0); 4];
        for i in 0..4 {
            entries[i] = simd.gather(&self.entries, &indices[i]);
        }
        entries
    }

    /// The same from eight indices into a grid of width 4, with two entries joined in each word.
    #[inline(always)]
    fn of_fours<S: Isa>(&self, simd: S, indices: &[[Indices<S, ENTRIES>; 4]]) -> [S::u32s; 4] {
        let indices = indices[..2].as_flattened();
        let mut pairs = [S::u32s::splat(simd, 0); 4];
        for i in 0..4 {
            let first = simd.gather(&self.entries, &indices[2 * i]);
            let second = simd.gather(&self.entries, &indices[2 * i + 1]);
            pairs[i] = first | (second << 4);
        }
        pairs
    }

    /// The run of these entries, whose value `i` is negative where bit `i` of `signs` is set.
    #[inline(always)]
    fn signed_run<S: Isa>(
        &self,
        simd: S,
        mut entries: [S::u32s; 4],
        signs: S::u32s,
        scales: [S::f32s; 2],
    ) -> Run<S> {
        for i in 0..4 {
            // Each nibble keeps only its own value's sign, and adding 7 carries that to its top.
            let own = repeat_byte(simd, signs, i) & 0x8844_2211;
            entries[i] |= (own + 0x7777_7777) & 0x8888_8888;
        }
        let quads = look_up(simd, &self.codes, split_entries::<S>(entries));
        Run::centred(quads, scales, self.zero)
    }
}

static IQ3_S: Codebook<512> = Codebook::new(WeightType::Iq3S, 2);
static IQ3_XXS: Codebook<256> = Codebook::new(WeightType::Iq3Xxs, 2);
static IQ2_S: Codebook<1024> = Codebook::new(WeightType::Iq2S, 1);
static IQ2_XS: Codebook<512> = Codebook::new(WeightType::Iq2Xs, 1);
static IQ2_XXS: Codebook<256> = Codebook::new(WeightType::Iq2Xxs, 1);
static IQ1: Codebook<2048> = Codebook::new(WeightType::Iq1S, 1);

/// Gives each nibble of four entries a byte.
#[inline(always)]
fn split_entries<S: Isa>(entries: [S::u32s; 4]) -> [S::u32s; 8] {
    let mut quads = joined(entries, entries);
    for i in 0..8 {
        quads[i] = (entries[i / 2] >> (i as u32 % 2 * 4)) & NIBBLES;
    }
    quads
}

/// The `d` that starts a block, and the 16 words after it.
#[inline(always)]
fn scale_and_words<S: Isa>(simd: S, block: LaneRows<'_, S>) -> (S::f32s, [S::u32s; 16]) {
    let first = block.words(0)[0];
    let mut words = [first; 16];
    words[..8].copy_from_slice(&block.eight_words(2));
    words[8..].copy_from_slice(&block.eight_words(34));
    (simd.low_halves(first), words)
}

/// The indices of a block, in fours. `four(i)` gives words whose low bits are those of set `i`.
#[inline(always)]
fn block_indices<S: Isa, const ENTRIES: usize, const FOURS: usize>(
    simd: S,
    four: impl Fn(usize) -> [S::u32s; 4],
) -> [[Indices<S, ENTRIES>; 4]; FOURS] {
    let mut indices = [[Indices::new(S::u32s::splat(simd, 0)); 4]; FOURS];
    for i in 0..FOURS {
        let words = four(i);
        for j in 0..4 {
            indices[i][j] = Indices::new(words[j]);
        }
    }
    indices
}

/// Each byte of `low`, under the bits that start every `stride` bits of `high`.
#[inline(always)]
fn bytes_under<S: Isa>(low: S::u32s, high: S::u32s, stride: u32) -> [S::u32s; 4] {
    let mut words = [low; 4];
    for i in 0..4 {
        words[i] = ((low >> (8 * i as u32)) & 0xff) | ((high >> (stride * i as u32)) << 8);
    }
    words
}

/// Each byte of a word, at the bottom of one.
#[inline(always)]
fn bytes<S: Isa>(word: S::u32s) -> [S::u32s; 4] {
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
    const CODES: Codes = Codes::Nibbles;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let (d, words) = scale_and_words(simd, block);
        let ninth_bits = block.words(66);
        let indices = block_indices::<S, _, 16>(
            simd,
            #[inline(always)]
            |i| bytes_under::<S>(words[i], ninth_bits[i / 8] >> (i as u32 % 8 * 4), 1),
        );
        let signs = block.eight_words(74);
        let scales = block.words(94)[3];
        for index in 0..8 {
            let entries = IQ3_S.of_fours(simd, &indices[2 * index..]);
            // The codes count in twos.
            let scale = odd_multiple::<S>(d * 2.0, scales >> (4 * index as u32), 4);
            sink.take(index, IQ3_S.signed_run(simd, entries, signs[index], [scale; 2]));
        }
    }
}

pub struct Iq3Xxs;

impl Unpack for Iq3Xxs {
    const TYPE: WeightType = WeightType::Iq3Xxs;
    const CODES: Codes = Codes::Halved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let (d, words) = scale_and_words(simd, block);
        let indices = block_indices::<S, _, 16>(
            simd,
            #[inline(always)]
            |i| bytes::<S>(words[i]),
        );
        let signs_and_scales = block.eight_words(66);
        for index in 0..8 {
            let entries = IQ3_XXS.of_fours(simd, &indices[2 * index..]);
            // The format's factor is a quarter, and the codes count in twos.
            let scale = odd_multiple::<S>(d * 0.5, signs_and_scales[index] >> 28, 4);
            let signs = packed_signs::<S>(signs_and_scales[index]);
            sink.take(index, IQ3_XXS.signed_run(simd, entries, signs, [scale; 2]));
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
        let (d, words) = scale_and_words(simd, block);
        let high_and_scales = block.words(66);
        let indices = block_indices::<S, _, 8>(
            simd,
            #[inline(always)]
            |i| bytes_under::<S>(words[i], from_byte::<S>(&high_and_scales, i), 2),
        );
        for index in 0..8 {
            let entries = IQ2_S.of_eights(simd, &indices[index]);
            let scales = iq2_scales::<S>(d, from_byte::<S>(&high_and_scales, 8 + index));
            sink.take(index, IQ2_S.signed_run(simd, entries, words[8 + index], scales));
        }
    }
}

pub struct Iq2Xs;

impl Unpack for Iq2Xs {
    const TYPE: WeightType = WeightType::Iq2Xs;
    const CODES: Codes = Codes::LargeHalved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let (d, words) = scale_and_words(simd, block);
        let indices = block_indices::<S, _, 8>(
            simd,
            #[inline(always)]
            |i| [words[2 * i], words[2 * i] >> 16, words[2 * i + 1], words[2 * i + 1] >> 16],
        );
        let [_, _, scale_bytes @ ..] = block.words(58);
        for (index, &[first, second]) in words.as_chunks().0.iter().enumerate() {
            let entries = IQ2_XS.of_eights(simd, &indices[index]);
            // The top seven bits of each half-word go to a byte of their own.
            let low = ((first >> 9) & 0x7f) | ((first >> 17) & 0x7f00);
            let high = ((second << 7) & 0x007f_0000) | ((second >> 1) & 0x7f00_0000);
            let signs = with_eighth_signs::<S>(low | high);
            let scales = iq2_scales::<S>(d, from_byte::<S>(&scale_bytes, index));
            sink.take(index, IQ2_XS.signed_run(simd, entries, signs, scales));
        }
    }
}

pub struct Iq2Xxs;

impl Unpack for Iq2Xxs {
    const TYPE: WeightType = WeightType::Iq2Xxs;
    const CODES: Codes = Codes::LargeHalved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let (d, words) = scale_and_words(simd, block);
        let indices = block_indices::<S, _, 8>(
            simd,
            #[inline(always)]
            |i| bytes::<S>(words[2 * i]),
        );
        for index in 0..8 {
            let entries = IQ2_XXS.of_eights(simd, &indices[index]);
            let signs_and_scale = words[2 * index + 1];
            let scale = odd_multiple::<S>(d * 0.125, signs_and_scale >> 28, 4);
            let signs = packed_signs::<S>(signs_and_scale);
            sink.take(index, IQ2_XXS.signed_run(simd, entries, signs, [scale; 2]));
        }
    }
}

/// A run of `IQ1_S` or `IQ1_M`. The lowest bit of each of `lowered` says whether the offset is
/// subtracted from that entry's values.
#[inline(always)]
fn iq1_run<S: Isa>(
    simd: S,
    indices: &[Indices<S, 2048>; 4],
    lowered: [S::u32s; 4],
    scales: [S::f32s; 2],
) -> Run<S> {
    // A code counts in steps of twice the offset, so the levels -1, 0 and 1 are four steps apart.
    const STEP: f32 = 2.0 * IQ1_DELTA;
    let mut quads = split_entries::<S>(IQ1.of_eights(simd, indices));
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
        let indices = block_indices::<S, _, 8>(
            simd,
            #[inline(always)]
            |i| bytes_under::<S>(low[i], from_byte::<S>(&half_words, 2 * i), 3),
        );
        for index in 0..8 {
            let high = from_byte::<S>(&half_words, 2 * index);
            let scale = odd_multiple::<S>(d, high >> 12, 3);
            sink.take(index, iq1_run(simd, &indices[index], [high >> 15; 4], [scale; 2]));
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
        let indices = block_indices::<S, _, 8>(
            simd,
            #[inline(always)]
            |i| bytes_under::<S>(low[i], from_byte::<S>(&nibbles, 2 * i), 4),
        );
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
            sink.take(index, iq1_run(simd, &indices[index], lowered, scales));
        }
    }
}
