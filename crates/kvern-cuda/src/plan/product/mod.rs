//! Products with weight matrices: what the kernels for a few tokens and for many have in common.

pub(super) mod feed_forward;
pub(super) mod matmul;
pub(super) mod matvec;
mod next;
mod shapes;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use kvern_formats::{Activation, Gating, MatrixStack, Norm};
use kvern_ops::{BufferId, Error, GatedProject, Op, Program, Project, Result};

use super::{MOST_BLOCKS, Needs, Step, limit};
use crate::constants::Constant;
use crate::header::shared_enum;
use crate::kernel::Kernel;
use crate::source::{Source, stack_of};
use crate::tiles::WeightFormat;

/// The most shared memory that copies of grids take. A block has to fill it before it starts.
const MOST_GRID_BYTES: usize = 64 << 10;
/// The most matrices in one launch.
pub(crate) const MAX_TARGETS: usize = 4;

shared_enum! {
    /// What becomes of a product's sums.
    Finish {
        Store,
        Add,
        /// A tile is 8 rows of a gate matrix above the same 8 of an up matrix.
        GatePairs,
        /// The output holds the gate's sums, from a matrix of another type.
        GateHeld,
    }
}

shared_enum! {
    /// The kinds of [`Gating`].
    GateKind {
        SiluGate,
        GeluGate,
        ClampedGate,
    }
}

/// A [`Gating`] as the kernels take it.
#[derive(Clone, Copy)]
pub(super) struct Gate {
    kind: GateKind,
    limit: f32,
}

impl Gate {
    /// Also for products that have no gate.
    pub const SILU: Self = Self { kind: GateKind::SiluGate, limit: 0.0 };

    pub fn of(gating: Gating) -> Result<Self> {
        match gating {
            Gating::Silu => Ok(Self::SILU),
            Gating::Gelu => Ok(Self { kind: GateKind::GeluGate, limit: 0.0 }),
            Gating::Clamped { limit } => Ok(Self { kind: GateKind::ClampedGate, limit }),
            _ => Err(Error::Unsupported(format!("there is no CUDA kernel for {gating:?}"))),
        }
    }
}

/// One pass over a matrix.
#[derive(Clone)]
pub(super) struct Pass {
    pub source: Source,
    pub finish: Finish,
}

impl Pass {
    /// The passes of a gate and an up product: one if they are of one type, and otherwise two.
    pub fn gated(gate: MatrixStack, up: MatrixStack) -> Result<Vec<Self>> {
        if gate.ty() == up.ty() {
            return Ok(vec![Self {
                source: Source::new(gate, Some(up))?,
                finish: Finish::GatePairs,
            }]);
        }
        Ok(vec![
            Self { source: Source::new(gate, None)?, finish: Finish::Store },
            Self { source: Source::new(up, None)?, finish: Finish::GateHeld },
        ])
    }
}

/// Either kind of product op.
pub(super) struct ProductOp<'a> {
    input: BufferId,
    norm: Option<&'a Norm>,
    gate: Gate,
    passes: Vec<(Pass, BufferId)>,
}

impl<'a> ProductOp<'a> {
    /// `None` for any other op. The op must have been loaded, and so have kernels.
    fn of(op: &'a Op) -> Option<Self> {
        match op {
            Op::Project(op) => Self::plain(op).ok(),
            Op::GatedProject(op) => Self::gated(op).ok(),
            _ => None,
        }
    }

    pub fn plain(op: &'a Project) -> Result<Self> {
        let finish = if op.accumulate { Finish::Add } else { Finish::Store };
        let mut passes = Vec::new();
        for target in &op.targets {
            let source = Source::of_matrix(&target.matrix, target.bias.as_ref())?;
            passes.push((Pass { source, finish }, target.output));
        }
        Ok(Self { input: op.input, norm: op.norm.as_ref(), gate: Gate::SILU, passes })
    }

    pub fn gated(op: &'a GatedProject) -> Result<Self> {
        let gating = if op.activation == Activation::Gelu { Gating::Gelu } else { Gating::Silu };
        let passes = Pass::gated(stack_of(&op.gate)?, stack_of(&op.up)?)?;
        Ok(Self {
            input: op.input,
            norm: op.norm.as_ref(),
            gate: Gate::of(gating)?,
            passes: passes.into_iter().map(|pass| (pass, op.output)).collect(),
        })
    }
}

/// Products of one input, by addresses on the card.
pub(super) struct Operands<'a> {
    /// `[tokens][cols]`
    pub input: u64,
    pub tokens: usize,
    pub norm: Option<&'a Norm>,
    pub gate: Gate,
    /// At least one, each with its output.
    pub passes: Vec<(Pass, u64)>,
}

