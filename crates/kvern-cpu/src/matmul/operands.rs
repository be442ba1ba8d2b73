//! What the dense and the quantised kernels both take.

use std::ops::Range;

use kvern_formats::Matrix;

use crate::isa::Isa;
use crate::vector::prefetch_far;

/// The columns of a tile that are unpacked at once: what fits the nearest cache.
pub const PANEL_DEPTH: usize = 512;

/// A matrix, and what is added to its products.
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub matrix: &'a Matrix,
    /// `[rows]`
    pub bias: Option<&'a [f32]>,
}

impl<'a> Linear<'a> {
    pub fn unbiased(matrix: &'a Matrix) -> Self {
        Self { matrix, bias: None }
    }

    /// Fetches half a tile from `first_row` on. A product fetches the rows that follow its own, so
    /// this is for the first of a series.
    pub fn prefetch<S: Isa>(&self, simd: S, first_row: usize) {
        let stride = self.matrix.row_bytes();
        let start = self.matrix.data().as_ptr().wrapping_add(first_row * stride);
        prefetch_far(simd, start, S::LANES * stride);
    }
}

/// `2 * LANES` whole rows.
#[derive(Clone, Copy)]
pub struct WeightTile<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
}

impl<'a> WeightTile<'a> {
    /// Some `rows` of a matrix. Fewer than `len` are copied to `room`, and followed by zeros.
    pub fn padded(matrix: &'a Matrix, rows: &Range<usize>, len: usize, room: &'a mut [u8]) -> Self {
        let stride = matrix.row_bytes();
        let bytes = &matrix.data()[rows.start * stride..rows.end * stride];
        if rows.len() == len {
            return Self { bytes, stride };
        }
        let padded = &mut room[..len * stride];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded[bytes.len()..].fill(0);
        Self { bytes: padded, stride }
    }
}

/// The rows of the activations that a product takes.
#[derive(Clone, Copy)]
pub enum Tokens<'a> {
    Consecutive {
        first: usize,
        len: usize,
    },
    /// Those that chose one expert.
    Listed(&'a [u32]),
}

impl Tokens<'_> {
    #[inline(always)]
    pub fn len(self) -> usize {
        match self {
            Self::Consecutive { len, .. } => len,
            Self::Listed(rows) => rows.len(),
        }
    }

    /// The row of the token at `index`.
    #[inline(always)]
    pub fn row(self, index: usize) -> usize {
        match self {
            Self::Consecutive { first, .. } => first + index,
            Self::Listed(rows) => rows[index] as usize,
        }
    }
}
