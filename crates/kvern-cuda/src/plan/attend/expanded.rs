//! Attention for many tokens of one sequence, whose pages are expanded once for all of them.

use bytemuck::{Pod, Zeroable};
use kvern_formats::{PAGE_TOKENS, STRIP_COLUMNS, Side};
use kvern_ops::{Attend, Program};

use super::Heads;
use super::prefill::{MEAN_PAGES, Prefill};
use crate::kernel::WARP;
use crate::plan::Step;
use crate::tables::{Shape, most_whole_pages};

/// With fewer queries for each KV head, expanding takes longer than it saves.
const LEAST_QUERIES: usize = 512;
/// The scratch for a round's panels, for each multiprocessor. A round then takes far longer than
/// its two launches do.
const ROUND_BYTES: usize = 512 << 10;
/// The warps of `expand.cu`, and those that share 64 queries in `expanded.cu`.
const GROUP_WARPS: usize = 4;
const GROUP_QUERIES: usize = 64;
/// The most columns of a head that such a group takes.
const SHARE_COLUMNS: usize = 256;
/// Against keys of more bits, rounding the queries to bytes would add much to the codes' own error.
const MOST_BYTE_KEY_BITS: usize = 4;
/// What a block's start and end cost, in the time of one page. Merging a split costs about one.
const BLOCK_COST: usize = 4;
/// A block expands only one page, so a larger level table would take longer to fill than it saves.
const TABLE_COPIES: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Expanded {
    prefill: Prefill,
    panels: u64,
    first_page: u32,
    round_pages: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Expand {
    expanded: Expanded,
    segment_count: u32,
    padding: u32,
}

/// How the two kernels take some heads.
pub(super) struct Rounds {
    modules: [&'static str; 2],
    columns: usize,
    /// Of the warps that multiply.
    groups: usize,
    /// The groups that divide the same queries' columns.
    shares: usize,
    has_byte_keys: bool,
    shared_bytes: usize,
    /// The panels of one page, in all heads.
    page_bytes: usize,
    round_pages: usize,
}

impl Rounds {
    /// `None` for heads that the kernels do not take, or if `tokens` are too few.
    pub fn of(heads: &Heads, tokens: usize) -> Option<Self> {
        let columns = STRIP_COLUMNS * heads.key_strips;
        if heads.has_window
            || heads.key_strips != heads.value_strips
            || tokens * heads.group < LEAST_QUERIES
        {
            return None;
        }
        // The kernel's `Ring`: so many places, each with two signals on Hopper.
        let (modules, ring_bytes) = match (columns, heads.traits.is_hopper) {
            (128, true) => (["expand_128", "expanded_128"], 6 * ((32 << 10) + 16)),
            (256, true) => (["expand_256", "expanded_256"], 5 * ((32 << 10) + 16)),
            (512, true) => (["expand_512", "expanded_512"], 4 * ((32 << 10) + 16)),
            (128, false) => (["expand_128", "expanded_128"], 4 * (16 << 10)),
            (256, false) => (["expand_256", "expanded_256"], 2 * (32 << 10)),
            _ => return None,
        };
        let shares = columns.div_ceil(SHARE_COLUMNS);
        // Queries in f16, and the widest also as bytes.
        let group_bytes = (2 + usize::from(shares > 1)) * GROUP_QUERIES * columns / shares;
        let groups = ((heads.traits.shared_bytes - ring_bytes) / group_bytes).min(2);
        let page_bytes = 2 * 2 * PAGE_TOKENS * columns * heads.layout.kv_heads();
        let keys = heads.layout.page(Side::Key).ty();
        Some(Self {
            modules,
            columns,
            groups,
            shares,
            has_byte_keys: keys.is_sealed() && keys.bits() <= MOST_BYTE_KEY_BITS,
            shared_bytes: ring_bytes + groups * group_bytes,
            page_bytes,
            round_pages: (ROUND_BYTES * heads.traits.multiprocessors).div_ceil(page_bytes),
        })
    }

    /// The same for a step's long segments, which must be of one sequence.
    pub fn of_step(heads: &Heads, shape: Shape) -> Option<Self> {
        shape.lone_prompt_depth.and_then(|_| Self::of(heads, shape.tokens - shape.short_tokens))
    }

    /// Of a KV head, in one block.
    pub fn queries(&self) -> usize {
        GROUP_QUERIES * self.groups / self.shares
    }

    /// The splits, up to `most`, with which so many blocks for each end soonest.
    pub fn splits(
        &self,
        blocks: usize,
        most: usize,
        shape: Shape,
        multiprocessors: usize,
    ) -> usize {
        let pages = self.round_pages.min(shape.lone_prompt_depth.unwrap_or(0));
        let time = |&splits: &usize| {
            (blocks * splits).div_ceil(multiprocessors) * (pages.div_ceil(splits) + BLOCK_COST)
                + splits
        };
        (1..=most).min_by_key(time).unwrap_or(1)
    }

    /// A round, and a step's own pages: the whole ones, and a part of one at either end.
    pub fn panel_bytes(&self, program: &Program) -> usize {
        (self.round_pages + most_whole_pages(program) + 2) * self.page_bytes
    }
}

impl Step<'_> {
    /// `grid` is that of the kernel that attends.
    pub(super) fn attend_in_rounds(
        &mut self,
        op: &Attend,
        rounds: &Rounds,
        prefill: Prefill,
        panels: u64,
        grid: [usize; 3],
    ) {
        let segments = self.shape.long_segments;
        let depth = self.shape.lone_prompt_depth.expect("rounds are for a lone prompt");
        let round_pages = rounds.round_pages.min(depth);
        let expand = self
            .cache_kernel(rounds.modules[0], GROUP_WARPS, &op.attention)
            .with_blocks(6)
            .with("has_whole_panels", true)
            .with("has_byte_keys", rounds.has_byte_keys)
            .with("table_copies", TABLE_COPIES);
        // The level table, the scales, and the means: in f16 for both sides, and in f32 for one.
        let expand_bytes = 256 * 2 * 4 * TABLE_COPIES
            + 4 * GROUP_WARPS * WARP
            + MEAN_PAGES * (2 * 2 + 4) * rounds.columns;
        let warps = GROUP_WARPS * (rounds.groups + usize::from(self.traits.is_hopper));
        let attend = self
            .cache_kernel(rounds.modules[1], warps, &op.attention)
            .with("groups", rounds.groups)
            .with("has_byte_keys", rounds.has_byte_keys);

        for first_page in (0..depth).step_by(round_pages) {
            let expanded = Expanded {
                prefill,
                panels,
                first_page: first_page as u32,
                round_pages: round_pages as u32,
            };
            let pages = round_pages + if first_page == 0 { segments } else { 0 };
            let parameters = Expand { expanded, segment_count: segments as u32, padding: 0 };
            let expand_grid = [pages, grid[1], 2 * rounds.shares];
            self.push(expand.clone().launch(expand_grid, expand_bytes, parameters));
            self.push(attend.clone().launch(grid, rounds.shared_bytes, expanded));
        }
    }
}
