//! The emulated adapter's buffers.

use std::cell::RefCell;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use wgpu::WriteOnly;
use wgpu::custom::{
    BufferInterface, BufferMapCallback, BufferMappedRangeInterface, DispatchBuffer,
    DispatchBufferMappedRange,
};

use super::runtime::Guarded;
use crate::native::{HostPages, descriptor};

thread_local! {
    /// wgpu cannot be handed a buffer of ours, so the next that it asks for takes these pages.
    static IMPORTED: RefCell<Option<HostPages>> = const { RefCell::new(None) };
}

pub(super) fn import(device: &wgpu::Device, pages: HostPages) -> wgpu::Buffer {
    let descriptor = descriptor(pages.len);
    IMPORTED.set(Some(pages));
    device.create_buffer(&descriptor)
}

/// A whole buffer, or a range of one.
#[derive(Clone)]
pub(super) struct Buffer {
    pub bytes: NonNull<[u8]>,
    usage: wgpu::BufferUsages,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: as with a device's memory, its users keep their accesses apart.
unsafe impl Send for Buffer {}
// SAFETY: the same.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn new(wanted: &wgpu::BufferDescriptor<'_>) -> Self {
        let (start, owner) = match IMPORTED.take() {
            Some(pages) => (pages.start, pages.owner.into()),
            None => {
                let memory = Guarded::new(wanted.size as usize);
                (memory.start, Arc::new(memory) as Arc<dyn Send + Sync>)
            }
        };
        let bytes = NonNull::slice_from_raw_parts(start, wanted.size as usize);
        Self { bytes, usage: wanted.usage, _owner: owner }
    }

    pub fn of(buffer: &DispatchBuffer) -> &Self {
        buffer.as_custom().expect("it is the emulator's")
    }

    pub fn range(&self, range: Range<u64>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.size(),
            "{range:?} is outside {self:?}"
        );
        // SAFETY: the range lies inside.
        let start = unsafe { self.bytes.cast::<u8>().add(range.start as usize) };
        let bytes = NonNull::slice_from_raw_parts(start, (range.end - range.start) as usize);
        Self { bytes, ..self.clone() }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a buffer of {} bytes", self.bytes.len())
    }
}

/// Work is done as it is submitted, so a buffer can always be mapped at once.
impl BufferInterface for Buffer {
    fn map_async(&self, _: wgpu::MapMode, _: Range<u64>, callback: BufferMapCallback) {
        callback(Ok(()));
    }

    fn get_mapped_range(
        &self,
        range: Range<u64>,
    ) -> Result<DispatchBufferMappedRange, wgpu::MapRangeError> {
        Ok(DispatchBufferMappedRange::custom(self.range(range)))
    }

    fn unmap(&self) {}

    fn destroy(&self) {}

    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn usage(&self) -> wgpu::BufferUsages {
        self.usage
    }
}

impl BufferMappedRangeInterface for Buffer {
    unsafe fn read_slice(&self) -> &[u8] {
        // SAFETY: the owner keeps the bytes, and wgpu lets nothing write a range that is mapped.
        unsafe { self.bytes.as_ref() }
    }

    unsafe fn write_slice(&mut self) -> WriteOnly<'_, [u8]> {
        // SAFETY: the owner keeps the bytes, and wgpu gives out one view of a range at a time.
        unsafe { WriteOnly::new(self.bytes) }
    }
}
