//! Encoding a step's launches, and handing them to the device.

use std::ops::Range;
use std::sync::Arc;

use kvern_ops::{Region, Result};

use super::GpuExecutor;
use crate::plan::{Binding, Launch};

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

    /// A launch over nothing is compiled too, so that a page's first seal does not stall the text.
    /// Software adapters compile too slowly for that.
    fn needs_kernel(&self, launch: &Launch) -> bool {
        !launch.is_empty() || !self.gpu.traits.is_software
    }

    /// Compiles some of the plan's dispatches side by side.
    pub(super) fn compile(&self, dispatches: impl Iterator<Item = usize>) -> Result<()> {
        let new = dispatches.filter(|&index| self.kernels[index].is_none());
        let new = new.map(|index| &self.plan.dispatches[index]);
        self.gpu.compile(new.map(|dispatch| (dispatch.label.as_str(), &dispatch.shader)))
    }

    /// Makes sure that a launch has its pipeline and its bind group.
    fn ready(&mut self, launch: Launch) -> Result<()> {
        if self.bind_groups[launch.dispatch].is_some() || !self.needs_kernel(&launch) {
            return Ok(());
        }
        let dispatch = &self.plan.dispatches[launch.dispatch];
        let kernel = match &mut self.kernels[launch.dispatch] {
            Some(kernel) => Arc::clone(kernel),
            empty => Arc::clone(empty.insert(self.gpu.kernel(&dispatch.label, &dispatch.shader)?)),
        };
        let buffers = kernel.slots.iter().map(|slot| {
            let buffer = self.bound_buffer(dispatch.binding(&slot.name))?;
            Ok(buffer.unwrap_or(&self.placeholders[usize::from(slot.is_written)]))
        });
        let group =
            kernel.bind(&self.gpu.device, &dispatch.label, buffers.collect::<Result<Vec<_>>>()?);
        self.bind_groups[launch.dispatch] = Some(group);
        Ok(())
    }

    /// Encodes and submits some of the step's launches.
    fn submit(&mut self, launches: Range<usize>, touches_host: bool) -> Result<()> {
        let mut launches = Vec::from_iter(&self.launches[launches]);
        launches.retain(|launch| !launch.is_empty());
        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        let in_a_pass = if self.profile.is_some() { 1 } else { usize::MAX };
        for (index, launches) in launches.chunks(in_a_pass).enumerate() {
            let timestamp_writes = self.profile.as_ref().map(|profile| profile.timestamps(index));
            let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
            let mut pass = encoder.begin_compute_pass(&descriptor);
            for launch in launches {
                let ready = self.kernels[launch.dispatch].as_ref();
                let (kernel, buffers) =
                    ready.zip(self.bind_groups[launch.dispatch].as_ref()).expect("it is ready");
                kernel.dispatch(&mut pass, buffers, launch.params(), launch.grid);
            }
            self.tally.iter_mut().for_each(|tally| tally.count(&mut pass));
        }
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
            let dispatches = launches.into_iter().map(|launch| (label(launch), launch.grid));
            profile.collect(&self.gpu, dispatches.collect())?;
        }
        Ok(())
    }

    pub(super) fn submit_step(&mut self, touches_host: bool) -> Result<()> {
        let needed = self.launches.iter().filter(|launch| self.needs_kernel(launch));
        self.compile(needed.map(|launch| launch.dispatch))?;
        for launches in self.launches.submissions() {
            launches.clone().try_for_each(|index| self.ready(self.launches[index]))?;
            let is_last = launches.end == self.launches.len();
            self.submit(launches, touches_host && is_last)?;
        }
        Ok(())
    }

    /// Passes on the outcome of a call that has waited for the device, unless a step was lost before it.
    pub(super) fn confirmed(&mut self, outcome: Result<()>) -> Result<()> {
        let steps = self.tally.as_mut().map_or(Ok(()), |tally| tally.confirm(&self.gpu));
        outcome.and(steps)
    }
}
