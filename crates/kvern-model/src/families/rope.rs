//! Rotary position settings, which families spell alike, to one frequency for each pair of values.

use std::f64::consts::TAU;

use kvern_formats::{Rope, RopePairing};

use crate::error::{Error, Result};
use crate::gguf::Section;
use crate::hf::Json;
use crate::settings::Settings;
use crate::tensors::Tensors;

const DEFAULT_BASE: f64 = 10_000.0;
const SHARE: &str = "partial_rotary_factor";
/// Far above any real model, and a bound on what a header can make us allocate.
const MAX_HEAD_SIZE: usize = 4096;
/// One divisor for each frequency. Converters bake Llama 3.1's scaling into it.
const DIVISORS: &str = "rope_freqs.weight";

/// `turned` is how many values of a head turn.
pub(super) fn from_gguf(
    keys: &Section,
    tensors: &mut Tensors,
    turned: usize,
    pairing: RopePairing,
) -> Result<Rope> {
    keys.refuse_unless("rope.dimension_count", turned as f64)?;
    keys.refuse_unless("rope.scaling.attn_factor", 1.0)?;
    let base = keys.positive("rope.freq_base")?.unwrap_or(DEFAULT_BASE);
    let mut frequencies = unscaled(keys, base, turned)?;

    match keys.text("rope.scaling.type")? {
        Some("none") => {}
        None | Some("linear") => {
            // The second key is the older spelling. A factor of zero means that none was set.
            for key in ["rope.scaling.factor", "rope.scale_linear"] {
                if keys.number(key)?.is_some_and(|factor| factor != 0.0) {
                    scale_linearly(&mut frequencies, keys.required_positive(key)?);
                    break;
                }
            }
        }
        Some(other) => return Err(keys.unsupported("rope.scaling.type", other, "none or linear")),
    }
    if tensors.contains(DIVISORS) {
        for (frequency, divisor) in
            frequencies.iter_mut().zip(tensors.values(DIVISORS, &[turned / 2])?)
        {
            if divisor <= 0.0 {
                let cause = format!("tensor {DIVISORS} should be positive, but holds {divisor}");
                return Err(Error::invalid(keys.path(), cause));
            }
            *frequency /= f64::from(divisor);
        }
    }
    Ok(Rope::new(pairing, frequencies))
}

/// The share of a head that turns, where `config.json` states one.
pub(super) fn turned_share(config: &Json) -> Result<Option<f64>> {
    let nested = config.object("rope_parameters")?.map(|nested| nested.positive(SHARE));
    Ok(nested.transpose()?.flatten().or(config.positive(SHARE)?).map(|share| share.min(1.0)))
}

/// `share` is how much of a head turns. Any other is refused.
pub(super) fn from_hf(config: &Json, head_size: usize, share: f64) -> Result<Rope> {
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
pub(super) fn base(fallback: f64, objects: [&Option<Json>; 2]) -> Result<f64> {
    let mut objects = objects.into_iter().flatten();
    objects.try_fold(fallback, |base, object| Ok(object.positive("rope_theta")?.unwrap_or(base)))
}

/// Turns `turned` values of a head, with any scaling that transformers would read from `scaling`.
pub(super) fn in_halves(
    settings: &impl Settings,
    scaling: Option<Json>,
    base: f64,
    turned: usize,
) -> Result<Rope> {
    let mut frequencies = unscaled(settings, base, turned)?;
    if let Some(scaling) = scaling {
        match scaling.text("rope_type")?.or(scaling.text("type")?) {
            None | Some("default") => scaling.refuse_unless("factor", 1.0)?,
            Some("linear") => {
                scale_linearly(&mut frequencies, scaling.required_positive("factor")?)
            }
            Some("llama3") => scale_as_llama3(&mut frequencies, &scaling)?,
            Some(other) => {
                return Err(scaling.unsupported("rope_type", other, "default, linear or llama3"));
            }
        }
    }
    Ok(Rope::new(RopePairing::Halves, frequencies))
}

/// Radians per position, `[head_size / 2]`.
fn unscaled(settings: &impl Settings, base: f64, head_size: usize) -> Result<Vec<f64>> {
    if !(2..=MAX_HEAD_SIZE).contains(&head_size) || !head_size.is_multiple_of(2) {
        let instead = format!("an even head size of at most {MAX_HEAD_SIZE}");
        return Err(Error::unsupported(settings.path(), format!("head size {head_size}"), instead));
    }
    let pairs = head_size / 2;
    Ok((0..pairs).map(|pair| base.powf(-(pair as f64) / pairs as f64)).collect())
}

fn scale_linearly(frequencies: &mut [f64], factor: f64) {
    frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
}

/// Pairs that turn few times within the original context are slowed by `factor`, pairs that turn
/// often are kept, and those in between get a blend.
fn scale_as_llama3(frequencies: &mut [f64], scaling: &Json) -> Result<()> {
    let factor = scaling.required_positive("factor")?;
    let few_turns = scaling.required_positive("low_freq_factor")?;
    let many_turns = scaling.required_positive("high_freq_factor")?;
    let original_context = scaling.required_size("original_max_position_embeddings")? as f64;
    if many_turns <= few_turns {
        return Err(scaling.bad_value("high_freq_factor", many_turns, "above low_freq_factor"));
    }
    for frequency in frequencies {
        let turns = original_context * *frequency / TAU;
        let kept = ((turns - few_turns) / (many_turns - few_turns)).clamp(0.0, 1.0);
        *frequency *= kept + (1.0 - kept) / factor;
    }
    Ok(())
}
