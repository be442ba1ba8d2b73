//! Attention for a few tokens of each sequence.

use bytemuck::{Pod, Zeroable};
use kvern_formats::{Encoding, PAGE_TOKENS, PageLayout, STRIP_COLUMNS, Side};
use kvern_ops::{Attend, Result};

use super::passes::{Passes, QUERIES};
use super::{Centre, HELD_STRIPS, Heads, MOST_SPLITS, Partials};
use crate::kernel::{Kernel, WARP};
use crate::plan::Step;
use crate::plan::pages::{Cache, has_dense_rotation};
use crate::tables::Table;

/// By the sets of queries in a pass.
const MODULES: [&str; 3] = ["decode_1", "decode_2", "decode_3"];
/// The positions in a tile.
const TILE: usize = 32;
/// The tiles of a token's own page, and that of the sinks.
const OPEN_TILES: usize = PAGE_TOKENS / TILE + 1;
/// What a block's start and end cost, and what a merge does, in the time of one tile.
const BLOCK_COST: usize = 4;
const MERGE_COST: usize = 3;
/// A team takes no more tiles than this if the positions can be split further. Otherwise one long
/// sequence among short ones would be left with a few multiprocessors.
const MOST_TEAM_TILES: usize = 48;
/// The warps that apply a dense rotation together.
const ROTATING_WARPS: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Decode {
    cache: Cache,
    partials: Partials,
    tokens: u64,
    starts: u64,
    queries: u64,
    output: u64,
    learned_logits: u64,
    scale: f32,
    has_fresh_pages: u32,
    splits_as_alone: u32,
    first_query: u32,
    end_query: u32,
    lists_all: u32,
}

/// How a block is laid out.
pub(super) struct Block {
    /// How many share a multiprocessor.
    sharing: usize,
    teams: usize,
    /// Those that take the token's own page.
    open_teams: usize,
    /// The warps of a team, which share a head's values.
    parts: usize,
    table_copies: usize,
    table_bytes: usize,
    /// Of each warp, by side.
    buffer_bytes: [usize; 2],
    /// The table and the buffers, or the teams' sums that take their place at the end.
    join_bytes: usize,
    /// Where those sums start. If they fit after the table, a later pass need not fill it again.
    sums_offset: usize,
    rotates_together: bool,
    pub shared_bytes: usize,
}

/// The size of a warp's buffer in `decode_reader.cuh`.
fn buffer_bytes(page: &PageLayout, strips: usize) -> usize {
    let scales = match page.ty().encoding() {
        Encoding::Dense(_) => return 0,
        Encoding::Blocks(_) => 2 * TILE * strips,
        Encoding::Sealed(_) => PAGE_TOKENS + 16 + 2 * page.stride(),
    };
    (128 * page.ty().bits() * strips + scales).next_multiple_of(128)
}

impl Heads<'_> {
    /// The warps that share a head's values.
    fn value_parts(&self) -> usize {
        self.value_strips.div_ceil(HELD_STRIPS)
    }

    /// The blocks that one token takes for each split.
    pub(super) fn token_blocks(&self) -> usize {
        self.layout.kv_heads() * self.group.div_ceil(QUERIES)
    }

    /// The size of one set's queries in shared memory.
    fn operand_bytes(&self) -> usize {
        2 * 16 * WARP * self.key_strips
    }

    /// On one multiprocessor. With more, their registers would spill.
    fn most_decode_warps(&self) -> usize {
        if self.widest_window() <= 128 { 12 } else { 8 }
    }
}

impl Block {
    /// The best that fits the card, or else the smallest.
    pub fn of(heads: &Heads) -> Self {
        let parts = heads.value_parts();
        let most = heads.most_decode_warps() / parts;
        // Lanes that share a copy of the table take turns, which costs more than a few teams do.
        let tries = [(most - most / 4, 2), (1, usize::MAX)];
        let mut blocks = tries.into_iter().flat_map(|(least, tables)| {
            (least..=most).rev().flat_map(move |teams| {
                heads.tables().take(tables).map(move |table| Self::new(heads, teams, parts, table))
            })
        });
        let found = blocks.find(|block| block.shared_bytes <= heads.traits.shared_bytes);
        found.unwrap_or_else(|| Self::new(heads, 1, parts, (1, 0)))
    }

