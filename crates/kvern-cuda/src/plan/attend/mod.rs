//! Attention: the decode kernel for a few tokens of a sequence, the prefill kernels for the rest, the
//! sparse kernel for chosen blocks, and the merge of their splits.

mod decode;
mod expanded;
mod merge;
mod passes;
mod prefill;
mod sparse;

use bytemuck::{Pod, Zeroable};
use kvern_formats::{CacheLayout, Encoding, PAGE_BLOCKS, PAGE_TOKENS, STRIP_COLUMNS, Side};
use kvern_ops::gpu::follows_its_append;
use kvern_ops::{Attend, Batch, Program, Result};

use super::pages::{SIDES, strips};
use super::{Needs, Step};
use crate::driver::Traits;
use crate::tables::most_long_segments;

/// The most strips that fit a warp's registers.
const HELD_STRIPS: usize = 8;
const MOST_SPLITS: usize = 64;
/// Codes of more bits are their own levels, and need no table.
const MOST_TABLE_BITS: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Partials {
    sums: u64,
    totals: u64,
}

/// What the scores of partial results are relative to.
#[derive(Clone, Copy, PartialEq)]
enum Centre {
    None,
    /// The score of a key of the token's segment.
    Own,
    /// That of the first segment's, for all.
    Shared,
}

/// What the kernels' sizes follow from.
struct Heads<'a> {
    layout: &'a CacheLayout,
    heads: usize,
    group: usize,
    key_strips: usize,
    value_strips: usize,
    has_window: bool,
    traits: Traits,
}

impl<'a> Heads<'a> {
    fn of(program: &'a Program, op: &Attend, traits: Traits) -> Self {
        let (layout, heads) = (program.layout(&op.attention), op.attention.heads);
        let [key_strips, value_strips] = SIDES.map(|side| strips(layout.page(side)));
        let (group, has_window) =
            (heads / layout.kv_heads(), program.window(&op.attention).is_some());
        Self { layout, heads, group, key_strips, value_strips, has_window, traits }
    }

    fn widest_window(&self) -> usize {
        STRIP_COLUMNS * self.key_strips.max(self.value_strips)
    }

    /// As `Pages::scale_count` in the kernels.
    fn scale_count(&self, side: Side) -> usize {
        match self.layout.page(side).ty().encoding() {
            Encoding::Dense(_) => 0,
            Encoding::Blocks(_) => strips(self.layout.page(side)),
            Encoding::Sealed(_) => 1,
        }
    }

    /// How many copies of the level table to try, best first, with the table's size.
    fn tables(&self) -> impl Iterator<Item = (usize, usize)> + Clone {
        let has_table = |side| self.layout.page(side).ty().bits() <= MOST_TABLE_BITS;
        let copies: &[usize] =
            if SIDES.into_iter().any(has_table) { &[32, 16, 8, 4] } else { &[1] };
        copies.iter().map(|&copies| (copies, 256 * 2 * 4 * copies))
    }

    /// How many pairs of a token and a split there are partial results for.
    fn partial_rows(&self, program: &Program) -> usize {
        let tokens = program.limits().tokens;
        let block = decode::Block::of(self);
        let for_few = tokens.min(Batch::FEW_TOKENS) * block.filling_splits(self);
        let least = for_few.max(tokens * block.least_splits());
        // More splits only fill the card, so they add no more than each multiprocessor's queries.
        least.max(
            (self.traits.multiprocessors * prefill::QUERIES / self.heads).min(MOST_SPLITS * tokens),
        )
    }

    /// The sizes of the partial sums and totals, and of prefill's panels, queries and slots. The last
    /// two come at the end, so that they can be written while sealing uses the start.
    fn work(&self, program: &Program) -> [usize; 5] {
        let partials = self.partial_rows(program) * self.heads;
        let queries = 2 * program.limits().tokens * self.heads * STRIP_COLUMNS * self.key_strips;
        [
            4 * partials * STRIP_COLUMNS * self.value_strips,
            8 * partials,
            expanded::Rounds::of(self, program.limits().tokens)
                .map_or(0, |it| it.panel_bytes(program)),
            queries,
            most_long_segments(program) * self.layout.slot_bytes(),
        ]
    }
}

impl Needs {
    pub(super) fn add_attend(&mut self, program: &Program, op: &Attend) -> Result<()> {
        self.add_cache(program, &op.attention)?;
        let heads = Heads::of(program, op, self.traits);
        self.check_shared("heads of this size", decode::Block::of(&heads).shared_bytes)?;
        if op.blocks.is_some() {
            self.check_shared("sparse heads of this size", sparse::Block::of(&heads).shared_bytes)?;
        }
        self.add_floats(&op.learned_logits);
        self.add_work(heads.work(program));
        Ok(())
    }
}

impl Step<'_> {
    pub(super) fn attend(&mut self, op: &Attend) -> Result<()> {
        let heads = Heads::of(self.program, op, self.traits);
        let are_staged = follows_its_append(op, self.previous_op());
        if self.shape.whole_pages > 0 && heads.layout.is_sealed() && !are_staged {
            self.fill_spare_slots(&op.attention)?;
        }
        // Within the budget a token sees every block, and so attends as any other does. But few
        // tokens must not round otherwise for having a deeper one among them.
        let most_blocks = (self.shape.depth + 1) * PAGE_BLOCKS;
        if let Some(lists) = op
            .blocks
            .filter(|&lists| most_blocks > self.width(lists) || self.shape.has_few_tokens())
        {
            return self.sparse(op, &heads, lists);
        }
        match prefill::Block::of(&heads) {
            Some(block) => {
                self.decode(op, &heads, false)?;
                self.prefill(op, &heads, &block)
            }
            None => self.decode(op, &heads, true),
        }
    }

    /// The most positions in earlier pages that a token of the step sees.
    fn paged_positions(&self, op: &Attend) -> usize {
        let window = self.program.window(&op.attention).unwrap_or(usize::MAX);
        window.min(self.shape.depth * PAGE_TOKENS)
    }
}
