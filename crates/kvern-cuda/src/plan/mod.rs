//! From ops to launches.
//!
//! Each family of ops has two parts: what it needs when a program is loaded, which is also where an
//! op is refused, and its launches for a shape of batch. The parameter structs mirror the kernels'.

mod append;
mod attend;
mod convert;
mod delta_step;
mod experts;
mod indexer;
mod normalize;
mod pages;
mod product;
mod recurrent;
mod rows;
mod seal;
mod top_k;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use kvern_ops::gpu::used_rows;
use kvern_ops::{BufferId, EmbedNgrams, Error, Feature, Op, OpView, Program, Result};

use self::append::NormedAppend;
use self::delta_step::DeltaStep;
use self::experts::ExpertsOp;
pub(crate) use self::experts::routed_sources;
use self::normalize::NormChain;
use self::product::ProductOp;
use self::product::feed_forward::FeedForward;
#[cfg(test)]
pub(crate) use self::{
    pages::Family,
    product::matvec::RING_DEPTH,
    product::{Finish, GateKind, MAX_TARGETS},
    rows::{StreamStep, activation_code},
    seal::MAX_SEALED_LAYERS,
};
use crate::constants::{Constant, Constants};
use crate::driver::Traits;
use crate::kernel::Launch;
use crate::memory::Memory;
use crate::offload::{Pause, Sizes};
use crate::source::Source;
use crate::tables::{Shape, Table, Tables};

/// The most groups of blocks in one kernel that each have to find their last block.
pub(crate) const COUNTERS: usize = 1 << 16;
/// The most blocks along a grid's second and third axes.
const MOST_BLOCKS: usize = 65_535;
const FEATURES: &[Feature] = &[
    Feature::EmbedScale,
    Feature::Bias,
    Feature::Gelu,
    Feature::HeadNorms,
    Feature::Window,
    Feature::LearnedLogits,
    Feature::ElementwiseScale,
    Feature::ExpertScales,
    Feature::ExpertsOutput,
    Feature::NormRuns,
    Feature::Dilation,
    Feature::SparseAttention,
    Feature::Offload,
];

/// What some ops need on the card, beside their buffers and caches.
pub(crate) struct Needs {
    traits: Traits,
    pub sources: Vec<Source>,
    pub constants: Constants,
    pub work_bytes: usize,
    pub spare_bytes: usize,
    pub offload: Sizes,
}

impl Needs {
    /// Fails for an op that the card cannot run.
    pub fn of<'a>(
        program: &Program,
        ops: impl IntoIterator<Item = &'a Op>,
        traits: Traits,
    ) -> Result<Self> {
        let mut needs = Self {
            traits,
            sources: Vec::new(),
            constants: Constants::default(),
            work_bytes: 0,
            spare_bytes: 0,
            offload: Sizes::default(),
        };
        limit("tokens in a step", program.limits().tokens, MOST_BLOCKS)?;
        for op in ops {
            program.check_features(op, FEATURES)?;
            for id in [op.reads(), op.writes()].concat() {
                let spec = program.buffer(id)?;
                limit("values in a row", spec.width, 1 << 23)?;
                limit("Mi values in a buffer", (spec.max_rows * spec.width) >> 20, 4095)?;
            }
            match op.view() {
                OpView::Embed(op) => needs.add_source(&Source::of_matrix(&op.table, None)?)?,
                OpView::Project(op) => needs.add_product(program, &ProductOp::plain(op)?)?,
                OpView::GatedProject(op) => {
                    needs.add_product(program, &ProductOp::gated(op)?)?;
                    needs.add_longest_rows(op)?;
                }
                OpView::Experts(op) => needs.add_experts(program, &ExpertsOp::new(op)?)?,
                OpView::Append(op) => needs.add_append(program, op)?,
                OpView::Attend(op) => needs.add_attend(program, op)?,
                OpView::Normalize(op) => needs.add_floats([&op.norm.weight]),
                OpView::TopK(op) => needs.add_top_k(program, op)?,
                OpView::Elementwise(_) | OpView::SelectRows(_) => {}
                OpView::Rotate(op) => needs.constants.add(Constant::Frequencies(op.rope.clone())),
                OpView::Streams(op) => limit("streams", op.shape(program)[0], MOST_BLOCKS)?,
                OpView::EmbedNgrams(_) => return Err(EmbedNgrams::stays_on_host()),
                OpView::Indexer(op) => needs.add_indexer(program, op)?,
                OpView::Convolve(op) => needs.add_floats([&op.taps]),
                OpView::GatedLinearAttn(op) => recurrent::check_heads(op.heads, op.head_size)?,
                OpView::GatedDeltaNet(op) => {
                    recurrent::check_heads(op.heads(), op.head_size)?;
                    needs.add_floats([&op.rates]);
                }
                OpView::SetRows(op) => needs.add_convert(program, op.source, op.target)?,
                OpView::Cpy(op) => needs.add_convert(program, op.source, op.target)?,
            }
        }
        let mut seen = HashSet::new();
        needs.sources.retain(|source| seen.insert(source.id()));
        Ok(needs)
    }

    /// All of it, with the weights.
    pub fn bytes(&self, program: &Program) -> usize {
        let weights: usize = self.sources.iter().map(Source::bytes).sum();
        let fixed = Tables::usual_bytes(program) + 4 * COUNTERS;
        weights
            + self.constants.bytes
            + self.work_bytes
            + self.spare_bytes
            + self.offload.card_bytes()
            + fixed
    }

    fn add_floats<'a>(&mut self, arrays: impl IntoIterator<Item = &'a Arc<[f32]>>) {
        arrays
            .into_iter()
            .for_each(|values| self.constants.add(Constant::Floats(Arc::clone(values))));
    }

    /// Makes room for parts of these sizes at once, as [`Step::work`] lays them out.
    fn add_work<const N: usize>(&mut self, parts: [usize; N]) {
        self.work_bytes =
            self.work_bytes.max(parts.iter().map(|bytes| bytes.next_multiple_of(256)).sum());
    }

    fn check_shared(&self, what: &str, bytes: usize) -> Result<()> {
        limit(
            &format!("KiB of shared memory for {what}"),
            bytes.div_ceil(1024),
            self.traits.shared_bytes >> 10,
        )
    }
}

