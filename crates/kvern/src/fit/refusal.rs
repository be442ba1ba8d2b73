//! Refuses a session that its GPU has no room for, and finds the changes that would make room.

use std::fmt;

use kvern_formats::PAGE_TOKENS;

use crate::budget::{Budget, Budgets};
use crate::forward::Forward;
use crate::placement::Split;
use crate::{CacheType, Device, Error, MemoryUse, Model, Result, SessionOptions};

/// A session that needs more of a GPU's memory than it can have. Each of the changes that are given
/// would make it fit alone.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortage {
    /// The GPU's name.
    pub device: String,
    /// The bytes that the session could have.
    pub available: u64,
    /// What it needs there.
    pub needed: MemoryUse,
    /// The tokens that the cache was sized for.
    pub tokens: usize,
    /// The longest [`SessionOptions::context`].
    pub context: Option<usize>,
    /// The most faithful of `kv4` and `kv3`, for both keys and values.
    pub cache_type: Option<CacheType>,
    /// The most [`SessionOptions::gpu_layers`].
    pub gpu_layers: usize,
    /// The sequences that share the cache: 1, or an engine's slots.
    pub slots: usize,
    /// The most [`EngineOptions::slots`](crate::EngineOptions::slots).
    pub fitting_slots: Option<usize>,
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, available, needed, tokens, slots, .. } = self;
        let slots = if *slots > 1 { format!(" in {slots} slots") } else { String::new() };
        let [available, weights, cache, scratch] =
            [*available, needed.weights, needed.cache, needed.scratch]
                .map(|bytes| bytes as f64 / f64::from(1 << 20));
        write!(
            f,
            "{device} has {available:.1} MiB available, and this needs {:.1} MiB: {weights:.1} for \
             weights, {cache:.1} for a cache of {tokens} tokens{slots} and {scratch:.1} for scratch",
            weights + cache + scratch
        )
    }
}

/// A context that was asked for must fit whole. The default one grows as it fills, so a page will do.
pub(crate) fn check(
    model: &Model,
    device: &Device,
    options: &SessionOptions,
    slots: usize,
    split: &Split<'_>,
) -> Result<()> {
    let tokens = options.context.unwrap_or(PAGE_TOKENS);
    let budgets = Budgets::available(split, options, slots).gpus;
    let Some(budget) = budgets.iter().find(|budget| !budget.fits(tokens)) else {
        return Ok(());
    };
    let fits = |changed: SessionOptions| {
        let Ok(forward) = Forward::new(model, &changed) else { return false };
        Split::new(&forward, device, &changed).is_ok_and(|split| {
            Budgets::available(&split, &changed, slots).gpus.iter().all(|it| it.fits(tokens))
        })
    };
    let fits_as =
        |&ty: &CacheType| fits(SessionOptions { key_type: ty, value_type: ty, ..options.clone() });
    let fits_with =
        |&layers: &usize| fits(SessionOptions { gpu_layers: Some(layers), ..options.clone() });
    Err(Error::DoesNotFit(Box::new(Shortage {
        device: budget.device.clone(),
        available: budget.size.unwrap_or(0),
        needed: budget.needs(tokens),
        tokens,
        context: budgets
            .iter()
            .filter_map(Budget::longest_context)
            .min()
            .filter(|&tokens| tokens > 0),
        cache_type: [CacheType::Kv4, CacheType::Kv3].into_iter().find(fits_as),
        gpu_layers: Vec::from_iter(1..split.placement().gpu_layers).partition_point(fits_with),
        slots,
        fitting_slots: budget.most_sequences(tokens),
    })))
}
