//! The published block formats: llama.cpp's, TurboQuant's and PolarQuant's.
//!
//! After its rotation, value `i` of a block stands for `d · gain · level(code[i])`.

use half::f16;

use crate::{Rotation, to_f16};

/// How a block's scale `d` and its codes are chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ScaleRule {
    /// `d` is the largest magnitude over 127, and codes round half away from zero.
    AbsMax,
    /// `d` is the first value of largest magnitude over -8, so it can be negative.
    SignedMax,
    /// `d` is the RMS. A code counts the cuts strictly below; a zero block has all codes 0.
    Rms,
    /// `d` is the length, at least 10⁻¹⁰. A code counts the cuts at or below.
    Length,
    /// `d` is the length. A code counts the cuts strictly below, and a residual bit follows.
    Polar,
}

/// Where the published layout puts code `i`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Packing {
    /// In bits `bits · i` and up, counted from the lowest bit of the first byte.
    Stream,
    /// In byte `i % 16`: the low nibble for the first 16 codes, the high one for the rest.
    Halves,
}

/// One published block format.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub struct BlockFormat {
    /// The number of values in a block.
    pub values: usize,
    /// The size of a published block.
    pub bytes: usize,
    /// The bits in a code.
    pub bits: usize,
    /// Where the f16 `d` lies in a published block.
    pub scale_offset: usize,
    /// Where the codes start in a published block.
    pub codes_offset: usize,
    /// Where the byte with the residual (QJL) bit lies, if there is one.
    pub residual_offset: Option<usize>,
    /// The order of the published codes.
    pub packing: Packing,
    /// The rotation that is part of the codec.
    pub rotation: Rotation,
    /// How the encoder chooses.
    pub rule: ScaleRule,
    /// The fixed factor beside `d`.
    pub gain: f32,
    /// What each code stands for. Empty for eight bits, where the code is a signed byte.
    pub levels: &'static [f32],
    /// The ascending boundaries between codes. Empty for the uniform grids.
    pub cuts: &'static [f32],
}

/// What a block stores beside its codes.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub struct BlockScale {
    /// The scale.
    pub d: f16,
    /// PolarQuant's residual bit; false in the other formats.
    pub residual: bool,
}

/// The symmetric, ascending table with this positive half. An odd `N` puts 0 in the middle.
const fn mirrored<const N: usize>(positive: &[f64]) -> [f32; N] {
    let mut table = [0.0; N];
    let mut i = 0;
    while i < positive.len() {
        table[N - positive.len() + i] = positive[i] as f32;
        table[positive.len() - 1 - i] = -positive[i] as f32;
        i += 1;
    }
    table
}

const fn midpoints<const N: usize>(levels: &[f32]) -> [f32; N] {
    let mut cuts = [0.0; N];
    let mut i = 0;
    while i < N {
        cuts[i] = (levels[i] + levels[i + 1]) / 2.0;
        i += 1;
    }
    cuts
}

const C3: [f32; 8] = mirrored(&[0.2450942, 0.7560053, 1.3439093, 2.1519457]);
const C4: [f32; 16] = mirrored(&[
    0.1283243, 0.3878412, 0.6564307, 0.9419147, 1.2557391, 1.6175243, 2.0685055, 2.7321365,
]);
const P4: [f32; 16] = mirrored(&[
    0.1317577823,
    0.3978971029,
    0.6723921169,
    0.9626409783,
    1.279739752,
    1.643041510,
    2.093562707,
    2.754354807,
]);
const B3: [f32; 7] = mirrored(&[0.5006, 1.0500, 1.7480]);
const B4: [f32; 15] = mirrored(&[0.2583, 0.5225, 0.7996, 1.0993, 1.4371, 1.8435, 2.4008]);
const SMALLEST_LENGTH: f32 = 1e-10;

pub(crate) const Q8_0: BlockFormat = BlockFormat {
    values: 32,
    bytes: 34,
    bits: 8,
    scale_offset: 0,
    codes_offset: 2,
    residual_offset: None,
    packing: Packing::Stream,
    rotation: Rotation::Identity,
    rule: ScaleRule::AbsMax,
    gain: 1.0,
    levels: &[],
    cuts: &[],
};

