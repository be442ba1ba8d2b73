//! The indexer of sparse attention: its keys are stored, and then each pass scores some tokens'
//! blocks and lists the best.

use bytemuck::{Pod, Zeroable};
use kvern_ops::{Indexer, Program, Region, Result};

use super::{Needs, Step};
use crate::kernel::{Kernel, WARP};
use crate::tables::Table;

/// The tokens that a block scores together.
const SCORED_TOKENS: usize = 8;
const SCORING_WARPS: usize = 8;
/// The blocks for each multiprocessor beyond which a warp takes several pages, and so spreads the
/// cost of its queries.
const SCORING_BLOCKS: usize = 4;
const LISTING_WARPS: usize = 32;
/// `Shared` in `list_blocks.cu`.
const LISTING_BYTES: usize = 4 * 256 + 8 + 8 * WARP;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Index {
    keys: u64,
    segments: u64,
    token_segments: u64,
    page_tables: u64,
    scores: u64,
    first_token: u32,
    end_token: u32,
    stride: u32,
    budget: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StoreKeys {
    index: Index,
    keys: u64,
    turns: u64,
    pairs: u32,
    padding: u32,
}

/// For scoring the buffer is the queries, and for listing the lists.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Pass {
    index: Index,
    buffer: u64,
}

fn queries_bytes(program: &Program, op: &Indexer) -> usize {
    let [heads, size, _] = op.shape(program);
    2 * SCORED_TOKENS * heads * size
}

impl Needs {
    pub(super) fn add_indexer(&mut self, program: &Program, op: &Indexer) -> Result<()> {
        self.add_floats([&op.turns]);
        self.add_work([4 * op.score_room]);
        self.check_shared("an indexer's queries", queries_bytes(program, op))
    }
}

impl Step<'_> {
    pub(super) fn indexer(&mut self, op: &Indexer) -> Result<()> {
        let [heads, size, budget] = op.shape(self.program);
        let (tokens, pages) = (self.shape.tokens, self.shape.depth + 1);
        let [stride, pass_tokens] = op.passes(pages);
        let [scores] = self.work([4 * op.score_room]);
        let index = Index {
            keys: self.memory.cache(op.cache)?.address(Region::Keys),
            segments: self.table(Table::Segments),
            token_segments: self.table(Table::TokenSegments),
            page_tables: self.table(Table::Pages),
            scores,
            first_token: 0,
            end_token: tokens as u32,
            stride: stride as u32,
            budget: budget as u32,
        };
        let store = StoreKeys {
            index,
            keys: self.buffer(op.key),
            turns: self.floats(&op.turns),
            pairs: (op.turns.len() / 2) as u32,
            padding: 0,
        };
        self.push(Kernel::new("store_keys", 4).with("size", size).launch([tokens, 1, 1], 0, store));

        for first in (0..tokens).step_by(pass_tokens) {
            let count = pass_tokens.min(tokens - first);
            let index =
                Index { first_token: first as u32, end_token: (first + count) as u32, ..index };
            if stride > budget {
                let groups = count.div_ceil(SCORED_TOKENS);
                let filling = (SCORING_BLOCKS * self.traits.multiprocessors).div_ceil(groups);
                let grid = [groups, pages.div_ceil(SCORING_WARPS).min(filling), 1];
                let kernel = Kernel::new("score_blocks", SCORING_WARPS)
                    .with_blocks(2)
                    .with("size", size)
                    .with("heads", heads);
                let pass = Pass { index, buffer: self.buffer(op.query) };
                self.push(kernel.launch(grid, queries_bytes(self.program, op), pass));
            }
            let pass = Pass { index, buffer: self.buffer(op.output) };
            let kernel = Kernel::new("list_blocks", LISTING_WARPS);
            self.push(kernel.launch([count, 1, 1], LISTING_BYTES, pass));
        }
        Ok(())
    }
}
