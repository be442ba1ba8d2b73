//! One unpack routine for each quantised weight type.
//!
//! Weights are read where the file has them. Each lane takes one row, so a routine reads like
//! scalar code on 32-bit words, and its result suits the matvec and the matmul alike.

use fearless_simd::prelude::*;
use kvern_formats::{IQ4_LEVELS, WeightType};

use crate::isa::{Isa, LaneRows, joined};
use crate::vector::to_float;

/// The number of values that share a scale in the activations.
pub const RUN: usize = 32;

const NIBBLES: u32 = 0x0f0f_0f0f;

/// What kind of codes a type has. A weight is `scale * code + offset`.
#[derive(Clone, Copy, PartialEq)]
pub enum Codes {
    /// Below 16, with one scale for the run.
    Nibbles,
    /// Below 32, with one scale for the run.
    Small,
    /// Below 64, with a scale for each half of the run.
    Halved,
    /// Signed bytes plus [`Isa::BIAS`], with one scale for the run.
    Wide,
}

impl Codes {
    /// How many quads of codes [`Isa::dot_short`] can sum.
    pub const fn short_quads(self) -> usize {
        match self {
            Self::Nibbles => 8,
            Self::Small => 4,
            Self::Halved => 2,
            Self::Wide => 1,
        }
    }
}

/// [`RUN`] weights of each of `LANES` rows.
#[derive(Clone, Copy)]
pub struct Run<S: Isa> {
    pub quads: [S::u32s; 8],
    /// The second of each is used only by [`Codes::Halved`].
    pub scales: [S::f32s; 2],
    pub offsets: [S::f32s; 2],
}

impl<S: Isa> Run<S> {
    #[inline(always)]
    fn new(quads: [S::u32s; 8], scale: S::f32s, offset: S::f32s) -> Self {
        Self { quads, scales: [scale; 2], offsets: [offset; 2] }
    }
}

/// Takes runs as they are unpacked.
pub trait Sink<S: Isa> {
    /// `index` counts runs from the start of the block.
    fn take(&mut self, index: usize, run: Run<S>);
}

pub trait Unpack {
    const TYPE: WeightType;
    const CODES: Codes;
    /// The size of a block, and the runs in it.
    const BYTES: usize = Self::TYPE.block_bytes();
    const RUNS: usize = Self::TYPE.block_values() / RUN;

    /// Gives each run of one block to `sink`.
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>);
}

/// A small block of `bytes`: the two words before its last 16 bytes, and the nibbles in those.
/// Values 0 to 15 are the low nibbles, and 16 to 31 the high ones.
#[inline(always)]
fn header_and_nibbles<S: Isa>(
    block: LaneRows<'_, S>,
    bytes: usize,
) -> ([S::u32s; 2], [S::u32s; 8]) {
    // One wide read that starts in the block before is quicker than two narrow ones.
    let (header, words) = match block.extended_back(32 - bytes) {
        Some(window) => {
            let [_, _, first, second, words @ ..] = window.eight_words(0);
            ([first, second], words)
        }
        None => {
            let [first, second, ..] = block.words(0);
            let header = match bytes - 16 {
                2 => [first, first << 16],
                4 => [first, first],
                6 => [first << 16, (first >> 16) | (second << 16)],
                _ => [first, second],
            };
            (header, block.words(bytes - 16))
        }
    };
    (header, low_then_high::<S>(words))
}

/// The low nibbles of 16 bytes, and then the high ones.
#[inline(always)]
fn low_then_high<S: Isa>(words: [S::u32s; 4]) -> [S::u32s; 8] {
    let mut quads = joined(words, words);
    for i in 0..8 {
        quads[i] = (quads[i] >> (i as u32 / 4 * 4)) & NIBBLES;
    }
    quads
}

/// Adds 16 to value `i` where bit `i` of `bits` is set.
#[inline(always)]
fn with_fifth_bits<S: Isa>(simd: S, mut quads: [S::u32s; 8], bits: S::u32s) -> [S::u32s; 8] {
    let mut own_first_byte = S::u32s::splat(simd, 0);
    for lane in 0..S::LANES {
        own_first_byte[lane] = 0x0404_0404 * (lane as u32 % 4);
    }
    for i in 0..8 {
        let byte = bits
            .to_bytes()
            .swizzle_dyn_within_blocks((own_first_byte + 0x0101_0101 * (i as u32 / 2)).to_bytes());
        let wanted = S::u32s::splat(simd, 0x0804_0201 << (i % 2 * 4)).to_bytes();
        let codes = quads[i].to_bytes();
        quads[i] = (byte & wanted).simd_eq(0).select(codes, codes + 16).bitcast();
    }
    quads
}

pub struct Q8_0;

