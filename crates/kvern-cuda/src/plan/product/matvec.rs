//! Products for a few tokens.

use bytemuck::{Pod, Zeroable};
use kvern_ops::Batch;

use super::next::NextWeights;
use super::{Formats, Group, MOST_GRID_BYTES, Operands, Product, with_finish, worker_count};
use crate::driver::Traits;
use crate::kernel::{Kernel, Launch, WARP};
use crate::plan::Step;
use crate::tiles::{TILE_COLUMNS, TILE_ROWS};

/// The most tokens that the matvecs take.
pub(in crate::plan) const MOST_TOKENS: usize = Batch::FEW_TOKENS;
/// The columns of one tensor-core product.
pub(in crate::plan) const GROUP_TOKENS: usize = 8;
/// The kernels' `RoundedGroup`.
const GROUP_BYTES: usize = GROUP_TOKENS * (2 * TILE_COLUMNS + 64 + 8);
const WARPS: usize = 16;
pub(in crate::plan) const ROUNDING_WARPS: usize = 4;
/// Those of one token with one tile.
pub(in crate::plan) const TILE_SUMS_BYTES: usize = 4 * TILE_ROWS;
/// The tiles that each warp has on their way.
pub(crate) const RING_DEPTH: usize = 2;
/// A token's choices of experts: a `Choice` for each lane.
const CHOICES_BYTES: usize = 8 * WARP;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Matvec {
    product: Product,
    next: [NextWeights; 2],
    input: u64,
    norm: u64,
    epsilon: f32,
    early_tiles: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MatvecFew {
    product: Product,
    next: [NextWeights; 2],
    rounded: u64,
    epsilon: f32,
    padding: u32,
}

/// The size of a few tokens' rounded activations.
pub(in crate::plan) fn work(cols: usize) -> usize {
    cols.div_ceil(TILE_COLUMNS) * MOST_TOKENS / GROUP_TOKENS * GROUP_BYTES
}

/// What a block of a kernel on `matvec_ring.cuh` multiplies.
#[derive(Clone, Copy)]
pub(in crate::plan) struct Job<'a> {
    pub formats: Formats<'a>,
    pub tokens: usize,
    pub column_tiles: usize,
    pub has_norm: bool,
    /// Then each column tile has sums of its own.
    pub is_of_experts: bool,
}

impl Job<'_> {
    /// A block for one token holds all of its activations, and a tile of zeros.
    fn activation_bytes(&self) -> usize {
        self.column_tiles * (2 * TILE_COLUMNS + 80) + 256
    }

    /// A quarter of the shared memory is left for weights on their way.
    pub fn fits(&self, traits: Traits) -> bool {
        let held = self.activation_bytes() + self.formats.grid_bytes(0);
        self.tokens <= MOST_TOKENS && held <= traits.shared_bytes / 4 * 3
    }
}

/// The start of such a block's shared memory: its warps' rings, the choices, the grids and the
/// rings' signals.
pub(in crate::plan) struct Rings<'a> {
    job: Job<'a>,
    pub warps: usize,
    place_bytes: usize,
    /// The shared memory that copies of the grids may take.
    grid_room: usize,
    pub bytes: usize,
}

impl<'a> Rings<'a> {
    /// For a block of `shared_bytes` that holds `held_bytes` of other things, and `warp_bytes` more
    /// for each warp. It has one warp even if that does not fit.
    pub fn new(
        job: Job<'a>,
        shared_bytes: usize,
        [held_bytes, warp_bytes]: [usize; 2],
        most_warps: usize,
    ) -> Self {
        let grid_room = (shared_bytes / 2).saturating_sub(held_bytes).min(MOST_GRID_BYTES);
        let table_bytes = job.formats.grid_bytes(grid_room) + CHOICES_BYTES;
        let room = shared_bytes.saturating_sub(held_bytes + table_bytes);
        let tile_bytes = job.formats.sources().map(|source| source.format.tile_bytes as usize);
        let place_bytes = tile_bytes.max().unwrap_or(0);
        let own_ring = RING_DEPTH * (place_bytes + 8);
        let warps = (room / (own_ring + warp_bytes)).clamp(1, most_warps);
        Self { job, warps, place_bytes, grid_room, bytes: warps * own_ring + table_bytes }
    }

    fn classes(&self) -> usize {
        let Job { column_tiles, is_of_experts, .. } = self.job;
        if is_of_experts { column_tiles } else { column_tiles.min(self.warps) }
    }

    pub fn kernel(&self, module: &'static str) -> Kernel {
        let Job { formats, column_tiles, has_norm, .. } = self.job;
        let choices_offset = self.warps * RING_DEPTH * self.place_bytes;
        let grids_offset = choices_offset + CHOICES_BYTES;
        let rounded_at_once = column_tiles.div_ceil(self.warps).min(if has_norm { 2 } else { 4 });
        formats
            .specialise(Kernel::new(module, self.warps), grids_offset, self.grid_room)
            .with("warps", self.warps)
            .with("classes", self.classes())
            .with("place_bytes", self.place_bytes)
            .with("ring_bytes", self.bytes)
            .with("choices_offset", choices_offset)
            .with("column_tiles", column_tiles)
            .with("rounded_at_once", rounded_at_once)
            .with("has_norm", has_norm)
    }
}

