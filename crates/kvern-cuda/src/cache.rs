//! One layer's cache, in the card's memory or in the host's.

use std::sync::Arc;

use kvern_ops::{CacheSpec, Capacity, HostRegions, Region, Result};

use crate::Gpu;
use crate::driver::{Allocation, Mapping, Stream};

pub(crate) struct Cache {
    pub spec: CacheSpec,
    // By region. A cache has one or the other, and neither while the region is empty.
    own: [Option<Allocation>; 3],
    shared: [Option<Arc<Mapping>>; 3],
}

impl Cache {
    pub fn new(spec: &CacheSpec) -> Self {
        Self { spec: spec.clone(), own: Default::default(), shared: Default::default() }
    }

    pub fn allocation(&self, region: Region) -> Option<&Allocation> {
        self.own[region as usize].as_ref()
    }

    /// 0 while the region is empty.
    pub fn address(&self, region: Region) -> u64 {
        let shared = self.shared[region as usize].as_deref().map(Mapping::address);
        self.allocation(region).map(Allocation::address).or(shared).unwrap_or(0)
    }

    pub fn bytes(&self) -> u64 {
        match &self.spec.host {
            Some(host) => host.lock().bytes(),
            None => self.own.iter().flatten().map(|memory| memory.bytes() as u64).sum(),
        }
    }

    /// Grows a region at a time. The card must be idle.
    pub fn reserve(&mut self, gpu: &Gpu, stream: &Stream, capacity: Capacity) -> Result<()> {
        if let Some(host) = &self.spec.host {
            self.shared = Default::default();
            return host.lock().reserve(capacity);
        }
        for region in Region::ALL {
            let (bytes, held) =
                (region.bytes(&self.spec.shape, capacity), &mut self.own[region as usize]);
            let held_bytes = held.as_ref().map_or(0, Allocation::bytes);
            if bytes <= held_bytes {
                continue;
            }
            let grown = Allocation::new(&gpu.context, "one layer's cache", bytes)?;
            let copied = held.iter().try_for_each(|old| stream.copy(old, &grown));
            copied.and(stream.clear(&grown, held_bytes)).and(stream.finish())?;
            *held = Some(grown);
        }
        Ok(())
    }

    /// Maps the regions of a locked host cache that have moved, and calls `on_move` before each.
    ///
    /// # Safety
    ///
    /// Work on this cache may be in flight only while the cache's lock is held.
    pub unsafe fn follow(
        &mut self,
        gpu: &Gpu,
        regions: &HostRegions,
        mut on_move: impl FnMut(),
    ) -> Result<()> {
        for region in Region::ALL {
            // SAFETY: the memory is reached only by kernels, as the caller promises.
            let Some(buffer) = (unsafe { regions.buffer(region) }) else { continue };
            let held = &mut self.shared[region as usize];
            if !held.as_ref().is_some_and(|mapping| Arc::ptr_eq(&mapping.buffer, buffer)) {
                on_move();
                *held = None;
                *held = Some(gpu.map(buffer)?);
            }
        }
        Ok(())
    }
}
