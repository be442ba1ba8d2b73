//! What the host's memory and a GPU's each have to hold for a session: the weights, scratch,
//! and for all of its sequences their pages, slots, windows and recurrent states. A draft model
//! has all of those too.

use kvern_formats::PAGE_TOKENS;
use kvern_ops::{CacheId, CacheShape};

use crate::cache::Retention;
use crate::forward::Forward;
use crate::options::MAX_CONTEXT;
use crate::placement::Split;
use crate::{Device, DeviceKind, MemoryUse, SessionOptions};

/// What an integrated GPU holds is in both budgets.
pub(crate) struct Budgets {
    pub host: Budget,
    pub gpu: Budget,
    /// On the device and the host together.
    pub weights: u64,
    pub scratch: u64,
    caches: Vec<(CacheShape, Retention)>,
}

impl Budgets {
    pub fn of(
        forward: &Forward,
        split: &Split<'_>,
        device: &Device,
        options: &SessionOptions,
        sequences: usize,
    ) -> Self {
        let retention = Retention::of(&forward.program, options);
        let empty = |size| Budget { size, sequences, weights: 0, scratch: 0, caches: Vec::new() };
        let mut host = empty(device.cpu().info().memory_bytes);
        let mut gpu = empty(device.info().memory_bytes);
        let mut weights = 0;
        let mut scratch = 0;
        let mut gpu_caches = Vec::new();
        for (backend, program) in split.parts() {
            let own_weights = program.weight_bytes();
            let own_scratch = backend.scratch_bytes(&program);
            weights += own_weights;
            scratch += own_scratch;
            let kind = backend.info().kind;
            if kind != DeviceKind::DiscreteGpu {
                host.weights += own_weights;
                host.scratch += own_scratch;
            }
            if kind != DeviceKind::Cpu {
                gpu.weights = own_weights;
                gpu.scratch = own_scratch;
                let is_own = |cache: &CacheId| program.caches()[cache.0].host.is_none();
                gpu_caches.extend(program.used_caches().filter(is_own));
            }
        }
        for (index, cache) in forward.program.caches().iter().enumerate() {
            let is_on_gpu = gpu_caches.contains(&CacheId(index));
            if is_on_gpu {
                gpu.caches.push((cache.shape, retention));
            }
            if !is_on_gpu || device.info().kind != DeviceKind::DiscreteGpu {
                host.caches.push((cache.shape, retention));
            }
        }
        let caches =
            Vec::from_iter(forward.program.caches().iter().map(|it| (it.shape, retention)));
        let mut budgets = Self { host, gpu, weights, scratch, caches };
        if let Some((split, options)) = split.draft.as_deref() {
            budgets.add(Self::of(split.forward, split, device, options, sequences));
        }
        budgets
    }

    fn add(&mut self, other: Self) {
        for (own, other) in [(&mut self.host, other.host), (&mut self.gpu, other.gpu)] {
            own.weights += other.weights;
            own.scratch += other.scratch;
            own.caches.extend(other.caches);
        }
        self.weights += other.weights;
        self.scratch += other.scratch;
        self.caches.extend(other.caches);
    }

    /// On the device and the host together, where the sequences share so many tokens.
    pub fn needs(&self, tokens: usize) -> MemoryUse {
        MemoryUse::new(
            self.weights,
            cache_bytes(&self.caches, self.host.sequences, tokens),
            self.scratch,
        )
    }

    /// The same, where a GPU has only what it may take now, if its backend says what that is.
    pub fn with_available_memory(mut self, split: &Split<'_>) -> Self {
        let part = split.parts().pop().filter(|_| split.has_memory_limit());
        self.gpu.size =
            part.and_then(|(gpu, program)| gpu.available_bytes(&program).or(self.gpu.size));
        self
    }

    /// The most tokens that both memories have room for. `None` where neither sets a known limit.
    pub fn longest_context(&self) -> Option<usize> {
        [&self.host, &self.gpu].into_iter().filter_map(Budget::longest_context).min()
    }
}

/// What one memory has to hold, for any number of tokens that its sequences share.
#[derive(Clone)]
pub(crate) struct Budget {
    pub size: Option<u64>,
    pub sequences: usize,
    weights: u64,
    scratch: u64,
    caches: Vec<(CacheShape, Retention)>,
}

fn cache_bytes(caches: &[(CacheShape, Retention)], sequences: usize, tokens: usize) -> u64 {
    let sizes =
        caches.iter().map(|(shape, kept)| shape.bytes(kept.shared_capacity(sequences, tokens)));
    sizes.fold(0, u64::saturating_add)
}

impl Budget {
    pub fn needs(&self, tokens: usize) -> MemoryUse {
        MemoryUse::new(
            self.weights,
            cache_bytes(&self.caches, self.sequences, tokens),
            self.scratch,
        )
    }

    /// What is left: nothing if they do not fit, and without limit where the size is not known.
    fn left(&self, tokens: usize) -> Option<u64> {
        let MemoryUse { weights, cache, scratch, .. } = self.needs(tokens);
        self.size.map_or(Some(u64::MAX), |size| {
            size.checked_sub(cache.saturating_add(weights + scratch))
        })
    }

    pub fn fits(&self, tokens: usize) -> bool {
        self.left(tokens).is_some()
    }

    pub fn spare_bytes(&self, tokens: usize) -> u64 {
        self.left(tokens).unwrap_or(0)
    }

    /// `None` where this memory sets no known limit.
    pub fn longest_context(&self) -> Option<usize> {
        self.size.filter(|_| !self.caches.is_empty() || !self.fits(0))?;
        // A bisection, from the highest bit down.
        let steps = (PAGE_TOKENS.ilog2()..=MAX_CONTEXT.ilog2()).rev().map(|bit| 1 << bit);
        let longest = steps
            .fold(0, |tokens, step| if self.fits(tokens + step) { tokens + step } else { tokens });
        Some(longest.min(MAX_CONTEXT))
    }

    /// The most sequences, fewer than now, with which `tokens` would fit.
    pub fn most_sequences(&self, tokens: usize) -> Option<usize> {
        (1..self.sequences).rfind(|&sequences| Self { sequences, ..self.clone() }.fits(tokens))
    }
}
