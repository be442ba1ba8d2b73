//! The text part of Gemma 3. Most layers see a sliding window, and turn by a RoPE of their own.
//! Every block's result is normalised too. As in llama.cpp, the caller's RoPE options are for the
//! layers that see every position.

use kvern_formats::{Activation, RopePairing};
use serde_json::json;

use super::loader::{
    Extras, Loader, POST_ATTENTION_NORM, POST_FEED_FORWARD_NORM, PRE_FEED_FORWARD_NORM,
};
use super::rope::{self, RopeSettings, Rotation};
use super::shape::{Pattern, Shape, require_gelu};
use crate::error::Result;
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::{Attention, FeedForward, Layer, Mixer, Model, RopeOptions};

pub(super) const ARCHITECTURE: &str = "gemma3";
const USUAL_PATTERN: usize = 6;
const LOCAL_BASE: f64 = 10_000.0;
/// GGUF has no key for the 27B model's scale, so its depth has to give it away.
const LAYERS_OF_27B: usize = 62;

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    let mut shape = Shape::from_gguf(keys, None)?;
    if shape.layers == LAYERS_OF_27B {
        shape.scale.get_or_insert((shape.heads as f64 / shape.width as f64).sqrt());
    }
    let pattern = Pattern::of_windows_in_gguf(keys, &shape, USUAL_PATTERN)?;
    let mut loader = Loader::from_gguf(file, shape)?;
    let global = rope::from_gguf(keys, &mut loader.tensors, shape.head_size, RopePairing::Halves)?;
    let local_base = keys.positive("rope.freq_base_swa")?.unwrap_or(LOCAL_BASE);
    let local = RopeSettings::new(keys.path(), RopePairing::Halves, local_base, shape.head_size)?;
    let global = loader.rotation(&global, options)?;
    let local = local.rotation(keys.path(), shape.trained_context)?;
    let window = loader.shape.window(keys, "attention.sliding_window")?;
    assemble(loader, &pattern, [global, local], window)
}

pub(super) fn from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    // Google's own files leave out whatever has transformers' default.
    let config = config.with_defaults(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
        "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "sliding_window_pattern": USUAL_PATTERN, "hidden_activation": "gelu_pytorch_tanh",
        "rope_theta": 1e6, "rope_local_base_freq": LOCAL_BASE,
    }));
    config.refuse_flag_unless("use_bidirectional_attention", false)?;
    require_gelu(&config)?;
    let scale = config.required_positive("query_pre_attn_scalar")?.sqrt().recip();
    let shape = Shape { scale: Some(scale), ..Shape::from_hf(&config, None)? };
    let pattern = Pattern::from_hf(&config, &shape, "sliding_attention", "sliding_window_pattern")?;

    // transformers 5 has parameters for each kind of layer, which win over the older bases.
    let by_kind = config.object("rope_parameters")?;
    let rope = |kind: &str, base_key: &str, scaling: Option<Json>| {
        let parameters = by_kind.as_ref().map(|all| all.object(kind)).transpose()?.flatten();
        let base = rope::base(config.required_positive(base_key)?, [&parameters, &scaling])?;
        rope::in_halves(&config, scaling.or(parameters), base, shape.head_size)
    };
    let global = rope("full_attention", "rope_theta", config.object("rope_scaling")?)?;
    let local = rope("sliding_attention", "rope_local_base_freq", None)?;

    let mut loader = Loader::from_hf(folder, &config, shape)?;
    loader.norm_offset = 1.0;
    loader.discard_other_senses();
    let global = loader.rotation(&global, options)?;
    let local = local.rotation(config.path(), shape.trained_context)?;
    let window = loader.shape.window(&config, "sliding_window")?;
    assemble(loader, &pattern, [global, local], window)
}

fn assemble(
    loader: Loader,
    pattern: &Pattern,
    [global, local]: [Rotation; 2],
    window: Option<usize>,
) -> Result<Model> {
    let width = loader.shape.width;
    let model = loader.finish(ARCHITECTURE, |loader, index| {
        let (rotation, window) =
            if pattern.is_full(index) { (&global, None) } else { (&local, window) };
        let attention = Attention {
            window,
            post_norm: Some(loader.norm(POST_ATTENTION_NORM, width)?),
            ..loader.attention(rotation, Extras { head_norms: true, ..Extras::default() })?
        };
        let feed_forward = FeedForward {
            activation: Activation::Gelu,
            post_norm: Some(loader.norm(POST_FEED_FORWARD_NORM, width)?),
            ..loader.feed_forward(PRE_FEED_FORWARD_NORM)?
        };
        Ok(Layer::new(Mixer::Attention(attention), feed_forward))
    })?;
    Ok(Model { embedding_scale: (width as f32).sqrt(), ..model })
}
