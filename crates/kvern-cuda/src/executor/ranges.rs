//! Moving many small ranges of the caches in few copies, as for a sequence's sinks in every head.

use kvern_ops::{CacheRange, Capacity, Executor, Result};

use super::CudaExecutor;
use crate::driver::{Pinned, Rows};
use crate::memory::Memory;

impl CudaExecutor {
    pub(super) fn upload_ranges(
        &mut self,
        mut ranges: &[CacheRange],
        mut bytes: &[u8],
    ) -> Result<()> {
        CacheRange::check_total(ranges, bytes.len())?;
        loop {
            for rows in take_rows(&self.memory, self.capacity, &mut ranges)? {
                let own = bytes.split_off(..rows.bytes()).expect("the total is checked");
                self.stream.upload_rows(own, &rows)?;
            }
            let Some(range) = ranges.split_off_first() else { return Ok(()) };
            let own = bytes.split_off(..range.bytes.len()).expect("the total is checked");
            self.write_cache(range.cache, range.region, range.bytes.start, own)?;
        }
    }

    pub(super) fn download_ranges(
        &mut self,
        mut ranges: &[CacheRange],
        mut bytes: &mut [u8],
    ) -> Result<()> {
        CacheRange::check_total(ranges, bytes.len())?;
        loop {
            let rows = take_rows(&self.memory, self.capacity, &mut ranges)?;
            let len: usize = rows.iter().map(Rows::bytes).sum();
            let own = bytes.split_off_mut(..len).expect("the total is checked");
            self.stream.download_rows(&rows, &mut self.readback, own)?;
            let Some(range) = ranges.split_off_first() else { return Ok(()) };
            let own = bytes.split_off_mut(..range.bytes.len()).expect("the total is checked");
            self.read_cache(range.cache, range.region, range.bytes.start, own)?;
        }
    }
}

/// Takes the first ranges, up to one that is not in the card's own memory or that would overfill
/// the staging memory. That one has to move alone.
fn take_rows<'a>(
    memory: &'a Memory,
    capacity: Capacity,
    ranges: &mut &[CacheRange],
) -> Result<Vec<Rows<'a>>> {
    let mut taken: Vec<Rows> = Vec::new();
    let mut room = Pinned::BYTES;
    while let [CacheRange { cache, region, bytes }, rest @ ..] = *ranges {
        let cache = memory.cache(*cache)?;
        region.check(&cache.spec.shape, capacity, bytes.start, bytes.len())?;
        let fits = (1..=room).contains(&bytes.len());
        let Some(allocation) = cache.allocation(*region).filter(|_| fits) else { break };
        let row = Rows::one(allocation, bytes.start, bytes.len());
        if !taken.last_mut().is_some_and(|last| last.join(&row)) {
            taken.push(row);
        }
        room -= bytes.len();
        *ranges = rest;
    }
    Ok(taken)
}
