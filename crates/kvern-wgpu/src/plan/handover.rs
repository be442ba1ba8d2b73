//! A matvec over quantised weights reads its activations in runs, with sums beside each, rounded to
//! bytes or to f16. For a few tokens, the op before it leaves them so, where it can.

use kvern_formats::Norm;
use kvern_ops::{BufferId, Experts, GatedProject, Op, OpView, Project, Result};

use super::experts::first_types;
use super::{Binding, Bindings, Planner, Scratch, named};
use crate::shader::{Shader, wgsl};
use crate::traits::Traits;
use crate::weights::RUN;

/// The most tokens that one op hands to the next.
pub(super) const HANDED_TOKENS: usize = 4;

/// The 16-byte vectors in a run of handed activations.
pub(super) fn handed_vectors(traits: Traits) -> usize {
    if traits.has_half_matvec() { RUN / 8 + 1 } else { RUN / 16 + 1 }
}

/// Where a kernel leaves rounded activations, and the norm that it weighs them with.
#[derive(Clone, Copy)]
pub(super) struct Handover {
    pub scratch: Option<Scratch>,
    pub norm: Option<usize>,
    /// Those of a run.
    vectors: usize,
}

impl Handover {
    pub const NONE: Self = Self { scratch: None, norm: None, vectors: 1 };

    pub fn new(scratch: Scratch, norm: Option<usize>, traits: Traits) -> Self {
        Self { scratch: Some(scratch), norm, vectors: handed_vectors(traits) }
    }

    /// Adds `product/handover.wgsl`, for this many columns at a time.
    pub fn shader(&self, shader: Shader, columns: usize) -> Shader {
        shader
            .constant("HANDS_OVER", self.scratch.is_some())
            .constant("HANDS_TO_NORM", self.norm.is_some())
            .count("HANDED_TOKENS", HANDED_TOKENS)
            .count("HANDED_VECTORS", self.vectors)
            .count("HANDED_COLUMNS", columns.next_multiple_of(RUN))
            .file(wgsl!("product/handover"))
    }

    pub fn bindings(&self) -> Bindings {
        let handed = self.scratch.map_or(Binding::Nothing, Binding::Scratch);
        named([
            ("handed", handed),
            ("next_norm", self.norm.map_or(Binding::Nothing, Binding::Constants)),
        ])
    }
}

/// The buffer that an op reads rounded, if there is one, and the norm that it applies to it.
fn rounded_input(op: &Op) -> Option<(BufferId, Option<&Norm>)> {
    match op.view() {
        OpView::Project(Project { input, norm, .. })
        | OpView::GatedProject(GatedProject { input, norm, .. }) => {
            let is_quantised = op.matrices().iter().all(|matrix| matrix.ty().dense().is_none());
            is_quantised.then_some((*input, norm.as_ref()))
        }
        OpView::Experts(Experts { stream, norm, mixture, .. }) => {
            first_types(mixture).any(|ty| ty.dense().is_none()).then_some((*stream, Some(norm)))
        }
        OpView::Embed(_)
        | OpView::Append(_)
        | OpView::Attend(_)
        | OpView::Normalize(_)
        | OpView::Elementwise(_)
        | OpView::Convolve(_)
        | OpView::GatedLinearAttn(_)
        | OpView::GatedDeltaNet(_)
        | OpView::TopK(_)
        | OpView::Rotate(_)
        | OpView::Streams(_)
        | OpView::EmbedNgrams(_)
        | OpView::Indexer(_)
        | OpView::SelectRows(_)
        | OpView::SetRows(_)
        | OpView::Cpy(_) => None,
    }
}

impl Planner<'_, '_> {
    /// Where the op at this index finds its rounded activations. Neighbours differ, so that a
    /// kernel can read its own while it writes the next op's.
    pub(super) fn rounded(index: usize) -> Scratch {
        [Scratch::RoundedEven, Scratch::RoundedOdd][index % 2]
    }

    /// What the present op is to do for the next, if its kernel has whole runs of `output`.
    pub(super) fn handover(&mut self, output: BufferId, has_runs: bool) -> Result<Handover> {
        let index = self.plan.steps.len() + 1;
        let taken = self.ops.get(index).and_then(|next| rounded_input(next));
        let Some((_, norm)) = taken.filter(|&(input, _)| has_runs && input == output) else {
            return Ok(Handover::NONE);
        };
        let scratch = Self::rounded(index);
        let runs = HANDED_TOKENS * self.program.buffer(output)?.width / RUN;
        self.scratch(scratch, 16 * runs * handed_vectors(self.traits))?;
        self.handed_to = Some(index);
        Ok(Handover::new(scratch, norm.map(|norm| self.constants(&norm.weight)), self.traits))
    }
}
