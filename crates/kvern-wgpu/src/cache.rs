//! One layer's cache, in the device's memory or in the host's.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use kvern_ops::{
    CacheShape, CacheSpec, Capacity, Error, HostBuffer, HostRegions, PagePool, Region, Result,
};

use crate::gpu::Gpu;
use crate::native::{self, HostPages};
use crate::units::mebibytes;

pub(crate) struct GpuCache {
    pub spec: CacheSpec,
    /// By region; `None` while it is empty, or in host memory that is not imported yet.
    buffers: [Option<wgpu::Buffer>; 3],
    /// The host memory that `buffers` stand for.
    imported: [Weak<HostBuffer>; 3],
}

impl GpuCache {
    pub fn new(spec: &CacheSpec) -> Self {
        Self { spec: spec.clone(), buffers: Default::default(), imported: Default::default() }
    }

    pub fn buffer(&self, region: Region) -> Option<&wgpu::Buffer> {
        self.buffers[region as usize].as_ref()
    }

    pub fn bytes(&self) -> u64 {
        match &self.spec.host {
            Some(host) => host.lock().bytes(),
            None => self.buffers.iter().flatten().map(wgpu::Buffer::size).sum(),
        }
    }

    /// Checks that kernels could bind every region at this capacity.
    pub fn check_capacity(&self, gpu: &Gpu, capacity: Capacity) -> Result<()> {
        Region::ALL.into_iter().try_for_each(|region| {
            let Capacity { slots, states, .. } = capacity;
            let pages = capacity.pages_in(PagePool::of(self.spec.shape.window()));
            let what = match self.spec.shape {
                CacheShape::State(_) => format!("one layer's {states} recurrent states"),
                _ => format!("one layer's {region:?} for {pages} pages and {slots} slots"),
            };
            gpu.traits.check_binding(what, region.bytes(&self.spec.shape, capacity) as u64)
        })
    }

    /// Grows a region at a time. The caller must hold no bind group with the old buffers.
    pub fn reserve(&mut self, gpu: &Gpu, capacity: Capacity) -> Result<()> {
        if let Some(host) = &self.spec.host {
            (self.buffers, self.imported) = Default::default();
            gpu.finish()?;
            return host.lock().reserve(capacity);
        }
        for region in Region::ALL {
            let bytes = region.bytes(&self.spec.shape, capacity) as u64;
            let held = &mut self.buffers[region as usize];
            if bytes <= held.as_ref().map_or(0, wgpu::Buffer::size) {
                continue;
            }
            let grown = gpu.allocate("one layer's cache", bytes)?;
            if let Some(old) = held {
                let copy = |encoder: &mut wgpu::CommandEncoder| {
                    encoder.copy_buffer_to_buffer(old, 0, &grown, 0, old.size());
                };
                gpu.copy("growing the cache", copy, || gpu.wait())?;
            }
            *held = Some(grown);
        }
        Ok(())
    }

    /// Imports the regions of a locked host cache that have moved. Returns whether any had.
    ///
    /// # Safety
    ///
    /// Work on this cache's buffers may be in flight only while the cache's lock is held.
    pub unsafe fn follow(&mut self, gpu: &Gpu, regions: &HostRegions) -> Result<bool> {
        let mut has_moved = false;
        for region in Region::ALL {
            // SAFETY: the memory is reached only through the buffer, as the caller promises.
            let Some(memory) = (unsafe { regions.buffer(region) }) else { continue };
            if self.imported[region as usize].as_ptr() == Arc::as_ptr(memory) {
                continue;
            }
            let len = memory.padded_bytes();
            gpu.traits.check_binding("one layer's cache", len as u64)?;
            let start = NonNull::new(memory.as_ptr()).expect("a mapping is never at address 0");
            let pages = HostPages { start, len, owner: Box::new(Arc::clone(memory)) };
            // SAFETY: a host buffer is whole pages, which the clone keeps mapped, and the lock
            // keeps the CPU away while the device works.
            let buffer = unsafe { native::import(&gpu.device, pages) }.map_err(|reason| {
                let (name, size) = (&gpu.info.name, mebibytes(len as u64));
                Error::OutOfMemory(format!(
                    "{name} could not import {size} of host memory: {reason}"
                ))
            })?;
            self.buffers[region as usize] = Some(buffer);
            self.imported[region as usize] = Arc::downgrade(memory);
            has_moved = true;
        }
        Ok(has_moved)
    }
}
