//! Which pages, slots and states of the cache are taken. The executor owns the memory itself.

use kvern_ops::{Capacity, Error, Executor, PagePool};

/// Numbered pages or states, each of which is free once its last holder has let go.
#[derive(Debug, Default)]
struct Items {
    holders: Vec<u32>,
    /// A stack with the lowest number on top, so that a lone sequence gets consecutive pages.
    free: Vec<u32>,
}

impl Items {
    fn grow(&mut self, count: usize) {
        self.free.splice(..0, (self.holders.len() as u32..count as u32).rev());
        self.holders.resize(count, 0);
    }

    fn take(&mut self) -> u32 {
        let item = self.free.pop().expect("the caller has made room");
        self.holders[item as usize] = 1;
        item
    }

    fn release(&mut self, item: u32) {
        self.holders[item as usize] -= 1;
        if self.holders[item as usize] == 0 {
            self.free.push(item);
        }
    }
}

/// Hands out pages, slots and states, and grows the executor's caches when it runs out.
#[derive(Debug)]
pub(super) struct Pool {
    capacity: Capacity,
    /// By pool.
    pages: [Items; 2],
    states: Items,
    free_slots: Vec<usize>,
    /// What one sequence takes at its full context.
    each_sequence: Capacity,
    /// Those of its states that all sequences share.
    shared_states: usize,
    /// The most pages of [`PagePool::Full`]. Without it, each slot may fill its context.
    pub page_limit: Option<usize>,
}

impl Pool {
    pub fn new(each_sequence: Capacity, shared_states: usize) -> Self {
        Self {
            capacity: Capacity::default(),
            pages: Default::default(),
            states: Items::default(),
            free_slots: Vec::new(),
            each_sequence,
            shared_states,
            page_limit: None,
        }
    }

    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// How many pages of [`PagePool::Full`] have a holder.
    pub fn taken_pages(&self) -> usize {
        self.capacity.pages - self.pages[PagePool::Full as usize].free.len()
    }

    /// Takes slots, and adds any that are lacking. A new one comes with all the states that its
    /// sequence can hold at once.
    pub fn take_slots(
        &mut self,
        executor: &mut dyn Executor,
        count: usize,
    ) -> Result<Vec<usize>, Error> {
        let old_slots = self.capacity.slots;
        let lacking = count.saturating_sub(self.free_slots.len());
        let mut grown = self.capacity;
        grown.slots += lacking;
        grown.states += lacking * (self.each_sequence.states - self.shared_states);
        grown.states += if old_slots == 0 { self.shared_states } else { 0 };
        self.grow(executor, grown)?;
        let reused = self.free_slots.split_off(self.free_slots.len() - (count - lacking));
        Ok(reused.into_iter().chain(old_slots..grown.slots).collect())
    }

    pub fn release_slot(&mut self, slot: usize) {
        self.free_slots.push(slot);
    }

    /// Grows, if need be, so that `count` states are free.
    pub fn ensure_free_states(
        &mut self,
        executor: &mut dyn Executor,
        count: usize,
    ) -> Result<(), Error> {
        match count.saturating_sub(self.states.free.len()) {
            0 => Ok(()),
            more => self.grow(executor, self.capacity.with_states(self.capacity.states + more)),
        }
    }

    pub fn free_states(&self) -> usize {
        self.states.free.len()
    }

    /// Looks ahead: the state that [`Self::take_state`] will give once it has given `skipped` others.
    pub fn free_state(&self, skipped: usize) -> Option<usize> {
        self.states.free.iter().rev().nth(skipped).map(|&state| state as usize)
    }

    /// Takes a free state, of which there must be one.
    pub fn take_state(&mut self) -> usize {
        self.states.take() as usize
    }

    /// Adds a holder to a state that has one.
    pub fn share_state(&mut self, state: usize) {
        self.states.holders[state] += 1;
    }

    pub fn release_state(&mut self, state: usize) {
        self.states.release(state as u32);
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
        table.extend((0..missing).map(|_| self.pages[pool as usize].take()));
        Ok(())
    }

    /// Adds a holder to pages that have one.
    pub fn share_pages(&mut self, pool: PagePool, pages: &[u32]) {
        pages.iter().for_each(|&page| self.pages[pool as usize].holders[page as usize] += 1);
    }

    /// Whether a page of [`PagePool::Full`] has more than one holder.
    pub fn is_shared(&self, page: u32) -> bool {
        self.pages[PagePool::Full as usize].holders[page as usize] > 1
    }

    /// Lets go of pages that are given in the order of their positions.
    pub fn release_pages(&mut self, pool: PagePool, pages: impl DoubleEndedIterator<Item = u32>) {
        pages.rev().for_each(|page| self.pages[pool as usize].release(page));
    }

    /// Grows a pool, if need be, so that `count` of its pages are free.
    pub fn ensure_free(
        &mut self,
        executor: &mut dyn Executor,
        pool: PagePool,
        count: usize,
    ) -> Result<(), Error> {
        let old = self.capacity;
        let free = self.pages[pool as usize].free.len();
        if count <= free {
            return Ok(());
        }
        // Growth copies the cache. Steps of an eighth keep that to a constant cost for each token,
        // and leave at most a ninth of the memory idle.
        let limit = self.page_limit.filter(|_| pool == PagePool::Full);
        let ceiling = limit.unwrap_or(self.each_sequence.pages_in(pool).saturating_mul(old.slots));
        let needed = old.pages_in(pool) + count - free;
        let pages = (old.pages_in(pool) + old.pages_in(pool) / 8).min(ceiling).max(needed);
        if u32::try_from(pages).is_err() {
            return Err(Error::OutOfMemory(format!("a cache cannot hold {pages} pages")));
        }
        let with_pages = |pages| match pool {
            PagePool::Full => old.max(Capacity::new(pages, 0)),
            PagePool::Window => old.with_window_pages(pages),
        };
        match self.grow(executor, with_pages(pages)) {
            Err(Error::OutOfMemory(_)) if pages > needed => self.grow(executor, with_pages(needed)),
            outcome => outcome,
        }
    }

    /// Grows to a capacity that is nowhere less than the present one.
    pub fn grow(&mut self, executor: &mut dyn Executor, capacity: Capacity) -> Result<(), Error> {
        executor.reserve(capacity)?;
        self.capacity = capacity;
        self.states.grow(capacity.states);
        for pool in PagePool::ALL {
            self.pages[pool as usize].grow(capacity.pages_in(pool));
        }
        Ok(())
    }
}
