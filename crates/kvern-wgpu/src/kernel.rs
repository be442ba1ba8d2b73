//! Compiled kernels.

use kvern_ops::Result;

use crate::shader::{Shader, Slot};
use crate::traits::Traits;

/// The most words in a kernel's `params`: what every Vulkan device offers.
pub(crate) const PARAMETER_WORDS: usize = 32;

pub(crate) struct Kernel {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
    /// The storage buffers, by binding number.
    pub slots: Vec<Slot>,
}

impl Kernel {
    /// wgpu reports its own errors apart, so the caller must catch those.
    pub fn compile(
        device: &wgpu::Device,
        traits: Traits,
        label: &str,
        shader: &Shader,
    ) -> Result<Self> {
        let (source, slots) = shader.expand(!traits.is_software);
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

        // SAFETY: every loop ends and no divisor is zero. Indices stay inside their buffers,
        // because `Program` checked the shapes, `Batch::check` checks every token, page and
        // slot before a step, and no kernel takes an index from the contents of a cache.
        // The experts that a router chooses exist whatever its logits are.
        let (module, entry_point) = unsafe { module(device, label, source, shader.threads()) }?;
        let label = Some(label);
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
            entry_point: Some(entry_point),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                // Kernels write their workgroup memory before they read it.
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Ok(Self { pipeline, layout, slots })
    }

    /// `buffers` are one for each slot.
    pub fn bind<'a>(
        &self,
        device: &wgpu::Device,
        label: &str,
        buffers: impl IntoIterator<Item = &'a wgpu::Buffer>,
    ) -> wgpu::BindGroup {
        let entries = (0..).zip(buffers).map(|(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: buffer.as_entire_binding(),
        });
        device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(label),
            layout: &self.layout,
            entries: &Vec::from_iter(entries),
        })
    }

    pub fn dispatch(
        &self,
        pass: &mut wgpu::ComputePass<'_>,
        buffers: &wgpu::BindGroup,
        params: &[u8],
        [x, y, z]: [u32; 3],
    ) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, buffers, &[]);
        pass.set_immediates(0, params);
        pass.dispatch_workgroups(x, y, z);
    }
}

/// A module with no checks at run time, and the name of its kernel.
///
/// # Safety
///
/// The kernel must end, divide by no zero, and keep inside its buffers.
#[cfg_attr(not(any(target_vendor = "apple", feature = "metal-emulator")), expect(unused_variables))]
unsafe fn module(
    device: &wgpu::Device,
    label: &str,
    wgsl: String,
    threads: usize,
) -> Result<(wgpu::ShaderModule, &'static str)> {
    let label = Some(label);
    #[cfg(any(target_vendor = "apple", feature = "metal-emulator"))]
    if device.features().contains(wgpu::Features::PASSTHROUGH_SHADERS) {
        use crate::msl::{ENTRY_POINT, translate};
        let source = translate(&wgsl).map_err(kvern_ops::Error::Device)?;
        let entry_point = wgpu::PassthroughShaderEntryPoint {
            name: ENTRY_POINT.into(),
            workgroup_size: (threads as u32, 1, 1),
        };
        let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
            label,
            entry_points: vec![entry_point].into(),
            msl: Some(source.into()),
            ..Default::default()
        };
        // SAFETY: naga has validated the kernel, its slots are those that wgpu gives our layout, and
        // the caller vouches for the rest.
        return Ok((unsafe { device.create_shader_module_passthrough(descriptor) }, ENTRY_POINT));
    }
    let source = wgpu::ShaderSource::Wgsl(wgsl.into());
    let (descriptor, checks) =
        (wgpu::ShaderModuleDescriptor { label, source }, wgpu::ShaderRuntimeChecks::unchecked());
    // SAFETY: the caller vouches for what the checks would enforce.
    Ok((unsafe { device.create_shader_module_trusted(descriptor, checks) }, "main"))
}
