//! The text part of Mistral Small 3 and of Ministral 3. The latter has YaRN, and scales queries by
//! their position once that is past the original context.

use kvern_formats::{RopePairing, Temperature};
use serde_json::json;

use super::experts::ExpertShape;
use super::loader::Loader;
use super::rope::{self, RopeSettings};
use super::shape::{Shape, require_silu};
use super::{llama, text_part};
use crate::error::Result;
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::{Mixer, Model, RopeOptions};

pub(super) const ARCHITECTURE: &str = "mistral3";

struct Design {
    rope: RopeSettings,
    temperature_strength: Option<f64>,
    window: Option<usize>,
}

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    let shape = Shape::from_gguf(keys, ExpertShape::from_gguf_if_any(keys)?)?;
    let mut loader = Loader::from_gguf(file, shape)?;
    // The converter reorders query and key rows, as it does for Llama.
    let pairing = RopePairing::Adjacent;
    let design = Design {
        rope: rope::with_weighted_magnitude(keys, &mut loader.tensors, shape.head_size, pairing)?,
        temperature_strength: keys.positive_unless_zero("attention.temperature_scale")?,
        window: shape.window(keys, "attention.sliding_window")?,
    };
    assemble(loader, &design, options)
}

/// A model that also sees images.
pub(super) fn from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    let text = text_part(&config.with_defaults(json!({"tie_word_embeddings": true})))?;
    match text.text("model_type")? {
        Some("ministral3") => ministral_from_hf(folder, text, options),
        None | Some("mistral") => {
            let text = text.with_defaults(llama::mistral_defaults());
            text_from_hf(folder, &text, None, options)
        }
        Some(other) => Err(text.unsupported("model_type", other, "mistral or ministral3")),
    }
}

pub(super) fn ministral_from_hf(
    folder: &Folder,
    config: Json,
    options: &RopeOptions,
) -> Result<Model> {
    const PARAMETERS: &str = "rope_parameters";
    let config = config.with_defaults(json!({
        "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
    }));
    let parameters = config.object("rope_scaling")?.or(config.object(PARAMETERS)?);
    let parameters = parameters.ok_or_else(|| config.missing(PARAMETERS))?;
    let strength = parameters.positive_unless_zero("llama_4_scaling_beta")?;
    text_from_hf(folder, &config, strength, options)
}

fn text_from_hf(
    folder: &Folder,
    config: &Json,
    temperature_strength: Option<f64>,
    options: &RopeOptions,
) -> Result<Model> {
    require_silu(config)?;
    let shape = Shape::from_hf(config, None)?;
    let design = Design {
        rope: rope::from_hf(config, shape.head_size, 1.0)?,
        temperature_strength,
        window: shape.window(config, "sliding_window")?,
    };
    let mut loader = Loader::from_hf(folder, config, shape)?;
    loader.discard_other_senses();
    assemble(loader, &design, options)
}

fn assemble(mut loader: Loader, design: &Design, options: &RopeOptions) -> Result<Model> {
    let period = design.rope.original_context().unwrap_or(loader.shape.trained_context);
    let temperature =
        design.temperature_strength.map(|strength| Temperature::new(strength as f32, period));
    let rotation = loader.rotation(&design.rope, options)?;
    loader.finish(ARCHITECTURE, |loader, _| {
        let mut layer = llama::layer(loader, &rotation, design.window)?;
        if let Mixer::Attention(block) = &mut layer.mixer {
            block.temperature = temperature;
        }
        Ok(layer)
    })
}
