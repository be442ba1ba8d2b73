//! The settings that all families spell alike.

use super::experts::ExpertShape;
use crate::error::Result;
use crate::gguf::Section;
use crate::hf::Json;
use crate::settings::Settings;

/// The key of the cap on logits, in both formats. [`Shape`] refuses it unless a family has taken it.
pub(super) const LOGIT_CAP: &str = "final_logit_softcapping";

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub layers: usize,
    pub width: usize,
    /// The hidden size of a feed-forward block, or of one of its experts.
    pub hidden: usize,
    pub experts: Option<ExpertShape>,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub trained_context: usize,
    pub epsilon: f32,
    /// The factor on attention's scores, where it is not `1 / sqrt(head_size)`.
    pub scale: Option<f64>,
}

impl Shape {
    pub fn from_gguf(keys: &Section, experts: Option<ExpertShape>) -> Result<Self> {
        Self::from_gguf_with_heads(keys, keys.required_size("attention.head_count")?, experts)
    }

    /// For a family whose files do not state their number of heads.
    pub fn from_gguf_with_heads(
        keys: &Section,
        heads: usize,
        experts: Option<ExpertShape>,
    ) -> Result<Self> {
        if experts.is_none() {
            keys.refuse_unless("expert_count", 0.0)?;
        }
        for key in
            ["attention.clamp_kqv", "attention.max_alibi_bias", "attn_logit_softcapping", LOGIT_CAP]
        {
            keys.refuse_unless(key, 0.0)?;
        }
        keys.refuse_flag_unless("attention.causal", true)?;
        let width = keys.required_size("embedding_length")?;
        let head_size = keys.size("attention.key_length")?.unwrap_or(width / heads);
        keys.refuse_unless("attention.value_length", head_size as f64)?;
        Ok(Self {
            layers: keys.required_size("block_count")?,
            width,
            hidden: hidden_size(keys, "feed_forward_length", experts)?,
            experts,
            heads,
            kv_heads: shared_heads(keys, "attention.head_count_kv", heads)?,
            head_size,
            trained_context: keys.required_size("context_length")?,
            epsilon: keys.required_positive("attention.layer_norm_rms_epsilon")? as f32,
            scale: keys.positive("attention.scale")?,
        })
    }

    /// Where a family's defaults differ from those of transformers' `LlamaConfig`, it puts them in
    /// `config` first.
    pub fn from_hf(config: &Json, experts: Option<ExpertShape>) -> Result<Self> {
        const BY_LAYER: &str = "per_layer_config";
        if config.object(BY_LAYER)?.is_some_and(|layers| layers.keys().next().is_some()) {
            return Err(config.unsupported(BY_LAYER, "settings for some layers", "{}"));
        }
        config.refuse_flag_unless("is_causal", true)?;
        config.refuse_flag_unless("attention_bias", false)?;
        config.refuse_flag_unless("mlp_bias", false)?;
        config.refuse_unless("attn_logit_softcapping", 0.0)?;
        config.refuse_unless(LOGIT_CAP, 0.0)?;
        let width = config.required_size("hidden_size")?;
        let heads = config.required_size("num_attention_heads")?;
        Ok(Self {
            layers: config.required_size("num_hidden_layers")?,
            width,
            hidden: hidden_size(config, "intermediate_size", experts)?,
            experts,
            heads,
            kv_heads: shared_heads(config, "num_key_value_heads", heads)?,
            head_size: config.size("head_dim")?.unwrap_or(width / heads),
            trained_context: config.size("max_position_embeddings")?.unwrap_or(2048),
            epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            scale: None,
        })
    }

    /// A sliding window's size, unless it is absent, 0, or no limit within the trained context.
    pub fn window(&self, settings: &impl Settings, key: &str) -> Result<Option<usize>> {
        let limits = |window: &u64| (1..self.trained_context as u64).contains(window);
        Ok(settings.integer(key)?.filter(limits).map(|window| window as usize))
    }
}