/// Passes that one launch takes: a few, with one finish, and of at most two types.
struct Group<'a> {
    passes: Vec<&'a (Pass, u64)>,
    /// A source of each type.
    kinds: Vec<&'a Source>,
}

impl Operands<'_> {
    fn cols(&self) -> usize {
        self.passes[0].0.source.cols()
    }

    fn groups(&self) -> Vec<Group<'_>> {
        let mut groups: Vec<Group> = Vec::new();
        for entry @ (pass, _) in &self.passes {
            let has_type =
                |group: &Group| group.kinds.iter().any(|kind| kind.ty() == pass.source.ty());
            let has_room = |group: &Group| {
                group.finish() == pass.finish
                    && group.passes.len() < MAX_TARGETS
                    && (group.kinds.len() < 2 || has_type(group))
            };
            if !groups.last().is_some_and(has_room) {
                groups.push(Group { passes: Vec::new(), kinds: Vec::new() });
            }
            let group = groups.last_mut().expect("there is one");
            group.passes.push(entry);
            if !has_type(group) {
                group.kinds.push(&pass.source);
            }
        }
        groups
    }
}

impl Group<'_> {
    fn finish(&self) -> Finish {
        self.passes[0].0.finish
    }

    fn sources(&self) -> impl Iterator<Item = &Source> {
        self.passes.iter().map(|(pass, _)| &pass.source)
    }

    /// Each matrix's blocks in a matvec, if none takes more than so many row tiles.
    fn matvec_blocks(&self, turns: usize) -> Vec<Range<usize>> {
        let mut end = 0;
        let next = |source: &Source| {
            let start = end;
            end += source.row_tiles().div_ceil(turns);
            start..end
        };
        self.sources().map(next).collect()
    }

    /// Each matrix's warps in a matmul, one for each row tile. Only another type starts a new block.
    fn matmul_warps(&self, block_warps: usize) -> Vec<Range<usize>> {
        let (mut end, mut ty) = (0usize, self.kinds[0].ty());
        let next = |source: &Source| {
            let start = if source.ty() == ty { end } else { end.next_multiple_of(block_warps) };
            (end, ty) = (start + source.row_tiles(), source.ty());
            start..end
        };
        self.sources().map(next).collect()
    }

    fn formats(&self) -> Formats<'_> {
        Formats { first: self.kinds[0], second: self.kinds.get(1).copied() }
    }
}

/// How many blocks or warps all of a launch's matrices take.
fn worker_count(workers: &[Range<usize>]) -> usize {
    workers.last().map_or(0, |last| last.end)
}

/// The one or two formats of a launch, each given by a source that has it.
#[derive(Clone, Copy)]
pub(super) struct Formats<'a> {
    pub first: &'a Source,
    second: Option<&'a Source>,
}

impl<'a> Formats<'a> {
    pub fn new(first: &'a Source, second: Option<&'a Source>) -> Self {
        Self { first, second: second.filter(|second| second.ty() != first.ty()) }
    }

    fn sources(self) -> impl Iterator<Item = &'a Source> {
        [self.first].into_iter().chain(self.second)
    }

    /// The formats, with their grids from an offset in shared memory. Copies of the grids may take
    /// `room` bytes in all.
    fn placed(self, offset: usize, room: usize) -> (WeightFormat, Option<WeightFormat>) {
        let grids = self.sources().filter(|source| source.ty().grid().is_some()).count();
        let room = room / grids.max(1);
        let first = self.first.format.with_grid_at(offset, room);
        let second_offset = offset + first.shared_bytes();
        (first, self.second.map(|source| source.format.with_grid_at(second_offset, room)))
    }

    /// The shared memory that the grids take, given so much room.
    pub fn grid_bytes(self, room: usize) -> usize {
        let (first, second) = self.placed(0, room);
        first.shared_bytes() + second.map_or(0, |format| format.shared_bytes())
    }

    /// Gives a kernel the formats, with their grids from an offset in shared memory.
    pub fn specialise(self, kernel: Kernel, offset: usize, room: usize) -> Kernel {
        let (first, second) = self.placed(offset, room);
        let kernel = first.specialise(kernel, "first_");
        second
            .unwrap_or(first)
            .specialise(kernel, "second_")
            .with("has_second_format", second.is_some())
    }
}

