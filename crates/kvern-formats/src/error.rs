//! What can be wrong with a format, a shape or a run of bytes.

use crate::CacheType;

/// A name, shape or size that a format cannot take.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name that is no cache type.
    #[error("unknown cache type {0:?}: choose one of {names}", names = CacheType::names())]
    UnknownCacheType(String),
    /// Sizes that do not fit each other or the format.
    #[error("{0}")]
    Shape(String),
}
