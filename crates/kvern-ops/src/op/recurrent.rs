//! The ops that carry a state of fixed size from token to token.
//!
//! Each has a cache from [`crate::Program::add_state`], and takes each of the batch's
//! [`crate::Recurrence`]s from one state of it to another. All buffers have a row for each token.

use std::sync::Arc;

use kvern_formats::{Activation, HeadSharing};

use crate::{BufferId, CacheId};

/// A short causal convolution of each column, or with two taps a token shift:
/// `output[t] = activation(Σₖ taps[k] * input[t + 1 + k - n])` for `n` taps.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Convolve {
    /// `[width]`
    pub input: BufferId,
    /// `[n, width]` for `n` from 2 to [`Self::MAX_TAPS`]. The last multiplies the token itself.
    pub taps: Arc<[f32]>,
    /// [`Activation::Identity`] or [`Activation::Silu`].
    pub activation: Activation,
    /// `[n - 1, width]`: the last inputs, oldest first.
    pub state: CacheId,
    /// `[width]`
    pub output: BufferId,
}

impl Convolve {
    /// The longest convolution.
    pub const MAX_TAPS: usize = 8;

    /// With no activation.
    pub fn new(input: BufferId, taps: Arc<[f32]>, state: CacheId, output: BufferId) -> Self {
        Self { input, taps, activation: Activation::Identity, state, output }
    }

    /// The same, with an activation.
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }
}

/// Gated linear attention. For each head and token in turn, with a square state `S`:
///
/// ```text
/// S[i][j] ← gate[i]·S[i][j] + key[i]·value[j]
/// output[j] = scale · Σᵢ query[i]·S[i][j]
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GatedLinearAttn {
    /// `[heads, head_size]`
    pub query: BufferId,
    /// `[heads, head_size]`
    pub key: BufferId,
    /// `[heads, head_size]`
    pub value: BufferId,
    /// `[heads, head_size]`: the factor itself, from exactly 0 to exactly 1.
    pub gate: BufferId,
    /// The number of heads.
    pub heads: usize,
    /// The size of a head: at most [`kvern_formats::MAX_HEAD_SIZE`].
    pub head_size: usize,
    /// The factor on the output.
    pub scale: f32,
    /// `[heads, head_size, head_size]`, where a row is a key channel.
    pub state: CacheId,
    /// `[heads, head_size]`
    pub output: BufferId,
}

impl GatedLinearAttn {
    /// With the usual scale, `1 / sqrt(head_size)`.
    pub fn new(
        [query, key, value, gate]: [BufferId; 4],
        [heads, head_size]: [usize; 2],
        state: CacheId,
        output: BufferId,
    ) -> Self {
        let scale = (head_size as f32).sqrt().recip();
        Self { query, key, value, gate, heads, head_size, scale, state, output }
    }

    /// The same, with another scale.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }
}

/// The gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks"). For each head and
/// token in turn, with a square state `S`:
///
/// ```text
/// q = query / sqrt(Σ query² + EPSILON), and k from key likewise
/// S ← exp(rate · softplus(alpha)) · S
/// u[j] = sigmoid(beta) · (value[j] − Σᵢ k[i]·S[i][j])
/// S[i][j] ← S[i][j] + k[i]·u[j]
/// output[j] = Σᵢ q[i]·S[i][j] / sqrt(head_size)
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GatedDeltaNet {
    /// Queries `[key_heads, head_size]`, then keys likewise, then values `[heads, head_size]`.
    pub input: BufferId,
    /// `[heads]`
    pub alpha: BufferId,
    /// `[heads]`
    pub beta: BufferId,
    /// `[heads]`: finite, and 0 or less.
    pub rates: Arc<[f32]>,
    /// The number of query and key heads, which divides [`Self::heads`].
    pub key_heads: usize,
    /// The size of a head: at most [`kvern_formats::MAX_HEAD_SIZE`].
    pub head_size: usize,
    /// Which query and key each head reads.
    pub sharing: HeadSharing,
    /// `[heads, head_size, head_size]`, where a row is a key channel.
    pub state: CacheId,
    /// `[heads, head_size]`
    pub output: BufferId,
}

impl GatedDeltaNet {
    /// Keeps a query or key of zeros finite.
    pub const EPSILON: f32 = 1e-6;

    /// With a head for each rate, where neighbouring heads share a query and key.
    pub fn new(
        [input, alpha, beta]: [BufferId; 3],
        rates: Arc<[f32]>,
        [key_heads, head_size]: [usize; 2],
        state: CacheId,
        output: BufferId,
    ) -> Self {
        let sharing = HeadSharing::Grouped;
        Self { input, alpha, beta, rates, key_heads, head_size, sharing, state, output }
    }

    /// The same, with the heads in another order.
    pub fn with_sharing(self, sharing: HeadSharing) -> Self {
        Self { sharing, ..self }
    }

    /// The number of value heads, each with a state.
    pub fn heads(&self) -> usize {
        self.rates.len()
    }

    /// The query and key head that a head reads.
    pub fn key_head(&self, head: usize) -> usize {
        match self.sharing {
            HeadSharing::Grouped => head / (self.heads() / self.key_heads),
            HeadSharing::Tiled => head % self.key_heads,
        }
    }
}
