//! The text part of Muse Glimmer. Its windowed layers have RoPE and the others none. It has a norm on
//! the embedding and after each block, a gate on attention, and logits that are scaled and capped.

use kvern_formats::{Norm, RopePairing};
use serde_json::{Value, json};

use super::loader::{
    ATTENTION_GATE, Extras, Loader, POST_ATTENTION_NORM, POST_FEED_FORWARD_NORM,
    PRE_FEED_FORWARD_NORM, scaled,
};
use super::rope::{self, Rotation};
use super::shape::{LOGIT_CAP, Pattern, Shape};
use crate::error::Result;
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::{FeedForward, Layer, Mixer, Model, RopeOptions};

pub(super) const ARCHITECTURE: &str = "muse-glimmer";
const USUAL_INTERVAL: usize = 4;
/// GGUF has no key for it.
const USUAL_POST_EPSILON: f64 = 1e-8;

struct Design {
    windows: Pattern,
    window: Option<usize>,
    /// The layers that it calls full have no RoPE.
    positions: Pattern,
    rotation: Rotation,
    /// The weight of the queries' norm. GGUF has tensors for both head norms instead.
    query_scale: Option<f64>,
    post_epsilon: f64,
    logit_scale: f64,
    logit_cap: Option<f64>,
}

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    let shape = Shape::from_gguf(&keys.without(LOGIT_CAP), None)?;
    let mut loader = Loader::from_gguf(file, shape)?;
    // The converter reorders query and key rows, as it does for Llama.
    let mut rope =
        rope::from_gguf(keys, &mut loader.tensors, shape.head_size, RopePairing::Adjacent)?;
    rope.base = keys.positive("rope.freq_base_swa")?.unwrap_or(rope.base);
    let design = Design {
        windows: Pattern::of_windows_in_gguf(keys, &shape, USUAL_INTERVAL)?,
        positions: Pattern::of_windows_in_gguf(keys, &shape, USUAL_INTERVAL)?,
        rotation: loader.rotation(&rope, options)?,
        window: loader.shape.window(keys, "attention.sliding_window")?,
        query_scale: None,
        post_epsilon: USUAL_POST_EPSILON,
        logit_scale: keys.required_positive("logit_scale")?,
        logit_cap: keys.positive_unless_zero(LOGIT_CAP)?,
    };
    assemble(loader, &design)
}

pub(super) fn from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    let config = config.with_defaults(json!({
        "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "post_norm_eps": USUAL_POST_EPSILON, "sliding_window": 2048,
        "qk_scale_factor": 3.87, "output_multiplier": 26f64.sqrt().recip(), LOGIT_CAP: 20.0,
    }));
    if let Some(other) = config.text("hidden_activation")?.filter(|&name| name != "silu") {
        return Err(config.unsupported("hidden_activation", other, "silu"));
    }
    let logit_cap = Some(config.required_positive(LOGIT_CAP)?);
    let config = config.with_field(LOGIT_CAP, Value::Null);
    let shape = Shape::from_hf(&config, None)?;
    // Without a list, transformers takes each fourth layer counting from the last.
    let usual = || Pattern::EveryFromEnd { interval: USUAL_INTERVAL, layers: shape.layers };
    let windows = Pattern::listed_in_hf(&config, &shape, "sliding_attention")?;
    let positions = config.flags("layer_rope_theta", shape.layers)?.map(Pattern::Listed);
    let rope = rope::from_hf(&config, shape.head_size, 1.0)?;
    let mut loader = Loader::from_hf(folder, &config, shape)?;
    loader.discard_other_senses();
    let design = Design {
        windows: windows.unwrap_or_else(usual),
        positions: positions.unwrap_or_else(usual),
        rotation: loader.rotation(&rope, options)?,
        window: loader.shape.window(&config, "sliding_window")?,
        query_scale: Some(config.required_positive("qk_scale_factor")?),
        post_epsilon: config.required_positive("post_norm_eps")?,
        logit_scale: config.required_positive("output_multiplier")?,
        logit_cap,
    };
    assemble(loader, &design)
}

fn assemble(loader: Loader, design: &Design) -> Result<Model> {
    let epsilon = loader.shape.epsilon;
    let mut model = loader.finish(ARCHITECTURE, |loader, index| {
        // Safetensors store the layers' norms less 1, but not the last norm.
        loader.norm_offset = loader.choose([0.0, 1.0]);
        let layer = layer(loader, design, index);
        loader.norm_offset = 0.0;
        layer
    })?;
    model.embedding_norm = Some(Norm::new(vec![1.0; model.width], epsilon));
    model.output_norm = scaled(&model.output_norm, design.logit_scale);
    model.logit_scale = design.logit_scale as f32;
    model.logit_cap = design.logit_cap.map(|cap| cap as f32);
    Ok(model)
}

fn layer(loader: &mut Loader, design: &Design, index: usize) -> Result<Layer> {
    let Shape { width, heads, head_size, .. } = loader.shape;
    let none = Rotation::none();
    let rotation = if design.positions.is_full(index) { &none } else { &design.rotation };
    let extras = Extras { head_norms: design.query_scale.is_none(), ..Extras::default() };
    let mut attention = loader.attention(rotation, extras)?;
    if let Some(scale) = design.query_scale {
        attention.head_norms = Some([scale, 1.0].map(|it| loader.uniform_norm(it, head_size)));
    }
    attention.gate = Some(loader.matrix(ATTENTION_GATE, heads * head_size, width)?);
    attention.window = design.window.filter(|_| !design.windows.is_full(index));

    let mut post_norm = |name| {
        let Norm { weight, .. } = loader.norm(name, width)?;
        Result::Ok(Some(Norm::new(weight, design.post_epsilon as f32)))
    };
    attention.post_norm = post_norm(POST_ATTENTION_NORM)?;
    let post_norm = post_norm(POST_FEED_FORWARD_NORM)?;
    let feed_forward = FeedForward { post_norm, ..loader.feed_forward(PRE_FEED_FORWARD_NORM)? };
    Ok(Layer::new(Mixer::Attention(attention), feed_forward))
}
