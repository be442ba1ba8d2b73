//! Host memory through `VK_EXT_external_memory_host`. DX12 adapters offer none of this.

use ash::{ext::external_memory_host, khr, vk};
use wgpu::hal::api::Vulkan;

use super::{HostPages, descriptor};

const HANDLE: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// An instance with no ties to a window system. With them, Mesa's device-selection layer looks for
/// a display, and prints an error where there is none.
pub(crate) fn headless_instance(flags: wgpu::InstanceFlags) -> Option<wgpu::Instance> {
    let descriptor = wgpu::hal::InstanceDescriptor {
        name: "kvern",
        flags,
        memory_budget_thresholds: Default::default(),
        backend_options: Default::default(),
        telemetry: None,
        display: None,
    };
    let displays = [khr::wayland_surface::NAME, khr::xcb_surface::NAME, khr::xlib_surface::NAME];
    // SAFETY: wgpu forbids taking away what it relies on. It asks for these three only where the
    // driver has them, and uses them only to make surfaces, of which there are none.
    unsafe {
        let native = wgpu::hal::vulkan::Instance::init_with_callback(
            &descriptor,
            Some(Box::new(move |create| create.extensions.retain(|name| !displays.contains(name)))),
        );
        Some(wgpu::Instance::from_hal::<Vulkan>(native.ok()?))
    }
}

pub(crate) fn is_offered(adapter: &wgpu::Adapter) -> bool {
    // SAFETY: the handle is only read.
    unsafe { adapter.as_hal::<Vulkan>() }.is_some_and(|adapter| {
        adapter.physical_device_capabilities().supports_extension(external_memory_host::NAME)
    })
}

