//! The counts and times that the routes report, under llama-server's names.

use std::time::Duration;

use kvern::{Outcome, Progress, Stop, Summary};
use serde_json::{Value, json};

/// How a request ended.
pub struct Ending {
    pub outcome: Outcome,
    /// What its tokens take as stored, and would take in f16.
    pub cache_bytes: [u64; 2],
}

impl Ending {
    pub fn predicted(&self) -> usize {
        predicted(&self.outcome.summary)
    }

    pub fn stop_type(&self) -> &'static str {
        match self.outcome.summary.stop {
            Some(Stop::End) => "eos",
            Some(Stop::StopString) => "word",
            _ => "limit",
        }
    }

    pub fn finish_reason(&self) -> &'static str {
        if self.stop_type() == "limit" { "length" } else { "stop" }
    }

    pub fn timings(&self) -> Value {
        timings(&self.outcome.summary)
    }

    pub fn cache(&self, context: usize) -> Value {
        let [bytes, f16_bytes] = self.cache_bytes;
        let summary = self.outcome.summary;
        let tokens = (summary.prompt_tokens + summary.generated_tokens).min(context);
        json!({ "bytes": bytes, "f16_bytes": f16_bytes, "tokens": tokens, "context": context })
    }
}

/// The generated tokens as llama-server counts them, with one that ends the text.
fn predicted(summary: &Summary) -> usize {
    summary.generated_tokens + usize::from(summary.stop == Some(Stop::End))
}

/// The first token comes from the prompt's logits, so the speed is that of the others.
pub fn timings(summary: &Summary) -> Value {
    let Summary { prompt_tokens, reused_tokens, decode_steps, .. } = *summary;
    let prompt_n = prompt_tokens - reused_tokens;
    let prompt_ms = milliseconds(summary.prompt_time);
    let predicted_ms = milliseconds(summary.decode_time);
    let mut timings = json!({
        "cache_n": reused_tokens,
        "prompt_n": prompt_n,
        "prompt_ms": prompt_ms,
        "prompt_per_token_ms": ratio(prompt_ms, prompt_n as f64),
        "prompt_per_second": ratio(1e3 * prompt_n as f64, prompt_ms),
        "predicted_n": predicted(summary),
        "predicted_ms": predicted_ms,
        "predicted_per_token_ms": ratio(predicted_ms, decode_steps as f64),
        "predicted_per_second": ratio(1e3 * decode_steps as f64, predicted_ms),
    });
    if summary.drafted_tokens > 0 {
        timings["draft_n"] = summary.drafted_tokens.into();
        timings["draft_n_accepted"] = summary.accepted_tokens.into();
    }
    timings
}

/// The same while the prompt is still being computed.
pub fn timings_so_far(progress: &Progress) -> Value {
    let mut summary = Summary::default();
    summary.prompt_tokens = progress.done_tokens;
    summary.reused_tokens = progress.reused_tokens;
    summary.prompt_time = progress.time;
    timings(&summary)
}

pub fn progress(progress: &Progress) -> Value {
    json!({
        "total": progress.prompt_tokens,
        "cache": progress.reused_tokens,
        "processed": progress.done_tokens,
        "time_ms": progress.time.as_millis() as u64,
    })
}

/// Sums over the requests that have ended.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub completed: u64,
    pub cancelled: u64,
    pub evaluated_tokens: usize,
    pub reused_tokens: usize,
    pub predicted_tokens: usize,
    pub decode_steps: usize,
    /// Those of them that were drafted, and so took no pass of their own.
    pub accepted_tokens: usize,
    pub longest: usize,
    pub prompt_time: Duration,
    pub decode_time: Duration,
}

impl Totals {
    pub fn add(&mut self, ending: &Ending) {
        let summary = ending.outcome.summary;
        self.completed += 1;
        self.evaluated_tokens += summary.prompt_tokens - summary.reused_tokens;
        self.reused_tokens += summary.reused_tokens;
        self.predicted_tokens += ending.predicted();
        self.decode_steps += summary.decode_steps;
        self.accepted_tokens += summary.accepted_tokens;
        self.longest = self.longest.max(summary.prompt_tokens + summary.decode_steps);
        self.prompt_time += summary.prompt_time;
        self.decode_time += summary.decode_time;
    }
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

/// Zero when there is nothing to divide by, since JSON has no infinity.
pub fn ratio(above: f64, below: f64) -> f64 {
    if below > 0.0 { above / below } else { 0.0 }
}
