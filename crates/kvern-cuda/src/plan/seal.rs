//! Sealing the pages that a step fills.
//!
//! A whole page is sealed right after its layer's append, since later tokens of the step read it.
//! One that fills in its sequence's slot is not read before the next step. So those wait until the
//! step's end, and are then sealed for all layers and sequences together, which fills the card.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use kvern_formats::{CacheLayout, MetricTables, PAGE_TOKENS, SCALE_TRIALS, STRIP_COLUMNS, Side};
use kvern_ops::{Append, Op, Program, Region, Result};

use super::pages::{Cache, Pages, SIDES};
use super::{Needs, Step};
use crate::constants::Constant;
use crate::driver::Traits;
use crate::kernel::{Kernel, Launch, WARP};
use crate::tables::{Table, most_whole_pages};

const METRIC_WARPS: usize = 8;
pub(super) const SEAL_WARPS: usize = SCALE_TRIALS.len();
/// The blocks that share the rows of a page's head.
const RUNS: usize = PAGE_TOKENS / WARP;
/// The most layers in one launch.
pub(crate) const MAX_SEALED_LAYERS: usize = 32;
const METRIC_BLOCK: usize = 128;
/// The rows of the metric that the kernels take together.
const BAND: usize = 16;
/// A block's lower triangle, in whole bands.
const METRIC_FLOATS: usize = METRIC_BLOCK * (METRIC_BLOCK + BAND) / 2;
/// The most scratch for the pages that are sealed at a time, unless one page needs more.
const MOST_WORK_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FullPages {
    segments: u64,
    segment_count: u32,
    padding: u32,
    /// Each one's keys, values and slots.
    layers: [[u64; 3]; MAX_SEALED_LAYERS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Moments {
    cache: Cache,
    full: FullPages,
    to_last_row: u64,
    products: u64,
    half_rotated: u64,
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
    full: FullPages,
    factors: u64,
    pub row_scales: u64,
    spilled_rows: u64,
    counters: u64,
    trials: [f32; SCALE_TRIALS.len()],
}

/// For one page, the sizes of the half-rotated moments, of the metric's factors, and of the rows' scales.
fn page_work(layout: &CacheLayout) -> [usize; 3] {
    let keys = layout.page(Side::Key);
    let stride = if keys.ty().is_sealed() { keys.stride() } else { 0 };
    [(stride + 1) * stride, stride.div_ceil(METRIC_BLOCK) * METRIC_FLOATS, 2 * PAGE_TOKENS]
        .map(|values| 4 * layout.kv_heads() * values)
}

/// Enough for a prompt's step in one layer, or for one page in each layer.
fn pages_at_once(program: &Program, layout: &CacheLayout) -> usize {
    let wanted = most_whole_pages(program).max(program.caches().len());
    wanted.min(MOST_WORK_BYTES / page_work(layout).iter().sum::<usize>()).max(1)
}

fn work(program: &Program, layout: &CacheLayout) -> [usize; 3] {
    page_work(layout).map(|bytes| bytes * pages_at_once(program, layout))
}

/// The kernel for the moments, and its shared memory: one that holds all of a page's queries if they
/// fit the card, or else a quarter of them.
fn moments_kernel(stride: usize, traits: Traits) -> (&'static str, usize) {
    let bytes = |tokens: usize| 2 * stride * tokens + 4 * (STRIP_COLUMNS + 1) * stride;
    match bytes(PAGE_TOKENS) <= traits.shared_bytes {
        true => ("moments_128", bytes(PAGE_TOKENS)),
        false => ("moments_32", bytes(PAGE_TOKENS / 4)),
    }
}

impl Needs {
    pub(super) fn add_sealing(&mut self, program: &Program, op: &Append) -> Result<()> {
        let layout = program.layout(&op.attention);
        let keys = layout.page(Side::Key);
        if keys.ty().is_sealed() {
            let (_, shared_bytes) = moments_kernel(keys.stride(), self.traits);
            self.check_shared("sealing keys of this size", shared_bytes)?;
            self.constants.add(Constant::Metric(*keys, op.rope.clone()));
        }
        if layout.is_sealed() {
            self.add_work(work(program, layout));
        }
        Ok(())
    }
}

impl Step<'_> {
    pub(super) fn seal_whole_pages(&mut self, op: &Append) -> Result<()> {
        self.seal_layers(&[op], Table::WholePages, self.shape.whole_pages)
    }

    /// Whether the latest launch seals keys of this layout, in scratch that ends by `address`. The
    /// next kernel then starts only after the append has ended, and may use the scratch from there on.
    pub(super) fn is_sealing_below(&self, layout: &CacheLayout, address: u64) -> bool {
        let is_seal = |launch: &Launch| matches!(launch.kernel.module, "seal_0" | "seal_1");
        if !layout.page(Side::Key).ty().is_sealed() || !self.launches.last().is_some_and(is_seal) {
            return false;
        }
        let parts = work(self.program, layout);
        let ([.., last_start], [.., last_bytes]) = (self.work(parts), parts);
        last_start + last_bytes as u64 <= address
    }

    /// Whether the step's whole pages take no more than one block of `seal` on each multiprocessor.
    pub(super) fn sealing_leaves_room(&self, layout: &CacheLayout) -> bool {
        RUNS * self.shape.whole_pages * layout.kv_heads() <= self.traits.multiprocessors
    }

    /// Seals the pages that `count` segments have filled in their slots, in all the step's layers.
    pub(super) fn seal_open_pages(&mut self, count: usize) -> Result<()> {
        let program = self.program;
        let are_alike = |a: &Append, b: &Append| {
            let [first, second] = [a, b].map(|op| program.caches()[op.attention.cache.0].shape);
            first == second && a.rope == b.rope
        };
        let mut groups: Vec<Vec<&Append>> = Vec::new();
        for op in self.ops {
            let Op::Append(op) = op else { continue };
            match groups.iter_mut().find(|group| are_alike(group[0], op)) {
                Some(group) => group.push(op),
                None => groups.push(vec![op]),
            }
        }
        groups.iter().try_for_each(|layers| self.seal_layers(layers, Table::FilledPages, count))
    }

    /// Seals the pages of the first `count` segments in a table, in as few rounds as scratch allows.
    fn seal_layers(&mut self, layers: &[&Append], table: Table, count: usize) -> Result<()> {
        let layout = self.program.layout(&layers[0].attention);
        if !layout.is_sealed() {
            return Ok(());
        }
        let at_once = pages_at_once(self.program, layout);
        for layers in layers.chunks(at_once.min(MAX_SEALED_LAYERS)) {
            let segments_at_once = at_once / layers.len();
            for first in (0..count).step_by(segments_at_once) {
                self.seal_round(layers, table, first..count.min(first + segments_at_once))?;
            }
        }
        Ok(())
    }

    fn seal_round(
        &mut self,
        layers: &[&Append],
        table: Table,
        segments: Range<usize>,
    ) -> Result<()> {
        let mut full = FullPages {
            segments: self.table(table) + 4 * segments.start as u64,
            segment_count: segments.len() as u32,
            ..Zeroable::zeroed()
        };
        for (addresses, op) in full.layers.iter_mut().zip(layers) {
            let memory = self.memory.cache(op.attention.cache)?;
            *addresses = Region::ALL.map(|region| memory.address(region));
        }
        let op = layers[0];
        let layout = self.program.layout(&op.attention);
        let heads = layers.len() * segments.len() * layout.kv_heads();
        let [half_rotated, factors, row_scales] = self.work(work(self.program, layout));
        let sealed =
            Vec::from_iter(SIDES.into_iter().filter(|&side| layout.page(side).ty().is_sealed()));
        let seal = Seal {
            cache: self.cache(&op.attention)?,
            full,
            factors,
            row_scales,
            // The metric has been factored by then, and at such widths its moments take more room.
            spilled_rows: half_rotated,
            ..Zeroable::zeroed()
        };
        if sealed[0] == Side::Key {
            self.fit_metric(op, &seal, heads, half_rotated);
        }
        let kernel = self.cache_kernel("seal_0", SEAL_WARPS, &op.attention);
        self.push_seal(kernel, seal, layout.page(sealed[0]).stride(), heads, &sealed);
        Ok(())
    }

    /// Leaves the factors of the metric under which `seal` will round the keys.
    fn fit_metric(&mut self, op: &Append, seal: &Seal, heads: usize, half_rotated: u64) {
        let keys = self.program.layout(&op.attention).page(Side::Key);
        let stride = keys.stride();
        let pairs = op.rope.pairs();
        let to_last_row = self.constant(Constant::Metric(*keys, op.rope.clone()));
        let moments = Moments {
            cache: seal.cache,
            full: seal.full,
            to_last_row,
            products: to_last_row + (8 * PAGE_TOKENS * pairs) as u64,
            half_rotated,
        };
        let (module, shared_bytes) = moments_kernel(stride, self.traits);
        let kernel = self
            .cache_kernel(module, METRIC_WARPS, &op.attention)
            .with("pairs", pairs)
            .with_blocks(2);
        let grid = [heads, stride / STRIP_COLUMNS, 1];
        self.push(kernel.launch(grid, shared_bytes, moments));

        let factor = Factor {
            keys: seal.cache.sides[0],
            half_rotated,
            factors: seal.factors,
            damping: MetricTables::DAMPING,
            padding: 0,
        };
        let kernel = self.cache_kernel("factor", METRIC_WARPS, &op.attention).with_blocks(2);
        // The padded matrix, and one band of its factor.
        let mut shared_bytes = 4 * METRIC_BLOCK * (METRIC_BLOCK + 8 + BAND);
        // Everything waits for these blocks. A few take all the shared memory, so that no others slow them.
        let grid = [heads, stride.div_ceil(METRIC_BLOCK), 1];
        if self.traits.overlaps_kernels && 4 * grid[0] * grid[1] <= self.traits.multiprocessors {
            shared_bytes = self.traits.shared_bytes;
        }
        self.push(kernel.launch(grid, shared_bytes, factor));
    }

    /// If `sides` has the keys, this must come right after [`Self::fit_metric`].
    pub(super) fn push_seal(
        &mut self,
        mut kernel: Kernel,
        seal: Seal,
        stride: usize,
        heads: usize,
        sides: &[Side],
    ) {
        let seal = Seal { counters: self.memory.counters.address(), trials: SCALE_TRIALS, ..seal };
        let has_keys = sides.contains(&Side::Key);
        // The parts of the kernel's `Shared`.
        let threads = kernel.threads;
        let feedback_floats = if has_keys { threads * BAND + METRIC_FLOATS } else { 0 };
        let other_bytes = 4 * (stride + PAGE_TOKENS + 3 * threads + feedback_floats);
        let level_bytes = |kept_columns| if has_keys { kept_columns * threads } else { 0 };
        let mut row_bytes = 4 * stride * (WARP + 4);
        // Without a metric, the rows fit every card.
        if row_bytes + other_bytes + level_bytes(METRIC_BLOCK) > self.traits.shared_bytes {
            kernel.module = "seal_1";
            row_bytes = 0;
        }
        let bytes = |kept_columns| row_bytes + other_bytes + level_bytes(kept_columns);
        let kept_columns =
            if bytes(stride) <= self.traits.shared_bytes { stride } else { METRIC_BLOCK };
        let kernel = kernel
            .with("kept_columns", kept_columns)
            .with("seals_keys", has_keys)
            .with("seals_values", sides.contains(&Side::Value))
            .with_blocks(2);
        // Each side gets its own blocks if no two must then share a multiprocessor. The scratch for
        // spilled rows holds only one side.
        let parts_sides =
            row_bytes > 0 && sides.len() * RUNS * heads <= self.traits.multiprocessors;
        let grid = [RUNS, heads, if parts_sides { sides.len() } else { 1 }];
        self.push(kernel.launch(grid, bytes(kept_columns), seal));
    }
}
