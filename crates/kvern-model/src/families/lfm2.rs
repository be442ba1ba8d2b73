//! Liquid's dense LFM2 and LFM2.5: short, gated convolutions among attention layers with head norms.

use kvern_formats::RopePairing;
use serde_json::json;

use super::loader::{Extras, FEED_FORWARD_NORM, Loader, MIXER_NORM};
use super::rope::{self, Rotation};
use super::shape::{Pattern, Shape};
use crate::error::Result;
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::{MAX_SIZE, Settings};
use crate::{Attention, Layer, Mixer, Model, RopeOptions, ShortConv};

pub(super) const ARCHITECTURE: &str = "lfm2";
const OWN_NAMES: &[[&str; 2]] = &[
    ["output_norm", "token_embd_norm"],
    ["model.norm", "model.embedding_norm"],
    ["input_layernorm", "operator_norm"],
    ["post_attention_layernorm", "ffn_norm"],
    ["self_attn.q_norm", "self_attn.q_layernorm"],
    ["self_attn.k_norm", "self_attn.k_layernorm"],
    ["self_attn.o_proj", "self_attn.out_proj"],
    ["mlp.gate_proj", "feed_forward.w1"],
    ["mlp.down_proj", "feed_forward.w2"],
    ["mlp.up_proj", "feed_forward.w3"],
];

struct Design {
    /// The layers that it does not call full are convolutions.
    pattern: Pattern,
    rotation: Rotation,
    window: Option<usize>,
    taps: usize,
}

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    // A convolution has no KV heads.
    let layers = keys.required_size("block_count")?;
    let attends = keys.flags("attention.head_count_kv", layers)?;
    let attends = attends.ok_or_else(|| keys.missing("attention.head_count_kv"))?;
    let first_attention = attends.iter().position(|&attends| attends).unwrap_or(0);
    let shape = Shape::from_gguf(&keys.at_layer(first_attention, layers), None)?;
    let mut loader = Loader::from_gguf(file, shape)?;
    let rope = rope::from_gguf(keys, &mut loader.tensors, shape.head_size, RopePairing::Halves)?;
    let design = Design {
        pattern: Pattern::Listed(attends.iter().map(|attends| !attends).collect()),
        rotation: loader.rotation(&rope, options)?,
        window: loader.shape.window(keys, "attention.sliding_window")?,
        taps: keys.required_size("shortconv.l_cache")?,
    };
    assemble(loader, &design)
}

pub(super) fn from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    let config = config.with_defaults(json!({
        "intermediate_size": 12_288, "num_key_value_heads": 8, "max_position_embeddings": 128_000,
        "rope_theta": 1e6, "norm_eps": 1e-5, "tie_word_embeddings": true, "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
    }));
    let config = match config.flag("tie_embedding")? {
        Some(is_tied) => config.with_field("tie_word_embeddings", is_tied),
        None => config,
    };
    config.refuse_flag_unless("conv_bias", false)?;
    let shape = Shape {
        hidden: hidden_size(&config)?,
        epsilon: config.required_positive("norm_eps")? as f32,
        ..Shape::from_hf(&config, None)?
    };
    let pattern = match Pattern::listed_in_hf(&config, &shape, "conv")? {
        Some(listed) => listed,
        None if config.value("full_attn_idxs").is_none() => Pattern::Every(1),
        None => Pattern::Only(config.ids("full_attn_idxs")?),
    };
    let rope = rope::from_hf(&config, shape.head_size, 1.0)?;
    let mut loader = Loader::from_hf(folder, &config, shape)?;
    let rotation = loader.rotation(&rope, options)?;
    let taps = config.required_size("conv_L_cache")?;
    assemble(loader, &Design { pattern, rotation, window: None, taps })
}

/// The stated size is usually adjusted: to two thirds, times a factor, and rounded up.
fn hidden_size(config: &Json) -> Result<usize> {
    let stated = config.size("block_ff_dim")?.unwrap_or(config.required_size("intermediate_size")?);
    if config.flag("block_auto_adjust_ff_dim")? != Some(true) {
        return Ok(stated);
    }
    let Some(factor) = config.positive("block_ffn_dim_multiplier")? else {
        return Ok(2 * stated / 3);
    };
    let scaled = (factor * (2 * stated / 3) as f64) as usize;
    Ok(scaled.min(MAX_SIZE).next_multiple_of(config.required_size("block_multiple_of")?))
}

fn assemble(mut loader: Loader, design: &Design) -> Result<Model> {
    loader.own_names = OWN_NAMES;
    loader.finish(ARCHITECTURE, |loader, index| {
        let mixer = if design.pattern.is_full(index) {
            let extras = Extras { head_norms: true, ..Extras::default() };
            let attention = loader.attention(&design.rotation, extras)?;
            Mixer::Attention(Attention { window: design.window, ..attention })
        } else {
            Mixer::ShortConv(short_conv(loader, design.taps)?)
        };
        Ok(Layer::new(mixer, loader.feed_forward(FEED_FORWARD_NORM)?))
    })
}

fn short_conv(loader: &mut Loader, taps: usize) -> Result<ShortConv> {
    let width = loader.shape.width;
    let fused = loader.matrix(["shortconv.in_proj", "conv.in_proj"], 3 * width, width)?;
    let [before, after, input] = [0, 1, 2]
        .map(|part| fused.slice(part * width..(part + 1) * width).expect("the shape was checked"));
    Ok(ShortConv {
        norm: loader.norm(MIXER_NORM, width)?,
        input,
        before,
        after,
        convolution: loader.convolution(["shortconv.conv", "conv.conv"], width, taps)?,
        output: loader.matrix(["shortconv.out_proj", "conv.out_proj"], width, width)?,
    })
}
