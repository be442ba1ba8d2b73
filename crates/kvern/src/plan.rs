//! What a session would take in memory, worked out without loading it.

use kvern_formats::PAGE_TOKENS;
use kvern_ops::{CacheShape, Capacity, PagePool};

use crate::budget::Budgets;
use crate::cache::Retention;
use crate::fit::{self, Fitted};
use crate::forward::Forward;
use crate::placement::Split;
use crate::{Device, MemoryUse, Model, Placement, Result, SessionOptions};

/// The memory of a session whose one sequence has filled its context, or of an engine whose slots
/// have filled its pool.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The context that was planned for, in tokens.
    pub context: usize,
    /// On the device and the host together. The cache includes recurrent states and checkpoints, and
    /// all three sizes include what drafts take.
    pub memory: MemoryUse,
    /// The cache's size over the keys and values that it holds. Scales, means, padding and the
    /// sequence's f16 rows all count. Recurrent states do not, and a model with nothing else has 32.
    pub bits_per_value: f64,
    /// The same without the sequence's f16 rows: what a long context approaches.
    pub page_bits_per_value: f64,
    /// The longest context that would fit if nothing else used the memory, whatever the model was
    /// trained for. `None` where the size of the memory is not known.
    pub longest_context: Option<usize>,
}

/// Works out what [`crate::Session::new`] and a full context would allocate. No weight is read.
pub fn plan(model: &Model, device: &Device, options: &SessionOptions) -> Result<Plan> {
    Ok(plan_with_placement(model, device, options)?.0)
}

/// The same, with where the session's parts would go.
#[doc(hidden)]
pub fn plan_with_placement(
    model: &Model,
    device: &Device,
    options: &SessionOptions,
) -> Result<(Plan, Placement)> {
    plan_sequences(model, device, options, 1)
}

/// The same for so many sequences, which share the context.
pub(crate) fn plan_sequences(
    model: &Model,
    device: &Device,
    options: &SessionOptions,
    sequences: usize,
) -> Result<(Plan, Placement)> {
    let context = options.context_for(model)?;
    let Fitted { device, options, context: fitted_context } =
        &fit::place(model, device, options, sequences)?;
    let forward = Forward::new(model, options)?;
    let retention = Retention::of(&forward.program, options);
    let shapes = || forward.program.caches().iter().map(|cache| cache.shape);

    let split = Split::new(&forward, device, options)?;
    let budgets = Budgets::of(&split, options, sequences);
    let capacity = retention.shared_capacity(sequences, context);
    let plan = Plan {
        context,
        memory: budgets.needs(context),
        bits_per_value: bits_per_value(shapes(), capacity, context),
        page_bits_per_value: bits_per_value(
            shapes(),
            Capacity::new(1, 0).with_window_pages(1),
            PAGE_TOKENS,
        ),
        longest_context: budgets.longest_context(),
    };
    Ok((plan, Placement { fitted_context: *fitted_context, ..split.placement() }))
}

fn bits_per_value(
    shapes: impl Iterator<Item = CacheShape>,
    capacity: Capacity,
    context: usize,
) -> f64 {
    let mut bytes = 0.0;
    let mut values = 0.0;
    for shape in shapes {
        let Some(layout) = shape.layout() else { continue };
        let positions = context.min(capacity.pages_in(PagePool::of(shape.window())) * PAGE_TOKENS);
        bytes += shape.bytes(capacity) as f64;
        values += (2 * layout.kv_heads() * layout.head_size()) as f64 * positions as f64;
    }
    if values > 0.0 { 8.0 * bytes / values } else { 32.0 }
}
