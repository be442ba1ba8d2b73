//! RoPE's settings as GGUF and `config.json` spell them, which is alike in all families.

use std::f64::consts::TAU;

use kvern_formats::RopePairing;

use super::{RopeSettings, usual_magnitude};
use crate::error::{Error, Result};
use crate::gguf::Section;
use crate::hf::Json;
use crate::settings::Settings;
use crate::tensors::Tensors;

const DEFAULT_BASE: f64 = 10_000.0;
const SHARE: &str = "partial_rotary_factor";
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
/// One divisor for each frequency. Converters bake Llama 3.1's scaling into it.
const DIVISORS: &str = "rope_freqs.weight";

const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";

/// As [`from_gguf`], for Mistral 3. Its files have transformers' `mscale_all_dim`, which weighs a
/// divisor of YaRN's magnitude.
pub(in crate::families) fn with_weighted_magnitude(
    keys: &Section,
    tensors: &mut Tensors,
    turned: usize,
    pairing: RopePairing,
) -> Result<RopeSettings> {
    let mut rope = from_gguf(&keys.without(LOG_MULTIPLIER), tensors, turned, pairing)?;
    if let Some(weight) = keys.positive_unless_zero(LOG_MULTIPLIER)? {
        let weighted = usual_magnitude(rope.factor, 1.0) / usual_magnitude(rope.factor, weight);
        rope.yarn_magnitude.get_or_insert(weighted);
    }
    Ok(rope)
}

/// `turned` is how many values of a head turn.
pub(in crate::families) fn from_gguf(
    keys: &Section,
    tensors: &mut Tensors,
    turned: usize,
    pairing: RopePairing,
) -> Result<RopeSettings> {
    const TYPE: &str = "rope.scaling.type";
    keys.refuse_unless("rope.dimension_count", turned as f64)?;
    keys.refuse_unless("rope.scaling.alpha", 0.0)?;
    keys.refuse_unless(LOG_MULTIPLIER, 0.0)?;
    let base = keys.positive("rope.freq_base")?.unwrap_or(DEFAULT_BASE);
    let mut rope = RopeSettings::new(keys.path(), pairing, base, turned)?;
    rope.attn_factor = keys.positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
    rope.original_context = keys.size_unless_zero("rope.scaling.original_context_length")?;

    // The second key is the older spelling.
    let factor = keys.positive_unless_zero("rope.scaling.factor")?;
    let factor = factor.or(keys.positive_unless_zero("rope.scale_linear")?).unwrap_or(1.0);
    match keys.text(TYPE)? {
        Some("none") => {}
        None | Some("linear") => rope.factor = factor,
        Some("yarn") => {
            rope.factor = factor;
            read_yarn_from_gguf(&mut rope, keys)?;
        }
        Some(other) => return Err(keys.unsupported(TYPE, other, "none, linear or yarn")),
    }

    if tensors.contains(DIVISORS) {
        let divisors = tensors.values(DIVISORS, &[turned / 2])?;
        if let Some(divisor) = divisors.iter().find(|&&divisor| divisor <= 0.0) {
            let cause = format!("tensor {DIVISORS} should be positive, but holds {divisor}");
            return Err(Error::invalid(keys.path(), cause));
        }
        rope.divisors = divisors.into_iter().map(f64::from).collect();
    }
    Ok(rope)
}

fn read_yarn_from_gguf(rope: &mut RopeSettings, keys: &Section) -> Result<()> {
    const MAGNITUDE: &str = "rope.scaling.yarn_attn_factor";
    let names = ["ext_factor", "beta_fast", "beta_slow"];
    read_ramp(rope, keys, names.map(|name| format!("rope.scaling.yarn_{name}")))?;
    // The converter writes either of two settings under this key. transformers' `attention_factor`
    // is the whole magnitude, which YaRN never makes less than 1. The other is `attn_factor`.
    match keys.positive(MAGNITUDE)? {
        Some(factor) if factor < 1.0 => warn_of_attn_factor(keys, MAGNITUDE, factor),
        magnitude => rope.yarn_magnitude = magnitude,
    }
    Ok(())
}

/// The share of a head that turns, where `config.json` states one.
pub(in crate::families) fn turned_share(config: &Json) -> Result<Option<f64>> {
    let nested = config.object("rope_parameters")?.map(|nested| nested.positive(SHARE));
    Ok(nested.transpose()?.flatten().or(config.positive(SHARE)?).map(|share| share.min(1.0)))
}

/// `share` is how much of a head turns. Any other is refused.
pub(in crate::families) fn from_hf(
    config: &Json,
    head_size: usize,
    share: f64,
) -> Result<RopeSettings> {
    config.refuse_flag_unless("rope_interleaved", false)?;
    // transformers 5 writes `rope_parameters`, which holds the base too. When someone has added
    // the older `rope_scaling` beside it, transformers lets that win.
    let parameters = config.object("rope_parameters")?;
    let scaling = config.object("rope_scaling")?;
    for settings in [Some(config), parameters.as_ref(), scaling.as_ref()].into_iter().flatten() {
        settings.refuse_unless(SHARE, share)?;
    }
    let base =
        base(config.positive("rope_theta")?.unwrap_or(DEFAULT_BASE), [&parameters, &scaling])?;
    in_halves(config, scaling.or(parameters), base, (head_size as f64 * share) as usize)
}

