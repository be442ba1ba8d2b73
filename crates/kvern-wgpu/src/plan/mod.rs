//! From ops to dispatches. A plan is made once and touches no device; for each batch it then says
//! which of its dispatches run, on what grid and with what parameters.

mod append;
mod attend;
mod convert;
mod cooperative;
mod experts;
mod formats;
mod handover;
mod indexer;
mod launches;
mod layer;
mod method;
mod operand;
mod prepare;
mod product;
mod recurrent;
mod rows;
mod seal;
#[cfg(test)]
mod tests;
mod tiles;
mod unpack;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use kvern_formats::{Matrix, PageLayout, Rope, WeightType};
use kvern_ops::{
    BufferId, CacheId, Cpy, EmbedNgrams, Error, Feature, Op, OpView, Program, Region, Result,
    SelectRows, SetRows,
};

pub(crate) use self::launches::{Launch, Launches, MOST_SUBMITTED};
pub(crate) use self::seal::metric_tables;
use crate::shader::Shader;
use crate::tables::Tables;
use crate::traits::Traits;
use crate::weights::{self, Part};

/// The most workgroups along one axis that every device takes.
const MAX_GROUPS: usize = 65_535;

/// Working memory. Ops run one after another, so they all share it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Scratch {
    /// Activations or queries, in the form that the next kernel reads.
    Prepared,
    /// Activations rounded to bytes, for the ops with even and with odd indices.
    RoundedEven,
    RoundedOdd,
    /// A few numbers for each row of `Prepared` or `Partials`.
    Factors,
    /// Attention's results before they are merged, the keys and metrics that are being sealed, the
    /// products of a router or of experts, or an indexer's scores.
    Partials,
    /// The f16 rows of segments that are whole pages.
    Staged,
    /// The experts that each token chose, with their weights.
    Routes,
    /// Those choices sorted by expert, and the tiles that they are cut into.
    Order,
    Tiles,
    /// The experts' hidden values, in the form that the next kernel reads, and each row's scale.
    Hidden,
    HiddenFactors,
}

impl Scratch {
    const KINDS: usize = Self::HiddenFactors as usize + 1;
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Binding {
    Buffer(BufferId),
    Cache(CacheId, Region),
    Weights(Option<wgpu::Buffer>),
    Scratch(Scratch),
    /// By its index in [`Plan::constants`].
    Constants(usize),
    /// By its index in [`Plan::metrics`].
    Metric(usize),
    Batch,
    Householder,
    /// For a buffer that this variant of the kernel declares but never touches.
    Nothing,
}

type Bindings = Vec<(String, Binding)>;

fn named<const N: usize>(bindings: [(&str, Binding); N]) -> Bindings {
    bindings.into_iter().map(|(name, binding)| (name.to_owned(), binding)).collect()
}

/// A kernel with its buffers.
pub(crate) struct Dispatch {
    pub label: String,
    pub shader: Shader,
    bindings: Bindings,
}

impl Dispatch {
    /// What goes with a name that the shader declares.
    pub fn binding(&self, name: &str) -> &Binding {
        match self.bindings.iter().find(|(given, _)| given == name) {
            Some((_, binding)) => binding,
            None if name == "batch" => &Binding::Batch,
            None if name.ends_with("_householder") => &Binding::Householder,
            None => panic!("{} declares {name}, which its plan does not bind", self.label),
        }
    }

    pub fn binds_cache(&self) -> bool {
        self.bindings.iter().any(|(_, binding)| matches!(binding, Binding::Cache(..)))
    }
}

/// What an op launches for a batch.
type Step = Box<dyn Fn(&Tables, &mut Launches) + Send>;

#[derive(Default)]
pub(crate) struct Plan {
    pub dispatches: Vec<Dispatch>,
    /// The bytes of each kind of [`Scratch`].
    pub scratch: [u64; Scratch::KINDS],
    /// Norms' weights, biases and the like.
    pub constants: Vec<Arc<[f32]>>,
    pub ropes: Vec<Rope>,
    /// The sealed keys that need [`metric_tables`].
    pub metrics: Vec<(PageLayout, Rope)>,
    steps: Vec<Step>, // by op
}

type Place<'a> = &'a mut dyn FnMut(&[Matrix]) -> Result<Vec<Part>>;

impl Plan {
    /// Plans ops of a program. `place` says where a stack of matrices lies.
    pub fn new<'a>(
        program: &Program,
        ops: impl IntoIterator<Item = &'a Op>,
        traits: Traits,
        place: Place<'_>,
    ) -> Result<Self> {
        let ops: Vec<_> = ops.into_iter().collect();
        let mut planner = Planner {
            program,
            ops: &ops,
            traits,
            place,
            handed_to: None,
            grids: HashMap::new(),
            plan: Self::default(),
        };
        check_groups("tokens in a step", program.limits().tokens)?;
        for op in &ops {
            let step = planner.step(op)?;
            planner.plan.steps.push(step);
        }
        Ok(planner.plan)
    }

