//! The text part of Qwen3.5: gated delta net layers among gated attention ones, whose RoPE turns
//! part of each head. For text, the three positions of its multimodal RoPE are one. Its mixtures
//! have a shared expert, which a router of its own scales.

use kvern_formats::{HeadSharing, Norm, RopePairing};
use serde_json::json;

use super::experts::{ExpertShape, names};
use super::loader::{Extras, Loader, MIXER_NORM, POST_ATTENTION_NORM};
use super::rope::{self, Rotation};
use super::shape::{Pattern, Shape, require_silu, shared_heads};
use crate::error::{Error, Result};
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::{DeltaNet, Layer, Linear, Mixer, Model, RopeOptions};

pub(super) const DENSE: &str = "qwen35";
pub(super) const MIXTURE: &str = "qwen35moe";
const USUAL_INTERVAL: usize = 4;

#[derive(Clone, Copy)]
struct DeltaShape {
    heads: usize,
    key_heads: usize,
    head_size: usize,
    taps: usize,
}

impl DeltaShape {
    fn read(
        settings: &impl Settings,
        [heads, key_heads, head_size, taps]: [&str; 4],
    ) -> Result<Self> {
        let heads = settings.required_size(heads)?;
        Ok(Self {
            heads,
            key_heads: shared_heads(settings, key_heads, heads)?,
            head_size: settings.required_size(head_size)?,
            taps: settings.required_size(taps)?,
        })
    }
}

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    const DRAFTING: &str = "nextn_predict_layers";
    let experts = (keys.prefix() == MIXTURE).then(|| experts_from_gguf(keys));
    let mut shape = Shape::from_gguf(keys, experts.transpose()?)?;
    let delta = DeltaShape::read(
        keys,
        ["ssm.time_step_rank", "ssm.group_count", "ssm.state_size", "ssm.conv_kernel"],
    )?;
    keys.refuse_unless("ssm.inner_size", (delta.heads * delta.head_size) as f64)?;
    let pattern = match keys.flags("attention.recurrent_layers", shape.layers)? {
        Some(is_recurrent) => Pattern::Listed(is_recurrent),
        None => Pattern::Every(keys.size("full_attention_interval")?.unwrap_or(USUAL_INTERVAL)),
    };
    // The last blocks may be for drafting further tokens, and have no part in the logits.
    let (blocks, drafting) = (shape.layers, keys.integer(DRAFTING)?.unwrap_or(0));
    if drafting >= blocks as u64 {
        return Err(keys.bad_value(DRAFTING, drafting, format!("below the {blocks} blocks")));
    }
    shape.layers -= drafting as usize;
    let mut loader = Loader::from_gguf(file, shape)?;
    let block = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
    loader
        .tensors
        .discard(|name| block(name).is_some_and(|index| (shape.layers..blocks).contains(&index)));

    let turned = keys.size("rope.dimension_count")?.unwrap_or(shape.head_size).min(shape.head_size);
    let rope = rope::from_gguf(keys, &mut loader.tensors, turned, RopePairing::Halves)?;
    let rotation = loader.rotation(&rope, options)?;
    assemble(loader, &pattern, &rotation, delta)
}

fn experts_from_gguf(keys: &Section) -> Result<ExpertShape> {
    let mut experts = ExpertShape::from_gguf(keys)?;
    if experts.shared_hidden.is_none() {
        experts.shared_hidden = Some(keys.required_size("feed_forward_length")?);
    }
    experts.is_shared_gated = true;
    Ok(experts)
}

pub(super) fn dense_from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    from_hf(folder, config.with_defaults(json!({"num_key_value_heads": 4})), None, options)
}

