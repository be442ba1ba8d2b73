//! The description of a network: its weights, and the numbers that the forward pass needs.

use kvern_formats::{Matrix, Norm, Rope};

/// A decoder-only transformer. Matrices are `[output features, input features]`, and every shape
/// has been checked. Cloning shares the weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// A name to show people.
    pub name: String,
    /// The family, as GGUF spells it, such as `llama`.
    pub architecture: String,
    /// The size of the residual stream.
    pub width: usize,
    /// The number of logits. Padding can make it larger than the tokenizer's vocabulary.
    pub vocab_size: usize,
    /// The longest context that the model was trained for, in tokens.
    pub trained_context: usize,
    /// `[vocab_size, width]`
    pub embedding: Matrix,
    /// The layers, in order. There is at least one.
    pub layers: Vec<Layer>,
    /// Applied after the last layer.
    pub output_norm: Norm,
    /// `[vocab_size, width]`
    pub output: Matrix,
    /// Whether `output` is a clone of `embedding`, so that a device needs only one of them.
    pub tied_output: bool,
}

/// Two blocks, each of which adds its result to the residual stream.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    /// The first block.
    pub attention: Attention,
    /// The second block.
    pub feed_forward: FeedForward,
}

/// Causal attention with grouped heads and rotary positions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attention {
    /// Applied to the block's input.
    pub norm: Norm,
    /// `[heads * head_size, width]`
    pub query: Matrix,
    /// `[kv_heads * head_size, width]`
    pub key: Matrix,
    /// `[kv_heads * head_size, width]`
    pub value: Matrix,
    /// `[width, heads * head_size]`
    pub output: Matrix,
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
}

/// `down(silu(gate(x)) * up(x))`
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FeedForward {
    /// Applied to the block's input.
    pub norm: Norm,
    /// `[hidden, width]`
    pub gate: Matrix,
    /// `[hidden, width]`
    pub up: Matrix,
    /// `[width, hidden]`
    pub down: Matrix,
}

impl Model {
    /// The number of weights. A tied output counts once.
    pub fn parameters(&self) -> u64 {
        let matrices = self.matrices().map(|matrix| matrix.rows() as u64 * matrix.cols() as u64);
        let norms = self.norms().map(|norm| norm.weight.len() as u64);
        matrices.chain(norms).sum()
    }

    /// The memory that the weights take. A tied output counts once.
    pub fn weight_bytes(&self) -> u64 {
        let matrices = self.matrices().map(|matrix| matrix.data().len() as u64);
        let norms = self.norms().map(|norm| size_of_val(&*norm.weight) as u64);
        matrices.chain(norms).sum()
    }

    fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let in_layers = self.layers.iter().flat_map(|layer| {
            let Attention { query, key, value, output, .. } = &layer.attention;
            let FeedForward { gate, up, down, .. } = &layer.feed_forward;
            [query, key, value, output, gate, up, down]
        });
        in_layers.chain([&self.embedding]).chain((!self.tied_output).then_some(&self.output))
    }

    fn norms(&self) -> impl Iterator<Item = &Norm> {
        let in_layers =
            self.layers.iter().flat_map(|layer| [&layer.attention.norm, &layer.feed_forward.norm]);
        in_layers.chain([&self.output_norm])
    }
}
