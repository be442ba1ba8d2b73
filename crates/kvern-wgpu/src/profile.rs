//! The time that each kernel takes on the device, for when `KVERN_GPU_PROFILE` is set.
//!
//! Apple's GPUs take timestamps only at the ends of a pass, so each dispatch gets a pass.

use std::time::Duration;

use kvern_ops::gpu::KernelTimes;
use kvern_ops::{Error, Result};

use crate::gpu::Gpu;
use crate::plan::MOST_SUBMITTED;

pub(crate) struct Profile {
    timestamps: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    readback: wgpu::Buffer,
    times: KernelTimes,
}

impl Profile {
    pub fn from_environment(gpu: &Gpu) -> Result<Option<Self>> {
        let Some(times) = KernelTimes::from_environment() else { return Ok(None) };
        if !gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            let name = &gpu.info.name;
            let reason = format!("KVERN_GPU_PROFILE is set, but {name} cannot time single kernels");
            return Err(Error::Unsupported(reason));
        }
        let count = 2 * MOST_SUBMITTED as u32;
        let usage = wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC;
        Ok(Some(Self {
            timestamps: gpu.device.create_query_set(&wgpu::QuerySetDescriptor {
                label: Some("profile"),
                ty: wgpu::QueryType::Timestamp,
                count,
            }),
            resolved: gpu.allocate_for("timestamps", 8 * u64::from(count), usage)?,
            readback: gpu.allocate_readback(8 * u64::from(count))?,
            times,
        }))
    }

    /// For the pass with this index in its submission.
    pub fn timestamps(&self, index: usize) -> wgpu::ComputePassTimestampWrites<'_> {
        wgpu::ComputePassTimestampWrites {
            query_set: &self.timestamps,
            beginning_of_pass_write_index: Some(2 * index as u32),
            end_of_pass_write_index: Some(2 * index as u32 + 1),
        }
    }

    /// Takes the times of the last submission, which had a pass for each of these.
    pub fn collect(&mut self, gpu: &Gpu, dispatches: Vec<(String, [u32; 3])>) -> Result<()> {
        let mut ticks = vec![[0u64; 2]; dispatches.len()];
        let mut encoder = gpu.device.create_command_encoder(&Default::default());
        encoder.resolve_query_set(&self.timestamps, 0..2 * ticks.len() as u32, &self.resolved, 0);
        gpu.wait()?;
        gpu.queue.submit([encoder.finish()]);
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut ticks);
        gpu.download(&[(&self.resolved, 0..bytes.len())], &self.readback, bytes)?;
        let nanoseconds = f64::from(gpu.queue.get_timestamp_period());
        for ((label, grid), [start, end]) in dispatches.into_iter().zip(ticks) {
            let time = end.saturating_sub(start) as f64 * nanoseconds;
            self.times.add(format!("{label} {grid:?}"), Duration::from_nanos(time as u64));
        }
        Ok(())
    }
}
