//! What a session would take in memory, worked out without loading it.

use kvern_formats::{CacheLayout, PAGE_TOKENS};
use kvern_ops::CacheId;

use crate::forward::Forward;
use crate::placement::Split;
use crate::{Device, DeviceKind, MemoryUse, Model, Result, SessionOptions};

/// The memory of a session whose one sequence has filled its context.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The context that was planned for, in tokens.
    pub context: usize,
    /// On the device and the host together.
    pub memory: MemoryUse,
    /// The cache's size over the keys and values that it holds. Scales, means, padding and the
    /// sequence's f16 rows all count.
    pub bits_per_value: f64,
    /// The same without the sequence's f16 rows: what a long context approaches.
    pub page_bits_per_value: f64,
    /// The longest context that would fit if nothing else used the memory, whatever the model was
    /// trained for. `None` where the size of the memory is not known.
    pub longest_context: Option<usize>,
}

/// Works out what [`crate::Session::new`] and a full context would allocate. No weight is read.
pub fn plan(model: &Model, device: &Device, options: &SessionOptions) -> Result<Plan> {
    let context = options.context_for(model)?;
    let forward = Forward::new(model, options)?;
    let layouts =
        || forward.program.caches().iter().filter_map(|cache| cache.shape.layout().copied());

    // The host's memory, and a GPU's where that is separate.
    let mut host = Budget::new(device.cpu().info().memory_bytes);
    let mut gpu = Budget::new(device.info().memory_bytes);
    let (mut memory, mut gpu_caches) = (MemoryUse::default(), Vec::new());
    for (backend, program) in Split::new(&forward, device, options)?.parts() {
        let (weights, scratch) = (program.weight_bytes(), backend.scratch_bytes(&program));
        memory.weights += weights;
        memory.scratch += scratch;
        let kind = backend.info().kind;
        if kind != DeviceKind::DiscreteGpu {
            host.fixed += weights + scratch;
        }
        if kind != DeviceKind::Cpu {
            gpu.fixed += weights + scratch;
            let is_own = |cache: &CacheId| program.caches()[cache.0].host.is_none();
            gpu_caches.extend(program.used_caches().filter(is_own));
        }
    }
    for (index, layout) in layouts().enumerate() {
        let is_on_gpu = gpu_caches.contains(&CacheId(index));
        if is_on_gpu {
            gpu.add_cache(layout);
        }
        if !is_on_gpu || device.info().kind != DeviceKind::DiscreteGpu {
            host.add_cache(layout);
        }
    }

    let bytes = |pages, slots| layouts().map(|layout| layout.bytes(pages, slots)).sum::<u64>();
    let values: usize = layouts().map(|layout| 2 * layout.kv_heads() * layout.head_size()).sum();
    let bits = |bytes: u64, tokens: usize| 8.0 * bytes as f64 / (tokens as f64 * values as f64);
    memory.cache = bytes(context.div_ceil(PAGE_TOKENS), 1);
    Ok(Plan {
        context,
        memory,
        bits_per_value: bits(memory.cache, context),
        page_bits_per_value: bits(bytes(1, 0), PAGE_TOKENS),
        longest_context: [host, gpu].iter().filter_map(Budget::longest_context).min(),
    })
}

/// What one memory has to hold.
struct Budget {
    size: Option<u64>,
    fixed: u64,
    for_each_page: u64,
}

impl Budget {
    fn new(size: Option<u64>) -> Self {
        Self { size, fixed: 0, for_each_page: 0 }
    }

    fn add_cache(&mut self, layout: CacheLayout) {
        self.fixed += layout.bytes(0, 1);
        self.for_each_page += layout.bytes(1, 0);
    }

    /// `None` where this memory sets no known limit.
    fn longest_context(&self) -> Option<usize> {
        let Some(spare) = self.size?.checked_sub(self.fixed) else {
            return Some(0);
        };
        let pages = usize::try_from(spare.checked_div(self.for_each_page)?).unwrap_or(usize::MAX);
        Some(pages.saturating_mul(PAGE_TOKENS))
    }
}
