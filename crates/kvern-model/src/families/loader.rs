//! The tensors and blocks that families have in common, under the names of either format.

use std::sync::Arc;

use kvern_formats::{Activation, Matrix, Norm, Rope};

use super::shape::Shape;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::tensors::Tensors;
use crate::{Attention, FeedForward, Layer, Linear, Model};

/// A tensor's name in GGUF and in safetensors, without its layer or `.weight`.
pub(super) type Name = [&'static str; 2];

pub(super) const MIXER_NORM: Name = ["attn_norm", "input_layernorm"];
pub(super) const FEED_FORWARD_NORM: Name = ["ffn_norm", "post_attention_layernorm"];
pub(super) const POST_ATTENTION_NORM: Name = ["post_attention_norm", "post_attention_layernorm"];
const EMBEDDING: Name = ["token_embd", "model.embed_tokens"];
const OUTPUT: Name = ["output", "lm_head"];

/// What a family adds to Llama's attention.
#[derive(Clone, Copy, Default)]
pub(super) struct Extras {
    pub biases: bool,
    pub head_norms: bool,
    pub gate: bool,
}

pub(super) struct Loader {
    pub shape: Shape,
    pub tensors: Tensors,
    /// Added to each norm's weights, for the files that store them less 1.
    pub norm_offset: f32,
    name: String,
    is_gguf: bool,
    vocab_size: usize,
    tied_output: bool,
    /// What precedes a name: that of the layer in hand, or nothing.
    prefix: String,
}

impl Loader {
    pub fn from_gguf(file: &Gguf, shape: Shape) -> Result<Self> {
        let tensors = file.tensors()?;
        Ok(Self {
            shape,
            norm_offset: 0.0,
            name: file.name()?,
            is_gguf: true,
            vocab_size: tensors.rows("token_embd.weight")?,
            tied_output: !tensors.contains("output.weight"),
            prefix: String::new(),
            tensors,
        })
    }

    pub fn from_hf(folder: &Folder, config: &Json, shape: Shape) -> Result<Self> {
        let vocab_size = config.required_size("vocab_size")?;
        let tied_output = config.flag("tie_word_embeddings")?.unwrap_or(false);
        let mut tensors = folder.tensors()?;
        tensors.discard(|name| name.ends_with(".rotary_emb.inv_freq"));
        // A model that also sees images keeps its text part under one of these.
        tensors.rename("model.language_model.", "model.")?;
        tensors.rename("language_model.", "")?;
        // A tied matrix may be saved under either of its names, or both.
        if tied_output && tensors.contains("model.embed_tokens.weight") {
            tensors.discard(|name| name == "lm_head.weight");
        } else if tied_output {
            tensors.rename("lm_head.weight", "model.embed_tokens.weight")?;
        }
        let (name, prefix) = (folder.name(), String::new());
        Ok(Self {
            shape,
            tensors,
            norm_offset: 0.0,
            name,
            is_gguf: false,
            vocab_size,
            tied_output,
            prefix,
        })
    }

    /// Takes each layer from `layer`, and then what lies around them. Nothing may be left over.
    pub fn finish(
        mut self,
        architecture: &str,
        mut layer: impl FnMut(&mut Self, usize) -> Result<Layer>,
    ) -> Result<Model> {
        let (Shape { width, trained_context, .. }, vocab_size) = (self.shape, self.vocab_size);
        let embedding = self.matrix(EMBEDDING, vocab_size, width)?;
        let mut layers = Vec::new();
        for index in 0..self.shape.layers {
            self.prefix = format!("{}.{index}.", self.choose(["blk", "model.layers"]));
            layers.push(layer(&mut self, index)?);
        }
        self.prefix.clear();
        let output_norm = self.norm(["output_norm", "model.norm"], width)?;
        let output = if self.tied_output {
            embedding.clone()
        } else {
            self.matrix(OUTPUT, vocab_size, width)?
        };
        self.tensors.finish(architecture)?;
        Ok(Model {
            name: self.name,
            architecture: architecture.to_owned(),
            width,
            vocab_size,
            trained_context,
            embedding,
            embedding_scale: 1.0,
            layers,
            output_norm,
            output,
            tied_output: self.tied_output,
        })
    }

    /// The first of two things for GGUF, and the second for safetensors.
    pub fn choose<T>(&self, [gguf, hf]: [T; 2]) -> T {
        if self.is_gguf { gguf } else { hf }
    }

    /// The whole name of a tensor of the layer in hand.
    pub fn full_name(&self, name: Name, suffix: &str) -> String {
        format!("{}{}{suffix}", self.prefix, self.choose(name))
    }

    pub fn matrix(&mut self, name: Name, rows: usize, cols: usize) -> Result<Matrix> {
        self.tensors.matrix(&self.full_name(name, ".weight"), rows, cols)
    }

    pub fn values(&mut self, name: Name, suffix: &str, shape: &[usize]) -> Result<Arc<[f32]>> {
        Ok(self.tensors.values(&self.full_name(name, suffix), shape)?.into())
    }

    /// A matrix over the residual stream, with its bias if it should have one.
    pub fn linear(&mut self, name: Name, rows: usize, has_bias: bool) -> Result<Linear> {
        let matrix = self.matrix(name, rows, self.shape.width)?;
        let bias = has_bias.then(|| self.values(name, ".bias", &[rows])).transpose()?;
        Ok(Linear { matrix, bias })
    }

    pub fn norm(&mut self, name: Name, len: usize) -> Result<Norm> {
        let stored = self.values(name, ".weight", &[len])?;
        let weight: Arc<[f32]> = stored.iter().map(|value| value + self.norm_offset).collect();
        Ok(Norm::new(weight, self.shape.epsilon))
    }

    pub fn attention(&mut self, rope: &Rope, extras: Extras) -> Result<Attention> {
        let Shape { width, heads, kv_heads, head_size, scale, .. } = self.shape;
        let query_rows = heads * head_size * if extras.gate { 2 } else { 1 };
        let norm = self.norm(MIXER_NORM, width)?;
        let head_norms = extras.head_norms.then(|| {
            let query = self.norm(["attn_q_norm", "self_attn.q_norm"], head_size)?;
            Ok([query, self.norm(["attn_k_norm", "self_attn.k_norm"], head_size)?])
        });
        Ok(Attention {
            norm,
            query: self.linear(["attn_q", "self_attn.q_proj"], query_rows, extras.biases)?,
            key: self.linear(
                ["attn_k", "self_attn.k_proj"],
                kv_heads * head_size,
                extras.biases,
            )?,
            value: self.linear(
                ["attn_v", "self_attn.v_proj"],
                kv_heads * head_size,
                extras.biases,
            )?,
            head_norms: head_norms.transpose()?,
            is_gated: extras.gate,
            output: self.matrix(["attn_output", "self_attn.o_proj"], width, heads * head_size)?,
            output_bias: None,
            learned_logits: None,
            post_norm: None,
            heads,
            kv_heads,
            head_size,
            scale: scale.unwrap_or((head_size as f64).sqrt().recip()) as f32,
            rope: rope.clone(),
            window: None,
        })
    }

    pub fn feed_forward(&mut self, norm: Name) -> Result<FeedForward> {
        let Shape { width, hidden, .. } = self.shape;
        Ok(FeedForward {
            norm: self.norm(norm, width)?,
            gate: self.matrix(["ffn_gate", "mlp.gate_proj"], hidden, width)?,
            up: self.matrix(["ffn_up", "mlp.up_proj"], hidden, width)?,
            activation: Activation::Silu,
            down: self.matrix(["ffn_down", "mlp.down_proj"], width, hidden)?,
            post_norm: None,
            experts: None,
        })
    }
}
