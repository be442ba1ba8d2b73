//! Products for many tokens.

use bytemuck::{Pod, Zeroable};
use kvern_formats::Norm;

use super::{Formats, MOST_GRID_BYTES, Operands, Product, with_finish};
use crate::driver::Traits;
use crate::kernel::{Kernel, WARP};
use crate::plan::Step;
use crate::tiles::{TILE_COLUMNS, TILE_ROWS};

/// The tokens that a block can take. Kernels on `matmul.cuh` have a module for each.
pub(in crate::plan) const TILE_TOKENS: [usize; 3] = [16, 64, 128];
const MODULES: [&str; 3] = ["matmul_16", "matmul_64", "matmul_128"];
/// A block has a row tile for each warp.
pub(super) const LEAST_WARPS: usize = 8;
const MOST_WARPS: usize = 16;
/// Of a block's share of shared memory: what the driver keeps, and what a kernel adds to [`Block`].
const RESERVED_BYTES: usize = 2048;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PanelsParameters {
    input: u64,
    norm: u64,
    panels: u64,
    scales: u64,
    tiles: u64,
    cols: u32,
    tile_tokens: u32,
    epsilon: f32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Matmul {
    product: Product,
    panels: u64,
    scales: u64,
    partial_sums: u64,
    counters: u64,
}

/// Activations as the kernels copy them, at these addresses.
#[derive(Clone, Copy)]
pub(in crate::plan) struct Panels {
    pub values: u64,
    pub scales: u64,
    pub tokens: usize,
    pub cols: usize,
    pub tile_tokens: usize,
}

/// The size of the panels of so many tokens, which are whole token tiles.
pub(in crate::plan) fn panel_bytes(tokens: usize, cols: usize) -> usize {
    2 * tokens * cols.next_multiple_of(TILE_COLUMNS)
}

/// The sizes of the panels, of the tokens' scales, and of the sums of split products.
pub(in crate::plan) fn work(traits: Traits, tokens: usize, cols: usize) -> [usize; 3] {
    let tile_tokens = TILE_TOKENS[size_for(tokens)];
    let panels = panel_bytes(tokens.next_multiple_of(tile_tokens), cols);
    [panels, 4 * tokens, 4 * tile_tokens * TILE_ROWS * MOST_WARPS * traits.multiprocessors]
}

/// Which of [`TILE_TOKENS`] takes so many tokens best.
fn size_for(tokens: usize) -> usize {
    TILE_TOKENS.iter().position(|&most| tokens <= most).unwrap_or(TILE_TOKENS.len() - 1)
}

/// How a block of a kernel on `matmul.cuh` is laid out.
pub(in crate::plan) struct Block {
    pub kernel: Kernel,
    pub warps: usize,
    /// How many share a multiprocessor.
    sharing: usize,
    pub shared_bytes: usize,
}

impl Block {
    pub fn new(module: &'static str, tile_tokens: usize, formats: Formats, traits: Traits) -> Self {
        let bits = formats.sources().map(|source| source.format.low_bits + source.format.high_bits);
        let (warps, sharing) = match (tile_tokens, bits.max()) {
            (_, Some(9..)) => (LEAST_WARPS, 1),
            (128, _) => (MOST_WARPS, 1),
            _ => (LEAST_WARPS, 2),
        };
        // The ring's places, each with a slab's activations and two signals.
        let ring_bytes = if traits.is_hopper { 8 } else { 3 } * (2 * 64 * tile_tokens + 16);
        let kernel = Kernel::new(module, warps)
            .with_blocks(sharing)
            .with("overlaps_slabs", warps < MOST_WARPS);
        let grid_room = (traits.shared_bytes / sharing)
            .saturating_sub(ring_bytes + RESERVED_BYTES)
            .min(MOST_GRID_BYTES);
        Self {
            kernel: formats.specialise(kernel, ring_bytes, grid_room),
            warps,
            sharing,
            shared_bytes: ring_bytes + formats.grid_bytes(grid_room),
        }
    }
}

impl Step<'_> {
    /// Rounds rows into panels. Where they are sorted by expert, `tiles` says which are in use, and
    /// is otherwise null.
    pub(in crate::plan) fn fill_panels(
        &mut self,
        input: u64,
        norm: Option<&Norm>,
        panels: Panels,
        tiles: u64,
    ) {
        let parameters = PanelsParameters {
            input,
            norm: self.floats(norm.map(|norm| &norm.weight)),
            panels: panels.values,
            scales: panels.scales,
            tiles,
            cols: panels.cols as u32,
            tile_tokens: panels.tile_tokens as u32,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            padding: 0,
        };
        // A thread takes 8 columns at a time, and a multiprocessor has room for 48 warps.
        let warps = panels.cols.div_ceil(8 * WARP).next_power_of_two().clamp(2, 16);
        let kernel = Kernel::new("panels", warps)
            .with_blocks((48 / warps).min(16))
            .with("has_ragged_rows", !panels.cols.is_multiple_of(2));
        self.push(kernel.launch([panels.tokens, 1, 1], 8 * WARP, parameters));
    }

    /// Takes scratch of the sizes that [`work`] gives, and returns the panels that it leaves there.
    pub(in crate::plan) fn matmul(
        &mut self,
        operands: &Operands,
        [values, scales, partial_sums]: [u64; 3],
    ) -> Panels {
        let (tokens, cols) = (operands.tokens, operands.cols());
        let size = size_for(tokens);
        let tile_tokens = TILE_TOKENS[size];
        let panels = Panels { values, scales, tokens, cols, tile_tokens };
        self.fill_panels(operands.input, operands.norm, panels, 0);

        for group in operands.groups() {
            let block = Block::new(MODULES[size], tile_tokens, group.formats(), self.traits);
            let token_tiles = tokens.div_ceil(tile_tokens);
            let row_blocks = group.blocks(block.warps);
            let splits = (block.sharing * self.traits.multiprocessors / (token_tiles * row_blocks))
                .clamp(1, cols.div_ceil(2 * TILE_COLUMNS));
            let parameters = Matmul {
                product: self.product_parameters(operands, &group, block.warps),
                panels: values,
                scales,
                partial_sums,
                counters: self.memory.counters.address(),
            };
            let kernel = with_finish(block.kernel, group.finish(), operands.gate, group.sources());
            self.push(kernel.launch(
                [token_tiles, row_blocks, splits],
                block.shared_bytes,
                parameters,
            ));
        }
        panels
    }
}
