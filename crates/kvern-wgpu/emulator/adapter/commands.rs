//! Recording commands, and running them. As wgpu does on Metal, each pass gets a command buffer, and
//! so does each run of copies between passes.

use std::sync::{Arc, Mutex};

use wgpu::custom::*;
use wgpu::wgt::{BufferTransition, TextureTransition};

use super::buffer::Buffer;
use super::compile::Kernel;
use super::device::{BindGroup, Failure, Pipeline};
use super::{faults, runtime};
use crate::gpu::lock;

#[derive(Debug)]
enum Command {
    Copy { from: Buffer, to: Buffer },
    Dispatch { kernel: Arc<Kernel>, immediates: [u32; 32], buffers: Vec<Buffer>, groups: [u32; 3] },
}

impl Command {
    fn run(&mut self) -> Result<(), String> {
        match self {
            Self::Copy { from, to } => {
                // SAFETY: both ranges have been checked, and are of one length.
                unsafe { to.bytes.cast::<u8>().copy_from(from.bytes.cast(), from.bytes.len()) };
                Ok(())
            }
            Self::Dispatch { kernel, immediates, buffers, groups } => {
                let mut slots = vec![immediates.as_mut_ptr().cast::<u8>()];
                slots.extend(buffers.iter().map(|buffer| buffer.bytes.as_ptr().cast::<u8>()));
                let ran = kernel.entry().and_then(|entry| {
                    // SAFETY: the slots are those that wgpu would bind. That the kernel keeps inside
                    // them is what is being tested, and a guard page ends the process if it does not.
                    unsafe { runtime::dispatch(entry, &slots, *groups, kernel.threads) }
                });
                ran.map_err(|fault| format!("{}: {fault}", kernel.label))
            }
        }
    }
}

/// An encoder, and what it finishes as.
#[derive(Debug, Clone, Default)]
pub(super) struct Recording(Arc<Mutex<Vec<Vec<Command>>>>);

impl Recording {
    fn push(&self, command: Command) {
        let mut command_buffers = lock(&self.0);
        match command_buffers.last_mut() {
            Some(last) => last.push(command),
            None => command_buffers.push(vec![command]),
        }
    }

    fn end_command_buffer(&self) {
        lock(&self.0).push(Vec::new());
    }
}

impl CommandBufferInterface for Recording {}

impl CommandEncoderInterface for Recording {
    fn copy_buffer_to_buffer(
        &self,
        source: &DispatchBuffer,
        from: u64,
        target: &DispatchBuffer,
        to: u64,
        size: Option<u64>,
    ) {
        let size = size.expect("kvern gives one");
        self.push(Command::Copy {
            from: Buffer::of(source).range(from..from + size),
            to: Buffer::of(target).range(to..to + size),
        });
    }

    fn begin_compute_pass(&self, _: &wgpu::ComputePassDescriptor<'_>) -> DispatchComputePass {
        self.end_command_buffer();
        let (kernel, immediates, buffers) = Default::default();
        DispatchComputePass::custom(Pass { recording: self.clone(), kernel, immediates, buffers })
    }

    fn finish(&mut self) -> DispatchCommandBuffer {
        DispatchCommandBuffer::custom(self.clone())
    }

    fn transition_resources<'a>(
        &mut self,
        _: &mut dyn Iterator<Item = BufferTransition<&'a DispatchBuffer>>,
        _: &mut dyn Iterator<Item = TextureTransition<&'a DispatchTexture>>,
    ) {
    }

    fn mark_acceleration_structures_built<'a>(
        &self,
        _: &mut dyn Iterator<Item = &'a wgpu::Blas>,
        _: &mut dyn Iterator<Item = &'a wgpu::Tlas>,
    ) {
        unimplemented!()
    }

    fn build_acceleration_structures<'a>(
        &self,
        _: &mut dyn Iterator<Item = &'a wgpu::BlasBuildEntry<'a>>,
        _: &mut dyn Iterator<Item = &'a wgpu::Tlas>,
    ) {
        unimplemented!()
    }

    unused! {
        fn copy_buffer_to_texture(wgpu::TexelCopyBufferInfo<'_>, wgpu::TexelCopyTextureInfo<'_>, wgpu::Extent3d);
        fn copy_texture_to_buffer(wgpu::TexelCopyTextureInfo<'_>, wgpu::TexelCopyBufferInfo<'_>, wgpu::Extent3d);
        fn copy_texture_to_texture(wgpu::TexelCopyTextureInfo<'_>, wgpu::TexelCopyTextureInfo<'_>, wgpu::Extent3d);
        fn begin_render_pass(&wgpu::RenderPassDescriptor<'_>) -> DispatchRenderPass;
        fn begin_ray_tracing_pass(&wgpu::RayTracingPassDescriptor<'_>) -> DispatchRayTracingPass;
        fn clear_texture(&DispatchTexture, &wgpu::ImageSubresourceRange);
        fn clear_buffer(&DispatchBuffer, u64, Option<u64>);
        fn insert_debug_marker(&str);
        fn push_debug_group(&str);
        fn pop_debug_group();
        fn write_timestamp(&DispatchQuerySet, u32);
        fn resolve_query_set(&DispatchQuerySet, u32, u32, &DispatchBuffer, u64);
    }
}

#[derive(Debug)]
struct Pass {
    recording: Recording,
    kernel: Option<Arc<Kernel>>,
    immediates: [u32; 32],
    buffers: Vec<Buffer>,
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.recording.end_command_buffer();
    }
}