    /// Where only one team fits, the token's own page takes a whole block, and the others a second.
    pub fn least_splits(&self) -> usize {
        if self.teams == 1 { 2 } else { 1 }
    }

    /// The splits with which one token fills the card.
    pub fn filling_splits(&self, heads: &Heads) -> usize {
        (heads.traits.multiprocessors / heads.token_blocks())
            .clamp(self.least_splits(), MOST_SPLITS)
    }

    /// The splits of a lone token that has so many tiles in earlier pages.
    fn lone_splits(&self, heads: &Heads, tiles: usize) -> usize {
        match (tiles + OPEN_TILES).div_ceil(self.teams) {
            // A second tile for each team takes less time than a merge.
            ..=2 => 1,
            wanted => wanted.min(self.filling_splits(heads)),
        }
    }

    /// For many tokens: one of two that share a multiprocessor, so that each reads the cache while
    /// the other starts or ends. `None` if they do not fit.
    fn halved(heads: &Heads) -> Option<Self> {
        let sharing = 2;
        let parts = heads.value_parts();
        let teams = heads.most_decode_warps() / parts / sharing;
        let room = heads.traits.shared_room(sharing);
        let mut blocks = heads.tables().take(2).map(|table| Self::new(heads, teams, parts, table));
        let block = blocks.find(|block| teams >= 2 && block.shared_bytes <= room)?;
        Some(Self { sharing, open_teams: 1, ..block })
    }

    /// The splits with which `blocks` blocks for each end soonest, when they fill the card already.
    fn best_splits(
        &self,
        blocks: usize,
        tiles: usize,
        most: usize,
        multiprocessors: usize,
    ) -> usize {
        let cost = |&splits: &usize| {
            let waves = (blocks * splits).div_ceil(self.sharing * multiprocessors);
            let team_tiles = tiles.div_ceil(splits * self.teams - self.open_teams);
            waves * (team_tiles + BLOCK_COST) + if splits > 1 { MERGE_COST } else { 0 }
        };
        let least = tiles.div_ceil(self.teams * MOST_TEAM_TILES).clamp(self.least_splits(), most);
        (least..=most).min_by_key(cost).unwrap_or(least)
    }

    /// Gives a kernel this layout.
    fn specialise(&self, kernel: Kernel, heads: &Heads) -> Kernel {
        kernel
            .with_blocks(self.sharing)
            .with("teams", self.teams)
            .with("open_teams", self.open_teams)
            .with("parts", self.parts)
            .with("part_strips", heads.value_strips.div_ceil(self.parts))
            .with("table_copies", self.table_copies)
            .with("buffers_offset", self.table_bytes)
            .with("key_buffer_bytes", self.buffer_bytes[0])
            .with("value_buffer_bytes", self.buffer_bytes[1])
            .with("join_bytes", self.join_bytes)
            .with("sums_offset", self.sums_offset)
            .with("rotates_together", self.rotates_together)
    }

