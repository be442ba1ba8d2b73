//! The ops over weight matrices.

use std::sync::Arc;

use kvern_formats::{Activation, Matrix, Norm};

use super::definition::{Definition, check_activation, check_distinct, used_features};
use crate::error::require;
use crate::{BufferId, CacheId, Feature, OpKind, Program, Result, Rows};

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

impl<'a> Definition<'a> for &'a Embed {
    fn kind(self) -> OpKind {
        OpKind::Embed
    }

    fn reads(self) -> Vec<BufferId> {
        Vec::new()
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        vec![&self.table]
    }

    fn cache(self) -> Option<CacheId> {
        None
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        used_features([(Feature::EmbedScale, self.scale != 1.0)])
    }

    fn check(self, program: &Program) -> Result<()> {
        require!(self.scale.is_finite(), "the scale is {}", self.scale);
        program.check_f32(self.output, Rows::Tokens, self.table.cols())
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

impl<'a> Definition<'a> for &'a Project {
    fn kind(self) -> OpKind {
        OpKind::Matmul
    }

    fn reads(self) -> Vec<BufferId> {
        let outputs = self.writes().into_iter().filter(|_| self.accumulate);
        [self.input].into_iter().chain(outputs).collect()
    }

    fn writes(self) -> Vec<BufferId> {
        self.targets.iter().map(|target| target.output).collect()
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        self.targets.iter().map(|target| &target.matrix).collect()
    }

    fn cache(self) -> Option<CacheId> {
        None
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        used_features([(Feature::Bias, self.targets.iter().any(|target| target.bias.is_some()))])
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct([self.input].into_iter().chain(self.writes()))?;
        require!(!self.targets.is_empty(), "there is no matrix");
        for Target { matrix, bias, output } in &self.targets {
            let rows = matrix.rows();
            let len = bias.as_ref().map_or(rows, |bias| bias.len());
            require!(len == rows, "a bias of {len} values follows a matrix of {rows} rows");
            check_product(program, self.input, &self.norm, matrix, *output)?;
        }
        Ok(())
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
    /// Whether nothing but the next op reads the output. If the two run together, a backend may then
    /// pass it on in a form of its own, and leave anything in that buffer.
    pub is_transient: bool,
}

impl GatedProject {
    /// With no norm, and SiLU.
    pub fn new(input: BufferId, gate: Matrix, up: Matrix, output: BufferId) -> Self {
        Self {
            input,
            norm: None,
            gate,
            up,
            activation: Activation::Silu,
            output,
            is_transient: false,
        }
    }

    /// The same, of the normalised input.
    pub fn with_norm(self, norm: impl Into<Option<Norm>>) -> Self {
        Self { norm: norm.into(), ..self }
    }

    /// The same, with another activation.
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// The same, with an output that only the next op reads.
    pub fn transient(self) -> Self {
        Self { is_transient: true, ..self }
    }
}

impl<'a> Definition<'a> for &'a GatedProject {
    fn kind(self) -> OpKind {
        OpKind::GatedMatmul
    }

    fn reads(self) -> Vec<BufferId> {
        vec![self.input]
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        vec![&self.gate, &self.up]
    }

    fn cache(self) -> Option<CacheId> {
        None
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        used_features([(Feature::Gelu, self.activation == Activation::Gelu)])
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct([self.input, self.output])?;
        check_activation(self.activation, [Activation::Silu, Activation::Gelu])?;
        check_product(program, self.input, &self.norm, &self.gate, self.output)?;
        check_product(program, self.input, &self.norm, &self.up, self.output)
    }
}

fn check_product(
    program: &Program,
    input: BufferId,
    norm: &Option<Norm>,
    matrix: &Matrix,
    output: BufferId,
) -> Result<()> {
    let rows = program.buffer(input)?.rows;
    let cols = matrix.cols();
    let len = norm.as_ref().map_or(cols, |norm| norm.weight.len());
    require!(len == cols, "a norm over {len} features feeds a matrix over {cols}");
    program.check_f32(input, rows, cols)?;
    program.check_f32(output, rows, matrix.rows())
}
