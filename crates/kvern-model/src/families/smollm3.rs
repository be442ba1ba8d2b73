//! SmolLM3: Llama, in which every fourth layer has no RoPE.

use kvern_formats::RopePairing;
use serde_json::json;

use super::llama;
use super::loader::Loader;
use super::rope::{self, Rotation};
use super::shape::{Pattern, Shape, require_silu};
use crate::error::Result;
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::{Model, RopeOptions};

pub(super) const ARCHITECTURE: &str = "smollm3";
/// GGUF has no key for it.
const USUAL_INTERVAL: usize = 4;

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    let shape = Shape::from_gguf(keys, None)?;
    let mut loader = Loader::from_gguf(file, shape)?;
    // The converter reorders query and key rows, as it does for Llama.
    let rope = rope::from_gguf(keys, &mut loader.tensors, shape.head_size, RopePairing::Adjacent)?;
    let rotation = loader.rotation(&rope, options)?;
    assemble(loader, &rotation, &Pattern::Every(USUAL_INTERVAL))
}

pub(super) fn from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    let config = config.with_defaults(json!({
        "num_key_value_heads": 4, "max_position_embeddings": 32_768, "tie_word_embeddings": true,
        "rope_theta": 2e6, "no_rope_layer_interval": USUAL_INTERVAL,
    }));
    require_silu(&config)?;
    config.refuse_flag_unless("use_sliding_window", false)?;
    let shape = Shape::from_hf(&config, None)?;
    // Despite its name, this list has a 1 for each layer that does have RoPE.
    let pattern = match config.flags("no_rope_layers", shape.layers)? {
        Some(has_rope) => Pattern::Listed(has_rope),
        None => Pattern::Every(config.required_size("no_rope_layer_interval")?),
    };
    let rope = rope::from_hf(&config, shape.head_size, 1.0)?;
    let mut loader = Loader::from_hf(folder, &config, shape)?;
    let rotation = loader.rotation(&rope, options)?;
    assemble(loader, &rotation, &pattern)
}

/// The layers that the pattern calls full are those without RoPE.
fn assemble(loader: Loader, rotation: &Rotation, pattern: &Pattern) -> Result<Model> {
    let none = Rotation::none();
    loader.finish(ARCHITECTURE, |loader, index| {
        llama::layer(loader, if pattern.is_full(index) { &none } else { rotation }, None)
    })
}
