//! The blocks that layers are made of. In each, `x` is the normalised residual stream.

use std::sync::Arc;

use kvern_formats::{Activation, HeadSharing, Matrix, Mixture, Norm, Rope, Temperature};

use crate::IndexerBlock;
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
    /// Through a convolution over the last few.
    ShortConv(ShortConv),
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
    /// A gate in a matrix of its own, whose sigmoid scales the heads' results: `[heads, width]` or
    /// `[heads * head_size, width]`.
    pub gate: Option<Matrix>,
    /// For each head of the values.
    pub value_norm: Option<Norm>,
    /// Whether `value` is a clone of `key`, so that one product serves both. It needs a `value_norm`.
    pub values_are_keys: bool,
    /// Scales the queries. It excludes `head_norms`.
    pub temperature: Option<Temperature>,
    /// An earlier layer whose cache this one reads. It then stores nothing, and what concerns keys
    /// and values here is a clone of that layer's.
    pub cache_of_layer: Option<usize>,
    /// Whether the cache is so small that it is kept exact unless the user names the layer.
    #[doc(hidden)]
    pub prefers_exact_cache: bool,
    /// Makes the attention sparse.
    #[doc(hidden)]
    pub indexer: Option<IndexerBlock>,
}

/// LFM2's `output · ((after · x) * convolve((before · x) * (input · x)))`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShortConv {
    /// Applied to the block's input.
    pub norm: Norm,
    /// `[width, width]`
    pub input: Matrix,
    /// `[width, width]`: the gate before the convolution.
    pub before: Matrix,
    /// `[width, width]`: the gate after it.
    pub after: Matrix,
    /// `[taps, width]`, where the last multiplies the token itself.
    pub convolution: Arc<[f32]>,
    /// `[width, width]`
    pub output: Matrix,
}

/// The gated delta rule over `silu(convolve(input · x))`. Each head's result is normalised, and
/// scaled by `gate_activation(gate · x)`.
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
    /// SiLU, or in Qwen4 the sigmoid.
    pub gate_activation: Activation,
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
    /// A mixture that works beside the three matrices. It needs a `post_norm`.
    pub parallel_experts: Option<ParallelExperts>,
}

/// Gemma 4's mixture. It and the dense block read the same stream, and each has its own norms.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParallelExperts {
    /// Applied to the mixture's input.
    pub norm: Norm,
    /// The router and the experts.
    pub mixture: Mixture,
    /// Applied to the dense block's result and to the mixture's, before they are added.
    pub result_norms: [Norm; 2],
}

/// Gemma 4's second embedding, which gives each layer some values for each token:
/// `scale * table[token] + norm(projection · first embedding)`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerEmbedding {
    /// `[vocab_size, layers * size]`
    pub table: Matrix,
    /// The factor on the table's values.
    pub scale: f32,
    /// `[layers * size, width]`
    pub projection: Matrix,
    /// `[size]`, for each layer's part.
    pub norm: Norm,
}

/// `post_norm(output · (gelu(gate · stream) * values))`, of a layer's [`LayerEmbedding`] values.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerInput {
    /// Where the layer's values start among those of all layers.
    pub offset: usize,
    /// `[size, width]`
    pub gate: Matrix,
    /// `[width, size]`
    pub output: Matrix,
    /// Applied to the block's result.
    pub post_norm: Norm,
}

impl Attention {
    /// Those of the queries, keys and values that are no clones.
    pub(crate) fn own_projections(&self) -> Vec<&Linear> {
        match (self.cache_of_layer, self.values_are_keys) {
            (Some(_), _) => vec![&self.query],
            (None, true) => vec![&self.query, &self.key],
            (None, false) => vec![&self.query, &self.key, &self.value],
        }
    }
}

impl Mixer {
    pub(crate) fn list<'a>(&'a self, all: &mut Inventory<'a>) {
        let linears = match self {
            Self::Attention(block) => {
                all.add_norms(block.post_norm.iter().chain([&block.norm]));
                all.matrices.extend(block.gate.iter().chain([&block.output]));
                all.vectors.extend(block.output_bias.as_deref());
                all.vectors.extend(block.learned_logits.as_deref());
                if let Some(indexer) = &block.indexer {
                    all.matrices.extend([&indexer.query, &indexer.key]);
                    all.add_norms(&indexer.norms);
                }
                let own = block.own_projections();
                all.add_norms(block.head_norms.iter().flatten().take(own.len()));
                own
            }
            Self::ShortConv(block) => {
                all.vectors.extend([&*block.norm.weight, &*block.convolution]);
                all.matrices.extend([&block.input, &block.before, &block.after, &block.output]);
                Vec::new()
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
    /// The block's mixture, in place of its dense matrices or beside them.
    pub fn mixture(&self) -> Option<&Mixture> {
        self.experts.as_ref().or(self.parallel_experts.as_ref().map(|experts| &experts.mixture))
    }

    pub(crate) fn of_experts(norm: Norm, mixture: Mixture) -> Self {
        Self {
            norm,
            gate: mixture.gate.matrices()[0].clone(),
            up: mixture.up.matrices()[0].clone(),
            activation: Activation::Silu,
            down: mixture.down.matrices()[0].clone(),
            post_norm: None,
            experts: Some(mixture),
            parallel_experts: None,
        }
    }

    pub(crate) fn list<'a>(&'a self, all: &mut Inventory<'a>) {
        all.add_norms(self.post_norm.iter().chain([&self.norm]));
        match &self.experts {
            Some(mixture) => all.add_mixture(mixture),
            None => all.matrices.extend([&self.gate, &self.up, &self.down]),
        }
        if let Some(ParallelExperts { norm, mixture, result_norms }) = &self.parallel_experts {
            all.add_norms(result_norms.iter().chain([norm]));
            all.add_mixture(mixture);
        }
    }
}
