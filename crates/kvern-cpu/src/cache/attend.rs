//! Attention over a paged cache: how the work is cut up, and what each page looks like.
//!
//! An item takes a few tokens' queries of one KV head through a range of pages, so that each page
//! is expanded once for all of them. Among few tokens, pages are split between items, then merged.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use kvern_formats::{DenseType, Encoding, PAGE_BLOCKS, PAGE_TOKENS, SINK_TOKENS, Side};
use kvern_ops::{Attend, Batch, Program, Segment};

use super::page::{CacheReader, CodedPage, DensePage, PageView};
use super::queries::QueryBlock;
use super::sparse::{Choice, Gatherer, gathered_bytes};
use super::{CacheOps, LayerPlan};
use crate::arena::{Arena, Disjoint, Needs};
use crate::isa::{Extension, Isa, vectorized};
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
    /// Where its first token's result waits to be merged, when it has only some of the pages.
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

/// For one token of a split item. Each query has its output, its highest score and its total weight.
fn partial_len(layer: &LayerPlan) -> usize {
    layer.group() * (layer.layout.head_size() + 2)
}

pub fn attend_needs(program: &Program, op: &Attend, threads: usize) -> Needs {
    let layer = LayerPlan::new(program, &op.attention, 0, Extension::None);
    let (kv_heads, few) = (layer.layout.kv_heads(), Batch::FEW_TOKENS.min(program.limits().tokens));
    // Rounding the number of splits up less than doubles the items.
    let partials =
        (2 * ITEMS_PER_THREAD * threads).max(few * kv_heads * most_splits(threads, kv_heads));
    Needs {
        shared: partials * partial_len(&layer) * size_of::<f32>(),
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
    // While a whole page is within the budget, its tokens see every block and attend as any other does.
    let binding_budget = |segment: &Segment| {
        budget.filter(|&budget| (segment.page_index() + 1) * PAGE_BLOCKS > budget)
    };
    let item_tokens =
        |segment: &Segment| if binding_budget(segment).is_some() { 1 } else { block_tokens(layer) };
    let first_page = |position: usize| {
        (position + 1).saturating_sub(layer.reach.unwrap_or(usize::MAX)) / PAGE_TOKENS
    };
    let kv_heads = layer.layout.kv_heads();
    // Splits change the rounding, so among few tokens each is split as it would be alone.
    let head_items = match batch.has_few_tokens() {
        true => 1,
        false => batch.segments().iter().map(|it| it.len.div_ceil(item_tokens(it))).sum(),
    };
    let most_splits = most_splits(threads, kv_heads * head_items);
    let mut partials = 0;
    items.clear();
    // Heads come first, so that a thread's neighbouring items read the same bytes.
    for head in 0..kv_heads {
        for &segment in batch.segments() {
            let (step, budget) = (item_tokens(&segment), binding_budget(&segment));
            for first in (0..segment.len).step_by(step) {
                let (tokens, position) =
                    (first..(first + step).min(segment.len), segment.position + first);
                // The pages are cut alike for all the rows of a page, though a window has left some.
                let (start, first_seen, end) = match budget {
                    Some(budget) => (0, 0, Choice::pages(budget, position)),
                    None => {
                        let own = segment.page_index();
                        (first_page(own * PAGE_TOKENS), first_page(position), own + 1)
                    }
                };
                let splits = match batch.has_few_tokens() || segment.len == 1 {
                    true => ((end - start) / PAGES_PER_SPLIT).clamp(1, most_splits),
                    false => 1,
                };
                let edge = |split: usize| (start + (end - start) * split / splits).max(first_seen);
                items.extend((0..splits).map(|split| Item {
                    segment,
                    head,
                    tokens: tokens.clone(),
                    pages: edge(split)..edge(split + 1),
                    is_sparse: budget.is_some(),
                    continues: split > 0,
                    partial: (splits > 1).then_some(partials + split * tokens.len()),
                }));
                partials += if splits > 1 { splits * tokens.len() } else { 0 };
            }
        }
    }
}

/// For each of so many items.
fn most_splits(threads: usize, items: usize) -> usize {
    if threads == 1 { 1 } else { (ITEMS_PER_THREAD * threads).div_ceil(items) }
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
                let (item, queries) = (&splits[0], splits[0].tokens.len() * group);
                let results = partials[first * partial_len(layer)..].chunks_exact(head_size + 2);
                for query in 0..queries {
                    let (token, head) = (item.tokens.start + query / group, query % group);
                    merge(
                        results.clone().skip(query).step_by(queries).take(splits.len()),
                        learned(item).map(|logits| logits[head]),
                        &mut output[group_start(item, token) + head * head_size..][..head_size],
                    );
                }
            }
        }
    }
}

/// What a learned logit adds to a softmax's sum, whose weights are relative to `highest` in base 2.
/// If that overflows, the output rightly becomes 0.
fn learned_weight(logit: Option<f32>, highest: f32) -> f32 {
    logit.map_or(0.0, |logit| (logit * LOG2_E - highest).exp2())
}

/// Puts one query's partial results under one softmax. None of them has counted the learned logit.
fn merge<'a>(
    splits: impl Iterator<Item = &'a [f32]> + Clone,
    learned: Option<f32>,
    output: &mut [f32],
) {
    let head_size = output.len();
    let highest = splits.clone().map(|split| split[head_size]).fold(f32::MIN, f32::max);
    let factor = |split: &[f32]| (split[head_size] - highest).exp2();
    let total: f32 = splits.clone().map(|split| factor(split) * split[head_size + 1]).sum();
    let total = total + learned_weight(learned, highest);
    output.fill(0.0);
    for split in splits {
        let factor = factor(split) / total;
        output.iter_mut().zip(split).for_each(|(output, sum)| *output += factor * sum);
    }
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
