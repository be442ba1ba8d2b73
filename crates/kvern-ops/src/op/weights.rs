//! The ops over weight matrices.

use std::sync::Arc;

use kvern_formats::{Activation, Matrix, Norm};

use crate::BufferId;

/// Looks up the batch's tokens.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Embed {
    /// `[vocabulary, width]`
    pub table: Matrix,
    /// The factor on each value.
    pub scale: f32,
    /// `[tokens, width]`
    pub output: BufferId,
}

impl Embed {
    /// A lookup with a scale of 1.
    pub fn new(table: Matrix, output: BufferId) -> Self {
        Self { table, scale: 1.0, output }
    }

    /// The same, with a factor on each value.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }
}

/// One product of a [`Project`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Target {
    /// `[features, cols]`
    pub matrix: Matrix,
    /// `[features]`, added to each row's product.
    pub bias: Option<Arc<[f32]>>,
    /// `[rows, features]`
    pub output: BufferId,
}

impl Target {
    /// A product with no bias.
    pub fn new(matrix: Matrix, output: BufferId) -> Self {
        Self { matrix, bias: None, output }
    }

    /// The same, with a bias.
    pub fn with_bias(self, bias: impl Into<Option<Arc<[f32]>>>) -> Self {
        Self { bias: bias.into(), ..self }
    }
}

impl From<(Matrix, BufferId)> for Target {
    fn from((matrix, output): (Matrix, BufferId)) -> Self {
        Self::new(matrix, output)
    }
}

/// Normalises the input, and multiplies it by one or more matrices.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Project {
    /// `[rows, cols]`
    pub input: BufferId,
    /// Applied first; the input itself is not changed.
    pub norm: Option<Norm>,
    /// The products.
    pub targets: Vec<Target>,
    /// Whether the products are added to what the outputs hold.
    pub accumulate: bool,
}

impl Project {
    /// Products of the input as it is, which replace what the outputs hold.
    pub fn new(input: BufferId, targets: impl IntoIterator<Item = impl Into<Target>>) -> Self {
        let targets = targets.into_iter().map(Into::into).collect();
        Self { input, norm: None, targets, accumulate: false }
    }

    /// The same, of the normalised input.
    pub fn with_norm(self, norm: impl Into<Option<Norm>>) -> Self {
        Self { norm: norm.into(), ..self }
    }

    /// The same, added to what the outputs hold.
    pub fn accumulating(self) -> Self {
        Self { accumulate: true, ..self }
    }
}

/// `activation(gate·x) * (up·x)` of the normalised input `x`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GatedProject {
    /// `[rows, cols]`
    pub input: BufferId,
    /// Applied first; the input itself is not changed.
    pub norm: Option<Norm>,
    /// `[hidden, cols]`
    pub gate: Matrix,
    /// `[hidden, cols]`
    pub up: Matrix,
    /// [`Activation::Silu`] or [`Activation::Gelu`].
    pub activation: Activation,
    /// `[rows, hidden]`
    pub output: BufferId,
}

impl GatedProject {
    /// With no norm, and SiLU.
    pub fn new(input: BufferId, gate: Matrix, up: Matrix, output: BufferId) -> Self {
        Self { input, norm: None, gate, up, activation: Activation::Silu, output }
    }

    /// The same, of the normalised input.
    pub fn with_norm(self, norm: impl Into<Option<Norm>>) -> Self {
        Self { norm: norm.into(), ..self }
    }

    /// The same, with another activation.
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }
}
