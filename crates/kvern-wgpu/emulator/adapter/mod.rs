//! For tests: a wgpu adapter that stands for Metal on one of Apple's GPUs. It takes the source that a
//! Mac would get, has clang compile it, and runs it on the CPU. `emulator/run` switches it on.

/// Methods of wgpu's interfaces that kvern never calls.
macro_rules! unused {
    ($(fn $name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&self, $(_: $parameter),*) $(-> $result)? {
            unimplemented!(stringify!($name))
        })*
    };
    ($(mut fn $name:ident($($parameter:ty),*);)*) => {
        $(fn $name(&mut self, $(_: $parameter),*) {
            unimplemented!(stringify!($name))
        })*
    };
}

mod buffer;
mod commands;
mod compile;
mod device;
mod faults;
mod runtime;

use std::future::ready;
use std::path::PathBuf;
use std::pin::Pin;

use wgpu::Features;
use wgpu::custom::{
    AdapterInterface, DispatchDevice, DispatchQueue, DispatchSurface, RequestDeviceFuture,
};

use self::device::Device;
pub use self::faults::{
    command_buffers, lose_command_buffers, plant_fault, pose_as_hardware, set_working_set,
};
use crate::native::{HostPages, vulkan};

/// Where `emulator/run` has built its parts.
fn folder() -> Option<PathBuf> {
    std::env::var_os("KVERN_METAL_EMULATOR").map(PathBuf::from)
}

pub(crate) fn adapter() -> Option<wgpu::Adapter> {
    folder().map(|_| wgpu::Adapter::from_custom(Adapter))
}

pub(crate) fn is_offered(adapter: &wgpu::Adapter) -> bool {
    adapter.as_custom::<Adapter>().is_some() || vulkan::is_offered(adapter)
}

pub(crate) fn memory_bytes(adapter: &wgpu::Adapter) -> Option<u64> {
    match adapter.as_custom::<Adapter>() {
        Some(_) => Some(faults::working_set()),
        None => vulkan::memory_bytes(adapter),
    }
}

/// # Safety
///
/// As for [`vulkan::import`].
pub(crate) unsafe fn import(
    device: &wgpu::Device,
    pages: HostPages,
) -> Result<wgpu::Buffer, String> {
    match device.as_custom::<Device>() {
        Some(_) => Ok(buffer::import(device, pages)),
        // SAFETY: the caller makes the same promises.
        None => unsafe { vulkan::import(device, pages) },
    }
}

#[derive(Debug)]
struct Adapter;

/// As wgpu describes an M1.
impl AdapterInterface for Adapter {
    fn request_device(
        &self,
        wanted: &wgpu::DeviceDescriptor<'_>,
    ) -> Pin<Box<dyn RequestDeviceFuture>> {
        assert!(self.features().contains(wanted.required_features));
        let device = Device::new(wanted.required_features);
        let queue = DispatchQueue::custom(device.new_queue());
        Box::pin(ready(Ok((DispatchDevice::custom(device), queue))))
    }

    fn features(&self) -> Features {
        Features::SUBGROUP
            | Features::IMMEDIATES
            | Features::SHADER_F16
            | Features::EXPERIMENTAL_COOPERATIVE_MATRIX
            | Features::MAPPABLE_PRIMARY_BUFFERS
            | Features::PASSTHROUGH_SHADERS
    }

    fn limits(&self) -> wgpu::Limits {
        wgpu::Limits {
            max_buffer_size: 4 << 30,
            max_storage_buffer_binding_size: 4 << 30,
            max_storage_buffers_per_shader_stage: 29,
            max_immediate_size: 4096,
            max_compute_workgroup_storage_size: 32 << 10,
            max_compute_invocations_per_workgroup: 1024,
            max_compute_workgroup_size_x: 1024,
            ..Default::default()
        }
    }

    fn get_info(&self) -> wgpu::AdapterInfo {
        let mut info = wgpu::AdapterInfo::new(wgpu::DeviceType::Cpu, wgpu::Backend::Metal);
        info.name = format!("Apple's GPU, emulated with {} lanes", runtime::lanes());
        (info.subgroup_min_size, info.subgroup_max_size) = (4, 64);
        if let Some(driver) = faults::driver() {
            (info.device_type, info.driver) = (wgpu::DeviceType::IntegratedGpu, driver);
        }
        info
    }

    fn cooperative_matrix_properties(&self) -> Vec<wgpu::CooperativeMatrixProperties> {
        vec![wgpu::CooperativeMatrixProperties {
            m_size: 8,
            n_size: 8,
            k_size: 8,
            ab_type: wgpu::CooperativeScalarType::F16,
            cr_type: wgpu::CooperativeScalarType::F32,
            saturating_accumulation: false,
        }]
    }

    unused! {
        fn is_surface_supported(&DispatchSurface) -> bool;
        fn downlevel_capabilities() -> wgpu::DownlevelCapabilities;
        fn get_texture_format_features(wgpu::TextureFormat) -> wgpu::TextureFormatFeatures;
        fn get_presentation_timestamp() -> wgpu::PresentationTimestamp;
        fn ray_tracing_invocation_reorder_mode() -> wgpu::wgt::RayTracingInvocationReorderMode;
    }
}
