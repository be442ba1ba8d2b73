//! The ops. Each is as coarse as a fused kernel; [`crate::Reference`] holds their definitions.

use std::fmt;
use std::str::FromStr;

use kvern_formats::{Matrix, Norm, Rope};

use crate::Error;

/// A buffer of a program, by its index in [`crate::Program::buffers`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub usize);

/// A cache of a program, by its index in [`crate::Program::caches`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CacheId(pub usize);

/// What [`Op::Append`] and [`Op::Attend`] share. All three buffers have a row for each token.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Attention {
    /// `[heads, head_size]`. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub query: BufferId,
    /// `[kv_heads, head_size]`
    pub key: BufferId,
    /// `[kv_heads, head_size]`
    pub value: BufferId,
    /// The layer's cache, whose layout gives `kv_heads` and `head_size`.
    pub cache: CacheId,
    /// The number of query heads.
    pub heads: usize,
}

impl Attention {
    /// Names the buffers and the cache of one layer.
    pub fn new([query, key, value]: [BufferId; 3], cache: CacheId, heads: usize) -> Self {
        Self { query, key, value, cache, heads }
    }
}

/// One step of a program. Buffers are f32 unless an op says otherwise, and an op touches only the
/// rows that the batch uses.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Op {
    /// Looks up the batch's tokens.
    Embed {
        /// `[vocabulary, width]`
        table: Matrix,
        /// `[tokens, width]`
        output: BufferId,
    },
    /// Normalises the input, and multiplies it by one or more matrices.
    Project {
        /// `[rows, cols]`
        input: BufferId,
        /// Applied first; the input itself is not changed.
        norm: Option<Norm>,
        /// Each matrix, with its `[rows, matrix rows]` output.
        targets: Vec<(Matrix, BufferId)>,
        /// Whether the products are added to what the outputs hold.
        accumulate: bool,
    },
    /// `silu(gate·x) * (up·x)` of the normalised input `x`.
    GatedProject {
        /// `[rows, cols]`
        input: BufferId,
        /// Applied first; the input itself is not changed.
        norm: Option<Norm>,
        /// `[hidden, cols]`
        gate: Matrix,
        /// `[hidden, cols]`
        up: Matrix,
        /// `[rows, hidden]`
        output: BufferId,
    },
    /// Applies [`Rope::apply`] to the queries and keys in place, and stores the keys and values.
    ///
    /// Dense and block types go straight into their page. For a sealed type, the sinks go into
    /// the sequence's slot, and so do the rows and kept queries of a segment that is not a whole
    /// page. A segment that completes its page then seals it.
    Append {
        /// The buffers and the cache.
        attention: Attention,
        /// The rotation for each position. One with no pairs turns nothing.
        rope: Rope,
    },
    /// Causal attention of each token over its sequence, after [`Op::Append`] of the same batch.
    ///
    /// For a sealed type, a query reads the earlier pages sealed, and the sinks and its own page
    /// in f16: from the slot, or for a whole-page segment from the key and value buffers, rounded
    /// as the slot would have. So results do not depend on how tokens are batched.
    ///
    /// A query that is not finite leaves its own token's output unspecified, and no other.
    Attend {
        /// The buffers and the cache.
        attention: Attention,
        /// The factor on each score.
        scale: f32,
        /// `[tokens, heads * head_size]`
        output: BufferId,
    },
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

impl Op {
    /// The name under which users select, route and test this op.
    pub fn kind(&self) -> OpKind {
        match self {
            Self::Embed { .. } => OpKind::Embed,
            Self::Project { .. } => OpKind::Matmul,
            Self::GatedProject { .. } => OpKind::GatedMatmul,
            Self::Append { .. } | Self::SetRows { .. } => OpKind::SetRows,
            Self::Attend { .. } => OpKind::Attention,
            Self::SelectRows { .. } => OpKind::SelectRows,
            Self::Cpy { .. } => OpKind::Cpy,
        }
    }

    /// The buffers whose contents the op depends on.
    pub fn reads(&self) -> Vec<BufferId> {
        match self {
            Self::Embed { .. } => Vec::new(),
            Self::Project { input, accumulate: true, .. } => [vec![*input], self.writes()].concat(),
            Self::Project { input, .. }
            | Self::GatedProject { input, .. }
            | Self::SelectRows { input, .. }
            | Self::Cpy { source: input, .. } => vec![*input],
            Self::Append { attention, .. } | Self::Attend { attention, .. } => {
                vec![attention.query, attention.key, attention.value]
            }
            Self::SetRows { source, target } => vec![*source, *target],
        }
    }

    /// The buffers that the op changes.
    pub fn writes(&self) -> Vec<BufferId> {
        match self {
            Self::Project { targets, .. } => targets.iter().map(|(_, output)| *output).collect(),
            Self::Append { attention, .. } => vec![attention.query, attention.key],
            Self::Embed { output, .. }
            | Self::GatedProject { output, .. }
            | Self::Attend { output, .. }
            | Self::SelectRows { output, .. }
            | Self::SetRows { target: output, .. }
            | Self::Cpy { target: output, .. } => vec![*output],
        }
    }

    /// The cache that the op reads or writes.
    pub fn cache(&self) -> Option<CacheId> {
        match self {
            Self::Append { attention, .. } | Self::Attend { attention, .. } => {
                Some(attention.cache)
            }
            _ => None,
        }
    }

    /// The weight matrices that the op reads.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Embed { table, .. } => vec![table],
            Self::Project { targets, .. } => targets.iter().map(|(matrix, _)| matrix).collect(),
            Self::GatedProject { gate, up, .. } => vec![gate, up],
            _ => Vec::new(),
        }
    }
}

/// An op's name, without its operands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum OpKind {
    /// [`Op::Embed`]
    Embed,
    /// [`Op::Project`]
    Matmul,
    /// [`Op::GatedProject`]
    GatedMatmul,
    /// [`Op::Append`] and [`Op::SetRows`]: everything that encodes rows into a cache.
    SetRows,
    /// [`Op::Attend`]
    Attention,
    /// [`Op::SelectRows`]
    SelectRows,
    /// [`Op::Cpy`]
    Cpy,
}

impl OpKind {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::Embed,
        Self::Matmul,
        Self::GatedMatmul,
        Self::SetRows,
        Self::Attention,
        Self::SelectRows,
        Self::Cpy,
    ];

    /// The name that flags take.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Embed => "embed",
            Self::Matmul => "matmul",
            Self::GatedMatmul => "gated_matmul",
            Self::SetRows => "set_rows",
            Self::Attention => "attention",
            Self::SelectRows => "select_rows",
            Self::Cpy => "cpy",
        }
    }
}

impl FromStr for OpKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|kind| kind.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|kind| kind.name()).collect();
            Error::Invalid(format!("unknown op {name:?}: choose one of {}", names.join(", ")))
        })
    }
}

impl fmt::Display for OpKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
