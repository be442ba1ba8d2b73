//! Qwen2 and Qwen2.5, which add biases to Llama's queries, keys and values, and Qwen3, which
//! normalises each head of the queries and keys instead.

use kvern_formats::{Rope, RopePairing};
use serde_json::json;

use super::loader::{Extras, FEED_FORWARD_NORM, Loader};
use super::rope;
use super::shape::{Shape, require_silu};
use crate::error::Result;
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::{Layer, Mixer, Model};

pub(super) const QWEN2: &str = "qwen2";
pub(super) const QWEN3: &str = "qwen3";

pub(super) fn from_gguf(file: &Gguf, keys: &Section, architecture: &str) -> Result<Model> {
    let shape = Shape::from_gguf(keys)?;
    if shape.window(keys, "attention.sliding_window")?.is_some() {
        keys.refuse_unless("attention.sliding_window", 0.0)?;
    }
    let mut loader = Loader::from_gguf(file, shape)?;
    let rope = rope::from_gguf(keys, &mut loader.tensors, shape.head_size, RopePairing::Halves)?;
    assemble(loader, &rope, architecture)
}

pub(super) fn from_hf(folder: &Folder, config: Json, architecture: &str) -> Result<Model> {
    let head_size = (architecture == QWEN3).then_some(128);
    let config =
        config.with_defaults(json!({"max_position_embeddings": 32_768, "head_dim": head_size}));
    require_silu(&config)?;
    config.refuse_flag_unless("use_sliding_window", false)?;
    let shape = Shape::from_hf(&config)?;
    let rope = rope::from_hf(&config, shape.head_size, 1.0)?;
    assemble(Loader::from_hf(folder, &config, shape)?, &rope, architecture)
}

fn assemble(loader: Loader, rope: &Rope, architecture: &str) -> Result<Model> {
    let extras =
        Extras { biases: architecture == QWEN2, head_norms: architecture == QWEN3, gate: false };
    loader.finish(architecture, |loader, _| {
        let mixer = Mixer::Attention(loader.attention(rope, extras)?);
        Ok(Layer { mixer, feed_forward: loader.feed_forward(FEED_FORWARD_NORM)? })
    })
}
