//! The op of a mixture of experts.

use std::sync::Arc;

use kvern_formats::{Gating, Matrix, Mixture, Norm, Router, RoutingRule};

use super::definition::{Definition, check_distinct, used_features};
use crate::error::require;
use crate::{BufferId, CacheId, Feature, Offload, OpKind, Program, Result};

/// `stream += mixture(norm(stream))`, in place, or `output = mixture(norm(stream))`.
///
/// Which experts a token chose, and any sorting of tokens by expert, stay in the backend's scratch.
/// A row that is not finite leaves its own result unspecified, and no other.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Experts {
    /// `[rows, width]`
    pub stream: BufferId,
    /// Applied to what the router and the experts read.
    pub norm: Norm,
    /// The router and the experts.
    pub mixture: Arc<Mixture>,
    /// `[rows, width]`. With it, the stream is only read.
    pub output: Option<BufferId>,
    /// With it, the device holds only some of the routed experts.
    #[doc(hidden)]
    pub offload: Option<Offload>,
}

impl Experts {
    /// Names the operands.
    pub fn new(stream: BufferId, norm: Norm, mixture: impl Into<Arc<Mixture>>) -> Self {
        Self { stream, norm, mixture: mixture.into(), output: None, offload: None }
    }

    /// Sets [`Self::output`].
    #[must_use]
    pub fn with_output(self, output: BufferId) -> Self {
        Self { output: Some(output), ..self }
    }

    /// The buffer that the op writes.
    pub fn target(&self) -> BufferId {
        self.output.unwrap_or(self.stream)
    }
}

impl<'a> Definition<'a> for &'a Experts {
    fn kind(self) -> OpKind {
        OpKind::Experts
    }

    fn reads(self) -> Vec<BufferId> {
        vec![self.stream]
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.target()]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        let Some(offload) = &self.offload else { return self.mixture.matrices().collect() };
        // The first experts stand for those that the device holds.
        let Mixture { router, gate, up, down, shared, .. } = &*self.mixture;
        let held = [gate, up, down].into_iter().flat_map(|it| &it.matrices()[..offload.resident]);
        let shared =
            shared.iter().flat_map(|it| [&it.gate, &it.up, &it.down].into_iter().chain(&it.router));
        [&router.matrix].into_iter().chain(held).chain(shared).collect()
    }

    fn cache(self) -> Option<CacheId> {
        None
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        used_features([
            (Feature::ExpertScales, self.mixture.router.expert_scales.is_some()),
            (Feature::ExpertsOutput, self.output.is_some()),
            (Feature::Offload, self.offload.is_some()),
        ])
    }

    fn check(self, program: &Program) -> Result<()> {
        let mixture = &*self.mixture;
        let width = mixture.width();
        let len = self.norm.weight.len();
        require!(len == width, "a norm over {len} features feeds a router over {width}");
        let rows = program.buffer(self.stream)?.rows;
        program.check_f32(self.stream, rows, width)?;
        if let Some(output) = self.output {
            check_distinct([self.stream, output])?;
            program.check_f32(output, rows, width)?;
        }
        check_router(&mixture.router)?;

        let stacks = [&mixture.gate, &mixture.up, &mixture.down];
        let experts = mixture.experts();
        for count in stacks.map(|stack| stack.matrices().len()) {
            require!(count == experts, "the router has {experts} experts, but a stack {count}");
        }
        if let Some(Offload { resident, .. }) = self.offload {
            require!(resident < experts, "{resident} of {experts} experts leave none in RAM");
        }
        check_expert(stacks.map(|stack| &stack.matrices()[0]), width)?;
        if let Some(shared) = &mixture.shared {
            check_expert([&shared.gate, &shared.up, &shared.down], width)?;
            if let Some(router) = &shared.router {
                check_shape("the shared expert's router", router, [1, width])?;
            }
        }
        if let Gating::Clamped { limit } = mixture.gating {
            require!(limit.is_finite() && limit > 0.0, "the gate's limit is {limit}");
        }
        Ok(())
    }
}

fn check_router(router: &Router) -> Result<()> {
    let experts = router.matrix.rows();
    require!(
        experts <= Mixture::MAX_EXPERTS,
        "a mixture has at most {} experts, not {experts}",
        Mixture::MAX_EXPERTS
    );
    let most = experts.min(Mixture::MAX_USED);
    require!(
        (1..=most).contains(&router.used),
        "a token uses 1 to {most} experts, not {}",
        router.used
    );
    for bias in router.bias.iter().chain(router.choice_bias()) {
        require!(bias.len() == experts, "a bias of {} values meets {experts} experts", bias.len());
    }
    if let Some(scales) = &router.expert_scales {
        require!(scales.len() == experts, "{} scales meet {experts} experts", scales.len());
        require!(scales.iter().all(|scale| scale.is_finite()), "an expert's scale is not finite");
    }
    if let RoutingRule::Sigmoid { scale, .. } = router.rule {
        require!(scale.is_finite(), "the router's scale is {scale}");
    }
    Ok(())
}

fn check_expert([gate, up, down]: [&Matrix; 3], width: usize) -> Result<()> {
    let hidden = gate.rows();
    check_shape("an expert's gate", gate, [hidden, width])?;
    check_shape("an expert's up matrix", up, [hidden, width])?;
    check_shape("an expert's down matrix", down, [width, hidden])
}

fn check_shape(what: &str, matrix: &Matrix, [rows, cols]: [usize; 2]) -> Result<()> {
    require!(
        [matrix.rows(), matrix.cols()] == [rows, cols],
        "{what} must be {rows} x {cols}, not {} x {}",
        matrix.rows(),
        matrix.cols()
    );
    Ok(())
}
