//! Which device runs each part of a forward pass.

use kvern_ops::{Backend, CacheId, Executor, Op, OpKind, Program, Routing, RoutingOptions};

use crate::error::require;
use crate::forward::Forward;
use crate::{CachePlacement, Device, DeviceKind, Fallback, Result, SessionOptions};

/// Where a session's work and cache went.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Placement {
    /// The model's layers, where the output projection counts as one.
    pub layers: usize,
    /// How many of the last of those were given to the GPU.
    pub gpu_layers: usize,
    /// The layers whose cache is in the GPU's own memory.
    pub device_caches: usize,
    /// The layers whose cache is in host memory that the GPU uses in place.
    pub shared_caches: usize,
    /// The layers whose cache only the CPU uses.
    pub cpu_caches: usize,
    /// Every op of the GPU's layers that runs on the CPU instead.
    pub fallbacks: Vec<Fallback>,
}

/// A forward pass, divided between the CPU and the GPU but not yet loaded.
pub(crate) struct Split<'a> {
    pub forward: &'a Forward,
    cpu: &'a dyn Backend,
    gpu: Option<(&'a dyn Backend, Routing)>,
    gpu_layers: usize,
    /// That of any draft model, with its options.
    pub draft: Option<Box<(Split<'a>, SessionOptions)>>,
}

impl<'a> Split<'a> {
    pub fn new(forward: &'a Forward, device: &'a Device, options: &SessionOptions) -> Result<Self> {
        let mut draft = None;
        if let Some((forward, (_, options))) = forward.draft.as_ref().zip(options.draft_model()) {
            draft = Some(Box::new((Self::new(forward, device, &options)?, options)));
        }
        let cpu = device.cpu();
        let layers = forward.layer_starts.len();
        let gpu_layers = options.gpu_layers.unwrap_or(layers).min(layers);
        let Some(gpu) = device.gpu().filter(|_| gpu_layers > 0) else {
            require!(
                options.cache_placement != CachePlacement::Device,
                "no layer runs on a GPU, so the cache cannot lie on one: choose a GPU, or let the \
                 cache go to the host"
            );
            return Ok(Self { forward, cpu, gpu: None, gpu_layers: 0, draft });
        };
        let mut routing_options = RoutingOptions::default();
        // The embedding goes with the first layer.
        if gpu_layers < layers {
            routing_options.first_gpu_op = forward.layer_starts[layers - gpu_layers];
        }
        routing_options.cpu_ops.clone_from(&options.cpu_ops);
        routing_options.cache = options.cache_placement;
        let routing = Routing::plan(&forward.program, gpu, &routing_options)?;
        Ok(Self { forward, cpu, gpu: Some((gpu, routing)), gpu_layers, draft })
    }

    pub fn placement(&self) -> Placement {
        let caches = &self.forward.layer_caches;
        let mut placement = Placement {
            layers: self.forward.layer_starts.len(),
            gpu_layers: self.gpu_layers,
            ..Placement::default()
        };
        if let Some((_, routing)) = &self.gpu {
            let program = routing.gpu_program();
            let is_shared = |cache: &CacheId| program.caches()[cache.0].host.is_some();
            let on_gpu = caches.iter().copied().filter(|&cache| program.uses_cache(cache));
            placement.shared_caches = on_gpu.clone().filter(is_shared).count();
            placement.device_caches = on_gpu.count() - placement.shared_caches;
            placement.fallbacks = routing.fallbacks().to_vec();
        }
        placement.cpu_caches = caches.len() - placement.device_caches - placement.shared_caches;
        placement
    }

    /// Whether the GPU's part must fit a known size: a card's own memory, or the share of unified
    /// memory that the system grants it.
    pub fn has_memory_limit(&self) -> bool {
        self.gpu.as_ref().is_some_and(|(gpu, routing)| {
            gpu.info().kind == DeviceKind::DiscreteGpu
                || gpu.available_bytes(&routing.gpu_program()).is_some()
        })
    }

    /// The kind of each op that runs on the GPU.
    pub fn gpu_ops(&self) -> Vec<OpKind> {
        let Some((_, routing)) = &self.gpu else { return Vec::new() };
        routing.gpu_program().ops().iter().map(Op::kind).collect()
    }

    /// Each backend that has work, with its ops. A GPU comes last.
    pub fn parts(&self) -> Vec<(&'a dyn Backend, Program)> {
        let mut parts = match &self.gpu {
            None => vec![(self.cpu, self.forward.program.clone())],
            Some((gpu, routing)) => {
                vec![(self.cpu, routing.cpu_program()), (*gpu, routing.gpu_program())]
            }
        };
        parts.retain(|(_, program)| !program.ops().is_empty());
        parts
    }

    pub fn load(self) -> Result<Box<dyn Executor>> {
        Ok(match self.gpu {
            None => self.cpu.load(&self.forward.program)?,
            Some((gpu, routing)) => routing.load(gpu, self.cpu)?,
        })
    }
}
