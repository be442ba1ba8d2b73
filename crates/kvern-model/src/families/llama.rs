//! Llama 1 to 3, and the many models that share its shape, such as SmolLM and Mistral.

use kvern_formats::{Rope, RopePairing};
use serde_json::json;

use super::loader::{Extras, FEED_FORWARD_NORM, Loader};
use super::rope;
use super::shape::{Shape, require_silu};
use crate::error::Result;
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::{Attention, Layer, Mixer, Model};

pub(super) const ARCHITECTURE: &str = "llama";

pub(super) fn from_gguf(file: &Gguf, keys: &Section) -> Result<Model> {
    let shape = Shape::from_gguf(keys)?;
    let mut loader = Loader::from_gguf(file, shape)?;
    // The converter reorders query and key rows so that the values of a pair are neighbours.
    let rope = rope::from_gguf(keys, &mut loader.tensors, shape.head_size, RopePairing::Adjacent)?;
    assemble(loader, &rope, shape.window(keys, "attention.sliding_window")?)
}

pub(super) fn from_hf(folder: &Folder, config: Json) -> Result<Model> {
    from_hf_with_window(folder, &config, false)
}

pub(super) fn mistral_from_hf(folder: &Folder, config: Json) -> Result<Model> {
    let defaults = json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096});
    from_hf_with_window(folder, &config.with_defaults(defaults), true)
}

fn from_hf_with_window(folder: &Folder, config: &Json, may_slide: bool) -> Result<Model> {
    require_silu(config)?;
    let shape = Shape::from_hf(config)?;
    let rope = rope::from_hf(config, shape.head_size, 1.0)?;
    let window = if may_slide { shape.window(config, "sliding_window")? } else { None };
    assemble(Loader::from_hf(folder, config, shape)?, &rope, window)
}

fn assemble(loader: Loader, rope: &Rope, window: Option<usize>) -> Result<Model> {
    loader.finish(ARCHITECTURE, |loader, _| {
        let mixer =
            Mixer::Attention(Attention { window, ..loader.attention(rope, Extras::default())? });
        Ok(Layer { mixer, feed_forward: loader.feed_forward(FEED_FORWARD_NORM)? })
    })
}
