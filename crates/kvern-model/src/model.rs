//! The description of a network: its weights, and the numbers that the forward pass needs.

use std::sync::Arc;

use kvern_formats::{Matrix, Mixture, Norm};

use crate::{FeedForward, LayerEmbedding, LayerInput, Mixer, MtpBlock, NgramBlock, StreamGate};

/// A decoder-only network. Matrices are `[output features, input features]`, and every shape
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
    /// The longest context that the model was trained for, or that its RoPE scaling reaches, in
    /// tokens.
    pub trained_context: usize,
    /// `[vocab_size, width]`
    pub embedding: Matrix,
    /// The factor on each token's embedding.
    pub embedding_scale: f32,
    /// Applied to each token's embedding, after the factor.
    pub embedding_norm: Option<Norm>,
    /// What the layers' [`Layer::input`] blocks read.
    pub layer_embedding: Option<LayerEmbedding>,
    /// The layers, in order. There is at least one.
    pub layers: Vec<Layer>,
    /// Applied after the last layer.
    pub output_norm: Norm,
    /// `[vocab_size, width]`
    pub output: Matrix,
    /// Whether `output` is a clone of `embedding`, so that a device needs only one of them.
    pub tied_output: bool,
    /// Turns each logit into `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    /// Where there are several residual streams, what joins them after the last layer. They start as
    /// copies of the embedding, and the norms on blocks' inputs and on the output change nothing.
    #[doc(hidden)]
    pub output_gate: Option<StreamGate>,
    /// The factor on the logits, which the weights of [`Self::output_norm`] include.
    #[doc(hidden)]
    pub logit_scale: f32,
    /// A reranker's `[labels, width]`: one row for relevance, or one for yes and one for no.
    #[doc(hidden)]
    pub classifier: Option<Matrix>,
    /// A block that only drafts. It has no part in the logits, and is not counted among the weights.
    #[doc(hidden)]
    pub mtp: Option<Arc<MtpBlock>>,
}

/// Two blocks or three, each of which adds its result to the residual stream.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    /// The first block, in which tokens see earlier ones.
    pub mixer: Mixer,
    /// The second block.
    pub feed_forward: FeedForward,
    /// A third, which reads [`Model::layer_embedding`].
    pub input: Option<LayerInput>,
    /// The factor on the whole stream, after the blocks.
    pub scale: f32,
    /// Where there are several residual streams, the gates of the first two blocks.
    #[doc(hidden)]
    pub gates: Option<[StreamGate; 2]>,
    /// What those streams gain before the first block.
    #[doc(hidden)]
    pub ngrams: Option<NgramBlock>,
}

impl Layer {
    pub(crate) fn new(mixer: Mixer, feed_forward: FeedForward) -> Self {
        Self { mixer, feed_forward, input: None, scale: 1.0, gates: None, ngrams: None }
    }
}

/// A list of weights, for counting.
#[derive(Default)]
pub(crate) struct Inventory<'a> {
    pub matrices: Vec<&'a Matrix>,
    pub vectors: Vec<&'a [f32]>,
}

impl<'a> Inventory<'a> {
    pub fn add_norms(&mut self, norms: impl IntoIterator<Item = &'a Norm>) {
        self.vectors.extend(norms.into_iter().map(|norm| &*norm.weight));
    }

    pub fn add_mixture(&mut self, mixture: &'a Mixture) {
        self.matrices.extend(mixture.matrices());
        self.vectors.extend(mixture.biases().map(|bias| &**bias));
        self.vectors.extend(mixture.router.expert_scales.as_deref());
    }
}

impl Model {
    /// The number of weights. A tied output counts once.
    pub fn parameters(&self) -> u64 {
        let Inventory { matrices, vectors } = self.inventory();
        let matrices = matrices.iter().map(|matrix| matrix.rows() as u64 * matrix.cols() as u64);
        matrices.chain(vectors.iter().map(|vector| vector.len() as u64)).sum()
    }

    /// The memory that the weights take. A tied output counts once, and an n-gram table, which is
    /// never loaded, not at all.
    pub fn weight_bytes(&self) -> u64 {
        let Inventory { matrices, vectors } = self.inventory();
        let matrices = matrices.iter().map(|matrix| matrix.data().len() as u64);
        matrices.chain(vectors.iter().map(|&vector| size_of_val(vector) as u64)).sum()
    }

    /// Whether its family has MTP blocks, though it may have been loaded without one.
    #[doc(hidden)]
    pub fn may_have_mtp(&self) -> bool {
        crate::families::has_mtp(&self.architecture)
    }

    /// Every matrix and every vector. A tied output counts once.
    #[doc(hidden)]
    pub fn weights(&self) -> (Vec<&Matrix>, Vec<&[f32]>) {
        let Inventory { matrices, vectors } = self.inventory();
        (matrices, vectors)
    }

    fn inventory(&self) -> Inventory<'_> {
        let mut all = Inventory::default();
        all.matrices.push(&self.embedding);
        all.matrices.extend((!self.tied_output).then_some(&self.output));
        all.add_norms([&self.output_norm]);
        self.output_gate.iter().for_each(|gate| gate.list(&mut all));
        for layer in &self.layers {
            layer.gates.iter().flatten().for_each(|gate| gate.list(&mut all));
            layer.ngrams.iter().for_each(|block| block.list(&mut all));
            layer.mixer.list(&mut all);
            layer.feed_forward.list(&mut all);
            if let Some(block) = &layer.input {
                all.matrices.extend([&block.gate, &block.output]);
                all.add_norms([&block.post_norm]);
            }
        }
        if let Some(embedding) = &self.layer_embedding {
            all.matrices.extend([&embedding.table, &embedding.projection]);
            all.add_norms([&embedding.norm]);
        }
        all
    }
}
