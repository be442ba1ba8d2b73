//! Qwen2 and Qwen2.5, which add biases to Llama's queries, keys and values, and Qwen3, which
//! normalises each head of the queries and keys instead, and may have experts.

use kvern_formats::RopePairing;
use serde_json::json;

use super::experts::{ExpertShape, names};
use super::loader::{Extras, FEED_FORWARD_NORM, Loader};
use super::rope::{self, RopeSettings};
use super::shape::{Shape, require_silu};
use crate::error::Result;
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::{Layer, Mixer, Model, RopeOptions};

pub(super) const QWEN2: &str = "qwen2";
pub(super) const QWEN3: &str = "qwen3";
pub(super) const QWEN3_MIXTURE: &str = "qwen3moe";

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    let architecture = keys.prefix();
    let experts = (architecture == QWEN3_MIXTURE).then(|| ExpertShape::from_gguf(keys));
    let shape = Shape::from_gguf(keys, experts.transpose()?)?;
    if shape.window(keys, "attention.sliding_window")?.is_some() {
        keys.refuse_unless("attention.sliding_window", 0.0)?;
    }
    let mut loader = Loader::from_gguf(file, shape)?;
    let rope = rope::from_gguf(keys, &mut loader.tensors, shape.head_size, RopePairing::Halves)?;
    assemble(loader, architecture, &rope, options)
}

pub(super) fn qwen2_from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    from_hf(folder, config, QWEN2, None, options)
}

pub(super) fn qwen3_from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    from_hf(folder, config.with_defaults(json!({"head_dim": 128})), QWEN3, None, options)
}

pub(super) fn mixture_from_hf(
    folder: &Folder,
    config: Json,
    options: &RopeOptions,
) -> Result<Model> {
    // Every released model sets `norm_topk_prob`, and transformers' default for it is refused.
    let config = config.with_defaults(json!({
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": false,
    }));
    let experts = ExpertShape::from_hf(&config, "moe_intermediate_size", &names::QWEN)?;
    from_hf(folder, config, QWEN3_MIXTURE, Some(experts), options)
}

fn from_hf(
    folder: &Folder,
    config: Json,
    architecture: &str,
    experts: Option<ExpertShape>,
    options: &RopeOptions,
) -> Result<Model> {
    let config = config.with_defaults(json!({"max_position_embeddings": 32_768}));
    require_silu(&config)?;
    config.refuse_flag_unless("use_sliding_window", false)?;
    let shape = Shape::from_hf(&config, experts)?;
    let rope = rope::from_hf(&config, shape.head_size, 1.0)?;
    assemble(Loader::from_hf(folder, &config, shape)?, architecture, &rope, options)
}

fn assemble(
    mut loader: Loader,
    architecture: &str,
    rope: &RopeSettings,
    options: &RopeOptions,
) -> Result<Model> {
    let rotation = loader.rotation(rope, options)?;
    let is_qwen2 = architecture == QWEN2;
    let extras = Extras { biases: is_qwen2, head_norms: !is_qwen2, ..Extras::default() };
    loader.finish(architecture, |loader, _| {
        let mixer = Mixer::Attention(loader.attention(&rotation, extras)?);
        Ok(Layer::new(mixer, loader.feed_forward(FEED_FORWARD_NORM)?))
    })
}
