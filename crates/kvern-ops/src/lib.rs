//! kvern's ops: the backend trait, each op's plain reference, and the conformance cases.
//!
//! A [`Program`] is a list of coarse [`Op`]s over numbered buffers and caches. A [`Backend`] loads
//! it once into an [`Executor`], which replays it for each ragged [`Batch`] of sequences.

mod backend;
mod batch;
mod bounds;
#[cfg(feature = "conformance")]
pub mod conformance;
mod error;
mod feature;
#[doc(hidden)]
pub mod gpu;
mod host;
mod host_executor;
#[doc(hidden)]
pub mod model_check;
mod offload;
mod op;
pub mod perf;
mod program;
#[cfg_attr(not(feature = "conformance"), allow(dead_code))]
mod random;
mod reference;
mod routing;
mod shape;
pub mod support;

pub use backend::{Backend, DeviceInfo, DeviceKind, Driver, Executor, MemoryUse};
pub use batch::{Batch, Recurrence, Segment, Span};
pub use error::{Error, Result};
pub use feature::Feature;
pub use host::{HostBuffer, HostCache, HostRegions};
// The CPU backend's share of the bookkeeping. It is not for other crates.
#[doc(hidden)]
pub use host_executor::{HostExecutor, HostKernels, HostState};
// What the CPU and CUDA backends share. It is not for other crates.
#[doc(hidden)]
pub use offload::{ExpertChoice, HostExperts, Offload};
pub use op::{
    Append, Attend, Attention, BufferId, CacheId, Columns, Convolve, Elementwise, Embed, Experts,
    GatedDeltaNet, GatedLinearAttn, GatedProject, Normalize, Op, OpKind, Project, Rotate, Target,
    TopK,
};
// What kvern's own backends match on. It is not for other crates.
#[doc(hidden)]
pub use op::{
    Candidate, Cpy, EmbedNgrams, Indexer, OpView, SelectRows, SetRows, StreamAction, Streams,
};
pub use program::{BufferSpec, CacheSpec, Limits, Program, Rows};
pub use reference::Reference;
pub use routing::{CachePlacement, Fallback, Routing, RoutingOptions};
// For moving a sequence's rows. It is not for other crates.
#[doc(hidden)]
pub use shape::CacheRange;
pub use shape::{CacheShape, Capacity, PagePool, Region};
