//! Attention over a paged cache: how the work is cut up, and what each page looks like.
//!
//! An item takes a few tokens' queries of one KV head through a range of pages, so that each page
//! is expanded once for all of them. A lone token's pages are split between items, then merged.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use kvern_formats::{BLOCK_TOKENS, DenseType, Encoding, PAGE_TOKENS, SINK_TOKENS, Side};
use kvern_ops::{Attend, Batch, Program, Segment};

use super::page::{CodedPage, DensePage, PageView};
use super::queries::QueryBlock;
use super::sparse::{Choice, Gatherer, gathered_bytes};
use super::{CacheOps, LayerPlan};
use crate::arena::{Arena, Disjoint, Needs};
use crate::isa::{Isa, vectorized};
use crate::team::Team;
use crate::tile::Ahead;
use crate::vector::encode_dense;

/// The queries of an item, unless one token alone has more. Their scores and sums, and an
/// expanded page, then about fill the nearest cache.
const BLOCK_QUERIES: usize = 36;
/// Splitting stops at this many items for each thread, or at this many pages for each item.
const ITEMS_PER_THREAD: usize = 4;
const PAGES_PER_SPLIT: usize = 4;

/// The rows of an op's buffers.
pub struct Operands<'a> {
    /// The queries, keys and values.
    pub inputs: [&'a [f32]; 3],
    /// `[tokens, budget]`, for sparse attention.
    pub lists: Option<&'a [f32]>,
    pub output: &'a mut [f32],
}

pub struct Item {
    segment: Segment,
    head: usize,
    /// Indices into the segment.
    tokens: Range<usize>,
    pages: Range<usize>,
    /// Whether it has one token, and its pages are those of that token's [`Choice`].
    is_sparse: bool,
    /// Whether it takes over from the item before it, with later pages for the same queries.
    continues: bool,
    /// Where its result waits to be merged, when it has only some of the pages.
    partial: Option<usize>,
}

fn block_tokens(layer: &LayerPlan) -> usize {
    (BLOCK_QUERIES / layer.group()).max(1)
}

/// The query block, and a whole-page segment's own rows in f16 or gathered blocks.
fn carve<'a>(
    arena: &mut Arena<'a>,
    layer: &'a LayerPlan,
    head: usize,
    queries: usize,
    is_sparse: bool,
) -> (QueryBlock<'a>, &'a mut [u8]) {
    let room = if is_sparse { gathered_bytes(layer) } else { 2 * PAGE_TOKENS * layer.width };
    (QueryBlock::new(arena, layer, head, queries), arena.take(room))
}

/// For each query of a split item: its output, its highest score and its total weight.
fn partial_len(layer: &LayerPlan) -> usize {
    layer.group() * (layer.layout.head_size() + 2)
}

pub fn attend_needs(program: &Program, op: &Attend, threads: usize) -> Needs {
    let layer = LayerPlan::new(program, &op.attention, 0);
    Needs {
        // Rounding the number of splits up less than doubles the items.
        shared: 2 * ITEMS_PER_THREAD * threads * partial_len(&layer) * size_of::<f32>(),
        each_thread: Arena::measure(|arena| {
            carve(arena, &layer, 0, block_tokens(&layer) * layer.group(), op.blocks.is_some())
        }),
    }
}

fn plan_items(
    layer: &LayerPlan,
    batch: &Batch,
    budget: Option<usize>,
    threads: usize,
    items: &mut Vec<Item>,
) {
    // Within the budget a token sees every block, and so attends as any other does.
    let binding_budget = |segment: &Segment| {
        budget.filter(|&budget| (segment.position + segment.len) / BLOCK_TOKENS > budget)
    };
    let item_tokens =
        |segment: &Segment| if binding_budget(segment).is_some() { 1 } else { block_tokens(layer) };
    let kv_heads = layer.layout.kv_heads();
    let unsplit: usize =
        batch.segments().iter().map(|it| kv_heads * it.len.div_ceil(item_tokens(it))).sum();
    let most_splits =
        if threads == 1 { 1 } else { (ITEMS_PER_THREAD * threads).div_ceil(unsplit.max(1)) };
    let mut partials = 0..;
    items.clear();
    // Heads come first, so that a thread's neighbouring items read the same bytes.
    for head in 0..kv_heads {
        for &segment in batch.segments() {
            let (step, budget) = (item_tokens(&segment), binding_budget(&segment));
            for first in (0..segment.len).step_by(step) {
                let seen = (segment.position + first + 1)
                    .saturating_sub(layer.reach.unwrap_or(usize::MAX));
                let start = seen / PAGE_TOKENS;
                let pages = match budget {
                    Some(budget) => Choice::pages(budget, segment.position + first),
                    None => segment.page_index() + 1 - start,
                };
                let splits = if segment.len == 1 {
                    (pages / PAGES_PER_SPLIT).clamp(1, most_splits)
                } else {
                    1
                };
                items.extend((0..splits).map(|split| Item {
                    segment,
                    head,
                    tokens: first..(first + step).min(segment.len),
                    pages: start + pages * split / splits..start + pages * (split + 1) / splits,
                    is_sparse: budget.is_some(),
                    continues: split > 0,
                    partial: if splits > 1 { partials.next() } else { None },
                }));
            }
        }
    }
}

