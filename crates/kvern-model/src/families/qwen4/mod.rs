//! The text part of Qwen4's mixtures and of Qwen3.8-Flash-Next. Their layers are those of Qwen3.5's
//! mixtures, with gates over several residual streams in place of norms, sparse attention, and a table
//! of n-grams.

mod ngrams;

use kvern_formats::{Activation, BLOCK_TOKENS, MAX_HEAD_SIZE, Norm, STRIP_COLUMNS};
use serde_json::json;

use self::ngrams::NgramShape;
use super::loader::{Loader, Name, POST_ATTENTION_NORM, scaled, sharpen};
use super::mtp::{self, Design};
use super::qwen35::{self, Mixers};
use super::rope::Rotation;
use crate::error::{Error, Result};
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::mtp::Parent;
use crate::settings::Settings;
use crate::{IndexerBlock, Layer, Mixer, Model, MtpBlock, RopeOptions, StreamGate};

pub(super) const ARCHITECTURE: &str = "qwen4exp";
/// The most streams, and the most blocks that a token chooses. Buffers grow with both.
const MAX_STREAMS: usize = 64;
const MAX_BUDGET: usize = 1 << 14;

/// The settings that Qwen3.5 lacks.
struct Additions {
    streams: usize,
    rank: usize,
    index_heads: usize,
    index_size: usize,
    /// In blocks.
    budget: usize,
    delta_gate: Activation,
    ngrams: Option<NgramShape>,
}

impl Additions {
    fn read(
        settings: &impl Settings,
        [streams, rank, heads, size, tokens]: [&str; 5],
    ) -> Result<Self> {
        let stream_count = settings.required_size(streams)?;
        if stream_count > MAX_STREAMS {
            return Err(settings.unsupported(
                streams,
                stream_count,
                format!("{MAX_STREAMS} or fewer"),
            ));
        }
        let index_size = settings.required_size(size)?;
        if !index_size.is_multiple_of(STRIP_COLUMNS) || index_size > MAX_HEAD_SIZE {
            let sizes = format!("a multiple of {STRIP_COLUMNS} up to {MAX_HEAD_SIZE}");
            return Err(settings.unsupported(size, index_size, sizes));
        }
        let (seen, most) = (settings.required_size(tokens)?, MAX_BUDGET * BLOCK_TOKENS);
        if !seen.is_multiple_of(BLOCK_TOKENS) || seen > most {
            let sizes = format!("a multiple of {BLOCK_TOKENS} up to {most}");
            return Err(settings.unsupported(tokens, seen, sizes));
        }
        Ok(Self {
            streams: stream_count,
            rank: settings.required_size(rank)?,
            index_heads: settings.required_size(heads)?,
            index_size,
            budget: seen / BLOCK_TOKENS,
            delta_gate: Activation::Sigmoid,
            ngrams: None,
        })
    }
}

fn open_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<(Loader, Layers)> {
    let experts = qwen35::experts_from_gguf(keys)?;
    let (loader, mixers) = qwen35::open_gguf(file, keys, Some(experts), options)?;
    let mut additions = Additions::read(
        keys,
        [
            "hyper_connection.count",
            "hyper_connection.low_rank",
            "attention.indexer.head_count",
            "attention.indexer.key_length",
            "attention.indexer.top_k",
        ],
    )?;
    additions.ngrams = NgramShape::from_gguf(keys, loader.shape.layers)?;
    Ok((loader, Layers { mixers, additions }))
}

pub(super) fn mtp_from_gguf(
    file: &Gguf,
    keys: &Section,
    options: &RopeOptions,
) -> Result<(MtpBlock, Parent)> {
    let (mut loader, layers) = open_gguf(file, keys, options)?;
    loader.neutral_norm = Some(Norm::neutral(loader.shape.width));
    mtp::from_side_file(loader, &layers)
}

pub(super) fn from_gguf(file: &Gguf, keys: &Section, options: &RopeOptions) -> Result<Model> {
    const RATIOS: &str = "attention.compress_ratios";
    let (loader, layers) = open_gguf(file, keys, options)?;
    let model = assemble(loader, &layers)?;
    let blocks = keys.required_size("block_count")?;
    for (index, layer) in model.layers.iter().enumerate() {
        let ratio = keys.at_layer(index, blocks).integer(RATIOS)?.unwrap_or(0);
        if matches!(layer.mixer, Mixer::Attention(_)) && ratio != BLOCK_TOKENS as u64 {
            return Err(keys.unsupported(
                RATIOS,
                format!("{ratio} in layer {index}"),
                BLOCK_TOKENS,
            ));
        }
    }
    Ok(model)
}

