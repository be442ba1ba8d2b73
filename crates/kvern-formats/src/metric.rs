//! The metric under which keys are rounded: which directions later queries will read.
//!
//! The queries of a page predict the later ones, except that RoPE will have turned those further.
//! So their second moments are averaged over that turn, for distances from 1 to 8,192.

use crate::{PAGE_TOKENS, PageLayout, Rope, Rotation};

/// Added to the diagonal, whose mean is 1, so that no direction is ignored.
const DAMPING: f32 = 0.3;
const DISTANCES: usize = 256;
const FARTHEST: f64 = 8192.0;

/// The lower-triangular `G` of a metric `M = Gᵀ·G` on rotated rows.
#[derive(Debug, Clone, Copy)]
pub struct KeyMetric<'a> {
    size: usize,
    factor: &'a [f32], // [size, size]
}

impl KeyMetric<'_> {
    /// Row `index` of `G`, up to and including the diagonal.
    #[inline]
    pub fn row(&self, index: usize) -> &[f32] {
        &self.factor[index * self.size..][..=index]
    }
}

/// What all metrics of one head shape share.
///
/// A turn is `Rope(Δ) = diag(c) + diag(s)·P`, where `P` swaps the two dimensions of each pair and
/// `s` carries the sign. The tables are the means of `c·cᵀ`, `c·sᵀ` and `s·sᵀ` over the distances.
#[derive(Debug, Clone)]
pub struct MetricTables {
    rope: Rope,
    rotation: Rotation,
    partner: Vec<usize>,             // [stride]
    products: Vec<[f32; 3]>,         // [stride, stride]
    to_last_row: Vec<Vec<[f32; 2]>>, // [PAGE_TOKENS][pairs]
}

impl MetricTables {
    /// The tables for sealed keys of this layout, turned by `rope`. Panics when that turns more
    /// dimensions than a head has.
    pub fn new(layout: &PageLayout, rope: &Rope) -> Self {
        let size = layout.stride();
        let mut partner: Vec<usize> = (0..size).collect();
        let mut products = vec![[0.0; 3]; size * size];
        for n in 0..DISTANCES {
            let distance = FARTHEST.powf((n as f64 + 0.5) / DISTANCES as f64) as usize;
            let mut turns = vec![[1.0, 0.0]; size];
            for (pair, [cos, sin]) in rope.turns(distance).enumerate() {
                let (a, b) = (pair, pair + rope.pairs());
                (turns[a], turns[b]) = ([cos, -sin], [cos, sin]);
                (partner[a], partner[b]) = (b, a);
            }
            for (sums, [c_i, s_i]) in products.chunks_mut(size).zip(&turns) {
                for ([cc, cs, ss], [c_j, s_j]) in sums.iter_mut().zip(&turns) {
                    *cc += c_i * c_j / DISTANCES as f32;
                    *cs += c_i * s_j / DISTANCES as f32;
                    *ss += s_i * s_j / DISTANCES as f32;
                }
            }
        }
        Self {
            rope: rope.in_halves(),
            rotation: layout.rotation(),
            partner,
            products,
            to_last_row: (0..PAGE_TOKENS)
                .map(|row| rope.turns(PAGE_TOKENS - 1 - row).collect())
                .collect(),
        }
    }

    /// What is added to the metric's diagonal, once that has a mean of 1.
    pub const DAMPING: f32 = DAMPING;

    /// The means of `[c·cᵀ, c·sᵀ, s·sᵀ]`, as `[stride, stride]`.
    pub fn products(&self) -> &[[f32; 3]] {
        &self.products
    }

    /// For each row of a page, each pair's `[cos, sin]` of the turn from there to the last row.
    pub fn to_last_row(&self) -> &[Vec<[f32; 2]>] {
        &self.to_last_row
    }

    /// The size of [`Self::products`] and [`Self::to_last_row`] together, without making them.
    pub fn bytes(layout: &PageLayout, rope: &Rope) -> usize {
        4 * (3 * layout.stride().pow(2) + 2 * PAGE_TOKENS * rope.pairs())
    }

    /// The values of working memory that [`Self::fit`] needs for heads of `stride` columns.
    pub fn scratch_len(stride: usize) -> usize {
        2 * stride * stride
    }

    /// The metric of one head's page, from one query for each row, `[PAGE_TOKENS, stride]` after
    /// RoPE. `queries` is used up. Nothing is allocated, and the loops run along rows, so that a
    /// backend can inline this where its vector instructions are enabled.
    #[inline(always)]
    pub fn fit<'a>(&self, queries: &mut [f32], scratch: &'a mut [f32]) -> KeyMetric<'a> {
        let size = self.partner.len();
        assert!(queries.len() == PAGE_TOKENS * size && scratch.len() == Self::scratch_len(size));
        let (moments, matrix) = scratch.split_at_mut(size * size);

        for (query, turns) in queries.chunks_exact_mut(size).zip(&self.to_last_row) {
            self.rope.apply(turns, query);
        }
        for (i, sums) in moments.chunks_exact_mut(size).enumerate() {
            for (part, sums) in sums.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                let mut total = [0.0; 32];
                for query in queries.chunks_exact(size) {
                    add_multiple(&mut total, query[i], &query[32 * part..][..32]);
                }
                *sums = total;
            }
        }

        for (i, &pi) in self.partner.iter().enumerate() {
            for (j, &pj) in self.partner.iter().enumerate().take(i + 1) {
                let [cc, cs, ss] = self.products[i * size + j];
                let sc = self.products[j * size + i][1];
                let at = |row: usize, column: usize| moments[row * size + column];
                let mean = cc * at(i, j) + cs * at(i, pj) + sc * at(pi, j) + ss * at(pi, pj);
                (matrix[i * size + j], matrix[j * size + i]) = (mean, mean);
            }
        }

        // R·M·Rᵀ is R·(R·M)ᵀ, since M is symmetric.
        self.rotation.forward_columns(matrix, size);
        for i in 0..size {
            (0..i).for_each(|j| matrix.swap(i * size + j, j * size + i));
        }
        self.rotation.forward_columns(matrix, size);

        let mean_diagonal = matrix.iter().step_by(size + 1).sum::<f32>() / size as f32;
        let normaliser = if mean_diagonal > 1e-30 { mean_diagonal.recip() } else { 0.0 };
        matrix.iter_mut().for_each(|entry| *entry *= normaliser);
        matrix.iter_mut().step_by(size + 1).for_each(|entry| *entry += DAMPING);
        factor_from_last_row(matrix, size);
        KeyMetric { size, factor: matrix }
    }
}

#[inline(always)]
fn add_multiple(sums: &mut [f32], factor: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

/// Cholesky with the indices reversed: leaves `G` of `M = Gᵀ·G` in the lower triangle.
#[inline(always)]
fn factor_from_last_row(matrix: &mut [f32], size: usize) {
    for last in (0..size).rev() {
        let (above, rest) = matrix.split_at_mut(last * size);
        let pivot_row = &mut rest[..size];
        // Every pivot is at least the damping, apart from rounding.
        let pivot = pivot_row[last].max(DAMPING / 2.0).sqrt();
        pivot_row.iter_mut().for_each(|entry| *entry /= pivot);
        pivot_row[last] = pivot;
        pivot_row[last + 1..].fill(0.0);
        for (i, row) in above.chunks_exact_mut(size).enumerate() {
            // Whole vectors are quicker than the exact triangle; the excess is never read.
            let length = (i + 1).next_multiple_of(32);
            add_multiple(&mut row[..length], -pivot_row[i], &pivot_row[..length]);
        }
    }
}
