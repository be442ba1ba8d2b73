//! Placing a model that is too large for its GPU, or else refusing it.
//!
//! Room is found where that costs the least speed: on the machine's other cards, then by leaving
//! experts in RAM, and last by giving whole layers to the CPU. What the caller has set stays as it is.

mod refusal;
#[cfg(test)]
mod tests;

use kvern_formats::PAGE_TOKENS;

pub use self::refusal::Shortage;
pub(crate) use self::refusal::check;
use crate::budget::Budgets;
use crate::cache::Retention;
use crate::error::require;
use crate::forward::Forward;
use crate::placement::Split;
use crate::step::choose_step;
use crate::{Device, Model, Result, SessionOptions};

/// For the driver's own needs, and for its rounding of each allocation.
const USUAL_MARGIN: u64 = 512 << 20;
/// A context that nobody has asked for gets room for so many tokens, or for more if they are this cheap.
const LEAST_CONTEXT: usize = 8192;
const USUAL_CACHE_BYTES: u64 = 512 << 20;

/// What becomes of a model that its GPU has no room for.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FitOptions {
    /// Whether it is placed as well as it can be. Otherwise it is refused, with
    /// [`Error::DoesNotFit`](crate::Error::DoesNotFit).
    pub is_on: bool,
    /// The bytes to leave free on each GPU. By default a model that fits is left whole, and any other
    /// leaves 512 MiB.
    pub margin: Option<u64>,
    /// The tokens to leave room for, unless [`SessionOptions::context`] is given. By default a model
    /// that fits is left whole, and any other gets 8,192, or more if 512 MiB holds those.
    pub context: Option<usize>,
}

impl Default for FitOptions {
    fn default() -> Self {
        Self { is_on: true, margin: None, context: None }
    }
}

/// The GPUs and the options with which a session is loaded.
#[derive(Clone)]
pub(crate) struct Fitted {
    pub device: Device,
    pub options: SessionOptions,
    /// If anything has moved in order to fit, the tokens that were left room for.
    pub context: Option<usize>,
}

/// Chooses the step too. What cannot be made to fit is returned as it was asked for.
pub(crate) fn place(
    model: &Model,
    device: &Device,
    options: &SessionOptions,
    sequences: usize,
) -> Result<Fitted> {
    let mut device = device.clone();
    let shares = options.gpu_shares.iter().rposition(|&share| share > 0).map_or(0, |last| last + 1);
    if shares > device.gpus().len() {
        device = device.with_other_cards();
    }
    let count = device.gpus().len();
    require!(
        count == 0 || shares <= count,
        "the layers are split among {shares} GPUs, and there are {count}"
    );

    let most = options.context_for(model)?;
    let asked = options.context.or(options.fit.context.map(|tokens| tokens.min(most)));
    let mut search =
        Search { model, device: device.clone(), sequences, tokens: asked.unwrap_or(PAGE_TOKENS) };
    if options.fit.is_on && count > 0 && !search.try_fit(options)? {
        search.tokens = asked.map_or_else(|| usual_context(model, options, most), Ok)?;
        let mut options = options.clone();
        options.fit.margin.get_or_insert(USUAL_MARGIN);
        if let Some(options) = search.find(options)? {
            return Ok(Fitted { device: search.device, options, context: Some(search.tokens) });
        }
    }
    let options = choose_step(model, &device, options, sequences)?;
    Ok(Fitted { device, options, context: None })
}

fn usual_context(model: &Model, options: &SessionOptions, most: usize) -> Result<usize> {
    let program = Forward::new(model, options)?.program;
    let retention = Retention::of(&program, options);
    let bytes = |tokens| -> u64 {
        program.caches().iter().map(|cache| cache.shape.bytes(retention.capacity(tokens))).sum()
    };
    let page_bytes = bytes(LEAST_CONTEXT + PAGE_TOKENS) - bytes(LEAST_CONTEXT);
    let cheap = PAGE_TOKENS.saturating_mul((USUAL_CACHE_BYTES / page_bytes.max(1)) as usize);
    Ok(cheap.max(LEAST_CONTEXT).min(most))
}

struct Search<'a> {
    model: &'a Model,
    device: Device,
    sequences: usize,
    /// What the cache must have room for.
    tokens: usize,
}

impl Search<'_> {
    fn inspect<T>(&self, options: &SessionOptions, ask: impl FnOnce(&Split<'_>) -> T) -> Result<T> {
        let forward = Forward::new(self.model, options)?;
        Ok(ask(&Split::new(&forward, &self.device, options)?))
    }

    /// Options that are refused for another reason do not fit either.
    fn fits(&self, options: &SessionOptions) -> bool {
        self.try_fit(options).unwrap_or(false)
    }

    fn try_fit(&self, options: &SessionOptions) -> Result<bool> {
        let fits = |split: &Split<'_>| {
            let budgets = Budgets::available(split, options, self.sequences);
            budgets.gpus.iter().all(|budget| budget.fits(self.tokens))
        };
        self.inspect(options, fits)
    }

    /// The options with the largest number below `end` that fits, where smaller ones take less room.
    fn largest(
        &self,
        end: usize,
        with: impl Fn(usize) -> SessionOptions,
    ) -> Option<SessionOptions> {
        let count = Vec::from_iter(0..end).partition_point(|&number| self.fits(&with(number)));
        count.checked_sub(1).map(with)
    }

    fn with_step(&self, options: &SessionOptions) -> Result<SessionOptions> {
        let sized = SessionOptions { context: Some(self.tokens), ..options.clone() };
        let step_tokens =
            choose_step(self.model, &self.device, &sized, self.sequences)?.step_tokens;
        Ok(SessionOptions { step_tokens, ..options.clone() })
    }

    fn find(&mut self, mut options: SessionOptions) -> Result<Option<SessionOptions>> {
        if options.gpu_shares.is_empty() {
            self.device = self.device.with_other_cards();
        }
        if self.fits(&options) {
            return self.with_step(&options).map(Some);
        }
        let layers = self.model.layers.iter().enumerate();
        let mixtures = Vec::from_iter(
            layers.filter_map(|(index, it)| Some((index, it.feed_forward.mixture()?))),
        );
        if let Some(experts) = mixtures.iter().map(|(_, mixture)| mixture.experts()).max()
            && options.experts_in_ram.is_empty()
        {
            // One more layer is that of any MTP block.
            options.experts_in_ram = Vec::from_iter(0..=self.model.layers.len());
            if self.fits(&options) {
                return self.fill_with_experts(options, experts);
            }
        }
        if options.gpu_layers.is_some() {
            return Ok(None);
        }
        let with_layers = |count| SessionOptions { gpu_layers: Some(count), ..options.clone() };
        Ok(self.largest(self.model.layers.len() + 1, with_layers))
    }

    /// Gives the room that is left to experts: some of each layer where the GPU can share a layer's
    /// with the CPU, and otherwise whole layers.
    fn fill_with_experts(
        &self,
        options: SessionOptions,
        experts: usize,
    ) -> Result<Option<SessionOptions>> {
        if self.inspect(&options, |split| split.shares_experts())? {
            // Each long step streams the absent experts, so its size decides the speed of a prompt.
            let options = self.with_step(&options)?;
            return Ok(self.largest(experts, |count| SessionOptions {
                resident_experts: count,
                ..options.clone()
            }));
        }
        let all = options.experts_in_ram.len();
        Ok(self.largest(all, |on_gpu| SessionOptions {
            experts_in_ram: Vec::from_iter(0..all - on_gpu),
            ..options.clone()
        }))
    }
}
