//! Each weight type in the terms of `kernels/weights/tile.cuh`, which describes the layout.

use bytemuck::{Pod, Zeroable};
use kvern_formats::{Matrix, WeightType};
use kvern_ops::{Error, Op, Result};

use crate::kernel::Kernel;

pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const TILE_COLUMNS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Scaling {
    Unscaled,
    Halves,
    Bytes,
    SixBits,
    Nibbles,
}

enum Codes {
    Plain,
    Bfloat,
    NonLinear,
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
    pub tile_bytes: u32,
}

impl WeightFormat {
    pub fn of(ty: WeightType) -> Result<Self> {
        use {Codes::*, Scaling::*, WeightType as Type};
        let ([low_bits, high_bits], codes, zero, scaling, scale_zero, has_minimum, group) = match ty
        {
            Type::F32 => ([32, 0], Plain, 0, Unscaled, 0, false, 32),
            Type::F16 => ([16, 0], Plain, 0, Unscaled, 0, false, 32),
            Type::BF16 => ([16, 0], Bfloat, 0, Unscaled, 0, false, 32),
            Type::Q8_0 => ([8, 0], Plain, 128, Halves, 0, false, 32),
            Type::Q4_0 => ([4, 0], Plain, 8, Halves, 0, false, 32),
            Type::Q4_1 => ([4, 0], Plain, 0, Halves, 0, true, 32),
            Type::Q5_0 => ([4, 1], Plain, 16, Halves, 0, false, 32),
            Type::Q5_1 => ([4, 1], Plain, 0, Halves, 0, true, 32),
            Type::Q2K => ([2, 0], Plain, 0, Nibbles, 0, true, 16),
            Type::Q3K => ([2, 1], Plain, 4, SixBits, 32, false, 16),
            Type::Q4K => ([4, 0], Plain, 0, SixBits, 0, true, 32),
            Type::Q5K => ([4, 1], Plain, 0, SixBits, 0, true, 32),
            Type::Q6K => ([4, 2], Plain, 32, Bytes, 128, false, 16),
            Type::Iq4Nl => ([4, 0], NonLinear, 128, Halves, 0, false, 32),
            Type::Iq4Xs => ([4, 0], NonLinear, 128, Bytes, 32, false, 32),
            _ => {
                return Err(Error::Unsupported(format!(
                    "there is no CUDA kernel for {ty} weights"
                )));
            }
        };
        // A lane has 128 weights, and a tile has 16 rows.
        let copies = 1 + u32::from(has_minimum);
        let fields = 128 / group * copies;
        let (scale_words, other_bytes) = match scaling {
            Unscaled => (0, 0),
            Halves => (fields / 2, 0),
            Bytes => (fields / 4, 32 * copies),
            SixBits => (1, 64 + 32 * copies),
            Nibbles => (fields / 8, 32 * copies),
        };
        Ok(Self {
            low_bits,
            high_bits,
            codes: codes as u32,
            zero,
            scaling: scaling as u32,
            scale_words,
            scale_zero,
            has_minimum: has_minimum.into(),
            group,
            tile_bytes: 512 * (low_bits + high_bits) + 128 * scale_words + other_bytes,
        })
    }

    /// Gives a kernel its `WEIGHT_FORMAT(name)`.
    pub fn specialise(&self, kernel: Kernel, name: &str) -> Kernel {
        const FIELDS: [&str; 10] = [
            "low_bits",
            "high_bits",
            "codes",
            "zero",
            "scaling",
            "scale_words",
            "scale_zero",
            "has_minimum",
            "group",
            "tile_bytes",
        ];
        let values: [u32; FIELDS.len()] = bytemuck::cast(*self);
        let fields = FIELDS.iter().zip(values);
        fields.fold(kernel, |kernel, (field, value)| {
            kernel.with(format!("{name}_{field}"), value as usize)
        })
    }
}

/// What one array of tiles is made from: a matrix, or a gate and an up matrix of one type, whose
/// rows are then interleaved eight at a time.
#[derive(Debug, Clone)]
pub(crate) struct Source {
    pub matrix: Matrix,
    pub up: Option<Matrix>,
}

/// Tells sources apart, for as long as their matrices live.
pub(crate) type SourceId = (WeightType, [usize; 4]);

impl Source {
    /// In the order of the op's matrices.
    pub fn of_op(op: &Op) -> Vec<Self> {
        match op {
            Op::GatedProject(op) if op.gate.ty() == op.up.ty() => {
                vec![Self { matrix: op.gate.clone(), up: Some(op.up.clone()) }]
            }
            _ => op
                .matrices()
                .into_iter()
                .map(|matrix| Self { matrix: matrix.clone(), up: None })
                .collect(),
        }
    }

    pub fn id(&self) -> SourceId {
        let address = |matrix: &Matrix| matrix.data().as_ptr().addr();
        let matrix = &self.matrix;
        (
            matrix.ty(),
            [address(matrix), self.up.as_ref().map_or(0, address), matrix.rows(), matrix.cols()],
        )
    }

    /// The rows of each matrix in a tile.
    pub fn rows_per_tile(&self) -> usize {
        if self.up.is_some() { TILE_ROWS / 2 } else { TILE_ROWS }
    }

    pub fn row_tiles(&self) -> usize {
        self.matrix.rows().div_ceil(self.rows_per_tile())
    }

    pub fn column_tiles(&self) -> usize {
        self.matrix.cols().div_ceil(TILE_COLUMNS)
    }

    pub fn format(&self) -> Result<WeightFormat> {
        WeightFormat::of(self.matrix.ty())
    }

    /// Its size on the card.
    pub fn bytes(&self) -> Result<usize> {
        Ok(self.row_tiles() * self.column_tiles() * self.format()?.tile_bytes as usize)
    }
}
