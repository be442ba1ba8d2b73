//! Products for many tokens.

use bytemuck::{Pod, Zeroable};
use kvern_formats::Norm;

use super::shapes::{BlockShape, MOST_WARPS};
use super::{Formats, MOST_GRID_BYTES, Operands, Product, with_finish, worker_count};
use crate::driver::Traits;
use crate::kernel::{Kernel, WARP};
use crate::plan::Step;
use crate::tiles::{TILE_COLUMNS, TILE_ROWS};

/// The tokens that a block can take. Kernels on `matmul.cuh` have a module for each.
pub(in crate::plan) const TILE_TOKENS: [usize; 3] = [16, 64, 128];
const MODULES: [&str; 3] = ["matmul_16", "matmul_64", "matmul_128"];
/// In Hopper's ring. With a power of two, finding a slab's place takes the fewest instructions.
const MOST_PLACES: usize = 8;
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
    longest_rows: u64,
    hidden_scales: u64,
    tokens: u32,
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
    hidden_scales: u64,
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
    /// Whether they keep only 8 significant bits.
    pub is_coarse: bool,
}

/// The panels that a gate and up product writes, and the address of its longest rows' lengths.
#[derive(Clone, Copy)]
pub(in crate::plan) struct Hidden {
    pub panels: Panels,
    pub longest_rows: u64,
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
    pub shared_bytes: usize,
}

impl Block {
    /// The one shape for weights of many bits, which take many registers, and for few tokens.
    fn fixed_shape(tile_tokens: usize, formats: Formats) -> Option<BlockShape> {
        let bits = formats.sources().map(|source| source.format.low_bits + source.format.high_bits);
        match (tile_tokens, bits.max()) {
            (_, Some(9..)) => Some(BlockShape::SMALL),
            (128, _) => None,
            _ => Some(BlockShape::PAIRED),
        }
    }

    pub fn new(module: &'static str, tile_tokens: usize, formats: Formats, traits: Traits) -> Self {
        let shape = Self::fixed_shape(tile_tokens, formats).unwrap_or(BlockShape::LARGE);
        Self::of_shape(shape, module, tile_tokens, formats, traits)
    }

    fn of_shape(
        BlockShape { warps, sharing }: BlockShape,
        module: &'static str,
        tile_tokens: usize,
        formats: Formats,
        traits: Traits,
    ) -> Self {
        // Each place of the ring has a slab's activations and two signals.
        let (room, place_bytes) =
            (traits.shared_bytes / sharing - RESERVED_BYTES, 2 * 64 * tile_tokens + 16);
        let places = match traits.is_hopper {
            true => MOST_PLACES.min((room - formats.grid_bytes(0)) / place_bytes),
            false => 3,
        };
        let ring_bytes = places * place_bytes;
        let kernel = Kernel::new(module, warps)
            .with_blocks(sharing)
            .with("places", places)
            .with("ahead", places.div_ceil(2));
        let grid_room = room.saturating_sub(ring_bytes).min(MOST_GRID_BYTES);
        Self {
            kernel: formats.specialise(kernel, ring_bytes, grid_room),
            warps,
            shared_bytes: ring_bytes + formats.grid_bytes(grid_room),
        }
    }
}

