//! Which pages and states of a sequence a snapshot holds, and in what order.

use std::ops::Range;

use kvern_formats::{BLOCK_TOKENS, Encoding, PAGE_BLOCKS, PAGE_TOKENS, PageLayout, Side};
use kvern_ops::{CacheId, CacheShape, Region};

use super::sequence::{Sequence, seen_pages};
use super::{Layout, Outline};
use crate::CacheType;

/// The saved items of one region of one cache.
pub(super) struct Array {
    pub cache: CacheId,
    pub region: Region,
    pub item_bytes: usize,
    items: Items,
    is_window: bool,
    /// Of a page, where it starts. Of a state, how many tokens it has seen.
    pub positions: Vec<usize>,
}

/// What of a sequence has the numbers of an array's items.
#[derive(Clone, Copy)]
pub(super) enum Table {
    Pages,
    WindowPages,
    States,
}

#[derive(Clone, Copy)]
enum Items {
    States,
    /// Of keys or of values.
    Pages(PageLayout),
    /// Of an indexer's keys.
    IndexPages,
}

impl Outline {
    /// The sequence's end and its checkpoints, in ascending order: where it can go on from.
    pub(super) fn resumable(&self) -> Vec<usize> {
        let checkpoints = self.checkpoints.iter().map(|&(position, _)| position);
        let mut positions = Vec::from_iter(checkpoints.chain([self.tokens.len()]));
        positions.dedup();
        positions.retain(|&position| position > 0);
        positions
    }
}

impl Layout {
    /// The entries of the window's page table that are saved, in ascending order.
    pub(super) fn saved_window_pages(&self, outline: &Outline) -> Vec<usize> {
        let Some(window) = self.retention.window else { return Vec::new() };
        let seen =
            outline.resumable().into_iter().flat_map(|position| seen_pages(position, window));
        let mut pages = Vec::from_iter(seen);
        pages.sort_unstable();
        pages.dedup();
        pages
    }

    /// Those that a snapshot holds: layer by layer, keys before values.
    pub(super) fn arrays(&self, outline: &Outline) -> Vec<Array> {
        self.arrays_of(0..self.saved_caches, outline)
    }

    pub(super) fn arrays_of(&self, caches: Range<usize>, outline: &Outline) -> Vec<Array> {
        let length = outline.tokens.len();
        let in_window = self.saved_window_pages(outline);
        let all = Vec::from_iter(0..length.div_ceil(PAGE_TOKENS));
        let mut arrays = Vec::new();
        for (index, shape) in caches.clone().zip(&self.shapes[caches]) {
            let is_window = shape.window().is_some();
            let mut push = |region, item_bytes, items, positions| {
                let cache = CacheId(index);
                arrays.push(Array { cache, region, item_bytes, items, is_window, positions });
            };
            if let CacheShape::State(values) = shape {
                push(Region::Slots, 4 * values, Items::States, outline.resumable());
            }
            if let CacheShape::Index(size) = shape {
                let starts = all.iter().map(|index| index * PAGE_TOKENS);
                push(Region::Keys, 2 * size * PAGE_BLOCKS, Items::IndexPages, starts.collect());
            }
            let Some(layout) = shape.layout() else { continue };
            for (side, region) in [(Side::Key, Region::Keys), (Side::Value, Region::Values)] {
                let page = *layout.page(side);
                let starts = if is_window { &in_window } else { &all };
                let starts = starts.iter().map(|index| index * PAGE_TOKENS);
                // The open page of a sealed type is in the slot.
                let written =
                    |start: &usize| !page.ty().is_sealed() || start + PAGE_TOKENS <= length;
                push(
                    region,
                    page.page_bytes(),
                    Items::Pages(page),
                    starts.filter(written).collect(),
                );
            }
        }
        arrays
    }
}

impl Array {
    pub fn table(&self) -> Table {
        match self.items {
            Items::States => Table::States,
            Items::Pages(_) if self.is_window => Table::WindowPages,
            Items::Pages(_) | Items::IndexPages => Table::Pages,
        }
    }

    /// Where a sequence has these items, as runs of neighbours: each run's first item and length.
    pub fn runs(&self, sequence: &Sequence) -> Vec<(usize, usize)> {
        /// Enough to spare a GPU most of its waits, and a small buffer on the host.
        const RUN_BYTES: usize = 8 << 20;
        let item = |&position: &usize| match self.items {
            Items::Pages(_) | Items::IndexPages => {
                let table = if self.is_window { &sequence.window_pages } else { &sequence.pages };
                table[position / PAGE_TOKENS] as usize
            }
            Items::States => {
                let checkpoint = sequence.checkpoints.iter().find(|kept| kept.position == position);
                checkpoint.map_or(sequence.state, |kept| kept.state).expect("the model has states")
            }
        };
        let items = Vec::from_iter(self.positions.iter().map(item));
        let runs = items.chunk_by(|a, b| a + 1 == *b);
        let runs = runs.flat_map(|run| run.chunks(RUN_BYTES.div_ceil(self.item_bytes)));
        runs.map(|run| (run[0], run.len())).collect()
    }

    /// Clears the rows of the last page that lie past a sequence of `length` tokens. They are left
    /// over from other sequences, which this one's file must not carry away.
    pub fn clear_unused_rows(&self, last_item: &mut [u8], length: usize) {
        let Some(start) = self.positions.last() else { return };
        match self.items {
            Items::States => {}
            Items::Pages(layout) => {
                let zeros = vec![0.0; layout.kv_heads() * layout.head_size()];
                (length - start..PAGE_TOKENS)
                    .for_each(|row| layout.write_row(last_item, row, &zeros));
            }
            Items::IndexPages => {
                let keys = last_item.chunks_mut(self.item_bytes / PAGE_BLOCKS);
                keys.skip((length - start) / BLOCK_TOKENS).for_each(|key| key.fill(0));
            }
        }
    }

    /// Kernels multiply unused rows by zero, so an infinity would spoil a page's later holders too.
    pub fn is_finite(&self, item: &[u8]) -> bool {
        let layout = match self.items {
            Items::States => return are_finite(CacheType::F32, item),
            Items::IndexPages => return are_finite(CacheType::F16, item),
            Items::Pages(layout) => layout,
        };
        let halves = |range| are_finite(CacheType::F16, &item[range]);
        match layout.ty().encoding() {
            Encoding::Dense(_) => are_finite(layout.ty(), item),
            Encoding::Blocks(_) => halves(layout.scales_offset(0)..layout.residuals_offset(0)),
            Encoding::Sealed(_) => {
                let units = layout.unit_offset(0)..layout.unit_offset(layout.kv_heads());
                halves(layout.mean_offset(0)..units.start)
                    && are_finite(CacheType::F32, &item[units])
            }
        }
    }
}

/// Whether no value of a dense type has all the bits of its exponent set.
pub(super) fn are_finite(ty: CacheType, bytes: &[u8]) -> bool {
    let exponent = if ty == CacheType::F16 { 0x7c00 } else { 0x7f80 };
    bytes.chunks_exact(ty.bits() / 8).all(|value| {
        value.last_chunk().is_some_and(|&top| u16::from_le_bytes(top) & exponent != exponent)
    })
}
