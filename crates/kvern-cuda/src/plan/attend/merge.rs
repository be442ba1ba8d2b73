//! Joining the results of attention's splits.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use kvern_formats::{STRIP_COLUMNS, Side};
use kvern_ops::{Attend, Result};

use super::{Centre, Heads, Partials, decode};
use crate::kernel::WARP;
use crate::plan::Step;
use crate::plan::pages::Cache;
use crate::tables::Table;

const WARPS: usize = 8;
/// What a warp reads with one round of loads, and the size of its lanes' `Piece`s.
const PIECE_SPLITS: usize = 16;
const PIECE_COLUMNS: usize = 4 * WARP;
const PIECE_BYTES: usize = 24 * WARP;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Merge {
    cache: Cache,
    partials: Partials,
    tokens: u64,
    output: u64,
    learned_logits: u64,
    queries: u64,
    token_count: u32,
    splits: u32,
    scale: f32,
    shares_centre: u32,
}

impl Step<'_> {
    pub(super) fn merge(
        &mut self,
        op: &Attend,
        heads: &Heads,
        partials: Partials,
        listed: Range<usize>,
        splits: usize,
        centre: Centre,
    ) -> Result<()> {
        let jobs = listed.len() * heads.heads;
        let has_own_blocks = jobs <= 4 * self.traits.multiprocessors;
        let width = STRIP_COLUMNS * heads.value_strips;
        let pieces = |splits: usize| splits.div_ceil(PIECE_SPLITS) * width.div_ceil(PIECE_COLUMNS);
        // This goes by the deepest context, so that no other depth has a kernel of its own to compile.
        let has_many_pieces = pieces(decode::Block::of(heads).filling_splits(heads)) > 1;
        let shares_job = has_own_blocks && splits > 1 && has_many_pieces;
        let (warps, block_jobs, piece_bytes) = match (shares_job, has_own_blocks) {
            (true, _) => (WARPS, 1, pieces(splits) * PIECE_BYTES),
            (false, true) => (1, 1, 0),
            (false, false) => (WARPS, WARPS, 0),
        };
        let parameters = Merge {
            cache: self.cache(&op.attention)?,
            partials,
            tokens: self.table(Table::Listed) + 4 * listed.start as u64,
            output: self.buffer(op.output),
            learned_logits: self.floats(op.learned_logits.as_ref()),
            queries: if centre == Centre::None { 0 } else { self.buffer(op.attention.query) },
            token_count: listed.len() as u32,
            splits: splits as u32,
            scale: op.scale * std::f32::consts::LOG2_E,
            shares_centre: (centre == Centre::Shared).into(),
        };
        let shared_bytes = 4 * block_jobs * width + piece_bytes;
        let kernel = self
            .cache_kernel("merge", warps, &op.attention)
            .with("has_one_split", splits == 1)
            .with("shares_job", shares_job);
        let launch = kernel.launch([jobs.div_ceil(block_jobs), 1, 1], shared_bytes, parameters);
        // Many warps share a dense rotation well enough through the L1 cache.
        self.push(if has_own_blocks {
            self.stage_rotation(launch, Side::Value, &op.attention)
        } else {
            launch
        });
        Ok(())
    }
}
