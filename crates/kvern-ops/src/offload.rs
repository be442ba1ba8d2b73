//! Experts that lie in RAM, of which a GPU holds only some. The CPU computes the others meanwhile.

use std::fmt::Debug;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use crate::{Experts, Result};

/// One of the experts that a token uses.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ExpertChoice {
    /// Its number, or [`Self::ELSEWHERE`].
    pub expert: u32,
    /// The factor on its result.
    pub weight: f32,
}

impl ExpertChoice {
    /// In place of an expert that another device computes.
    pub const ELSEWHERE: u32 = u32::MAX;
}

/// The host's kernels for routed experts.
pub trait HostExperts: Debug + Send + Sync {
    /// Writes each token's weighted sum of its chosen experts. The router and any shared expert are
    /// left out. `input` and `output` are `[tokens, width]`, and `choices` is `[tokens, used]`.
    fn compute(
        &self,
        op: &Experts,
        input: &[f32],
        choices: &[ExpertChoice],
        output: &mut [f32],
    ) -> Result<()>;
}

/// How an [`Experts`] op shares its routed experts with the host. It changes results only by rounding.
#[derive(Debug, Clone)]
pub struct Offload {
    /// How many of them the device holds. It chooses which.
    pub resident: usize,
    /// Computes the others.
    pub host: Arc<dyn HostExperts>,
}
