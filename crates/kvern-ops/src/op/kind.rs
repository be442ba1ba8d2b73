//! The names of the ops.

use std::fmt;
use std::str::FromStr;

use crate::Error;
#[cfg(doc)]
use crate::Op;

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
    /// [`Op::Normalize`]
    Norm,
    /// [`Op::Elementwise`]
    Elementwise,
    /// [`Op::Convolve`]
    Convolve,
    /// [`Op::GatedLinearAttn`]
    GatedLinearAttn,
    /// [`Op::GatedDeltaNet`]
    GatedDeltaNet,
    /// [`Op::Experts`]
    Experts,
    /// [`Op::TopK`]
    TopK,
    /// [`Op::Rotate`]
    Rope,
    /// Reading and adding to several residual streams.
    Streams,
    /// Choosing the blocks that sparse attention reads.
    Indexer,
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
        Self::Norm,
        Self::Elementwise,
        Self::Convolve,
        Self::GatedLinearAttn,
        Self::GatedDeltaNet,
        Self::Experts,
        Self::TopK,
        Self::Rope,
        Self::Streams,
        Self::Indexer,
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
            Self::Norm => "norm",
            Self::Elementwise => "elementwise",
            Self::Convolve => "convolve",
            Self::GatedLinearAttn => "gated_linear_attn",
            Self::GatedDeltaNet => "gated_delta_net",
            Self::Experts => "experts",
            Self::TopK => "top_k",
            Self::Rope => "rope",
            Self::Streams => "streams",
            Self::Indexer => "indexer",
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
