//! Finding adapters, and naming them.

use kvern_ops::{DeviceInfo, DeviceKind};

use crate::native;

/// Every adapter with its description, best first.
pub(crate) fn enumerate() -> Vec<(wgpu::Adapter, DeviceInfo)> {
    let apis = [
        (wgpu::Backends::METAL, "Metal"),
        (wgpu::Backends::VULKAN, "Vulkan"),
        (wgpu::Backends::DX12, "DX12"),
    ];
    let mut found = Vec::new();
    for (api, prefix) in apis {
        let mut adapters = of_api(api);
        adapters.sort_by_key(rank);
        for (index, adapter) in adapters.into_iter().enumerate() {
            let facts = adapter.get_info();
            let kind = match facts.device_type {
                wgpu::DeviceType::IntegratedGpu => DeviceKind::IntegratedGpu,
                wgpu::DeviceType::Cpu => DeviceKind::SoftwareGpu,
                _ => DeviceKind::DiscreteGpu,
            };
            let mut info = DeviceInfo::new(format!("{prefix}{index}"), facts.name, kind);
            info.memory_bytes = native::memory_bytes(&adapter);
            info.shares_host_memory = native::is_offered(&adapter);
            found.push((adapter, info));
        }
    }
    found.sort_by_key(|(adapter, _)| rank(adapter));
    found
}

fn of_api(api: wgpu::Backends) -> Vec<wgpu::Adapter> {
    #[cfg(all(not(target_vendor = "apple"), feature = "metal-emulator"))]
    if let Some(emulated) = crate::emulator::adapter() {
        return Vec::from_iter((api == wgpu::Backends::METAL).then_some(emulated));
    }
    let adapters =
        instance(api).map(|instance| pollster::block_on(instance.enumerate_adapters(api)));
    adapters.unwrap_or_default()
}

/// `None` for an API that this platform lacks.
fn instance(api: wgpu::Backends) -> Option<wgpu::Instance> {
    // A debug build would otherwise load validation layers, and change its shaders.
    let flags = wgpu::InstanceFlags::empty().with_env();
    #[cfg(not(target_vendor = "apple"))]
    if api == wgpu::Backends::VULKAN {
        return native::vulkan::headless_instance(flags);
    }
    let defaults = wgpu::InstanceDescriptor::new_without_display_handle();
    (wgpu::Instance::enabled_backend_features().contains(api))
        .then(|| wgpu::Instance::new(wgpu::InstanceDescriptor { backends: api, flags, ..defaults }))
}

fn rank(adapter: &wgpu::Adapter) -> u8 {
    match adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => 0,
        wgpu::DeviceType::IntegratedGpu => 1,
        wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => 2,
        wgpu::DeviceType::Cpu => 3,
    }
}

/// The GPUs of this machine, best first. Empty where there is no driver.
pub fn adapters() -> Vec<DeviceInfo> {
    enumerate().into_iter().map(|(_, info)| info).collect()
}