impl Unpack for Q8_0 {
    const TYPE: WeightType = WeightType::Q8_0;
    const CODES: Codes = Codes::Wide;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let d = simd.low_halves(block.words(0)[0]);
        let mut quads = block.eight_words(2);
        for quad in &mut quads {
            *quad ^= u32::from_le_bytes([S::BIAS; 4]);
        }
        sink.take(0, Run::new(quads, d, d * -f32::from(S::BIAS)));
    }
}

pub struct Q4_0;

impl Unpack for Q4_0 {
    const TYPE: WeightType = WeightType::Q4_0;
    const CODES: Codes = Codes::Nibbles;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let ([_, last], quads) = header_and_nibbles(block, Self::BYTES);
        let d = simd.low_halves(last >> 16);
        sink.take(0, Run::new(quads, d, d * -8.0));
    }
}

pub struct Q4_1;

impl Unpack for Q4_1 {
    const TYPE: WeightType = WeightType::Q4_1;
    const CODES: Codes = Codes::Nibbles;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let ([_, halves], quads) = header_and_nibbles(block, Self::BYTES);
        sink.take(0, Run::new(quads, simd.low_halves(halves), simd.low_halves(halves >> 16)));
    }
}

pub struct Q5_0;

impl Unpack for Q5_0 {
    const TYPE: WeightType = WeightType::Q5_0;
    const CODES: Codes = Codes::Small;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let ([first, bits], quads) = header_and_nibbles(block, Self::BYTES);
        let (d, quads) = (simd.low_halves(first >> 16), with_fifth_bits(simd, quads, bits));
        sink.take(0, Run::new(quads, d, d * -16.0));
    }
}

pub struct Q5_1;

impl Unpack for Q5_1 {
    const TYPE: WeightType = WeightType::Q5_1;
    const CODES: Codes = Codes::Small;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let ([halves, bits], quads) = header_and_nibbles(block, Self::BYTES);
        let quads = with_fifth_bits(simd, quads, bits);
        sink.take(0, Run::new(quads, simd.low_halves(halves), simd.low_halves(halves >> 16)));
    }
}

/// `Q4_K`, or with `FIFTH` bits `Q5_K`.
pub struct KQuant<const FIFTH: bool>;

impl<const FIFTH: bool> Unpack for KQuant<FIFTH> {
    const TYPE: WeightType = if FIFTH { WeightType::Q5K } else { WeightType::Q4K };
    const CODES: Codes = if FIFTH { Codes::Small } else { Codes::Nibbles };

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let [halves, first_scales, first_minimums, nibbles] = block.words(0);
        let (d, negated_dmin) = (simd.low_halves(halves), -simd.low_halves(halves >> 16));
        // Six-bit values, a byte for each of four runs. The later runs' top bits ride on the
        // earlier runs' bytes.
        let scales =
            [first_scales & 0x3f3f_3f3f, (nibbles & NIBBLES) | ((first_scales >> 2) & 0x3030_3030)];
        let minimums = [
            first_minimums & 0x3f3f_3f3f,
            ((nibbles >> 4) & NIBBLES) | ((first_minimums >> 2) & 0x3030_3030),
        ];
        let fifth_bits = block.eight_words(16);
        for pair in 0..4 {
            let words = block.eight_words(if FIFTH { 48 } else { 16 } + 32 * pair);
            for high in 0..2 {
                let index = 2 * pair + high;
                let mut quads = words;
                for i in 0..8 {
                    quads[i] = (words[i] >> (4 * high as u32)) & NIBBLES;
                    if FIFTH {
                        quads[i] |= ((fifth_bits[i] >> index as u32) & 0x0101_0101) << 4;
                    }
                }
                let shift = 8 * (index as u32 % 4);
                let scale = to_float::<S>((scales[index / 4] >> shift) & 0xff);
                let minimum = to_float::<S>((minimums[index / 4] >> shift) & 0xff);
                sink.take(index, Run::new(quads, d * scale, negated_dmin * minimum));
            }
        }
    }
}

pub struct Q6K;

impl Unpack for Q6K {
    const TYPE: WeightType = WeightType::Q6K;
    const CODES: Codes = Codes::Halved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let d = simd.low_halves(block.words(194)[3] >> 16);
        let scale_bytes = block.words(192);
        // Each half of the block has four runs. Runs 0 and 2 share bytes, as do 1 and 3.
        for part in 0..2 {
            let bit_pairs = block.eight_words(128 + 32 * part);
            for odd in 0..2 {
                let words = block.eight_words(64 * part + 32 * odd);
                for high in 0..2 {
                    let mut run = Run::new(words, d, d);
                    for i in 0..8 {
                        let upper = (bit_pairs[i] >> (4 * high + 2 * odd) as u32) & 0x0303_0303;
                        run.quads[i] = ((words[i] >> (4 * high as u32)) & NIBBLES) | (upper << 4);
                    }
                    for half in 0..2 {
                        let on_top =
                            scale_bytes[2 * part + high] << (24 - 16 * odd - 8 * half) as u32;
                        run.scales[half] =
                            d * (on_top.bitcast::<S::i32s>() >> 24).to_float::<S::f32s>();
                        run.offsets[half] = run.scales[half] * -32.0;
                    }
                    sink.take(4 * part + 2 * high + odd, run);
                }
            }
        }
    }
}