/// A mixture need not state the size of a dense block, since it has none.
fn hidden_size(settings: &impl Settings, key: &str, experts: Option<ExpertShape>) -> Result<usize> {
    experts.map_or_else(|| settings.required_size(key), |experts| Ok(experts.hidden))
}

/// The number of heads that `heads` share between them; by default, none is shared.
pub(super) fn shared_heads(settings: &impl Settings, key: &str, heads: usize) -> Result<usize> {
    match settings.size(key)?.unwrap_or(heads) {
        shared if heads.is_multiple_of(shared) => Ok(shared),
        shared => Err(settings.bad_value(key, shared, format!("a divisor of the {heads} heads"))),
    }
}

pub(super) fn require_silu(config: &Json) -> Result<()> {
    match config.text("hidden_act")? {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(config.unsupported("hidden_act", other, "silu")),
    }
}

pub(super) fn require_gelu(config: &Json) -> Result<()> {
    match config.text("hidden_activation")? {
        None | Some("gelu_pytorch_tanh") => Ok(()),
        Some(other) => Err(config.unsupported("hidden_activation", other, "gelu_pytorch_tanh")),
    }
}

/// Which layers attend to every position, in a family that has another kind too.
pub(super) enum Pattern {
    /// The last of each so many.
    Every(usize),
    /// The last layer, and each so many before it.
    EveryFromEnd { interval: usize, layers: usize },
    /// By layer: whether it is of the other kind.
    Listed(Vec<bool>),
    /// Those with these indices.
    Only(Vec<u32>),
}

impl Pattern {
    /// Where the other kind has a sliding window. `usual` is the interval if the file has none.
    pub fn of_windows_in_gguf(keys: &Section, shape: &Shape, usual: usize) -> Result<Self> {
        const KEY: &str = "attention.sliding_window_pattern";
        Ok(match keys.is_array(KEY) {
            _ if keys.integer("attention.sliding_window")?.unwrap_or(0) == 0 => Self::Every(1),
            true => Self::Listed(keys.flags(KEY, shape.layers)?.unwrap_or_default()),
            false => Self::Every(keys.size(KEY)?.unwrap_or(usual)),
        })
    }

    /// The same, for a family whose files must list their layers.
    pub fn of_listed_windows_in_gguf(keys: &Section, shape: &Shape) -> Result<Self> {
        const KEY: &str = "attention.sliding_window_pattern";
        keys.flags(KEY, shape.layers)?.map(Self::Listed).ok_or_else(|| keys.missing(KEY))
    }

    /// From `layer_types`, in which the other kind is called `other`, or else from an interval.
    pub fn from_hf(config: &Json, shape: &Shape, other: &str, interval_key: &str) -> Result<Self> {
        match Self::listed_in_hf(config, shape, other)? {
            Some(listed) => Ok(listed),
            None => config.required_size(interval_key).map(Self::Every),
        }
    }

    /// From `layer_types`, if the file has that.
    pub fn listed_in_hf(config: &Json, shape: &Shape, other: &str) -> Result<Option<Self>> {
        const KEY: &str = "layer_types";
        let Some(types) = config.texts(KEY, shape.layers)? else { return Ok(None) };
        let is_other = |name| match name {
            "full_attention" => Ok(false),
            _ if name == other => Ok(true),
            _ => Err(config.unsupported(KEY, name, format!("full_attention or {other}"))),
        };
        types.into_iter().map(is_other).collect::<Result<_>>().map(Self::Listed).map(Some)
    }

    pub fn is_full(&self, layer: usize) -> bool {
        match self {
            Self::Every(interval) => (layer + 1).is_multiple_of(*interval),
            Self::EveryFromEnd { interval, layers } => {
                (layers - 1 - layer).is_multiple_of(*interval)
            }
            Self::Listed(is_other) => !is_other[layer],
            Self::Only(layers) => layers.contains(&(layer as u32)),
        }
    }
}
