//! The fields that every generating route takes: sampling, limits and stop strings.

use kvern::{EncodeOptions, Request, Sampler, SamplerOptions};
use serde_json::{Value, json};

use crate::app::App;
use crate::error::{ApiError, Result};
use crate::field::{Field, Kind, Object};
use crate::grammar::Source;
use crate::job::Submission;
use crate::{prompt, respond};

pub const MAX_ALTERNATIVES: usize = 100;
/// The engine's thread looks for each stop string after each token.
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
/// About what a text takes in the engine and in a layout, besides its prompt and settings.
const TEXT_OVERHEAD_BYTES: usize = 2048;
/// The samplers of llama-server that kvern has, in their fixed order.
const SAMPLERS: [&str; 5] = ["penalties", "top_k", "top_p", "min_p", "temperature"];

/// Options that cannot be honoured, with the values (as JSON) that turn them off. Clients often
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
    pub fn read(app: &App, body: &Object<'_>) -> Result<Self> {
        refuse_unsupported(body)?;
        let mut sampler = sampler(app, body)?;
        let ignore_eos = body.flag("ignore_eos", !sampler.banned.is_empty())?;
        sampler.banned = if ignore_eos { app.model.end_tokens.clone() } else { Vec::new() };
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

    /// A request for each choice of each prompt. A prompt is read only once there is room for
    /// those before it.
    pub fn submission(
        &self,
        app: &App,
        prompts: impl ExactSizeIterator<Item = Result<Vec<u32>>>,
        grammar: Option<Source>,
    ) -> Result<Submission> {
        if grammar.is_some() && self.ignore_eos {
            return Err(ApiError::field("ignore_eos", "cannot hold for a text that a schema ends"));
        }
        prompt::check_count(app, prompts.len().saturating_mul(self.choices))?;
        let [grammar_bytes, matcher_bytes] =
            grammar.as_ref().map_or([0, 0], Source::compiled_bytes);
        let lease = app.memory.request();
        lease.grow(grammar_bytes)?;

        let mut requests = Vec::new();
        let mut certain_probabilities = 0_usize;
        for prompt in prompts {
            let prompt = prompt?;
            if prompt.len() > app.context {
                return Err(ApiError::too_long(prompt.len(), true, app.context));
            }
            let text_bytes = size_of_val(&prompt[..]) + self.bytes() + matcher_bytes;
            lease.grow(text_bytes.saturating_mul(self.choices))?;
            let probabilities = self.certain_probabilities(app.context - prompt.len());
            certain_probabilities += probabilities.saturating_mul(self.choices);
            respond::check_probabilities(certain_probabilities)?;
            requests.extend((0..self.choices).map(|choice| self.request(prompt.clone(), choice)));
        }
        Ok(Submission { requests, grammar, is_stream: self.stream, lease })
    }

    fn request(&self, prompt: Vec<u32>, choice: usize) -> Request {
        let mut request = Request::new(prompt);
        request.sampler = self.sampler.clone();
        request.sampler.seed = self.sampler.seed.map(|seed| seed.wrapping_add(choice as u64));
        request.max_tokens = self.max_tokens;
        request.stop.clone_from(&self.stop);
        request.reuse = self.reuse;
        request.slot = self.slot;
        request.is_reply = self.is_reply;
        request.alternatives = self.alternatives;
        request
    }

    /// The memory of one text's copy of the settings.
    fn bytes(&self) -> usize {
        let stop: usize = self.stop.iter().map(|text| size_of_val(text) + text.len()).sum();
        let biases = size_of_val(&self.sampler.bias[..]) + size_of_val(&self.sampler.banned[..]);
        TEXT_OVERHEAD_BYTES + stop + biases
    }

    /// How many probabilities a text is sure to add to a whole response, if the context has `room`.
    /// One that may end early is refused only if it does pass the limit.
    fn certain_probabilities(&self, room: usize) -> usize {
        match self.alternatives {
            Some(alternatives) if !self.stream && self.ignore_eos && self.stop.is_empty() => {
                (1 + alternatives) * self.max_tokens.unwrap_or(room).min(room)
            }
            _ => 0,
        }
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

/// How llama-server reports a seed of -1, which asks for a random one.
const RANDOM_SEED: u64 = u32::MAX as u64;

fn refuse_unsupported(body: &Object<'_>) -> Result<()> {
    for (name, neutral) in UNSUPPORTED {
        let Some(field) = body.get(name) else { continue };
        if !normal_form(&field).is_some_and(|json| neutral.contains(&json.as_str())) {
            let other = neutral.first().map(|value| format!(", or set it to {value}"));
            let other = other.unwrap_or_default();
            return Err(field.error(format!("is not supported: leave it out{other}")));
        }
    }
    Ok(())
}

/// A short value as compact JSON, with 1.0 written as 1.
fn normal_form(field: &Field<'_>) -> Option<String> {
    let json = Some(field.json()).filter(|json| json.len() <= 256)?;
    let value: Value = serde_json::from_str(json).ok()?;
    Some(value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string()))
}

fn sampler(app: &App, body: &Object<'_>) -> Result<SamplerOptions> {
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
    let mut later = SAMPLERS.into_iter();
    for item in field.items()? {
        match &*item.text()? {
            name if SAMPLERS.contains(&name) => {
                let misplaced =
                    || field.error(format!("must be in the order {}", SAMPLERS.join(", ")));
                kept.push(later.find(|&next| next == name).ok_or_else(misplaced)?);
            }
            // These do nothing, since their options are refused.
            "dry" | "top_n_sigma" | "typ_p" | "typical_p" | "xtc" => {}
            _ => return Err(item.expected(&format!("one of {}", SAMPLERS.join(", ")))),
        }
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

fn stop_strings(field: &Field<'_>) -> Result<Vec<String>> {
    let mut strings = Vec::new();
    let mut add = |item: Field<'_>| {
        let text = item.text()?;
        if text.is_empty() {
            return Ok(());
        }
        if strings.len() == MAX_STOPS || text.len() > MAX_STOP_BYTES {
            let fault =
                format!("may hold up to {MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes");
            return Err(field.error(fault));
        }
        strings.push(text.into_owned());
        Ok(())
    };
    match field.kind() {
        Kind::String => add(field.clone())?,
        Kind::Array => field.items()?.try_for_each(add)?,
        _ => return Err(field.expected("a string or an array of strings")),
    }
    Ok(strings)
}
