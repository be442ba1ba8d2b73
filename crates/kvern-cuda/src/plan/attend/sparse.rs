//! Attention over each token's chosen blocks.

use bytemuck::{Pod, Zeroable};
use kvern_formats::{PAGE_BLOCKS, STRIP_COLUMNS};
use kvern_ops::{Attend, BufferId, Result};

use super::{Heads, MOST_SPLITS, Partials};
use crate::kernel::WARP;
use crate::plan::Step;
use crate::plan::pages::Cache;
use crate::tables::Table;

/// The queries of a KV head that a block takes, with a warp for each.
const QUERIES: usize = 8;
/// The most groups of threads that divide a tile's values. They add their sums one after another.
const MOST_PARTS: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sparse {
    cache: Cache,
    partials: Partials,
    tokens: u64,
    queries: u64,
    lists: u64,
    scale: f32,
    budget: u32,
}

/// The kernel's `Shared`, and the rows that follow it.
pub(super) fn shared_bytes(heads: &Heads) -> usize {
    16 * PAGE_BLOCKS * (QUERIES + 1) + 4 * (32 + QUERIES) + 4 * 2 * QUERIES * heads.widest_window()
}

impl Step<'_> {
    pub(super) fn sparse(&mut self, op: &Attend, heads: &Heads, lists: BufferId) -> Result<()> {
        let (tokens, budget) = (self.shape.tokens, self.width(lists));
        if tokens == 0 {
            return Ok(());
        }
        let passes = heads.group.div_ceil(QUERIES);
        let head_blocks = heads.layout.kv_heads() * passes;
        let tiles = (budget + 1).div_ceil(PAGE_BLOCKS);
        let room = (heads.partial_rows(self.program) / tokens).min(MOST_SPLITS);
        let splits =
            (self.traits.multiprocessors / (head_blocks * tokens)).min(tiles).min(room).max(1);

        let [sums, totals, ..] = self.work(heads.work(self.program));
        let parameters = Sparse {
            cache: self.cache(&op.attention)?,
            partials: Partials { sums, totals },
            tokens: self.table(Table::Listed),
            queries: self.buffer(op.attention.query),
            lists: self.buffer(lists),
            scale: op.scale * std::f32::consts::LOG2_E,
            budget: budget as u32,
        };
        let value_quads = heads.value_strips * STRIP_COLUMNS / 4;
        let kernel = self
            .cache_kernel("sparse", QUERIES, &op.attention)
            .with("passes", passes)
            .with("value_quads", value_quads)
            .with("parts", (QUERIES * WARP / value_quads).min(MOST_PARTS));
        self.push(kernel.launch([splits, head_blocks, tokens], shared_bytes(heads), parameters));
        self.merge(op, heads, parameters.partials, 0..tokens, splits, false)
    }
}