/// Run `index` of `Q2_K` or `Q3_K`, from the 32 bytes that it shares with three others.
#[inline(always)]
fn bit_pairs<S: Isa>(mut words: [S::u32s; 8], index: usize) -> [S::u32s; 8] {
    for word in &mut words {
        *word = (*word >> (index as u32 % 4 * 2)) & 0x0303_0303;
    }
    words
}

/// Byte `index` of some words, and above it those that follow in its word.
#[inline(always)]
fn from_byte<S: Isa>(words: [S::u32s; 4], index: usize) -> S::u32s {
    words[index / 4] >> (index as u32 % 4 * 8)
}

pub struct Q2K;

impl Unpack for Q2K {
    const TYPE: WeightType = WeightType::Q2K;
    const CODES: Codes = Codes::Halved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let (scale_bytes, halves) = (block.words(0), block.words(68)[3]);
        let (d, negated_dmin) = (simd.low_halves(halves), -simd.low_halves(halves >> 16));
        for part in 0..2 {
            let words = block.eight_words(16 + 32 * part);
            for index in 4 * part..4 * part + 4 {
                let mut run = Run::new(bit_pairs::<S>(words, index), d, d);
                for half in 0..2 {
                    let byte = from_byte::<S>(scale_bytes, 2 * index + half);
                    run.scales[half] = d * to_float::<S>(byte & 15);
                    run.offsets[half] = negated_dmin * to_float::<S>((byte >> 4) & 15);
                }
                sink.take(index, run);
            }
        }
    }
}

pub struct Q3K;

impl Unpack for Q3K {
    const TYPE: WeightType = WeightType::Q3K;
    const CODES: Codes = Codes::Halved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let d = simd.low_halves(block.words(94)[3] >> 16);
        // Sixteen six-bit scales, to a byte each.
        let [_, first, second, tops] = block.words(92);
        let mut scale_bytes = [first, second, first >> 4, second >> 4];
        for i in 0..4 {
            scale_bytes[i] =
                (scale_bytes[i] & NIBBLES) | (((tops >> (2 * i as u32)) & 0x0303_0303) << 4);
        }
        let third_bits = block.eight_words(0);
        for part in 0..2 {
            let words = block.eight_words(32 + 32 * part);
            for index in 4 * part..4 * part + 4 {
                let mut run = Run::new(bit_pairs::<S>(words, index), d, d);
                for i in 0..8 {
                    run.quads[i] |= ((third_bits[i] >> index as u32) & 0x0101_0101) << 2;
                }
                for half in 0..2 {
                    let scale = from_byte::<S>(scale_bytes, 2 * index + half) & 0xff;
                    run.scales[half] = d * (to_float::<S>(scale) - 32.0);
                    run.offsets[half] = run.scales[half] * -4.0;
                }
                sink.take(index, run);
            }
        }
    }
}

/// A run of `IQ4_NL` or `IQ4_XS`, from its nibbles.
#[inline(always)]
fn uneven_run<S: Isa>(simd: S, mut quads: [S::u32s; 8], scale: S::f32s) -> Run<S> {
    let table = const {
        let (mut table, mut i) = ([0; 64], 0);
        while i < table.len() {
            table[i] = IQ4_LEVELS[i % 16] as u8 ^ S::BIAS;
            i += 1;
        }
        table
    };
    let table = S::u8s::from_slice(simd, &table[..4 * S::LANES]);
    for quad in &mut quads {
        *quad = table.swizzle_dyn_within_blocks(quad.to_bytes()).bitcast();
    }
    Run::new(quads, scale, scale * -f32::from(S::BIAS))
}

pub struct Iq4Nl;

impl Unpack for Iq4Nl {
    const TYPE: WeightType = WeightType::Iq4Nl;
    const CODES: Codes = Codes::Wide;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let ([_, last], quads) = header_and_nibbles(block, Self::BYTES);
        sink.take(0, uneven_run(simd, quads, simd.low_halves(last >> 16)));
    }
}

pub struct Iq4Xs;

impl Unpack for Iq4Xs {
    const TYPE: WeightType = WeightType::Iq4Xs;
    const CODES: Codes = Codes::Wide;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let [first, nibbles, ..] = block.words(0);
        let d = simd.low_halves(first);
        for pair in 0..4 {
            let both = block.eight_words(8 + 32 * pair);
            for (index, &words) in (2 * pair..).zip(both.as_chunks().0) {
                let (low, high) = (nibbles >> (4 * index as u32), first >> (16 + 2 * index as u32));
                let scale = to_float::<S>((low & 15) | ((high & 3) << 4)) - 32.0;
                sink.take(index, uneven_run(simd, low_then_high::<S>(words), d * scale));
            }
        }
    }
}
