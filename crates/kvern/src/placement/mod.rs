//! Which device runs each part of a forward pass.

mod shares;

use kvern_ops::{Backend, CacheId, Executor, Experts, Op, Program, Routing, RoutingOptions};

use crate::error::require;
use crate::forward::Forward;
use crate::{CachePlacement, Device, Fallback, Result, SessionOptions};

/// Where a session's work and cache went.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Placement {
    /// The model's layers, where the output projection counts as one.
    pub layers: usize,
    /// How many of the last of those were given to the GPU.
    pub gpu_layers: usize,
    /// The name of each GPU that has some of them, with how many, in the order of the layers.
    pub gpus: Vec<(String, usize)>,
    /// Those of the GPU's layers whose routed experts lie in RAM.
    pub layers_with_experts_in_ram: usize,
    /// How many experts of each such layer the GPU holds too.
    pub resident_experts: usize,
    /// If anything has moved in order to [fit](crate::FitOptions), the tokens that were left room for.
    pub fitted_context: Option<usize>,
    /// The layers whose cache is in the GPU's own memory.
    pub device_caches: usize,
    /// The layers whose cache is in host memory that the GPU uses in place.
    pub shared_caches: usize,
    /// The layers whose cache only the CPU uses.
    pub cpu_caches: usize,
    /// Every op of the GPU's layers that runs on the CPU instead.
    pub fallbacks: Vec<Fallback>,
}

/// A forward pass, divided between the CPU and the GPUs but not yet loaded.
pub(crate) struct Split<'a> {
    pub forward: &'a Forward,
    pub cpu: &'a dyn Backend,
    /// Those that have layers, in order.
    pub gpus: Vec<GpuPart<'a>>,
    /// `None` if there are none.
    routing: Option<Routing>,
    layers_with_experts_in_ram: usize,
    /// That of any draft model, with its options.
    pub draft: Option<Box<(Split<'a>, SessionOptions)>>,
}

pub(crate) struct GpuPart<'a> {
    pub backend: &'a dyn Backend,
    pub program: Program,
    layers: usize,
}

impl<'a> Split<'a> {
    pub fn new(forward: &'a Forward, device: &'a Device, options: &SessionOptions) -> Result<Self> {
        let mut draft = None;
        if let Some((forward, (_, options))) = forward.draft.as_ref().zip(options.draft_model()) {
            draft = Some(Box::new((Self::new(forward, device, &options)?, options)));
        }
        let cpu = device.cpu();
        let mut split = Self {
            forward,
            cpu,
            gpus: Vec::new(),
            routing: None,
            layers_with_experts_in_ram: 0,
            draft,
        };
        let layers = forward.layer_starts.len();
        let first_layer = layers - options.gpu_layers.unwrap_or(layers).min(layers);
        if device.gpus().is_empty() || first_layer == layers {
            require!(
                options.cache_placement != CachePlacement::Device,
                "no layer runs on a GPU, so the cache cannot lie on one: choose a GPU, or let the \
                 cache go to the host"
            );
            return Ok(split);
        }

        let mut routing = RoutingOptions::default();
        // The embedding goes with the first layer.
        if first_layer > 0 {
            routing.first_gpu_op = forward.layer_starts[first_layer];
        }
        routing.cpu_ops.clone_from(&options.cpu_ops);
        routing.cache = options.cache_placement;
        for (index, op) in forward.program.ops().iter().enumerate().skip(routing.first_gpu_op) {
            if matches!(op, Op::Experts(_))
                && options.experts_in_ram.contains(&forward.layer_of(index))
            {
                routing.experts_in_ram.push(index);
            }
        }
        routing.resident_experts = options.resident_experts;
        routing.host_experts = cpu.host_experts();

        let counts = shares::layer_counts(forward, device.gpus(), options, first_layer..layers);
        let (mut backends, mut next_layer) = (Vec::new(), first_layer);
        for (gpu, &count) in device.gpus().iter().zip(&counts).filter(|(_, count)| **count > 0) {
            routing
                .later_gpu_starts
                .extend((!backends.is_empty()).then(|| forward.layer_starts[next_layer]));
            backends.push(&**gpu);
            next_layer += count;
        }
        split.layers_with_experts_in_ram = routing.experts_in_ram.len();
        let routing = Routing::plan_several(&forward.program, &backends, &routing)?;
        let counts = counts.into_iter().filter(|&count| count > 0);
        for (index, (backend, layers)) in backends.into_iter().zip(counts).enumerate() {
            split.gpus.push(GpuPart { backend, program: routing.program_of_gpu(index), layers });
        }
        split.routing = Some(routing);
        Ok(split)
    }

    pub fn placement(&self) -> Placement {
        let caches = &self.forward.layer_caches;
        let offloads = self.offloaded().filter_map(|op| op.offload.as_ref());
        let mut placement = Placement {
            layers: self.forward.layer_starts.len(),
            layers_with_experts_in_ram: self.layers_with_experts_in_ram,
            resident_experts: offloads.map(|offload| offload.resident).max().unwrap_or(0),
            fallbacks: self.routing.iter().flat_map(Routing::fallbacks).cloned().collect(),
            ..Placement::default()
        };
        for GpuPart { backend, program, layers } in &self.gpus {
            placement.gpus.push((backend.info().name.clone(), *layers));
            placement.gpu_layers += layers;
            let is_shared = |cache: &CacheId| program.caches()[cache.0].host.is_some();
            let on_gpu = caches.iter().copied().filter(|&cache| program.uses_cache(cache));
            placement.shared_caches += on_gpu.clone().filter(is_shared).count();
            placement.device_caches += on_gpu.filter(|cache| !is_shared(cache)).count();
        }
        placement.cpu_caches = caches.len() - placement.device_caches - placement.shared_caches;
        placement
    }

    pub fn gpu_ops(&self) -> impl Iterator<Item = &Op> {
        self.gpus.iter().flat_map(|gpu| gpu.program.ops())
    }

    /// The ops whose experts a GPU and the CPU share.
    fn offloaded(&self) -> impl Iterator<Item = &Experts> {
        self.gpu_ops().filter_map(|op| match op {
            Op::Experts(op) if op.offload.is_some() => Some(op),
            _ => None,
        })
    }

    pub fn shares_experts(&self) -> bool {
        self.offloaded().next().is_some()
    }

    /// The size of those ops' experts that no GPU holds. No executor counts them.
    pub fn absent_expert_bytes(&self) -> u64 {
        let resident = |op: &Experts| op.offload.as_ref().map_or(0, |offload| offload.resident);
        self.offloaded().map(|op| shares::absent_bytes(op, resident(op))).sum()
    }

    pub fn cpu_program(&self) -> Program {
        self.routing.as_ref().map_or_else(|| self.forward.program.clone(), Routing::cpu_program)
    }

    pub fn load(self) -> Result<Box<dyn Executor>> {
        let gpus = Vec::from_iter(self.gpus.iter().map(|gpu| gpu.backend));
        Ok(match self.routing {
            None => self.cpu.load(&self.forward.program)?,
            Some(routing) => routing.load_several(&gpus, self.cpu)?,
        })
    }
}
