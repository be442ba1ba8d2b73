//! The orthonormal rotations that spread a row's outliers before it is coded.

use std::f64::consts::TAU;
use std::sync::LazyLock;

use crate::SplitMix64;

/// The side of TurboQuant's dense rotation.
pub const HOUSEHOLDER_SIZE: usize = 128;

/// An orthonormal, block-diagonal rotation `R`: every block of a row gets the same matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Rotation {
    /// Nothing moves.
    Identity,
    /// `H · diag(signs) / √block`, with the Hadamard matrix `H` in Sylvester's order.
    Hadamard {
        /// A power of two, at most 512.
        block: usize,
        /// Element `i` of a block is negated when bit `i % 32` of word `i / 32` is set.
        negated: [u32; 16],
    },
    /// The matrix of [`householder_matrix`].
    Householder,
}

impl Rotation {
    /// A Hadamard rotation with no signs.
    pub(crate) const fn hadamard(block: usize) -> Self {
        Self::Hadamard { block, negated: [0; 16] }
    }

    /// A Hadamard rotation whose signs are spelled as `+` and `-`, element 0 first.
    pub(crate) const fn signed_hadamard(signs: &str) -> Self {
        let mut negated = [0; 16];
        let mut i = 0;
        while i < signs.len() {
            negated[i / 32] |= ((signs.as_bytes()[i] == b'-') as u32) << (i % 32);
            i += 1;
        }
        Self::Hadamard { block: signs.len(), negated }
    }

    /// The rotation of kvern's own formats for a head of `columns`: the largest Hadamard blocks
    /// that tile it, after fixed random signs. The seed is part of the format.
    pub(crate) fn for_sealed_head(columns: usize) -> Self {
        let mut random = SplitMix64(u64::from_le_bytes(*b"kvern-kv"));
        Self::Hadamard {
            block: 1 << columns.trailing_zeros(),
            negated: std::array::from_fn(|_| random.next_u64() as u32),
        }
    }

    /// The number of neighbouring values that are mixed.
    pub const fn block(&self) -> usize {
        match self {
            Self::Identity => 1,
            Self::Hadamard { block, .. } => *block,
            Self::Householder => HOUSEHOLDER_SIZE,
        }
    }

    /// The factor that makes a Hadamard block orthonormal.
    #[inline]
    pub fn normaliser(&self) -> f32 {
        (self.block() as f32).sqrt().recip()
    }

    /// The sign that element `index` of a row gets before it is mixed.
    #[inline]
    pub fn sign(&self, index: usize) -> f32 {
        match self {
            Self::Hadamard { block, negated } => {
                let i = index % block;
                1.0 - 2.0 * ((negated[i / 32] >> (i % 32)) & 1) as f32
            }
            Self::Identity | Self::Householder => 1.0,
        }
    }

    /// `x ← R·x`, over whole blocks.
    pub fn forward(&self, values: &mut [f32]) {
        self.apply(values, false);
    }

    /// `y ← Rᵀ·y`, over whole blocks.
    pub fn inverse(&self, values: &mut [f32]) {
        self.apply(values, true);
    }

    /// `X ← R·X` for a row-major `X` with rows of `width`: rotates every column at once, in loops
    /// that vectorise. Panics for [`Self::Householder`].
    #[inline(always)]
    pub(crate) fn forward_columns(&self, matrix: &mut [f32], width: usize) {
        assert_ne!(*self, Self::Householder);
        let normaliser = self.normaliser();
        for (index, row) in matrix.chunks_exact_mut(width).enumerate() {
            let factor = self.sign(index) * normaliser;
            row.iter_mut().for_each(|value| *value *= factor);
        }
        for block in matrix.chunks_exact_mut(self.block() * width) {
            butterflies(block, width);
        }
    }

