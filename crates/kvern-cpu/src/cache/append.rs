//! RoPE, and storing a batch's keys and values.

use kvern_formats::{
    BlockFormat, DenseType, Encoding, MetricTables, Norm, PAGE_TOKENS, PageLayout, SINK_TOKENS,
    STRIP_COLUMNS, Side,
};
use kvern_ops::{Attention, Batch, Program, Segment};

use super::{CacheOps, LayerPlan, RopePlan, Sealer, codes, copy_finite};
use crate::arena::{Arena, Disjoint, Needs};
use crate::isa::{Isa, vectorized};
use crate::rows::norm_factor;
use crate::team::{Team, Worker};
use crate::vector::{decode_dense, encode_dense, for_dense_type};

const F16: DenseType = DenseType::F16;
/// Fewer tokens than this are stored sooner than another thread could be told of them.
const TOKENS_WORTH_SHARING: usize = 8;

/// For a sealed side: a whole page's f16 rows and kept queries, room for a metric, and the encoder.
fn carve_sealing<'a>(
    arena: &mut Arena<'a>,
    layout: &PageLayout,
) -> ([&'a mut [u8]; 2], &'a mut [f32], Sealer<'a>) {
    let pages = [(); 2].map(|()| arena.take(2 * PAGE_TOKENS * layout.stride()));
    (pages, arena.take(MetricTables::scratch_len(layout.stride())), Sealer::new(arena, layout))
}

pub fn append_needs(program: &Program, attention: &Attention) -> Needs {
    let layout = program.layout(attention);
    let need = |side: Side| match layout.page(side) {
        page if page.ty().is_sealed() => Arena::measure(|arena| carve_sealing(arena, page)),
        page => Arena::measure(|arena| arena.take::<f32>(page.columns())),
    };
    Needs { shared: 0, each_thread: need(Side::Key).max(need(Side::Value)) }
}

impl CacheOps {
    /// Runs the [`kvern_ops::Op::Append`] at `index`, with any norms that it has.
    pub fn append<S: Isa>(
        &mut self,
        team: &mut Team<'_, S>,
        (index, norms): (usize, Option<&[Norm; 2]>),
        batch: &Batch,
        [queries, keys, values]: [&mut [f32]; 3],
        regions: [&mut [u8]; 3],
    ) {
        let RopePlan { rope, layer, metric, turns } = &mut self.ropes[self.rope_of[index]];
        if turns.is_empty() {
            turns.extend(batch.positions().flat_map(|position| rope.turns(position)));
        }
        let (simd, tokens) = (team.simd, batch.tokens().len());
        let (kv_heads, head_size) = (layer.layout.kv_heads(), layer.layout.head_size());
        let turned = [
            (Disjoint::new(queries), layer.heads * head_size),
            (Disjoint::new(keys), kv_heads * head_size),
        ];
        team.for_each_if(tokens >= TOKENS_WORTH_SHARING, tokens, |_, token| {
            vectorized!(simd, {
                for (which, (rows, width)) in turned.iter().enumerate() {
                    // SAFETY: each item takes its own token's rows.
                    let row = unsafe { rows.part(token * width, *width) };
                    for head in row.chunks_exact_mut(head_size) {
                        if let Some(norm) = norms.map(|norms| &norms[which]) {
                            let factor = norm_factor(simd, norm, head);
                            head.iter_mut()
                                .zip(&*norm.weight)
                                .for_each(|(value, weight)| *value *= factor * weight);
                        }
                        rope.apply(&turns[token * rope.pairs()..][..rope.pairs()], head);
                    }
                }
            });
        });

        let [key_pages, value_pages, slots] = regions.map(Disjoint::new);
        let append = Append {
            simd,
            layer,
            metric: metric.as_ref(),
            batch,
            queries,
            rows: [keys, values],
            pages: [key_pages, value_pages],
            slots,
        };
        let segments = batch.segments();
        let is_worth_sharing =
            tokens >= TOKENS_WORTH_SHARING || segments.iter().any(Segment::completes_page);
        // Keys and values alternate, so that each thread's share has as much of both.
        team.for_each_if(is_worth_sharing, 2 * segments.len() * kv_heads, |worker, item| {
            let (side, head, segment) = (
                [Side::Key, Side::Value][item % 2],
                item / 2 % kv_heads,
                &segments[item / 2 / kv_heads],
            );
            match layer.layout.page(side).ty().encoding() {
                Encoding::Dense(ty) => append.dense(ty, side, segment, head),
                Encoding::Sealed(_) => append.sealed(worker, side, segment, head),
                // Blocks can span heads, so one item takes them all.
                Encoding::Blocks(format) if head == 0 => {
                    append.blocks(worker, format, side, segment)
                }
                Encoding::Blocks(_) => {}
            }
        });
    }
}

/// One batch on its way into one layer's cache.
///
/// Each method runs at most once for a side, segment and head. A batch gives each page to one
/// segment, and a slot's sinks and its open page to at most one each, so no two calls overlap.
struct Append<'a, S> {
    simd: S,
    layer: &'a LayerPlan,
    metric: Option<&'a MetricTables>,
    batch: &'a Batch,
    queries: &'a [f32],
    /// By side: `[tokens, kv_heads, head_size]`.
    rows: [&'a [f32]; 2],
    pages: [Disjoint<'a, u8>; 2],
    slots: Disjoint<'a, u8>,
}

impl<S: Isa> Append<'_, S> {
    #[inline(always)]
    fn head(&self, side: Side, token: usize, head: usize) -> &[f32] {
        let layout = &self.layer.layout;
        &self.rows[side as usize][(token * layout.kv_heads() + head) * layout.head_size()..]
            [..layout.head_size()]
    }

    /// Stores a head of the segment's tokens as consecutive rows, as many as `bytes` has room for.
    fn encode_rows(
        &self,
        ty: DenseType,
        side: Side,
        segment: &Segment,
        head: usize,
        bytes: &mut [u8],
    ) {
        let row_bytes = self.layer.layout.page(side).stride() * ty.bytes();
        vectorized!(
            self.simd,
            for_dense_type!(ty, {
                for (token, row) in segment.tokens().zip(bytes.chunks_exact_mut(row_bytes)) {
                    encode_dense(self.simd, ty, self.head(side, token, head), row);
                }
            })
        );
    }

    fn page_start(&self, side: Side, segment: &Segment) -> usize {
        self.batch.own_page(segment, self.layer.pool()) * self.layer.side(side).page_bytes
    }

    fn dense(&self, ty: DenseType, side: Side, segment: &Segment, head: usize) {
        let layout = self.layer.layout.page(side);
        let start =
            self.page_start(side, segment) + layout.dense_offset(head, segment.rows().start);
        // SAFETY: these are this head's rows of this segment's page.
        let bytes =
            unsafe { self.pages[side as usize].part(start, layout.dense_offset(0, segment.len)) };
        self.encode_rows(ty, side, segment, head, bytes);
    }

    fn blocks(&self, worker: &mut Worker, format: &BlockFormat, side: Side, segment: &Segment) {
        let plan = self.layer.side(side);
        let (layout, width) = (&plan.layout, plan.layout.kv_heads() * plan.layout.head_size());
        let rotated = worker.arena().take(layout.columns());
        // SAFETY: this is the segment's page, and the only call for it.
        let page = unsafe {
            self.pages[side as usize].part(self.page_start(side, segment), plan.page_bytes)
        };
        let codes = &mut [0; BlockFormat::MAX_VALUES][..format.values];
        vectorized!(self.simd, {
            for (token, row) in segment.tokens().zip(segment.rows()) {
                copy_finite(&self.rows[side as usize][token * width..][..width], rotated);
                plan.rotator.forward(self.simd, rotated);
                for (block, rotated) in rotated.chunks_exact(format.values).enumerate() {
                    let scale = format.quantize(rotated, codes);
                    let strips = page
                        [block * format.values / STRIP_COLUMNS * layout.strip_bytes()..]
                        .chunks_exact_mut(layout.strip_bytes());
                    for (codes, strip) in codes.as_chunks().0.iter().zip(strips) {
                        codes::write_row(
                            side,
                            format.bits,
                            bytemuck::cast_slice_mut(strip),
                            row,
                            codes,
                        );
                    }
                    page[layout.scales_offset(block) + 2 * row..][..2]
                        .copy_from_slice(&scale.d.to_le_bytes());
                    if format.residual_offset.is_some() {
                        page[layout.residuals_offset(block) + row] = u8::from(scale.residual);
                    }
                }
            }
        });
    }

    fn sealed(&self, worker: &mut Worker, side: Side, segment: &Segment, head: usize) {
        let (simd, layout, plan) = (self.simd, &self.layer.layout, self.layer.side(side));
        let (slot, row_bytes) = (segment.slot * layout.slot_bytes(), 2 * plan.layout.stride());
        if segment.position < SINK_TOKENS {
            let start = slot + layout.sinks_offset(side, head) + segment.position * row_bytes;
            // SAFETY: these are this head's sinks, in the only segment of the sequence with any.
            let sinks =
                unsafe { self.slots.part(start, (SINK_TOKENS - segment.position) * row_bytes) };
            self.encode_rows(F16, side, segment, head, sinks);
        }

        let ([mut rows, mut queries], scratch, mut sealer) =
            carve_sealing(&mut worker.arena(), &plan.layout);
        let tables = self.metric.filter(|_| side == Side::Key);
        if !segment.is_whole_page() {
            // SAFETY: this is the head's open page, in the sequence's only partial segment.
            rows = unsafe { self.slots.part(slot + layout.open_offset(side, head, 0), rows.len()) };
            if tables.is_some() {
                // SAFETY: likewise, and only the call for the keys takes the queries.
                queries =
                    unsafe { self.slots.part(slot + layout.query_offset(head, 0), rows.len()) };
            }
        }
        let first = segment.rows().start * row_bytes;
        self.encode_rows(F16, side, segment, head, &mut rows[first..]);
        if tables.is_some() {
            self.keep_queries(segment, head, &mut queries[first..]);
        }

        if segment.completes_page() {
            let metric = tables.map(|tables| {
                vectorized!(simd, {
                    decode_dense(simd, F16, queries, sealer.rows);
                    tables.fit(sealer.rows, scratch)
                })
            });
            let sinks = if segment.page_index() == 0 { SINK_TOKENS } else { 0 };
            sealer.encode(simd, &plan.rotator, rows, sinks, metric);
            // SAFETY: this is the only call for this head of the segment's page.
            unsafe {
                sealer.store(simd, &self.pages[side as usize], self.page_start(side, segment), head)
            };
        }
    }

    /// Keeps one query for each token, taking the heads of the group in turn.
    fn keep_queries(&self, segment: &Segment, head: usize, bytes: &mut [u8]) {
        let (layer, head_size) = (self.layer, self.layer.layout.head_size());
        let rows = bytes.chunks_exact_mut(2 * layer.layout.page(Side::Key).stride());
        vectorized!(self.simd, {
            for ((token, position), row) in segment.tokens().zip(segment.position..).zip(rows) {
                let query = token * layer.heads + head * layer.group() + position % layer.group();
                encode_dense(self.simd, F16, &self.queries[query * head_size..][..head_size], row);
            }
        });
    }
}
