//! Products for a few tokens.

use bytemuck::{Pod, Zeroable};
use kvern_ops::Op;

use super::{Formats, Group, MOST_GRID_BYTES, Operands, Product, with_finish};
use crate::driver::Traits;
use crate::kernel::{Kernel, Launch, WARP};
use crate::plan::Step;
use crate::tiles::{TILE_COLUMNS, TILE_ROWS};

/// The most tokens that the matvec takes: the columns of one tensor-core product.
pub(in crate::plan) const MOST_TOKENS: usize = 8;
const WARPS: usize = 16;
/// The tiles that each warp has on their way.
pub(crate) const RING_DEPTH: usize = 2;
/// A token's choices of experts: a `Choice` for each lane.
const CHOICES_BYTES: usize = 8 * WARP;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Matvec {
    product: Product,
    input: u64,
    norm: u64,
    epsilon: f32,
    early_tiles: u32,
}

/// What a block of a kernel on `matvec.cuh` multiplies.
#[derive(Clone, Copy)]
pub(in crate::plan) struct Job<'a> {
    pub formats: Formats<'a>,
    pub tokens: usize,
    pub column_tiles: usize,
    pub has_norm: bool,
}

impl Job<'_> {
    /// Every block holds all of its activations, and a tile of zeros.
    fn activation_bytes(&self) -> usize {
        self.tokens * self.column_tiles * (2 * TILE_COLUMNS + 80) + 256
    }

    /// Half of the shared memory is left for weights on their way. A lone token makes do with a
    /// quarter, since the matmul would be slower still.
    pub fn fits(&self, traits: Traits) -> bool {
        let room = traits.shared_bytes / 4 * if self.tokens == 1 { 3 } else { 2 };
        self.tokens <= MOST_TOKENS && self.activation_bytes() + self.formats.grid_bytes(0) <= room
    }
}

/// How such a block is laid out. It has a multiprocessor to itself, and takes as many row tiles, in
/// turns, as its sums have room for.
pub(in crate::plan) struct Block<'a> {
    job: Job<'a>,
    warps: usize,
    place_bytes: usize,
    /// The shared memory that copies of the grids may take.
    grid_room: usize,
    /// The rings, the grids, the choices and the rings' signals.
    ring_bytes: usize,
    pub turns: usize,
    /// How many blocks run in the same time as those that the turns make.
    free_blocks: usize,
    pub shared_bytes: usize,
}

impl<'a> Block<'a> {
    /// `blocks` says how many blocks there are if each takes so many row tiles.
    pub fn new(
        job: Job<'a>,
        traits: Traits,
        most_warps: usize,
        blocks: impl Fn(usize) -> usize,
    ) -> Self {
        let Traits { multiprocessors, shared_bytes, .. } = traits;
        let grid_room =
            (shared_bytes / 2).saturating_sub(job.activation_bytes()).min(MOST_GRID_BYTES);
        let table_bytes = job.formats.grid_bytes(grid_room) + CHOICES_BYTES;
        let room = shared_bytes - job.activation_bytes() - table_bytes;
        let tile_bytes = job.formats.sources().map(|source| source.format.tile_bytes as usize);
        let place_bytes = tile_bytes.max().unwrap_or(0);
        // Of one warp: its ring with the signals, and its sums for one turn.
        let own_ring = RING_DEPTH * (place_bytes + 8);
        let own_sums = 4 * job.tokens * TILE_ROWS;
        let least_turns = blocks(1).div_ceil(multiprocessors).min(16 / job.tokens);
        let warps = (room / (own_ring + least_turns * own_sums)).clamp(1, most_warps);
        let most_turns = (room.saturating_sub(warps * own_ring) / (warps * own_sums)).max(1);
        let free_blocks = blocks(most_turns).next_multiple_of(multiprocessors);
        let turns =
            (1..most_turns).find(|&turns| blocks(turns) <= free_blocks).unwrap_or(most_turns);

        let ring_bytes = warps * own_ring + table_bytes;
        let needed = ring_bytes + job.activation_bytes() + turns * warps * own_sums;
        // A block takes over half, or else two would share a multiprocessor while another has none.
        let shared_bytes = needed.max(shared_bytes / 2 + 1024);
        Self { job, warps, place_bytes, grid_room, ring_bytes, turns, free_blocks, shared_bytes }
    }

    pub fn kernel(&self, module: &'static str) -> Kernel {
        let Job { formats, tokens, column_tiles, has_norm } = self.job;
        let choices_offset = self.warps * RING_DEPTH * self.place_bytes;
        let grids_offset = choices_offset + CHOICES_BYTES;
        let rounded_at_once = column_tiles.div_ceil(self.warps).min(if has_norm { 2 } else { 4 });
        formats
            .specialise(Kernel::new(module, self.warps), grids_offset, self.grid_room)
            .with("warps", self.warps)
            .with("place_bytes", self.place_bytes)
            .with("ring_bytes", self.ring_bytes)
            .with("choices_offset", choices_offset)
            .with("column_tiles", column_tiles)
            .with("rounded_at_once", rounded_at_once)
            .with("is_one_token", tokens == 1)
            .with("has_norm", has_norm)
    }
}

impl Operands<'_> {
    fn job<'a>(&self, group: &'a Group) -> Job<'a> {
        Job {
            formats: group.formats(),
            tokens: self.tokens,
            column_tiles: self.cols().div_ceil(TILE_COLUMNS),
            has_norm: self.norm.is_some(),
        }
    }
}

impl Step<'_> {
    pub(in crate::plan) fn fits_matvec(&self, operands: &Operands) -> bool {
        operands.groups().iter().all(|group| operands.job(group).fits(self.traits))
    }

    pub(in crate::plan) fn matvec(&mut self, operands: &Operands) {
        for group in operands.groups() {
            self.push(self.matvec_launch(operands, &group));
        }
    }

    fn matvec_launch(&self, operands: &Operands, group: &Group) -> Launch {
        let block =
            Block::new(operands.job(group), self.traits, WARPS, |turns| group.blocks(turns));
        let kernel = block.kernel("matvec").with("cols", operands.cols());
        let kernel = with_finish(kernel, group.finish(), operands.gate, group.sources());
        let mut product = self.product_parameters(operands, group, block.turns);
        // The last matrix spreads over the multiprocessors that are left.
        let last = &mut product.targets[group.passes.len() - 1];
        last.blocks = last.row_tiles.min(block.free_blocks as u32 - last.first_block);
        let grid = [(last.first_block + last.blocks) as usize, 1, 1];
        // Activations queue behind the weights that were asked for first. After attention, which
        // leaves most of the card free, those have long since arrived.
        let starts_early = matches!(self.previous_op(), Some(Op::Attend(_)));
        let parameters = Matvec {
            product,
            input: operands.input,
            norm: self.floats(operands.norm.map(|norm| &norm.weight)),
            epsilon: operands.norm.map_or(0.0, |norm| norm.epsilon),
            early_tiles: if starts_early { RING_DEPTH as u32 } else { 1 },
        };
        kernel.launch(grid, block.shared_bytes, parameters)
    }
}
