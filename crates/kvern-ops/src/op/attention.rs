//! The ops on a paged cache.

use kvern_formats::{Norm, Rope};

use crate::{BufferId, CacheId};

/// What [`Append`] and [`Attend`] share. All three buffers have a row for each token.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attention {
    /// `[heads, head_size]`. Head `h` reads KV head `h / (heads / kv_heads)`.
    pub query: BufferId,
    /// `[kv_heads, head_size]`
    pub key: BufferId,
    /// `[kv_heads, head_size]`
    pub value: BufferId,
    /// The layer's cache, whose shape gives `kv_heads`, `head_size` and any window.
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

/// Applies any norms and then [`Rope::apply`] to the queries and keys in place, and stores the
/// keys and values.
///
/// Dense and block types go straight into their page. For a sealed type, the sinks go into
/// the sequence's slot, and so do the rows and kept queries of a segment that is not a whole
/// page. A segment that completes its page then seals it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Append {
    /// The buffers and the cache.
    pub attention: Attention,
    /// For each head of the queries, and for each head of the keys: `[head_size]`.
    pub head_norms: Option<[Norm; 2]>,
    /// The rotation for each position. One with no pairs turns nothing.
    pub rope: Rope,
}

impl Append {
    /// With no norms.
    pub fn new(attention: Attention, rope: Rope) -> Self {
        Self { attention, head_norms: None, rope }
    }

    /// The same, with a norm for the queries' heads and one for the keys'.
    pub fn with_head_norms(self, head_norms: impl Into<Option<[Norm; 2]>>) -> Self {
        Self { head_norms: head_norms.into(), ..self }
    }
}

/// Causal attention of each token over its sequence, after [`Append`] of the same batch. In a
/// cache with a window, a token sees itself and the `window - 1` positions before it.
///
/// For a sealed type, a query reads the earlier pages sealed, and the sinks and its own page
/// in f16: from the slot, or for a whole-page segment from the key and value buffers, rounded
/// as the slot would have. So results do not depend on how tokens are batched. The sinks leave a
/// window like any other position.
///
/// A query that is not finite leaves its own token's output unspecified, and no other.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Attend {
    /// The buffers and the cache.
    pub attention: Attention,
    /// The factor on each score.
    pub scale: f32,
    /// `[tokens, heads * head_size]`
    pub output: BufferId,
}

impl Attend {
    /// Names the operands.
    pub fn new(attention: Attention, scale: f32, output: BufferId) -> Self {
        Self { attention, scale, output }
    }
}
