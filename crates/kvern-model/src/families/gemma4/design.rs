//! Gemma 4's settings, from either kind of file.

use kvern_formats::RopePairing;
use serde_json::{Value, json};

use crate::RopeOptions;
use crate::error::Result;
use crate::families::experts::{ExpertShape, names};
use crate::families::loader::Loader;
use crate::families::rope::{self, RopeSettings, Rotation};
use crate::families::shape::{LOGIT_CAP, Pattern, Shape, require_gelu, shared_heads};
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::Settings;

const USUAL_INTERVAL: usize = 6;
const LOCAL_BASE: f64 = 10_000.0;
const BY_LAYER: &str = "per_layer_config";

/// What the layers of one kind have alike: the full ones, or those with a window.
pub(super) struct Kind {
    pub head_size: usize,
    pub kv_heads: usize,
    pub rotation: Rotation,
    pub window: Option<usize>,
}

pub(super) struct Design {
    pub pattern: Pattern,
    pub full: Kind,
    pub windowed: Kind,
    /// How many layers have a cache. Each later one reads that of the last of its kind.
    pub own_caches: usize,
    /// The hidden size of the dense blocks of those later layers.
    pub later_hidden: usize,
    pub experts: Option<ExpertShape>,
    /// How many values the second embedding gives each layer.
    pub input_size: Option<usize>,
    pub logit_cap: Option<f64>,
}

pub(super) fn from_gguf(
    file: &Gguf,
    keys: &Section,
    options: &RopeOptions,
) -> Result<(Loader, Design)> {
    const KV_HEADS: &str = "attention.head_count_kv";
    let layers = keys.required_size("block_count")?;
    let at_layer = |index| keys.at_layer(index, layers);
    let experts = ExpertShape::from_gguf_if_any(keys)?;
    // The shape is that of the dense blocks, which the mixture has too.
    let shape = Shape {
        hidden: at_layer(0).required_size("feed_forward_length")?,
        experts: None,
        ..Shape::from_gguf(&at_layer(0).without(LOGIT_CAP), experts)?
    };
    let pattern = Pattern::of_listed_windows_in_gguf(keys, &shape)?;
    let kv_heads = |is_full| {
        let first = (0..layers).find(|&index| pattern.is_full(index) == is_full);
        shared_heads(&at_layer(first.unwrap_or(0)), KV_HEADS, shape.heads)
    };
    let local_size = keys.required_size("attention.key_length_swa")?;
    keys.refuse_unless("attention.value_length_swa", local_size as f64)?;
    keys.refuse_unless("rope.dimension_count_swa", local_size as f64)?;
    let local_base = keys.positive("rope.freq_base_swa")?.unwrap_or(LOCAL_BASE);
    let local = RopeSettings::new(keys.path(), RopePairing::Halves, local_base, local_size)?;

    let mut loader = Loader::from_gguf(file, shape)?;
    // The converter stops the slower pairs with huge divisors.
    let global = rope::from_gguf(keys, &mut loader.tensors, shape.head_size, RopePairing::Halves)?;
    let design = Design {
        full: Kind {
            head_size: shape.head_size,
            kv_heads: kv_heads(true)?,
            rotation: loader.rotation(&global, options)?,
            window: None,
        },
        windowed: Kind {
            head_size: local_size,
            kv_heads: kv_heads(false)?,
            rotation: local.rotation(keys.path(), shape.trained_context)?,
            window: loader.shape.window(keys, "attention.sliding_window")?,
        },
        pattern,
        own_caches: own_caches(keys, "attention.shared_kv_layers", layers)?,
        later_hidden: at_layer(layers - 1).required_size("feed_forward_length")?,
        experts,
        input_size: keys.size_unless_zero("embedding_length_per_layer_input")?,
        logit_cap: keys.positive_unless_zero(LOGIT_CAP)?,
    };
    Ok((loader, design))
}

