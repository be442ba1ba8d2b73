//! The ops. Each is as coarse as a fused kernel; [`crate::Reference`] holds their definitions.

mod attention;
mod kind;
mod recurrent;
mod rows;
mod weights;

use kvern_formats::Matrix;

pub use self::attention::{Append, Attend, Attention};
pub use self::kind::OpKind;
pub use self::recurrent::{Convolve, GatedDeltaNet, GatedLinearAttn};
pub use self::rows::{Columns, Elementwise, Normalize};
pub use self::weights::{Embed, GatedProject, Project, Target};

/// A buffer of a program, by its index in [`crate::Program::buffers`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub usize);

/// A cache of a program, by its index in [`crate::Program::caches`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CacheId(pub usize);

/// One step of a program. Buffers are f32 unless an op says otherwise, and an op touches only the
/// rows that the batch uses.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Op {
    /// Looks up the batch's tokens.
    Embed(Embed),
    /// A norm, and one or more products.
    Project(Project),
    /// A norm, and a gated pair of products.
    GatedProject(GatedProject),
    /// RoPE, and keys and values into a cache.
    Append(Append),
    /// Causal attention over a cache.
    Attend(Attend),
    /// A norm on its own.
    Normalize(Normalize),
    /// An activation, a product and a sum, value by value.
    Elementwise(Elementwise),
    /// A short causal convolution.
    Convolve(Convolve),
    /// Gated linear attention.
    GatedLinearAttn(GatedLinearAttn),
    /// The gated delta rule.
    GatedDeltaNet(GatedDeltaNet),
    /// Gathers the rows of the tokens that the batch wants outputs for.
    SelectRows {
        /// `[tokens, width]`
        input: BufferId,
        /// `[outputs, width]`
        output: BufferId,
    },
    /// Encodes source row `i` into target row `batch.row_indices()[i]`, in the published layout.
    SetRows {
        /// f32 or f16, with a fixed number of rows.
        source: BufferId,
        /// Any type that is not sealed, as wide as the source, with a fixed number of rows.
        target: BufferId,
    },
    /// Converts between two buffers of one shape, at least one of which is f32 or f16.
    Cpy {
        /// What is read.
        source: BufferId,
        /// What is written, made finite as every encoder does.
        target: BufferId,
        /// Whether decoding `q4_polar` applies its residual bit.
        qjl: bool,
    },
}

macro_rules! into_op {
    ($($name:ident),+) => {$(
        impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        }
    )+};
}
into_op!(Embed, Project, GatedProject, Append, Attend, Normalize, Elementwise);
into_op!(Convolve, GatedLinearAttn, GatedDeltaNet);

impl Op {
    /// The name under which users select, route and test this op.
    pub fn kind(&self) -> OpKind {
        match self {
            Self::Embed(_) => OpKind::Embed,
            Self::Project(_) => OpKind::Matmul,
            Self::GatedProject(_) => OpKind::GatedMatmul,
            Self::Append(_) | Self::SetRows { .. } => OpKind::SetRows,
            Self::Attend(_) => OpKind::Attention,
            Self::Normalize(_) => OpKind::Norm,
            Self::Elementwise(_) => OpKind::Elementwise,
            Self::Convolve(_) => OpKind::Convolve,
            Self::GatedLinearAttn(_) => OpKind::GatedLinearAttn,
            Self::GatedDeltaNet(_) => OpKind::GatedDeltaNet,
            Self::SelectRows { .. } => OpKind::SelectRows,
            Self::Cpy { .. } => OpKind::Cpy,
        }
    }

    /// The buffers whose contents the op depends on.
    pub fn reads(&self) -> Vec<BufferId> {
        match self {
            Self::Embed(_) => Vec::new(),
            Self::Project(Project { input, accumulate: true, .. })
            | Self::Normalize(Normalize { input, accumulate: true, .. }) => {
                [vec![*input], self.writes()].concat()
            }
            Self::Project(Project { input, .. })
            | Self::GatedProject(GatedProject { input, .. })
            | Self::Normalize(Normalize { input, .. })
            | Self::Convolve(Convolve { input, .. })
            | Self::SelectRows { input, .. }
            | Self::Cpy { source: input, .. } => vec![*input],
            Self::Append(Append { attention, .. }) | Self::Attend(Attend { attention, .. }) => {
                vec![attention.query, attention.key, attention.value]
            }
            Self::Elementwise(op) => {
                [Some(op.input), op.factor, op.addend].into_iter().flatten().collect()
            }
            Self::GatedLinearAttn(op) => vec![op.query, op.key, op.value, op.gate],
            Self::GatedDeltaNet(op) => vec![op.input, op.alpha, op.beta],
            Self::SetRows { source, target } => vec![*source, *target],
        }
    }

    /// The buffers that the op changes.
    pub fn writes(&self) -> Vec<BufferId> {
        match self {
            Self::Project(op) => op.targets.iter().map(|target| target.output).collect(),
            Self::Append(op) => vec![op.attention.query, op.attention.key],
            Self::Embed(Embed { output, .. })
            | Self::GatedProject(GatedProject { output, .. })
            | Self::Attend(Attend { output, .. })
            | Self::Normalize(Normalize { output, .. })
            | Self::Elementwise(Elementwise { output, .. })
            | Self::Convolve(Convolve { output, .. })
            | Self::GatedLinearAttn(GatedLinearAttn { output, .. })
            | Self::GatedDeltaNet(GatedDeltaNet { output, .. })
            | Self::SelectRows { output, .. }
            | Self::SetRows { target: output, .. }
            | Self::Cpy { target: output, .. } => vec![*output],
        }
    }

    /// The cache that the op reads or writes, of pages or of recurrent states.
    pub fn cache(&self) -> Option<CacheId> {
        match self {
            Self::Append(Append { attention, .. }) | Self::Attend(Attend { attention, .. }) => {
                Some(attention.cache)
            }
            Self::Convolve(Convolve { state, .. })
            | Self::GatedLinearAttn(GatedLinearAttn { state, .. })
            | Self::GatedDeltaNet(GatedDeltaNet { state, .. }) => Some(*state),
            _ => None,
        }
    }

    /// The weight matrices that the op reads.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Embed(op) => vec![&op.table],
            Self::Project(op) => op.targets.iter().map(|target| &target.matrix).collect(),
            Self::GatedProject(op) => vec![&op.gate, &op.up],
            _ => Vec::new(),
        }
    }
}
