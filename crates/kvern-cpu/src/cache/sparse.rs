//! Attention over chosen blocks. Up to a page's worth of them are copied together into a page of
//! their own, still coded, which the kernels then read like any other.

use std::ops::Range;

use kvern_formats::{
    BLOCK_TOKENS, DenseType, Encoding, PAGE_BLOCKS, PAGE_TOKENS, STRIP_COLUMNS, Side,
};
use kvern_ops::{PagePool, Segment};

use super::LayerPlan;
use super::codes::copy_block;
use super::page::{CacheReader, CodedPage, DensePage, PageView};
use super::queries::QueryBlock;
use crate::isa::{Isa, vectorized};
use crate::tile::Ahead;
use crate::vector::encode_dense;

/// The blocks that one token sees: those that it chose, and then its own if that is unfinished.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    listed: &'a [f32],
    position: usize,
}

impl<'a> Choice<'a> {
    pub fn new(list: &'a [f32], position: usize) -> Self {
        Self { listed: &list[..list.len().min((position + 1) / BLOCK_TOKENS)], position }
    }

    /// How many pages the blocks of a token with this budget fill.
    pub fn pages(budget: usize, position: usize) -> usize {
        let (whole, rest) = ((position + 1) / BLOCK_TOKENS, (position + 1) % BLOCK_TOKENS);
        (whole.min(budget) + usize::from(rest > 0)).div_ceil(PAGE_BLOCKS)
    }

    /// The first position of each block of some of those pages.
    fn starts(self, pages: Range<usize>) -> impl Iterator<Item = usize> {
        let whole = (self.position + 1) / BLOCK_TOKENS;
        let listed = self.listed.iter().map(move |&block| (block as usize).min(whole - 1));
        let starts = listed.chain([whole]).map(|block| block * BLOCK_TOKENS);
        let seen = starts.filter(move |&start| start <= self.position);
        seen.take(pages.end * PAGE_BLOCKS).skip(pages.start * PAGE_BLOCKS)
    }
}

/// The room that the blocks of either side need.
pub fn gathered_bytes(layer: &LayerPlan) -> usize {
    let coded = layer.sides.iter().filter(|side| side.layout.ty().bits() <= 8);
    coded.map(|side| side.page_bytes).fold(4 * PAGE_TOKENS * layer.width, usize::max)
}

/// One KV head of a segment's cache.
pub struct Gatherer<'a> {
    pub cache: &'a CacheReader<'a>,
    pub segment: &'a Segment,
    pub head: usize,
}

impl<'a> Gatherer<'a> {
    /// Takes one token's queries through some pages of its choice.
    pub fn attend<S: Isa>(
        &self,
        simd: S,
        queries: &mut QueryBlock<'_>,
        choice: Choice<'_>,
        pages: Range<usize>,
        room: &mut [u8],
    ) {
        let mut starts = choice.starts(pages).peekable();
        while let Some(&first) = starts.peek() {
            // Sealed blocks and those in f16 cannot share a page.
            let is_open = self.is_open(first);
            let mut taken = [0; PAGE_BLOCKS];
            let alike = std::iter::from_fn(|| starts.next_if(|&it| self.is_open(it) == is_open));
            let count = taken.iter_mut().zip(alike).map(|(to, start)| *to = start).count();
            let taken = &taken[..count];
            let unseen = (taken[count - 1] + BLOCK_TOKENS).saturating_sub(choice.position + 1);
            let rows = count * BLOCK_TOKENS - unseen;

            let mut origins = [&[][..]; PAGE_BLOCKS];
            queries.score(simd, self.gather(simd, Side::Key, taken, room, &mut origins), rows);
            queries.weigh(simd, rows - 1);
            queries.gather(simd, self.gather(simd, Side::Value, taken, room, &mut origins), rows);
        }
    }

    /// Whether a sealed side has the block in f16.
    fn is_open(&self, start: usize) -> bool {
        let is_own_page = start / PAGE_TOKENS == self.segment.page_index();
        self.cache.layer.layout.is_sealed() && (start == 0 || is_own_page)
    }

