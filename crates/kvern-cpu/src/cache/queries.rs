//! The arithmetic of attention: a block of queries under a running softmax, a page at a time.
//!
//! Coded pages are never un-rotated. The queries are rotated once and rounded to bytes, both
//! products are taken on the codes, and the sums are rotated back at the end.

use kvern_formats::{DenseType, PAGE_TOKENS, STRIP_COLUMNS, Side};

use super::page::{CodedPage, DensePage, PageView};
use super::softmax::{PageRow, RoundedWeights, Softmax, Visible};
use super::{LayerPlan, SidePlan};
use crate::arena::Arena;
use crate::isa::{Isa, LaneRows, vectorized};
use crate::rounding::{ByteScale, peak, refine_row, round_row};
use crate::tile::{ByteProduct, Sums, Table, add_byte_product, add_float_product};
use crate::vector::{add_multiple, decode_dense, dot, fill, for_dense_type, transpose_dense};

const MAX_PASSES: usize = 2;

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
    /// `[count]`: the page's scores, and then its weights.
    scores: &'a mut [PageRow],
    softmax: Softmax<'a>,
    weights: RoundedWeights<'a>,
    /// `[count, width]`: the sums over dense rows and page means.
    plain_sums: &'a mut [f32],
    /// `[count, window]`: the sums over codes, still rotated.
    rotated_sums: &'a mut [f32],
    /// The expanded page, as f32 or as quads of bytes.
    tile: &'a mut [f32],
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
            scores: arena.take(count),
            softmax: Softmax::new(arena, count),
            weights: RoundedWeights::new(arena, count),
            plain_sums: arena.take(count * width),
            rotated_sums: arena.take(count * width),
            tile: arena.take(PAGE_TOKENS * width),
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
                    for (query, rotated) in rotated.chunks_exact_mut(window).enumerate() {
                        let values = &mut rotated[columns.clone()];
                        let bytes_at = |row: usize| (row * window + columns.start) / 4;
                        let scale_at = |row: usize| row * width / STRIP_COLUMNS + group;
                        let first = round_row(
                            simd,
                            values,
                            peak(simd, values),
                            &mut self.query_bytes[bytes_at(query)..],
                        );
                        self.query_scales[scale_at(query)] = first;
                        if keys.passes() == 2 {
                            let (from, row) = (bytes_at(query), self.count + query);
                            self.query_bytes
                                .copy_within(from..from + values.len() / 4, bytes_at(row));
                            self.query_scales[scale_at(row)] = refine_row(
                                simd,
                                values,
                                first.step,
                                &mut self.query_bytes[bytes_at(row)..],
                            );
                        }
                    }
                }
            }
            self.softmax.reset();
            self.plain_sums.fill(0.0);
            self.rotated_sums.fill(0.0);
            self.ones.fill(1.0);
        });
    }

    /// Scores the first `rows` keys of a page, and perhaps some beyond them.
    pub fn score<S: Isa>(&mut self, simd: S, view: PageView<'_>, rows: usize) {
        let columns = rows.next_multiple_of(32);
        match view {
            PageView::Dense(page) => self.score_dense(simd, page, columns),
            PageView::Coded(page) => self.score_coded(simd, page, columns),
        }
    }

    #[inline(never)]
    fn score_dense<S: Isa>(&mut self, simd: S, page: DensePage<'_>, columns: usize) {
        let stride = self.layer.side(Side::Key).layout.stride();
        vectorized!(simd, {
            let (DensePage { ty, bytes, .. }, tile, stride) = (page, &mut *self.tile, stride);
            for_dense_type!(ty, {
                let row_bytes = stride * ty.bytes();
                for first in (0..columns).step_by(S::LANES) {
                    let keys = LaneRows::new(simd, &bytes[first * row_bytes..], row_bytes);
                    transpose_dense(simd, ty, keys, stride, &mut tile[first..], PAGE_TOKENS);
                }
            });
            fill(simd, self.scores.as_flattened_mut(), 0.0);
        });
        let sums = Sums {
            values: self.scores.as_flattened_mut(),
            stride: PAGE_TOKENS,
            rows: self.count,
            columns,
        };
        let queries = Table { values: self.plain, stride: self.layer.width };
        add_float_product(
            simd,
            queries,
            Table { values: self.tile, stride: PAGE_TOKENS },
            stride,
            sums,
            page.ahead,
        );
    }

    #[inline(never)]
    fn score_coded<S: Isa>(&mut self, simd: S, page: CodedPage<'_>, columns: usize) {
        let (plan, width, count) = (self.layer.side(Side::Key), self.layer.width, self.count);
        let window = page.expand(simd, plan, self.head, columns, self.tile);
        vectorized!(simd, {
            let (scores, row) = (&mut *self.scores, &mut self.row[..plan.layout.stride()]);
            let queries = self.plain.chunks_exact(width);
            let has_mean = page.load_mean(simd, plan, self.head, row);
            for (scores, query) in scores.iter_mut().zip(queries.clone()) {
                fill(simd, scores, if has_mean { dot(simd, row, query) } else { 0.0 });
            }
            for (rows, origin) in page.gathered_runs() {
                decode_dense(
                    simd,
                    DenseType::F16,
                    &origin[plan.layout.mean_offset(self.head)..],
                    row,
                );
                for (scores, query) in scores.iter_mut().zip(queries.clone()) {
                    scores[rows.clone()].fill(dot(simd, row, query));
                }
            }
            for (group, (index, part)) in plan.scale_groups(self.head).enumerate() {
                let steps = page.steps(simd, plan, index);
                for pass in 0..plan.passes() {
                    let first = pass * count;
                    let product = ByteProduct {
                        left: Table {
                            values: &self.query_bytes[(first * window + part.start) / 4..],
                            stride: window / 4,
                        },
                        left_scales: Table {
                            values: &self.query_scales[first * width / STRIP_COLUMNS + group..],
                            stride: width / STRIP_COLUMNS,
                        },
                        right: Table {
                            values: bytemuck::cast_slice(
                                &self.tile[part.start / 4 * PAGE_TOKENS..],
                            ),
                            stride: PAGE_TOKENS,
                        },
                        right_steps: &steps,
                        quads: part.len() / 4,
                        ahead: page.ahead(plan, self.head, &part, pass),
                    };
                    add_byte_product(
                        simd,
                        self.layer.extension,
                        product,
                        Sums {
                            values: scores.as_flattened_mut(),
                            stride: PAGE_TOKENS,
                            rows: count,
                            columns,
                        },
                    );
                }
            }
            for (sink, halves) in page.sinks.chunks(2 * row.len()).enumerate() {
                decode_dense(simd, DenseType::F16, halves, row);
                for (scores, query) in scores.iter_mut().zip(queries.clone()) {
                    scores[sink] = dot(simd, row, query);
                }
            }
        });
    }

    /// Turns the page's scores into weights. The first token is `first_row` positions past the
    /// page's start, and each next one a position more.
    pub fn weigh<S: Isa>(&mut self, simd: S, first_row: usize) {
        let (group, reach) = (self.layer.group(), self.layer.reach.unwrap_or(usize::MAX));
        let sees_all = first_row + 1 >= PAGE_TOKENS && first_row + self.count / group <= reach;
        let visible = (!sees_all).then_some(Visible { first_row, group, reach });
        let (window, _) = self.window(self.layer.side(Side::Value));
        let sums = [(&mut *self.plain_sums, self.layer.width), (&mut *self.rotated_sums, window)];
        self.softmax.weigh(simd, self.scores, visible, sums);
    }

    /// Adds the first `rows` values of a page to the sums, by the weights.
    pub fn gather<S: Isa>(&mut self, simd: S, view: PageView<'_>, rows: usize) {
        match view {
            PageView::Dense(page) => self.gather_dense(simd, page, rows),
            PageView::Coded(page) => self.gather_coded(simd, page, rows.next_multiple_of(32)),
        }
    }

    #[inline(never)]
    fn gather_dense<S: Isa>(&mut self, simd: S, page: DensePage<'_>, rows: usize) {
        let (stride, width) = (self.layer.side(Side::Value).layout.stride(), self.layer.width);
        // Columns past the stride take what the tile held, and are never read back.
        vectorized!(simd, {
            let (DensePage { ty, bytes, .. }, stride) = (page, stride);
            for_dense_type!(ty, {
                let stored = bytes.chunks_exact(stride * ty.bytes()).take(rows);
                for (stored, values) in stored.zip(self.tile.chunks_exact_mut(width)) {
                    decode_dense(simd, ty, stored, &mut values[..stride]);
                }
            });
        });
        let sums = Sums {
            values: self.plain_sums,
            stride: width,
            rows: self.count,
            columns: stride.next_multiple_of(2 * S::LANES),
        };
        let weights = Table { values: self.scores.as_flattened(), stride: PAGE_TOKENS };
        add_float_product(
            simd,
            weights,
            Table { values: self.tile, stride: width },
            rows,
            sums,
            page.ahead,
        );
    }

    #[inline(never)]
    fn gather_coded<S: Isa>(&mut self, simd: S, page: CodedPage<'_>, rows: usize) {
        let (plan, width) = (self.layer.side(Side::Value), self.layer.width);
        let window = page.expand(simd, plan, self.head, rows, self.tile);
        vectorized!(simd, {
            let (row, page_total) =
                (&mut self.row[..plan.layout.stride()], &mut *self.softmax.page_total);
            for (sink, halves) in page.sinks.chunks(2 * row.len()).enumerate() {
                decode_dense(simd, DenseType::F16, halves, row);
                for (query, sums) in self.plain_sums.chunks_exact_mut(width).enumerate() {
                    let weight = std::mem::take(&mut self.scores[query][sink]);
                    add_multiple(simd, sums, weight, row);
                    page_total[query] -= weight;
                }
            }
            if page.load_mean(simd, plan, self.head, row) {
                for (sums, &weight) in self.plain_sums.chunks_exact_mut(width).zip(&*page_total) {
                    add_multiple(simd, sums, weight, row);
                }
            }
            for (rows, origin) in page.gathered_runs() {
                decode_dense(
                    simd,
                    DenseType::F16,
                    &origin[plan.layout.mean_offset(self.head)..],
                    row,
                );
                for (sums, weights) in self.plain_sums.chunks_exact_mut(width).zip(&*self.scores) {
                    add_multiple(simd, sums, weights[rows.clone()].iter().sum(), row);
                }
            }
            for (index, part) in plan.scale_groups(self.head) {
                self.weights.round(simd, self.scores, &page.steps(simd, plan, index));
                for pass in 0..plan.passes() {
                    if pass > 0 {
                        self.weights.refine(simd);
                    }
                    let product = ByteProduct {
                        left: Table { values: self.weights.quads, stride: PAGE_TOKENS / 4 },
                        left_scales: Table { values: self.weights.scales, stride: 1 },
                        right: Table {
                            values: bytemuck::cast_slice(&self.tile[part.start..]),
                            stride: window,
                        },
                        right_steps: self.ones,
                        quads: rows / 4,
                        ahead: page.ahead(plan, self.head, &part, pass),
                    };
                    let sums = Sums {
                        values: &mut self.rotated_sums[part.start..],
                        stride: window,
                        rows: self.count,
                        columns: part.len(),
                    };
                    add_byte_product(simd, self.layer.extension, product, sums);
                }
            }
        });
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
                emit(query, sums, self.softmax.highest[query], self.softmax.total[query]);
            }
        });
    }
}
