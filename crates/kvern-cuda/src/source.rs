//! What an array of tiles is made from.

use std::sync::Arc;

use kvern_formats::{Matrix, MatrixStack, WeightType};
use kvern_ops::Result;

use crate::tiles::{TILE_COLUMNS, TILE_ROWS, WeightFormat};

/// A matrix, or one for each expert. Gate and up matrices of one type make a single source, in which
/// their rows are interleaved eight at a time.
#[derive(Debug, Clone)]
pub(crate) struct Source {
    pub stack: MatrixStack,
    pub up: Option<MatrixStack>,
    pub format: WeightFormat,
}

/// Tells sources apart, for as long as their matrices live: by their type and shape, whether they are
/// interleaved, and each matrix's address and scale.
pub(crate) type SourceId = (WeightType, [usize; 2], bool, Vec<(usize, u32)>);

impl Source {
    /// Fails for a type that has no kernel.
    pub fn new(stack: MatrixStack, up: Option<MatrixStack>) -> Result<Self> {
        Ok(Self { format: WeightFormat::of(stack.ty())?, stack, up })
    }

    pub fn of_matrix(matrix: &Matrix, bias: Option<&Arc<[f32]>>) -> Result<Self> {
        let stack = stack_of(matrix)?;
        match bias {
            Some(bias) => Self::new(stack.with_bias(Arc::clone(bias))?, None),
            None => Self::new(stack, None),
        }
    }

    pub fn id(&self) -> SourceId {
        let matrices = self.stacks().flat_map(MatrixStack::matrices);
        let places =
            matrices.map(|matrix| (matrix.data().as_ptr().addr(), matrix.scale().to_bits()));
        (self.ty(), [self.rows(), self.cols()], self.up.is_some(), places.collect())
    }

    /// The one stack, or the gate's and then the up matrices'.
    pub fn stacks(&self) -> impl Iterator<Item = &MatrixStack> {
        [&self.stack].into_iter().chain(&self.up)
    }

    pub fn ty(&self) -> WeightType {
        self.stack.ty()
    }

    /// The values that one expert's product gives.
    pub fn rows(&self) -> usize {
        self.stack.rows()
    }

    pub fn cols(&self) -> usize {
        self.stack.cols()
    }

    /// The rows of each matrix in a tile.
    pub fn rows_per_tile(&self) -> usize {
        if self.up.is_some() { TILE_ROWS / 2 } else { TILE_ROWS }
    }

    /// Of one expert.
    pub fn row_tiles(&self) -> usize {
        self.rows().div_ceil(self.rows_per_tile())
    }

    pub fn column_tiles(&self) -> usize {
        self.cols().div_ceil(TILE_COLUMNS)
    }

    /// The factors on one expert's upper and lower halves of a tile.
    pub fn scales(&self, expert: usize) -> [f32; 2] {
        [&self.stack, self.up.as_ref().unwrap_or(&self.stack)]
            .map(|it| it.matrices()[expert].scale())
    }

    /// The size of one expert as its file has it.
    pub fn stored_expert_bytes(&self) -> usize {
        self.stacks().map(|stack| stack.matrices()[0].data().len()).sum()
    }

    /// The size of one expert's tiles.
    pub fn expert_bytes(&self) -> usize {
        self.row_tiles() * self.column_tiles() * self.format.tile_bytes as usize
    }

    /// Its size on the card.
    pub fn bytes(&self) -> usize {
        self.stack.matrices().len() * self.expert_bytes()
    }
}

/// A plain matrix, as the stack of a single expert.
pub(crate) fn stack_of(matrix: &Matrix) -> Result<MatrixStack> {
    Ok(MatrixStack::new([matrix.clone()])?)
}
