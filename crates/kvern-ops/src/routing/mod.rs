//! Splitting a program between GPUs and the CPU.
//!
//! A cache that a GPU and the CPU both touch lies in host memory, where both use it in place. Activations
//! are small, and are copied when another device needs them. So once an op has written a buffer,
//! the rows beyond its batch are unspecified.

mod routed;

use std::collections::HashMap;
use std::sync::Arc;

use self::routed::Routed;
use crate::{Backend, Error, Executor, Experts, HostExperts, Offload, Op, OpKind, Program, Result};

/// Where the caches that the GPU uses should lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum CachePlacement {
    /// On the device, unless the CPU has to use them too.
    #[default]
    Auto,
    /// In the device's own memory.
    Device,
    /// In host memory that the device uses in place.
    Host,
}

/// What the user asks of the split.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct RoutingOptions {
    /// The ops before this index run on the CPU.
    pub first_gpu_op: usize,
    /// Ops of these kinds run on the CPU.
    pub cpu_ops: Vec<OpKind>,
    /// Where the GPU's caches lie.
    pub cache: CachePlacement,
    /// With several GPUs, the op at which each but the first takes over.
    #[doc(hidden)]
    pub later_gpu_starts: Vec<usize>,
    /// The [`Experts`] ops whose routed experts stay in RAM. Where a GPU cannot share such an op with
    /// the CPU, the CPU runs all of it.
    #[doc(hidden)]
    pub experts_in_ram: Vec<usize>,
    /// How many of each one's experts a GPU holds too.
    #[doc(hidden)]
    pub resident_experts: usize,
    /// The CPU's kernels for the others.
    #[doc(hidden)]
    pub host_experts: Option<Arc<dyn HostExperts>>,
}

/// Ops of one kind that lie in the GPU's part of the program, but run on the CPU.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fallback {
    /// Their kind.
    pub op: OpKind,
    /// How many there are.
    pub count: usize,
    /// Why.
    pub reason: String,
}

/// Devices are numbered: the CPU, and then the GPUs.
const CPU: usize = 0;

/// The device of each op, and the place of each cache.
#[derive(Debug, Clone)]
pub struct Routing {
    program: Program,
    devices: Vec<usize>, // by op
    fallbacks: Vec<Fallback>,
}

impl Routing {
    /// Gives the GPU every op that it supports and the options leave to it.
    pub fn plan(program: &Program, gpu: &dyn Backend, options: &RoutingOptions) -> Result<Self> {
        Self::plan_several(program, &[gpu], options)
    }

