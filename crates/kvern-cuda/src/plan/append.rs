//! Storing keys and values, and sealing the pages that fill.

use bytemuck::{Pod, Zeroable};
use kvern_formats::{
    CacheLayout, Encoding, MAX_HEAD_SIZE, MetricTables, PAGE_TOKENS, RopePairing, SCALE_TRIALS,
    STRIP_COLUMNS, Side,
};
use kvern_ops::{Append, Attention, Program, Result};

use super::pages::{Cache, Pages, SIDES, has_dense_rotation};
use super::{Needs, Step};
use crate::constants::Constant;
use crate::kernel::{Kernel, WARP};
use crate::tables::Table;

pub(super) const WARPS: usize = 8;
const METRIC_BLOCK: usize = 128;
/// A block's lower triangle, in whole bands of 16 rows.
const METRIC_FLOATS: usize = METRIC_BLOCK * (METRIC_BLOCK + 16) / 2;
/// The most heads of pages that are sealed at a time, which bounds the scratch.
const HEADS_AT_ONCE: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AppendParameters {
    cache: Cache,
    rows: [u64; 3],
    norms: [u64; 3],
    frequencies: u64,
    epsilons: [f32; 3],
    fills_spares_only: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Moments {
    cache: Cache,
    completing: u64,
    to_last_row: u64,
    products: u64,
    half_rotated: u64,
    pairs: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Factor {
    keys: Pages,
    half_rotated: u64,
    factors: u64,
    damping: f32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Seal {
    pub cache: Cache,
    pub completing: u64,
    pub factors: u64,
    pub row_scales: u64,
    counters: u64,
    trials: [f32; SCALE_TRIALS.len()],
    pub first_side: u32,
    padding: u32,
}

/// The turns, a head for each warp, and a whole row of a type with blocks, before and after any
/// dense rotation.
fn append_shared_bytes(layout: &CacheLayout) -> usize {
    let pages = SIDES.map(|side| layout.page(side));
    let with_blocks =
        pages.iter().filter(|page| matches!(page.ty().encoding(), Encoding::Blocks(_)));
    4 * (MAX_HEAD_SIZE * (1 + WARPS)
        + with_blocks
            .map(|page| page.columns() * (1 + usize::from(has_dense_rotation(page))))
            .max()
            .unwrap_or(0))
}

fn pages_at_once(program: &Program, layout: &CacheLayout) -> usize {
    (HEADS_AT_ONCE / layout.kv_heads()).clamp(1, program.limits().tokens)
}

/// The sizes of the half-rotated moments, of the metric's factors, and of the rows' scales.
fn seal_work(program: &Program, layout: &CacheLayout) -> [usize; 3] {
    let (heads, keys) =
        (pages_at_once(program, layout) * layout.kv_heads(), layout.page(Side::Key));
    let stride = if keys.ty().is_sealed() { keys.stride() } else { 0 };
    [(stride + 1) * stride, stride.div_ceil(METRIC_BLOCK) * METRIC_FLOATS, 2 * PAGE_TOKENS]
        .map(|values| 4 * heads * values)
}

fn moments_shared_bytes(stride: usize) -> usize {
    2 * stride * PAGE_TOKENS + 4 * STRIP_COLUMNS * stride
}

impl Needs {
    pub(super) fn add_append(&mut self, program: &Program, op: &Append) -> Result<()> {
        self.add_cache(program, &op.attention)?;
        self.add_floats(op.head_norms.iter().flatten().map(|norm| &norm.weight));
        self.constants.add(Constant::Frequencies(op.rope.clone()));
        let layout = program.layout(&op.attention);
        self.check_shared("rows of this width", append_shared_bytes(layout))?;
        let keys = layout.page(Side::Key);
        if keys.ty().is_sealed() {
            self.check_shared("sealing keys of this size", moments_shared_bytes(keys.stride()))?;
            self.constants.add(Constant::Metric(*keys, op.rope.clone()));
        }
        if layout.is_sealed() {
            self.add_work(seal_work(program, layout));
        }
        Ok(())
    }
}

impl Step<'_> {
    fn append_parameters(&self, attention: &Attention) -> Result<AppendParameters> {
        let rows = [attention.key, attention.value, attention.query].map(|id| self.buffer(id));
        Ok(AppendParameters { cache: self.cache(attention)?, rows, ..Zeroable::zeroed() })
    }

    fn append_kernel(&self, attention: &Attention, op: Option<&Append>) -> Kernel {
        let layout = self.program.layout(attention);
        let holds_matrix = SIDES.into_iter().any(|side| has_dense_rotation(layout.page(side)));
        self.cache_kernel("append", WARPS, attention)
            .with_blocks(if holds_matrix { 2 } else { 4 })
            .with("pairs", op.map_or(0, |op| op.rope.pairs()))
            .with(
                "has_adjacent_pairs",
                op.is_some_and(|op| op.rope.pairing() == RopePairing::Adjacent),
            )
            .with("has_norms", op.is_some_and(|op| op.head_norms.is_some()))
    }

    /// Puts the rows of the step's whole pages where attention reads them, as an append would.
    pub(super) fn fill_spare_slots(&mut self, attention: &Attention) -> Result<()> {
        let parameters =
            AppendParameters { fills_spares_only: 1, ..self.append_parameters(attention)? };
        self.push(self.append_kernel(attention, None).launch(
            [self.shape.tokens, 2, 1],
            append_shared_bytes(self.program.layout(attention)),
            parameters,
        ));
        Ok(())
    }

    pub(super) fn append(&mut self, op: &Append) -> Result<()> {
        let norms =
            op.head_norms.as_ref().map_or([None; 3], |[query, key]| [Some(key), None, Some(query)]);
        let parameters = AppendParameters {
            norms: norms.map(|norm| self.floats(norm.map(|norm| &norm.weight))),
            frequencies: self.constant(Constant::Frequencies(op.rope.clone())),
            epsilons: norms.map(|norm| norm.map_or(0.0, |norm| norm.epsilon)),
            ..self.append_parameters(&op.attention)?
        };
        let grid = [self.shape.tokens, 2 + op.attention.heads.div_ceil(WARPS), 1];
        let layout = self.program.layout(&op.attention);
        let (kernel, shared_bytes) =
            (self.append_kernel(&op.attention, Some(op)), append_shared_bytes(layout));
        self.push(kernel.launch(grid, shared_bytes, parameters));

        let at_once = pages_at_once(self.program, layout);
        for first in (0..self.shape.completing).step_by(at_once).filter(|_| layout.is_sealed()) {
            let completing = self.table(Table::Completing) + 4 * first as u64;
            self.seal_pages(
                op,
                parameters.cache,
                completing,
                at_once.min(self.shape.completing - first),
            );
        }
        Ok(())
    }

    fn seal_pages(&mut self, op: &Append, cache: Cache, completing: u64, pages: usize) {
        let layout = self.program.layout(&op.attention);
        let [half_rotated, factors, row_scales] = self.work(seal_work(self.program, layout));
        let sealed: Vec<_> =
            SIDES.into_iter().filter(|&side| layout.page(side).ty().is_sealed()).collect();
        let (heads, stride, pairs) =
            (pages * layout.kv_heads(), layout.page(sealed[0]).stride(), op.rope.pairs());
        if sealed[0] == Side::Key {
            let to_last_row =
                self.constant(Constant::Metric(*layout.page(Side::Key), op.rope.clone()));
            let products = to_last_row + (8 * PAGE_TOKENS * pairs) as u64;
            let moments = Moments {
                cache,
                completing,
                to_last_row,
                products,
                half_rotated,
                pairs: pairs as u32,
                padding: 0,
            };
            let grid = [heads, stride / STRIP_COLUMNS, 1];
            self.push(self.cache_kernel("moments", WARPS, &op.attention).launch(
                grid,
                moments_shared_bytes(stride),
                moments,
            ));

            let factor = Factor {
                keys: cache.sides[0],
                half_rotated,
                factors,
                damping: MetricTables::DAMPING,
                padding: 0,
            };
            let shared_bytes = 4 * (METRIC_BLOCK * (METRIC_BLOCK + 1) + 2 * WARPS * stride);
            self.push(self.cache_kernel("factor", WARPS, &op.attention).launch(
                [heads, stride.div_ceil(METRIC_BLOCK), 1],
                shared_bytes,
                factor,
            ));
        }
        let seal = Seal {
            cache,
            completing,
            factors,
            row_scales,
            first_side: sealed[0] as u32,
            ..Zeroable::zeroed()
        };
        self.push_seal(
            self.cache_kernel("seal", WARPS, &op.attention),
            seal,
            stride,
            [heads, sealed.len()],
        );
    }

    pub(super) fn push_seal(
        &mut self,
        kernel: Kernel,
        seal: Seal,
        stride: usize,
        [heads, sides]: [usize; 2],
    ) {
        let seal = Seal { counters: self.memory.counters.address(), trials: SCALE_TRIALS, ..seal };
        let floats = WARP * (stride + 4) + stride + PAGE_TOKENS + 2 * WARPS * WARP;
        let metric_floats = if seal.first_side == Side::Key as u32 { METRIC_FLOATS } else { 0 };
        let bytes =
            |kept_columns| 4 * (floats + metric_floats) + kept_columns * SCALE_TRIALS.len() * WARP;
        let kept_columns =
            if bytes(stride) <= self.traits.shared_bytes { stride } else { METRIC_BLOCK };
        let (kernel, shared_bytes) =
            (kernel.with("kept_columns", kept_columns), bytes(kept_columns));
        self.push(kernel.with_blocks(2).launch(
            [PAGE_TOKENS / WARP, heads, sides],
            shared_bytes,
            seal,
        ));
    }
}