    /// A plan that can be checked and measured, but not run.
    pub fn without_weights<'a>(
        program: &Program,
        ops: impl IntoIterator<Item = &'a Op>,
        traits: Traits,
    ) -> Result<Self> {
        Self::new(program, ops, traits, &mut |stack| weights::parts(stack, traits))
    }

    pub fn launch(&self, ops: Range<usize>, tables: &Tables, launches: &mut Launches) {
        launches.clear();
        self.steps[ops].iter().for_each(|step| step(tables, launches));
    }
}

/// Where an item is in a list, which it joins if it is new.
fn index_of<T>(list: &mut Vec<T>, item: T, is_same: impl Fn(&T, &T) -> bool) -> usize {
    list.iter().position(|known| is_same(known, &item)).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

fn check_groups(what: &str, count: usize) -> Result<()> {
    if count > MAX_GROUPS {
        return Err(Error::Unsupported(format!(
            "a GPU takes at most {MAX_GROUPS} {what}, not {count}"
        )));
    }
    Ok(())
}

struct Planner<'a, 'b> {
    program: &'a Program,
    traits: Traits,
    place: Place<'b>,
    /// All that are planned. The present one is the first without a step.
    ops: &'a [&'a Op],
    /// The last op that gets its rounded activations from the one before it.
    handed_to: Option<usize>,
    /// Where the plan's constants have the grids of some types, end to end.
    grids: HashMap<Vec<WeightType>, usize>,
    plan: Plan,
}

impl Planner<'_, '_> {
    fn step(&mut self, op: &Op) -> Result<Step> {
        use Feature::*;
        self.program.check_features(
            op,
            &[
                EmbedScale,
                Bias,
                Gelu,
                HeadNorms,
                LearnedLogits,
                Window,
                ElementwiseScale,
                ExpertScales,
                ExpertsOutput,
                NormRuns,
                Dilation,
                SparseAttention,
            ],
        )?;
        for id in [op.reads(), op.writes()].concat() {
            let spec = self.program.buffer(id)?;
            let what = format_args!("a buffer of {} x {} values", spec.max_rows, spec.width);
            self.traits.check_binding(what, spec.bytes as u64)?;
            check_groups("groups of 128 columns", spec.width.div_ceil(128))?;
        }
        match op.view() {
            OpView::Embed(op) => self.embed(op),
            OpView::Project(op) => self.project(op),
            OpView::GatedProject(op) => self.gated_project(op),
            OpView::Experts(op) => self.experts(op),
            OpView::Append(op) => self.append(op),
            OpView::Attend(op) => self.attend(op),
            OpView::Normalize(op) => self.normalize(op),
            OpView::Elementwise(op) => self.elementwise(op),
            OpView::Rotate(op) => self.rotate(op),
            OpView::Streams(op) => self.streams(op),
            OpView::EmbedNgrams(_) => Err(EmbedNgrams::stays_on_host()),
            OpView::Indexer(op) => self.indexer(op),
            OpView::Convolve(op) => self.convolve(op),
            OpView::GatedLinearAttn(op) => self.gated_linear_attn(op),
            OpView::GatedDeltaNet(op) => self.gated_delta_net(op),
            OpView::TopK(op) => self.top_k(op),
            OpView::SelectRows(SelectRows { input, output }) => Ok(self.select_rows(input, output)),
            OpView::SetRows(SetRows { source, target }) => {
                Ok(self.convert(source, target, true, false))
            }
            OpView::Cpy(Cpy { source, target, qjl }) => {
                Ok(self.convert(source, target, false, qjl))
            }
        }
    }

    fn dispatch(&mut self, label: impl Into<String>, shader: Shader, bindings: Bindings) -> usize {
        self.plan.dispatches.push(Dispatch { label: label.into(), shader, bindings });
        self.plan.dispatches.len() - 1
    }

    /// The index of some values among the plan's constants.
    fn constants(&mut self, values: &Arc<[f32]>) -> usize {
        index_of(&mut self.plan.constants, Arc::clone(values), Arc::ptr_eq)
    }

    /// Binds some values among the plan's constants, if there are any.
    fn optional(&mut self, values: Option<&Arc<[f32]>>) -> Binding {
        values.map_or(Binding::Nothing, |values| Binding::Constants(self.constants(values)))
    }

    /// Makes a kind of scratch at least this large.
    fn scratch(&mut self, kind: Scratch, bytes: usize) -> Result<Binding> {
        let tokens = self.program.limits().tokens;
        self.traits.check_binding(format_args!("scratch for {tokens} tokens"), bytes as u64)?;
        let held = &mut self.plan.scratch[kind as usize];
        *held = (*held).max(bytes as u64);
        Ok(Binding::Scratch(kind))
    }
}