pub(super) fn from_hf(
    folder: &Folder,
    config: Json,
    options: &RopeOptions,
) -> Result<(Loader, Design)> {
    let config = config.with_defaults(json!({
        "vocab_size": 262_144, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "max_position_embeddings": 131_072, "tie_word_embeddings": true, "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": LOCAL_BASE},
            "full_attention":
                {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }));
    require_gelu(&config)?;
    if config.text("use_bidirectional_attention")? == Some("all") {
        return Err(config.unsupported("use_bidirectional_attention", "all", "vision or null"));
    }
    let logit_cap = config.positive_unless_zero(LOGIT_CAP)?;
    let overrides = config.object(BY_LAYER)?;
    let config = config.with_field(LOGIT_CAP, Value::Null).with_field(BY_LAYER, Value::Null);
    let shape = Shape::from_hf(&config, None)?;
    let pattern = Pattern::listed_in_hf(&config, &shape, "sliding_attention")?;
    let pattern = pattern.unwrap_or(Pattern::Every(USUAL_INTERVAL));
    if !pattern.is_full(shape.layers - 1) {
        let expected = "a list that ends in full_attention";
        return Err(config.bad_value("layer_types", "one that ends in a window", expected));
    }
    let [full_size, full_kv_heads] = full_heads(&config, overrides, &shape)?;

    let rope = |kind: &str, head_size| {
        let parameters = config.object("rope_parameters")?.map(|all| all.object(kind));
        let parameters = parameters.transpose()?.flatten();
        let parameters =
            parameters.ok_or_else(|| config.missing(&format!("rope_parameters.{kind}")))?;
        let base = parameters.required_positive("rope_theta")?;
        rope::in_halves(&config, Some(parameters), base, head_size)
    };
    let local = rope("sliding_attention", shape.head_size)?;
    let is_double = config.flag("use_double_wide_mlp")? == Some(true);
    let mut loader = Loader::from_hf(folder, &config, shape)?;
    loader.discard_other_senses();
    let design = Design {
        pattern,
        full: Kind {
            head_size: full_size,
            kv_heads: full_kv_heads,
            rotation: loader.rotation(&rope("full_attention", full_size)?, options)?,
            window: None,
        },
        windowed: Kind {
            head_size: shape.head_size,
            kv_heads: shape.kv_heads,
            rotation: local.rotation(config.path(), shape.trained_context)?,
            window: loader.shape.window(&config, "sliding_window")?,
        },
        own_caches: own_caches(&config, "num_kv_shared_layers", shape.layers)?,
        later_hidden: if is_double { 2 * shape.hidden } else { shape.hidden },
        input_size: config.size_unless_zero("hidden_size_per_layer_input")?,
        logit_cap,
        experts: experts_from_hf(config)?,
    };
    Ok((loader, design))
}

/// The head size and the KV heads of the full layers. transformers now writes them for each layer,
/// and a layer that differs from the others then fails by its tensors' shapes.
fn full_heads(config: &Json, overrides: Option<Json>, shape: &Shape) -> Result<[usize; 2]> {
    let Some(overrides) = overrides else {
        const KV_HEADS: &str = "num_global_key_value_heads";
        let has_own =
            config.flag("attention_k_eq_v")? == Some(true) && config.value(KV_HEADS).is_some();
        let kv_heads =
            if has_own { shared_heads(config, KV_HEADS, shape.heads)? } else { shape.kv_heads };
        return Ok([config.required_size("global_head_dim")?, kv_heads]);
    };
    let mut heads = [shape.head_size, shape.kv_heads];
    for index in overrides.keys() {
        let Some(layer) = overrides.object(index)? else { continue };
        for key in layer.keys() {
            match key {
                "head_dim" => heads[0] = layer.required_size(key)?,
                "num_key_value_heads" => heads[1] = shared_heads(&layer, key, shape.heads)?,
                _ => {
                    return Err(layer.unsupported(key, "a layer's own value", "that of the model"));
                }
            }
        }
    }
    Ok(heads)
}

fn experts_from_hf(config: Json) -> Result<Option<ExpertShape>> {
    if config.flag("enable_moe_block")? != Some(true) {
        return Ok(None);
    }
    let used = config.required_size("top_k_experts")?;
    let config = config.with_field("num_experts_per_tok", used);
    ExpertShape::from_hf(&config, "moe_intermediate_size", &names::GEMMA4).map(Some)
}

fn own_caches(settings: &impl Settings, shared_key: &str, layers: usize) -> Result<usize> {
    match settings.size_unless_zero(shared_key)?.unwrap_or(0) {
        shared if shared < layers => Ok(layers - shared),
        shared => Err(settings.bad_value(shared_key, shared, format!("below the {layers} layers"))),
    }
}