fn limit(what: &str, count: usize, most: usize) -> Result<()> {
    if count <= most {
        return Ok(());
    }
    Err(Error::Unsupported(format!("CUDA takes at most {most} {what} on this card, not {count}")))
}

/// Launches that are queued together, and what the host does after them.
pub(crate) struct Stage {
    pub launches: Vec<Launch>,
    pub pause: Option<Pause>,
}

/// The launches of some of a program's ops. They are one stage, unless experts lie in RAM.
pub(crate) fn stages(
    program: &Program,
    ops: Range<usize>,
    shape: Shape,
    memory: &Memory,
    traits: Traits,
) -> Result<Vec<Stage>> {
    let mut step = Step::new(program, ops, shape, memory, traits);
    let ops = step.ops;
    while let Some(op) = ops.get(step.index) {
        if shape.has_short_spans()
            && let Some(fused) = DeltaStep::find(&ops[step.index..])
        {
            step.delta_step(&fused)?;
            step.index += DeltaStep::OPS;
            continue;
        }
        if let Some(chain) = NormChain::find(program, &ops[step.index..]) {
            step.normalize(chain);
            step.index += NormChain::OPS;
            continue;
        }
        if let Some(NormedAppend { value_norm, append }) =
            NormedAppend::find(program, &ops[step.index..])
        {
            step.append(append, Some(value_norm))?;
            step.index += NormedAppend::OPS;
            continue;
        }
        if let Some(pair) = FeedForward::find(&ops[step.index..])
            && step.feed_forward(&pair)?
        {
            step.index += FeedForward::OPS;
            continue;
        }
        match op.view() {
            OpView::Embed(op) => step.embed(op)?,
            OpView::Project(op) => step.product(ProductOp::plain(op)?),
            OpView::GatedProject(op) => step.product(ProductOp::gated(op)?),
            OpView::Experts(op) => step.experts(&ExpertsOp::new(op)?),
            OpView::Append(op) => step.append(op, None)?,
            OpView::Attend(op) => step.attend(op)?,
            OpView::Normalize(op) => step.normalize(NormChain::alone(op)),
            OpView::Elementwise(op) => step.elementwise(op),
            OpView::Rotate(op) => step.rotate(op),
            OpView::Streams(op) => step.streams(op),
            OpView::EmbedNgrams(_) => return Err(EmbedNgrams::stays_on_host()),
            OpView::Indexer(op) => step.indexer(op)?,
            OpView::Convolve(op) => step.convolve(op)?,
            OpView::GatedLinearAttn(op) => step.gla(op)?,
            OpView::GatedDeltaNet(op) => step.delta_net(op)?,
            OpView::TopK(op) => step.top_k(op),
            OpView::SelectRows(op) => step.select_rows(op.input, op.output),
            OpView::SetRows(op) => step.convert(op.source, op.target, true, false)?,
            OpView::Cpy(op) => step.convert(op.source, op.target, false, op.qjl)?,
        }
        step.index += 1;
    }
    step.stages.push(Stage { launches: step.launches, pause: None });
    Ok(step.stages)
}

