//! The GGUF weight types, and what their bytes stand for.

use std::fmt;

use crate::dense::{DenseType, read_f16};

/// How a weight matrix stores its values. The layouts are ggml's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WeightType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// 32 values: `d`, 32 signed bytes.
    Q8_0,
    /// 32 values: `d`, 16 bytes of nibbles centred on 8.
    Q4_0,
    /// 32 values: `d`, a minimum, 16 bytes of nibbles.
    Q4_1,
    /// 32 values: `d`, 32 fifth bits, 16 bytes of nibbles, centred on 16.
    Q5_0,
    /// 32 values: `d`, a minimum, 32 fifth bits, 16 bytes of nibbles.
    Q5_1,
    /// 256 values: `d`, `dmin`, 12 bytes of six-bit scales and minimums, 128 bytes of nibbles.
    Q4K,
    /// As [`Self::Q4K`], with 32 bytes of fifth bits before the nibbles.
    Q5K,
    /// 256 values: 128 bytes of nibbles, 64 of upper bit pairs, 16 signed scales, `d`.
    Q6K,
    /// 256 values: 16 bytes of four-bit scales and minimums, 64 of bit pairs, `d`, `dmin`.
    Q2K,
    /// 256 values: 32 bytes of third bits, 64 of bit pairs, 12 of six-bit scales, `d`.
    Q3K,
    /// 32 values: `d`, 16 bytes of nibbles that pick among uneven levels.
    Iq4Nl,
    /// 256 values: `d`, 6 bytes of six-bit scales, 128 bytes of nibbles as in [`Self::Iq4Nl`].
    Iq4Xs,
}

/// What the nibbles of `IQ4_NL` and `IQ4_XS` stand for.
pub const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

impl WeightType {
    /// Every supported type.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2K,
        Self::Q3K,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Iq4Nl,
        Self::Iq4Xs,
    ];

    /// Name, ggml type id, values in a block, bytes in a block.
    #[inline]
    const fn facts(self) -> (&'static str, u32, usize, usize) {
        match self {
            Self::F32 => ("F32", 0, 1, 4),
            Self::F16 => ("F16", 1, 1, 2),
            Self::BF16 => ("BF16", 30, 1, 2),
            Self::Q8_0 => ("Q8_0", 8, 32, 34),
            Self::Q4_0 => ("Q4_0", 2, 32, 18),
            Self::Q4_1 => ("Q4_1", 3, 32, 20),
            Self::Q5_0 => ("Q5_0", 6, 32, 22),
            Self::Q5_1 => ("Q5_1", 7, 32, 24),
            Self::Q4K => ("Q4_K", 12, 256, 144),
            Self::Q5K => ("Q5_K", 13, 256, 176),
            Self::Q6K => ("Q6_K", 14, 256, 210),
            Self::Q2K => ("Q2_K", 10, 256, 84),
            Self::Q3K => ("Q3_K", 11, 256, 110),
            Self::Iq4Nl => ("IQ4_NL", 20, 32, 18),
            Self::Iq4Xs => ("IQ4_XS", 23, 256, 136),
        }
    }

    /// The name that GGUF tools print.
    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    /// The type's id in a GGUF file.
    pub const fn ggml_id(self) -> u32 {
        self.facts().1
    }

    /// The type with this GGUF id, if it is supported.
    pub fn from_ggml_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|ty| ty.ggml_id() == id)
    }

    /// The number of values in a block; 1 for the floating-point types.
    #[inline]
    pub const fn block_values(self) -> usize {
        self.facts().2
    }

    /// The size of a block.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        self.facts().3
    }

    /// The size of `cols` values, or `None` when they are not whole blocks or it overflows.
    pub fn row_bytes(self, cols: usize) -> Option<usize> {
        if !cols.is_multiple_of(self.block_values()) {
            return None;
        }
        (cols / self.block_values()).checked_mul(self.block_bytes())
    }

    /// The floating-point type, for the weights that are not quantised.
    #[inline]
    #[doc(hidden)]
    pub const fn dense(self) -> Option<DenseType> {
        match self {
            Self::F32 => Some(DenseType::F32),
            Self::F16 => Some(DenseType::F16),
            Self::BF16 => Some(DenseType::BF16),
            _ => None,
        }
    }

    /// Expands whole blocks. Panics unless `bytes` holds exactly `values.len()` values.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(self.row_bytes(values.len()), Some(bytes.len()));
        if let Some(dense) = self.dense() {
            return dense.decode(bytes, values);
        }
        let blocks = bytes.chunks_exact(self.block_bytes());
        for (block, values) in blocks.zip(values.chunks_exact_mut(self.block_values())) {
            for (index, value) in values.iter_mut().enumerate() {
                *value = self.value(block, index);
            }
        }
    }

    /// Value `i` of one block.
    fn value(self, block: &[u8], i: usize) -> f32 {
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

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
