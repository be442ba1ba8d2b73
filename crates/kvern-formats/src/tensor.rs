//! Weights whose shape and size have been checked.

use std::ops::Range;
use std::sync::Arc;

use crate::{Error, SharedBytes, WeightType};

/// A weight matrix as its file stores it: `rows` output features of `cols` inputs each.
#[derive(Debug, Clone)]
pub struct Matrix {
    ty: WeightType,
    rows: usize,
    cols: usize,
    data: SharedBytes,
    scale: f32,
}

impl Matrix {
    /// Checks that `data` holds exactly `rows` rows of whole blocks. It needs no alignment.
    pub fn new(ty: WeightType, rows: usize, cols: usize, data: SharedBytes) -> Result<Self, Error> {
        let row_bytes = ty.row_bytes(cols).ok_or_else(|| {
            let block = ty.block_values();
            Error::Shape(format!("a row of {cols} values is not whole {ty} blocks of {block}"))
        })?;
        if data.is_empty() || row_bytes.checked_mul(rows) != Some(data.len()) {
            let bytes = data.len();
            return Err(Error::Shape(format!(
                "{bytes} bytes are not a {rows} x {cols} {ty} matrix"
            )));
        }
        Ok(Self { ty, rows, cols, data, scale: 1.0 })
    }

    /// Gives an `NVFP4` matrix its second scale, which must be finite. No other type has one.
    pub fn with_scale(self, scale: f32) -> Result<Self, Error> {
        if self.ty != WeightType::Nvfp4 {
            let ty = self.ty;
            return Err(Error::Shape(format!(
                "only NVFP4 has a scale for a whole matrix, not {ty}"
            )));
        }
        if !scale.is_finite() {
            return Err(Error::Shape(format!("a matrix cannot have a scale of {scale}")));
        }
        Ok(Self { scale, ..self })
    }

    /// The factor of every value that [`WeightType::decode`] gives: 1 unless [`Self::with_scale`]
    /// set another.
    #[inline]
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// How the values are stored.
    #[inline]
    pub fn ty(&self) -> WeightType {
        self.ty
    }

    /// The number of output features.
    #[inline]
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of input features.
    #[inline]
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// All rows, end to end. Clones of a matrix share the address and length, which identify it.
    #[inline]
    pub fn data(&self) -> &SharedBytes {
        &self.data
    }

    /// The size of one row.
    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.data.len() / self.rows
    }

    /// The bytes of one row. Panics when there is no such row.
    pub fn row(&self, index: usize) -> &[u8] {
        &self.data[index * self.row_bytes()..][..self.row_bytes()]
    }

    /// Some of the rows, in the same memory. `None` unless there are some, and all exist.
    pub fn slice(&self, rows: Range<usize>) -> Option<Self> {
        if rows.is_empty() || rows.end > self.rows {
            return None;
        }
        let data = self.data.slice(rows.start * self.row_bytes()..rows.end * self.row_bytes())?;
        Some(Self { rows: rows.len(), data, ..*self })
    }
}

/// Which of fewer key heads each head reads, as the weights order them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum HeadSharing {
    /// `head / (heads / key_heads)`, as in Hugging Face's files.
    Grouped,
    /// `head % key_heads`, as in the delta net layers of GGUF's.
    Tiled,
}

/// RMS normalisation: `x / sqrt(mean(x²) + epsilon) * weight`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Norm {
    /// One factor for each feature.
    pub weight: Arc<[f32]>,
    /// Added to the mean square.
    pub epsilon: f32,
}

const NEUTRAL_WEIGHT: f32 = (1 << 22) as f32;

impl Norm {
    /// A norm over `weight.len()` features.
    pub fn new(weight: impl Into<Arc<[f32]>>, epsilon: f32) -> Self {
        Self { weight: weight.into(), epsilon }
    }

    /// A norm that changes nothing, for a block whose input has no norm. Its epsilon swamps the mean
    /// square of any values below 1,000 to within f32's rounding, and its weights undo the division.
    #[doc(hidden)]
    pub fn neutral(len: usize) -> Self {
        Self::new(vec![NEUTRAL_WEIGHT; len], NEUTRAL_WEIGHT * NEUTRAL_WEIGHT)
    }

    /// `None` for [`Self::neutral`], so that an op whose norm is optional can leave it out.
    #[doc(hidden)]
    pub fn unless_neutral(&self) -> Option<Self> {
        let is_neutral = self.epsilon == NEUTRAL_WEIGHT * NEUTRAL_WEIGHT
            && self.weight.iter().all(|&weight| weight == NEUTRAL_WEIGHT);
        (!is_neutral).then(|| self.clone())
    }
}
