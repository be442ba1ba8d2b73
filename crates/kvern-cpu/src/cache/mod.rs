//! The ops on a paged cache, and what they prepare when a program loads.

mod append;
mod attend;
mod codes;
mod page;
mod queries;
mod seal;
mod softmax;
mod sparse;

use std::ops::Range;
use std::sync::Arc;

use kvern_formats::{CacheLayout, Encoding, MetricTables, PageLayout, Rope, Side, finite};
use kvern_ops::{Append, Attend, Attention, Op, PagePool, Program};

pub use self::append::append_needs;
use self::attend::Item;
pub use self::attend::{Operands, attend_needs};
use self::codes::ByteTable;
pub use self::seal::Sealer;
use crate::isa::{Extension, Isa};
use crate::rotate::Rotator;

/// The keys or the values of a layer.
struct SidePlan {
    layout: PageLayout,
    page_bytes: usize,
    rotator: Rotator,
    table: ByteTable,
    /// By KV head.
    windows: Vec<Range<usize>>,
}

impl SidePlan {
    fn new(layout: PageLayout, bias: u8) -> Self {
        Self {
            layout,
            page_bytes: layout.page_bytes(),
            rotator: Rotator::new(layout.rotation()),
            table: ByteTable::new(layout.ty(), bias),
            windows: (0..layout.kv_heads()).map(|head| layout.window(head)).collect(),
        }
    }

    /// How many times queries or weights are rounded to bytes, each time what the last left over.
    ///
    /// Once would cost codes of six bits or more some of their accuracy. It would also drop the
    /// many small weights beside a large one, and with them what the values have in common, unless
    /// a page's mean carries that part.
    #[inline(always)]
    fn passes(&self) -> usize {
        let ty = self.layout.ty();
        if matches!(ty.bits(), 6 | 8) || (self.layout.side() == Side::Value && !ty.is_sealed()) {
            2
        } else {
            1
        }
    }

    /// The parts of a head's window that have one scale for each row, with the index of those
    /// scales in the page.
    #[inline(always)]
    fn scale_groups(&self, head: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let window = self.windows[head].clone();
        let size = match self.layout.ty().encoding() {
            Encoding::Blocks(format) => format.values,
            Encoding::Dense(_) | Encoding::Sealed(_) => self.layout.stride(),
        };
        (window.start / size..window.end.div_ceil(size)).map(move |index| {
            (
                index,
                (index * size).saturating_sub(window.start)
                    ..((index + 1) * size).min(window.end) - window.start,
            )
        })
    }
}

/// What the cache ops of all layers with one shape share.
struct LayerPlan {
    layout: CacheLayout,
    heads: usize,
    /// The positions that a token sees, where the cache limits them.
    reach: Option<usize>,
    /// By [`Side`].
    sides: [SidePlan; 2],
    /// The most columns that any head's window or padded row takes, on either side.
    width: usize,
    extension: Extension,
}

impl LayerPlan {
    fn new(program: &Program, attention: &Attention, bias: u8, extension: Extension) -> Self {
        let layout = *program.layout(attention);
        let sides = [Side::Key, Side::Value].map(|side| SidePlan::new(*layout.page(side), bias));
        let widest = sides[0].layout.widest_window().max(sides[1].layout.widest_window());
        let (heads, reach) = (attention.heads, program.window(attention));
        Self { layout, heads, reach, sides, width: widest.next_multiple_of(32), extension }
    }

    fn side(&self, side: Side) -> &SidePlan {
        &self.sides[side as usize]
    }

    fn pool(&self) -> PagePool {
        PagePool::of(self.reach)
    }

    /// The query heads that share each KV head.
    fn group(&self) -> usize {
        self.heads / self.layout.kv_heads()
    }
}

/// A RoPE on one shape, with its turns for the current batch.
struct RopePlan {
    rope: Rope,
    layer: Arc<LayerPlan>,
    /// For sealed keys.
    metric: Option<MetricTables>,
    /// `[tokens, pairs]`; empty until a batch's first use.
    turns: Vec<[f32; 2]>,
}

/// A program's cache ops.
pub struct CacheOps {
    /// By op.
    layers: Vec<Option<Arc<LayerPlan>>>,
    /// By op: an index into `ropes`, for those that append.
    rope_of: Vec<usize>,
    ropes: Vec<RopePlan>,
    items: Vec<Item>,
}

impl CacheOps {
    pub fn new<S: Isa>(program: &Program, extension: Extension) -> Self {
        let count = program.ops().len();
        let mut ops = Self {
            layers: vec![None; count],
            rope_of: vec![0; count],
            ropes: Vec::new(),
            items: Vec::new(),
        };
        for (index, op) in program.ops().iter().enumerate() {
            let (Op::Append(Append { attention, .. }) | Op::Attend(Attend { attention, .. })) = op
            else {
                continue;
            };
            let shape = (*program.layout(attention), attention.heads, program.window(attention));
            let known = ops
                .layers
                .iter()
                .flatten()
                .find(|layer| (layer.layout, layer.heads, layer.reach) == shape)
                .cloned();
            let layer = known.unwrap_or_else(|| {
                Arc::new(LayerPlan::new(program, attention, S::BIAS, extension))
            });
            if let Op::Append(Append { rope, .. }) = op {
                let known = ops
                    .ropes
                    .iter()
                    .position(|plan| plan.rope == *rope && Arc::ptr_eq(&plan.layer, &layer));
                ops.rope_of[index] = known.unwrap_or_else(|| {
                    let keys = layer.layout.page(Side::Key);
                    let metric = keys.ty().is_sealed().then(|| MetricTables::new(keys, rope));
                    ops.ropes.push(RopePlan {
                        rope: rope.clone(),
                        layer: Arc::clone(&layer),
                        metric,
                        turns: Vec::new(),
                    });
                    ops.ropes.len() - 1
                });
            }
            ops.layers[index] = Some(layer);
        }
        ops
    }

    /// Forgets what was worked out for the last batch.
    pub fn begin_batch(&mut self) {
        self.ropes.iter_mut().for_each(|plan| plan.turns.clear());
    }
}

/// Copies values as an encoder takes them in, and pads them with zeros.
#[inline(always)]
pub fn copy_finite(values: &[f32], padded: &mut [f32]) {
    let (copy, padding) = padded.split_at_mut(values.len());
    copy.iter_mut().zip(values).for_each(|(copy, &value)| *copy = finite(value));
    padding.fill(0.0);
}
