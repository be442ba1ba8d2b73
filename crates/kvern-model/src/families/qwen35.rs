//! The text part of Qwen3.5: gated delta net layers among gated attention ones, whose RoPE turns
//! part of each head. For text, the three positions of its multimodal RoPE are one. Its mixtures
//! have a shared expert, which a router of its own scales.

use kvern_formats::{Activation, HeadSharing, Norm, RopePairing};
use serde_json::json;

use super::experts::{ExpertShape, names};
use super::loader::{Extras, Loader, MIXER_NORM, POST_ATTENTION_NORM};
use super::mtp::{self, Design};
use super::rope::{self, Rotation};
use super::shape::{Pattern, Shape, require_silu, shared_heads};
use crate::error::{Error, Result};
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::mtp::Parent;
use crate::settings::Settings;
use crate::{DeltaNet, Layer, Linear, Mixer, Model, MtpBlock, RopeOptions};

pub(super) const DENSE: &str = "qwen35";
pub(super) const MIXTURE: &str = "qwen35moe";
const USUAL_INTERVAL: usize = 4;
const TURNED_SHARE: f64 = 0.25;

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

/// What it takes to load each layer's first block. Qwen4 has the same.
pub(super) struct Mixers {
    pattern: Pattern,
    pub rotation: Rotation,
    delta: DeltaShape,
}

impl Mixers {
    pub fn load(&self, loader: &mut Loader, index: usize) -> Result<Mixer> {
        match self.pattern.is_full(index) {
            true => self.attention(loader),
            false => Ok(Mixer::DeltaNet(delta_net(loader, self.delta)?)),
        }
    }

    pub fn attention(&self, loader: &mut Loader) -> Result<Mixer> {
        let extras = Extras { head_norms: true, gate: true, ..Extras::default() };
        Ok(Mixer::Attention(loader.attention(&self.rotation, extras)?))
    }
}

impl Design for Mixers {
    fn layer(&self, loader: &mut Loader) -> Result<Layer> {
        Ok(Layer::new(self.attention(loader)?, loader.feed_forward(POST_ATTENTION_NORM)?))
    }
}

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    let experts = (keys.prefix() == MIXTURE).then(|| experts_from_gguf(keys));
    assemble(open_gguf(file, keys, experts.transpose()?, options)?)
}

pub(super) fn mtp_from_gguf(
    file: &Gguf,
    keys: &Section,
    options: &RopeOptions,
) -> Result<(MtpBlock, Parent)> {
    let experts = (keys.prefix() == MIXTURE).then(|| experts_from_gguf(keys));
    let (loader, mixers) = open_gguf(file, keys, experts.transpose()?, options)?;
    mtp::from_side_file(loader, &mixers)
}

pub(super) fn open_gguf(
    file: &Gguf,
    keys: &Section,
    experts: Option<ExpertShape>,
    options: &RopeOptions,
) -> Result<(Loader, Mixers)> {
    const DRAFTING: &str = "nextn_predict_layers";
    let mut shape = Shape::from_gguf(keys, experts)?;
    let delta = DeltaShape::read(
        keys,
        ["ssm.time_step_rank", "ssm.group_count", "ssm.state_size", "ssm.conv_kernel"],
    )?;
    keys.refuse_unless("ssm.inner_size", (delta.heads * delta.head_size) as f64)?;
    let pattern = match keys.flags("attention.recurrent_layers", shape.layers)? {
        Some(is_recurrent) => Pattern::Listed(is_recurrent),
        None => Pattern::Every(keys.size("full_attention_interval")?.unwrap_or(USUAL_INTERVAL)),
    };
    // The last blocks may be for drafting further tokens, and only the first of those is used.
    let (blocks, drafting) = (shape.layers, keys.integer(DRAFTING)?.unwrap_or(0));
    if drafting >= blocks as u64 {
        return Err(keys.bad_value(DRAFTING, drafting, format!("below the {blocks} blocks")));
    }
    shape.layers -= drafting as usize;
    let mut loader = Loader::from_gguf(file, shape)?;
    let block = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
    loader.tensors.discard(|name| {
        block(name).is_some_and(|index| (shape.layers + 1..blocks).contains(&index))
    });

    loader.has_mtp = drafting > 0;

    let turned = keys.size("rope.dimension_count")?.unwrap_or(shape.head_size).min(shape.head_size);
    let rope = rope::from_gguf(keys, &mut loader.tensors, turned, RopePairing::Halves)?;
    let rotation = loader.rotation(&rope, options)?;
    Ok((loader, Mixers { pattern, rotation, delta }))
}