/// The size of the largest heap that is local to the device.
pub(crate) fn memory_bytes(adapter: &wgpu::Adapter) -> Option<u64> {
    // SAFETY: the handles are only read, and the physical device is the instance's own.
    let memory = unsafe {
        let adapter = adapter.as_hal::<Vulkan>()?;
        let instance = adapter.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties(adapter.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter();
    let local = heaps.filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    local.map(|heap| heap.size).max()
}

/// Only iOS sets a process such a limit.
pub(crate) fn process_bytes_left() -> Option<u64> {
    None
}

/// These drivers state their own versions.
pub(crate) fn system_version() -> String {
    String::new()
}

/// Opens a device, with the extension where it is offered.
pub(crate) fn open(
    adapter: &wgpu::Adapter,
    wanted: &wgpu::DeviceDescriptor<'_>,
) -> Result<(wgpu::Device, wgpu::Queue), String> {
    // SAFETY: the handle is only used to open a device, which goes straight back to wgpu.
    let native = unsafe { adapter.as_hal::<Vulkan>() }.filter(|_| is_offered(adapter));
    let opened = match native {
        // SAFETY: the features and limits are the adapter's own, the callback adds one supported
        // extension, and the device is wrapped by the adapter and descriptor that made it.
        Some(native) => unsafe {
            let device = native.open_with_callback(
                wanted.required_features,
                &wanted.required_limits,
                &wanted.memory_hints,
                Some(Box::new(|create| create.extensions.push(external_memory_host::NAME))),
            );
            adapter.create_device_from_hal(device.map_err(|error| error.to_string())?, wanted)
        },
        None => pollster::block_on(adapter.request_device(wanted)),
    };
    opened.map_err(|error| error.to_string())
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
    // SAFETY: the handle is used to make objects, and is never destroyed here.
    let native = unsafe { device.as_hal::<Vulkan>() }
        .filter(|native| native.enabled_device_extensions().contains(&external_memory_host::NAME))
        .ok_or("the device lacks VK_EXT_external_memory_host")?;
    let raw = native.raw_device().clone();

    let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HANDLE);
    let create = vk::BufferCreateInfo::default()
        .size(pages.len as u64)
        .usage(vk::BufferUsageFlags::STORAGE_BUFFER)
        .push_next(&mut external);
    // SAFETY: the description is complete, and the extension is enabled.
    let buffer = unsafe { raw.create_buffer(&create, None) }.map_err(|error| error.to_string())?;
    // SAFETY: the buffer is new and as large as the pages, which the caller vouches for.
    let memory = unsafe { bind(&native, buffer, &pages) }.map_err(|error| {
        // SAFETY: nothing else has seen the buffer.
        unsafe { raw.destroy_buffer(buffer, None) };
        error.to_string()
    })?;

    let owner = pages.owner;
    let release = Box::new(move || {
        // SAFETY: wgpu calls this once, when no submission uses the buffer, and before it
        // destroys the device, which each of its buffers keeps alive.
        unsafe {
            raw.destroy_buffer(buffer, None);
            raw.free_memory(memory, None);
        }
        drop(owner);
    });
    // SAFETY: the buffer is this device's, matches the descriptor, is backed by initialised
    // memory, and lives until `release` runs.
    Ok(unsafe {
        let buffer = wgpu::hal::vulkan::Buffer::from_raw_externally_owned(buffer, release);
        device.create_buffer_from_hal::<Vulkan>(buffer, &descriptor(pages.len))
    })
}

/// Imports the pages as coherent memory, and binds a buffer to it.
///
/// # Safety
///
/// `buffer` must be an unbound buffer of this device for external host memory, as large as the
/// pages, which must outlive the result.
unsafe fn bind(
    native: &wgpu::hal::vulkan::Device,
    buffer: vk::Buffer,
    pages: &HostPages,
) -> Result<vk::DeviceMemory, vk::Result> {
    let (instance, raw) = (native.shared_instance().raw_instance(), native.raw_device());
    let (physical, start) = (native.raw_physical_device(), pages.start.as_ptr().cast());

    let mut host = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut host);
    // SAFETY: the extension that defines the chained structure is supported.
    unsafe { instance.get_physical_device_properties2(physical, &mut properties) };
    let extent = (pages.start.addr().get() | pages.len) as u64;
    if !extent.is_multiple_of(host.min_imported_host_pointer_alignment) {
        return Err(vk::Result::ERROR_INVALID_EXTERNAL_HANDLE);
    }

    let mut pointer = vk::MemoryHostPointerPropertiesEXT::default();
    let extension = external_memory_host::Device::new(instance, raw);
    // SAFETY: the extension is enabled, the pointer is mapped and aligned as the driver asks, and
    // the other two calls only read valid handles.
    let (needs, types) = unsafe {
        let query = extension.fp().get_memory_host_pointer_properties_ext;
        query(raw.handle(), HANDLE, start, &mut pointer).result()?;
        (
            raw.get_buffer_memory_requirements(buffer),
            instance.get_physical_device_memory_properties(physical),
        )
    };
    let allowed = pointer.memory_type_bits & needs.memory_type_bits;
    let index = (0..).zip(types.memory_types_as_slice()).find(|(index, ty)| {
        allowed >> index & 1 == 1
            && ty.property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT)
    });
    let Some((index, _)) = index.filter(|_| needs.size <= pages.len as u64) else {
        return Err(vk::Result::ERROR_INVALID_EXTERNAL_HANDLE);
    };

    let mut source =
        vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HANDLE).host_pointer(start);
    let allocate = vk::MemoryAllocateInfo::default()
        .allocation_size(pages.len as u64)
        .memory_type_index(index)
        .push_next(&mut source);
    // SAFETY: the type suits both the pointer and the buffer, the size covers the buffer, and
    // memory that could not be bound is freed before anything uses it.
    unsafe {
        let memory = raw.allocate_memory(&allocate, None)?;
        raw.bind_buffer_memory(buffer, memory, 0).inspect_err(|_| raw.free_memory(memory, None))?;
        Ok(memory)
    }
}
