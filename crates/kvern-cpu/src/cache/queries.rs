//! The arithmetic of attention: a block of queries under a running softmax, a page at a time.
//!
//! Coded pages are never un-rotated. The queries are rotated once and rounded to bytes, both
//! products are taken on the codes, and the sums are rotated back at the end.

use fearless_simd::prelude::*;
use kvern_formats::{DenseType, PAGE_TOKENS, STRIP_COLUMNS, Side};

use super::{LayerPlan, SidePlan};
use crate::arena::Arena;
use crate::isa::{Isa, LaneRows, vectorized};
use crate::tile::{ByteProduct, ByteScale, Sums, Table, add_byte_product, add_float_product};
use crate::vector::{
    add_multiple, byte_step, decode_dense, dot, exp2, fill, for_dense_type, load, peak, prefetch,
    round_to_bytes, scale, splat, store, transpose_dense,
};

const MAX_PASSES: usize = 2;

/// One head's keys or values in one page.
#[derive(Clone, Copy)]
pub enum PageView<'a> {
    /// `[PAGE_TOKENS, stride]`, and where the next page's rows are.
    Dense { ty: DenseType, bytes: &'a [u8], ahead: *const u8 },
    /// A whole page of strips, the one after it, and any f16 rows that replace its first ones.
    Coded { page: &'a [u8], next: &'a [u8], sinks: &'a [u8] },
}

/// Some queries of one KV head. Rows of the tables are queries, and `width` is the layer's.
pub struct QueryBlock<'a> {
    layer: &'a LayerPlan,
    head: usize,
    count: usize,
    /// `[count, width]`, scaled so that a weight is 2 to the power of its score.
    plain: &'a mut [f32],
    /// `[passes, count, window / 4]`: the rotated queries as bytes.
    query_bytes: &'a mut [u32],
    /// `[passes, count, width / STRIP_COLUMNS]`, by scale group.
    query_scales: &'a mut [ByteScale],
    /// `[count, PAGE_TOKENS]`: the page's scores, and then its weights.
    scores: &'a mut [f32],
    /// `[count, PAGE_TOKENS]`: weights times the rows' steps, and the same as bytes.
    stepped: &'a mut [f32],
    weight_bytes: &'a mut [u32],
    weight_scales: &'a mut [ByteScale],
    /// `[count]`: the highest score so far, the total weight, and this page's part of that.
    highest: &'a mut [f32],
    total: &'a mut [f32],
    page_total: &'a mut [f32],
    /// `[count, width]`: the sums over dense rows and page means.
    plain_sums: &'a mut [f32],
    /// `[count, window]`: the sums over codes, still rotated.
    rotated_sums: &'a mut [f32],
    /// The expanded page, as f32 or as quads of bytes.
    tile: &'a mut [f32],
    /// `[PAGE_TOKENS]`: what a code's byte is worth in each row.
    steps: &'a mut [f32],
    /// `[width]`: a mean or a sink.
    row: &'a mut [f32],
    ones: &'a mut [f32],
}

impl<'a> QueryBlock<'a> {
    pub fn new(arena: &mut Arena<'a>, layer: &'a LayerPlan, head: usize, count: usize) -> Self {
        let width = layer.width;
        Self {
            layer,
            head,
            count,
            plain: arena.take(count * width),
            query_bytes: arena.take(MAX_PASSES * count * width / 4),
            query_scales: arena.take(MAX_PASSES * count * width / STRIP_COLUMNS),
            scores: arena.take(count * PAGE_TOKENS),
            stepped: arena.take(count * PAGE_TOKENS),
            weight_bytes: arena.take(count * PAGE_TOKENS / 4),
            weight_scales: arena.take(count),
            highest: arena.take(count),
            total: arena.take(count),
            page_total: arena.take(count),
            plain_sums: arena.take(count * width),
            rotated_sums: arena.take(count * width),
            tile: arena.take(PAGE_TOKENS * width),
            steps: arena.take(PAGE_TOKENS),
            row: arena.take(width),
            ones: arena.take(width),
        }
    }

