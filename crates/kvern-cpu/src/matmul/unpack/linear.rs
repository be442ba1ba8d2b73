//! The types whose blocks have one scale, and evenly spaced levels.

use fearless_simd::prelude::*;
use kvern_formats::WeightType;

use super::{Codes, Run, Sink, Unpack, add_where_set, header_and_nibbles};
use crate::isa::{Isa, LaneRows};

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
        let (d, quads) = (simd.low_halves(first >> 16), add_where_set(simd, quads, bits, 16));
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
        let quads = add_where_set(simd, quads, bits, 16);
        sink.take(0, Run::new(quads, simd.low_halves(halves), simd.low_halves(halves >> 16)));
    }
}

pub struct Q2_0;

impl Unpack for Q2_0 {
    const TYPE: WeightType = WeightType::Q2_0;
    const CODES: Codes = Codes::Nibbles;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let d = simd.low_halves(block.words(0)[0]);
        let words = block.words(2);
        for index in 0..2 {
            let mut quads = [words[0]; 8];
            for i in 0..8 {
                // Two shifts spread the four bit pairs of a byte over the bytes of a word.
                let byte = (words[2 * index + i / 4] >> (i as u32 % 4 * 8)) & 0xff;
                let halves = byte | (byte << 12);
                quads[i] = (halves | (halves << 6)) & 0x0303_0303;
            }
            sink.take(index, Run::new(quads, d, -d));
        }
    }
}

pub struct Q1_0;

impl Unpack for Q1_0 {
    const TYPE: WeightType = WeightType::Q1_0;
    const CODES: Codes = Codes::Nibbles;

    #[inline(always)]
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>) {
        let d = simd.low_halves(block.words(0)[0]);
        let words = block.words(2);
        for index in 0..4 {
            let quads = add_where_set(simd, [S::u32s::splat(simd, 0); 8], words[index], 2);
            sink.take(index, Run::new(quads, d, -d));
        }
    }
}
