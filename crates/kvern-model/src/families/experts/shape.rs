//! The settings of a mixture of experts.

use kvern_formats::Mixture;
use serde_json::json;

use super::names::{self, ExpertNames};
use crate::error::Result;
use crate::gguf::Section;
use crate::hf::Json;
use crate::settings::Settings;

const COUNT: &str = "expert_count";

#[derive(Clone, Copy)]
pub(in crate::families) struct ExpertShape {
    pub count: usize,
    /// How many each token chooses.
    pub used: usize,
    /// The hidden size of a routed expert.
    pub hidden: usize,
    /// The hidden size of the expert that every token uses, if there is one.
    pub shared_hidden: Option<usize>,
    /// Whether the shared expert has a router of its own, which scales its result.
    pub is_shared_gated: bool,
    pub(super) names: &'static ExpertNames,
}

impl ExpertShape {
    /// For an architecture whose files may or may not have experts.
    pub fn from_gguf_if_any(keys: &Section) -> Result<Option<Self>> {
        keys.size_unless_zero(COUNT)?.map(|_| Self::from_gguf(keys)).transpose()
    }

    pub fn from_gguf(keys: &Section) -> Result<Self> {
        refuse_other_routing_in_gguf(keys)?;
        let (count, used) = counts(keys, COUNT, "expert_used_count")?;
        // Families that have no dense blocks give the experts' size under the usual key.
        let hidden = match keys.size_unless_zero("expert_feed_forward_length")? {
            Some(hidden) => hidden,
            None => keys.required_size("feed_forward_length")?,
        };
        Ok(Self {
            count,
            used,
            hidden,
            shared_hidden: keys.size_unless_zero("expert_shared_feed_forward_length")?,
            is_shared_gated: false,
            names: &names::GGUF,
        })
    }

    /// With no shared expert. `hidden_key` is the family's name for an expert's hidden size.
    pub fn from_hf(config: &Json, hidden_key: &str, names: &'static ExpertNames) -> Result<Self> {
        const DENSE_LAYERS: &str = "mlp_only_layers";
        config.refuse_flag_unless("norm_topk_prob", true)?;
        config.refuse_unless("decoder_sparse_step", 1.0)?;
        if let Some(layers) = config.value(DENSE_LAYERS).filter(|&layers| *layers != json!([])) {
            return Err(config.unsupported(DENSE_LAYERS, layers, "[]"));
        }
        // transformers takes either name in every family.
        let count_key = match config.value("num_local_experts") {
            Some(_) => "num_local_experts",
            None => "num_experts",
        };
        let (count, used) = counts(config, count_key, "num_experts_per_tok")?;
        let hidden = config.required_size(hidden_key)?;
        Ok(Self { count, used, hidden, shared_hidden: None, is_shared_gated: false, names })
    }
}

/// The number of experts, and the number that a token chooses.
fn counts(settings: &impl Settings, count_key: &str, used_key: &str) -> Result<(usize, usize)> {
    let count = settings.required_size(count_key)?;
    let used = settings.required_size(used_key)?;
    if count > Mixture::MAX_EXPERTS {
        let limit = format!("{} or fewer", Mixture::MAX_EXPERTS);
        return Err(settings.unsupported(count_key, count, limit));
    }
    if used > count {
        return Err(settings.bad_value(used_key, used, format!("at most the {count} experts")));
    }
    if used > Mixture::MAX_USED {
        return Err(settings.unsupported(
            used_key,
            used,
            format!("{} or fewer", Mixture::MAX_USED),
        ));
    }
    Ok((count, used))
}

/// Every family here has experts in all its layers, and a softmax over the chosen logits.
fn refuse_other_routing_in_gguf(keys: &Section) -> Result<()> {
    const GATING: &str = "expert_gating_func";
    match keys.integer(GATING)? {
        // Not set, a softmax before choosing, and a softmax after. They are the same once the
        // weights add up to 1.
        None | Some(0 | 1 | 3) => {}
        Some(other) => return Err(keys.unsupported(GATING, other, "1 (softmax)")),
    }
    keys.refuse_flag_unless("expert_weights_norm", true)?;
    for key in [
        "expert_weights_scale",
        "expert_group_count",
        "moe_every_n_layers",
        "interleave_moe_layer_step",
    ] {
        // Zero means that it was not set.
        if keys.number(key)? != Some(0.0) {
            keys.refuse_unless(key, 1.0)?;
        }
    }
    for key in ["leading_dense_block_count", "swiglu_clamp_exp", "swiglu_clamp_shexp"] {
        keys.refuse_unless(key, 0.0)?;
    }
    Ok(())
}
