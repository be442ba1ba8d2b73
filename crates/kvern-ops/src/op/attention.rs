//! The ops on a paged cache.

use std::sync::Arc;

use kvern_formats::{Matrix, Norm, Rope};

use super::definition::{Definition, check_distinct, used_features};
use crate::error::require;
use crate::{BufferId, CacheId, Error, Feature, OpKind, Program, Result, Rows};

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

    fn buffers(&self) -> [BufferId; 3] {
        [self.query, self.key, self.value]
    }

    fn has_window(&self, program: &Program) -> bool {
        program.cache(self.cache).is_ok_and(|cache| cache.shape.window().is_some())
    }

    /// Returns the head size.
    fn check(&self, program: &Program) -> Result<usize> {
        let shape = &program.cache(self.cache)?.shape;
        let no_pages = || Error::Invalid(format!("cache {} has no pages", self.cache.0));
        let layout = shape.layout().ok_or_else(no_pages)?;
        let window = shape.window().unwrap_or(1);
        require!((1..1 << 31).contains(&window), "a window cannot hold {window} positions");
        let (heads, kv_heads, head_size) = (self.heads, layout.kv_heads(), layout.head_size());
        require!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "{heads} heads cannot share {kv_heads} KV heads"
        );
        program.check_f32(self.query, Rows::Tokens, heads.saturating_mul(head_size))?;
        program.check_f32(self.key, Rows::Tokens, kv_heads * head_size)?;
        program.check_f32(self.value, Rows::Tokens, kv_heads * head_size)?;
        Ok(head_size)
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

impl<'a> Definition<'a> for &'a Append {
    fn kind(self) -> OpKind {
        OpKind::SetRows
    }

    fn reads(self) -> Vec<BufferId> {
        self.attention.buffers().into()
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.attention.query, self.attention.key]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        Some(self.attention.cache)
    }

    fn features(self, program: &Program) -> Vec<Feature> {
        used_features([
            (Feature::HeadNorms, self.head_norms.is_some()),
            (Feature::Window, self.attention.has_window(program)),
        ])
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct(self.attention.buffers())?;
        let head_size = self.attention.check(program)?;
        for len in self.head_norms.iter().flatten().map(|norm| norm.weight.len()) {
            require!(len == head_size, "a norm over {len} features meets heads of {head_size}");
        }
        let pairs = self.rope.pairs();
        require!(2 * pairs <= head_size, "RoPE turns {pairs} pairs, in a head of {head_size}");
        Ok(())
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
    /// `[heads]`, all finite: a score that joins the sum of each head's softmax as it is, and has no
    /// value. gpt-oss calls these its sinks.
    pub learned_logits: Option<Arc<[f32]>>,
    /// `[tokens, heads * head_size]`
    pub output: BufferId,
    /// `[tokens, budget]`, as [`crate::Indexer::output`]. A token then sees only those blocks, and its
    /// own if that is unfinished. Any other list leaves its result unspecified, and reads no further.
    #[doc(hidden)]
    pub blocks: Option<BufferId>,
}

impl Attend {
    /// Names the operands.
    pub fn new(attention: Attention, scale: f32, output: BufferId) -> Self {
        Self { attention, scale, learned_logits: None, output, blocks: None }
    }

    /// The same, over chosen blocks.
    #[doc(hidden)]
    pub fn with_blocks(self, blocks: Option<BufferId>) -> Self {
        Self { blocks, ..self }
    }

    /// The same, with a learned logit for each head.
    pub fn with_learned_logits(self, logits: impl Into<Option<Arc<[f32]>>>) -> Self {
        Self { learned_logits: logits.into(), ..self }
    }
}

impl<'a> Definition<'a> for &'a Attend {
    fn kind(self) -> OpKind {
        OpKind::Attention
    }

    fn reads(self) -> Vec<BufferId> {
        self.attention.buffers().into_iter().chain(self.blocks).collect()
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        Some(self.attention.cache)
    }

    fn features(self, program: &Program) -> Vec<Feature> {
        used_features([
            (Feature::Window, self.attention.has_window(program)),
            (Feature::LearnedLogits, self.learned_logits.is_some()),
            (Feature::SparseAttention, self.blocks.is_some()),
        ])
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct(self.reads().into_iter().chain([self.output]))?;
        let head_size = self.attention.check(program)?;
        let heads = self.attention.heads;
        require!(self.scale.is_finite(), "the scale is {}", self.scale);
        if let Some(logits) = &self.learned_logits {
            require!(logits.len() == heads, "{} learned logits meet {heads} heads", logits.len());
            require!(logits.iter().all(|logit| logit.is_finite()), "a learned logit is not finite");
        }
        if let Some(blocks) = self.blocks {
            require!(!self.attention.has_window(program), "chosen blocks exclude a window");
            program.check_f32(blocks, Rows::Tokens, program.buffer(blocks)?.width)?;
        }
        program.check_f32(self.output, Rows::Tokens, heads * head_size)
    }
}
