//! The fields that say how tokens are chosen.

use kvern::{EncodeOptions, Sampler, SamplerOptions};
use serde_json::{Value, json};

use crate::app::App;
use crate::error::Result;
use crate::field::{Field, Kind, Object};
use crate::prompt;

/// How llama-server reports a seed of -1, which asks for a random one.
const RANDOM_SEED: u64 = u32::MAX as u64;
/// As many as the engine takes.
const MAX_BREAKERS: usize = 64;
/// A response repeats no more of the biases than this.
const MAX_REPORTED_BIASES: usize = 1024;

/// The server's defaults, with what the request changes.
pub fn read(app: &App, body: &Object<'_>, ignore_eos: bool) -> Result<SamplerOptions> {
    let mut options = app.options.sampler.clone();
    let any = (f32::MIN..=f32::MAX, "");
    let fraction = (0.0..=1.0, "from 0 to 1");
    for (names, option, (range, words)) in [
        (&["temperature"][..], &mut options.temperature, any.clone()),
        (&["top_p"], &mut options.top_p, fraction.clone()),
        (&["min_p"], &mut options.min_p, fraction.clone()),
        (&["typical_p", "typ_p"], &mut options.typical_p, fraction.clone()),
        (&["xtc_probability"], &mut options.xtc_probability, fraction.clone()),
        (&["xtc_threshold"], &mut options.xtc_threshold, fraction),
        (&["top_n_sigma"], &mut options.top_n_sigma, any.clone()),
        (&["dry_multiplier"], &mut options.dry_multiplier, (0.0..=f32::MAX, "0 or more")),
        (&["dry_base"], &mut options.dry_base, any.clone()),
        (
            &["repeat_penalty"],
            &mut options.repeat_penalty,
            (f32::MIN_POSITIVE..=f32::MAX, "above 0"),
        ),
        (&["presence_penalty"], &mut options.presence_penalty, any.clone()),
        (&["frequency_penalty"], &mut options.frequency_penalty, any),
    ] {
        if let Some(field) = body.any(names) {
            let number = Some(field.number()?).filter(|number| range.contains(number));
            *option = number.ok_or_else(|| field.expected(words))?;
        }
    }
    for (name, option, for_minus_one) in [
        ("top_k", &mut options.top_k, 0),
        ("repeat_last_n", &mut options.repeat_last_n, usize::MAX),
        ("dry_penalty_last_n", &mut options.dry_last_n, usize::MAX),
        ("dry_allowed_length", &mut options.dry_allowed_length, usize::MAX),
    ] {
        if let Some(count) = body.read(name, Field::count)? {
            *option = count.unwrap_or(for_minus_one);
        }
    }
    if let Some(field) = body.get("dry_sequence_breakers").filter(|_| options.dry_multiplier > 0.0)
    {
        let breakers =
            field.items()?.take(MAX_BREAKERS + 1).map(|item| Ok(item.text()?.into_owned()));
        options.dry_sequence_breakers = breakers.collect::<Result<_>>()?;
    }
    if let Some(seed) = body.read("seed", Field::integer)? {
        options.seed = Some(seed as u64).filter(|&seed| seed != u64::MAX && seed != RANDOM_SEED);
    }
    if let Some(field) =
        body.get("adaptive_target").filter(|field| !field.number().is_ok_and(|it| it < 0.0))
    {
        return Err(field.error("is not supported: leave it out, or set it to -1"));
    }
    body.read("samplers", |field| keep_stages(field, &mut options))?;
    options.banned = if ignore_eos { app.model.end_tokens.clone() } else { Vec::new() };
    body.read("logit_bias", |field| add_biases(app, field, &mut options))?;
    Sampler::new(options.clone())?;
    Ok(options)
}

fn keep_stages(field: &Field<'_>, options: &mut SamplerOptions) -> Result<()> {
    let names = field.items()?.map(|item| item.text()).collect::<Result<Vec<_>>>()?;
    options.keep_stages(names.iter().map(|name| &**name)).map_err(|fault| field.error(fault))
}

/// As llama-server reports them. A bias of null is a ban.
pub fn to_json(options: &SamplerOptions) -> Value {
    let biases = options.bias.iter().map(|(token, bias)| json!({ "token": token, "bias": bias }));
    let bans = options.banned.iter().map(|token| json!({ "token": token, "bias": null }));
    json!({
        "seed": options.seed.unwrap_or(RANDOM_SEED),
        "temperature": options.temperature,
        "top_k": options.top_k,
        "top_p": options.top_p,
        "min_p": options.min_p,
        "typical_p": options.typical_p,
        "top_n_sigma": options.top_n_sigma,
        "xtc_probability": options.xtc_probability,
        "xtc_threshold": options.xtc_threshold,
        "repeat_last_n": options.repeat_last_n as i64,
        "repeat_penalty": options.repeat_penalty,
        "presence_penalty": options.presence_penalty,
        "frequency_penalty": options.frequency_penalty,
        "dry_multiplier": options.dry_multiplier,
        "dry_base": options.dry_base,
        "dry_allowed_length": options.dry_allowed_length as i64,
        "dry_penalty_last_n": options.dry_last_n as i64,
        "dry_sequence_breakers": options.dry_sequence_breakers,
        // What these are when they are off.
        "mirostat": 0,
        "dynatemp_range": 0.0,
        "adaptive_target": -1.0,
        "adaptive_decay": 0.9,
        "logit_bias": Vec::from_iter(biases.chain(bans).take(MAX_REPORTED_BIASES)),
        "samplers": options.stage_names(),
    })
}

/// OpenAI's object from ids to biases, or llama-server's pairs. A text stands for each of its
/// tokens, and a bias of `false` bans.
fn add_biases(app: &App, field: &Field<'_>, options: &mut SamplerOptions) -> Result<()> {
    let model = &app.model;
    // The engine's thread goes through the entries for each token.
    let limit = model.vocab_size + model.end_tokens.len();
    let too_many = || field.error("has more entries than the vocabulary");
    let encode = |text: &str| {
        let special = EncodeOptions::default().parse_special(true);
        model.tokenizer.encode_within(text, special, limit).map_err(|_| too_many())
    };
    let mut add = |tokens: Vec<u32>, bias: &Field<'_>| {
        if bias.is_false() {
            options.banned.extend(tokens);
        } else {
            let bias = bias.number()?;
            options.bias.extend(tokens.into_iter().map(|token| (token, bias)));
        }
        if options.bias.len() + options.banned.len() > limit {
            return Err(too_many());
        }
        Ok(())
    };
    if field.kind() == Kind::Object {
        for member in field.members()? {
            let (key, bias) = member?;
            match key.parse::<i64>().map(usize::try_from) {
                Ok(Ok(id)) if id < model.vocab_size => add(vec![id as u32], &bias)?,
                Ok(_) => return Err(bias.error("is outside the vocabulary")),
                Err(_) => add(encode(&key)?, &bias)?,
            }
        }
        return Ok(());
    }
    for pair in field.items()? {
        let [token, bias] = &pair.items()?.take(3).collect::<Vec<_>>()[..] else {
            return Err(pair.error("must be a token and its bias"));
        };
        match token.kind() {
            Kind::String => add(encode(&token.text()?)?, bias)?,
            _ => add(vec![prompt::token(app, token)?], bias)?,
        }
    }
    Ok(())
}