/// Qwen4's own files may leave out the indexer's sizes.
pub(super) fn mixture_from_hf(
    folder: &Folder,
    config: Json,
    options: &RopeOptions,
) -> Result<Model> {
    let defaults = json!({
        "indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    });
    from_hf(folder, config.with_defaults(defaults), options)
}

pub(super) fn from_hf(folder: &Folder, config: Json, options: &RopeOptions) -> Result<Model> {
    let mut config = config.with_defaults(json!({
        "num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "hc_count": 4, "hc_lowrank": 320,
    }));
    // The attention layers go by two names.
    let layers = config.required_size("num_hidden_layers")?;
    if let Some(types) = config.texts("layer_types", layers)? {
        let renamed = types.iter().map(|name| name.replace("indexed_attention", "full_attention"));
        let renamed = Vec::from_iter(renamed);
        config = config.with_field("layer_types", renamed);
    }
    let mut additions = Additions::read(
        &config,
        ["hc_count", "hc_lowrank", "indexer_n_heads", "indexer_head_dim", "indexer_budget"],
    )?;
    config.refuse_unless("indexer_kv_heads", 1.0)?;
    config.required_size("indexer_compress_ratio")?;
    config.refuse_unless("indexer_compress_ratio", BLOCK_TOKENS as f64)?;
    additions.delta_gate = match config.text("output_gate_type")? {
        Some("sigmoid") => Activation::Sigmoid,
        None | Some("silu") => Activation::Silu,
        Some(other) => {
            return Err(config.unsupported("output_gate_type", other, "sigmoid or silu"));
        }
    };
    additions.ngrams = NgramShape::from_hf(&config, layers)?;
    let experts = qwen35::experts_from_hf(&config)?;
    let (loader, mixers) = qwen35::open_hf(folder, config, Some(experts), 1.0, options)?;
    assemble(loader, &Layers { mixers, additions })
}

/// The names of a gate's norm and of its down, up and inject matrices.
macro_rules! gate_names {
    ($gguf:literal, $hf:literal) => {
        [
            [concat!($gguf, "_norm"), concat!($hf, ".hc_norm")],
            [concat!($gguf, "_down"), concat!($hf, ".input_mix_weight_down")],
            [concat!($gguf, "_up"), concat!($hf, ".input_mix_weight_up")],
            [concat!($gguf, "_inject"), concat!($hf, ".block_inject_weight")],
        ]
    };
}

/// What it takes to load a layer.
struct Layers {
    mixers: Mixers,
    additions: Additions,
}

impl Layers {
    /// The layer in hand, around its first block.
    fn complete(&self, loader: &mut Loader, mut mixer: Mixer) -> Result<Layer> {
        let Self { mixers, additions } = self;
        let gates = [
            stream_gate(loader, additions, gate_names!("hc_attn", "attn_hyper_connection"), true)?,
            stream_gate(loader, additions, gate_names!("hc_ffn", "mlp_hyper_connection"), true)?,
        ];
        if let Mixer::Attention(block) = &mut mixer {
            block.indexer = Some(indexer(loader, additions, &mixers.rotation)?);
        } else if let Mixer::DeltaNet(block) = &mut mixer {
            block.gate_activation = additions.delta_gate;
        }
        let mut layer = Layer::new(mixer, loader.feed_forward(POST_ATTENTION_NORM)?);
        layer.gates = Some(gates);
        Ok(layer)
    }
}

impl Design for Layers {
    fn layer(&self, loader: &mut Loader) -> Result<Layer> {
        let mixer = self.mixers.attention(loader)?;
        self.complete(loader, mixer)
    }

    fn output_gate(&self, loader: &mut Loader) -> Result<Option<StreamGate>> {
        let names = gate_names!("nextn.hc_head", "hyper_connection_mixer");
        stream_gate(loader, &self.additions, names, false).map(Some)
    }
}

fn assemble(mut loader: Loader, layers: &Layers) -> Result<Model> {
    let Layers { mixers, additions } = layers;
    let names = gate_names!("output_hc", "model.hyper_connection_mixer");
    let output_gate = Some(stream_gate(&mut loader, additions, names, false)?);
    loader.neutral_norm = Some(Norm::neutral(loader.shape.width));
    let mtp = mtp::take_own(&mut loader, layers);
    let model = loader.finish(ARCHITECTURE, |loader, index| {
        let mixer = mixers.load(loader, index)?;
        let mut layer = layers.complete(loader, mixer)?;
        if let Some(shape) = additions.ngrams.as_ref().filter(|shape| shape.is_in_layer(index)) {
            layer.ngrams = Some(shape.load(loader, additions.streams)?);
        }
        Ok(layer)
    })?;
    Ok(Model { output_gate, mtp, ..model })
}

fn stream_gate(
    loader: &mut Loader,
    &Additions { streams: count, rank, .. }: &Additions,
    [norm, down, up, inject]: [Name; 4],
    injects: bool,
) -> Result<StreamGate> {
    let all = count * loader.shape.width;
    loader.split(&format!("{}_inject", down[0]), [(down, rank), (inject, count)], all)?;
    Ok(StreamGate {
        count,
        // Both products and the mean over the streams divide by their number.
        norm: scaled(&loader.norm(norm, all)?, (count as f64).recip()),
        down: loader.matrix(down, rank, all)?,
        up: loader.matrix(up, all, rank)?,
        inject: injects.then(|| loader.matrix(inject, count, all)).transpose()?,
    })
}

fn indexer(
    loader: &mut Loader,
    additions: &Additions,
    rotation: &Rotation,
) -> Result<IndexerBlock> {
    // Safetensors have the two as one matrix, and no names of their own for them.
    const QUERY: Name = ["indexer.q_proj"; 2];
    const KEY: Name = ["indexer.k_proj"; 2];
    let (size, width) = (additions.index_size, loader.shape.width);
    let rows = additions.index_heads * size;
    let turned = 2 * rotation.rope.pairs();
    if !(1..=size).contains(&turned) {
        let cause = format!("RoPE cannot turn {turned} values of the indexer's heads of {size}");
        return Err(Error::invalid(loader.tensors.path(), cause));
    }
    loader.split("self_attn.indexer.index_qk_proj", [(QUERY, rows), (KEY, size)], width)?;
    let mut query_norm = loader.norm(["indexer.q_norm", "self_attn.indexer.q_layernorm"], size)?;
    sharpen(&mut query_norm, rotation);
    Ok(IndexerBlock {
        query: loader.matrix(QUERY, rows, width)?,
        key: loader.matrix(KEY, size, width)?,
        norms: [
            query_norm,
            loader.norm(["indexer.k_norm", "self_attn.indexer.k_layernorm"], size)?,
        ],
        budget: additions.budget,
    })
}
