//! The text part of Gemma 4. As in Gemma 3, most layers have a window, and each block ends in a norm.
//! The full layers have wider heads, and values have a norm too.
//!
//! The mixture has experts beside each dense block. In the E sizes the later layers read earlier
//! ones' caches, and a second embedding feeds every layer.

mod design;

use std::f64::consts::FRAC_1_SQRT_2;

use kvern_formats::{Activation, Gating, Matrix, Norm, WeightType};
use serde_json::json;

use self::design::{Design, Kind};
use super::experts::ExpertShape;
use super::loader::{
    ATTENTION_OUTPUT, Extras, Loader, MIXER_NORM, POST_ATTENTION_NORM, POST_FEED_FORWARD_NORM,
    PRE_FEED_FORWARD_NORM, QUERY, QUERY_NORM, scaled,
};
use super::shape::Shape;
use crate::error::{Error, Result};
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::{
    Attention, Layer, LayerEmbedding, LayerInput, Mixer, Model, ParallelExperts, RopeOptions,
};

pub(super) const ARCHITECTURE: &str = "gemma4";
/// A weight of the experts' norm is raised to this share of the largest. See [`parallel_experts`].
const LEAST_WEIGHT: f32 = 1.0 / 65_536.0;

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    let (loader, design) = design::from_gguf(file, keys, options)?;
    assemble(loader, &design)
}

pub(super) fn from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    let (loader, design) = design::from_hf(folder, config, options)?;
    assemble(loader, &design)
}

/// The 12B model, whose settings have other defaults.
pub(super) fn unified_from_hf(
    folder: &Folder,
    config: Json,
    options: &RopeOptions,
) -> Result<Model> {
    let defaults = json!({"max_position_embeddings": 262_144, "sliding_window": 1024});
    let config = config.with_defaults(defaults).with_field("hidden_size_per_layer_input", 0);
    from_hf(folder, config, options)
}

fn assemble(mut loader: Loader, design: &Design) -> Result<Model> {
    let Shape { width, hidden, .. } = loader.shape;
    let layer_embedding = design.input_size.map(|size| layer_embedding(&mut loader, size));
    let layer_embedding = layer_embedding.transpose()?;
    // The latest attention with a cache of its own: a windowed one, and a full one.
    let mut latest: [Option<Attention>; 2] = [None, None];
    let model = loader.finish(ARCHITECTURE, |loader, index| {
        let is_full = design.pattern.is_full(index);
        let latest = &mut latest[usize::from(is_full)];
        let attention = if index < design.own_caches {
            let own = attention(loader, if is_full { &design.full } else { &design.windowed })?;
            *latest = Some(Attention { cache_of_layer: Some(index), ..own.clone() });
            own
        } else {
            let cause = format!("layer {index} shares a cache, but no layer of its kind has one");
            let source = latest.clone().ok_or_else(|| Error::invalid(loader.tensors.path(), cause));
            attention_over(loader, source?)?
        };

        loader.shape.hidden = if index < design.own_caches { hidden } else { design.later_hidden };
        let mut feed_forward = loader.feed_forward(PRE_FEED_FORWARD_NORM)?;
        feed_forward.activation = Activation::Gelu;
        feed_forward.post_norm = Some(loader.norm(POST_FEED_FORWARD_NORM, width)?);
        feed_forward.parallel_experts =
            design.experts.map(|shape| parallel_experts(loader, shape)).transpose()?;

        let mut layer = Layer::new(Mixer::Attention(attention), feed_forward);
        layer.input = design.input_size.map(|size| layer_input(loader, index, size)).transpose()?;
        const SCALE: [&str; 2] = ["layer_output_scale.weight", "layer_scalar"];
        if loader.contains(SCALE, "") {
            layer.scale = loader.values(SCALE, "", &[1])?[0];
        }
        Ok(layer)
    })?;
    let logit_cap = design.logit_cap.map(|cap| cap as f32);
    Ok(Model { embedding_scale: (width as f32).sqrt(), layer_embedding, logit_cap, ..model })
}

fn attention(loader: &mut Loader, kind: &Kind) -> Result<Attention> {
    let Kind { head_size, kv_heads, window, .. } = *kind;
    loader.shape = Shape { head_size, kv_heads, scale: Some(1.0), ..loader.shape };
    let values_are_keys = !loader.has_values();
    let extras = Extras { head_norms: true, values_are_keys, ..Extras::default() };
    let attention = loader.attention(&kind.rotation, extras)?;
    Ok(Attention {
        window,
        value_norm: Some(loader.uniform_norm(1.0, head_size)),
        post_norm: Some(loader.norm(POST_ATTENTION_NORM, loader.shape.width)?),
        ..attention
    })
}