impl CacheOps {
    /// Runs the [`kvern_ops::Op::Attend`] at `index`.
    pub fn attend<S: Isa>(
        &mut self,
        team: &mut Team<'_, S>,
        shared: &mut [u8],
        (index, op): (usize, &Attend),
        batch: &Batch,
        Operands { inputs: [queries, keys, values], lists, output }: Operands<'_>,
        [key_pages, value_pages, slots]: [&mut [u8]; 3],
    ) {
        let layer = self.layers[index].as_deref().expect("every cache op has a plan");
        let budget = lists.and_then(|lists| lists.len().checked_div(batch.tokens().len()));
        plan_items(layer, batch, budget, team.threads(), &mut self.items);
        let (simd, items, group, head_size) =
            (team.simd, &self.items, layer.group(), layer.layout.head_size());
        let cache = CacheReader {
            layer,
            batch,
            rows: [keys, values],
            pages: [key_pages, value_pages],
            slots,
        };
        // Where a token's heads of one group start, in the queries and in the output.
        let group_start = |item: &Item, token: usize| {
            ((item.segment.first_token + token) * layer.heads + item.head * group) * head_size
        };
        // The learned logits of an item's group of heads.
        let learned = |item: &Item| {
            op.learned_logits.as_ref().map(|logits| &logits[item.head * group..][..group])
        };

        let partials: &mut [f32] = bytemuck::cast_slice_mut(shared);
        let (outputs, partial_outputs) = (Disjoint::new(output), Disjoint::new(partials));
        team.for_each(items.len(), |worker, item| {
            let item = &items[item];
            let (mut block, own_rows) = carve(
                &mut worker.arena(),
                layer,
                item.head,
                item.tokens.len() * group,
                item.is_sparse,
            );
            let heads = item.tokens.clone().flat_map(|token| {
                queries[group_start(item, token)..].chunks_exact(head_size).take(group)
            });
            block.begin(simd, heads, op.scale * LOG2_E);
            match lists.zip(budget).filter(|_| item.is_sparse) {
                Some((lists, budget)) => {
                    let (segment, token) = (&item.segment, item.tokens.start);
                    let list = &lists[(segment.first_token + token) * budget..][..budget];
                    let choice = Choice::new(list, segment.position + token);
                    let gatherer = Gatherer { cache: &cache, segment, head: item.head };
                    gatherer.attend(simd, &mut block, choice, item.pages.clone(), own_rows);
                }
                None => cache.attend(simd, &mut block, item, own_rows),
            }
            block.finish(simd, |query, sums, highest, total| match item.partial {
                Some(partial) => {
                    // SAFETY: each split item has a place of its own.
                    let kept = unsafe {
                        partial_outputs
                            .part((partial * group + query) * (head_size + 2), head_size + 2)
                    };
                    kept[..head_size].copy_from_slice(sums);
                    kept[head_size..].copy_from_slice(&[highest, total]);
                }
                None => {
                    let start = group_start(item, item.tokens.start + query / group)
                        + query % group * head_size;
                    // SAFETY: only this item has these tokens' heads of this group.
                    let output = unsafe { outputs.part(start, head_size) };
                    let learned = learned(item).map(|logits| logits[query % group]);
                    let factor = (total + learned_weight(learned, highest)).recip();
                    output.iter_mut().zip(sums).for_each(|(output, sum)| *output = sum * factor);
                }
            });
        });

        for splits in items.chunk_by(|_, next| next.continues) {
            if let Some(first) = splits[0].partial {
                let partials =
                    &partials[first * partial_len(layer)..][..splits.len() * partial_len(layer)];
                merge(
                    partials,
                    head_size,
                    learned(&splits[0]),
                    &mut output[group_start(&splits[0], 0)..][..group * head_size],
                );
            }
        }
    }
}

/// What a learned logit adds to a softmax's sum, whose weights are relative to `highest` in base 2.
/// If that overflows, the output rightly becomes 0.
fn learned_weight(logit: Option<f32>, highest: f32) -> f32 {
    logit.map_or(0.0, |logit| (logit * LOG2_E - highest).exp2())
}

