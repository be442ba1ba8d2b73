//! Compiled kernels.

use kvern_ops::Result;

use crate::gpu::Gpu;
use crate::shader::{Shader, Slot};

/// The most words in a kernel's `params`: what every Vulkan device offers.
pub(crate) const PARAMETER_WORDS: usize = 32;

pub(crate) struct Kernel {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    /// The storage buffers, by binding number.
    pub slots: Vec<Slot>,
}

impl Kernel {
    pub fn compile(gpu: &Gpu, label: &str, shader: &Shader) -> Result<Self> {
        let (source, slots) = shader.expand(!gpu.traits.is_software);
        let entries: Vec<_> = (0..)
            .zip(&slots)
            .map(|(binding, slot)| wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer {
                    ty: wgpu::BufferBindingType::Storage { read_only: !slot.is_written },
                    has_dynamic_offset: false,
                    min_binding_size: None,
                },
                count: None,
            })
            .collect();

        let (device, action) = (&gpu.device, format_args!("compiling {label}"));
        let label = Some(label);
        gpu.attempt(action, || {
            let source = wgpu::ShaderSource::Wgsl(source.into());
            // SAFETY: every loop ends and no divisor is zero. Indices stay inside their buffers,
            // because `Program` checked the shapes, `Batch::check` checks every token, page and
            // slot before a step, and no kernel takes an index from the contents of a cache.
            // The experts that a router chooses exist whatever its logits are.
            let module = unsafe {
                device.create_shader_module_trusted(
                    wgpu::ShaderModuleDescriptor { label, source },
                    wgpu::ShaderRuntimeChecks::unchecked(),
                )
            };
            let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label,
                entries: &entries,
            });
            let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 4 * PARAMETER_WORDS as u32,
            });
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&pipeline_layout),
                module: &module,
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    // Kernels write their workgroup memory before they read it.
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
            Ok(Self { pipeline, layout, slots })
        })
    }
}
