//! The blocks that layers are made of. In each, `x` is the normalised residual stream.

use std::sync::Arc;

use kvern_formats::{Activation, HeadSharing, Matrix, Mixture, Norm, Rope};

use crate::model::Inventory;

/// How a layer's tokens see earlier ones.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a model has a few dozen, made once")]
pub enum Mixer {
    /// Through a cache of keys and values.
    Attention(Attention),
    /// Through a recurrent state, by the gated delta rule.
    DeltaNet(DeltaNet),
    /// Through a recurrent state, by gated linear attention.
    TimeMix(TimeMix),
}

/// `matrix · x + bias`
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[outputs, inputs]`
    pub matrix: Matrix,
    /// `[outputs]`
    pub bias: Option<Arc<[f32]>>,
}

impl From<Matrix> for Linear {
    fn from(matrix: Matrix) -> Self {
        Self { matrix, bias: None }
    }
}

/// Causal attention with grouped heads and rotary positions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attention {
    /// Applied to the block's input.
    pub norm: Norm,
    /// `[heads * head_size, width]`, or twice as many rows with [`Self::is_gated`].
    pub query: Linear,
    /// `[kv_heads * head_size, width]`
    pub key: Linear,
    /// `[kv_heads * head_size, width]`
    pub value: Linear,
    /// For each head of the queries and of the keys, before they are rotated.
    pub head_norms: Option<[Norm; 2]>,
    /// Whether each head of `query` is followed by a gate, whose sigmoid scales that head's result.
    pub is_gated: bool,
    /// `[width, heads * head_size]`
    pub output: Matrix,
    /// `[width]`, added to the product with `output`.
    pub output_bias: Option<Arc<[f32]>>,
    /// `[heads]`: a logit that joins the sum of each head's softmax, and has no value.
    pub learned_logits: Option<Arc<[f32]>>,
    /// Applied to the block's result.
    pub post_norm: Option<Norm>,
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Values in one head.
    pub head_size: usize,
    /// Multiplies the dot product of a query and a key.
    pub scale: f32,
    /// Rotates queries and keys.
    pub rope: Rope,
    /// How many positions a token sees, its own included, where that is limited.
    pub window: Option<usize>,
}

/// The gated delta rule over `silu(convolve(input · x))`. Each head's result is normalised, and
/// scaled by `silu(gate · x)`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeltaNet {
    /// Applied to the block's input.
    pub norm: Norm,
    /// `[(2 * key_heads + heads) * head_size, width]`: queries, keys and values.
    pub input: Matrix,
    /// `[taps, rows of input]`, where the last multiplies the token itself.
    pub convolution: Arc<[f32]>,
    /// `[heads, width]`. A state decays by `exp(rate * softplus(alpha))`.
    pub alpha: Linear,
    /// `[heads, width]`. Its sigmoid is how strongly a token writes.
    pub beta: Matrix,
    /// `[heads]`, each 0 or less.
    pub rates: Arc<[f32]>,
    /// `[heads * head_size, width]`
    pub gate: Matrix,
    /// `[head_size]`
    pub head_norm: Norm,
    /// `[width, heads * head_size]`
    pub output: Matrix,
    /// Query and key heads: a divisor of the number of rates.
    pub key_heads: usize,
    /// Values in one head.
    pub head_size: usize,
    /// Which query and key each head reads.
    pub sharing: HeadSharing,
}

/// QRWKV6's gated linear attention. Five projections each read their own blend of a token and the
/// one before it, `x + share * (previous - x)`, where the shares depend on a first, fixed blend.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TimeMix {
    /// Applied to the block's input.
    pub norm: Norm,
    /// `[width]`: the shares of the first blend.
    pub first_shares: Arc<[f32]>,
    /// `[5 * rank, width]`, of the first blend.
    pub shares_down: Matrix,
    /// `[width, rank]`, each of the tanh of its fifth of that: the shares for the decay, key,
    /// value, query and gate.
    pub shares_up: [Linear; 5],
    /// `[decay rank, width]`
    pub decay_down: Matrix,
    /// `[width, decay rank]`, of the tanh of that. A state decays by `exp(-exp(·))`, and keys are
    /// scaled by 1 less the same.
    pub decay_up: Linear,
    /// `[width, width]`
    pub query: Linear,
    /// `[kv_heads * head_size, width]`. Neighbouring heads share a key and a value.
    pub key: Linear,
    /// `[kv_heads * head_size, width]`
    pub value: Linear,
    /// `[width, width]`. Its sigmoid scales the result.
    pub gate: Matrix,
    /// `[width, width]`
    pub output: Matrix,
    /// Values in one head: a divisor of the width.
    pub head_size: usize,
}

/// `down · (activation(gate · x) * (up · x))`, or a mixture of such blocks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FeedForward {
    /// Applied to the block's input.
    pub norm: Norm,
    /// `[hidden, width]`
    pub gate: Matrix,
    /// `[hidden, width]`
    pub up: Matrix,
    /// SiLU or GELU.
    pub activation: Activation,
    /// `[width, hidden]`
    pub down: Matrix,
    /// Applied to the block's result.
    pub post_norm: Option<Norm>,
    /// Takes the place of the three matrices and the activation. The matrices are then those of
    /// its first expert.
    pub experts: Option<Mixture>,
}

impl Mixer {
    pub(crate) fn list<'a>(&'a self, all: &mut Inventory<'a>) {
        let linears = match self {
            Self::Attention(block) => {
                all.add_norms(block.head_norms.iter().flatten().chain(&block.post_norm));
                all.add_norms([&block.norm]);
                all.matrices.push(&block.output);
                all.vectors.extend(block.output_bias.as_deref());
                all.vectors.extend(block.learned_logits.as_deref());
                vec![&block.query, &block.key, &block.value]
            }
            Self::DeltaNet(block) => {
                all.add_norms([&block.norm, &block.head_norm]);
                all.vectors.extend([&*block.convolution, &*block.rates]);
                all.matrices.extend([&block.input, &block.beta, &block.gate, &block.output]);
                vec![&block.alpha]
            }
            Self::TimeMix(block) => {
                all.vectors.extend([&*block.norm.weight, &*block.first_shares]);
                all.matrices.extend([&block.shares_down, &block.decay_down]);
                all.matrices.extend([&block.gate, &block.output]);
                let others = [&block.decay_up, &block.query, &block.key, &block.value];
                block.shares_up.iter().chain(others).collect()
            }
        };
        for Linear { matrix, bias } in linears {
            all.matrices.push(matrix);
            all.vectors.extend(bias.as_deref());
        }
    }
}

impl FeedForward {
    pub(crate) fn of_experts(norm: Norm, mixture: Mixture) -> Self {
        Self {
            norm,
            gate: mixture.gate.matrices()[0].clone(),
            up: mixture.up.matrices()[0].clone(),
            activation: Activation::Silu,
            down: mixture.down.matrices()[0].clone(),
            post_norm: None,
            experts: Some(mixture),
        }
    }

    pub(crate) fn list<'a>(&'a self, all: &mut Inventory<'a>) {
        all.add_norms(self.post_norm.iter().chain([&self.norm]));
        match &self.experts {
            Some(mixture) => {
                all.matrices.extend(mixture.matrices());
                all.vectors.extend(mixture.biases().map(|bias| &**bias));
            }
            None => all.matrices.extend([&self.gate, &self.up, &self.down]),
        }
    }
}
