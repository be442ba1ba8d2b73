//! The tensors and blocks that families have in common, under the names of either format.

use std::ops::Range;
use std::sync::Arc;

use kvern_formats::{Activation, Matrix, Norm};

use super::rope::{RopeSettings, Rotation};
use super::shape::Shape;
use crate::error::{Error, Result};
use crate::gguf::Gguf;
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::tensors::Tensors;
use crate::{Attention, FeedForward, Layer, Linear, Model, RopeOptions};

/// A tensor's name in GGUF and in safetensors, without its layer or `.weight`.
pub(super) type Name = [&'static str; 2];

pub(super) const MIXER_NORM: Name = ["attn_norm", "input_layernorm"];
pub(super) const FEED_FORWARD_NORM: Name = ["ffn_norm", "post_attention_layernorm"];
pub(super) const POST_ATTENTION_NORM: Name = ["post_attention_norm", "post_attention_layernorm"];
pub(super) const ATTENTION_OUTPUT: Name = ["attn_output", "self_attn.o_proj"];
pub(super) const QUERY: Name = ["attn_q", "self_attn.q_proj"];
const KEY: Name = ["attn_k", "self_attn.k_proj"];
const VALUE: Name = ["attn_v", "self_attn.v_proj"];
/// The rows of the three above, in that order.
const FUSED_QKV: Name = ["attn_qkv", "self_attn.qkv_proj"];
pub(super) const QUERY_NORM: Name = ["attn_q_norm", "self_attn.q_norm"];
pub(super) const ATTENTION_GATE: Name = ["attn_gate", "self_attn.gate_proj"];
/// Around the feed-forward block, in a family that has norms after its blocks too.
pub(super) const PRE_FEED_FORWARD_NORM: Name = ["ffn_norm", "pre_feedforward_layernorm"];
pub(super) const POST_FEED_FORWARD_NORM: Name = ["post_ffw_norm", "post_feedforward_layernorm"];
const EMBEDDING: Name = ["token_embd", "model.embed_tokens"];
const OUTPUT: Name = ["output", "lm_head"];
const CLASSIFIER: Name = ["cls.output", "score"];

/// What a family adds to Llama's attention.
#[derive(Clone, Copy, Default)]
pub(super) struct Extras {
    pub biases: bool,
    pub head_norms: bool,
    pub gate: bool,
    /// The values have no matrix of their own.
    pub values_are_keys: bool,
}

/// A norm whose results are `factor` times as large.
pub(super) fn scaled(norm: &Norm, factor: f64) -> Norm {
    let weights = norm.weight.iter().map(|&weight| (f64::from(weight) * factor) as f32);
    Norm::new(weights.collect::<Arc<[f32]>>(), norm.epsilon)
}

/// Puts the square of YaRN's magnitude into the weights that a queries' norm has for what turns.
pub(super) fn sharpen(norm: &mut Norm, rotation: &Rotation) {
    let weights = Arc::make_mut(&mut norm.weight).iter_mut().take(2 * rotation.rope.pairs());
    weights.for_each(|weight| *weight *= rotation.magnitude.powi(2) as f32);
}

pub(super) struct Loader {
    pub shape: Shape,
    pub tensors: Tensors,
    /// Added to each norm's weights, for the files that store them less 1.
    pub norm_offset: f32,
    /// For a family with no norms on its blocks' inputs or its output, the one that stands in for them.
    pub neutral_norm: Option<Norm>,
    pub is_gguf: bool,
    /// Whether the tensors may include an MTP block.
    pub has_mtp: bool,
    /// The usual name of a tensor, and the one that this family has in its place.
    pub own_names: &'static [[&'static str; 2]],
    name: String,
    pub vocab_size: usize,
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
            neutral_norm: None,
            name: file.name()?,
            is_gguf: true,
            has_mtp: false,
            own_names: &[],
            // A file with only an MTP block may lack it. For any other, `finish` says that it is missing.
            vocab_size: tensors.rows("token_embd.weight").unwrap_or(0),
            tied_output: !tensors.contains("output.weight"),
            prefix: String::new(),
            tensors,
        })
    }

    pub fn from_hf(folder: &Folder, config: &Json, shape: Shape) -> Result<Self> {
        let vocab_size = config.required_size("vocab_size")?;
        let mut tied_output = config.flag("tie_word_embeddings")?.unwrap_or(false);
        let mut tensors = folder.tensors()?;
        tensors.discard(|name| name.ends_with(".rotary_emb.inv_freq"));
        // A model that also sees images keeps its text part under one of these.
        tensors.rename("model.language_model.", "model.")?;
        tensors.rename("language_model.", "")?;
        // An embedding model or a classifier is saved without the output of a language model.
        let is_bare = tensors.contains("embed_tokens.weight");
        if is_bare {
            tensors.rename("", "model.")?;
        }
        tied_output |= is_bare || tensors.contains("score.weight");
        // A tied matrix may be saved under either of its names, or both. Where the two differ,
        // transformers does not tie them, whatever the setting says.
        let names @ [embedding, output] = ["model.embed_tokens.weight", "lm_head.weight"];
        if tied_output && !tensors.contains(embedding) {
            tensors.rename(output, embedding)?;
        } else if tied_output && tensors.are_equal(names) {
            tensors.discard(|name| name == output);
        }
        tied_output &= !tensors.contains(output);
        let (name, prefix) = (folder.name(), String::new());
        Ok(Self {
            shape,
            tensors,
            norm_offset: 0.0,
            neutral_norm: None,
            name,
            is_gguf: false,
            has_mtp: false,
            own_names: &[],
            vocab_size,
            tied_output,
            prefix,
        })
    }

    /// A loader with the same settings, for some of the tensors.
    pub fn split_off(&mut self, is_wanted: impl Fn(&str) -> bool) -> Self {
        Self {
            tensors: self.tensors.split_off(is_wanted),
            neutral_norm: self.neutral_norm.clone(),
            name: self.name.clone(),
            prefix: String::new(),
            ..*self
        }
    }

    /// Sets what precedes the names of the tensors that are asked for next.
    pub fn enter(&mut self, prefix: &str) {
        prefix.clone_into(&mut self.prefix);
    }

    /// Drops the parts of a model that see and hear.
    pub fn discard_other_senses(&mut self) {
        const PARTS: [&str; 7] = [
            "vision_tower.",
            "vision_adapter.",
            "vision_projection.",
            "multi_modal_projector.",
            "embed_vision.",
            "audio_tower.",
            "embed_audio.",
        ];
        self.tensors.discard(|name| PARTS.iter().any(|part| name.contains(part)));
    }

    /// Applies the caller's options to the file's RoPE. The model's context follows the scaling.
    pub fn rotation(&mut self, stated: &RopeSettings, options: &RopeOptions) -> Result<Rotation> {
        let stated_context = self.shape.trained_context;
        let chosen = stated.overridden(options);
        self.shape.trained_context = chosen.context(stated, stated_context);
        chosen.rotation(self.tensors.path(), stated_context)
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
        let output_norm = self.input_norm(["output_norm", "model.norm"])?;
        let output = if self.tied_output {
            embedding.clone()
        } else {
            self.matrix(OUTPUT, vocab_size, width)?
        };
        let classifier = self.classifier()?;
        self.tensors.finish(architecture)?;
        Ok(Model {
            name: self.name,
            architecture: architecture.to_owned(),
            width,
            vocab_size,
            trained_context,
            embedding,
            embedding_scale: 1.0,
            embedding_norm: None,
            layer_embedding: None,
            layers,
            output_norm,
            output,
            tied_output: self.tied_output,
            logit_cap: None,
            output_gate: None,
            logit_scale: 1.0,
            classifier,
            mtp: None,
        })
    }

    fn classifier(&mut self) -> Result<Option<Matrix>> {
        if !self.contains(CLASSIFIER, ".weight") {
            return Ok(None);
        }
        let labels = self.tensors.rows(&self.full_name(CLASSIFIER, ".weight"))?;
        if labels > 2 {
            let what = format!("a classifier with {labels} labels");
            return Err(Error::unsupported(self.tensors.path(), what, "a reranker, with 1 or 2"));
        }
        self.matrix(CLASSIFIER, labels, self.shape.width).map(Some)
    }

    /// The first of two things for GGUF, and the second for safetensors.
    pub fn choose<T>(&self, [gguf, hf]: [T; 2]) -> T {
        if self.is_gguf { gguf } else { hf }
    }

    /// The whole name of a tensor of the layer in hand.
    pub fn in_layer(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// The same, from its names in both formats.
    pub fn full_name(&self, name: Name, suffix: &str) -> String {
        let usual = self.choose(name);
        let own = self.own_names.iter().find(|[replaced, _]| *replaced == usual);
        self.in_layer(own.map_or(usual, |[_, own]| own)) + suffix
    }

    /// Whether the layer in hand has a matrix for its values.
    pub fn has_values(&self) -> bool {
        self.contains(VALUE, ".weight") || self.contains(FUSED_QKV, ".weight")
    }

    pub fn contains(&self, name: Name, suffix: &str) -> bool {
        self.tensors.contains(&self.full_name(name, suffix))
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

    /// The norm through which a block, or the output, reads the residual stream.
    pub fn input_norm(&mut self, name: Name) -> Result<Norm> {
        self.neutral_norm.clone().map_or_else(|| self.norm(name, self.shape.width), Ok)
    }

    /// Where the layer has two matrices of `cols` columns as one, parts them. Each has so many rows.
    pub fn split(&mut self, joined: &str, parts: [(Name, usize); 2], cols: usize) -> Result<()> {
        let parts = parts.map(|(name, rows)| (self.full_name(name, ".weight"), rows));
        self.tensors.split(&(self.in_layer(joined) + ".weight"), parts, cols)
    }

    /// A norm with one weight for all its values, which no file stores.
    pub fn uniform_norm(&self, weight: f64, len: usize) -> Norm {
        Norm::new(vec![weight as f32; len], self.shape.epsilon)
    }

    /// The `[taps, channels]` of a convolution, which files store by channel.
    pub fn convolution(&mut self, name: Name, channels: usize, taps: usize) -> Result<Arc<[f32]>> {
        let stored_shape = self.choose([vec![channels, taps], vec![channels, 1, taps]]);
        let by_channel = self.values(name, ".weight", &stored_shape)?;
        Ok((0..taps).flat_map(|tap| by_channel.iter().skip(tap).step_by(taps).copied()).collect())
    }

    pub fn attention(&mut self, rotation: &Rotation, extras: Extras) -> Result<Attention> {
        let Shape { width, heads, kv_heads, head_size, scale, .. } = self.shape;
        let norm = self.input_norm(MIXER_NORM)?;
        let mut head_norms = None;
        if extras.head_norms {
            let query = self.norm(QUERY_NORM, head_size)?;
            head_norms = Some([query, self.norm(["attn_k_norm", "self_attn.k_norm"], head_size)?]);
        }
        let [query, key, value] = self.query_key_value(extras)?;

        // YaRN multiplies the turned values of queries and of keys by its magnitude. A score is the
        // same if the square of that goes into the scale, or, where only a part of each head turns,
        // into the weights that the queries' norm has for that part.
        let mut scale = scale.unwrap_or((head_size as f64).sqrt().recip());
        let sharpening = rotation.magnitude.powi(2);
        let turned = 2 * rotation.rope.pairs();
        if turned == head_size {
            scale *= sharpening;
        } else if sharpening != 1.0 {
            let Some([norm, _]) = &mut head_norms else {
                let what = "an attention factor in RoPE, as YaRN has, on a part of each head";
                return Err(Error::unsupported(self.tensors.path(), what, "linear scaling"));
            };
            sharpen(norm, rotation);
        }
        Ok(Attention {
            norm,
            query,
            key,
            value,
            head_norms,
            is_gated: extras.gate,
            output: self.matrix(ATTENTION_OUTPUT, width, heads * head_size)?,
            output_bias: None,
            learned_logits: None,
            post_norm: None,
            heads,
            kv_heads,
            head_size,
            scale: scale as f32,
            rope: rotation.rope.clone(),
            window: None,
            gate: None,
            value_norm: None,
            values_are_keys: extras.values_are_keys,
            temperature: None,
            cache_of_layer: None,
            prefers_exact_cache: false,
            indexer: None,
        })
    }

    /// The three projections of attention, whose weights and biases may each be fused or not.
    fn query_key_value(&mut self, extras: Extras) -> Result<[Linear; 3]> {
        let Shape { width, heads, kv_heads, head_size, .. } = self.shape;
        let query_rows = heads * head_size * if extras.gate { 2 } else { 1 };
        let key_rows = kv_heads * head_size;
        let all_rows = query_rows + 2 * key_rows;
        let is_fused = self.contains(FUSED_QKV, ".weight");
        let fused = is_fused.then(|| self.matrix(FUSED_QKV, all_rows, width)).transpose()?;
        let is_bias_fused = extras.biases && self.contains(FUSED_QKV, ".bias");
        let fused_bias =
            is_bias_fused.then(|| self.values(FUSED_QKV, ".bias", &[all_rows])).transpose()?;

        let mut part = |name, rows: Range<usize>| {
            let matrix = match &fused {
                Some(fused) => fused.slice(rows.clone()).expect("the shape was checked"),
                None => self.matrix(name, rows.len(), width)?,
            };
            let bias = match &fused_bias {
                Some(fused) => Some(fused[rows].into()),
                None => {
                    extras.biases.then(|| self.values(name, ".bias", &[rows.len()])).transpose()?
                }
            };
            Ok(Linear { matrix, bias })
        };
        let query = part(QUERY, 0..query_rows)?;
        let key = part(KEY, query_rows..query_rows + key_rows)?;
        let value = match extras.values_are_keys {
            true => key.clone(),
            false => part(VALUE, query_rows + key_rows..all_rows)?,
        };
        Ok([query, key, value])
    }

    /// A dense block with SiLU, or a mixture of such experts if the shape has any.
    pub fn feed_forward(&mut self, norm: Name) -> Result<FeedForward> {
        let Shape { width, hidden, experts, .. } = self.shape;
        let norm = self.input_norm(norm)?;
        if let Some(experts) = experts {
            return Ok(FeedForward::of_experts(norm, self.mixture(experts)?));
        }
        Ok(FeedForward {
            norm,
            gate: self.matrix(["ffn_gate", "mlp.gate_proj"], hidden, width)?,
            up: self.matrix(["ffn_up", "mlp.up_proj"], hidden, width)?,
            activation: Activation::Silu,
            down: self.matrix(["ffn_down", "mlp.down_proj"], width, hidden)?,
            post_norm: None,
            experts: None,
            parallel_experts: None,
        })
    }
}
