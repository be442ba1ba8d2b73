//! What the dense and the quantised kernels both take.

/// The columns of a tile that are unpacked at once: what fits the nearest cache.
pub const PANEL_DEPTH: usize = 512;

/// `2 * LANES` whole rows.
#[derive(Clone, Copy)]
pub struct WeightTile<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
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
