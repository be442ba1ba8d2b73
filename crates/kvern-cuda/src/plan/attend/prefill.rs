//! Attention for runs of tokens.

use bytemuck::{Pod, Zeroable};
use kvern_formats::{PAGE_TOKENS, SINK_TOKENS, STRIP_COLUMNS, Side};
use kvern_ops::gpu::follows_its_append;
use kvern_ops::{Attend, Result};

use super::expanded::Rounds;
use super::{Centre, HELD_STRIPS, Heads, MOST_SPLITS, Partials};
use crate::kernel::WARP;
use crate::plan::Step;
use crate::plan::pages::{Cache, SIDES};
use crate::tables::{Shape, Table};

/// The most queries of a KV head that a block takes.
pub(super) const QUERIES: usize = 128;
/// The positions in a tile.
const TILE: usize = 64;
/// Eight that multiply, and four that expand the cache for them.
const WARPS: usize = 12;
const MOST_STAGES: usize = 4;
const WIDE_WARPS: usize = 8;
/// The sealed pages whose means are rotated at a time.
pub(super) const MEAN_PAGES: usize = 8;
const ALIGN_WARPS: usize = 8;
/// The rows that a block of that kernel takes.
const ALIGN_ROWS: usize = 2 * ALIGN_WARPS;
/// The same where four lanes hold a row. Three such blocks cover the sinks and a page.
const HELD_ALIGN_WARPS: usize = 6;
const HELD_ALIGN_ROWS: usize = WARP / 4 * HELD_ALIGN_WARPS;
/// How many of those fit on a multiprocessor with a block of `seal`.
const BLOCKS_BESIDE_SEALING: usize = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PrefillInputs {
    segments: u64,
    queries: u64,
    slots: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Align {
    cache: Cache,
    inputs: PrefillInputs,
    queries: u64,
    scale: f32,
    shares_centre: u32,
    overlaps_sealing: u32,
    segment_count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Prefill {
    cache: Cache,
    inputs: PrefillInputs,
    partials: Partials,
    first_listed: u64,
    splits: u32,
    zero: u32,
}

/// Which kernel takes the heads, and how its blocks are laid out.
pub(super) struct Block {
    module: &'static str,
    warps: usize,
    /// Of a KV head.
    queries: usize,
    /// The blocks that divide the values' columns.
    parts: usize,
    constants: Vec<(&'static str, usize)>,
    shared_bytes: usize,
}

impl Block {
    /// `None` if no kernel fits the card, so that every token takes the decode kernel.
    pub fn of(heads: &Heads) -> Option<Self> {
        if heads.key_strips <= HELD_STRIPS { Self::narrow(heads) } else { Self::wide(heads) }
    }

    /// For `prefill.cu`.
    fn narrow(heads: &Heads) -> Option<Self> {
        let columns = if heads.value_strips <= 2 { 64 } else { 128 };
        let has_whole_panels = columns == 128 && heads.value_strips.is_multiple_of(4);
        let stage_bytes = 2 * TILE * (STRIP_COLUMNS * heads.key_strips + columns);
        // The stages' signals, the producers' scales, and the means: in f16 for both sides, and in f32 for one.
        let other_bytes =
            16 * MOST_STAGES + 16 * WARP + MEAN_PAGES * (2 * 2 + 4) * heads.widest_window();
        let block = |stages: usize, (table_copies, table_bytes): (usize, usize)| Self {
            module: if columns == 64 { "prefill_64" } else { "prefill_128" },
            warps: WARPS,
            queries: QUERIES,
            parts: (STRIP_COLUMNS * heads.value_strips).div_ceil(columns),
            constants: vec![
                ("has_whole_panels", has_whole_panels.into()),
                ("stages", stages),
                ("table_copies", table_copies),
            ],
            shared_bytes: table_bytes + stages * stage_bytes + other_bytes,
        };
        let roomy = heads
            .tables()
            .take(1)
            .flat_map(|table| [MOST_STAGES, 3].map(|stages| block(stages, table)));
        let tight = [2, 1]
            .into_iter()
            .flat_map(|stages| heads.tables().map(move |table| block(stages, table)));
        roomy.chain(tight).find(|block| block.shared_bytes <= heads.traits.shared_bytes)
    }

    /// For `wide.cu`, whose `Shared` has these parts.
    fn wide(heads: &Heads) -> Option<Self> {
        let queries = if heads.traits.is_hopper { 64 } else { 32 };
        let softmax_bytes = 4 * (2 + WIDE_WARPS) * queries;
        let query_bytes = 2 * queries * STRIP_COLUMNS * heads.key_strips;
        let means = 2 * MEAN_PAGES * heads.widest_window();
        let weight_bytes = (2 * queries * PAGE_TOKENS).max(4 * means);
        let scales =
            2 * PAGE_TOKENS * SIDES.map(|side| heads.scale_count(side)).iter().sum::<usize>();
        let other_bytes = softmax_bytes + query_bytes + weight_bytes + 2 * (means + scales);
        let mut blocks = heads.tables().map(|(table_copies, table_bytes)| Self {
            module: "wide",
            warps: WIDE_WARPS,
            queries,
            parts: 1,
            constants: vec![("table_copies", table_copies)],
            shared_bytes: table_bytes + other_bytes,
        });
        blocks.find(|block| block.shared_bytes <= heads.traits.shared_bytes)
    }
}

impl Step<'_> {
    pub(super) fn prefill(&mut self, op: &Attend, heads: &Heads, block: &Block) -> Result<()> {
        let Shape { long_segments: segments, short_tokens, tokens, longest_segment, .. } =
            self.shape;
        if segments == 0 {
            return Ok(());
        }
        let [sums, totals, panels, queries, slots] = self.work(heads.work(self.program));
        let (cache, partials) = (self.cache(&op.attention)?, Partials { sums, totals });
        let inputs = PrefillInputs { segments: self.table(Table::LongSegments), queries, slots };
        let rounds = Rounds::of_step(heads, self.shape);
        let centre = match rounds {
            _ if !heads.layout.page(Side::Key).ty().is_sealed() => Centre::None,
            Some(_) => Centre::Shared,
            None => Centre::Own,
        };
        self.align(op, heads, cache, inputs, centre);

        let (queries, parts) =
            rounds.as_ref().map_or((block.queries, block.parts), |it| (it.queries(), 1));
        let query_blocks = (longest_segment * heads.group).div_ceil(queries);
        let head_blocks = heads.layout.kv_heads() * parts;
        let (blocks, multiprocessors) =
            (query_blocks * head_blocks * segments, self.traits.multiprocessors);
        let most_splits = (heads.partial_rows(self.program) / (tokens - short_tokens))
            .min(self.paged_positions(op) / (4 * TILE))
            .clamp(1, MOST_SPLITS);
        let splits = match &rounds {
            Some(rounds) => rounds.splits(blocks, most_splits, self.shape, multiprocessors),
            None => (multiprocessors / blocks).clamp(1, most_splits),
        };
        let first_listed = self.table(Table::LongStarts);
        let parameters =
            Prefill { cache, inputs, partials, first_listed, splits: splits as u32, zero: 0 };
        let grid = [query_blocks, head_blocks, segments * splits];
        if let Some(rounds) = rounds {
            self.attend_in_rounds(op, &rounds, parameters, panels, grid);
        } else {
            let kernel = self.cache_kernel(block.module, block.warps, &op.attention);
            let kernel = block
                .constants
                .iter()
                .fold(kernel, |kernel, &(name, value)| kernel.with(name, value));
            self.push(kernel.launch(grid, block.shared_bytes, parameters));
        }
        self.merge(op, heads, partials, short_tokens..tokens, splits, centre)
    }

    fn align(
        &mut self,
        op: &Attend,
        heads: &Heads,
        cache: Cache,
        inputs: PrefillInputs,
        centre: Centre,
    ) {
        let (queries, scale) =
            (self.buffer(op.attention.query), op.scale * std::f32::consts::LOG2_E);
        let (rows, all_heads) = match heads.layout.is_sealed() {
            true => (SINK_TOKENS + PAGE_TOKENS, heads.heads + 2 * heads.layout.kv_heads()),
            false => (self.shape.longest_segment, heads.heads),
        };
        let width = heads.widest_window();
        let holds_rows = SIDES.into_iter().all(|side| heads.layout.page(side).ty().is_sealed())
            && width == heads.layout.head_size()
            && heads.key_strips <= HELD_STRIPS;
        let overlaps_sealing = holds_rows
            && follows_its_append(op, self.previous_op())
            && self.is_sealing_below(heads.layout, inputs.queries);
        let (warps, block_rows, shared_bytes) = match holds_rows {
            true => (HELD_ALIGN_WARPS, HELD_ALIGN_ROWS, 0),
            false => (ALIGN_WARPS, ALIGN_ROWS, 4 * ALIGN_ROWS * width),
        };
        let blocks = match holds_rows {
            true if heads.key_strips <= HELD_STRIPS / 2 => 6,
            true => 3,
            false => 4,
        };
        let kernel = self
            .cache_kernel("align", warps, &op.attention)
            .with("holds_rows", holds_rows)
            .with_blocks(blocks);
        let (row_blocks, segments) = (rows.div_ceil(block_rows), self.shape.long_segments);
        let mut grid = [row_blocks, all_heads, segments];
        // No block ends before sealing does, so only those that fit beside it overlap it.
        if overlaps_sealing && self.sealing_leaves_room(heads.layout) {
            let room = BLOCKS_BESIDE_SEALING * self.traits.multiprocessors;
            grid[2] = (room / (row_blocks * all_heads)).clamp(1, segments);
        }
        let launch = kernel.launch(
            grid,
            shared_bytes,
            Align {
                cache,
                inputs,
                queries,
                scale,
                shares_centre: (centre == Centre::Shared).into(),
                overlaps_sealing: overlaps_sealing.into(),
                segment_count: segments as u32,
            },
        );
        self.push(self.stage_rotation(launch, Side::Key, &op.attention));
    }
}