pub(crate) const Q4_0: BlockFormat = BlockFormat {
    bytes: 18,
    bits: 4,
    packing: Packing::Halves,
    rule: ScaleRule::SignedMax,
    levels: &[-8., -7., -6., -5., -4., -3., -2., -1., 0., 1., 2., 3., 4., 5., 6., 7.],
    ..Q8_0
};

pub(crate) const TBQ4_0: BlockFormat = BlockFormat {
    rotation: Rotation::signed_hadamard(concat!("+-++-+--", "++-+--+-", "-++-+--+", "+-+--+-+")),
    rule: ScaleRule::Rms,
    levels: &C4,
    cuts: &midpoints::<15>(&C4),
    ..Q4_0
};

pub(crate) const TBQ3_0: BlockFormat = BlockFormat {
    bytes: 14,
    bits: 3,
    packing: Packing::Stream,
    levels: &C3,
    cuts: &midpoints::<7>(&C3),
    ..TBQ4_0
};

pub(crate) const TBQ4_K: BlockFormat = BlockFormat {
    values: 256,
    bytes: 130,
    bits: 4,
    scale_offset: 128,
    codes_offset: 0,
    residual_offset: None,
    packing: Packing::Stream,
    rotation: Rotation::Householder,
    rule: ScaleRule::Length,
    gain: 1.0 / 16.0,
    levels: &C4,
    cuts: &B4,
};

pub(crate) const TBQ3_K: BlockFormat =
    BlockFormat { bytes: 98, bits: 3, scale_offset: 96, levels: &C3, cuts: &B3, ..TBQ4_K };

pub(crate) const Q4_POLAR: BlockFormat = BlockFormat {
    values: 128,
    bytes: 82,
    bits: 4,
    scale_offset: 0,
    codes_offset: 2,
    residual_offset: Some(66),
    packing: Packing::Stream,
    rotation: Rotation::hadamard(128),
    rule: ScaleRule::Polar,
    gain: std::f32::consts::FRAC_1_SQRT_2 / 8.0,
    levels: &P4,
    cuts: &midpoints::<15>(&P4),
};

/// The direction `t` that PolarQuant's residual bit measures: +1 where xorshift32's output is odd.
pub const fn qjl_signs() -> [f32; 128] {
    let mut signs = [-1.0; 128];
    let mut state = 42u32;
    let mut i = 0;
    while i < signs.len() {
        state ^= state << 13;
        state ^= state >> 17;
        state ^= state << 5;
        if state % 2 == 1 {
            signs[i] = 1.0;
        }
        i += 1;
    }
    signs
}

impl BlockFormat {
    /// The most values in any format's block.
    pub const MAX_VALUES: usize = 256;

    /// What a code stands for, before `d` and the gain.
    #[inline]
    pub fn level(&self, code: u8) -> f32 {
        match self.levels {
            [] => f32::from(code as i8),
            levels => levels[usize::from(code)],
        }
    }

