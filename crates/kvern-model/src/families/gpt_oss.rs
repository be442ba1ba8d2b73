//! OpenAI's gpt-oss: experts with a clamped gate, a bias on every matrix, and a learned logit for
//! each head of attention. Every other layer sees a sliding window.

use kvern_formats::{Gating, Mixture, RopePairing};
use serde_json::json;

use super::experts::{ExpertShape, interleaved, names};
use super::loader::{ATTENTION_OUTPUT, Extras, Loader, POST_ATTENTION_NORM};
use super::rope::{self, Rotation};
use super::shape::{Pattern, Shape};
use crate::error::Result;
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::{Attention, FeedForward, Layer, Mixer, Model, RopeOptions};

pub(super) const ARCHITECTURE: &str = "gpt-oss";
pub(super) const MODEL_TYPE: &str = "gpt_oss";
const USUAL_PATTERN: usize = 2;
/// GGUF has no key for the limit of the gate.
const USUAL_LIMIT: f64 = 7.0;

/// The settings that are not in [`Shape`].
struct Design {
    experts: ExpertShape,
    limit: f64,
    pattern: Pattern,
    window: Option<usize>,
    /// For layers that see every position, which alone follow the caller's RoPE options.
    global: Rotation,
    local: Rotation,
}

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    const WINDOW: &str = "attention.sliding_window";
    keys.required_size(WINDOW)?;
    let experts = ExpertShape::from_gguf(keys)?;
    let shape = Shape::from_gguf(keys, Some(experts))?;
    let pattern = Pattern::of_windows_in_gguf(keys, &shape, USUAL_PATTERN)?;
    let mut loader = Loader::from_gguf(file, shape)?;

    let mut rope =
        rope::from_gguf(keys, &mut loader.tensors, shape.head_size, RopePairing::Halves)?;
    // The model was trained with this, for which GGUF has no key. llama.cpp rounds the ramp.
    rope.rounds_ramp = false;
    let global = loader.rotation(&rope, options)?;
    rope.base = keys.positive("rope.freq_base_swa")?.unwrap_or(rope.base);
    let local = rope.rotation(keys.path(), shape.trained_context)?;
    let window = loader.shape.window(keys, WINDOW)?;
    assemble(loader, &Design { experts, limit: USUAL_LIMIT, pattern, window, global, local })
}

pub(super) fn from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    let mut config = config.with_defaults(json!({
        "head_dim": 64, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5, "num_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150_000,
        "sliding_window": 128, "sliding_window_pattern": USUAL_PATTERN,
    }));
    if config.value("rope_parameters").is_none() {
        let yarn = json!({
            "rope_type": "yarn", "factor": 32, "truncate": false,
            "original_max_position_embeddings": 4096,
        });
        config = config.with_field("rope_parameters", yarn);
    }
    if config.number("swiglu_alpha")?.map(|alpha| alpha as f32) != Some(Gating::CLAMPED_SLOPE) {
        config.refuse_unless("swiglu_alpha", 1.702)?;
    }
    config.refuse_flag_unless("attention_bias", true)?;
    // `Shape` refuses the biases for the families that would not load them.
    let config = config.with_field("attention_bias", false);

    let experts = ExpertShape::from_hf(&config, "intermediate_size", &names::GPT_OSS)?;
    let shape = Shape::from_hf(&config, Some(experts))?;
    let limit = config.positive("swiglu_limit")?.unwrap_or(USUAL_LIMIT);
    let pattern = Pattern::from_hf(&config, &shape, "sliding_attention", "sliding_window_pattern")?;
    let rope = rope::from_hf(&config, shape.head_size, 1.0)?;
    let mut loader = Loader::from_hf(folder, &config, shape)?;
    let global = loader.rotation(&rope, options)?;
    let local = rope.rotation(config.path(), shape.trained_context)?;
    let window = loader.shape.window(&config, "sliding_window")?;
    assemble(loader, &Design { experts, limit, pattern, window, global, local })
}

fn assemble(loader: Loader, design: &Design) -> Result<Model> {
    let Shape { width, heads, .. } = loader.shape;
    loader.finish(ARCHITECTURE, |loader, index| {
        let (rotation, window) = match design.pattern.is_full(index) {
            true => (&design.global, None),
            false => (&design.local, design.window),
        };
        let attention = loader.attention(rotation, Extras { biases: true, ..Extras::default() })?;
        let attention = Attention {
            window,
            prefers_exact_cache: window.is_some_and(|window| window <= kvern_formats::PAGE_TOKENS),
            output_bias: Some(loader.values(ATTENTION_OUTPUT, ".bias", &[width])?),
            learned_logits: Some(loader.values(
                ["attn_sinks.weight", "self_attn.sinks"],
                "",
                &[heads],
            )?),
            ..attention
        };
        let norm = loader.norm(POST_ATTENTION_NORM, width)?;
        let feed_forward = FeedForward::of_experts(norm, mixture(loader, design)?);
        Ok(Layer::new(Mixer::Attention(attention), feed_forward))
    })
}

fn mixture(loader: &mut Loader, design: &Design) -> Result<Mixture> {
    let experts = design.experts;
    let mut mixture = if loader.is_gguf {
        mixture_from_gguf(loader, experts)?
    } else {
        Mixture::new(loader.router(experts)?, interleaved::stacks(loader, experts)?)
    };
    let router_bias = loader.values(["ffn_gate_inp", "mlp.router"], ".bias", &[experts.count])?;
    mixture.router.bias = Some(router_bias);
    mixture.gating = Gating::Clamped { limit: design.limit as f32 };
    Ok(mixture)
}

fn mixture_from_gguf(loader: &mut Loader, experts: ExpertShape) -> Result<Mixture> {
    let ExpertShape { count, hidden, .. } = experts;
    let mut mixture = loader.mixture(experts)?;
    let [gate, up] = if loader.contains(["ffn_gate_up_exps"; 2], ".bias") {
        let both = loader.values(["ffn_gate_up_exps"; 2], ".bias", &[count, 2 * hidden])?;
        [0, 1].map(|half| both.chunks(hidden).skip(half).step_by(2).flatten().copied().collect())
    } else {
        [
            loader.values(["ffn_gate_exps"; 2], ".bias", &[count, hidden])?,
            loader.values(["ffn_up_exps"; 2], ".bias", &[count, hidden])?,
        ]
    };
    let down = loader.values(["ffn_down_exps"; 2], ".bias", &[count, loader.shape.width])?;
    for (stack, bias) in
        [(&mut mixture.gate, gate), (&mut mixture.up, up), (&mut mixture.down, down)]
    {
        *stack = stack.clone().with_bias(bias).expect("the bias has the shape of the stack");
    }
    Ok(mixture)
}
