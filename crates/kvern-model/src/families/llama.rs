//! Llama 1 to 3, and the many models that share its shape, such as SmolLM and Mistral's GGUFs.

use kvern_formats::{Rope, RopePairing};

use super::rope;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::tensors::Tensors;
use crate::{Attention, FeedForward, Layer, Model};

pub(super) const ARCHITECTURE: &str = "llama";

struct Shape {
    layers: usize,
    width: usize,
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    vocab_size: usize,
    trained_context: usize,
    epsilon: f32,
    /// `None` for the usual `1 / sqrt(head_size)`.
    attention_scale: Option<f64>,
    tied_output: bool,
    rope: Rope,
}

/// Tensor names. Those in a layer are `{layer}.{index}.{name}.weight`.
struct Names {
    embedding: &'static str,
    output_norm: &'static str,
    output: &'static str,
    layer: &'static str,
    /// Norm, query, key, value, output.
    attention: [&'static str; 5],
    /// Norm, gate, up, down.
    feed_forward: [&'static str; 4],
}

const GGUF: Names = Names {
    embedding: "token_embd.weight",
    output_norm: "output_norm.weight",
    output: "output.weight",
    layer: "blk",
    attention: ["attn_norm", "attn_q", "attn_k", "attn_v", "attn_output"],
    feed_forward: ["ffn_norm", "ffn_gate", "ffn_up", "ffn_down"],
};

const HF: Names = Names {
    embedding: "model.embed_tokens.weight",
    output_norm: "model.norm.weight",
    output: "lm_head.weight",
    layer: "model.layers",
    attention: [
        "input_layernorm",
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "self_attn.o_proj",
    ],
    feed_forward: ["post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"],
};

pub(super) fn from_gguf(file: &Gguf) -> Result<Model> {
    let keys = file.metadata().section(ARCHITECTURE);
    for key in ["expert_count", "attention.clamp_kqv", "attention.max_alibi_bias"] {
        keys.refuse_unless(key, 0.0)?;
    }
    keys.refuse_flag_unless("attention.causal", true)?;
    let trained_context = keys.required_size("context_length")?;
    if keys
        .integer("attention.sliding_window")?
        .is_some_and(|window| window < trained_context as u64)
    {
        keys.refuse_unless("attention.sliding_window", 0.0)?;
    }

    let width = keys.required_size("embedding_length")?;
    let heads = keys.required_size("attention.head_count")?;
    let head_size = keys.size("attention.key_length")?.unwrap_or(width / heads);
    keys.refuse_unless("attention.value_length", head_size as f64)?;
    let mut tensors = file.tensors()?;
    let shape = Shape {
        layers: keys.required_size("block_count")?,
        width,
        hidden: keys.required_size("feed_forward_length")?,
        heads,
        kv_heads: kv_heads(&keys, "attention.head_count_kv", heads)?,
        head_size,
        vocab_size: tensors.rows(GGUF.embedding)?,
        trained_context,
        epsilon: keys.required_positive("attention.layer_norm_rms_epsilon")? as f32,
        attention_scale: keys.positive("attention.scale")?,
        tied_output: !tensors.contains(GGUF.output),
        // The converter reorders query and key rows so that the values of a pair are neighbours.
        rope: rope::from_gguf(&keys, &mut tensors, head_size, RopePairing::Adjacent)?,
    };
    assemble(file.name()?, &shape, &GGUF, tensors)
}

pub(super) fn from_hf(folder: &Folder, config: &Json) -> Result<Model> {
    config.refuse_flag_unless("attention_bias", false)?;
    config.refuse_flag_unless("mlp_bias", false)?;
    match config.text("hidden_act")? {
        None | Some("silu" | "swish") => {}
        Some(other) => return Err(config.unsupported("hidden_act", other, "silu")),
    }

    let width = config.required_size("hidden_size")?;
    let heads = config.required_size("num_attention_heads")?;
    let head_size = config.size("head_dim")?.unwrap_or(width / heads);
    // The defaults are those of transformers' LlamaConfig.
    let shape = Shape {
        layers: config.required_size("num_hidden_layers")?,
        width,
        hidden: config.required_size("intermediate_size")?,
        heads,
        kv_heads: kv_heads(config, "num_key_value_heads", heads)?,
        head_size,
        vocab_size: config.required_size("vocab_size")?,
        trained_context: config.size("max_position_embeddings")?.unwrap_or(2048),
        epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        attention_scale: None,
        tied_output: config.flag("tie_word_embeddings")?.unwrap_or(false),
        rope: rope::from_hf(config, head_size)?,
    };

    let mut tensors = folder.tensors()?;
    let mut names = HF;
    tensors.discard(|name| name.ends_with(".rotary_emb.inv_freq"));
    // A tied matrix may be saved under either of its names, or both.
    if shape.tied_output && tensors.contains(HF.embedding) {
        tensors.discard(|name| name == HF.output);
    } else if shape.tied_output && tensors.contains(HF.output) {
        names.embedding = HF.output;
    }
    assemble(folder.name(), &shape, &names, tensors)
}

fn kv_heads(settings: &impl Settings, key: &str, heads: usize) -> Result<usize> {
    match settings.size(key)?.unwrap_or(heads) {
        kv_heads if heads.is_multiple_of(kv_heads) => Ok(kv_heads),
        kv_heads => {
            Err(settings.bad_value(key, kv_heads, format!("a divisor of the {heads} query heads")))
        }
    }
}

fn assemble(name: String, shape: &Shape, names: &Names, mut tensors: Tensors) -> Result<Model> {
    let &Shape { width, vocab_size, trained_context, tied_output, .. } = shape;
    let embedding = tensors.matrix(names.embedding, vocab_size, width)?;
    let model = Model {
        name,
        architecture: ARCHITECTURE.to_owned(),
        width,
        vocab_size,
        trained_context,
        layers: (0..shape.layers)
            .map(|index| layer(index, shape, names, &mut tensors))
            .collect::<Result<_>>()?,
        output_norm: tensors.norm(names.output_norm, width, shape.epsilon)?,
        output: if tied_output {
            embedding.clone()
        } else {
            tensors.matrix(names.output, vocab_size, width)?
        },
        embedding,
        tied_output,
    };
    tensors.finish(ARCHITECTURE)?;
    Ok(model)
}

fn layer(index: usize, shape: &Shape, names: &Names, tensors: &mut Tensors) -> Result<Layer> {
    let &Shape { width, hidden, heads, kv_heads, head_size, epsilon, .. } = shape;
    let in_layer = |name| format!("{}.{index}.{name}.weight", names.layer);

    let [norm, query, key, value, output] = names.attention.map(in_layer);
    let attention = Attention {
        norm: tensors.norm(&norm, width, epsilon)?,
        query: tensors.matrix(&query, heads * head_size, width)?,
        key: tensors.matrix(&key, kv_heads * head_size, width)?,
        value: tensors.matrix(&value, kv_heads * head_size, width)?,
        output: tensors.matrix(&output, width, heads * head_size)?,
        heads,
        kv_heads,
        head_size,
        scale: shape.attention_scale.unwrap_or((head_size as f64).sqrt().recip()) as f32,
        rope: shape.rope.clone(),
    };
    let [norm, gate, up, down] = names.feed_forward.map(in_layer);
    let feed_forward = FeedForward {
        norm: tensors.norm(&norm, width, epsilon)?,
        gate: tensors.matrix(&gate, hidden, width)?,
        up: tensors.matrix(&up, hidden, width)?,
        down: tensors.matrix(&down, width, hidden)?,
    };
    Ok(Layer { attention, feed_forward })
}