/// The last `rope_theta` that the objects give, or else `fallback`.
pub(in crate::families) fn base(fallback: f64, objects: [&Option<Json>; 2]) -> Result<f64> {
    let mut objects = objects.into_iter().flatten();
    objects.try_fold(fallback, |base, object| Ok(object.positive("rope_theta")?.unwrap_or(base)))
}

/// Turns `turned` values of a head, with any scaling that transformers would read from `scaling`.
pub(in crate::families) fn in_halves(
    config: &Json,
    scaling: Option<Json>,
    base: f64,
    turned: usize,
) -> Result<RopeSettings> {
    let mut rope = RopeSettings::new(config.path(), RopePairing::Halves, base, turned)?;
    let Some(scaling) = scaling else {
        return Ok(rope);
    };
    match scaling.text("rope_type")?.or(scaling.text("type")?) {
        None | Some("default") => scaling.refuse_unless("factor", 1.0)?,
        Some("linear") => rope.factor = scaling.required_positive("factor")?,
        Some("proportional") => {
            // The frequencies are those of a whole head, but the slower pairs stand still.
            let share = scaling.positive(SHARE)?.unwrap_or(1.0);
            let turning = (share * rope.divisors.len() as f64) as usize;
            rope.divisors.iter_mut().skip(turning).for_each(|divisor| *divisor = f64::INFINITY);
            rope.factor = scaling.positive("factor")?.unwrap_or(1.0);
        }
        Some("llama3") => rope.divisors = llama3_divisors(&rope, &scaling)?,
        Some("yarn") => read_yarn_from_hf(&mut rope, config, &scaling)?,
        Some(other) => {
            return Err(scaling.unsupported("rope_type", other, "default, linear, llama3 or yarn"));
        }
    }
    Ok(rope)
}

fn read_yarn_from_hf(rope: &mut RopeSettings, config: &Json, scaling: &Json) -> Result<()> {
    rope.original_context = config.size(ORIGINAL_CONTEXT)?.or(scaling.size(ORIGINAL_CONTEXT)?);
    let contexts = config.size("max_position_embeddings")?.zip(rope.original_context);
    let ratio = contexts.map(|(context, original)| context as f64 / original as f64);
    rope.factor = scaling.positive("factor")?.or(ratio).ok_or_else(|| scaling.missing("factor"))?;
    rope.rounds_ramp = scaling.flag("truncate")?.unwrap_or(true);
    read_ramp(rope, scaling, ["extrapolation_factor", "beta_fast", "beta_slow"].map(String::from))?;

    let weights = scaling
        .positive_unless_zero("mscale")?
        .zip(scaling.positive_unless_zero("mscale_all_dim")?);
    let weighted = weights.map(|(above, below)| {
        usual_magnitude(rope.factor, above) / usual_magnitude(rope.factor, below)
    });
    rope.yarn_magnitude = scaling.positive("attention_factor")?.or(weighted);
    if let Some(factor) = scaling.positive("attn_factor")?.filter(|&factor| factor != 1.0) {
        warn_of_attn_factor(scaling, "attn_factor", factor);
    }
    Ok(())
}

/// Reads which frequencies YaRN spares, and how far.
fn read_ramp(
    rope: &mut RopeSettings,
    settings: &impl Settings,
    [ext_factor, beta_fast, beta_slow]: [String; 3],
) -> Result<()> {
    rope.ext_factor = match settings.number(&ext_factor)? {
        Some(mix @ 0.0..=1.0) => mix,
        // llama.cpp writes -1 for "not set".
        None | Some(-1.0) => 1.0,
        Some(other) => return Err(settings.bad_value(&ext_factor, other, "0 to 1")),
    };
    rope.beta_fast = settings.positive_unless_zero(&beta_fast)?.unwrap_or(rope.beta_fast);
    rope.beta_slow = settings.positive_unless_zero(&beta_slow)?.unwrap_or(rope.beta_slow);
    Ok(())
}

/// Neither transformers nor llama.cpp applies this setting, so the choice is left to the user.
fn warn_of_attn_factor(settings: &impl Settings, key: &str, factor: f64) {
    tracing::warn!(
        "{}: {} is not applied, as in transformers and llama.cpp; to apply it, give \
         --yarn-attn-factor {factor}",
        settings.path().display(),
        settings.full_name(key)
    );
}

/// Pairs that turn few times within the original context are slowed by `factor`, pairs that turn
/// often are kept, and those in between get a blend.
fn llama3_divisors(rope: &RopeSettings, scaling: &Json) -> Result<Vec<f64>> {
    let factor = scaling.required_positive("factor")?;
    let few_turns = scaling.required_positive("low_freq_factor")?;
    let many_turns = scaling.required_positive("high_freq_factor")?;
    let original_context = scaling.required_size(ORIGINAL_CONTEXT)? as f64;
    if many_turns <= few_turns {
        return Err(scaling.bad_value("high_freq_factor", many_turns, "above low_freq_factor"));
    }
    let divisors = (0..rope.divisors.len()).map(|pair| {
        let turns = original_context * rope.unscaled(pair) / TAU;
        let kept = ((turns - few_turns) / (many_turns - few_turns)).clamp(0.0, 1.0);
        (kept + (1.0 - kept) / factor).recip()
    });
    Ok(divisors.collect())
}