    fn page(&self, side: Side, start: usize) -> &'a [u8] {
        let page = self.cache.batch.pages(self.segment, PagePool::Full)[start / PAGE_TOKENS];
        let page_bytes = self.cache.layer.side(side).page_bytes;
        &self.cache.pages[side as usize][page as usize * page_bytes..][..page_bytes]
    }

    /// Copies the blocks that begin at `starts` into `room`.
    fn gather<'v, S: Isa>(
        &self,
        simd: S,
        side: Side,
        starts: &[usize],
        room: &'v mut [u8],
        origins: &'v mut [&'a [u8]; PAGE_BLOCKS],
    ) -> PageView<'v> {
        let layout = &self.cache.layer.side(side).layout;
        let ty = match layout.ty().encoding() {
            Encoding::Dense(ty) => ty,
            Encoding::Sealed(_) if self.is_open(starts[0]) => DenseType::F16,
            Encoding::Sealed(_) | Encoding::Blocks(_) => {
                origins
                    .iter_mut()
                    .zip(starts)
                    .for_each(|(to, &start)| *to = self.page(side, start));
                vectorized!(simd, self.copy_coded(side, starts, &origins[..], room));
                let origins = &origins[..if layout.ty().is_sealed() { starts.len() } else { 0 }];
                return PageView::Coded(CodedPage { bytes: room, next: room, sinks: &[], origins });
            }
        };
        let block_bytes = BLOCK_TOKENS * layout.stride() * ty.bytes();
        for (&start, to) in starts.iter().zip(room.chunks_exact_mut(block_bytes)) {
            if layout.ty().is_sealed() {
                self.copy_open(simd, side, start, to);
            } else {
                let from =
                    &self.page(side, start)[layout.dense_offset(self.head, start % PAGE_TOKENS)..];
                to.copy_from_slice(&from[..block_bytes]);
            }
        }
        PageView::Dense(DensePage { ty, bytes: room, ahead: Ahead::NOTHING })
    }

    /// The f16 rows of a block of a sealed side.
    fn copy_open<S: Isa>(&self, simd: S, side: Side, start: usize, to: &mut [u8]) {
        let Self { cache, segment, head } = *self;
        let (layout, row) = (&cache.layer.layout, start % PAGE_TOKENS);
        let is_own_page = start / PAGE_TOKENS == segment.page_index();
        if is_own_page && segment.is_whole_page() {
            let heads = cache.rows[side as usize].chunks_exact(layout.head_size());
            let first = (segment.first_token + row) * layout.kv_heads() + head;
            let row_bytes = to.len() / BLOCK_TOKENS;
            let rows =
                heads.skip(first).step_by(layout.kv_heads()).zip(to.chunks_exact_mut(row_bytes));
            return vectorized!(simd, {
                for (values, to) in rows {
                    encode_dense(simd, DenseType::F16, values, to);
                }
            });
        }
        let offset = match is_own_page {
            true => layout.open_offset(side, head, row),
            false => layout.sinks_offset(side, head),
        };
        to.copy_from_slice(&cache.slots[segment.slot * layout.slot_bytes() + offset..][..to.len()]);
    }

    /// The codes and row scales of the head's window. Rows that are left over get a scale of 0.
    #[inline(always)]
    fn copy_coded(&self, side: Side, starts: &[usize], pages: &[&[u8]], room: &mut [u8]) {
        let plan = self.cache.layer.side(side);
        let (layout, window) = (&plan.layout, &plan.windows[self.head]);
        let strips = window.start / STRIP_COLUMNS * layout.strip_bytes()
            ..window.end / STRIP_COLUMNS * layout.strip_bytes();
        for (block, (&start, page)) in starts.iter().zip(pages).enumerate() {
            let from = bytemuck::cast_slice(&page[strips.clone()]);
            let to = bytemuck::cast_slice_mut(&mut room[strips.clone()]);
            copy_block(
                side,
                layout.ty().bits(),
                from,
                start % PAGE_TOKENS / BLOCK_TOKENS,
                to,
                block,
            );
        }
        let scale_bytes = if layout.ty().is_sealed() { 1 } else { 2 };
        for (index, _) in plan.scale_groups(self.head) {
            let first = layout.scales_offset(index);
            let scales = &mut room[first..][..PAGE_TOKENS * scale_bytes];
            scales.fill(0);
            let blocks = scales.chunks_exact_mut(BLOCK_TOKENS * scale_bytes);
            for ((&start, page), to) in starts.iter().zip(pages).zip(blocks) {
                to.copy_from_slice(&page[first + start % PAGE_TOKENS * scale_bytes..][..to.len()]);
            }
        }
    }
}