    /// The same for one GPU more than there are [`RoutingOptions::later_gpu_starts`].
    #[doc(hidden)]
    pub fn plan_several(
        program: &Program,
        gpus: &[&dyn Backend],
        options: &RoutingOptions,
    ) -> Result<Self> {
        let devices = vec![CPU; program.ops().len()];
        let mut routing = Self { program: program.clone(), devices, fallbacks: Vec::new() };
        // A layer that reads an earlier one's cache attends where that lies.
        let mut cache_gpus = HashMap::new();
        for (index, op) in program.ops().iter().enumerate().skip(options.first_gpu_op) {
            let usual = options.later_gpu_starts.partition_point(|&start| start <= index);
            let usual = usual.min(gpus.len() - 1);
            let gpu = op.cache().map_or(usual, |cache| *cache_gpus.entry(cache).or_insert(usual));
            routing.devices[index] = 1 + gpu;
            if options.cpu_ops.contains(&op.kind()) {
                routing.fall_back(index, "as asked".into());
            } else if let Op::Experts(experts) = op
                && options.experts_in_ram.contains(&index)
            {
                routing.offload(index, experts, gpus[gpu], options)?;
            } else if let Err(reason) = gpus[gpu].supports(program, op) {
                routing.fall_back(index, reason.to_string());
            }
        }

        for cache in program.used_caches() {
            let users =
                (0..program.ops().len()).filter(|&it| program.ops()[it].cache() == Some(cache));
            let (on_cpu, on_gpu): (Vec<_>, Vec<_>) =
                users.partition(|&it| routing.devices[it] == CPU);
            if on_gpu.is_empty() {
                routing.program.place_on_host(cache)?;
                continue;
            }
            let info = gpus[cache_gpus[&cache]].info();
            let (name, can_share) = (&info.name, info.shares_host_memory);
            match (options.cache, on_cpu.first()) {
                (CachePlacement::Auto | CachePlacement::Device, None) => {}
                (CachePlacement::Device, Some(&index)) => {
                    let op = program.ops()[index].kind();
                    return Err(Error::Unsupported(format!(
                        "{op} runs on the CPU, which cannot reach a cache in the memory of {name}: \
                         place the cache on the host"
                    )));
                }
                (CachePlacement::Host, _) if !can_share => {
                    return Err(Error::Unsupported(format!(
                        "{name} cannot use host memory in place: keep the cache on the device"
                    )));
                }
                _ => {
                    routing.program.place_on_host(cache)?;
                    for index in on_gpu.into_iter().filter(|_| !can_share) {
                        routing
                            .fall_back(index, format!("{name} cannot share a cache with the CPU"));
                    }
                }
            }
        }
        Ok(routing)
    }

    fn offload(
        &mut self,
        index: usize,
        op: &Experts,
        gpu: &dyn Backend,
        options: &RoutingOptions,
    ) -> Result<()> {
        let resident = options.resident_experts.min(op.mixture.experts() - 1);
        let offload = options.host_experts.clone().map(|host| Offload { resident, host });
        let is_possible = offload.is_some();
        let shared = Op::from(Experts { offload, ..op.clone() });
        if is_possible && gpu.supports(&self.program, &shared).is_ok() {
            return self.program.replace(index, shared);
        }
        self.devices[index] = CPU;
        Ok(())
    }

    fn fall_back(&mut self, index: usize, reason: String) {
        self.devices[index] = CPU;
        let op = self.program.ops()[index].kind();
        match self.fallbacks.iter_mut().find(|known| known.op == op && known.reason == reason) {
            Some(known) => known.count += 1,
            None => self.fallbacks.push(Fallback { op, count: 1, reason }),
        }
    }

    /// Every op that left the GPU, other than by [`RoutingOptions::first_gpu_op`].
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }

    /// The GPU's ops. Its caches say whether they lie on the host.
    pub fn gpu_program(&self) -> Program {
        self.program_of_gpu(0)
    }

    /// The same for one of several GPUs.
    #[doc(hidden)]
    pub fn program_of_gpu(&self, gpu: usize) -> Program {
        self.part(1 + gpu)
    }

    /// The CPU's ops.
    pub fn cpu_program(&self) -> Program {
        self.part(CPU)
    }

    fn part(&self, device: usize) -> Program {
        self.program.subset(|index| self.devices[index] == device)
    }

    /// Loads each part on its backend, behind one executor of the whole program.
    pub fn load(self, gpu: &dyn Backend, cpu: &dyn Backend) -> Result<Box<dyn Executor>> {
        self.load_several(&[gpu], cpu)
    }

    /// The same for the GPUs that it was planned for.
    #[doc(hidden)]
    pub fn load_several(
        self,
        gpus: &[&dyn Backend],
        cpu: &dyn Backend,
    ) -> Result<Box<dyn Executor>> {
        let backends = [&[cpu], gpus].concat();
        let first = self.devices.first().copied().unwrap_or(1);
        if self.devices.iter().all(|&device| device == first) {
            return backends[first].load(&self.program);
        }
        let parts = Vec::from_iter((0..backends.len()).map(|device| self.part(device)));
        Ok(Box::new(Routed::new(self.program, &self.devices, parts, &backends)?))
    }
}