    fn new(
        heads: &Heads,
        teams: usize,
        parts: usize,
        (table_copies, table_bytes): (usize, usize),
    ) -> Self {
        let (keys, values) = (heads.layout.page(Side::Key), heads.layout.page(Side::Value));
        let warps = teams * parts;
        let buffer_bytes = [
            buffer_bytes(keys, heads.key_strips),
            buffer_bytes(values, heads.value_strips.div_ceil(parts)),
        ];
        let sums_bytes = 4 * teams * QUERIES * (STRIP_COLUMNS * heads.value_strips + 4);
        let join_bytes = sums_bytes.max(table_bytes + warps * (buffer_bytes[0] + buffer_bytes[1]));

        let rotates_together = has_dense_rotation(keys) && warps >= ROTATING_WARPS;
        let windows = if rotates_together { warps.max(2 * QUERIES) } else { warps };
        let (operand_bytes, totals_bytes) = (heads.operand_bytes(), 8 * warps * QUERIES);
        let shared_bytes =
            join_bytes + operand_bytes + totals_bytes + 4 * windows * heads.widest_window();
        Self {
            sharing: 1,
            teams,
            open_teams: (teams / 2).clamp(1, OPEN_TILES),
            parts,
            table_copies,
            table_bytes,
            buffer_bytes,
            join_bytes,
            sums_offset: if table_bytes + sums_bytes <= join_bytes { table_bytes } else { 0 },
            rotates_together,
            shared_bytes,
        }
    }
}

impl Step<'_> {
    /// For the short segments, or with `takes_all` for the long ones too.
    pub(super) fn decode(&mut self, op: &Attend, heads: &Heads, takes_all: bool) -> Result<()> {
        let shape = self.shape;
        let (tokens, segments, longest) = match takes_all {
            true => (shape.tokens, shape.segments, shape.longest_short.max(shape.longest_segment)),
            false => {
                (shape.short_tokens, shape.segments - shape.long_segments, shape.longest_short)
            }
        };
        if tokens == 0 {
            return Ok(());
        }
        let multiprocessors = self.traits.multiprocessors;
        let paged_tiles = self.paged_positions(op).div_ceil(TILE);
        // Teams and splits decide the rounding, so few tokens get those of a lone one.
        let is_crowded = !shape.has_few_tokens();
        let halved = is_crowded.then(|| Block::halved(heads)).flatten();
        let block = halved.unwrap_or_else(|| Block::of(heads));
        let splits = if is_crowded {
            let most = (heads.partial_rows(self.program) / tokens).clamp(1, MOST_SPLITS);
            block.best_splits(heads.token_blocks() * segments, paged_tiles, most, multiprocessors)
        } else {
            block.lone_splits(heads, paged_tiles)
        };
        let fitting_sets =
            1 + (self.traits.shared_bytes - block.shared_bytes) / heads.operand_bytes();
        let passes = Passes::choose(
            longest * heads.group,
            (multiprocessors / (splits * heads.layout.kv_heads() * segments)).max(1),
            if is_crowded || longest == 1 { 1 } else { fitting_sets },
        );

        let [sums, totals, ..] = self.work(heads.work(self.program));
        let parameters = Decode {
            cache: self.cache(&op.attention)?,
            partials: Partials { sums, totals },
            tokens: self.table(Table::Listed),
            starts: self.table(Table::ListedStarts),
            queries: self.buffer(op.attention.query),
            output: self.buffer(op.output),
            learned_logits: self.floats(op.learned_logits.as_ref()),
            scale: op.scale * std::f32::consts::LOG2_E,
            has_fresh_pages: shape.has_fresh_pages.into(),
            splits_as_alone: (!is_crowded).into(),
            lists_all: (shape.long_segments == 0).into(),
            ..Zeroable::zeroed()
        };
        for Passes { sets, queries, side_by_side } in passes {
            let (first_query, end_query) = (queries.start as u32, queries.end as u32);
            let kernel =
                self.cache_kernel(MODULES[sets - 1], block.teams * block.parts, &op.attention);
            let kernel = block.specialise(kernel, heads);
            let shared_bytes = block.shared_bytes + (sets - 1) * heads.operand_bytes();
            let grid = [splits, side_by_side * heads.layout.kv_heads(), segments];
            let launch =
                kernel.launch(grid, shared_bytes, Decode { first_query, end_query, ..parameters });
            self.push(self.stage_rotation(launch, Side::Value, &op.attention));
        }
        if splits > 1 {
            self.merge(op, heads, parameters.partials, 0..tokens, splits, Centre::None)?;
        }
        Ok(())
    }
}