/// Gives a kernel what `Output::finish` depends on.
pub(super) fn with_finish<'a>(
    kernel: Kernel,
    finish: Finish,
    gate: Gate,
    sources: impl IntoIterator<Item = &'a Source>,
) -> Kernel {
    let mut stacks = sources.into_iter().flat_map(Source::stacks);
    kernel
        .with("finish", finish as usize)
        .with("gating", gate.kind as usize)
        .with("has_bias", stacks.any(|stack| stack.bias().is_some()))
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Output {
    biases: [u64; 2],
    rows: u32,
    limit: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Target {
    tiles: u64,
    values: u64,
    output: Output,
    row_tiles: u32,
    first_worker: u32,
    workers: u32,
    is_second_format: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Product {
    targets: [Target; MAX_TARGETS],
    grids: [u64; 2],
    tokens: u32,
    cols: u32,
}

impl Needs {
    pub(super) fn add_source(&mut self, source: &Source) -> Result<()> {
        limit("tiles in a matrix", source.row_tiles() * source.column_tiles(), 1 << 31)?;
        self.add_floats(source.stacks().filter_map(MatrixStack::bias));
        self.constants.add(Constant::Grid(source.ty()));
        self.sources.push(source.clone());
        Ok(())
    }

    /// The matrices of products that have one input.
    pub(super) fn add_passes<'a>(
        &mut self,
        passes: impl IntoIterator<Item = &'a Pass>,
    ) -> Result<()> {
        let mut blocks = 0;
        for Pass { source, .. } in passes {
            self.add_source(source)?;
            blocks += source.row_tiles().div_ceil(shapes::LEAST_WARPS);
        }
        limit("blocks of rows in a product", blocks, MOST_BLOCKS)
    }

    pub(super) fn add_product(&mut self, program: &Program, op: &ProductOp) -> Result<()> {
        let input = program.buffer(op.input)?;
        self.add_floats(op.norm.map(|norm| &norm.weight));
        self.add_work(matmul::work(self.traits, input.max_rows, input.width));
        self.add_work([matvec::work(input.width)]);
        self.add_passes(op.passes.iter().map(|(pass, _)| pass))
    }
}

impl Step<'_> {
    fn operands<'a>(&self, op: ProductOp<'a>) -> Operands<'a> {
        Operands {
            input: self.buffer(op.input),
            tokens: self.rows(op.input),
            norm: op.norm,
            gate: op.gate,
            passes: op.passes.into_iter().map(|(pass, id)| (pass, self.buffer(id))).collect(),
        }
    }

    pub(super) fn product(&mut self, op: ProductOp) {
        let operands = self.operands(op);
        if operands.tokens == 0 {
            return;
        }
        if self.fits_matvec(&operands) {
            let [rounded] = self.work([matvec::work(operands.cols())]);
            self.matvec(&operands, rounded);
        } else {
            let work = self.work(matmul::work(self.traits, operands.tokens, operands.cols()));
            self.matmul(&operands, work);
        }
    }

    pub(super) fn grid(&self, source: &Source) -> u64 {
        self.constant(Constant::Grid(source.ty()))
    }

    pub(super) fn grids(&self, formats: Formats) -> [u64; 2] {
        [formats.first, formats.second.unwrap_or(formats.first)].map(|source| self.grid(source))
    }

    pub(super) fn output(&self, source: &Source, gate: Gate) -> Output {
        let biases = [source.stack.bias(), source.up.as_ref().and_then(MatrixStack::bias)];
        Output {
            biases: biases.map(|bias| self.floats(bias)),
            rows: source.rows() as u32,
            limit: gate.limit,
        }
    }

    /// What both kernels take, where `workers` are each matrix's blocks or warps.
    fn product_parameters(
        &self,
        operands: &Operands,
        group: &Group,
        workers: &[Range<usize>],
    ) -> Product {
        let unused = Target { first_worker: u32::MAX, ..Zeroable::zeroed() };
        let mut product = Product {
            targets: [unused; MAX_TARGETS],
            grids: self.grids(group.formats()),
            tokens: operands.tokens as u32,
            cols: operands.cols() as u32,
        };
        let passes = group.passes.iter().zip(workers);
        for (target, ((Pass { source, .. }, values), workers)) in
            product.targets.iter_mut().zip(passes)
        {
            *target = Target {
                tiles: self.tiles(source),
                values: *values,
                output: self.output(source, operands.gate),
                row_tiles: source.row_tiles() as u32,
                first_worker: workers.start as u32,
                workers: workers.len() as u32,
                is_second_format: (source.ty() != group.kinds[0].ty()).into(),
            };
        }
        product
    }
}
