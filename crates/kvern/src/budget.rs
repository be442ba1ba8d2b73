//! What the host's memory and each GPU's have to hold for a session: the weights, scratch,
//! and for all of its sequences their pages, slots, windows and recurrent states. A draft model
//! has all of those too.

use kvern_formats::PAGE_TOKENS;
use kvern_ops::{Backend, CacheId, CacheShape};

use crate::cache::Retention;
use crate::options::MAX_CONTEXT;
use crate::placement::{GpuPart, Split};
use crate::{DeviceKind, MemoryUse, SessionOptions};

/// What an integrated GPU holds is in the host's budget too.
pub(crate) struct Budgets {
    pub host: Budget,
    pub gpus: Vec<Budget>,
    /// All the devices together. It has no size.
    total: Budget,
}

impl Budgets {
    /// Where each device has all of its memory.
    pub fn of(split: &Split<'_>, options: &SessionOptions, sequences: usize) -> Self {
        Self::new(split, options, sequences, |gpu| gpu.backend.info().memory_bytes)
    }

    /// Where a GPU has what it may take now, less any margin: of a card's own memory, or of the share
    /// of unified memory that the system grants it.
    pub fn available(split: &Split<'_>, options: &SessionOptions, sequences: usize) -> Self {
        let margin = options.fit.margin.filter(|_| options.fit.is_on).unwrap_or(0);
        Self::new(split, options, sequences, |GpuPart { backend, program, .. }| {
            let whole = backend
                .info()
                .memory_bytes
                .filter(|_| backend.info().kind == DeviceKind::DiscreteGpu);
            Some(backend.available_bytes(program).or(whole)?.saturating_sub(margin))
        })
    }

    fn new(
        split: &Split<'_>,
        options: &SessionOptions,
        sequences: usize,
        size_of: impl Fn(&GpuPart<'_>) -> Option<u64>,
    ) -> Self {
        let empty = |backend: &dyn Backend, size| {
            let device = backend.info().name.clone();
            Budget { device, size, sequences, weights: 0, scratch: 0, caches: Vec::new() }
        };
        let host = empty(split.cpu, split.cpu.info().memory_bytes);
        let mut budgets = Self { host, gpus: Vec::new(), total: empty(split.cpu, None) };
        let draft = split.draft.as_deref().map(|(split, options)| (split, options));
        for (split, options) in [(split, options)].into_iter().chain(draft) {
            let retention = Retention::of(&split.forward.program, options);
            let caches = split.forward.program.caches();
            let mut is_on_card = vec![false; caches.len()];
            for gpu in &split.gpus {
                let GpuPart { backend, program, .. } = gpu;
                let known = budgets.gpus.iter().position(|it| it.device == backend.info().name);
                let index = known.unwrap_or_else(|| {
                    budgets.gpus.push(empty(*backend, size_of(gpu)));
                    budgets.gpus.len() - 1
                });
                let is_discrete = backend.info().kind == DeviceKind::DiscreteGpu;
                let (weights, scratch) = (program.weight_bytes(), backend.scratch_bytes(program));
                budgets.gpus[index].add(weights, scratch);
                budgets.total.add(weights, scratch);
                if !is_discrete {
                    budgets.host.add(weights, scratch);
                }
                for CacheId(cache) in
                    program.used_caches().filter(|it| program.caches()[it.0].host.is_none())
                {
                    budgets.gpus[index].caches.push((caches[cache].shape, retention));
                    is_on_card[cache] = is_discrete;
                }
            }
            let program = split.cpu_program();
            let weights = program.weight_bytes() + split.absent_expert_bytes();
            let scratch =
                if program.ops().is_empty() { 0 } else { split.cpu.scratch_bytes(&program) };
            budgets.host.add(weights, scratch);
            budgets.total.add(weights, scratch);
            for (cache, is_on_card) in caches.iter().zip(is_on_card) {
                budgets.total.caches.push((cache.shape, retention));
                budgets.host.caches.extend((!is_on_card).then_some((cache.shape, retention)));
            }
        }
        budgets
    }

    /// On all the devices together, where the sequences share so many tokens.
    pub fn needs(&self, tokens: usize) -> MemoryUse {
        self.total.needs(tokens)
    }

    /// The most tokens that every memory has room for. `None` where none sets a known limit.
    pub fn longest_context(&self) -> Option<usize> {
        self.gpus.iter().chain([&self.host]).filter_map(Budget::longest_context).min()
    }
}

/// What one memory has to hold, for any number of tokens that its sequences share.
#[derive(Clone)]
pub(crate) struct Budget {
    pub device: String,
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
    fn add(&mut self, weights: u64, scratch: u64) {
        self.weights += weights;
        self.scratch += scratch;
    }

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
