//! Which pages, slots and states of the cache are taken. The executor owns the memory itself.

use kvern_ops::{Capacity, Error, Executor, PagePool};

/// Hands out pages, slots and states, and grows the executor's caches when it runs out.
#[derive(Debug)]
pub(crate) struct Pool {
    capacity: Capacity,
    /// By pool. Taken from the end, and kept in such an order that a lone sequence's pages ascend.
    free_pages: [Vec<u32>; 2],
    free_slots: Vec<usize>,
    free_states: Vec<usize>,
    /// What one sequence takes at its full context.
    each_sequence: Capacity,
}

impl Pool {
    pub fn new(each_sequence: Capacity) -> Self {
        Self {
            capacity: Capacity::default(),
            free_pages: Default::default(),
            free_slots: Vec::new(),
            free_states: Vec::new(),
            each_sequence,
        }
    }

    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// A new slot comes with all the states that its sequence can hold at once.
    pub fn take_slot(&mut self, executor: &mut dyn Executor) -> Result<usize, Error> {
        if let Some(slot) = self.free_slots.pop() {
            return Ok(slot);
        }
        let (old, mut grown) = (self.capacity, self.capacity);
        grown.slots += 1;
        grown.states += self.each_sequence.states;
        executor.reserve(grown)?;
        self.capacity = grown;
        self.free_states.extend(old.states..grown.states);
        Ok(old.slots)
    }

    pub fn release_slot(&mut self, slot: usize) {
        self.free_slots.push(slot);
    }

    /// The state that would be taken after `skipped` others.
    pub fn free_state(&self, skipped: usize) -> Option<usize> {
        self.free_states.iter().rev().nth(skipped).copied()
    }

    /// Takes the first `count` of [`Self::free_state`].
    pub fn take_states(&mut self, count: usize) {
        self.free_states.truncate(self.free_states.len() - count);
    }

    pub fn release_state(&mut self, state: usize) {
        self.free_states.push(state);
    }

    /// Lengthens a page table to `count` pages, or leaves it as it was.
    pub fn extend_table(
        &mut self,
        executor: &mut dyn Executor,
        pool: PagePool,
        table: &mut Vec<u32>,
        count: usize,
    ) -> Result<(), Error> {
        let missing = count.saturating_sub(table.len());
        self.ensure_free(executor, pool, missing)?;
        let free = &mut self.free_pages[pool as usize];
        table.extend(free.drain(free.len() - missing..).rev());
        Ok(())
    }

    /// Takes back pages that are given in the order of their positions.
    pub fn release_pages(&mut self, pool: PagePool, pages: impl DoubleEndedIterator<Item = u32>) {
        self.free_pages[pool as usize].extend(pages.rev());
    }

    /// Grows a pool, if need be, so that `count` of its pages are free.
    pub fn ensure_free(
        &mut self,
        executor: &mut dyn Executor,
        pool: PagePool,
        count: usize,
    ) -> Result<(), Error> {
        let (old, free) = (self.capacity.pages_in(pool), self.free_pages[pool as usize].len());
        if count <= free {
            return Ok(());
        }
        // Growth copies the cache. Steps of an eighth keep that to a constant cost for each token,
        // and leave at most a ninth of the memory idle.
        let ceiling = self.each_sequence.pages_in(pool).saturating_mul(self.capacity.slots);
        let needed = old + count - free;
        let mut pages = (old + old / 8).min(ceiling).max(needed);
        if u32::try_from(pages).is_err() {
            return Err(Error::OutOfMemory(format!("a cache cannot hold {pages} pages")));
        }
        let with_pages = |pages| match pool {
            PagePool::Full => self.capacity.max(Capacity::new(pages, 0)),
            PagePool::Window => self.capacity.with_window_pages(pages),
        };
        match executor.reserve(with_pages(pages)) {
            Err(Error::OutOfMemory(_)) if pages > needed => {
                pages = needed;
                executor.reserve(with_pages(pages))?;
            }
            outcome => outcome?,
        }
        self.capacity = with_pages(pages);
        self.free_pages[pool as usize].splice(..0, (old as u32..pages as u32).rev());
        Ok(())
    }
}