impl ComputePassInterface for Pass {
    fn set_pipeline(&mut self, pipeline: &DispatchComputePipeline) {
        self.kernel = pipeline.as_custom().map(|Pipeline(kernel)| Arc::clone(kernel));
    }

    fn set_bind_group(&mut self, _: u32, group: Option<&DispatchBindGroup>, _: &[u32]) {
        let BindGroup(buffers) = group.and_then(|it| it.as_custom()).expect("it is the emulator's");
        self.buffers.clone_from(buffers);
    }

    fn set_immediates(&mut self, offset: u32, data: &[u8]) {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.immediates);
        bytes[offset as usize..][..data.len()].copy_from_slice(data);
    }

    fn dispatch_workgroups(&mut self, x: u32, y: u32, z: u32) {
        assert!(x.max(y).max(z) <= 65_535, "wgpu would refuse {x} x {y} x {z} workgroups");
        self.recording.push(Command::Dispatch {
            kernel: self.kernel.clone().expect("a pipeline is set"),
            immediates: self.immediates,
            buffers: self.buffers.clone(),
            groups: [x, y, z],
        });
    }

    fn transition_resources<'a>(
        &mut self,
        _: &mut dyn Iterator<Item = BufferTransition<&'a DispatchBuffer>>,
        _: &mut dyn Iterator<Item = TextureTransition<&'a DispatchTextureView>>,
    ) {
        unimplemented!()
    }

    unused! {
        mut fn insert_debug_marker(&str);
        mut fn push_debug_group(&str);
        mut fn pop_debug_group();
        mut fn write_timestamp(&DispatchQuerySet, u32);
        mut fn begin_pipeline_statistics_query(&DispatchQuerySet, u32);
        mut fn end_pipeline_statistics_query();
        mut fn dispatch_workgroups_indirect(&DispatchBuffer, u64);
    }
}

#[derive(Debug)]
pub(super) struct Queue(pub Failure);

impl QueueInterface for Queue {
    /// As under wgpu, nobody hears of a command buffer that is lost.
    fn submit(&self, recordings: &mut dyn Iterator<Item = DispatchCommandBuffer>) -> Option<u64> {
        for recording in recordings {
            let Recording(command_buffers) = recording.as_custom().expect("it is the emulator's");
            for commands in lock(command_buffers).iter_mut().filter(|it| !it.is_empty()) {
                let count = faults::commit(commands.len());
                if let Err(fault) = commands[..count].iter_mut().try_for_each(Command::run) {
                    self.0.report(fault);
                }
            }
        }
        Some(0)
    }

    // kvern must not use `write_buffer` on Metal, where it could not tell if that was lost.
    unused! {
        fn write_buffer(&DispatchBuffer, u64, &[u8]);
        fn create_staging_buffer(wgpu::BufferSize) -> Option<DispatchQueueWriteBuffer>;
        fn validate_write_buffer(&DispatchBuffer, u64, wgpu::BufferSize) -> Option<()>;
        fn write_staging_buffer(&DispatchBuffer, u64, DispatchQueueWriteBuffer);
        fn write_texture(wgpu::TexelCopyTextureInfo<'_>, &[u8], wgpu::TexelCopyBufferLayout, wgpu::Extent3d);
        fn get_timestamp_period() -> f32;
        fn on_submitted_work_done(BoxSubmittedWorkDoneCallback);
        fn compact_blas(&DispatchBlas) -> (Option<u64>, DispatchBlas);
        fn present(&DispatchSurfaceOutputDetail);
    }
}