    fn apply(&self, values: &mut [f32], transposed: bool) {
        assert!(values.len().is_multiple_of(self.block()));
        let apply_signs = |block: &mut [f32]| {
            block.iter_mut().enumerate().for_each(|(i, value)| *value *= self.sign(i));
        };
        for block in values.chunks_exact_mut(self.block()) {
            match self {
                Self::Identity => {}
                Self::Hadamard { .. } if transposed => {
                    hadamard(block);
                    apply_signs(block);
                }
                Self::Hadamard { .. } => {
                    apply_signs(block);
                    hadamard(block);
                }
                Self::Householder => {
                    let q = householder_matrix();
                    let entry = |i: usize, j: usize| if transposed { q[j][i] } else { q[i][j] };
                    let product: [f32; HOUSEHOLDER_SIZE] = std::array::from_fn(|i| {
                        block.iter().enumerate().map(|(j, value)| entry(i, j) * value).sum()
                    });
                    block.copy_from_slice(&product);
                }
            }
        }
    }
}

/// The normalised Walsh-Hadamard transform, in place.
fn hadamard(values: &mut [f32]) {
    butterflies(values, 1);
    let normaliser = (values.len() as f32).sqrt().recip();
    values.iter_mut().for_each(|value| *value *= normaliser);
}

/// Sums and differences of the values that are `distance` apart, then twice that, and so on.
#[inline(always)]
fn butterflies(values: &mut [f32], mut distance: usize) {
    while distance < values.len() {
        for group in values.chunks_exact_mut(2 * distance) {
            let (first, second) = group.split_at_mut(distance);
            for (a, b) in first.iter_mut().zip(second) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
        distance *= 2;
    }
}

/// TurboQuant's `Q`, by rows: the orthogonal factor of a seeded Gaussian matrix `A = Q·R`, with
/// the diagonal of `R` positive.
pub fn householder_matrix() -> &'static [[f32; HOUSEHOLDER_SIZE]] {
    static Q: LazyLock<Vec<[f32; HOUSEHOLDER_SIZE]>> = LazyLock::new(|| {
        // The format defines Q by Householder QR. A positive diagonal makes that factor unique,
        // so Gram-Schmidt in f64 reaches the same matrix to well below f32's rounding.
        let mut columns = gaussian_columns();
        for j in 0..HOUSEHOLDER_SIZE {
            let (done, rest) = columns.split_at_mut(j);
            let column = &mut rest[0];
            for earlier in done {
                let overlap: f64 = earlier.iter().zip(&*column).map(|(a, b)| a * b).sum();
                column.iter_mut().zip(earlier).for_each(|(value, e)| *value -= overlap * *e);
            }
            let length = column.iter().map(|value| value * value).sum::<f64>().sqrt();
            column.iter_mut().for_each(|value| *value /= length);
        }
        (0..HOUSEHOLDER_SIZE).map(|i| std::array::from_fn(|j| columns[j][i] as f32)).collect()
    });
    &Q
}

/// [`householder_matrix`] by columns, and then by rows: what a GPU needs to turn either way.
pub fn householder_both_ways() -> Vec<f32> {
    let rows = householder_matrix();
    let columns = (0..HOUSEHOLDER_SIZE).flat_map(|j| rows.iter().map(move |row| row[j]));
    columns.chain(rows.as_flattened().iter().copied()).collect()
}

/// The columns of `A`: Box-Muller pairs, each rounded to `f32`.
fn gaussian_columns() -> Vec<[f64; HOUSEHOLDER_SIZE]> {
    let mut random = SplitMix64(0x517c_c1b7_2722_0a95);
    let mut uniform = || ((random.next_u64() >> 11) as f64 + 0.5) / (1u64 << 53) as f64;
    let mut columns = vec![[0.0; HOUSEHOLDER_SIZE]; HOUSEHOLDER_SIZE];
    for pair in columns.as_flattened_mut().chunks_exact_mut(2) {
        let radius = (-2.0 * uniform().ln()).sqrt();
        let (sin, cos) = (TAU * uniform()).sin_cos();
        pair[0] = f64::from((radius * cos) as f32);
        pair[1] = f64::from((radius * sin) as f32);
    }
    columns
}