/// The launches that follow those, if `count` segments have filled the open pages of their slots.
pub(crate) fn sealing_launches(
    program: &Program,
    ops: Range<usize>,
    shape: Shape,
    count: usize,
    memory: &Memory,
    traits: Traits,
) -> Result<Vec<Launch>> {
    let mut step = Step::new(program, ops, shape, memory, traits);
    step.seal_open_pages(count)?;
    Ok(step.launches)
}

/// The launches that run once, after a program's weights and constants are uploaded.
pub(crate) fn loading_launches(
    program: &Program,
    memory: &Memory,
    traits: Traits,
) -> Result<Vec<Launch>> {
    let mut step = Step::new(program, 0..0, Shape::default(), memory, traits);
    for op in program.ops() {
        if let Op::GatedProject(op) = op {
            step.measure_rows(op)?;
        }
    }
    Ok(step.launches)
}

/// A step that is being planned.
struct Step<'a> {
    program: &'a Program,
    ops: &'a [Op],
    /// Where those start in the program.
    first_op: usize,
    /// The op that is being planned.
    index: usize,
    shape: Shape,
    memory: &'a Memory,
    traits: Traits,
    /// Those that have ended, and the launches of the next.
    stages: Vec<Stage>,
    launches: Vec<Launch>,
}

impl<'a> Step<'a> {
    fn new(
        program: &'a Program,
        ops: Range<usize>,
        shape: Shape,
        memory: &'a Memory,
        traits: Traits,
    ) -> Self {
        let (first_op, ops) = (ops.start, &program.ops()[ops]);
        let (stages, launches) = (Vec::new(), Vec::new());
        Self { program, ops, first_op, index: 0, shape, memory, traits, stages, launches }
    }
}

impl Step<'_> {
    /// Ends a stage.
    fn pause(&mut self, pause: Pause) {
        self.stages
            .push(Stage { launches: std::mem::take(&mut self.launches), pause: Some(pause) });
    }

    fn previous_op(&self) -> Option<&Op> {
        self.ops[..self.index].last()
    }

    /// A launch over nothing is left out.
    fn push(&mut self, launch: Launch) {
        if !launch.grid.contains(&0) {
            self.launches.push(launch);
        }
    }

    fn buffer(&self, id: BufferId) -> u64 {
        self.memory.buffers[id.0].as_ref().expect("every op's buffers are allocated").address()
    }

    fn width(&self, id: BufferId) -> usize {
        self.program.buffers()[id.0].width
    }

    /// The rows of a buffer that the step uses.
    fn rows(&self, id: BufferId) -> usize {
        used_rows(self.program.buffers()[id.0].rows, self.shape.tokens, self.shape.outputs)
    }

    fn table(&self, table: Table) -> u64 {
        self.memory.tables.address() + self.shape.offset(table) as u64
    }

    fn tiles(&self, source: &Source) -> u64 {
        self.memory.weights[&source.id()].memory.address()
    }

    fn constant(&self, constant: Constant) -> u64 {
        let (constants, memory) = &self.memory.constants;
        memory.address()
            + constants.offset(&constant).expect("every op's constants are uploaded") as u64
    }

    /// Null for `None`.
    fn floats<'a>(&self, values: impl Into<Option<&'a Arc<[f32]>>>) -> u64 {
        values.into().map_or(0, |values| self.constant(Constant::Floats(Arc::clone(values))))
    }

    /// Scratch of these sizes, which lasts until the next op.
    fn work<const N: usize>(&self, parts: [usize; N]) -> [u64; N] {
        let mut end = 0;
        let starts = parts.map(|bytes| {
            let start = end;
            end += bytes.next_multiple_of(256);
            self.memory.work.address() + start as u64
        });
        assert!(end <= self.memory.work.bytes(), "an op takes more scratch than it asked for");
        starts
    }
}
