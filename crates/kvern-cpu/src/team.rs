//! The pool as a kernel sees it: threads, each with its own working memory.

use kvern_ops::{HostBuffer, Result};

use crate::arena::Arena;
use crate::isa::{Extension, Isa};
use crate::pool::Pool;

/// What one thread keeps between items.
pub struct Worker {
    memory: HostBuffer,
}

impl Worker {
    pub fn new(bytes: usize) -> Result<Self> {
        Ok(Self { memory: HostBuffer::new(bytes)? })
    }

    pub fn arena(&mut self) -> Arena<'_> {
        Arena::new(self.memory.as_mut_slice())
    }
}

/// The threads that run an op, with their instruction set.
pub struct Team<'a, S> {
    pub simd: S,
    pub extension: Extension,
    pool: &'a mut Pool,
    workers: &'a mut [Worker],
}

impl<'a, S: Isa> Team<'a, S> {
    pub fn new(
        simd: S,
        extension: Extension,
        pool: &'a mut Pool,
        workers: &'a mut [Worker],
    ) -> Self {
        Self { simd, extension, pool, workers }
    }

    pub fn threads(&self) -> usize {
        self.workers.len()
    }

    pub fn for_each(&mut self, items: usize, work: impl Fn(&mut Worker, usize) + Sync) {
        self.pool.for_each(self.workers, items, work);
    }

    /// As `for_each`, but work that is over in a moment stays on this thread.
    pub fn for_each_if(
        &mut self,
        is_worth_sharing: bool,
        items: usize,
        work: impl Fn(&mut Worker, usize) + Sync,
    ) {
        if is_worth_sharing {
            self.for_each(items, work);
        } else {
            (0..items).for_each(|item| work(&mut self.workers[0], item));
        }
    }
}
