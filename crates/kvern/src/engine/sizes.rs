//! From an engine's options to those of its session, and the size of its pool.

use kvern_formats::PAGE_TOKENS;

use super::EngineOptions;
use crate::budget::Budgets;
use crate::error::require;
use crate::fit::{self, Fitted};
use crate::forward::Forward;
use crate::placement::Split;
use crate::{Device, Model, Result, SessionOptions};

const MAX_SLOTS: usize = 256;

pub(super) struct Sizes {
    /// Its context is what must fit a GPU whole.
    pub session: SessionOptions,
    pub pool_tokens: usize,
    /// The most tokens in one request.
    pub context: usize,
}

impl Sizes {
    pub fn of(
        model: &Model,
        device: &Device,
        session_options: &SessionOptions,
        &EngineOptions { slots, pool_tokens, .. }: &EngineOptions,
    ) -> Result<Self> {
        require!((1..=MAX_SLOTS).contains(&slots), "there are 1 to {MAX_SLOTS} slots, not {slots}");
        let context = session_options.context_for(model)?;
        let mut session = session_options.clone();
        // Each request that is decoding needs a token of every step.
        session.step_tokens = session.step_tokens.max(slots);
        session.step_outputs = session.step_outputs.max(slots);
        session.context = pool_tokens.or(session.context);
        let pool_tokens = match pool_tokens {
            Some(given) => given,
            None => usual_pool(model, device, &session, slots, context)?,
        };
        Ok(Self { session, pool_tokens, context: context.min(pool_tokens) })
    }
}

/// A full context for each slot, or half of what there is memory for.
fn usual_pool(
    model: &Model,
    device: &Device,
    options: &SessionOptions,
    slots: usize,
    context: usize,
) -> Result<usize> {
    let Fitted { device, options, context: fitted } = &fit::place(model, device, options, slots)?;
    let forward = Forward::new(model, options)?;
    let split = Split::new(&forward, device, options)?;
    let Some(longest) = Budgets::available(&split, options, slots).longest_context() else {
        return Ok(context);
    };
    let affordable = (longest / 2).max(PAGE_TOKENS);
    // Room has been made for these.
    let least = fitted.or(options.context).or(options.fit.context).unwrap_or(0);
    Ok(context.saturating_mul(slots).min(affordable).max(least))
}
