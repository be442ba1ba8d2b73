//! The K-quants: blocks of 256 values, whose runs have small scales under the block's own.

use fearless_simd::prelude::*;
use kvern_formats::WeightType;

use super::{Codes, NIBBLES, Run, Sink, Unpack, from_byte};
use crate::isa::{Isa, LaneRows};
use crate::vector::to_float;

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
            let both = [block.eight_words(64 * part), block.eight_words(64 * part + 32)];
            for high in 0..2 {
                for odd in 0..2 {
                    let words = both[odd];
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
                    let byte = from_byte::<S>(&scale_bytes, 2 * index + half);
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
                    let scale = from_byte::<S>(&scale_bytes, 2 * index + half) & 0xff;
                    run.scales[half] = d * (to_float::<S>(scale) - 32.0);
                    run.offsets[half] = run.scales[half] * -4.0;
                }
                sink.take(index, run);
            }
        }
    }
}
