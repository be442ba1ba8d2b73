//! Making room.
//!
//! A sequence is *busy* unless it has been retired. The prefix tree and the retired sequences hold
//! pages only for later reuse, and give way, least recently used first. They do so when the pool
//! reaches its limit, and also when the device has no memory for the pool to grow. The second
//! lowers no limit, so the pool grows again once there is memory.

use std::collections::HashSet;

use kvern_formats::PAGE_TOKENS;

use super::Cache;
use crate::{Error, Result};

/// Pages reach the tiers faster several at a time, so a few more than are needed leave with them.
const PAGES_EVICTED_AHEAD: usize = 8;

impl Cache {
    /// Limits the pages of [`kvern_ops::PagePool::Full`], and sizes the prefix tree to match.
    pub fn limit_pool(&mut self, pages: usize) {
        self.pool.page_limit = Some(pages);
        self.prefixes.set_limits(pages, self.pool.capacity().slots * self.retention.checkpoints);
    }

    /// Allocates now all that the sequences can hold within the pool's limit.
    pub fn allocate_pool(&mut self) -> Result<()> {
        let tokens = self.pool.page_limit.unwrap_or(0) * PAGE_TOKENS;
        let capacity = self.retention.shared_capacity(self.pool.capacity().slots, tokens);
        Ok(self.pool.grow(&mut *self.executor, capacity.max(self.pool.capacity()))?)
    }

    /// How many pages have a holder.
    pub fn taken_pages(&self) -> usize {
        self.pool.taken_pages()
    }

    /// About how many of those cannot be evicted. A shared one may count more than once.
    pub fn busy_page_count(&self) -> usize {
        let busy = self.sequences.iter().filter(|sequence| sequence.retired_at.is_none());
        busy.map(|sequence| sequence.pages.len()).sum::<usize>().min(self.taken_pages())
    }

    fn page_limit(&self) -> usize {
        self.pool.page_limit.unwrap_or(usize::MAX)
    }

    /// Lets a sequence be evicted from now on.
    pub fn retire(&mut self, slot: usize) {
        let now = if self.tokens(slot).is_empty() { 0 } else { self.prefixes.tick() };
        self.sequences[slot].retired_at = Some(now);
    }

    /// Keeps a sequence from being evicted.
    pub fn mark_busy(&mut self, slot: usize) {
        self.sequences[slot].retired_at = None;
    }

    /// When a sequence was retired, where an empty one counts as the earliest. `None` if it is busy.
    pub fn retired_at(&self, slot: usize) -> Option<u64> {
        self.sequences[slot].retired_at
    }

    /// The pages that cannot be evicted.
    fn busy_pages(&self) -> HashSet<u32> {
        let busy = self.sequences.iter().filter(|sequence| sequence.retired_at.is_none());
        busy.flat_map(|sequence| &sequence.pages).copied().collect()
    }

    /// Whether the limit leaves room for `count` more pages beside the busy sequences'.
    fn could_take(&self, count: usize) -> bool {
        self.taken_pages() + count <= self.page_limit()
            || self.busy_pages().len() + count <= self.page_limit()
    }

    /// Whether the limit leaves room for a new sequence of these tokens. With `reuse`, the pages
    /// that it would share with busy ones cost nothing.
    pub fn has_room_for(&self, tokens: &[u32], reuse: bool) -> bool {
        let pages = self.retention.capacity(tokens.len()).pages;
        if self.taken_pages() + pages <= self.page_limit() {
            return true;
        }
        let busy = self.busy_pages();
        let found = self.find_prefix(tokens);
        let shared = self.prefixes.pages(&found).filter(|page| reuse && busy.contains(page));
        busy.is_empty() || busy.len() + pages - shared.count() <= self.page_limit()
    }

    /// Whether the limit leaves room for a new sequence of so many tokens, which shares nothing.
    pub fn has_room_for_length(&self, length: usize) -> bool {
        self.could_take(self.retention.capacity(length).pages)
    }

    /// [`Self::reserve`] for a busy sequence, evicting what it must. Where that is not enough, it
    /// gives an error for which [`Error::is_shortage`] holds.
    pub fn reserve_evicting(&mut self, slot: usize, length: usize) -> Result<()> {
        let wanted = self.retention.capacity(length).pages;
        if wanted > self.page_limit() {
            let context = self.page_limit() * PAGE_TOKENS;
            return Err(Error::ContextFull { tokens: length, context });
        }
        let missing = wanted.saturating_sub(self.sequences[slot].pages.len());
        if !self.could_take(missing) {
            return Err(Error::PoolFull);
        }
        let is_short =
            |cache: &Self, more| cache.taken_pages() + missing + more > cache.page_limit();
        if is_short(self, 0) {
            let ahead = if self.tiers.is_some() {
                PAGES_EVICTED_AHEAD.min(self.page_limit() / 64)
            } else {
                0
            };
            while is_short(self, ahead) && self.evict_oldest() {}
        }
        self.retry_evicting(|cache| cache.reserve(slot, length))
    }

    /// The same for all that a step needs, given for each state that it writes the slot and the
    /// length that it reaches.
    pub fn reserve_step(&mut self, lengths: impl Iterator<Item = (usize, usize)>) -> Result<()> {
        for (index, (slot, length)) in lengths.enumerate() {
            self.retry_evicting(|cache| cache.reserve_in_step(index, slot, length))?;
        }
        Ok(())
    }

    /// Sees that a step of so many sequences has the spare states for its drafts. The prefix tree's
    /// checkpoints would otherwise come to take them.
    pub fn reserve_spare_states(&mut self, sequences: usize) -> Result<()> {
        if !self.retention.has_state {
            return Ok(());
        }
        let count = sequences + self.retention.spare_states;
        self.retry_evicting(|Self { pool, executor, .. }| {
            Ok(pool.ensure_free_states(&mut **executor, count)?)
        })
    }

    /// Tries an allocation again after each eviction, for as long as memory is short.
    pub(super) fn retry_evicting(
        &mut self,
        allocate: impl Fn(&mut Self) -> Result<()>,
    ) -> Result<()> {
        loop {
            match allocate(self) {
                Err(error) if error.is_shortage() && self.evict_oldest() => {}
                outcome => return outcome,
            }
        }
    }

    /// Drops one retired sequence or one leaf of the prefix tree. False if there is neither.
    fn evict_oldest(&mut self) -> bool {
        let retired = self.sequences.iter().enumerate().filter_map(|(slot, sequence)| {
            sequence.retired_at.filter(|_| !sequence.tokens.is_empty()).map(|time| (time, slot))
        });
        let oldest_sequence = retired.min();
        let oldest_leaf = self.prefixes.oldest_leaf(|page| !self.pool.is_shared(page));
        if let Some((time, slot)) = oldest_sequence
            && oldest_leaf.is_none_or(|(leaf_time, _)| time < leaf_time)
        {
            self.rewind(slot, 0);
            self.retire(slot);
            return true;
        }
        // A leaf whose page a busy sequence holds too frees no page, but its ancestors may.
        let leaf = oldest_leaf.or_else(|| self.prefixes.oldest_leaf(|_| true));
        leaf.map(|(_, leaf)| self.prefixes.remove(&mut self.pool, leaf)).is_some()
    }
}
