//! What a cache holds, and how large its allocations are.

use std::ops::Range;

use kvern_formats::{CacheLayout, PAGE_BLOCKS, Side};

use crate::error::require;
use crate::{CacheId, Result};

/// What one layer remembers of its sequences.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheShape {
    /// Keys and values for every position, in pages of [`PagePool::Full`].
    Full(CacheLayout),
    /// Keys and values in pages of [`PagePool::Window`], of which a token sees this many
    /// positions, its own included.
    Window(CacheLayout, usize),
    /// Recurrent states of this many f32 values each, which lie in [`Region::Slots`].
    State(usize),
    /// An indexer's keys of this many f16 values, one for each block of positions, in the
    /// [`Region::Keys`] of pages of [`PagePool::Full`].
    #[doc(hidden)]
    Index(usize),
}

impl CacheShape {
    /// The layout of its pages and slots; `None` unless it holds keys and values.
    pub fn layout(&self) -> Option<&CacheLayout> {
        match self {
            Self::Full(layout) | Self::Window(layout, _) => Some(layout),
            Self::State(_) | Self::Index(_) => None,
        }
    }

    /// The number of positions that a token sees, where that is limited.
    pub fn window(&self) -> Option<usize> {
        match self {
            Self::Window(_, window) => Some(*window),
            Self::Full(_) | Self::State(_) | Self::Index(_) => None,
        }
    }

    /// The size of all its regions.
    pub fn bytes(&self, capacity: Capacity) -> u64 {
        let sizes = Region::ALL.map(|region| region.bytes(self, capacity) as u64);
        sizes.into_iter().fold(0, u64::saturating_add)
    }
}

/// Pages are numbered apart in two pools, and a sequence has a page table for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum PagePool {
    /// For the caches that keep every position.
    Full,
    /// For the caches with a window, whose pages can be used again once it has passed them.
    Window,
}

impl PagePool {
    /// Both, in the order of their discriminants.
    pub const ALL: [Self; 2] = [Self::Full, Self::Window];

    /// The pool of a cache with this window.
    pub fn of(window: Option<usize>) -> Self {
        if window.is_some() { Self::Window } else { Self::Full }
    }
}

/// How many pages, slots and states each cache of a program holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Capacity {
    /// Pages of [`PagePool::Full`], over all sequences.
    pub pages: usize,
    /// Sequences.
    pub slots: usize,
    /// Pages of [`PagePool::Window`], over all sequences.
    pub window_pages: usize,
    /// Recurrent states, over all sequences and their checkpoints.
    pub states: usize,
}

impl Capacity {
    /// This many pages and slots, and nothing else.
    pub const fn new(pages: usize, slots: usize) -> Self {
        Self { pages, slots, window_pages: 0, states: 0 }
    }

    /// The same, with this many pages for windows.
    pub const fn with_window_pages(self, window_pages: usize) -> Self {
        Self { window_pages, ..self }
    }

    /// The same, with this many recurrent states.
    pub const fn with_states(self, states: usize) -> Self {
        Self { states, ..self }
    }

    /// The pages of a pool.
    pub const fn pages_in(self, pool: PagePool) -> usize {
        match pool {
            PagePool::Full => self.pages,
            PagePool::Window => self.window_pages,
        }
    }

    /// The larger of each count.
    pub fn max(self, other: Self) -> Self {
        Self {
            pages: self.pages.max(other.pages),
            slots: self.slots.max(other.slots),
            window_pages: self.window_pages.max(other.window_pages),
            states: self.states.max(other.states),
        }
    }
}

/// One of the three allocations of a cache, each an array of equal items.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Region {
    /// The pages of keys.
    Keys,
    /// The pages of values.
    Values,
    /// The slots, or the recurrent states.
    Slots,
}

impl Region {
    /// All three, in the order of their discriminants.
    pub const ALL: [Self; 3] = [Self::Keys, Self::Values, Self::Slots];

    /// The size of this region in a cache. It saturates, so an absurd size fails to allocate.
    pub fn bytes(self, shape: &CacheShape, capacity: Capacity) -> usize {
        let pages = capacity.pages_in(PagePool::of(shape.window()));
        let (item, count) = match (shape, self) {
            (CacheShape::State(values), Self::Slots) => (values.saturating_mul(4), capacity.states),
            (CacheShape::Index(size), Self::Keys) => (size.saturating_mul(2 * PAGE_BLOCKS), pages),
            (CacheShape::State(_), Self::Keys | Self::Values)
            | (CacheShape::Index(_), Self::Values | Self::Slots) => (0, 0),
            (CacheShape::Full(layout) | CacheShape::Window(layout, _), _) => match self {
                Self::Keys => (layout.page(Side::Key).page_bytes(), pages),
                Self::Values => (layout.page(Side::Value).page_bytes(), pages),
                Self::Slots => (layout.slot_bytes(), capacity.slots),
            },
        };
        item.saturating_mul(count)
    }

    /// Checks that `len` bytes from `offset` lie inside this region, on whole 32-bit words.
    pub fn check(
        self,
        shape: &CacheShape,
        capacity: Capacity,
        offset: usize,
        len: usize,
    ) -> Result<Range<usize>> {
        let (size, end) = (self.bytes(shape, capacity), offset.saturating_add(len));
        require!(
            end <= size,
            "bytes {offset} to {end} lie outside the cache's {size} bytes of {self:?}"
        );
        require!(
            (offset | len).is_multiple_of(4),
            "a cache transfer must cover whole 32-bit words"
        );
        Ok(offset..end)
    }
}

/// Whole words of one region of a cache.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs, reason = "only kvern's own crates use it")]
pub struct CacheRange {
    pub cache: CacheId,
    pub region: Region,
    pub bytes: Range<usize>,
}

impl CacheRange {
    /// Checks that ranges, end to end, are as long as what they are moved to or from.
    pub fn check_total(ranges: &[Self], len: usize) -> Result<()> {
        let total: usize = ranges.iter().map(|range| range.bytes.len()).sum();
        require!(total == len, "the ranges of a transfer have {total} bytes, not {len}");
        Ok(())
    }
}