    /// Chooses the scale and the codes of one finite, rotated block.
    ///
    /// Codes are picked before `d` is rounded. A `d` beyond f16's range is first brought into it,
    /// so the codes saturate and the block stays finite.
    #[inline(always)]
    pub fn quantize(&self, rotated: &[f32], codes: &mut [u8]) -> BlockScale {
        let peak = || rotated.iter().fold(0.0f32, |a, &b| if b.abs() > a.abs() { b } else { a });
        let energy = || rotated.iter().map(|value| value * value).sum::<f32>();
        let d = match self.rule {
            ScaleRule::AbsMax => peak().abs() / 127.0,
            ScaleRule::SignedMax => peak() / -8.0,
            ScaleRule::Rms => (energy() / self.values as f32).sqrt(),
            ScaleRule::Length => energy().sqrt().max(SMALLEST_LENGTH),
            ScaleRule::Polar => energy().sqrt(),
        };
        let d = d.clamp(f16::MIN.to_f32(), f16::MAX.to_f32());
        let is_zero = match self.rule {
            ScaleRule::Polar => d <= SMALLEST_LENGTH,
            _ => d.abs() < f32::MIN_POSITIVE,
        };
        let inverse = if is_zero { 0.0 } else { (d * self.gain).recip() };
        let pairs = codes.iter_mut().zip(rotated.iter().map(|value| value * inverse));
        match self.rule {
            ScaleRule::AbsMax => {
                pairs.for_each(|(code, y)| *code = y.round().clamp(-127.0, 127.0) as i8 as u8);
            }
            ScaleRule::SignedMax => pairs.for_each(|(code, y)| *code = ((y + 8.5) as u8).min(15)),
            ScaleRule::Rms if is_zero => codes.fill(0),
            ScaleRule::Rms | ScaleRule::Polar => {
                self.count_cuts(rotated, codes, |cut, x| cut < x * inverse)
            }
            ScaleRule::Length => self.count_cuts(rotated, codes, |cut, x| cut <= x * inverse),
        }
        let residual = self.rule == ScaleRule::Polar && {
            let errors =
                rotated.iter().zip(&*codes).map(|(x, &code)| x * inverse - self.level(code));
            errors.zip(const { qjl_signs() }).map(|(error, sign)| error * sign).sum::<f32>() >= 0.0
        };
        BlockScale { d: to_f16(d), residual }
    }

    #[inline(always)]
    fn count_cuts(&self, rotated: &[f32], codes: &mut [u8], passed: impl Fn(f32, f32) -> bool) {
        codes.fill(0);
        for &cut in self.cuts {
            for (code, &value) in codes.iter_mut().zip(rotated) {
                *code += u8::from(passed(cut, value));
            }
        }
    }

    /// The rotated values that one block stands for. `qjl` applies PolarQuant's residual bit.
    pub fn dequantize(&self, codes: &[u8], scale: BlockScale, qjl: bool, rotated: &mut [f32]) {
        for (value, &code) in rotated.iter_mut().zip(codes) {
            *value = self.level(code);
        }
        if qjl && self.residual_offset.is_some() {
            let shift = if scale.residual { 0.5 } else { -0.5 } / (self.values as f32).sqrt();
            rotated
                .iter_mut()
                .zip(const { qjl_signs() })
                .for_each(|(value, t)| *value += shift * t);
        }
        let step = scale.d.to_f32() * self.gain;
        rotated.iter_mut().for_each(|value| *value *= step);
    }

    /// The first bit of code `index` in a published block.
    fn code_bit(&self, index: usize) -> usize {
        8 * self.codes_offset
            + match self.packing {
                Packing::Stream => self.bits * index,
                Packing::Halves => index % 16 * 8 + index / 16 * 4,
            }
    }

    /// Writes one published block.
    pub fn pack(&self, codes: &[u8], scale: BlockScale, block: &mut [u8]) {
        block.fill(0);
        for (index, &code) in codes.iter().enumerate() {
            let bit = self.code_bit(index);
            let [low, high] = (u16::from(code) << (bit % 8)).to_le_bytes();
            block[bit / 8] |= low;
            if high != 0 {
                block[bit / 8 + 1] |= high;
            }
        }
        block[self.scale_offset..][..2].copy_from_slice(&scale.d.to_le_bytes());
        if let Some(offset) = self.residual_offset {
            block[offset] = u8::from(scale.residual);
        }
    }

    /// Reads one published block.
    pub fn unpack(&self, block: &[u8], codes: &mut [u8]) -> BlockScale {
        for (index, code) in codes.iter_mut().enumerate() {
            let bit = self.code_bit(index);
            let pair = [block[bit / 8], block.get(bit / 8 + 1).copied().unwrap_or(0)];
            *code = ((u16::from_le_bytes(pair) >> (bit % 8)) & ((1 << self.bits) - 1)) as u8;
        }
        BlockScale {
            d: f16::from_le_bytes([block[self.scale_offset], block[self.scale_offset + 1]]),
            residual: self.residual_offset.is_some_and(|offset| block[offset] & 1 == 1),
        }
    }
}
