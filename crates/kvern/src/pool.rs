//! Which pages and slots of the cache are taken. The executor owns the memory itself.

use kvern_ops::{Capacity, Error, Executor};

/// Hands out pages and slots, and grows the executor's caches when it runs out.
#[derive(Debug)]
pub(crate) struct Pool {
    capacity: Capacity,
    /// Taken from the end, and kept in such an order that a lone sequence's pages ascend.
    free_pages: Vec<u32>,
    free_slots: Vec<usize>,
    /// The pages of one full context.
    context_pages: usize,
}

impl Pool {
    pub fn new(context_pages: usize) -> Self {
        Self {
            capacity: Capacity::default(),
            free_pages: Vec::new(),
            free_slots: Vec::new(),
            context_pages,
        }
    }

    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    pub fn take_slot(&mut self, executor: &mut dyn Executor) -> Result<usize, Error> {
        if let Some(slot) = self.free_slots.pop() {
            return Ok(slot);
        }
        let slot = self.capacity.slots;
        executor.reserve(Capacity::new(self.capacity.pages, slot + 1))?;
        self.capacity.slots += 1;
        Ok(slot)
    }

    pub fn release_slot(&mut self, slot: usize) {
        self.free_slots.push(slot);
    }

    /// Lengthens a page table to `count` pages, or leaves it as it was.
    pub fn extend_table(
        &mut self,
        executor: &mut dyn Executor,
        table: &mut Vec<u32>,
        count: usize,
    ) -> Result<(), Error> {
        let missing = count.saturating_sub(table.len());
        if missing > self.free_pages.len() {
            self.grow(executor, self.capacity.pages + missing - self.free_pages.len())?;
        }
        let first = self.free_pages.len() - missing;
        table.extend(self.free_pages.drain(first..).rev());
        Ok(())
    }

    /// Shortens a page table to `count` pages.
    pub fn shorten_table(&mut self, table: &mut Vec<u32>, count: usize) {
        self.free_pages.extend(table.drain(count.min(table.len())..).rev());
    }

    fn grow(&mut self, executor: &mut dyn Executor, needed: usize) -> Result<(), Error> {
        // Growth copies the cache. Steps of an eighth keep that to a constant cost for each token,
        // and leave at most a ninth of the memory idle.
        let old = self.capacity;
        let ceiling = self.context_pages.saturating_mul(old.slots);
        let mut pages = (old.pages + old.pages / 8).min(ceiling).max(needed);
        if u32::try_from(pages).is_err() {
            return Err(Error::OutOfMemory(format!("a cache cannot hold {pages} pages")));
        }
        match executor.reserve(Capacity::new(pages, old.slots)) {
            Err(Error::OutOfMemory(_)) if pages > needed => {
                pages = needed;
                executor.reserve(Capacity::new(pages, old.slots))?;
            }
            outcome => outcome?,
        }
        self.capacity.pages = pages;
        self.free_pages.splice(..0, (old.pages as u32..pages as u32).rev());
        Ok(())
    }
}
