//! The emulated adapter's device, and the objects that it makes.

use std::fmt;
use std::future::ready;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use wgpu::custom::*;

use super::buffer::Buffer;
use super::commands::{Queue, Recording};
use super::compile::Kernel;
use super::faults;
use crate::gpu::lock;

/// Whom to tell of a kernel that does not compile, or that hangs.
#[derive(Clone, Default)]
pub(super) struct Failure(Arc<Mutex<Option<BoxDeviceLostCallback>>>);

impl Failure {
    pub fn report(&self, fault: String) {
        if let Some(callback) = lock(&self.0).take() {
            callback(wgpu::DeviceLostReason::Unknown, fault);
        }
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Failure")
    }
}

#[derive(Debug)]
pub(super) struct Device {
    features: wgpu::Features,
    failure: Failure,
    /// A text to replace in each kernel, and its replacement.
    planted: Option<[String; 2]>,
}

impl Device {
    pub fn new(features: wgpu::Features) -> Self {
        Self { features, failure: Failure::default(), planted: faults::planted() }
    }

    pub fn new_queue(&self) -> Queue {
        Queue(self.failure.clone())
    }
}

/// A shader module, or the pipeline of its kernel.
#[derive(Debug, Clone)]
pub(super) struct Pipeline(pub Arc<Kernel>);

impl ShaderModuleInterface for Pipeline {
    unused! { fn get_compilation_info() -> Pin<Box<dyn ShaderCompilationInfoFuture>>; }
}

impl ComputePipelineInterface for Pipeline {
    unused! {
        fn get_bind_group_layout(u32) -> DispatchBindGroupLayout;
        fn get_subgroup_size() -> Option<u32>;
    }
}

/// In the order of their bindings.
#[derive(Debug)]
pub(super) struct BindGroup(pub Vec<Buffer>);

impl BindGroupInterface for BindGroup {}

#[derive(Debug)]
struct Layout;

impl BindGroupLayoutInterface for Layout {}
impl PipelineLayoutInterface for Layout {}

impl DeviceInterface for Device {
    fn features(&self) -> wgpu::Features {
        self.features
    }

    unsafe fn create_shader_module_passthrough(
        &self,
        wanted: &wgpu::ShaderModuleDescriptorPassthrough<'_>,
    ) -> DispatchShaderModule {
        let source = wanted.msl.as_deref().expect("Metal takes only its own");
        let source = match &self.planted {
            Some([right, wrong]) => source.replace(right, wrong),
            None => source.to_owned(),
        };
        let threads = wanted.entry_points[0].workgroup_size.0;
        let kernel = Kernel::new(wanted.label.unwrap_or_default(), source, threads);
        DispatchShaderModule::custom(Pipeline(Arc::new(kernel)))
    }

    fn create_compute_pipeline(
        &self,
        wanted: &wgpu::ComputePipelineDescriptor<'_>,
    ) -> DispatchComputePipeline {
        let module = wanted.module.as_custom::<Pipeline>().expect("it is the emulator's");
        DispatchComputePipeline::custom(module.clone())
    }

    fn create_bind_group_layout(
        &self,
        _: &wgpu::BindGroupLayoutDescriptor<'_>,
    ) -> DispatchBindGroupLayout {
        DispatchBindGroupLayout::custom(Layout)
    }

    fn create_pipeline_layout(
        &self,
        _: &wgpu::PipelineLayoutDescriptor<'_>,
    ) -> DispatchPipelineLayout {
        DispatchPipelineLayout::custom(Layout)
    }

    fn create_bind_group(&self, wanted: &wgpu::BindGroupDescriptor<'_>) -> DispatchBindGroup {
        let buffers = wanted.entries.iter().map(|entry| match &entry.resource {
            wgpu::BindingResource::Buffer(binding) => binding.buffer.as_custom().cloned(),
            _ => None,
        });
        let buffers = buffers.collect::<Option<_>>().expect("kernels bind only buffers");
        DispatchBindGroup::custom(BindGroup(buffers))
    }

    fn create_buffer(&self, wanted: &wgpu::BufferDescriptor<'_>) -> DispatchBuffer {
        DispatchBuffer::custom(Buffer::new(wanted))
    }

    fn create_command_encoder(
        &self,
        _: &wgpu::CommandEncoderDescriptor<'_>,
    ) -> DispatchCommandEncoder {
        DispatchCommandEncoder::custom(Recording::default())
    }

    fn set_device_lost_callback(&self, callback: BoxDeviceLostCallback) {
        *lock(&self.failure.0) = Some(callback);
    }

    fn on_uncaptured_error(&self, _: Arc<dyn wgpu::UncapturedErrorHandler>) {}

    fn push_error_scope(&self, _: wgpu::ErrorFilter) -> u32 {
        0
    }

    fn pop_error_scope(&self, _: u32) -> Pin<Box<dyn PopErrorScopeFuture>> {
        Box::pin(ready(None))
    }

    unsafe fn create_pipeline_cache(
        &self,
        _: &wgpu::PipelineCacheDescriptor<'_>,
    ) -> DispatchPipelineCache {
        unimplemented!()
    }

    unsafe fn start_graphics_debugger_capture(&self) {}

    unsafe fn stop_graphics_debugger_capture(&self) {}

    unused! {
        fn limits() -> wgpu::Limits;
        fn is_surface_supported(&DispatchSurface) -> bool;
        fn adapter_info() -> wgpu::AdapterInfo;
        fn queue() -> DispatchQueue;
        fn create_shader_module(wgpu::ShaderModuleDescriptor<'_>, wgpu::ShaderRuntimeChecks) -> DispatchShaderModule;
        fn create_render_pipeline(&wgpu::RenderPipelineDescriptor<'_>) -> DispatchRenderPipeline;
        fn create_mesh_pipeline(&wgpu::MeshPipelineDescriptor<'_>) -> DispatchRenderPipeline;
        fn create_ray_tracing_pipeline(&wgpu::RayTracingPipelineDescriptor<'_>) -> DispatchRayTracingPipeline;
        fn create_texture(&wgpu::TextureDescriptor<'_>) -> DispatchTexture;
        fn create_external_texture(&wgpu::ExternalTextureDescriptor<'_>, &[&wgpu::TextureView]) -> DispatchExternalTexture;
        fn create_blas(&wgpu::CreateBlasDescriptor<'_>, wgpu::BlasGeometrySizeDescriptors) -> (Option<u64>, DispatchBlas);
        fn create_tlas(&wgpu::CreateTlasDescriptor<'_>) -> DispatchTlas;
        fn create_sampler(&wgpu::SamplerDescriptor<'_>) -> DispatchSampler;
        fn create_query_set(&wgpu::QuerySetDescriptor<'_>) -> DispatchQuerySet;
        fn create_render_bundle_encoder(&wgpu::RenderBundleEncoderDescriptor<'_>) -> DispatchRenderBundleEncoder;
        fn poll(wgpu::wgt::PollType<u64>) -> Result<wgpu::PollStatus, wgpu::PollError>;
        fn get_internal_counters() -> wgpu::InternalCounters;
        fn generate_allocator_report() -> Option<wgpu::AllocatorReport>;
        fn destroy();
    }
}