/// A block that has a multiprocessor to itself, and takes as many row tiles, in turns, as its sums
/// have room for.
pub(in crate::plan) struct Block<'a> {
    pub rings: Rings<'a>,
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
        // There must be room for one turn's sums. Outside mixtures the warps decide the order of
        // those, and so must not depend on the step: each gets room for the most tokens.
        let expert_sums = if job.is_of_experts { job.column_tiles * TILE_SUMS_BYTES } else { 0 };
        let other_bytes = [job.activation_bytes() + expert_sums, MOST_TOKENS * TILE_SUMS_BYTES];
        let rings = Rings::new(job, shared_bytes, other_bytes, most_warps);
        let (fixed_bytes, summed_tokens) = match job.tokens {
            1 => (rings.bytes + job.activation_bytes(), 1),
            tokens => (rings.bytes, tokens.next_multiple_of(2)),
        };
        let turn_bytes = rings.classes() * summed_tokens * TILE_SUMS_BYTES;
        let most_turns = (shared_bytes.saturating_sub(fixed_bytes) / turn_bytes).max(1);
        let free_blocks = blocks(most_turns).next_multiple_of(multiprocessors);
        let turns =
            (1..most_turns).find(|&turns| blocks(turns) <= free_blocks).unwrap_or(most_turns);

        let needed = fixed_bytes + turns * turn_bytes;
        // A block takes over half, or else two would share a multiprocessor while another has none.
        let shared_bytes = needed.max(shared_bytes / 2 + 1024);
        Self { rings, turns, free_blocks, shared_bytes }
    }
}

impl Operands<'_> {
    fn job<'a>(&self, group: &'a Group) -> Job<'a> {
        Job {
            formats: group.formats(),
            tokens: self.tokens,
            column_tiles: self.cols().div_ceil(TILE_COLUMNS),
            has_norm: self.norm.is_some(),
            is_of_experts: false,
        }
    }
}

impl Step<'_> {
    pub(in crate::plan) fn fits_matvec(&self, operands: &Operands) -> bool {
        operands.groups().iter().all(|group| operands.job(group).fits(self.traits))
    }

    /// Rounds the input of several tokens into scratch of the size that [`work`] gives.
    pub(in crate::plan) fn round_tiles(&mut self, operands: &Operands, rounded: u64) {
        let kernel = Kernel::new("round_tiles", ROUNDING_WARPS)
            .with("cols", operands.cols())
            .with("has_norm", operands.norm.is_some());
        let grid = [operands.cols().div_ceil(ROUNDING_WARPS * TILE_COLUMNS), operands.tokens, 1];
        let norm = self.floats(operands.norm.map(|norm| &norm.weight));
        self.push(kernel.launch(grid, 0, [operands.input, norm, rounded]));
    }

    /// `rounded` is such scratch, and several tokens' input stays there.
    pub(in crate::plan) fn matvec(&mut self, operands: &Operands, rounded: u64) {
        if operands.tokens > 1 {
            self.round_tiles(operands, rounded);
        }
        for group in operands.groups() {
            self.push(self.matvec_launch(operands, &group, rounded));
        }
    }

    fn matvec_launch(&self, operands: &Operands, group: &Group, rounded: u64) -> Launch {
        let blocks = |turns| worker_count(&group.matvec_blocks(turns));
        let block = Block::new(operands.job(group), self.traits, WARPS, blocks);
        let module = match operands.tokens {
            1 => "matvec",
            ..=GROUP_TOKENS => "matvec_few_1",
            _ => "matvec_few_2",
        };
        let kernel = block.rings.kernel(module).with("cols", operands.cols());
        let kernel = with_finish(kernel, group.finish(), operands.gate, group.sources());
        let mut product =
            self.product_parameters(operands, group, &group.matvec_blocks(block.turns));
        // The last matrix spreads over the multiprocessors that are left.
        let last = &mut product.targets[group.passes.len() - 1];
        last.workers = last.row_tiles.min(block.free_blocks as u32 - last.first_worker);
        let grid = [(last.first_worker + last.workers) as usize, 1, 1];
        let next = self.next_weights(grid[0] * block.rings.warps);
        let epsilon = operands.norm.map_or(0.0, |norm| norm.epsilon);
        if operands.tokens > 1 {
            let parameters = MatvecFew { product, next, rounded, epsilon, padding: 0 };
            return kernel.launch(grid, block.shared_bytes, parameters);
        }
        // Activations queue behind the weights that were asked for first. After attention, which
        // leaves most of the card free, those have long since arrived.
        let starts_early = self.follows_attention();
        let parameters = Matvec {
            product,
            next,
            input: operands.input,
            norm: self.floats(operands.norm.map(|norm| &norm.weight)),
            epsilon,
            early_tiles: if starts_early { RING_DEPTH as u32 } else { 1 },
        };
        kernel.launch(grid, block.shared_bytes, parameters)
    }
}
