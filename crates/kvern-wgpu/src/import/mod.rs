//! What wgpu leaves to the native APIs: using host memory in place, and the size of a device.

#[cfg(target_vendor = "apple")]
mod metal;
#[cfg(not(target_vendor = "apple"))]
pub(crate) mod vulkan;

use std::ptr::NonNull;

#[cfg(target_vendor = "apple")]
pub(crate) use metal::{import, is_offered, memory_bytes, open};
#[cfg(not(target_vendor = "apple"))]
pub(crate) use vulkan::{import, is_offered, memory_bytes, open};

/// The size of the operating system's pages, on which imported memory starts and ends. A Vulkan
/// driver that wants more refuses the import.
pub(crate) const PAGE_BYTES: usize =
    if cfg!(all(target_vendor = "apple", target_arch = "aarch64")) { 16384 } else { 4096 };

/// Whole pages of host memory.
pub(crate) struct HostPages {
    pub start: NonNull<u8>,
    pub len: usize,
    /// Keeps the pages mapped. It is dropped once the device has let go of them.
    pub owner: Box<dyn Send + Sync>,
}

fn descriptor(len: usize) -> wgpu::BufferDescriptor<'static> {
    wgpu::BufferDescriptor {
        label: Some("host memory"),
        size: len as u64,
        usage: wgpu::BufferUsages::STORAGE,
        mapped_at_creation: false,
    }
}
