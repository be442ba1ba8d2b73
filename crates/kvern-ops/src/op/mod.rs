//! The ops. Each is as coarse as a fused kernel; [`crate::Reference`] holds their definitions.

mod attention;
mod convert;
mod definition;
mod experts;
mod indexer;
mod kind;
mod ngrams;
mod recurrent;
mod rotate;
mod rows;
mod streams;
mod top_k;
mod weights;

use kvern_formats::Matrix;

pub use self::attention::{Append, Attend, Attention};
pub use self::convert::{Cpy, SetRows};
use self::definition::Definition;
pub use self::experts::Experts;
pub use self::indexer::Indexer;
pub use self::kind::OpKind;
pub use self::ngrams::EmbedNgrams;
pub use self::recurrent::{Convolve, GatedDeltaNet, GatedLinearAttn};
pub use self::rotate::Rotate;
pub use self::rows::{Columns, Elementwise, Normalize, SelectRows};
pub use self::streams::{StreamAction, Streams};
pub use self::top_k::{Candidate, TopK};
pub use self::weights::{Embed, GatedProject, Project, Target};
use crate::{Feature, Program, Result};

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
    /// A norm and a mixture of experts, added to its input.
    Experts(Experts),
    /// The highest values of each row.
    TopK(TopK),
    /// RoPE and a temperature, with no cache.
    Rotate(Rotate),
    /// Gates between several residual streams and one row.
    #[doc(hidden)]
    Streams(Streams),
    /// Looks up the n-grams that end in the batch's tokens.
    #[doc(hidden)]
    EmbedNgrams(EmbedNgrams),
    /// Chooses the blocks for sparse attention.
    #[doc(hidden)]
    Indexer(Indexer),
}

/// Makes [`OpView`], and what goes through all the ops. Those in the first list hold a struct of
/// their own name. Those in the second hold its fields, and so are viewed as a copy.
macro_rules! ops {
    ($($name:ident),+; $($inline:ident { $($field:ident),+ }),+) => {
        /// An [`Op`] that kvern's own backends can match with no wildcard arm, so that none of them
        /// compiles until it has met a new op. It changes with them, and is not for other crates.
        #[derive(Debug, Clone, Copy)]
        #[allow(missing_docs, reason = "`Op` documents them")]
        pub enum OpView<'a> {
            $($name(&'a $name),)+
            $($inline($inline),)+
        }

        impl Op {
            #[doc(hidden)]
            pub fn view(&self) -> OpView<'_> {
                match self {
                    $(Self::$name(op) => OpView::$name(op),)+
                    $(&Self::$inline { $($field),+ } => OpView::$inline($inline { $($field),+ }),)+
                }
            }
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })+

        /// Evaluates an expression with `$op` as the [`Definition`] of whichever op `$any` is.
        macro_rules! with_definition {
            ($any:expr, $op:ident => $body:expr) => {
                match $any.view() {
                    $(OpView::$name($op) => $body,)+
                    $(OpView::$inline($op) => $body,)+
                }
            };
        }
    };
}
ops! {
    Embed, Project, GatedProject, Experts, Append, Attend, Normalize, Elementwise, Convolve,
    GatedLinearAttn, GatedDeltaNet, TopK, Rotate, Streams, EmbedNgrams, Indexer;
    SelectRows { input, output }, SetRows { source, target }, Cpy { source, target, qjl }
}

impl Op {
    /// The name under which users select, route and test this op.
    pub fn kind(&self) -> OpKind {
        with_definition!(self, op => op.kind())
    }

    /// The buffers whose contents the op depends on.
    pub fn reads(&self) -> Vec<BufferId> {
        with_definition!(self, op => op.reads())
    }

    /// The buffers that the op changes.
    pub fn writes(&self) -> Vec<BufferId> {
        with_definition!(self, op => op.writes())
    }

    /// The cache that the op reads or writes, of pages or of recurrent states.
    pub fn cache(&self) -> Option<CacheId> {
        with_definition!(self, op => op.cache())
    }

    /// The weight matrices that the op reads.
    pub fn matrices(&self) -> Vec<&Matrix> {
        with_definition!(self, op => op.matrices())
    }

    pub(crate) fn features(&self, program: &Program) -> Vec<Feature> {
        with_definition!(self, op => op.features(program))
    }

    pub(crate) fn check(&self, program: &Program) -> Result<()> {
        with_definition!(self, op => op.check(program))
    }
}
