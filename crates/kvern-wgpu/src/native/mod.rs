//! What wgpu leaves to the native APIs: using host memory in place, keeping weights wired, and the
//! size of a device.

#[cfg(target_vendor = "apple")]
mod metal;
#[cfg(target_os = "macos")]
mod residency;
#[cfg(not(target_vendor = "apple"))]
pub(crate) mod vulkan;

use std::ptr::NonNull;

#[cfg(target_vendor = "apple")]
pub(crate) use metal::{
    import, is_offered, memory_bytes, open, process_bytes_left, system_version,
};
#[cfg(target_os = "macos")]
pub(crate) use residency::Residency;
#[cfg(all(not(target_vendor = "apple"), not(feature = "metal-emulator")))]
pub(crate) use vulkan::{import, is_offered, memory_bytes};
#[cfg(not(target_vendor = "apple"))]
pub(crate) use vulkan::{open, process_bytes_left, system_version};

#[cfg(all(not(target_vendor = "apple"), feature = "metal-emulator"))]
pub(crate) use crate::emulator::{import, is_offered, memory_bytes};

/// Only macOS lets go of an idle GPU's memory.
#[cfg(not(target_os = "macos"))]
pub(crate) enum Residency {}

#[cfg(not(target_os = "macos"))]
impl Residency {
    pub fn of<'a>(_: &wgpu::Device, _: impl Iterator<Item = &'a wgpu::Buffer>) -> Option<Self> {
        None
    }

    pub fn note_use(&self) {}
}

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

pub(crate) fn descriptor(len: usize) -> wgpu::BufferDescriptor<'static> {
    wgpu::BufferDescriptor {
        label: Some("host memory"),
        size: len as u64,
        usage: wgpu::BufferUsages::STORAGE,
        mapped_at_creation: false,
    }
}
