//! The fields that every generating route takes: sampling, limits and stop strings.

use std::time::Duration;

use kvern::{Request, SamplerOptions};
use serde_json::Value;

use crate::app::App;
use crate::error::{ApiError, Result};
use crate::field::{Field, Kind, Object};
use crate::grammar::Source;
use crate::job::Submission;
use crate::{prompt, respond, sampling};

pub const MAX_ALTERNATIVES: usize = 100;
/// The engine's thread looks for each stop string after each token.
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
/// About what a text takes in the engine and in a layout, besides its prompt and settings.
const TEXT_OVERHEAD_BYTES: usize = 2048;

/// Options that cannot be honoured, with the values (as JSON) that turn them off. Clients often
/// send all the options they know of.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("audio", &[]),
    ("best_of", &["1"]),
    ("dynatemp_range", &["0"]),
    ("function_call", &[r#""none""#]),
    ("functions", &["[]"]),
    ("image_data", &["[]"]),
    ("lora", &["[]"]),
    ("min_keep", &["0", "1"]),
    ("mirostat", &["0"]),
    ("modalities", &[r#"["text"]"#]),
    ("post_sampling_probs", &["false"]),
];

pub struct Settings {
    pub stream: bool,
    /// How many alternatives to give with each token's probability, if that is wanted.
    pub alternatives: Option<usize>,
    pub is_reply: bool,
    pub reports_progress: bool,
    pub wants_timings: bool,
    /// Whether the prompt's tokens get probabilities too.
    pub scores_prompt: bool,
    sampler: SamplerOptions,
    ignore_eos: bool,
    max_tokens: Option<usize>,
    stop: Vec<String>,
    time_limit: Option<Duration>,
    min_indent: usize,
    reuse: bool,
    slot: Option<usize>,
    /// How many texts each prompt gets.
    choices: usize,
}

impl Settings {
    pub fn read(app: &App, body: &Object<'_>) -> Result<Self> {
        refuse_unsupported(body)?;
        let ignore_eos = body.flag("ignore_eos", !app.options.sampler.banned.is_empty())?;
        let sampler = sampling::read(app, body, ignore_eos)?;
        let stream = body.flag("stream", false)?;
        let stop = body.any(&["stop", "stop_sequences"]);
        let milliseconds = body.read("t_max_predict_ms", Field::integer)?.filter(|&time| time > 0);

        let limit =
            body.any(&["n_predict", "max_completion_tokens", "max_output_tokens", "max_tokens"]);
        let choices = body.any(&["n_cmpl", "n"]).map(|field| field.within(1, app.capacity()));
        let slot = body.read("id_slot", |field| match field.count()? {
            Some(_) => field.within(0, app.slots - 1).map(Some),
            None => Ok(None),
        })?;
        let alternatives = body.read("n_probs", |field| field.within(0, MAX_ALTERNATIVES))?;
        Ok(Self {
            stream,
            alternatives: alternatives.filter(|&count| count > 0),
            is_reply: false,
            reports_progress: body.flag("return_progress", false)? && stream,
            wants_timings: body.flag("timings_per_token", false)? && stream,
            scores_prompt: false,
            sampler,
            ignore_eos,
            max_tokens: limit.map_or(Ok(None), |field| field.count())?.or(app.options.max_tokens),
            stop: stop.as_ref().map(stop_strings).transpose()?.unwrap_or_default(),
            time_limit: milliseconds.map(|time| Duration::from_millis(time as u64)),
            min_indent: body.read("n_indent", Field::count)?.flatten().unwrap_or(0),
            reuse: body.flag("cache_prompt", true)?,
            slot: slot.flatten(),
            choices: choices.unwrap_or(Ok(1))?,
        })
    }

    /// For an API whose response has no place for more.
    pub fn keep_to_one_plain_text(&self) -> Result<()> {
        let name = match (self.choices, self.alternatives) {
            (1, None) => return Ok(()),
            (1, _) => "n_probs",
            _ => "n",
        };
        Err(ApiError::field(
            name,
            "is not supported here: leave it out, or use /v1/chat/completions",
        ))
    }

    /// A request for each choice of each prompt. A prompt is read only once there is room for
    /// those before it.
    pub fn submission(
        &self,
        app: &App,
        prompts: impl ExactSizeIterator<Item = Result<Vec<u32>>>,
        grammar: Option<Source>,
    ) -> Result<Submission> {
        if grammar.as_ref().is_some_and(|source| source.rules.ends_the_text()) && self.ignore_eos {
            return Err(ApiError::field("ignore_eos", "cannot hold for a text that a schema ends"));
        }
        prompt::check_count(app, prompts.len().saturating_mul(self.choices))?;
        let [grammar_bytes, matcher_bytes] =
            grammar.as_ref().map_or([0, 0], |source| source.rules.compiled_bytes());
        let lease = app.memory.request();
        lease.grow(grammar_bytes)?;

        let mut requests = Vec::new();
        let mut certain_probabilities = 0_usize;
        for prompt in prompts {
            let prompt = prompt?;
            if prompt.len() > app.context {
                return Err(app.too_long(prompt.len(), true));
            }
            let text_bytes = size_of_val(&prompt[..]) + self.bytes() + matcher_bytes;
            lease.grow(text_bytes.saturating_mul(self.choices))?;
            let mut probabilities = self.certain_probabilities(app.context - prompt.len());
            if self.scores_prompt {
                probabilities += prompt.len() * (1 + self.alternatives.unwrap_or(0));
            }
            certain_probabilities += probabilities.saturating_mul(self.choices);
            respond::check_probabilities(certain_probabilities)?;
            requests.extend((0..self.choices).map(|choice| self.request(prompt.clone(), choice)));
        }
        let Self { stream: is_stream, wants_timings, .. } = *self;
        Ok(Submission {
            places: requests.len(),
            requests,
            grammar,
            is_stream,
            wants_timings,
            lease,
        })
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
        request.time_limit = self.time_limit;
        request.min_indent = self.min_indent;
        request.reports_progress = self.reports_progress;
        request.scores_prompt = self.scores_prompt;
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

    pub fn max_tokens(&self) -> Option<usize> {
        self.max_tokens
    }

    pub fn choices(&self) -> usize {
        self.choices
    }

    /// As llama-server reports them.
    pub fn to_json(&self) -> Value {
        let limit = self.max_tokens.map_or(-1, |count| count as i64);
        let mut settings = sampling::to_json(&self.sampler);
        settings["stop"] = self.stop.clone().into();
        settings["n_predict"] = limit.into();
        settings["max_tokens"] = limit.into();
        settings["ignore_eos"] = self.ignore_eos.into();
        settings["stream"] = self.stream.into();
        settings["n_probs"] = self.alternatives.unwrap_or(0).into();
        settings
    }
}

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
