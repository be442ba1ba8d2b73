//! What the bytes of each quantised block stand for, one value at a time.

use half::f16;

use super::{WeightType, grid};
use crate::dense::read_f16;

/// What the nibbles of `IQ4_NL` and `IQ4_XS` stand for.
pub const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice what the nibbles of `MXFP4` and `NVFP4` stand for, which makes them integers.
pub const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The offset that `IQ1_S` and `IQ1_M` add to their grid's values, or subtract from them.
pub const IQ1_DELTA: f32 = 0.125;

/// The factor of [`FP4_LEVELS`] in an `MXFP4` block: half of the E8M0 number `2^(byte - 127)`.
pub fn mxfp4_scale(byte: u8) -> f32 {
    match byte {
        // These two are subnormal.
        0 | 1 => f32::from_bits(1 << (21 + byte)),
        _ => f32::from_bits(u32::from(byte - 1) << 23),
    }
}

/// The factor of [`FP4_LEVELS`] in an `NVFP4` block: half of an unsigned E4M3 number. As in ggml,
/// the top bit is ignored, and the NaN `0x7f` stands for 0.
pub fn nvfp4_scale(byte: u8) -> f32 {
    let exponent = (byte >> 3) & 15;
    let mantissa = u32::from(byte & 7);
    let in_512ths = match exponent {
        _ if byte == 0x7f => 0,
        0 => mantissa,
        _ => (8 + mantissa) << (exponent - 1),
    };
    in_512ths as f32 / 1024.0
}

impl WeightType {
    /// Value `i` of one block.
    pub(super) fn value(self, block: &[u8], i: usize) -> f32 {
        let half = |offset: usize| read_f16(&block[offset..]);
        // The 32-value types keep value i and value i + 16 in one byte.
        let nibble = |offset: usize| (block[offset + i % 16] >> (i / 16 * 4)) & 15;
        let fifth_bit = |offset: usize| ((block[offset + i / 8] >> (i % 8)) & 1) << 4;
        // Q4_K and Q5_K keep two runs of 32 values in each 32 bytes.
        let k_nibble =
            |offset: usize| (block[offset + i / 64 * 32 + i % 32] >> (i / 32 % 2 * 4)) & 15;
        let k_value = |code: u8| {
            let (scale, minimum) = k_scale_and_minimum(&block[4..16], i / 32);
            half(0) * f32::from(scale) * f32::from(code) - half(2) * f32::from(minimum)
        };
        // Q2_K and Q3_K keep four runs of 32 values in each 32 bytes.
        let bit_pair =
            |offset: usize| (block[offset + i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2)) & 3;
        let level = |code: u8| f32::from(IQ4_LEVELS[usize::from(code)]);
        let fp4 = |code: u8| f32::from(FP4_LEVELS[usize::from(code)]);
        match self {
            Self::F32 | Self::F16 | Self::BF16 => unreachable!("{self} has no blocks"),
            Self::Q8_0 => half(0) * f32::from(block[2 + i] as i8),
            Self::Q4_0 => half(0) * (f32::from(nibble(2)) - 8.0),
            Self::Q4_1 => half(0) * f32::from(nibble(4)) + half(2),
            Self::Q5_0 => half(0) * (f32::from(nibble(6) | fifth_bit(2)) - 16.0),
            Self::Q5_1 => half(0) * f32::from(nibble(8) | fifth_bit(4)) + half(2),
            Self::Q4K => k_value(k_nibble(16)),
            Self::Q5K => k_value(k_nibble(48) | ((block[16 + i % 32] >> (i / 32)) & 1) << 4),
            Self::Q6K => {
                // Each half of the block has 64 bytes of nibbles and 32 of bit pairs.
                let (part, j) = (i / 128, i % 128);
                let low = (block[part * 64 + j % 64] >> (j / 64 * 4)) & 15;
                let high = (block[128 + part * 32 + j % 32] >> (j / 32 * 2)) & 3;
                let scale = f32::from(block[192 + i / 16] as i8);
                half(208) * scale * (f32::from(low | high << 4) - 32.0)
            }
            Self::Q2K => {
                let (scale, minimum) = (block[i / 16] & 15, block[i / 16] >> 4);
                half(80) * f32::from(scale) * f32::from(bit_pair(16))
                    - half(82) * f32::from(minimum)
            }
            Self::Q3K => {
                // Each 16 values have a scale: a nibble of 8 bytes, and a bit pair of the next 4.
                let group = i / 16;
                let low = (block[96 + group % 8] >> (group / 8 * 4)) & 15;
                let high = (block[104 + group % 4] >> (group / 4 * 2)) & 3;
                let code = bit_pair(32) | ((block[i % 32] >> (i / 32)) & 1) << 2;
                half(108) * (f32::from(low | high << 4) - 32.0) * (f32::from(code) - 4.0)
            }
            Self::Iq4Nl => half(0) * level(nibble(2)),
            Self::Iq4Xs => {
                // Each 32 values have a scale: a bit pair of 2 bytes, and a nibble of the next 4.
                let run = i / 32;
                let low = (block[4 + run / 2] >> (run % 2 * 4)) & 15;
                let high = (block[2 + run / 4] >> (run % 4 * 2)) & 3;
                let code = (block[8 + run * 16 + i % 16] >> (i / 16 % 2 * 4)) & 15;
                half(0) * (f32::from(low | high << 4) - 32.0) * level(code)
            }
            Self::Iq3S => iq3_s(block, i),
            Self::Iq3Xxs => iq3_xxs(block, i),
            Self::Iq2S => iq2_s(block, i),
            Self::Iq2Xs => iq2_xs(block, i),
            Self::Iq2Xxs => iq2_xxs(block, i),
            Self::Iq1S => iq1_s(block, i),
            Self::Iq1M => iq1_m(block, i),
            Self::Mxfp4 => mxfp4_scale(block[0]) * fp4(nibble(1)),
            Self::Nvfp4 => {
                // Each 16 values keep value j and value j + 8 in one byte.
                let code = (block[4 + i / 16 * 8 + i % 8] >> (i / 8 % 2 * 4)) & 15;
                nvfp4_scale(block[i / 16]) * fp4(code)
            }
            Self::Q2_0 => half(0) * (bits(&block[2..], 2 * i, 2) as f32 - 1.0),
            Self::Q1_0 => half(0) * (2.0 * bits(&block[2..], i, 1) as f32 - 1.0),
        }
    }
}

