//! Each weight type in the terms of `kernels/weights/tile.cuh`, which describes the layout.

use bytemuck::{Pod, Zeroable};
use kvern_formats::WeightType;
use kvern_ops::{Error, Result};

use crate::header::shared_enum;
use crate::kernel::{Kernel, WARP};

pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const TILE_COLUMNS: usize = 256;

shared_enum! {
    /// What a tile's planes hold.
    Codes {
        /// Unsigned integers, or f16 or f32 where there is no scale.
        Plain,
        Bfloat,
        /// Indices into the levels of the IQ4 types.
        NonLinear,
        /// Four-bit floats, with their bits where few instructions make an f16 of them.
        Fp4,
        /// Indices into a grid of magnitudes, and a sign for each weight.
        SignedGrid,
        /// Indices into IQ1's grid, each with the sign of an offset. Codes count eighths.
        OffsetGrid,
        /// Nothing but a sign for each weight.
        Signs,
    }
}

shared_enum! {
    /// How a lane holds the scales, and then any minimums, of its groups. Each group has one for row
    /// `g` and then one for row `g + 8`. The four kinds from `Bytes` on have row factors.
    Scaling {
        Unscaled,
        /// f16
        Halves,
        /// Integers, which the row factors multiply.
        Bytes,
        /// The same; the second word's bytes are split over the first's top bits and the nibbles.
        SixBits,
        /// The same, with a scale and its minimum in each byte.
        Nibbles,
        /// Nibbles `s` that stand for `2s + 1`. Eight of them share the bytes of one word.
        OddNibbles,
        /// Bytes that are the exponent of an f32.
        Exponents,
        /// Eight-bit floats, which the matrix's own scale multiplies.
        E4M3,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct WeightFormat {
    pub low_bits: u32,
    pub high_bits: u32,
    codes: u32,
    zero: u32,
    scaling: u32,
    scale_words: u32,
    scale_zero: u32,
    has_minimum: u32,
    group: u32,
    index_bits: u32,
    scale_shift: u32,
    nibbles_offset: u32,
    factors_offset: u32,
    pub tile_bytes: u32,
    grid_bytes: u32,
    grid_offset: u32,
    grid_copies: u32,
}

impl WeightFormat {
    pub fn of(ty: WeightType) -> Result<Self> {
        use {Codes::*, Scaling::*, WeightType as Type};
        let plain = |bits, zero, scaling, group| Self::new(Plain, bits, zero, scaling, group);
        let with_minimum = |format| Self { has_minimum: 1, ..format };
        let with_scale_zero = |scale_zero, format| Self { scale_zero, ..format };
        let signed_grid = |low_bits, index_bits, group, scale_shift| Self {
            index_bits,
            scale_shift,
            ..Self::new(SignedGrid, [low_bits, 1], 0, OddNibbles, group)
        };
        let offset_grid = |group| Self {
            index_bits: 4,
            scale_shift: 3,
            ..Self::new(OffsetGrid, [1, 0], 9, OddNibbles, group)
        };
        let format = match ty {
            Type::F32 => plain([32, 0], 0, Unscaled, 32),
            Type::F16 => plain([16, 0], 0, Unscaled, 32),
            Type::BF16 => Self::new(Bfloat, [16, 0], 0, Unscaled, 32),
            Type::Q8_0 => plain([8, 0], 128, Halves, 32),
            Type::Q4_0 => plain([4, 0], 8, Halves, 32),
            Type::Q4_1 => with_minimum(plain([4, 0], 0, Halves, 32)),
            Type::Q5_0 => plain([4, 1], 16, Halves, 32),
            Type::Q5_1 => with_minimum(plain([4, 1], 0, Halves, 32)),
            Type::Q2K => with_minimum(plain([2, 0], 0, Nibbles, 16)),
            Type::Q3K => with_scale_zero(32, plain([2, 1], 4, SixBits, 16)),
            Type::Q4K => with_minimum(plain([4, 0], 0, SixBits, 32)),
            Type::Q5K => with_minimum(plain([4, 1], 0, SixBits, 32)),
            Type::Q6K => with_scale_zero(128, plain([4, 2], 32, Bytes, 16)),
            Type::Iq4Nl => Self::new(NonLinear, [4, 0], 128, Halves, 32),
            Type::Iq4Xs => with_scale_zero(32, Self::new(NonLinear, [4, 0], 128, Bytes, 32)),
            Type::Iq3S => signed_grid(2, 1, 32, 0),
            Type::Iq3Xxs => signed_grid(2, 0, 32, 2),
            Type::Iq2S => signed_grid(1, 2, 16, 3),
            Type::Iq2Xs => signed_grid(1, 1, 16, 3),
            Type::Iq2Xxs => signed_grid(1, 0, 32, 3),
            Type::Iq1S => offset_grid(32),
            Type::Iq1M => offset_grid(16),
            Type::Mxfp4 => Self::new(Fp4, [4, 0], 0, Exponents, 32),
            Type::Nvfp4 => Self::new(Fp4, [4, 0], 0, E4M3, 16),
            Type::Q2_0 => plain([2, 0], 1, Halves, 64),
            Type::Q1_0 => Self::new(Signs, [0, 1], 0, Halves, 64),
            _ => {
                return Err(Error::Unsupported(format!(
                    "there is no CUDA kernel for {ty} weights"
                )));
            }
        };
        let grid_bytes = ty.grid().map_or(0, |grid| grid.values.len() as u32);
        Ok(Self { grid_bytes, ..format.with_offsets() })
    }

    fn new(
        codes: Codes,
        [low_bits, high_bits]: [u32; 2],
        zero: u32,
        scaling: Scaling,
        group: u32,
    ) -> Self {
        Self {
            low_bits,
            high_bits,
            codes: codes as u32,
            zero,
            scaling: scaling as u32,
            group,
            ..Zeroable::zeroed()
        }
    }

    /// The same, with the sizes of a tile's parts worked out.
    fn with_offsets(self) -> Self {
        const LANES: u32 = WARP as u32;
        // A lane has 128 weights, and each row has an f16 factor for each kind of field.
        let kinds = 1 + self.has_minimum;
        let fields = 128 / self.group * kinds;
        let row_factors = 2 * TILE_ROWS as u32 * kinds;
        // A lane's bytes of scales, and the tile's bytes of factors.
        let (scale_bytes, factor_bytes) = match Scaling::ALL[self.scaling as usize] {
            Scaling::Unscaled => (0, 0),
            Scaling::Halves => (2 * fields, 0),
            Scaling::Bytes => (fields, row_factors),
            Scaling::SixBits => (6 * fields / 8, row_factors),
            Scaling::Nibbles | Scaling::OddNibbles => (fields / 2, row_factors),
            Scaling::Exponents => (fields, 0),
            Scaling::E4M3 => (fields, 16),
        };
        let code_bytes =
            16 * (self.low_bits + self.high_bits) + 2 * self.low_bits * self.index_bits;
        let factors_offset = LANES * (code_bytes + scale_bytes);
        Self {
            scale_words: scale_bytes / 4,
            nibbles_offset: factors_offset - LANES * (scale_bytes % 4),
            factors_offset,
            tile_bytes: factors_offset + factor_bytes,
            ..self
        }
    }

    /// The same, with any grid at an offset in shared memory, in as many copies as help and fit in
    /// `room` bytes. One copy is kept whatever its size.
    pub fn with_grid_at(self, offset: usize, room: usize) -> Self {
        if self.grid_bytes == 0 {
            return self;
        }
        // Shared memory gives a warp 128 bytes at a time, and an entry has 4 or 8.
        let helpful = [32, 16, 8, 4].into_iter().filter(|&copies| copies <= 16 * self.low_bits);
        let fitting = helpful.filter(|&copies| (copies * self.grid_bytes) as usize <= room);
        Self { grid_offset: offset as u32, grid_copies: fitting.max().unwrap_or(1), ..self }
    }

    /// The shared memory that its grid takes, once that has a place.
    pub fn shared_bytes(&self) -> usize {
        (self.grid_copies * self.grid_bytes) as usize
    }

    /// Gives a kernel its `WEIGHT_FORMAT(name)`, where the prefix is that name and an underscore.
    pub fn specialise(&self, kernel: Kernel, prefix: &'static str) -> Kernel {
        const FIELDS: [&str; 17] = [
            "low_bits",
            "high_bits",
            "codes",
            "zero",
            "scaling",
            "scale_words",
            "scale_zero",
            "has_minimum",
            "group",
            "index_bits",
            "scale_shift",
            "nibbles_offset",
            "factors_offset",
            "tile_bytes",
            "grid_bytes",
            "grid_offset",
            "grid_copies",
        ];
        let values: [u32; FIELDS.len()] = bytemuck::cast(*self);
        let fields = FIELDS.iter().zip(values);
        fields.fold(kernel, |kernel, (field, value)| {
            kernel.with_prefixed(prefix, field, value as usize)
        })
    }
}

/// A type's grid as the kernels read it, a byte for each value. It is empty for most types.
pub(crate) fn grid_codes(ty: WeightType) -> impl Iterator<Item = u8> {
    let values = ty.grid().map_or(&[][..], |grid| grid.values);
    // IQ1's -1, 0 and 1 are stored in eighths, as they are with the offset taken away.
    let is_offset = matches!(ty, WeightType::Iq1S | WeightType::Iq1M);
    values.iter().map(move |&value| if is_offset { 8 * (value + 1) } else { value } as u8)
}
