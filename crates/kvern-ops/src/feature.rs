//! The optional parts of ops, by which a backend refuses what it has never heard of.

use kvern_formats::Activation;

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
}

impl Feature {
    /// Every feature. A backend must name its own, since this list grows.
    const ALL: [Self; 5] =
        [Self::EmbedScale, Self::Bias, Self::Gelu, Self::HeadNorms, Self::Window];

    fn is_used(self, program: &Program, op: &Op) -> bool {
        match (self, op) {
            (Self::EmbedScale, Op::Embed(op)) => op.scale != 1.0,
            (Self::Bias, Op::Project(op)) => op.targets.iter().any(|target| target.bias.is_some()),
            (Self::Gelu, Op::GatedProject(op)) => op.activation == Activation::Gelu,
            (Self::HeadNorms, Op::Append(op)) => op.head_norms.is_some(),
            (Self::Window, _) => {
                let cache = op.cache().and_then(|id| program.cache(id).ok());
                cache.is_some_and(|cache| cache.shape.window().is_some())
            }
            _ => false,
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::EmbedScale => "a scale",
            Self::Bias => "a bias",
            Self::Gelu => "GELU",
            Self::HeadNorms => "query and key norms",
            Self::Window => "a sliding window",
        }
    }
}

impl Program {
    /// Gives [`Error::Unsupported`] if an op uses a feature that is not among the `known`.
    pub fn check_features(&self, op: &Op, known: &[Feature]) -> Result<()> {
        let is_missing = |feature: &Feature| !known.contains(feature) && feature.is_used(self, op);
        Feature::ALL.into_iter().find(is_missing).map_or(Ok(()), |feature| {
            let (kind, feature) = (op.kind(), feature.description());
            Err(Error::Unsupported(format!("there is no kernel for {kind} with {feature}")))
        })
    }
}