pub(super) fn mixture_from_hf(
    folder: &Folder,
    config: Json,
    options: &RopeOptions,
) -> Result<Model> {
    let config = config.with_defaults(json!({
        "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    }));
    let mut experts = ExpertShape::from_hf(&config, "moe_intermediate_size", &names::QWEN)?;
    experts.shared_hidden = Some(config.required_size("shared_expert_intermediate_size")?);
    experts.is_shared_gated = true;
    from_hf(folder, config, Some(experts), options)
}

fn from_hf(
    folder: &Folder,
    config: Json,
    experts: Option<ExpertShape>,
    options: &RopeOptions,
) -> Result<Model> {
    let config = config.with_defaults(json!({
        "head_dim": 256, "max_position_embeddings": 32_768,
        "linear_num_value_heads": 32, "linear_num_key_heads": 16, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
        "full_attention_interval": USUAL_INTERVAL,
    }));
    require_silu(&config)?;
    config.refuse_flag_unless("attn_output_gate", true)?;
    let shape = Shape::from_hf(&config, experts)?;
    let delta = DeltaShape::read(
        &config,
        [
            "linear_num_value_heads",
            "linear_num_key_heads",
            "linear_key_head_dim",
            "linear_conv_kernel_dim",
        ],
    )?;
    config.refuse_unless("linear_value_head_dim", delta.head_size as f64)?;
    let pattern = Pattern::from_hf(&config, &shape, "linear_attention", "full_attention_interval")?;
    let rope =
        rope::from_hf(&config, shape.head_size, rope::turned_share(&config)?.unwrap_or(0.25))?;

    let mut loader = Loader::from_hf(folder, &config, shape)?;
    loader.norm_offset = 1.0;
    loader.tensors.discard(|name| name.starts_with("model.visual.") || name.starts_with("mtp."));
    let rotation = loader.rotation(&rope, options)?;
    assemble(loader, &pattern, &rotation, delta)
}

fn assemble(
    loader: Loader,
    pattern: &Pattern,
    rotation: &Rotation,
    delta: DeltaShape,
) -> Result<Model> {
    let extras = Extras { head_norms: true, gate: true, ..Extras::default() };
    let architecture = if loader.shape.experts.is_some() { MIXTURE } else { DENSE };
    loader.finish(architecture, |loader, index| {
        let mixer = match pattern.is_full(index) {
            true => Mixer::Attention(loader.attention(rotation, extras)?),
            false => Mixer::DeltaNet(delta_net(loader, delta)?),
        };
        Ok(Layer::new(mixer, loader.feed_forward(POST_ATTENTION_NORM)?))
    })
}

fn delta_net(loader: &mut Loader, delta: DeltaShape) -> Result<DeltaNet> {
    const RATES: [&str; 2] = ["ssm_a", "linear_attn.A_log"];
    let (DeltaShape { heads, key_heads, head_size, taps }, width) = (delta, loader.shape.width);
    let channels = (2 * key_heads + heads) * head_size;
    let convolution = loader.convolution(["ssm_conv1d", "linear_attn.conv1d"], channels, taps)?;

    let stored = loader.values(RATES, "", &[heads])?;
    let rates = stored.iter().map(|&value| loader.choose([value, -value.exp()]));
    let rates: Vec<_> = rates.collect();
    if let Some(rate) = rates.iter().find(|rate| !(f32::MIN..=0.0).contains(*rate)) {
        let cause = format!(
            "tensor {} gives {rate}, which is no rate of decay",
            loader.full_name(RATES, "")
        );
        return Err(Error::invalid(loader.tensors.path(), cause));
    }
    // This norm alone is stored as it is in both formats.
    let head_weights = loader.values(["ssm_norm", "linear_attn.norm"], ".weight", &[head_size])?;
    Ok(DeltaNet {
        norm: loader.norm(MIXER_NORM, width)?,
        input: loader.matrix(["attn_qkv", "linear_attn.in_proj_qkv"], channels, width)?,
        convolution,
        alpha: Linear {
            matrix: loader.matrix(["ssm_alpha", "linear_attn.in_proj_a"], heads, width)?,
            bias: Some(loader.values(["ssm_dt.bias", "linear_attn.dt_bias"], "", &[heads])?),
        },
        beta: loader.matrix(["ssm_beta", "linear_attn.in_proj_b"], heads, width)?,
        rates: rates.into(),
        gate: loader.matrix(["attn_gate", "linear_attn.in_proj_z"], heads * head_size, width)?,
        head_norm: Norm::new(head_weights, loader.shape.epsilon),
        output: loader.matrix(["ssm_out", "linear_attn.out_proj"], width, heads * head_size)?,
        key_heads,
        head_size,
        // The converter reorders the value heads.
        sharing: loader.choose([HeadSharing::Tiled, HeadSharing::Grouped]),
    })
}
