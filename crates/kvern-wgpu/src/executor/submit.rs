//! Encoding a step's launches, and handing them to the device.

use std::ops::Range;
use std::sync::Arc;

use kvern_ops::{Region, Result};

use super::GpuExecutor;
use crate::plan::{Binding, Launch};
use crate::profile::Profile;

/// The dispatches in a step's first submission.
const FIRST_SUBMISSION: usize = 16;

impl GpuExecutor {
    fn bound_buffer<'a>(&'a self, binding: &'a Binding) -> Result<Option<&'a wgpu::Buffer>> {
        Ok(match binding {
            Binding::Buffer(id) => self.buffers[id.0].as_ref(),
            Binding::Cache(id, region) => self.cache(*id)?.buffer(*region),
            Binding::Weights(buffer) => buffer.as_ref(),
            Binding::Scratch(kind) => Some(&self.scratch[*kind as usize]),
            Binding::Constants(index) => Some(&self.constants[*index]),
            Binding::Metric(index) => Some(&self.metrics[*index]),
            Binding::Nothing => None,
            Binding::Batch => Some(&self.batch),
            Binding::Householder => Some(self.gpu.householder()?),
        })
    }

    /// Makes sure that a launch has its pipeline and its bind group.
    fn ready(&mut self, launch: Launch) -> Result<()> {
        // A launch over nothing is compiled too, so that a page's first seal does not stall the
        // text. Software adapters compile too slowly for that.
        let is_needed = !launch.is_empty() || !self.gpu.traits.is_software;
        if self.bind_groups[launch.dispatch].is_some() || !is_needed {
            return Ok(());
        }
        let dispatch = &self.plan.dispatches[launch.dispatch];
        let kernel = match &mut self.kernels[launch.dispatch] {
            Some(kernel) => Arc::clone(kernel),
            empty => Arc::clone(empty.insert(self.gpu.kernel(&dispatch.label, &dispatch.shader)?)),
        };
        let entries = (0..).zip(&kernel.slots).map(|(binding, slot)| {
            let buffer = self.bound_buffer(dispatch.binding(&slot.name))?;
            let buffer = buffer.unwrap_or(&self.placeholders[usize::from(slot.is_written)]);
            Ok(wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() })
        });
        let group = self.gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(&dispatch.label),
            layout: &kernel.layout,
            entries: &entries.collect::<Result<Vec<_>>>()?,
        });
        self.bind_groups[launch.dispatch] = Some(group);
        Ok(())
    }

    /// Encodes and submits some of the step's launches.
    fn submit(&mut self, launches: Range<usize>, touches_host: bool) -> Result<()> {
        let launches = self.launches[launches].iter().filter(|launch| !launch.is_empty());
        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        let stamp = |pass: &mut wgpu::ComputePass<'_>, index| {
            self.profile
                .iter()
                .for_each(|profile| pass.write_timestamp(&profile.timestamps, index));
        };
        stamp(&mut pass, 0);
        for (index, launch) in (1..).zip(launches.clone()) {
            let kernel = self.kernels[launch.dispatch].as_ref().expect("the launch is ready");
            pass.set_pipeline(&kernel.pipeline);
            pass.set_bind_group(0, &self.bind_groups[launch.dispatch], &[]);
            pass.set_immediates(0, launch.params());
            pass.dispatch_workgroups(launch.grid[0], launch.grid[1], launch.grid[2]);
            stamp(&mut pass, index);
        }
        drop(pass);
        if touches_host {
            // Vulkan makes the device's writes visible to the CPU only across such a barrier.
            let shared = self.caches.iter().flatten().filter(|cache| cache.spec.host.is_some());
            let buffers = shared.flat_map(|cache| Region::ALL.map(|region| cache.buffer(region)));
            let state = wgpu::BufferUses::MAP_READ;
            let barriers = buffers.flatten().map(|buffer| wgpu::BufferTransition { buffer, state });
            encoder.transition_resources(barriers, std::iter::empty());
        }
        self.gpu.queue.submit([encoder.finish()]);

        if let Some(profile) = &mut self.profile {
            let label = |launch: &Launch| self.plan.dispatches[launch.dispatch].label.clone();
            profile.collect(
                &self.gpu,
                launches.map(|launch| (label(launch), launch.grid)).collect(),
            )?;
        }
        Ok(())
    }

    /// Submits the step in growing pieces, so that the device starts early and the CPU encodes
    /// each piece while the one before it runs.
    pub(super) fn submit_step(&mut self, touches_host: bool) -> Result<()> {
        let count = self.launches.len();
        let mut size = if self.profile.is_some() { Profile::DISPATCHES } else { FIRST_SUBMISSION };
        let mut start = 0;
        while start < count {
            let end = count.min(start + size);
            (start..end).try_for_each(|index| self.ready(self.launches[index]))?;
            self.submit(start..end, touches_host && end == count)?;
            (start, size) = (end, Profile::DISPATCHES.min(size * 3 / 2));
        }
        Ok(())
    }
}
