//! The parts of a model with several residual streams and sparse attention, as Qwen4 has.

use std::sync::Arc;

use kvern_formats::{Matrix, NgramTable, Norm};

use crate::model::Inventory;

/// What takes the place of a block's norm: llama.cpp's "hyper-connection". With `x` the normalised
/// streams, the block reads `Σ sigmoid(up · silu(down · x)) * x` over the streams.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamGate {
    /// The number of streams.
    pub count: usize,
    /// `[count, width]`, which measures each stream apart. It includes a division by `count`.
    pub norm: Norm,
    /// `[rank, count * width]`
    pub down: Matrix,
    /// `[count * width, rank]`
    pub up: Matrix,
    /// `[count, count * width]`. The block's result joins each stream with a weight of
    /// `2 * sigmoid(inject · x)`. The gate before the output has none.
    pub inject: Option<Matrix>,
}

/// Adds to each stream the value of a token's n-grams, by how well that stream matches their key.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NgramBlock {
    /// It stays in its file, and is not counted among the model's weights.
    pub table: Arc<NgramTable>,
    /// `[count * width, table.width()]`
    pub key: Matrix,
    /// `[width, table.width()]`
    pub value: Matrix,
    /// Each `[count, width]`: for the key, for the streams, and for the convolution's input.
    pub norms: [Norm; 3],
    /// `[taps, count * width]`, whose taps lie as far apart as the longest n-gram is long. The SiLU
    /// of its result is added too.
    pub convolution: Arc<[f32]>,
}

/// Chooses the blocks of positions that a token attends to. It turns by its layer's RoPE.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IndexerBlock {
    /// `[heads * size, width]`
    pub query: Matrix,
    /// `[size, width]`. A block's key is the mean of its tokens'.
    pub key: Matrix,
    /// Each `[size]`: for each head of the queries, and for a block's key.
    pub norms: [Norm; 2],
    /// How many blocks a token chooses.
    pub budget: usize,
}

impl StreamGate {
    pub(crate) fn list<'a>(&'a self, all: &mut Inventory<'a>) {
        all.add_norms([&self.norm]);
        all.matrices.extend([&self.down, &self.up].into_iter().chain(&self.inject));
    }
}

impl NgramBlock {
    pub(crate) fn list<'a>(&'a self, all: &mut Inventory<'a>) {
        all.add_norms(&self.norms);
        all.matrices.extend([&self.key, &self.value]);
        all.vectors.push(&self.convolution);
    }
}