pub(super) fn experts_from_gguf(keys: &Section) -> Result<ExpertShape> {
    let mut experts = ExpertShape::from_gguf(keys)?;
    if experts.shared_hidden.is_none() {
        experts.shared_hidden = Some(keys.required_size("feed_forward_length")?);
    }
    experts.is_shared_gated = true;
    Ok(experts)
}

pub(super) fn dense_from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    let config = config.with_defaults(json!({"num_key_value_heads": 4}));
    assemble(open_hf(folder, config, None, TURNED_SHARE, options)?)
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
    let experts = experts_from_hf(&config)?;
    assemble(open_hf(folder, config, Some(experts), TURNED_SHARE, options)?)
}

pub(super) fn experts_from_hf(config: &Json) -> Result<ExpertShape> {
    let mut experts = ExpertShape::from_hf(config, "moe_intermediate_size", &names::QWEN)?;
    experts.shared_hidden = Some(config.required_size("shared_expert_intermediate_size")?);
    experts.is_shared_gated = true;
    Ok(experts)
}

/// `usual_share` is how much of a head turns if the settings do not say.
pub(super) fn open_hf(
    folder: &Folder,
    config: Json,
    experts: Option<ExpertShape>,
    usual_share: f64,
    options: &RopeOptions,
) -> Result<(Loader, Mixers)> {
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
    let rope = rope::from_hf(
        &config,
        shape.head_size,
        rope::turned_share(&config)?.unwrap_or(usual_share),
    )?;

    let mut loader = Loader::from_hf(folder, &config, shape)?;
    loader.norm_offset = 1.0;
    loader.has_mtp = true;
    loader.tensors.discard(|name| name.starts_with("model.visual."));
    loader.tensors.rename("model.mtp.", "mtp.")?;
    let rotation = loader.rotation(&rope, options)?;
    Ok((loader, Mixers { pattern, rotation, delta }))
}

fn assemble((mut loader, mixers): (Loader, Mixers)) -> Result<Model> {
    let architecture = if loader.shape.experts.is_some() { MIXTURE } else { DENSE };
    let mtp = mtp::take_own(&mut loader, &mixers);
    let model = loader.finish(architecture, |loader, index| {
        Ok(Layer::new(mixers.load(loader, index)?, loader.feed_forward(POST_ATTENTION_NORM)?))
    })?;
    Ok(Model { mtp, ..model })
}

fn delta_net(loader: &mut Loader, delta: DeltaShape) -> Result<DeltaNet> {
    const RATES: [&str; 2] = ["ssm_a", "linear_attn.A_log"];
    const INPUT: [&str; 2] = ["attn_qkv", "linear_attn.in_proj_qkv"];
    const GATE: [&str; 2] = ["attn_gate", "linear_attn.in_proj_z"];
    const ALPHA: [&str; 2] = ["ssm_alpha", "linear_attn.in_proj_a"];
    const BETA: [&str; 2] = ["ssm_beta", "linear_attn.in_proj_b"];
    let (DeltaShape { heads, key_heads, head_size, taps }, width) = (delta, loader.shape.width);
    let channels = (2 * key_heads + heads) * head_size;
    loader.split("attn_qkv_gate", [(INPUT, channels), (GATE, heads * head_size)], width)?;
    loader.split("ssm_beta_alpha", [(BETA, heads), (ALPHA, heads)], width)?;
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
        norm: loader.input_norm(MIXER_NORM)?,
        input: loader.matrix(INPUT, channels, width)?,
        convolution,
        alpha: Linear {
            matrix: loader.matrix(ALPHA, heads, width)?,
            bias: Some(loader.values(["ssm_dt.bias", "linear_attn.dt_bias"], "", &[heads])?),
        },
        beta: loader.matrix(BETA, heads, width)?,
        rates: rates.into(),
        gate: loader.matrix(GATE, heads * head_size, width)?,
        gate_activation: Activation::Silu,
        head_norm: Norm::new(head_weights, loader.shape.epsilon),
        output: loader.matrix(["ssm_out", "linear_attn.out_proj"], width, heads * head_size)?,
        key_heads,
        head_size,
        // The converter reorders the value heads.
        sharing: loader.choose([HeadSharing::Tiled, HeadSharing::Grouped]),
    })
}
