//! The optional parts of ops, by which a backend refuses what it has never heard of.

use crate::{Error, Op, Program, Result};

/// A way in which an op departs from what its constructor gives.
///
/// Ops gain fields, and a backend cannot match on one that is newer than itself. So each such
/// field has a feature, and a backend lists those that it has to [`Program::check_features`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// [`crate::Embed::scale`] is not 1.
    EmbedScale,
    /// [`crate::Target::bias`]
    Bias,
    /// [`crate::GatedProject::activation`] is GELU.
    Gelu,
    /// [`crate::Append::head_norms`]
    HeadNorms,
    /// The op's cache is a [`crate::CacheShape::Window`].
    Window,
    /// [`crate::Attend::learned_logits`]
    LearnedLogits,
    /// [`crate::Elementwise::scale`] is not 1.
    ElementwiseScale,
    /// [`kvern_formats::Router::expert_scales`]
    ExpertScales,
    /// [`crate::Experts::output`]
    ExpertsOutput,
    /// A [`crate::Normalize`] whose weights cover several runs.
    NormRuns,
    /// A [`crate::Convolve`] whose taps lie apart.
    Dilation,
    /// An [`crate::Attend`] that reads only some blocks of positions.
    SparseAttention,
    /// An [`crate::Experts`] op whose routed experts lie in RAM.
    Offload,
}

impl Feature {
    fn description(self) -> &'static str {
        match self {
            Self::EmbedScale | Self::ElementwiseScale => "a scale",
            Self::Bias => "a bias",
            Self::Gelu => "GELU",
            Self::HeadNorms => "query and key norms",
            Self::Window => "a sliding window",
            Self::LearnedLogits => "learned logits",
            Self::ExpertScales => "a scale for each expert",
            Self::ExpertsOutput => "an output of its own",
            Self::NormRuns => "weights for several runs",
            Self::Dilation => "a dilation",
            Self::SparseAttention => "chosen blocks",
            Self::Offload => "experts in RAM",
        }
    }
}

impl Program {
    /// Gives [`Error::Unsupported`] if an op uses a feature that is not among the `known`.
    pub fn check_features(&self, op: &Op, known: &[Feature]) -> Result<()> {
        let missing = op.features(self).into_iter().find(|feature| !known.contains(feature));
        missing.map_or(Ok(()), |feature| {
            let (kind, feature) = (op.kind(), feature.description());
            Err(Error::Unsupported(format!("there is no kernel for {kind} with {feature}")))
        })
    }
}
