//! Attention over each token's chosen blocks.

use bytemuck::{Pod, Zeroable};
use kvern_formats::{BLOCK_TOKENS, Side};
use kvern_ops::{Attend, BufferId, Result};

use super::{Centre, Heads, MOST_SPLITS, Partials, decode};
use crate::kernel::WARP;
use crate::plan::Step;
use crate::plan::pages::Cache;
use crate::tables::Table;

/// The queries of a KV head that a block takes, with a warp for each.
const QUERIES: usize = 8;
/// The entries of a list that it takes at a time.
const ROUND_BLOCKS: usize = 64;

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

/// How a block is laid out.
pub(super) struct Block {
    /// How many share a multiprocessor.
    sharing: usize,
    table_copies: usize,
    pub shared_bytes: usize,
}

impl Block {
    /// The best that fits the card, or else the smallest. A block mostly waits for the cache, so a
    /// second on its multiprocessor gains more than a larger level table.
    pub fn of(heads: &Heads) -> Self {
        // The kernel's `Shared`, and the operands, rows and scales that follow it.
        let fixed = 16 * (ROUND_BLOCKS + QUERIES * (ROUND_BLOCKS + 1)) + QUERIES * (20 * WARP + 4);
        let other_bytes = fixed
            + 2 * 16 * WARP * heads.key_strips
            + 2 * 4 * QUERIES * heads.widest_window()
            + 2 * ROUND_BLOCKS * BLOCK_TOKENS * heads.scale_count(Side::Value);
        let block = |sharing, (table_copies, table_bytes): (usize, usize)| Self {
            sharing,
            table_copies,
            shared_bytes: table_bytes + other_bytes,
        };
        let mut blocks = [2, 1]
            .into_iter()
            .flat_map(|sharing| heads.tables().map(move |table| block(sharing, table)));
        let found =
            blocks.find(|block| block.shared_bytes <= heads.traits.shared_room(block.sharing));
        found.unwrap_or_else(|| block(1, heads.tables().last().expect("there is a table")))
    }
}

impl Step<'_> {
    pub(super) fn sparse(&mut self, op: &Attend, heads: &Heads, lists: BufferId) -> Result<()> {
        let (tokens, budget) = (self.shape.tokens, self.width(lists));
        if tokens == 0 {
            return Ok(());
        }
        let passes = heads.group.div_ceil(QUERIES);
        let head_blocks = heads.layout.kv_heads() * passes;
        let block = Block::of(heads);
        let rounds = (budget + 1).div_ceil(ROUND_BLOCKS);
        let room = (heads.partial_rows(self.program) / tokens).min(MOST_SPLITS);
        let filling = block.sharing * self.traits.multiprocessors / (head_blocks * tokens);
        let splits = match self.shape.has_few_tokens() {
            true => rounds.min(decode::Block::of(heads).filling_splits(heads)),
            false => filling.min(rounds).min(room).max(1),
        };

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
        let kernel = self
            .cache_kernel("sparse", QUERIES, &op.attention)
            .with_blocks(block.sharing)
            .with("passes", passes)
            .with("table_copies", block.table_copies);
        self.push(kernel.launch([splits, tokens, head_blocks], block.shared_bytes, parameters));
        self.merge(op, heads, parameters.partials, 0..tokens, splits, Centre::None)
    }
}
