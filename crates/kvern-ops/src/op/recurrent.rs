//! The ops that carry a state of fixed size from token to token.
//!
//! Each has a cache from [`crate::Program::add_state`], and takes each of the batch's
//! [`crate::Recurrence`]s from one state of it to another. All buffers have a row for each token.

use std::sync::Arc;

use kvern_formats::{Activation, HeadSharing, MAX_HEAD_SIZE, Matrix};

use super::definition::{Definition, check_activation, check_distinct, used_features};
use crate::error::require;
use crate::{BufferId, CacheId, CacheShape, Feature, OpKind, Program, Result, Rows};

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
    /// The tokens from one tap to the next, up to [`Self::MAX_TAPS`]. The state is so many times as long.
    #[doc(hidden)]
    pub dilation: usize,
}

impl Convolve {
    /// The longest convolution.
    pub const MAX_TAPS: usize = 8;

    /// With no activation.
    pub fn new(input: BufferId, taps: Arc<[f32]>, state: CacheId, output: BufferId) -> Self {
        Self { input, taps, activation: Activation::Identity, state, output, dilation: 1 }
    }

    /// The same, with its taps so many tokens apart.
    #[doc(hidden)]
    pub fn with_dilation(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    /// The same, with an activation.
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }
}

impl<'a> Definition<'a> for &'a Convolve {
    fn kind(self) -> OpKind {
        OpKind::Convolve
    }

    fn reads(self) -> Vec<BufferId> {
        vec![self.input]
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        Some(self.state)
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        used_features([(Feature::Dilation, self.dilation != 1)])
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct([self.input, self.output])?;
        check_activation(self.activation, [Activation::Identity, Activation::Silu])?;
        let width = program.buffer(self.input)?.width;
        let (len, most) = (self.taps.len(), Convolve::MAX_TAPS);
        require!(
            len.is_multiple_of(width) && (2..=most).contains(&(len / width)),
            "{len} values are not 2 to {most} taps for each of {width} columns"
        );
        program.check_f32(self.input, Rows::Tokens, width)?;
        program.check_f32(self.output, Rows::Tokens, width)?;
        let dilation = self.dilation;
        require!((1..=most).contains(&dilation), "a dilation is 1 to {most}, not {dilation}");
        check_state(program, self.state, (len - width) * dilation)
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

impl<'a> Definition<'a> for &'a GatedLinearAttn {
    fn kind(self) -> OpKind {
        OpKind::GatedLinearAttn
    }

    fn reads(self) -> Vec<BufferId> {
        vec![self.query, self.key, self.value, self.gate]
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        Some(self.state)
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        Vec::new()
    }

    fn check(self, program: &Program) -> Result<()> {
        let operands = [self.query, self.key, self.value, self.gate, self.output];
        check_distinct(operands)?;
        let width = check_square_states(program, self.state, self.heads, self.head_size)?;
        require!(self.scale.is_finite(), "the scale is {}", self.scale);
        operands.into_iter().try_for_each(|id| program.check_f32(id, Rows::Tokens, width))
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

impl<'a> Definition<'a> for &'a GatedDeltaNet {
    fn kind(self) -> OpKind {
        OpKind::GatedDeltaNet
    }

    fn reads(self) -> Vec<BufferId> {
        vec![self.input, self.alpha, self.beta]
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        Some(self.state)
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        Vec::new()
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct([self.input, self.alpha, self.beta, self.output])?;
        let (heads, key_heads) = (self.heads(), self.key_heads);
        let width = check_square_states(program, self.state, heads, self.head_size)?;
        require!(
            heads > 0 && heads.is_multiple_of(key_heads),
            "{heads} heads cannot share {key_heads} key heads"
        );
        for rate in self.rates.iter() {
            require!((f32::MIN..=0.0).contains(rate), "a rate of {rate} is not a decay");
        }
        program.check_f32(self.input, Rows::Tokens, 2 * key_heads * self.head_size + width)?;
        program.check_f32(self.alpha, Rows::Tokens, heads)?;
        program.check_f32(self.beta, Rows::Tokens, heads)?;
        program.check_f32(self.output, Rows::Tokens, width)
    }
}

/// Returns the width of all the heads.
fn check_square_states(program: &Program, id: CacheId, heads: usize, size: usize) -> Result<usize> {
    require!(
        (1..=MAX_HEAD_SIZE).contains(&size),
        "a head takes 1 to {MAX_HEAD_SIZE} values, not {size}"
    );
    check_state(program, id, heads.saturating_mul(size * size))?;
    Ok(heads.saturating_mul(size))
}

pub(super) fn check_state(program: &Program, id: CacheId, values: usize) -> Result<()> {
    require!(
        program.cache(id)?.shape == CacheShape::State(values),
        "cache {} must hold states of {values} values",
        id.0
    );
    require!(!program.uses_cache(id), "another op has the states of cache {}", id.0);
    Ok(())
}