impl Step<'_> {
    /// Rounds rows into panels. Where they are sorted by expert, `tiles` says which are in use, and
    /// is otherwise null. This also finds the scales of any `hidden` panels.
    pub(in crate::plan) fn fill_panels(
        &mut self,
        input: u64,
        norm: Option<&Norm>,
        panels: Panels,
        tiles: u64,
        hidden: Option<Hidden>,
    ) {
        let parameters = PanelsParameters {
            input,
            norm: self.floats(norm.map(|norm| &norm.weight)),
            panels: panels.values,
            scales: panels.scales,
            tiles,
            longest_rows: hidden.map_or(0, |hidden| hidden.longest_rows),
            hidden_scales: hidden.map_or(0, |hidden| hidden.panels.scales),
            tokens: panels.tokens as u32,
            tile_tokens: panels.tile_tokens as u32,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            padding: 0,
        };
        // Half a warp takes 128 columns at a time. It holds four such if that is enough, and else eight.
        let pieces = panels.cols.div_ceil(4 * WARP);
        let (warps, sharing) = match pieces.div_ceil(4) {
            warps @ ..=16 => (warps, 24 / warps),
            _ => (pieces.div_ceil(8).min(16), 1),
        };
        let kernel = Kernel::new("panels", warps)
            .with_blocks(sharing.min(16))
            .with("warps", warps)
            .with("cols", panels.cols)
            .with("has_norm", norm.is_some())
            .with("is_coarse", panels.is_coarse)
            .with("bounds_hidden", hidden.is_some());
        self.push(kernel.launch([panels.tokens.div_ceil(2), 1, 1], 32 * warps, parameters));
    }

    /// The panels of some products' input, at these addresses.
    pub(super) fn panels_for(&self, operands: &Operands, [values, scales]: [u64; 2]) -> Panels {
        let (tokens, cols) = (operands.tokens, operands.cols());
        let tile_tokens = TILE_TOKENS[size_for(tokens)];
        // Only Hopper's largest tiles take the card to its power limit. Against weights that are not
        // quantised, coarse activations would be the largest error.
        let is_coarse = self.traits.is_hopper
            && tile_tokens == 128
            && operands.passes.iter().all(|(pass, _)| pass.source.ty().dense().is_none());
        Panels { values, scales, tokens, cols, tile_tokens, is_coarse }
    }

    /// Takes scratch of the sizes that [`work`] gives, and returns the panels that it leaves there.
    pub(in crate::plan) fn matmul(
        &mut self,
        operands: &Operands,
        [values, scales, partial_sums]: [u64; 3],
    ) -> Panels {
        let panels = self.panels_for(operands, [values, scales]);
        self.fill_panels(operands.input, operands.norm, panels, 0, None);
        self.multiply_panels(operands, panels, partial_sums, None);
        panels
    }

    /// With `hidden`, the one output gets those panels instead of f32.
    pub(super) fn multiply_panels(
        &mut self,
        operands: &Operands,
        Panels { values, scales, tokens, cols, tile_tokens, .. }: Panels,
        partial_sums: u64,
        hidden: Option<Hidden>,
    ) {
        let module = MODULES[size_for(tokens)];
        for group in operands.groups() {
            let (formats, multiprocessors) = (group.formats(), self.traits.multiprocessors);
            let token_tiles = tokens.div_ceil(tile_tokens);
            let row_blocks = |warps| worker_count(&group.matmul_warps(warps)).div_ceil(warps);
            let blocks = |warps| token_tiles * row_blocks(warps);
            let (shape, splits) = match Block::fixed_shape(tile_tokens, formats) {
                Some(shape) => {
                    (shape, shape.filling_splits(blocks(shape.warps), cols, multiprocessors))
                }
                None => BlockShape::quickest(blocks, cols, multiprocessors),
            };
            let block = Block::of_shape(shape, module, tile_tokens, formats, self.traits);
            // A block that is meant to be alone takes over half, so that no other joins it.
            let least_bytes =
                if shape.sharing == 1 { self.traits.shared_bytes / 2 + 1024 } else { 0 };
            let parameters = Matmul {
                product: self.product_parameters(
                    operands,
                    &group,
                    &group.matmul_warps(block.warps),
                ),
                panels: values,
                scales,
                hidden_scales: hidden.map_or(0, |hidden| hidden.panels.scales),
                partial_sums,
                counters: self.memory.counters.address(),
            };
            let kernel = with_finish(block.kernel, group.finish(), operands.gate, group.sources())
                .with("scales_offset", block.shared_bytes)
                .with("writes_panels", hidden.is_some())
                .with("is_coarse", hidden.is_some_and(|hidden| hidden.panels.is_coarse));
            self.push(kernel.launch(
                [token_tiles, row_blocks(block.warps), splits],
                least_bytes.max(block.shared_bytes + 8 * tile_tokens),
                parameters,
            ));
        }
    }
}
