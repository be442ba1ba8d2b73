//! The types whose nibbles pick among 16 uneven levels.

use fearless_simd::prelude::*;
use kvern_formats::{FP4_LEVELS, IQ4_LEVELS, WeightType};

use super::{
    Codes, NIBBLES, NibbleTable, Run, Sink, Unpack, header_and_nibbles, look_up, low_then_high,
    nibble_table,
};
use crate::isa::{Isa, LaneRows};
use crate::vector::{splat, to_float};

/// A run of `IQ4_NL` or `IQ4_XS`, from its nibbles.
#[inline(always)]
fn uneven_run<S: Isa>(simd: S, nibbles: [S::u32s; 8], scale: S::f32s) -> Run<S> {
    let quads = look_up(simd, &const { nibble_table(IQ4_LEVELS, S::BIAS) }, nibbles);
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

/// Adding this to each of [`FP4_LEVELS`] gives codes from 0 to 24.
const FP4_ZERO: u8 = 12;
const FP4_CODES: NibbleTable = nibble_table(FP4_LEVELS, FP4_ZERO);

pub struct Mxfp4;

impl Unpack for Mxfp4 {
    const TYPE: WeightType = WeightType::Mxfp4;
    const CODES: Codes = Codes::Small;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let ([_, last], nibbles) = header_and_nibbles(block, Self::BYTES);
        // The byte is an f32's exponent. That reads the scale 2⁻¹²⁷, which blocks of zeros have,
        // as 0, and so keeps slow subnormal numbers out of the sums.
        let scale = ((last >> 24) << 23).bitcast::<S::f32s>() * 0.5;
        let quads = look_up(simd, &FP4_CODES, nibbles);
        sink.take(0, Run::centred(quads, [scale; 2], f32::from(FP4_ZERO)));
    }
}

pub struct Nvfp4;

impl Unpack for Nvfp4 {
    const TYPE: WeightType = WeightType::Nvfp4;
    const CODES: Codes = Codes::Halved;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let scale_bytes = block.words(0)[0];
        let words = block.eight_words(4);
        for index in 0..2 {
            // Each 16 values are the low nibbles of two words, and then the high ones.
            let mut nibbles = words;
            for i in 0..8 {
                let word = words[4 * index + i / 4 * 2 + i % 2];
                nibbles[i] = (word >> (i as u32 / 2 % 2 * 4)) & NIBBLES;
            }
            let mut scales = [splat(simd, 0.0); 2];
            for half in 0..2 {
                let byte = (scale_bytes >> (16 * index + 8 * half) as u32) & 0xff;
                let byte = byte.simd_eq(0x7f).select(S::u32s::splat(simd, 0), byte & 0x7f);
                // Moved to the top of an f16, an E4M3 number reads as a 256th of itself.
                scales[half] = simd.low_halves(byte << 7) * 128.0;
            }
            let quads = look_up(simd, &FP4_CODES, nibbles);
            sink.take(index, Run::centred(quads, scales, f32::from(FP4_ZERO)));
        }
    }
}