/// The six-bit scale and minimum of one run of 32. The first four runs have a byte each; the last
/// four take a nibble from bytes 8 to 11, and their top two bits from those earlier bytes.
fn k_scale_and_minimum(packed: &[u8], run: usize) -> (u8, u8) {
    if run < 4 {
        (packed[run] & 63, packed[run + 4] & 63)
    } else {
        let nibbles = packed[run + 4];
        ((nibbles & 15) | (packed[run - 4] >> 6) << 4, (nibbles >> 4) | (packed[run] >> 6) << 4)
    }
}

/// The `count` bits that start `first` bits into `bytes`, counting from the lowest of each byte.
fn bits(bytes: &[u8], first: usize, count: usize) -> usize {
    let bit = |at: usize| usize::from(bytes[at / 8] >> (at % 8)) & 1;
    (0..count).map(|place| bit(first + place) << place).sum()
}

/// The sign of value `i`, where a set bit means negative.
fn stored_sign(signs: &[u8], i: usize) -> f32 {
    if bits(signs, i, 1) == 1 { -1.0 } else { 1.0 }
}

/// The sign of value `i % 8` of eight that have seven signs stored. The eighth makes the number of
/// negative values even.
fn even_sign(seven: usize, i: usize) -> f32 {
    let eighth = seven.count_ones() as u8 % 2;
    stored_sign(&[seven as u8 | eighth << 7], i % 8)
}

/// A stored scale `s` of the types with a grid stands for `2s + 1`.
fn odd(scale: usize) -> f32 {
    (2 * scale + 1) as f32
}

/// Value `i % width` of an entry.
fn grid_value(grid: &grid::Grid, index: usize, i: usize) -> f32 {
    f32::from(grid.entry(index)[i % grid.width])
}

fn iq3_s(block: &[u8], i: usize) -> f32 {
    let index = usize::from(block[2 + i / 4]) | bits(&block[66..], i / 4, 1) << 8;
    let scale = read_f16(block) * odd(bits(&block[106..], i / 32 * 4, 4));
    scale * grid_value(&grid::IQ3_S, index, i) * stored_sign(&block[74..], i)
}

fn iq3_xxs(block: &[u8], i: usize) -> f32 {
    let index = usize::from(block[2 + i / 4]);
    let word = &block[66 + i / 32 * 4..];
    let scale = read_f16(block) * odd(bits(word, 28, 4)) / 4.0;
    scale * grid_value(&grid::IQ3_XXS, index, i) * even_sign(bits(word, i / 8 % 4 * 7, 7), i)
}

fn iq2_s(block: &[u8], i: usize) -> f32 {
    let index = usize::from(block[2 + i / 8]) | bits(&block[66..], i / 8 * 2, 2) << 8;
    let scale = read_f16(block) * odd(bits(&block[74..], i / 16 * 4, 4)) / 8.0;
    scale * grid_value(&grid::IQ2_S, index, i) * stored_sign(&block[34..], i)
}

fn iq2_xs(block: &[u8], i: usize) -> f32 {
    let half_word = &block[2 + i / 8 * 2..];
    let scale = read_f16(block) * odd(bits(&block[66..], i / 16 * 4, 4)) / 8.0;
    scale
        * grid_value(&grid::IQ2_XS, bits(half_word, 0, 9), i)
        * even_sign(bits(half_word, 9, 7), i)
}

fn iq2_xxs(block: &[u8], i: usize) -> f32 {
    let (indices, word) = block[2 + i / 32 * 8..].split_at(4);
    let index = usize::from(indices[i / 8 % 4]);
    let scale = read_f16(block) * odd(bits(word, 28, 4)) / 8.0;
    scale * grid_value(&grid::IQ2_XXS, index, i) * even_sign(bits(word, i / 8 % 4 * 7, 7), i)
}

fn iq1_s(block: &[u8], i: usize) -> f32 {
    let half_word = &block[34 + i / 32 * 2..];
    let index = usize::from(block[2 + i / 8]) | bits(half_word, i / 8 % 4 * 3, 3) << 8;
    let scale = read_f16(block) * odd(bits(half_word, 12, 3));
    scale * (grid_value(&grid::IQ1, index, i) + IQ1_DELTA * stored_sign(half_word, 15))
}

fn iq1_m(block: &[u8], i: usize) -> f32 {
    let (nibbles, half_words) = block[32..].split_at(16);
    // Each half-word has the scales of 64 values, and above them one nibble of `d`.
    let d: usize = (0..4).map(|part| bits(half_words, 16 * part + 12, 4) << (4 * part)).sum();
    let stored_scale = bits(half_words, i / 64 * 16 + i / 16 % 4 * 3, 3);
    let scale = f16::from_bits(d as u16).to_f32() * odd(stored_scale);
    let index = usize::from(block[i / 8]) | bits(nibbles, i / 8 * 4, 3) << 8;
    scale * (grid_value(&grid::IQ1, index, i) + IQ1_DELTA * stored_sign(nibbles, i / 8 * 4 + 3))
}
