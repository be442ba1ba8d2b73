//! Host memory that the CPU and a GPU can both use in place.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memmap2::{MmapMut, MmapRaw};

use crate::{CacheShape, Capacity, Error, Region, Result};

/// Zeroed memory that starts and ends on a page of the operating system, as GPU APIs need in
/// order to import it. It takes no physical memory until it is touched.
#[derive(Debug)]
pub struct HostBuffer {
    mapping: MmapRaw,
    len: usize,
}

impl HostBuffer {
    /// The largest page size among the supported systems.
    const ALIGNMENT: usize = 16 * 1024;

    /// Allocates `len` bytes.
    pub fn new(len: usize) -> Result<Self> {
        let padded = len.max(1).checked_next_multiple_of(Self::ALIGNMENT).unwrap_or(usize::MAX);
        let mapping = MmapMut::map_anon(padded).map_err(|error| {
            Error::OutOfMemory(format!(
                "could not allocate {} MiB of host memory: {error}",
                len >> 20
            ))
        })?;
        Ok(Self { mapping: mapping.into(), len })
    }

    /// The first byte. Whoever uses it must order their accesses with everyone else's.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_mut_ptr()
    }

    /// The size that was asked for.
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// The size of the allocation: a non-zero multiple of 16 KiB.
    pub fn padded_bytes(&self) -> usize {
        self.mapping.len()
    }

    /// The contents.
    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: the mapping holds `len` initialised bytes. Safe code writes only through
        // `&mut self`; writers through `as_ptr` answer for excluding this borrow.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }

    /// The contents, to change.
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: as for `as_slice`, and `&mut self` excludes every other borrow.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }
}

/// One layer's cache in host memory. Clones share it.
///
/// The lock is what orders the devices: a GPU's executor holds it from before it submits work on
/// the cache until that work has finished.
#[derive(Debug, Clone)]
pub struct HostCache(Arc<Mutex<HostRegions>>);

impl HostCache {
    /// A cache with no pages.
    pub fn new(shape: CacheShape) -> Self {
        let regions =
            HostRegions { shape, capacity: Capacity::default(), buffers: Default::default() };
        Self(Arc::new(Mutex::new(regions)))
    }

    /// Exclusive access to the memory.
    pub fn lock(&self) -> MutexGuard<'_, HostRegions> {
        // Memory safety does not depend on the bytes, so a panic elsewhere needs no repair.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The memory of a locked [`HostCache`].
#[derive(Debug)]
pub struct HostRegions {
    shape: CacheShape,
    capacity: Capacity,
    buffers: [Option<Arc<HostBuffer>>; 3], // by region
}

impl HostRegions {
    /// Grows to at least `capacity`, one region at a time, keeping the contents.
    pub fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        let capacity = capacity.max(self.capacity);
        for region in Region::ALL {
            let bytes = region.bytes(&self.shape, capacity);
            let old = &*self.regions_mut()[region as usize];
            if bytes > old.len() {
                let mut grown = HostBuffer::new(bytes)?;
                grown.as_mut_slice()[..old.len()].copy_from_slice(old);
                self.buffers[region as usize] = Some(Arc::new(grown));
            }
        }
        self.capacity = capacity;
        Ok(())
    }

    /// The bytes that are allocated.
    pub fn bytes(&self) -> u64 {
        self.buffers.iter().flatten().map(|buffer| buffer.bytes() as u64).sum()
    }

    /// The keys, the values and the slots, each aligned to a page.
    pub fn regions_mut(&mut self) -> [&mut [u8]; 3] {
        self.buffers.each_ref().map(|buffer| match buffer {
            // SAFETY: the three buffers are distinct, and `&mut self` shows that the lock is held
            // and no other slice is out. Holders of `Self::buffer` keep off while they lack it.
            Some(buffer) => unsafe {
                std::slice::from_raw_parts_mut(buffer.as_ptr(), buffer.bytes())
            },
            None => &mut [],
        })
    }

    /// Whole words of one region, checked against its size.
    pub fn slice_mut(&mut self, region: Region, offset: usize, len: usize) -> Result<&mut [u8]> {
        let range = region.check(&self.shape, self.capacity, offset, len)?;
        let [keys, values, slots] = self.regions_mut();
        Ok(match region {
            Region::Keys => &mut keys[range],
            Region::Values => &mut values[range],
            Region::Slots => &mut slots[range],
        })
    }

    /// A region's allocation, for a GPU to import; `None` while it is empty. Growth replaces it.
    ///
    /// # Safety
    ///
    /// The memory may be read or written, by the caller or by its device, only while the caller
    /// holds the cache's lock and no slice of it.
    pub unsafe fn buffer(&self, region: Region) -> Option<&Arc<HostBuffer>> {
        self.buffers[region as usize].as_ref()
    }
}
