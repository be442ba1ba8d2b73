//! IBM's Granite 3, dense or with experts: Llama with a scale on the embedding, on attention's
//! scores, on each block's result and on the logits.

use kvern_formats::RopePairing;
use serde_json::json;

use super::experts::{ExpertShape, names};
use super::llama;
use super::loader::Loader;
use super::rope::{self, Rotation};
use super::shape::{Shape, require_silu};
use crate::error::{Error, Result};
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::{Settings, is_positive};
use crate::{Model, RopeOptions};

pub(super) const DENSE: &str = "granite";
pub(super) const MIXTURE: &str = "granitemoe";

struct Scales {
    embedding: f64,
    /// Multiplies each block's result.
    residual: f64,
    /// Divides the logits.
    logits: f64,
}

impl Scales {
    fn read(settings: &impl Settings, [embedding, residual, logits]: [&str; 3]) -> Result<Self> {
        let scale = |key| Ok::<_, Error>(settings.positive_unless_zero(key)?.unwrap_or(1.0));
        Ok(Self {
            embedding: scale(embedding)?,
            residual: scale(residual)?,
            logits: scale(logits)?,
        })
    }
}

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    // Under this architecture, a false here means that no layer has RoPE.
    keys.refuse_flag_unless("rope.scaling.finetuned", true)?;
    let shape = Shape::from_gguf(keys, ExpertShape::from_gguf_if_any(keys)?)?;
    let scales = Scales::read(keys, ["embedding_scale", "residual_scale", "logit_scale"])?;
    let mut loader = Loader::from_gguf(file, shape)?;
    // The converter reorders query and key rows, as it does for Llama.
    let rope = rope::from_gguf(keys, &mut loader.tensors, shape.head_size, RopePairing::Adjacent)?;
    let rotation = loader.rotation(&rope, options)?;
    assemble(loader, &rotation, &scales)
}

pub(super) fn dense_from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    from_hf(folder, &config, None, options)
}

pub(super) fn mixture_from_hf(
    folder: &Folder,
    config: Json,
    options: &RopeOptions,
) -> Result<Model> {
    let config = config.with_defaults(json!({"num_experts": 8, "num_experts_per_tok": 2}));
    let mut experts = ExpertShape::from_hf(&config, "intermediate_size", &names::GRANITE)?;
    experts.shared_hidden = config.size_unless_zero("shared_intermediate_size")?;
    from_hf(folder, &config, Some(experts), options)
}

fn from_hf(
    folder: &Folder,
    config: &Json,
    experts: Option<ExpertShape>,
    options: &RopeOptions,
) -> Result<Model> {
    require_silu(config)?;
    let mut shape = Shape::from_hf(config, experts)?;
    shape.scale = Some(config.positive("attention_multiplier")?.unwrap_or(1.0));
    let scales =
        Scales::read(config, ["embedding_multiplier", "residual_multiplier", "logits_scaling"])?;
    let rope = rope::from_hf(config, shape.head_size, 1.0)?;
    let mut loader = Loader::from_hf(folder, config, shape)?;
    let rotation = loader.rotation(&rope, options)?;
    assemble(loader, &rotation, &scales)
}

/// The scales need no op of their own. With a residual scale `r`, we keep the stream divided by
/// `r`, so that blocks add their results to it unscaled. Only norms read the stream, and they give
/// what they would have if their epsilon is divided by `r²`. The logits' scale goes into the
/// weights of the last norm.
fn assemble(mut loader: Loader, rotation: &Rotation, scales: &Scales) -> Result<Model> {
    let epsilon = f64::from(loader.shape.epsilon) / scales.residual.powi(2);
    let embedding_scale = scales.embedding / scales.residual;
    if !is_positive(epsilon) || !is_positive(embedding_scale) {
        let cause = format!("the residual scale, {:e}, is out of range", scales.residual);
        return Err(Error::invalid(loader.tensors.path(), cause));
    }
    loader.shape.epsilon = epsilon as f32;
    let architecture = if loader.shape.experts.is_some() { MIXTURE } else { DENSE };
    let mut model =
        loader.finish(architecture, |loader, _| llama::layer(loader, rotation, None))?;
    model.embedding_scale = embedding_scale as f32;
    let weights = model.output_norm.weight.iter().map(|&weight| f64::from(weight) / scales.logits);
    model.output_norm.weight = weights.map(|weight| weight as f32).collect();
    model.logit_scale = scales.logits.recip() as f32;
    Ok(model)
}
