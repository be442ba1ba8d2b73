//! Spark-X2.5, from GGUF alone: windows among full layers, each kind with a RoPE of its own, a gate
//! for each head, and GELU. As in llama.cpp, the caller's RoPE options are for the full layers.

use kvern_formats::{Activation, RopePairing};

use super::loader::{ATTENTION_GATE, Extras, FEED_FORWARD_NORM, Loader};
use super::rope;
use super::shape::{Pattern, Shape};
use crate::error::Result;
use crate::gguf::{Gguf, Section};
use crate::settings::Settings;
use crate::{Attention, FeedForward, Layer, Mixer, Model, RopeOptions};

pub(super) const ARCHITECTURE: &str = "spark2_5";

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    let shape = Shape::from_gguf(keys, None)?;
    let pattern = Pattern::of_listed_windows_in_gguf(keys, &shape)?;
    let mut loader = Loader::from_gguf(file, shape)?;
    let turned = keys.size("rope.dimension_count")?.unwrap_or(shape.head_size).min(shape.head_size);
    let global = rope::from_gguf(keys, &mut loader.tensors, turned, RopePairing::Halves)?;
    let local_base = keys.positive("rope.freq_base_swa")?.unwrap_or(global.base);
    let local_turned = keys.size("rope.dimension_count_swa")?.unwrap_or(turned);
    keys.refuse_unless("rope.dimension_count_swa", local_turned.min(shape.head_size) as f64)?;
    let local = global.resized(keys.path(), local_base, local_turned)?;
    let local = local.rotation(keys.path(), shape.trained_context)?;
    let global = loader.rotation(&global, options)?;
    let window = loader.shape.window(keys, "attention.sliding_window")?;

    loader.finish(ARCHITECTURE, |loader, index| {
        let (rotation, window) =
            if pattern.is_full(index) { (&global, None) } else { (&local, window) };
        let attention = Attention {
            window,
            gate: Some(loader.matrix(ATTENTION_GATE, shape.heads, shape.width)?),
            ..loader.attention(rotation, Extras::default())?
        };
        let feed_forward =
            FeedForward { activation: Activation::Gelu, ..loader.feed_forward(FEED_FORWARD_NORM)? };
        Ok(Layer::new(Mixer::Attention(attention), feed_forward))
    })
}
