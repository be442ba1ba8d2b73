//! Memory on the card, and host memory that the card can reach.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys;
use kvern_ops::{Error, HostBuffer, Result};

use super::Context;

/// Memory on the card. Whoever drops it must first have waited for the work that uses it.
#[derive(Debug)]
pub(crate) struct Allocation {
    context: Arc<Context>,
    address: u64,
    bytes: usize,
}

impl Allocation {
    /// Its contents are unspecified. `what` names it in an error.
    pub fn new(context: &Arc<Context>, what: &str, bytes: usize) -> Result<Self> {
        // SAFETY: it writes one address.
        let address = unsafe {
            context.fetch("to allocate", |address| sys::cuMemAlloc_v2(address, bytes.max(1)))
        };
        match address {
            Ok(address) => Ok(Self { context: Arc::clone(context), address, bytes }),
            Err(Error::OutOfMemory(_)) => Err(Error::OutOfMemory(format!(
                "{} has {} MiB free, and no room for {what} of {} MiB",
                context.card.info.name,
                context.free_bytes()? >> 20,
                bytes.div_ceil(1 << 20)
            ))),
            Err(error) => Err(error),
        }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The address of `len` bytes from `offset`. Panics unless they lie inside.
    pub(super) fn range(&self, offset: usize, len: usize) -> u64 {
        assert!(offset <= self.bytes && len <= self.bytes - offset);
        self.address + offset as u64
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from `cuMemAlloc`, and is freed once.
        self.context.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Ranges of one length that lie evenly spaced in an allocation, which the card moves in one copy.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rows<'a> {
    memory: &'a Allocation,
    offset: usize,
    pub(super) len: usize,
    /// From the start of one to that of the next.
    pitch: usize,
    count: usize,
}

impl<'a> Rows<'a> {
    /// Every card takes a pitch up to this.
    const MOST_PITCH: usize = 1 << 20;

    pub fn one(memory: &'a Allocation, offset: usize, len: usize) -> Self {
        Self { memory, offset, len, pitch: len, count: 1 }
    }

    /// Takes in a single row if it can be the next, and says whether it did.
    pub fn join(&mut self, next: &Self) -> bool {
        let pitch = match self.count {
            1 => next.offset.saturating_sub(self.offset),
            _ => self.pitch,
        };
        let follows = std::ptr::eq(self.memory, next.memory)
            && next.len == self.len
            && (self.len..=Self::MOST_PITCH).contains(&pitch)
            && next.offset == self.offset + self.count * pitch;
        if follows {
            self.pitch = pitch;
            self.count += 1;
        }
        follows
    }

    /// Without the gaps.
    pub fn bytes(&self) -> usize {
        self.count * self.len
    }

    /// A copy with these rows at both ends, of which the caller replaces one. Panics unless they lie
    /// inside their allocation.
    pub(super) fn onto_themselves(&self) -> sys::CUDA_MEMCPY2D {
        let address = self.memory.range(self.offset, (self.count - 1) * self.pitch + self.len);
        sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: std::ptr::null(),
            srcDevice: address,
            srcArray: std::ptr::null_mut(),
            srcPitch: self.pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: std::ptr::null_mut(),
            dstDevice: address,
            dstArray: std::ptr::null_mut(),
            dstPitch: self.pitch,
            WidthInBytes: self.len,
            Height: self.count,
        }
    }
}

/// Host memory that the card copies to and from at full speed, and that kernels can use in place.
#[derive(Debug)]
pub(crate) struct Pinned {
    context: Arc<Context>,
    pub(super) start: *mut u8,
    bytes: usize,
}

// SAFETY: it is plain memory that this value owns.
unsafe impl Send for Pinned {}

impl Pinned {
    /// The size for staging copies.
    pub const BYTES: usize = 2 << 20;

    /// It starts as zeros.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: it writes one pointer, to so many bytes.
        unsafe {
            let allocate = |start| sys::cuMemHostAlloc(start, bytes.max(1), flags);
            let start: *mut u8 = context.fetch("to pin host memory", allocate)?.cast();
            start.write_bytes(0, bytes);
            Ok(Self { context: Arc::clone(context), start, bytes })
        }
    }

    /// Where kernels find it.
    pub fn address(&self) -> Result<u64> {
        // SAFETY: it writes one address.
        unsafe {
            self.context.fetch("to share host memory", |address| {
                sys::cuMemHostGetDevicePointer_v2(address, self.start.cast(), 0)
            })
        }
    }

    /// The start of some of its bytes. Panics unless they lie inside.
    pub(super) fn range(&self, bytes: &Range<usize>) -> *mut u8 {
        assert!(bytes.start <= bytes.end && bytes.end <= self.bytes);
        self.start.wrapping_add(bytes.start)
    }

    /// # Safety
    ///
    /// No copy or kernel that uses it may be queued or running while the slice lives.
    pub unsafe fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are ours and initialised, and the caller keeps the card from them.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `cuMemHostAlloc`, and every copy to it has been waited for.
        self.context.release(|| unsafe { sys::cuMemFreeHost(self.start.cast()) });
    }
}

/// A host buffer that kernels can use in place. There must be at most one for a buffer.
#[derive(Debug)]
pub(crate) struct Mapping {
    context: Arc<Context>,
    pub buffer: Arc<HostBuffer>,
    address: u64,
}

impl Mapping {
    pub fn new(context: &Arc<Context>, buffer: &Arc<HostBuffer>) -> Result<Self> {
        const DOING: &str = "to share host memory";
        let (start, flags) = (buffer.as_ptr().cast(), sys::CU_MEMHOSTREGISTER_DEVICEMAP);
        // SAFETY: the buffer is whole pages, which the clone below keeps mapped.
        context.call(DOING, || unsafe {
            sys::cuMemHostRegister_v2(start, buffer.padded_bytes(), flags)
        })?;
        let mut mapping =
            Self { context: Arc::clone(context), buffer: Arc::clone(buffer), address: 0 };
        // SAFETY: it writes one address.
        mapping.address = unsafe {
            context.fetch(DOING, |address| sys::cuMemHostGetDevicePointer_v2(address, start, 0))?
        };
        Ok(mapping)
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the buffer is registered, and work on it is waited for under its cache's lock.
        self.context.release(|| unsafe { sys::cuMemHostUnregister(self.buffer.as_ptr().cast()) });
    }
}
