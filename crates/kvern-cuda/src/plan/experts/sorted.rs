//! The experts of many tokens, which are sorted by expert for products on the tensor cores.
//! `kernels/experts/groups.cuh` has the terms. The shared expert takes the plain products.

use bytemuck::{Pod, Zeroable};
use kvern_formats::Mixture;

use super::{ExpertsOp, Router, Stack};
use crate::driver::Traits;
use crate::kernel::{Kernel, WARP};
use crate::plan::Step;
use crate::plan::product::matmul::{self, Block, Panels, TILE_TOKENS, panel_bytes};
use crate::plan::product::{Formats, Operands, Pass, with_finish};
use crate::tiles::TILE_COLUMNS;

/// By [`TILE_TOKENS`].
const MODULES: [&str; 3] = ["grouped_16", "grouped_64", "grouped_128"];
/// The most tokens, on average, that an expert may have for each of the two smaller tiles. Experts
/// are chosen unevenly, so a tile should have room for more than the mean.
const MOST_MEANS: [usize; 2] = [12, 80];
const GROUP_TILE_BYTES: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sort {
    router: Router,
    weights: u64,
    pairs: u64,
    tiles: u64,
    counters: u64,
    tokens: u32,
    tile_tokens: u32,
    tile_count: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Gather {
    tiles: u64,
    panels: u64,
    scales: u64,
    tile_panels: u64,
    tile_scales: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Grouped {
    stack: Stack,
    grid: u64,
    tiles: u64,
    panels: u64,
    scales: u64,
    values: u64,
    row_blocks: u32,
    column_tiles: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Combine {
    weights: u64,
    routed: u64,
    shared: u64,
    stream: u64,
}

/// What the launches and the scratch of a step of so many tokens follow from.
pub(super) struct Sizes<'a> {
    op: &'a ExpertsOp<'a>,
    tokens: usize,
    /// Which of [`TILE_TOKENS`] the tiles have.
    size: usize,
}

/// Where a step keeps what its kernels pass on.
struct Scratch {
    /// For the plain products.
    matmul: [u64; 3],
    /// The experts', and the shared one's.
    logits: [u64; 2],
    weights: u64,
    pairs: u64,
    tiles: u64,
    shared_hidden: u64,
    shared_results: u64,
    /// What the gate and up products read, and what they write.
    inputs: Panels,
    hidden: u64,
    /// What the down products read and write, which takes the place of those two.
    rounded_hidden: Panels,
    results: u64,
}

impl<'a> Sizes<'a> {
    pub fn new(op: &'a ExpertsOp<'a>, tokens: usize) -> Self {
        let mean = tokens * op.used() / op.mixture.experts();
        let size = MOST_MEANS.iter().take_while(|&&most| mean > most).count();
        Self { op, tokens, size }
    }

    fn tile_tokens(&self) -> usize {
        TILE_TOKENS[self.size]
    }

    /// The most tiles of a size that any choices make: each expert's last may have a single pair.
    fn most_tiles(&self, tile_tokens: usize) -> usize {
        let pairs = self.tokens * self.op.used();
        (pairs + pairs.min(self.op.mixture.experts()) * (tile_tokens - 1)) / tile_tokens
    }

    fn tile_count(&self) -> usize {
        self.most_tiles(self.tile_tokens())
    }

    /// The tokens that all the tiles have room for.
    fn places(&self) -> usize {
        self.tile_count() * self.tile_tokens()
    }

    /// The sizes of the gate and up products' panels and of the down products'. The hidden values
    /// follow the larger, and the results the second.
    fn panel_bytes(&self) -> [usize; 2] {
        let mixture = self.op.mixture;
        [mixture.width(), mixture.hidden()].map(|cols| panel_bytes(self.places(), cols))
    }

    /// The parts of [`Scratch`]. None is larger for fewer tokens.
    pub fn work(&self, traits: Traits) -> [usize; 12] {
        let Self { op, tokens, .. } = *self;
        let width = op.mixture.width();
        let [panels, scales, partial_sums] =
            matmul::work(traits, tokens, width.max(op.shared_hidden()));
        let [input_bytes, rounded_bytes] = self.panel_bytes();
        let hidden_end = input_bytes.max(rounded_bytes) + 4 * self.places() * op.mixture.hidden();
        let results_end = rounded_bytes + 4 * tokens * op.used() * width;
        [
            panels,
            scales,
            partial_sums,
            4 * tokens * op.mixture.experts(),
            4 * tokens,
            4 * tokens * op.slots(),
            4 * tokens * op.mixture.experts(),
            GROUP_TILE_BYTES * self.most_tiles(TILE_TOKENS[0]),
            4 * tokens * op.shared_hidden(),
            4 * tokens * width * usize::from(op.shared.is_some()),
            4 * self.places(),
            hidden_end.max(results_end),
        ]
    }

    fn scratch(&self, addresses: [u64; 12]) -> Scratch {
        let [panels, scales, partial_sums, logits, shared_logits, rest @ ..] = addresses;
        let [weights, pairs, tiles, shared_hidden, shared_results, place_scales, routed] = rest;
        let [input_bytes, rounded_bytes] = self.panel_bytes().map(|bytes| bytes as u64);
        let sorted_panels = |cols| Panels {
            is_coarse: false,
            values: routed,
            scales: place_scales,
            tokens: self.places(),
            cols,
            tile_tokens: self.tile_tokens(),
        };
        Scratch {
            matmul: [panels, scales, partial_sums],
            logits: [logits, shared_logits],
            weights,
            pairs,
            tiles,
            shared_hidden,
            shared_results,
            inputs: sorted_panels(self.op.mixture.width()),
            hidden: routed + input_bytes.max(rounded_bytes),
            rounded_hidden: sorted_panels(self.op.mixture.hidden()),
            results: routed + rounded_bytes,
        }
    }
}

/// Where a grouped product writes.
#[derive(Clone, Copy)]
enum Rows {
    /// A row for each place in a tile, from this address.
    ByPlace(u64),
    /// A row for each pair.
    ByPair(u64),
}

impl Step<'_> {
    pub(super) fn sorted_experts(&mut self, op: &ExpertsOp, tokens: usize) {
        let sizes = Sizes::new(op, tokens);
        let scratch = sizes.scratch(self.work(sizes.work(self.traits)));

        // The routers and the shared expert read the same panels as the routed experts will.
        let mut products = self.router_products(op, scratch.logits);
        let shared_passes = op.shared.iter().flat_map(|bank| &bank.up);
        products.passes.extend(shared_passes.map(|pass| (pass.clone(), scratch.shared_hidden)));
        let panels = self.matmul(&products, scratch.matmul);
        self.meet_absent_experts(op, scratch.logits);
        self.sort(&sizes, &scratch);
        self.gather(&sizes, panels, &scratch);

        for pass in &op.routed.up {
            self.grouped(
                &sizes,
                pass,
                scratch.tiles,
                scratch.inputs,
                Rows::ByPlace(scratch.hidden),
            );
        }
        self.fill_panels(scratch.hidden, None, scratch.rounded_hidden, scratch.tiles, None);
        let results = Rows::ByPair(scratch.results);
        self.grouped(&sizes, &op.routed.down, scratch.tiles, scratch.rounded_hidden, results);
        if let Some(shared) = &op.shared {
            let passes = vec![(shared.down.clone(), scratch.shared_results)];
            let down = Operands {
                input: scratch.shared_hidden,
                tokens,
                norm: None,
                gate: op.gate,
                passes,
            };
            self.matmul(&down, scratch.matmul);
        }
        self.combine(&sizes, &scratch);
    }

    fn sort(&mut self, sizes: &Sizes, scratch: &Scratch) {
        // The last block has a thread for each expert.
        let warps = sizes.op.mixture.experts().div_ceil(WARP).max(8);
        const { assert!(Mixture::MAX_EXPERTS <= WARP * WARP) };
        let parameters = Sort {
            router: self.router(sizes.op, scratch.logits),
            weights: scratch.weights,
            pairs: scratch.pairs,
            tiles: scratch.tiles,
            counters: self.memory.counters.address(),
            tokens: sizes.tokens as u32,
            tile_tokens: sizes.tile_tokens() as u32,
            tile_count: sizes.tile_count() as u32,
            padding: 0,
        };
        let kernel = sizes.op.with_router(Kernel::new("sort", warps));
        self.push(kernel.launch([sizes.tokens.div_ceil(warps), 1, 1], 4 * warps, parameters));
    }

    fn gather(&mut self, sizes: &Sizes, panels: Panels, scratch: &Scratch) {
        let parameters = Gather {
            tiles: scratch.tiles,
            panels: panels.values,
            scales: panels.scales,
            tile_panels: scratch.inputs.values,
            tile_scales: scratch.inputs.scales,
        };
        let kernel = Kernel::new("gather", 4 * sizes.tile_tokens() / WARP)
            .with("step_tile_tokens", panels.tile_tokens)
            .with("tile_tokens", sizes.tile_tokens())
            .with("used", sizes.op.used());
        let grid = [sizes.tile_count(), panels.cols.div_ceil(TILE_COLUMNS), 1];
        self.push(kernel.launch(grid, 0, parameters));
    }

    fn grouped(&mut self, sizes: &Sizes, pass: &Pass, tiles: u64, panels: Panels, rows: Rows) {
        let source = &pass.source;
        let formats = Formats::new(source, None);
        let block = Block::new(MODULES[sizes.size], panels.tile_tokens, formats, self.traits);
        let row_blocks = source.row_tiles().div_ceil(block.warps);
        let (Rows::ByPlace(values) | Rows::ByPair(values)) = rows;
        let parameters = Grouped {
            stack: self.stack(sizes.op, source),
            grid: self.grid(source),
            tiles,
            panels: panels.values,
            scales: panels.scales,
            values,
            row_blocks: row_blocks as u32,
            column_tiles: source.column_tiles() as u32,
        };
        let kernel = with_finish(block.kernel, pass.finish, sizes.op.gate, [source])
            .with("has_places", sizes.op.op.offload.is_some())
            .with("is_by_pair", matches!(rows, Rows::ByPair(_)))
            .with("places_offset", block.shared_bytes);
        // After the block's own come a scale and a row for each place.
        let shared_bytes = block.shared_bytes + 8 * panels.tile_tokens;
        self.push(kernel.launch([sizes.tile_count() * row_blocks, 1, 1], shared_bytes, parameters));
    }

    fn combine(&mut self, sizes: &Sizes, scratch: &Scratch) {
        let width = sizes.op.mixture.width();
        let parameters = Combine {
            weights: scratch.weights,
            routed: scratch.results,
            shared: scratch.shared_results,
            stream: self.buffer(sizes.op.op.target()),
        };
        let kernel = sizes
            .op
            .with_router(Kernel::new("combine", 4))
            .with("width", width)
            .with("accumulates", sizes.op.op.output.is_none());
        let thread_columns = if width.is_multiple_of(4) { 4 } else { 1 };
        let grid = [sizes.tokens, width.div_ceil(thread_columns * kernel.threads), 1];
        self.push(kernel.launch(grid, 0, parameters));
    }
}
