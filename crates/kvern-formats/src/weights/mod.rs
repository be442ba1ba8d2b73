//! The GGUF weight types, and what their bytes stand for.

mod decode;
mod grid;

use std::fmt;

pub use self::decode::{FP4_LEVELS, IQ1_DELTA, IQ4_LEVELS, mxfp4_scale, nvfp4_scale};
pub use self::grid::Grid;
use crate::dense::DenseType;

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
    /// 256 values: `d`, 64 indices into a grid of 512 × 4, 8 bytes of their ninth bits, 32 bytes
    /// of signs, 8 four-bit scales.
    Iq3S,
    /// 256 values: `d`, 64 indices into a grid of 256 × 4, and for each 32 values a word with four
    /// sets of seven signs and a four-bit scale.
    Iq3Xxs,
    /// 256 values: `d`, 32 indices into a grid of 1,024 × 8, 32 bytes of signs, 8 bytes of the
    /// indices' upper bit pairs, 16 four-bit scales.
    Iq2S,
    /// 256 values: `d`, 32 half-words with an index into a grid of 512 × 8 and seven signs, 16
    /// four-bit scales.
    Iq2Xs,
    /// 256 values: `d`, and for each 32 values 4 indices into a grid of 256 × 8 and a word as in
    /// [`Self::Iq3Xxs`].
    Iq2Xxs,
    /// 256 values: `d`, 32 indices into a grid of 2,048 × 8, and for each 32 values a half-word
    /// with the indices' upper three bits, a three-bit scale and the sign of an offset.
    Iq1S,
    /// 256 values: 32 indices into the grid of [`Self::Iq1S`], a nibble for each with its upper
    /// three bits and the sign of an offset, and 4 half-words with 16 three-bit scales and `d`.
    Iq1M,
    /// 32 values: a power of two (E8M0), 16 bytes of four-bit floats (E2M1).
    Mxfp4,
    /// 64 values: 4 eight-bit floats (E4M3) that each scale 16 values, 32 bytes of four-bit floats.
    /// The whole matrix can have a second scale: see [`Matrix::scale`](crate::Matrix::scale).
    Nvfp4,
    /// 64 values: `d`, 16 bytes of bit pairs that stand for -1 to 2.
    Q2_0,
    /// 128 values: `d`, 16 bytes of bits that stand for -1 and 1.
    Q1_0,
}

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
        Self::Iq3S,
        Self::Iq3Xxs,
        Self::Iq2S,
        Self::Iq2Xs,
        Self::Iq2Xxs,
        Self::Iq1S,
        Self::Iq1M,
        Self::Mxfp4,
        Self::Nvfp4,
        Self::Q2_0,
        Self::Q1_0,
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
            Self::Iq3S => ("IQ3_S", 21, 256, 110),
            Self::Iq3Xxs => ("IQ3_XXS", 18, 256, 98),
            Self::Iq2S => ("IQ2_S", 22, 256, 82),
            Self::Iq2Xs => ("IQ2_XS", 17, 256, 74),
            Self::Iq2Xxs => ("IQ2_XXS", 16, 256, 66),
            Self::Iq1S => ("IQ1_S", 19, 256, 50),
            Self::Iq1M => ("IQ1_M", 29, 256, 56),
            Self::Mxfp4 => ("MXFP4", 39, 32, 17),
            Self::Nvfp4 => ("NVFP4", 40, 64, 36),
            Self::Q2_0 => ("Q2_0", 42, 64, 18),
            Self::Q1_0 => ("Q1_0", 41, 128, 18),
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

    /// The codebook, for the types whose codes each stand for several values.
    #[inline]
    #[doc(hidden)]
    pub const fn grid(self) -> Option<&'static Grid> {
        match self {
            Self::Iq3S => Some(&grid::IQ3_S),
            Self::Iq3Xxs => Some(&grid::IQ3_XXS),
            Self::Iq2S => Some(&grid::IQ2_S),
            Self::Iq2Xs => Some(&grid::IQ2_XS),
            Self::Iq2Xxs => Some(&grid::IQ2_XXS),
            Self::Iq1S | Self::Iq1M => Some(&grid::IQ1),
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
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
