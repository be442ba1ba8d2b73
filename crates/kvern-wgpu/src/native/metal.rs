//! Host memory as a no-copy `MTLBuffer`.

use std::ffi::c_void;
use std::ptr::NonNull;

use block2::RcBlock;
use objc2_foundation::NSProcessInfo;
use objc2_metal::{MTLDevice, MTLResourceOptions};
use wgpu::hal::api::Metal;

use super::{HostPages, descriptor};

pub(crate) fn is_offered(adapter: &wgpu::Adapter) -> bool {
    adapter.get_info().backend == wgpu::Backend::Metal
}

/// The memory that Metal can keep resident without slowing down.
pub(crate) fn memory_bytes(adapter: &wgpu::Adapter) -> Option<u64> {
    // SAFETY: the handle is only read.
    let native = unsafe { adapter.as_hal::<Metal>() }?;
    Some(native.raw_device().recommendedMaxWorkingSetSize())
}

/// Metal's compiler and drivers come with the system.
pub(crate) fn system_version() -> String {
    NSProcessInfo::processInfo().operatingSystemVersionString().to_string()
}

/// What iOS lets this process take before it ends it. Mapped files do not count against that.
pub(crate) fn process_bytes_left() -> Option<u64> {
    #[cfg(target_os = "ios")]
    {
        unsafe extern "C" {
            safe fn os_proc_available_memory() -> usize;
        }
        // It gives 0 to a process that has no limit, as in the simulator.
        Some(os_proc_available_memory() as u64).filter(|&bytes| bytes > 0)
    }
    #[cfg(not(target_os = "ios"))]
    None
}

pub(crate) fn open(
    adapter: &wgpu::Adapter,
    wanted: &wgpu::DeviceDescriptor<'_>,
) -> Result<(wgpu::Device, wgpu::Queue), String> {
    pollster::block_on(adapter.request_device(wanted)).map_err(|error| error.to_string())
}

/// A buffer over host memory.
///
/// # Safety
///
/// The pages must stay mapped while their owner lives. wgpu sees no access by the CPU, so the
/// caller must keep that apart from the device's.
pub(crate) unsafe fn import(
    device: &wgpu::Device,
    pages: HostPages,
) -> Result<wgpu::Buffer, String> {
    // SAFETY: the handle is used to make a buffer, and is never destroyed here.
    let native = unsafe { device.as_hal::<Metal>() }.ok_or("the device is not Metal's")?;
    let HostPages { start, len, owner } = pages;
    // Metal holds this block for as long as the buffer lives, and the block holds the owner.
    let keep = RcBlock::new(move |_: NonNull<c_void>, _: usize| {
        let _held = &owner;
    });
    // SAFETY: the range is whole pages of one mapping, which outlives the buffer. The block may
    // run and be dropped on any thread, as its owner is `Send` and `Sync`.
    let buffer = unsafe {
        native.raw_device().newBufferWithBytesNoCopy_length_options_deallocator(
            start.cast(),
            len,
            MTLResourceOptions::StorageModeShared,
            Some(&keep),
        )
    };
    let buffer = buffer.ok_or("Metal refused the memory")?;
    // SAFETY: the buffer is this device's, matches the descriptor, and is initialised.
    Ok(unsafe {
        let buffer = wgpu::hal::metal::Device::buffer_from_raw(buffer);
        device.create_buffer_from_hal::<Metal>(buffer, &descriptor(len))
    })
}
