//! The fields that every generating route takes: sampling, limits and stop strings.

use kvern::{EncodeOptions, Request, Sampler, SamplerOptions};
use serde_json::{Value, json};

use crate::app::App;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::grammar::Grammar;
use crate::prompt;

pub const MAX_ALTERNATIVES: usize = 100;
/// The engine's thread looks for each stop string after each token.
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
/// Those of llama-server's samplers that there are, in the one order that they run in.
const SAMPLERS: [&str; 5] = ["penalties", "top_k", "top_p", "min_p", "temperature"];

/// Options that cannot be honoured, with the values (as JSON) that ask for nothing. Clients often
/// send all the options they know of.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("adaptive_target", &["-1"]),
    ("audio", &[]),
    ("best_of", &["1"]),
    ("dry_multiplier", &["0"]),
    ("dynatemp_range", &["0"]),
    ("echo", &["false"]),
    ("function_call", &[r#""none""#]),
    ("functions", &["[]"]),
    ("grammar", &[r#""""#]),
    ("image_data", &["[]"]),
    ("lora", &["[]"]),
    ("min_keep", &["0", "1"]),
    ("mirostat", &["0"]),
    ("modalities", &[r#"["text"]"#]),
    ("n_indent", &["0"]),
    ("post_sampling_probs", &["false"]),
    ("return_progress", &["false"]),
    ("suffix", &[r#""""#]),
    ("t_max_predict_ms", &["0", "-1"]),
    ("thinking_budget_tokens", &["-1"]),
    ("timings_per_token", &["false"]),
    ("top_n_sigma", &["-1", "0"]),
    ("typ_p", &["1"]),
    ("typical_p", &["1"]),
    ("xtc_probability", &["0"]),
];

pub struct Settings {
    pub stream: bool,
    /// How many alternatives to give with each token's probability, if that is wanted.
    pub alternatives: Option<usize>,
    pub is_reply: bool,
    sampler: SamplerOptions,
    ignore_eos: bool,
    max_tokens: Option<usize>,
    stop: Vec<String>,
    reuse: bool,
    slot: Option<usize>,
    /// How many texts each prompt gets.
    choices: usize,
}

impl Settings {
    pub fn read(app: &App, body: &Field<'_>) -> Result<Self> {
        refuse_unsupported(body)?;
        let mut sampler = sampler(app, body)?;
        let ignore_eos = body.flag("ignore_eos", !sampler.banned.is_empty())?;
        sampler.banned = if ignore_eos { app.end_tokens.clone() } else { Vec::new() };
        body.read("logit_bias", |field| add_biases(app, field, &mut sampler))?;
        Sampler::new(sampler.clone())?;

        let limit = body.any(&["n_predict", "max_completion_tokens", "max_tokens"]);
        let choices = body.any(&["n_cmpl", "n"]).map(|field| field.within(1, app.capacity()));
        let slot = body.read("id_slot", |field| match field.count()? {
            Some(_) => field.within(0, app.slots - 1).map(Some),
            None => Ok(None),
        })?;
        let alternatives = body.read("n_probs", |field| field.within(0, MAX_ALTERNATIVES))?;
        Ok(Self {
            stream: body.flag("stream", false)?,
            alternatives: alternatives.filter(|&count| count > 0),
            is_reply: false,
            sampler,
            ignore_eos,
            max_tokens: limit.map_or(Ok(None), |field| field.count())?.or(app.options.max_tokens),
            stop: body.read("stop", stop_strings)?.unwrap_or_default(),
            reuse: body.flag("cache_prompt", true)?,
            slot: slot.flatten(),
            choices: choices.unwrap_or(Ok(1))?,
        })
    }

    /// A request for each choice of each prompt.
    pub fn requests(
        &self,
        app: &App,
        prompts: &[Vec<u32>],
        grammar: Option<&Grammar>,
    ) -> Result<Vec<Request>> {
        if grammar.is_some() && self.ignore_eos {
            return Err(ApiError::field("ignore_eos", "cannot hold for a text that a schema ends"));
        }
        let (count, capacity) = (prompts.len().saturating_mul(self.choices), app.capacity());
        if count > capacity {
            let fault = format!("asks for {count} texts, and slots and queue hold {capacity}");
            return Err(ApiError::field("prompt", fault));
        }
        if let Some(prompt) = prompts.iter().find(|prompt| prompt.len() > app.context) {
            return Err(ApiError::too_long(prompt.len(), app.context));
        }
        let request = |index: usize| {
            let mut request = Request::new(prompts[index / self.choices].clone());
            request.sampler = self.sampler.clone();
            let choice = (index % self.choices) as u64;
            request.sampler.seed = self.sampler.seed.map(|seed| seed.wrapping_add(choice));
            request.max_tokens = self.max_tokens;
            request.stop.clone_from(&self.stop);
            request.reuse = self.reuse;
            request.slot = self.slot;
            request.is_reply = self.is_reply;
            request.alternatives = self.alternatives;
            request.constraint = grammar.map(Grammar::constraint);
            request
        };
        Ok((0..count).map(request).collect())
    }

    pub fn choices(&self) -> usize {
        self.choices
    }

    /// As llama-server reports them.
    pub fn to_json(&self) -> Value {
        let sampler = &self.sampler;
        let signed = |count: Option<usize>| count.map_or(-1, |count| count as i64);
        json!({
            "seed": sampler.seed.unwrap_or(RANDOM_SEED),
            "temperature": sampler.temperature,
            "top_k": sampler.top_k,
            "top_p": sampler.top_p,
            "min_p": sampler.min_p,
            "repeat_last_n": signed(Some(sampler.repeat_last_n)),
            "repeat_penalty": sampler.repeat_penalty,
            "presence_penalty": sampler.presence_penalty,
            "frequency_penalty": sampler.frequency_penalty,
            "samplers": SAMPLERS,
            "stop": self.stop,
            "n_predict": signed(self.max_tokens),
            "max_tokens": signed(self.max_tokens),
            "ignore_eos": self.ignore_eos,
            "stream": self.stream,
            "n_probs": self.alternatives.unwrap_or(0),
        })
    }
}

/// llama.cpp's -1, as it reports it.
const RANDOM_SEED: u64 = u32::MAX as u64;

fn refuse_unsupported(body: &Field<'_>) -> Result<()> {
    for (name, neutral) in UNSUPPORTED {
        let Some(field) = body.get(name) else { continue };
        let text = field.value.as_f64().map_or_else(|| field.value.to_string(), |x| x.to_string());
        if !neutral.contains(&text.as_str()) {
            let other = neutral.first().map(|value| format!(", or set it to {value}"));
            let other = other.unwrap_or_default();
            return Err(field.error(format!("is not supported: leave it out{other}")));
        }
    }
    Ok(())
}

fn sampler(app: &App, body: &Field<'_>) -> Result<SamplerOptions> {
    let mut options = app.options.sampler.clone();
    let any = (f32::MIN..=f32::MAX, "");
    for (name, option, (range, words)) in [
        ("temperature", &mut options.temperature, any.clone()),
        ("top_p", &mut options.top_p, (0.0..=1.0, "from 0 to 1")),
        ("min_p", &mut options.min_p, (0.0..=1.0, "from 0 to 1")),
        ("repeat_penalty", &mut options.repeat_penalty, (f32::MIN_POSITIVE..=f32::MAX, "above 0")),
        ("presence_penalty", &mut options.presence_penalty, any.clone()),
        ("frequency_penalty", &mut options.frequency_penalty, any),
    ] {
        if let Some(field) = body.get(name) {
            let number = Some(field.number()?).filter(|number| range.contains(number));
            *option = number.ok_or_else(|| field.expected(words))?;
        }
    }
    if let Some(count) = body.read("top_k", Field::count)? {
        options.top_k = count.unwrap_or(0);
    }
    if let Some(count) = body.read("repeat_last_n", Field::count)? {
        options.repeat_last_n = count.unwrap_or(usize::MAX);
    }
    if let Some(seed) = body.read("seed", Field::integer)? {
        options.seed = Some(seed as u64).filter(|&seed| seed != u64::MAX && seed != RANDOM_SEED);
    }
    body.read("samplers", |field| keep_samplers(field, &mut options))?;
    Ok(options)
}

/// Turns off the samplers that a list leaves out.
fn keep_samplers(field: &Field<'_>, options: &mut SamplerOptions) -> Result<()> {
    let mut kept = Vec::new();
    for item in field.items()? {
        match item.text()? {
            name if SAMPLERS.contains(&name) => kept.push(name),
            // These do nothing, since their options are refused.
            "dry" | "top_n_sigma" | "typ_p" | "typical_p" | "xtc" => {}
            _ => return Err(item.expected(&format!("one of {}", SAMPLERS.join(", ")))),
        }
    }
    if !SAMPLERS.iter().filter(|name| kept.contains(name)).eq(&kept) {
        return Err(field.error(format!("must be in the order {}", SAMPLERS.join(", "))));
    }
    for name in SAMPLERS.into_iter().filter(|name| !kept.contains(name)) {
        match name {
            "penalties" => options.repeat_last_n = 0,
            "top_k" => options.top_k = 0,
            "top_p" => options.top_p = 1.0,
            "min_p" => options.min_p = 0.0,
            _ => options.temperature = 1.0,
        }
    }
    Ok(())
}

/// OpenAI's object from ids to biases, or llama-server's pairs. A text stands for each of its
/// tokens, and a bias of `false` bans.
fn add_biases(app: &App, field: &Field<'_>, options: &mut SamplerOptions) -> Result<()> {
    let encode = |text| app.tokenizer.encode(text, EncodeOptions::default().parse_special(true));
    let mut add = |tokens: Vec<u32>, bias: &Field<'_>| {
        if bias.value == false {
            options.banned.extend(tokens);
        } else {
            let bias = bias.number()?;
            options.bias.extend(tokens.into_iter().map(|token| (token, bias)));
        }
        // The engine's thread goes through them for each token.
        if options.bias.len() + options.banned.len() > app.vocab_size + app.end_tokens.len() {
            return Err(field.error("has more entries than the vocabulary"));
        }
        Ok(())
    };
    if let Some(object) = field.value.as_object() {
        for key in object.keys() {
            let bias = field.require(key)?;
            match key.parse::<i64>().map(usize::try_from) {
                Ok(Ok(id)) if id < app.vocab_size => add(vec![id as u32], &bias)?,
                Ok(_) => return Err(bias.error("is outside the vocabulary")),
                Err(_) => add(encode(key), &bias)?,
            }
        }
        return Ok(());
    }
    for pair in field.items()? {
        let [token, bias] = &pair.items()?.take(3).collect::<Vec<_>>()[..] else {
            return Err(pair.error("must be a token and its bias"));
        };
        match token.value.as_str() {
            Some(text) => add(encode(text), bias)?,
            None => add(vec![prompt::token(app, token)?], bias)?,
        }
    }
    Ok(())
}

fn stop_strings(field: &Field<'_>) -> Result<Vec<String>> {
    let mut strings = match field.value {
        Value::String(text) => vec![text.as_str()],
        Value::Array(_) => field.items()?.map(|item| item.text()).collect::<Result<_>>()?,
        _ => return Err(field.expected("a string or an array of strings")),
    };
    strings.retain(|text| !text.is_empty());
    if strings.len() > MAX_STOPS || strings.iter().any(|text| text.len() > MAX_STOP_BYTES) {
        let fault = format!("may hold up to {MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes");
        return Err(field.error(fault));
    }
    Ok(strings.into_iter().map(str::to_owned).collect())
}