    /// The number of columns in the head's window, and where the head starts in it.
    fn window(&self, plan: &SidePlan) -> (usize, usize) {
        let window = &plan.windows[self.head];
        (window.len(), self.head * plan.layout.stride() - window.start)
    }

    /// Takes in the queries, and starts the softmax.
    #[inline(never)]
    pub fn begin<'q, S: Isa>(
        &mut self,
        simd: S,
        queries: impl Iterator<Item = &'q [f32]>,
        factor: f32,
    ) {
        let (keys, width, head_size) =
            (self.layer.side(Side::Key), self.layer.width, self.layer.layout.head_size());
        let (window, start) = self.window(keys);
        vectorized!(simd, {
            self.plain.fill(0.0);
            for (plain, query) in self.plain.chunks_exact_mut(width).zip(queries) {
                plain.iter_mut().zip(query).for_each(|(plain, value)| *plain = value * factor);
            }
            if keys.layout.ty().bits() <= 8 {
                let rotated = &mut self.rotated_sums[..self.count * window];
                rotated.fill(0.0);
                for (rotated, plain) in
                    rotated.chunks_exact_mut(window).zip(self.plain.chunks_exact(width))
                {
                    rotated[start..][..head_size].copy_from_slice(&plain[..head_size]);
                }
                keys.rotator.forward(simd, rotated);
                for (group, (_, columns)) in keys.scale_groups(self.head).enumerate() {
                    for row in 0..keys.table.passes() * self.count {
                        let values = &mut rotated[row % self.count * window..][columns.clone()];
                        let bytes = &mut self.query_bytes[(row * window + columns.start) / 4..];
                        self.query_scales[row * width / STRIP_COLUMNS + group] =
                            round_row(simd, values, bytes);
                    }
                }
            }
            self.highest.fill(f32::MIN);
            self.total.fill(0.0);
            self.plain_sums.fill(0.0);
            self.rotated_sums.fill(0.0);
            self.ones.fill(1.0);
        });
    }

    /// Scores the first `rows` keys of a page, and perhaps some beyond them.
    #[inline(never)]
    pub fn score<S: Isa>(&mut self, simd: S, view: PageView<'_>, rows: usize) {
        let (plan, width, count) = (self.layer.side(Side::Key), self.layer.width, self.count);
        let (stride, columns) = (plan.layout.stride(), rows.next_multiple_of(32));
        vectorized!(
            simd,
            match view {
                PageView::Dense { ty, bytes, ahead } => {
                    for_dense_type!(ty, {
                        let row_bytes = stride * ty.bytes();
                        for first in (0..columns).step_by(S::LANES) {
                            prefetch(
                                simd,
                                ahead.wrapping_add(first * row_bytes),
                                S::LANES * row_bytes,
                            );
                            let keys = LaneRows::new(simd, &bytes[first * row_bytes..], row_bytes);
                            transpose_dense(
                                simd,
                                ty,
                                keys,
                                stride,
                                &mut self.tile[first..],
                                PAGE_TOKENS,
                            );
                        }
                    });
                    fill(simd, self.scores, 0.0);
                    let sums =
                        Sums { values: self.scores, stride: PAGE_TOKENS, rows: count, columns };
                    let (queries, keys) = (
                        Table { values: self.plain, stride: width },
                        Table { values: self.tile, stride: PAGE_TOKENS },
                    );
                    add_float_product(simd, queries, keys, stride, sums);
                }
                PageView::Coded { page, next, sinks } => {
                    let has_mean = self.load_mean(simd, plan, page, next);
                    for (scores, query) in self
                        .scores
                        .chunks_exact_mut(PAGE_TOKENS)
                        .zip(self.plain.chunks_exact(width))
                    {
                        fill(
                            simd,
                            scores,
                            if has_mean { dot(simd, &self.row[..stride], query) } else { 0.0 },
                        );
                    }
                    let window = self.expand(simd, plan, page, next, columns);
                    for (group, (index, part)) in plan.scale_groups(self.head).enumerate() {
                        self.load_steps(simd, plan, page, next, index);
                        for first in (0..plan.table.passes()).map(|pass| pass * count) {
                            let product = ByteProduct {
                                left: Table {
                                    values: &self.query_bytes[(first * window + part.start) / 4..],
                                    stride: window / 4,
                                },
                                left_scales: Table {
                                    values: &self.query_scales
                                        [first * width / STRIP_COLUMNS + group..],
                                    stride: width / STRIP_COLUMNS,
                                },
                                right: Table {
                                    values: bytemuck::cast_slice(
                                        &self.tile[part.start / 4 * PAGE_TOKENS..],
                                    ),
                                    stride: PAGE_TOKENS,
                                },
                                right_steps: self.steps,
                                quads: part.len() / 4,
                            };
                            add_byte_product(
                                simd,
                                product,
                                Sums {
                                    values: self.scores,
                                    stride: PAGE_TOKENS,
                                    rows: count,
                                    columns,
                                },
                            );
                        }
                    }
                    for (sink, halves) in sinks.chunks_exact(2 * stride).enumerate() {
                        decode_dense(simd, DenseType::F16, halves, &mut self.row[..stride]);
                        for (scores, query) in self
                            .scores
                            .chunks_exact_mut(PAGE_TOKENS)
                            .zip(self.plain.chunks_exact(width))
                        {
                            scores[sink] = dot(simd, &self.row[..stride], query);
                        }
                    }
                }
            }
        );
    }

    /// Turns the page's scores into weights, and rescales the sums where a score is a new high.
    /// With `first_sees`, the first token sees only that many rows, and each next one a row more.
    #[inline(never)]
    pub fn weigh<S: Isa>(&mut self, simd: S, first_sees: Option<usize>, rows: usize) {
        let (width, group, columns) =
            (self.layer.width, self.layer.group(), rows.next_multiple_of(32));
        let (window, _) = self.window(self.layer.side(Side::Value));
        vectorized!(simd, {
            for (query, scores) in self.scores.chunks_exact_mut(PAGE_TOKENS).enumerate() {
                let scores = &mut scores[..columns];
                let seen = first_sees.map(|seen| seen + query / group);
                if let Some(seen) = seen {
                    scores[seen..].fill(f32::NEG_INFINITY);
                }
                let mut highs = splat(simd, self.highest[query]);
                for scores in scores.chunks_exact(S::LANES) {
                    highs = highs.max(load(simd, scores));
                }
                let highest = highs.reduce_max();
                if highest > self.highest[query] {
                    let factor = exp2(simd, splat(simd, self.highest[query] - highest))[0];
                    scale(simd, &mut self.plain_sums[query * width..][..width], factor);
                    scale(simd, &mut self.rotated_sums[query * window..][..window], factor);
                    self.total[query] *= factor;
                    self.highest[query] = highest;
                }
                let mut totals = splat(simd, 0.0);
                for scores in scores.chunks_exact_mut(S::LANES) {
                    let weights = exp2(simd, load(simd, scores) - highest);
                    store::<S>(weights, scores);
                    totals += weights;
                }
                if let Some(seen) = seen {
                    scores[seen..].fill(0.0);
                }
                self.page_total[query] = totals.reduce_sum();
                self.total[query] += self.page_total[query];
            }
        });
    }

    /// Adds the first `rows` values of a page to the sums, by the weights.
    #[inline(never)]
    pub fn gather<S: Isa>(&mut self, simd: S, view: PageView<'_>, rows: usize) {
        let (plan, width, count) = (self.layer.side(Side::Value), self.layer.width, self.count);
        let stride = plan.layout.stride();
        vectorized!(
            simd,
            match view {
                PageView::Dense { ty, bytes, ahead } => {
                    // Columns past the stride take what the tile held, and are never read back.
                    for_dense_type!(ty, {
                        let row_bytes = stride * ty.bytes();
                        for (row, values) in
                            self.tile.chunks_exact_mut(width).take(rows).enumerate()
                        {
                            prefetch(simd, ahead.wrapping_add(row * row_bytes), row_bytes);
                            decode_dense(
                                simd,
                                ty,
                                &bytes[row * row_bytes..],
                                &mut values[..stride],
                            );
                        }
                    });
                    let sums = Sums {
                        values: self.plain_sums,
                        stride: width,
                        rows: count,
                        columns: stride.next_multiple_of(2 * S::LANES),
                    };
                    add_float_product(
                        simd,
                        Table { values: self.scores, stride: PAGE_TOKENS },
                        Table { values: self.tile, stride: width },
                        rows,
                        sums,
                    );
                }
                PageView::Coded { page, next, sinks } => {
                    for (sink, halves) in sinks.chunks_exact(2 * stride).enumerate() {
                        decode_dense(simd, DenseType::F16, halves, &mut self.row[..stride]);
                        for (query, sums) in self.plain_sums.chunks_exact_mut(width).enumerate() {
                            let weight =
                                std::mem::take(&mut self.scores[query * PAGE_TOKENS + sink]);
                            add_multiple(simd, sums, weight, &self.row[..stride]);
                            self.page_total[query] -= weight;
                        }
                    }
                    if self.load_mean(simd, plan, page, next) {
                        for (sums, &weight) in
                            self.plain_sums.chunks_exact_mut(width).zip(&*self.page_total)
                        {
                            add_multiple(simd, sums, weight, &self.row[..stride]);
                        }
                    }
                    self.gather_codes(simd, plan, page, next, rows.next_multiple_of(32));
                }
            }
        );
    }

    /// Each row's step goes into its weight, which is then rounded to a byte.
    #[inline(always)]
    fn gather_codes<S: Isa>(
        &mut self,
        simd: S,
        plan: &SidePlan,
        page: &[u8],
        next: &[u8],
        rows: usize,
    ) {
        let window = self.expand(simd, plan, page, next, rows);
        for (index, part) in plan.scale_groups(self.head) {
            self.load_steps(simd, plan, page, next, index);
            for (stepped, weights) in self
                .stepped
                .chunks_exact_mut(PAGE_TOKENS)
                .zip(self.scores.chunks_exact(PAGE_TOKENS))
            {
                for row in (0..PAGE_TOKENS).step_by(S::LANES) {
                    store::<S>(
                        load(simd, &weights[row..]) * load(simd, &self.steps[row..]),
                        &mut stepped[row..],
                    );
                }
            }
            for _ in 0..plan.table.passes() {
                let bytes = self.weight_bytes.chunks_exact_mut(PAGE_TOKENS / 4);
                for ((stepped, bytes), scale) in self
                    .stepped
                    .chunks_exact_mut(PAGE_TOKENS)
                    .zip(bytes)
                    .zip(&mut *self.weight_scales)
                {
                    // Given the usual length as a constant, the compiler keeps the row in registers.
                    *scale = match rows {
                        PAGE_TOKENS => round_row(simd, stepped, bytes),
                        _ => round_row(simd, &mut stepped[..rows], bytes),
                    };
                }
                let product = ByteProduct {
                    left: Table { values: self.weight_bytes, stride: PAGE_TOKENS / 4 },
                    left_scales: Table { values: self.weight_scales, stride: 1 },
                    right: Table {
                        values: bytemuck::cast_slice(&self.tile[part.start..]),
                        stride: window,
                    },
                    right_steps: self.ones,
                    quads: rows / 4,
                };
                let sums = Sums {
                    values: &mut self.rotated_sums[part.start..],
                    stride: window,
                    rows: self.count,
                    columns: part.len(),
                };
                add_byte_product(simd, product, sums);
            }
        }
    }

    /// Gives `emit` each query's index, weighted sum of values, highest score and total weight.
    #[inline(never)]
    pub fn finish<S: Isa>(&mut self, simd: S, mut emit: impl FnMut(usize, &[f32], f32, f32)) {
        let (plan, head_size) = (self.layer.side(Side::Value), self.layer.layout.head_size());
        let (window, start) = self.window(plan);
        plan.rotator.inverse(simd, &mut self.rotated_sums[..self.count * window]);
        vectorized!(simd, {
            let rows = self
                .plain_sums
                .chunks_exact_mut(self.layer.width)
                .zip(self.rotated_sums.chunks_exact(window));
            for (query, (sums, coded)) in rows.enumerate() {
                let sums = &mut sums[..head_size];
                sums.iter_mut().zip(&coded[start..]).for_each(|(sum, coded)| *sum += coded);
                emit(query, sums, self.highest[query], self.total[query]);
            }
        });
    }

    /// Expands the head's window of a page into the tile, and returns its number of columns.
    #[inline(always)]
    fn expand<S: Isa>(
        &mut self,
        simd: S,
        plan: &SidePlan,
        page: &[u8],
        next: &[u8],
        rows: usize,
    ) -> usize {
        let (window, strip_bytes) = (&plan.windows[self.head], plan.layout.strip_bytes());
        let bytes =
            window.start / STRIP_COLUMNS * strip_bytes..window.end / STRIP_COLUMNS * strip_bytes;
        let ahead = next[bytes.start..].as_ptr();
        plan.table.expand(
            simd,
            plan.layout.side(),
            &page[bytes],
            rows,
            ahead,
            bytemuck::cast_slice_mut(self.tile),
        );
        window.len()
    }

    /// Puts a sealed page's mean in `row`. Returns whether there is one.
    #[inline(always)]
    fn load_mean<S: Isa>(&mut self, simd: S, plan: &SidePlan, page: &[u8], next: &[u8]) -> bool {
        if plan.layout.ty().is_sealed() {
            let (start, stride) = (plan.layout.mean_offset(self.head), plan.layout.stride());
            prefetch(simd, next[start..].as_ptr(), 2 * stride);
            decode_dense(simd, DenseType::F16, &page[start..], &mut self.row[..stride]);
        }
        plan.layout.ty().is_sealed()
    }

    /// Fills `steps` from the row scales of one scale group.
    #[inline(always)]
    fn load_steps<S: Isa>(
        &mut self,
        simd: S,
        plan: &SidePlan,
        page: &[u8],
        next: &[u8],
        index: usize,
    ) {
        let (start, steps) = (plan.layout.scales_offset(index), &mut self.steps[..PAGE_TOKENS]);
        if plan.layout.ty().is_sealed() {
            let unit_start = plan.layout.unit_offset(index);
            prefetch(simd, next[start..].as_ptr(), PAGE_TOKENS);
            simd.prefetch(next[unit_start..].as_ptr());
            let unit: f32 = bytemuck::pod_read_unaligned(&page[unit_start..][..4]);
            steps
                .iter_mut()
                .zip(&page[start..][..PAGE_TOKENS])
                .for_each(|(step, &scale)| *step = unit * f32::from(scale));
        } else {
            prefetch(simd, next[start..].as_ptr(), 2 * PAGE_TOKENS);
            decode_dense(simd, DenseType::F16, &page[start..], steps);
            scale(simd, steps, plan.table.step);
        }
    }
}

/// Rounds whole vectors to bytes under one step, and leaves in `values` what rounding left over.
#[inline(always)]
fn round_row<S: Isa>(simd: S, values: &mut [f32], quads: &mut [u32]) -> ByteScale {
    let (step, inverse) = byte_step(peak(simd, values));
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut quads[..values.len() / 4]);
    let mut sums = splat(simd, 0.0);
    for (values, bytes) in values.chunks_exact_mut(S::LANES).zip(bytes.chunks_exact_mut(S::LANES)) {
        let exact = load(simd, values);
        let rounded = round_to_bytes::<S>(exact, inverse, bytes);
        store::<S>(rounded.mul_add(-step, exact), values);
        sums += rounded;
    }
    ByteScale { step, sum: if S::BIAS == 0 { 0 } else { sums.reduce_sum() as i32 } }
}
