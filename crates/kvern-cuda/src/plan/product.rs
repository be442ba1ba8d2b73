//! Products with weight matrices.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use kvern_formats::{Activation, Norm};
use kvern_ops::{BufferId, Op, Program, Result};

use super::rows::activation_code;
use super::{MOST_BLOCKS, Needs, Step, limit};
use crate::driver::Traits;
use crate::kernel::{Kernel, WARP};
use crate::tiles::{Source, TILE_COLUMNS, TILE_ROWS, WeightFormat};

/// The most tokens that the matvec takes: the columns of one tensor-core product.
const MATVEC_TOKENS: usize = 8;
const MATVEC_WARPS: usize = 16;
/// The tiles that each of those warps has on their way.
const RING_DEPTH: usize = 2;
const MAX_TARGETS: usize = 4;
/// The matmul's modules, with the tokens that a block of each takes.
const MATMULS: [(&str, usize); 3] = [("matmul_16", 16), ("matmul_64", 64), ("matmul_128", 128)];
const PANEL_WARPS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Finish {
    Store,
    Add,
    GatePairs,
    GateHeld,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Target {
    tiles: u64,
    bias: u64,
    output: u64,
    rows: u32,
    row_tiles: u32,
    first_block: u32,
    blocks: u32,
    is_second_format: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Product {
    targets: [Target; MAX_TARGETS],
    tokens: u32,
    cols: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Matvec {
    product: Product,
    input: u64,
    norm: u64,
    epsilon: f32,
    early_tiles: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Panels {
    input: u64,
    norm: u64,
    panels: u64,
    scales: u64,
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

type Bias<'a> = Option<&'a Arc<[f32]>>;

/// Matrices that one launch takes: a few, of at most two formats.
struct Group<'a> {
    targets: Vec<(Source, Bias<'a>, BufferId)>,
    formats: Vec<WeightFormat>,
    finish: Finish,
}

/// Either kind of product op.
struct Operands<'a> {
    input: BufferId,
    norm: Option<&'a Norm>,
    activation: Activation,
    groups: Vec<Group<'a>>,
}

impl<'a> Operands<'a> {
    fn of(op: &'a Op) -> Result<Self> {
        let (input, norm, activation, targets): (_, _, _, Vec<_>) = match op {
            Op::Project(op) => {
                let finish = if op.accumulate { Finish::Add } else { Finish::Store };
                let targets =
                    op.targets.iter().map(|target| (target.bias.as_ref(), target.output, finish));
                (op.input, &op.norm, Activation::Identity, targets.collect())
            }
            Op::GatedProject(op) => {
                let is_paired = op.gate.ty() == op.up.ty();
                let finishes: &[_] = if is_paired {
                    &[Finish::GatePairs]
                } else {
                    &[Finish::Store, Finish::GateHeld]
                };
                (
                    op.input,
                    &op.norm,
                    op.activation,
                    finishes.iter().map(|&finish| (None, op.output, finish)).collect(),
                )
            }
            _ => unreachable!("{} is no product", op.kind()),
        };
        let mut groups: Vec<Group> = Vec::new();
        for (source, (bias, output, finish)) in Source::of_op(op).into_iter().zip(targets) {
            let format = source.format()?;
            let has_room = |group: &Group| {
                group.finish == finish
                    && group.targets.len() < MAX_TARGETS
                    && (group.formats.len() < 2 || group.formats.contains(&format))
            };
            if !groups.last().is_some_and(has_room) {
                groups.push(Group { targets: Vec::new(), formats: Vec::new(), finish });
            }
            let group = groups.last_mut().expect("there is one");
            group.targets.push((source, bias, output));
            if !group.formats.contains(&format) {
                group.formats.push(format);
            }
        }
        Ok(Self { input, norm: norm.as_ref(), activation, groups })
    }
}

impl Group<'_> {
    fn blocks(&self, row_tiles_each: usize) -> usize {
        self.targets.iter().map(|(source, ..)| source.row_tiles().div_ceil(row_tiles_each)).sum()
    }

    fn widest_code(&self) -> u32 {
        self.formats.iter().map(|format| format.low_bits + format.high_bits).max().unwrap_or(0)
    }
}

/// The sizes of the panels, of the tokens' scales, and of the sums of split products.
fn matmul_work(traits: Traits, tokens: usize, cols: usize) -> [usize; 3] {
    let (_, tile_tokens) = matmul_for(tokens);
    let panels = 2 * tokens.next_multiple_of(tile_tokens) * cols.next_multiple_of(TILE_COLUMNS);
    [panels, 4 * tokens, 4 * tile_tokens * TILE_ROWS * 16 * traits.multiprocessors]
}

fn matmul_for(tokens: usize) -> (&'static str, usize) {
    MATMULS.into_iter().find(|(_, most)| tokens <= *most).unwrap_or(MATMULS[MATMULS.len() - 1])
}

impl Needs {
    pub(super) fn add_product(&mut self, program: &Program, op: &Op) -> Result<()> {
        let operands = Operands::of(op)?;
        let input = program.buffer(operands.input)?;
        self.add_floats(operands.norm.map(|norm| &norm.weight));
        for group in &operands.groups {
            limit("blocks of rows in a product", group.blocks(8), MOST_BLOCKS)?;
            self.add_floats(group.targets.iter().filter_map(|(_, bias, _)| *bias));
        }
        self.add_work(matmul_work(self.traits, input.max_rows, input.width));
        Ok(())
    }
}

impl Step<'_> {
    pub(super) fn product(&mut self, op: &Op) -> Result<()> {
        let operands = Operands::of(op)?;
        let (tokens, cols) = (self.rows(operands.input), self.width(operands.input));
        // Every block of a matvec holds all the activations.
        let activation_bytes = tokens * cols.div_ceil(TILE_COLUMNS) * (2 * TILE_COLUMNS + 80) + 256;
        if tokens == 0 {
            return Ok(());
        }
        if tokens <= MATVEC_TOKENS && activation_bytes <= self.traits.shared_bytes / 2 {
            operands
                .groups
                .iter()
                .for_each(|group| self.matvec(&operands, group, activation_bytes));
        } else {
            self.matmul(&operands);
        }
        Ok(())
    }

    /// What both kernels take, for blocks of at most `row_tiles_each` row tiles.
    fn specialise(
        &self,
        kernel: Kernel,
        operands: &Operands,
        group: &Group,
        row_tiles_each: usize,
    ) -> (Kernel, Product) {
        let cols = self.width(operands.input);
        let unused = Target { first_block: u32::MAX, ..Zeroable::zeroed() };
        let mut product = Product {
            targets: [unused; MAX_TARGETS],
            tokens: self.rows(operands.input) as u32,
            cols: cols as u32,
        };
        let mut first_block = 0;
        for (target, (source, bias, output)) in product.targets.iter_mut().zip(&group.targets) {
            *target = Target {
                tiles: self.tiles(source),
                bias: self.floats(*bias),
                output: self.buffer(*output),
                rows: source.matrix.rows() as u32,
                row_tiles: source.row_tiles() as u32,
                first_block,
                blocks: source.row_tiles().div_ceil(row_tiles_each) as u32,
                is_second_format: (source.format() != Ok(group.formats[0])).into(),
                padding: 0,
            };
            first_block += target.blocks;
        }
        let kernel = group.formats[0].specialise(kernel, "first");
        let kernel = group.formats[group.formats.len() - 1]
            .specialise(kernel, "second")
            .with("has_second_format", group.formats.len() > 1)
            .with("finish", group.finish as usize)
            .with("activation", activation_code(operands.activation))
            .with("has_bias", group.targets.iter().any(|(_, bias, _)| bias.is_some()));
        (kernel, product)
    }

    /// A block has a multiprocessor to itself, and takes as many row tiles, in turns, as its sums
    /// have room for.
    fn matvec(&mut self, operands: &Operands, group: &Group, activation_bytes: usize) {
        let (tokens, cols) = (self.rows(operands.input), self.width(operands.input));
        let Traits { multiprocessors, shared_bytes, .. } = self.traits;
        let room = shared_bytes - activation_bytes;
        let tile_bytes =
            group.formats.iter().map(|format| format.tile_bytes as usize).max().unwrap_or(0);
        // Of one warp: its ring with the signals, and its sums for one turn.
        let (own_ring, own_sums) = (RING_DEPTH * (tile_bytes + 8), 4 * tokens * TILE_ROWS);
        let least_turns = group.blocks(1).div_ceil(multiprocessors).min(16 / tokens);
        let warps = (room / (own_ring + least_turns * own_sums)).clamp(1, MATVEC_WARPS);
        let (ring_bytes, turn_bytes) = ((warps * own_ring).next_multiple_of(16), warps * own_sums);
        let most_turns = (room.saturating_sub(ring_bytes) / turn_bytes).max(1);
        let blocks = group.blocks(most_turns).next_multiple_of(multiprocessors);
        let turns =
            (1..most_turns).find(|&turns| group.blocks(turns) <= blocks).unwrap_or(most_turns);

        let (column_tiles, has_norm) = (cols.div_ceil(TILE_COLUMNS), operands.norm.is_some());
        let kernel = Kernel::new("matvec", warps)
            .with("warps", warps)
            .with("ring_bytes", ring_bytes)
            .with("cols", cols)
            .with("column_tiles", column_tiles)
            .with("rounded_at_once", column_tiles.div_ceil(warps).min(if has_norm { 2 } else { 4 }))
            .with("is_one_token", tokens == 1)
            .with("has_norm", has_norm);
        let (kernel, mut product) = self.specialise(kernel, operands, group, turns);
        // The last matrix spreads over the multiprocessors that are left.
        let last = &mut product.targets[group.targets.len() - 1];
        last.blocks = last.row_tiles.min(blocks as u32 - last.first_block);
        let grid = [(last.first_block + last.blocks) as usize, 1, 1];
        // Activations queue behind the weights that were asked for first. After attention, which
        // leaves most of the card free, those have long since arrived.
        let starts_early = matches!(self.previous_op(), Some(Op::Attend(_)));
        let parameters = Matvec {
            product,
            input: self.buffer(operands.input),
            norm: self.floats(operands.norm.map(|norm| &norm.weight)),
            epsilon: operands.norm.map_or(0.0, |norm| norm.epsilon),
            early_tiles: if starts_early { RING_DEPTH as u32 } else { 1 },
        };
        // A block takes over half, or else two would share a multiprocessor while another has none.
        let needed = ring_bytes + activation_bytes + turns * turn_bytes;
        self.push(kernel.launch(grid, needed.max(shared_bytes / 2 + 1024), parameters));
    }

    fn matmul(&mut self, operands: &Operands) {
        let (tokens, cols) = (self.rows(operands.input), self.width(operands.input));
        let (module, tile_tokens) = matmul_for(tokens);
        let [panels, scales, partial_sums] = self.work(matmul_work(self.traits, tokens, cols));
        let parameters = Panels {
            input: self.buffer(operands.input),
            norm: self.floats(operands.norm.map(|norm| &norm.weight)),
            panels,
            scales,
            cols: cols as u32,
            tile_tokens: tile_tokens as u32,
            epsilon: operands.norm.map_or(0.0, |norm| norm.epsilon),
            padding: 0,
        };
        let kernel = Kernel::new("panels", PANEL_WARPS)
            .with_blocks(3)
            .with("has_ragged_rows", !cols.is_multiple_of(2));
        self.push(kernel.launch([tokens, 1, 1], 8 * WARP, parameters));

        for group in &operands.groups {
            let token_tiles = tokens.div_ceil(tile_tokens);
            let (warps, blocks) = match (tile_tokens, group.widest_code()) {
                (_, 9..) => (8, 1),
                (128, _) => (16, 1),
                _ => (8, 2),
            };
            let output_tiles = token_tiles * group.blocks(warps);
            let splits = (blocks * self.traits.multiprocessors / output_tiles)
                .clamp(1, cols.div_ceil(2 * TILE_COLUMNS));
            // The ring's places, each with a slab's activations and two signals.
            let ring_bytes =
                if self.traits.is_hopper { 8 } else { 3 } * (2 * 64 * tile_tokens + 16);
            let kernel =
                Kernel::new(module, warps).with_blocks(blocks).with("overlaps_slabs", warps < 16);
            let (kernel, product) = self.specialise(kernel, operands, group, warps);
            let parameters = Matmul {
                product,
                panels,
                scales,
                partial_sums,
                counters: self.memory.counters.address(),
            };
            self.push(kernel.launch(
                [token_tiles, group.blocks(warps), splits],
                ring_bytes,
                parameters,
            ));
        }
    }
}