/// Puts `[splits, group, head_size + 2]` partial results under one softmax. None of them has
/// counted the `[group]` learned logits.
fn merge(partials: &[f32], head_size: usize, learned: Option<&[f32]>, output: &mut [f32]) {
    let group = output.len() / head_size;
    for (head, output) in output.chunks_exact_mut(head_size).enumerate() {
        let splits = partials.chunks_exact(head_size + 2).skip(head).step_by(group);
        let highest = splits.clone().map(|split| split[head_size]).fold(f32::MIN, f32::max);
        let factor = |split: &[f32]| (split[head_size] - highest).exp2();
        let total: f32 = splits.clone().map(|split| factor(split) * split[head_size + 1]).sum();
        let total = total + learned_weight(learned.map(|logits| logits[head]), highest);
        output.fill(0.0);
        for split in splits {
            let factor = factor(split) / total;
            output.iter_mut().zip(split).for_each(|(output, sum)| *output += factor * sum);
        }
    }
}

/// One layer's cache, as one batch sees it.
pub(super) struct CacheReader<'a> {
    pub layer: &'a LayerPlan,
    pub batch: &'a Batch,
    /// By side: the batch's own `[tokens, kv_heads, head_size]`.
    pub rows: [&'a [f32]; 2],
    pub pages: [&'a [u8]; 2],
    pub slots: &'a [u8],
}

impl CacheReader<'_> {
    /// Takes an item's queries through its pages.
    fn attend<S: Isa>(
        &self,
        simd: S,
        block: &mut QueryBlock<'_>,
        item: &Item,
        own_rows: &mut [u8],
    ) {
        for page in item.pages.clone() {
            let first_row = item.segment.position + item.tokens.start - page * PAGE_TOKENS;
            let rows = (first_row + item.tokens.len()).min(PAGE_TOKENS);
            block.score(simd, self.view(simd, Side::Key, item, page, rows, own_rows), rows);
            block.weigh(simd, first_row);
            block.gather(simd, self.view(simd, Side::Value, item, page, rows, own_rows), rows);
        }
    }

    /// Where an item finds the first `rows` rows of the page at `index` of its sequence.
    fn view<'v, S: Isa>(
        &'v self,
        simd: S,
        side: Side,
        item: &Item,
        index: usize,
        rows: usize,
        own_rows: &'v mut [u8],
    ) -> PageView<'v> {
        let (layout, plan) = (&self.layer.layout, self.layer.side(side));
        let (segment, head, table) =
            (&item.segment, item.head, self.batch.pages(&item.segment, self.layer.pool()));
        let page_at = |index: usize| {
            &self.pages[side as usize][table[index] as usize * plan.page_bytes..][..plan.page_bytes]
        };
        let (page, next) = (page_at(index), page_at((index + 1).min(item.pages.end - 1)));
        let slot = || &self.slots[segment.slot * layout.slot_bytes()..];
        let row_bytes = 2 * plan.layout.stride();
        let halves =
            |bytes| PageView::Dense(DensePage { ty: DenseType::F16, bytes, ahead: Ahead::NOTHING });
        let coded = |sinks| PageView::Coded(CodedPage { bytes: page, next, sinks, origins: &[] });
        match plan.layout.ty().encoding() {
            Encoding::Dense(ty) => {
                let start = plan.layout.dense_offset(head, 0);
                let ahead = Ahead::new(next[start..].as_ptr(), 8 * ty.bytes());
                PageView::Dense(DensePage { ty, bytes: &page[start..], ahead })
            }
            Encoding::Sealed(_) if index == segment.page_index() && segment.is_whole_page() => {
                let fresh = self.rows[side as usize].chunks_exact(layout.head_size());
                let fresh = fresh
                    .skip(segment.first_token * layout.kv_heads() + head)
                    .step_by(layout.kv_heads());
                vectorized!(simd, {
                    for (values, row) in fresh.zip(own_rows.chunks_exact_mut(row_bytes)).take(rows)
                    {
                        encode_dense(simd, DenseType::F16, values, row);
                    }
                });
                halves(own_rows)
            }
            Encoding::Sealed(_) if index == segment.page_index() => {
                halves(&slot()[layout.open_offset(side, head, 0)..])
            }
            Encoding::Sealed(_) if index == 0 => {
                coded(&slot()[layout.sinks_offset(side, head)..][..SINK_TOKENS * row_bytes])
            }
            Encoding::Sealed(_) | Encoding::Blocks(_) => coded(&[]),
        }
    }
}
