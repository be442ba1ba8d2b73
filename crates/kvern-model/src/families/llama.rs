//! Llama 1 to 3, and the many models that share its shape, such as SmolLM and Mistral. Mixtral has
//! experts in place of its feed-forward blocks.

use kvern_formats::RopePairing;
use serde_json::{Value, json};

use super::experts::{ExpertShape, names};
use super::loader::{Extras, FEED_FORWARD_NORM, Loader};
use super::rope::{self, Rotation};
use super::shape::{Pattern, Shape, require_silu};
use crate::error::Result;
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::{Attention, Layer, Mixer, Model, RopeOptions};

pub(super) const ARCHITECTURE: &str = "llama";

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    let shape = Shape::from_gguf(keys, ExpertShape::from_gguf_if_any(keys)?)?;
    let mut loader = Loader::from_gguf(file, shape)?;
    // The converter reorders query and key rows so that the values of a pair are neighbours.
    let rope = rope::from_gguf(keys, &mut loader.tensors, shape.head_size, RopePairing::Adjacent)?;
    let rotation = loader.rotation(&rope, options)?;
    let window = loader.shape.window(keys, "attention.sliding_window")?;
    loader.finish(ARCHITECTURE, |loader, _| layer(loader, &rotation, window))
}

pub(super) fn from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    // transformers' Llama has no window, whatever the file says.
    any_from_hf(folder, &without_layer_types(config.with_field("sliding_window", 0)), None, options)
}

pub(super) fn mistral_from_hf(
    folder: &Folder,
    config: Json,
    options: &RopeOptions,
) -> Result<Model> {
    any_from_hf(folder, &config.with_defaults(mistral_defaults()), None, options)
}

pub(super) fn mistral_defaults() -> Value {
    json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096})
}

pub(super) fn mixtral_from_hf(
    folder: &Folder,
    config: Json,
    options: &RopeOptions,
) -> Result<Model> {
    let config = config.with_defaults(json!({
        "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2,
    }));
    let experts = ExpertShape::from_hf(&config, "intermediate_size", &names::MIXTRAL)?;
    any_from_hf(folder, &without_layer_types(config), Some(experts), options)
}

/// In transformers, only Mistral lets that setting give some layers a window and not others.
fn without_layer_types(config: Json) -> Json {
    config.with_field("layer_types", Value::Null)
}

fn any_from_hf(
    folder: &Folder,
    config: &Json,
    experts: Option<ExpertShape>,
    options: &RopeOptions,
) -> Result<Model> {
    require_silu(config)?;
    let shape = Shape::from_hf(config, experts)?;
    let rope = rope::from_hf(config, shape.head_size, 1.0)?;
    let mut loader = Loader::from_hf(folder, config, shape)?;
    let rotation = loader.rotation(&rope, options)?;
    let window = loader.shape.window(config, "sliding_window")?;
    let pattern = Pattern::listed_in_hf(config, &shape, "sliding_attention")?;
    loader.finish(ARCHITECTURE, |loader, index| {
        let is_full = pattern.as_ref().is_some_and(|pattern| pattern.is_full(index));
        layer(loader, &rotation, window.filter(|_| !is_full))
    })
}

pub(super) fn layer(
    loader: &mut Loader,
    rotation: &Rotation,
    window: Option<usize>,
) -> Result<Layer> {
    let attention = Attention { window, ..loader.attention(rotation, Extras::default())? };
    let feed_forward = loader.feed_forward(FEED_FORWARD_NORM)?;
    Ok(Layer::new(Mixer::Attention(attention), feed_forward))
}
