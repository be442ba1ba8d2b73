//! The time that each kernel takes on the device, for when `KVERN_GPU_PROFILE` is set.

use std::collections::BTreeMap;

use kvern_ops::{Error, Result};

use crate::gpu::{Gpu, TIMESTAMPS};

pub(crate) struct Profile {
    pub timestamps: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    readback: wgpu::Buffer,
    /// Microseconds, by kernel and grid.
    samples: BTreeMap<(String, [u32; 3]), Vec<f64>>,
}

impl Profile {
    /// The most dispatches that one submission can time.
    pub const DISPATCHES: usize = 1024;

    pub fn from_environment(gpu: &Gpu) -> Result<Option<Self>> {
        if std::env::var_os("KVERN_GPU_PROFILE").is_none() {
            return Ok(None);
        }
        if !gpu.device.features().contains(TIMESTAMPS) {
            let name = &gpu.info.name;
            let reason = format!("KVERN_GPU_PROFILE is set, but {name} cannot time single kernels");
            return Err(Error::Unsupported(reason));
        }
        let count = Self::DISPATCHES as u32 + 1;
        let usage = wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC;
        Ok(Some(Self {
            timestamps: gpu.device.create_query_set(&wgpu::QuerySetDescriptor {
                label: Some("profile"),
                ty: wgpu::QueryType::Timestamp,
                count,
            }),
            resolved: gpu.allocate_for("timestamps", 8 * u64::from(count), usage)?,
            readback: gpu.allocate_readback(8 * u64::from(count))?,
            samples: BTreeMap::new(),
        }))
    }

    /// Takes the times of the last submission, which had a timestamp around each of these.
    pub fn collect(&mut self, gpu: &Gpu, dispatches: Vec<(String, [u32; 3])>) -> Result<()> {
        let mut ticks = vec![0u64; dispatches.len() + 1];
        let mut encoder = gpu.device.create_command_encoder(&Default::default());
        encoder.resolve_query_set(&self.timestamps, 0..ticks.len() as u32, &self.resolved, 0);
        gpu.queue.submit([encoder.finish()]);
        gpu.download(&self.resolved, 0, &self.readback, bytemuck::cast_slice_mut(&mut ticks))?;
        let period = f64::from(gpu.queue.get_timestamp_period()) / 1e3;
        for (dispatch, pair) in dispatches.into_iter().zip(ticks.windows(2)) {
            let time = pair[1].saturating_sub(pair[0]) as f64 * period;
            self.samples.entry(dispatch).or_default().push(time);
        }
        Ok(())
    }
}

impl Drop for Profile {
    /// Prints the costliest kernels. Medians keep warming up out of the picture.
    fn drop(&mut self) {
        let mut rows = Vec::new();
        for ((label, grid), times) in &mut self.samples {
            times.sort_by(f64::total_cmp);
            let median = times[times.len() / 2];
            rows.push((median * times.len() as f64, times.len(), median, label, grid));
        }
        rows.sort_by(|a, b| b.0.total_cmp(&a.0));
        let total: f64 = rows.iter().map(|row| row.0).sum();
        eprintln!("share    calls  median µs  kernel and grid");
        for (time, calls, median, label, grid) in rows {
            eprintln!("{:4.1}% {calls:8} {median:10.1}  {label} {grid:?}", 100.0 * time / total);
        }
    }
}
