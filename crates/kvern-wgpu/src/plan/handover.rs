//! A matvec over quantised weights reads its activations rounded to bytes. For a single token,
//! the op before it does that rounding in its last kernel, where it can.

use kvern_ops::{BufferId, GatedProject, Op, Project, Result};

use super::{Binding, Bindings, Planner, Scratch, named};
use crate::shader::{Shader, wgsl};
use crate::weights::RUN;

/// The size of a run of rounded activations.
pub(super) const RUN_BYTES: usize = RUN + 16;

/// Where a kernel leaves rounded activations, and the norm that it weighs them with.
pub(super) struct Handover {
    pub scratch: Option<Scratch>,
    pub norm: Option<usize>,
}

impl Handover {
    pub const NONE: Self = Self { scratch: None, norm: None };

    /// Adds `product/handover.wgsl`, for this many columns at a time.
    pub fn shader(&self, shader: Shader, columns: usize) -> Shader {
        shader
            .constant("HANDS_OVER", self.scratch.is_some())
            .constant("HANDS_TO_NORM", self.norm.is_some())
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

impl Planner<'_, '_> {
    /// Where the op at this index finds its rounded activations. Neighbours differ, so that a
    /// kernel can read its own while it writes the next op's.
    pub(super) fn rounded(index: usize) -> Scratch {
        [Scratch::RoundedEven, Scratch::RoundedOdd][index % 2]
    }

    /// What the present op is to do for the next, if its kernel has whole runs of `output`.
    pub(super) fn handover(&mut self, output: BufferId, has_runs: bool) -> Result<Handover> {
        let index = self.plan.steps.len() + 1;
        let Some(
            next @ (Op::Project(Project { input, norm, .. })
            | Op::GatedProject(GatedProject { input, norm, .. })),
        ) = self.ops.get(index).copied()
        else {
            return Ok(Handover::NONE);
        };
        let is_quantised = next.matrices().iter().all(|matrix| matrix.ty().dense().is_none());
        if !(has_runs && is_quantised && *input == output) {
            return Ok(Handover::NONE);
        }
        let scratch = Self::rounded(index);
        self.scratch(scratch, self.program.buffer(output)?.width / RUN * RUN_BYTES)?;
        self.handed_to = Some(index);
        Ok(Handover {
            scratch: Some(scratch),
            norm: norm.as_ref().map(|norm| self.constants(&norm.weight)),
        })
    }
}