/// Attention with the layer's own queries, over the cache that `source` names.
fn attention_over(loader: &mut Loader, source: Attention) -> Result<Attention> {
    let width = loader.shape.width;
    let inner = source.heads * source.head_size;
    // Some files have weights for keys and values here too, which nothing reads.
    let unused = loader.choose([
        ["attn_k.", "attn_v.", "attn_k_norm."],
        ["self_attn.k_proj.", "self_attn.v_proj.", "self_attn.k_norm."],
    ]);
    let unused = unused.map(|name| loader.in_layer(name));
    loader.tensors.discard(|name| unused.iter().any(|start| name.starts_with(start)));

    let query_norm = loader.norm(QUERY_NORM, source.head_size)?;
    Ok(Attention {
        norm: loader.norm(MIXER_NORM, width)?,
        query: loader.linear(QUERY, inner, false)?,
        head_norms: source.head_norms.clone().map(|[_, key_norm]| [query_norm, key_norm]),
        output: loader.matrix(ATTENTION_OUTPUT, width, inner)?,
        post_norm: Some(loader.norm(POST_ATTENTION_NORM, width)?),
        ..source
    })
}

/// The router's norm has other weights than the experts'. One norm serves both if each column of the
/// router is multiplied by the ratio of the two, for which no weight of the experts' may be near 0.
fn parallel_experts(loader: &mut Loader, shape: ExpertShape) -> Result<ParallelExperts> {
    let width = loader.shape.width;
    let router_weights = loader.values(["ffn_gate_inp.scale", "router.scale"], "", &[width])?;
    let expert_scales =
        loader.values(["ffn_down_exps.scale", "router.per_expert_scale"], "", &[shape.count])?;
    let stored = loader.norm(["pre_ffw_norm_2", "pre_feedforward_layernorm_2"], width)?;
    let largest = stored.weight.iter().fold(f32::EPSILON, |most, weight| most.max(weight.abs()));
    let raised = |weight: &f32| weight.abs().max(LEAST_WEIGHT * largest).copysign(*weight);
    let norm = Norm::new(Vec::from_iter(stored.weight.iter().map(raised)), stored.epsilon);

    let mut mixture = loader.mixture(shape)?;
    mixture.gating = Gating::Gelu;
    mixture.router.expert_scales = Some(expert_scales);
    let router = &mixture.router.matrix;
    let factor = router.scale() / (width as f32).sqrt();
    let mut values = vec![0.0; shape.count * width];
    router.ty().decode(router.data(), &mut values);
    let ratios = router_weights.iter().zip(&*norm.weight).map(|(own, other)| factor * own / other);
    let values = values.iter().zip(ratios.cycle()).map(|(value, ratio)| value * ratio);
    let bytes = Vec::from_iter(values.flat_map(f32::to_le_bytes));
    mixture.router.matrix = Matrix::new(WeightType::F32, shape.count, width, bytes.into())
        .expect("it has the shape of the stored one");

    let result_norms = [
        loader.norm(["post_ffw_norm_1", "post_feedforward_layernorm_1"], width)?,
        loader.norm(["post_ffw_norm_2", "post_feedforward_layernorm_2"], width)?,
    ];
    Ok(ParallelExperts { norm, mixture, result_norms })
}

/// The two parts are each divided by `sqrt(2)`. The projection is divided by `sqrt(width)` before its
/// norm, which is the same as a larger epsilon.
fn layer_embedding(loader: &mut Loader, size: usize) -> Result<LayerEmbedding> {
    let Shape { layers, width, .. } = loader.shape;
    let mut norm = loader.norm(["per_layer_proj_norm", "model.per_layer_projection_norm"], size)?;
    norm.epsilon *= width as f32;
    let table_name = ["per_layer_token_embd", "model.embed_tokens_per_layer"];
    let projection_name = ["per_layer_model_proj", "model.per_layer_model_projection"];
    Ok(LayerEmbedding {
        table: loader.matrix(table_name, loader.vocab_size, layers * size)?,
        scale: (size as f32 / 2.0).sqrt(),
        projection: loader.matrix(projection_name, layers * size, width)?,
        norm: scaled(&norm, FRAC_1_SQRT_2),
    })
}

fn layer_input(loader: &mut Loader, index: usize, size: usize) -> Result<LayerInput> {
    let width = loader.shape.width;
    Ok(LayerInput {
        offset: index * size,
        gate: loader.matrix(["inp_gate", "per_layer_input_gate"], size, width)?,
        output: loader.matrix(["proj", "per_layer_projection"], width, size)?,
        post_norm: loader.norm(["post_norm", "post_per_layer_input_norm"], width)?,
    })
}
