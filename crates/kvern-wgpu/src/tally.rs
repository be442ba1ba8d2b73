//! Finding out whether submissions ran.
//!
//! Metal fails a command buffer when it takes too long, when memory is short, and when an iPhone
//! app is in the background. wgpu reports it as finished all the same. So each of a step's
//! submissions ends by counting itself on the device, and the host compares the count with its own.

use std::sync::Arc;

use kvern_ops::Result;
use wgpu::BufferUsages;

use crate::gpu::Gpu;
use crate::kernel::Kernel;
use crate::shader::{Shader, wgsl};

pub(crate) struct Tally {
    kernel: Arc<Kernel>,
    bind_group: wgpu::BindGroup,
    /// The host reads it in place, since a copy could be lost too.
    counter: wgpu::Buffer,
    /// What the counter held when it was last read, and the submissions since then.
    last_read: u32,
    unconfirmed: u32,
}

impl Tally {
    /// `None` where the API reports lost work itself.
    pub fn if_needed(gpu: &Gpu) -> Result<Option<Self>> {
        if !gpu.traits.hides_lost_work {
            return Ok(None);
        }
        let shader = Shader::new().with_threads(1).file(wgsl!("tally"));
        let kernel = gpu.kernel("tally", &shader)?;
        let usage = BufferUsages::STORAGE | BufferUsages::MAP_READ;
        let counter = gpu.allocate_for("a count of submissions", 4, usage)?;
        let bind_group = kernel.bind(&gpu.device, "tally", [&counter]);
        Ok(Some(Self { kernel, bind_group, counter, last_read: 0, unconfirmed: 0 }))
    }

    /// Ends a pass. Metal gives each pass a command buffer, and abandons all that follows a fault.
    pub fn count(&mut self, pass: &mut wgpu::ComputePass<'_>) {
        self.kernel.dispatch(pass, &self.bind_group, &[], [1; 3]);
        self.unconfirmed += 1;
    }

    /// Waits for the passes that have been counted, and fails if any was lost. It reports each loss once.
    pub fn confirm(&mut self, gpu: &Gpu) -> Result<()> {
        if self.unconfirmed == 0 {
            return Ok(());
        }
        let count = gpu.read_word(&self.counter)?;
        let expected = self.last_read.wrapping_add(self.unconfirmed);
        (self.last_read, self.unconfirmed) = (count, 0);
        if count == expected { Ok(()) } else { Err(gpu.interruption()) }
    }
}
