//! What the host's memory and a GPU's each have to hold for a session.

use kvern_formats::PAGE_TOKENS;
use kvern_ops::{CacheId, CacheShape};

use crate::forward::Forward;
use crate::options::MAX_CONTEXT;
use crate::placement::Split;
use crate::retention::Retention;
use crate::{Device, DeviceKind, MemoryUse};

/// What an integrated GPU holds is in both budgets.
pub(crate) struct Budgets {
    pub host: Budget,
    pub gpu: Budget,
    /// On the device and the host together.
    pub weights: u64,
    pub scratch: u64,
}

impl Budgets {
    pub fn of(forward: &Forward, split: &Split<'_>, device: &Device) -> Self {
        let mut host = Budget::new(device.cpu().info().memory_bytes);
        let mut gpu = Budget::new(device.info().memory_bytes);
        let (mut weights, mut scratch, mut gpu_caches) = (0, 0, Vec::new());
        for (backend, program) in split.parts() {
            let (own_weights, own_scratch) =
                (program.weight_bytes(), backend.scratch_bytes(&program));
            (weights, scratch) = (weights + own_weights, scratch + own_scratch);
            let kind = backend.info().kind;
            if kind != DeviceKind::DiscreteGpu {
                host.weights += own_weights;
                host.scratch += own_scratch;
            }
            if kind != DeviceKind::Cpu {
                (gpu.weights, gpu.scratch) = (own_weights, own_scratch);
                let is_own = |cache: &CacheId| program.caches()[cache.0].host.is_none();
                gpu_caches.extend(program.used_caches().filter(is_own));
            }
        }
        for (index, cache) in forward.program.caches().iter().enumerate() {
            let is_on_gpu = gpu_caches.contains(&CacheId(index));
            if is_on_gpu {
                gpu.caches.push(cache.shape);
            }
            if !is_on_gpu || device.info().kind != DeviceKind::DiscreteGpu {
                host.caches.push(cache.shape);
            }
        }
        Self { host, gpu, weights, scratch }
    }
}

/// What one memory has to hold.
pub(crate) struct Budget {
    pub size: Option<u64>,
    weights: u64,
    scratch: u64,
    caches: Vec<CacheShape>,
}

impl Budget {
    fn new(size: Option<u64>) -> Self {
        Self { size, weights: 0, scratch: 0, caches: Vec::new() }
    }

    /// With one sequence of `tokens`.
    pub fn needs(&self, retention: &Retention, tokens: usize) -> MemoryUse {
        let caches = self.caches.iter().map(|shape| shape.bytes(retention.capacity(tokens)));
        MemoryUse::new(self.weights, caches.fold(0, u64::saturating_add), self.scratch)
    }

    /// True where the size is not known.
    pub fn fits(&self, retention: &Retention, tokens: usize) -> bool {
        let MemoryUse { weights, cache, scratch, .. } = self.needs(retention, tokens);
        self.size.is_none_or(|size| cache.saturating_add(weights + scratch) <= size)
    }

    /// What one sequence of `tokens` leaves. It is without limit where the size is not known.
    pub fn spare_bytes(&self, retention: &Retention, tokens: usize) -> u64 {
        let MemoryUse { weights, cache, scratch, .. } = self.needs(retention, tokens);
        self.size
            .map_or(u64::MAX, |size| size.saturating_sub(cache.saturating_add(weights + scratch)))
    }

    /// `None` where this memory sets no known limit.
    pub fn longest_context(&self, retention: &Retention) -> Option<usize> {
        self.size.filter(|_| !self.caches.is_empty() || !self.fits(retention, 0))?;
        // A bisection, from the highest bit down.
        let steps = (PAGE_TOKENS.ilog2()..=MAX_CONTEXT.ilog2()).rev().map(|bit| 1 << bit);
        let longest = steps.fold(0, |tokens, step| match self.fits(retention, tokens + step) {
            true => tokens + step,
            false => tokens,
        });
        Some(longest.min(MAX_CONTEXT))
    }
}
