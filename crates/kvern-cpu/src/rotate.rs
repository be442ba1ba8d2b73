//! The cache formats' rotations, on many rows at once.

use std::sync::LazyLock;

use fearless_simd::prelude::*;
use kvern_formats::{HOUSEHOLDER_SIZE, Rotation, householder_matrix};

use crate::isa::{Isa, vectorized};
use crate::tile::{Ahead, Sums, Table, add_float_product};
use crate::vector::{load, splat, store};

/// How many blocks share one pass over the dense matrix.
const DENSE_BATCH: usize = 12;

#[repr(align(64))]
struct DenseMatrix([[f32; HOUSEHOLDER_SIZE]; HOUSEHOLDER_SIZE]);

/// `Q` and `Qᵀ`.
static DENSE: LazyLock<Vec<DenseMatrix>> = LazyLock::new(|| {
    let q = householder_matrix();
    let transposed = DenseMatrix(std::array::from_fn(|i| std::array::from_fn(|j| q[j][i])));
    vec![DenseMatrix(std::array::from_fn(|i| q[i])), transposed]
});

/// A [`Rotation`], ready to apply. Its blocks have 32 values or more.
pub struct Rotator {
    rotation: Rotation,
    /// A Hadamard block's signs, times its normaliser.
    factors: Vec<f32>,
}

impl Rotator {
    pub fn new(rotation: Rotation) -> Self {
        let normaliser = rotation.normaliser();
        Self {
            rotation,
            factors: (0..rotation.block()).map(|i| rotation.sign(i) * normaliser).collect(),
        }
    }

    /// `x ← R·x` for each block.
    pub fn forward<S: Isa>(&self, simd: S, values: &mut [f32]) {
        self.apply(simd, values, false);
    }

    /// `y ← Rᵀ·y` for each block.
    pub fn inverse<S: Isa>(&self, simd: S, values: &mut [f32]) {
        self.apply(simd, values, true);
    }

    fn apply<S: Isa>(&self, simd: S, values: &mut [f32], transposed: bool) {
        match self.rotation {
            Rotation::Identity => {}
            Rotation::Hadamard { block, .. } => vectorized!(simd, {
                for block in values.chunks_exact_mut(block) {
                    if !transposed {
                        multiply(simd, block, &self.factors);
                    }
                    butterflies(simd, block);
                    if transposed {
                        multiply(simd, block, &self.factors);
                    }
                }
            }),
            Rotation::Householder => {
                // Blocks are rows here, so `Q·x` is `x·Qᵀ`.
                let size = HOUSEHOLDER_SIZE;
                let matrix = Table {
                    values: DENSE[usize::from(!transposed)].0.as_flattened(),
                    stride: size,
                };
                let mut copy = [0.0; DENSE_BATCH * HOUSEHOLDER_SIZE];
                for blocks in values.chunks_mut(copy.len()) {
                    copy[..blocks.len()].copy_from_slice(blocks);
                    blocks.fill(0.0);
                    let sums = Sums {
                        rows: blocks.len() / size,
                        values: blocks,
                        stride: size,
                        columns: size,
                    };
                    add_float_product(
                        simd,
                        Table { values: &copy, stride: size },
                        matrix,
                        size,
                        sums,
                        Ahead::NOTHING,
                    );
                }
            }
        }
    }
}

#[inline(always)]
fn multiply<S: Isa>(simd: S, values: &mut [f32], factors: &[f32]) {
    for (values, factors) in values.chunks_exact_mut(S::LANES).zip(factors.chunks_exact(S::LANES)) {
        store::<S>(load(simd, values) * load(simd, factors), values);
    }
}

/// The unnormalised Walsh-Hadamard transform: first inside each vector, then between vectors.
#[inline(always)]
fn butterflies<S: Isa>(simd: S, block: &mut [f32]) {
    for values in block.chunks_exact_mut(S::LANES) {
        let mut vector = load(simd, values);
        for stage in 0..S::LANES.ilog2() {
            let (mut partners, mut signs) = (S::u32s::splat(simd, 0), splat(simd, 0.0));
            for lane in 0..S::LANES {
                partners[lane] = 0x0302_0100 + 0x0404_0404 * (lane ^ 1 << stage) as u32;
                signs[lane] = if lane >> stage & 1 == 0 { 1.0 } else { -1.0 };
            }
            vector = vector.mul_add(signs, vector.swizzle_dyn(partners.to_bytes()));
        }
        store::<S>(vector, values);
    }
    let mut distance = S::LANES;
    while distance < block.len() {
        for first in (0..block.len()).step_by(S::LANES).filter(|first| first & distance == 0) {
            let (a, b) = (load(simd, &block[first..]), load(simd, &block[first + distance..]));
            store::<S>(a + b, &mut block[first..]);
            store::<S>(a - b, &mut block[first + distance..]);
        }
        distance *= 2;
    }
}
