//! Moving many ranges of the caches at once: small ones, such as a sequence's sinks in every head, in
//! few copies, and whole pages on several threads.

use kvern_ops::{CacheRange, Capacity, Executor, Result};

use super::CudaExecutor;
use crate::driver::{Allocation, Bulk, Pinned, Rows};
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

    pub(super) fn upload_pieces(&mut self, pieces: &[(CacheRange, &[u8])]) -> Result<()> {
        let mut bulk = self.bulk.take().map_or_else(|| Bulk::new(&self.gpu.context), Ok)?;
        let mut on_card = Vec::new();
        for (range, bytes) in pieces {
            match on_the_card(&self.memory, self.capacity, range, bytes.len())? {
                Some(memory) => on_card.push((*bytes, memory, range.bytes.start)),
                None => host_bytes(&self.memory, range, |held| held.copy_from_slice(bytes))?,
            }
        }
        bulk.upload(&self.stream, on_card.into_iter())?;
        self.bulk = Some(bulk);
        Ok(())
    }

    pub(super) fn download_pieces(&mut self, pieces: &mut [(CacheRange, &mut [u8])]) -> Result<()> {
        let mut bulk = self.bulk.take().map_or_else(|| Bulk::new(&self.gpu.context), Ok)?;
        let mut on_card = Vec::new();
        for (range, bytes) in pieces {
            match on_the_card(&self.memory, self.capacity, range, bytes.len())? {
                Some(memory) => on_card.push((&mut **bytes, memory, range.bytes.start)),
                None => host_bytes(&self.memory, range, |held| bytes.copy_from_slice(held))?,
            }
        }
        bulk.download(&self.stream, on_card.into_iter())?;
        self.bulk = Some(bulk);
        Ok(())
    }
}

/// Checks a range that moves `len` bytes, and gives its memory if that is the card's own.
fn on_the_card<'a>(
    memory: &'a Memory,
    capacity: Capacity,
    range: &CacheRange,
    len: usize,
) -> Result<Option<&'a Allocation>> {
    CacheRange::check_total(std::slice::from_ref(range), len)?;
    let cache = memory.cache(range.cache)?;
    range.region.check(&cache.spec.shape, capacity, range.bytes.start, len)?;
    Ok(cache.allocation(range.region))
}

fn host_bytes(memory: &Memory, range: &CacheRange, act: impl FnOnce(&mut [u8])) -> Result<()> {
    if let Some(host) = &memory.cache(range.cache)?.spec.host {
        act(host.lock().slice_mut(range.region, range.bytes.start, range.bytes.len())?);
    }
    Ok(())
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
