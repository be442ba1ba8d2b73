//! The biases, the penalties, the bans and top-n-sigma, in that order.

use kvern_ops::Candidate;

use super::SamplerOptions;
use super::dry::Repetitions;

/// Beyond so many biases and bans, it is quicker to index a whole row than to search a shortlist.
const MOST_SEARCHES: usize = 1024;

#[derive(Clone, Debug, Default)]
pub(super) struct Scratch {
    /// The tokens that count as recent, in ascending order.
    recent: Vec<u32>,
    pub repetitions: Repetitions,
}

impl SamplerOptions {
    fn has_penalty(&self) -> bool {
        self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    pub(super) fn adjusts_logits(&self) -> bool {
        self.has_penalty()
            || !self.bias.is_empty()
            || !self.banned.is_empty()
            || self.dry_multiplier > 0.0
            || self.top_n_sigma > 0.0
    }

    fn penalties_only_lower(&self) -> bool {
        self.repeat_penalty >= 1.0 && self.presence_penalty >= 0.0 && self.frequency_penalty >= 0.0
    }

    /// The logit of a token that has come `count` times recently, which is at least once.
    fn penalised(&self, logit: f32, count: usize) -> f32 {
        let scaled =
            if logit > 0.0 { logit / self.repeat_penalty } else { logit * self.repeat_penalty };
        scaled - self.presence_penalty - self.frequency_penalty * count as f32
    }

    /// Leaves the tokens that count as recent, in ascending order.
    fn sort_recent(&self, history: &[u32], vocab_size: usize, recent: &mut Vec<u32>) {
        recent.clear();
        recent.reserve(self.repeat_last_n.min(vocab_size));
        recent.extend(&history[history.len().saturating_sub(self.repeat_last_n)..]);
        recent.sort_unstable();
    }
}

/// What is ruled out stays so, and nothing becomes infinitely likely.
fn change(logit: &mut f32, changed: impl FnOnce(f32) -> f32) {
    if logit.is_finite() {
        *logit = changed(*logit).min(f32::MAX);
    }
}

/// The adjusted logits, which are copied only if something is to change.
pub(super) fn whole_row<'a>(
    options: &SamplerOptions,
    logits: &'a [f32],
    history: &[u32],
    adjusted: &'a mut Vec<f32>,
    Scratch { recent, repetitions }: &mut Scratch,
) -> &'a [f32] {
    if !options.adjusts_logits() {
        return logits;
    }
    logits.clone_into(adjusted);
    for &(token, bias) in &options.bias {
        if let Some(logit) = adjusted.get_mut(token as usize) {
            change(logit, |logit| logit + bias);
        }
    }
    if options.has_penalty() {
        options.sort_recent(history, logits.len(), recent);
        for same in recent.chunk_by(u32::eq) {
            if let Some(logit) = adjusted.get_mut(same[0] as usize) {
                change(logit, |logit| options.penalised(logit, same.len()));
            }
        }
    }
    for (token, penalty) in repetitions.penalties(options) {
        if let Some(logit) = adjusted.get_mut(token as usize) {
            change(logit, |logit| logit - penalty);
        }
    }
    for &token in &options.banned {
        if let Some(logit) = adjusted.get_mut(token as usize) {
            *logit = f32::NEG_INFINITY;
        }
    }
    if options.top_n_sigma > 0.0 {
        keep_within_deviations(adjusted, options.top_n_sigma);
    }
    adjusted
}

fn keep_within_deviations(logits: &mut [f32], deviations: f32) {
    let possible =
        || logits.iter().filter(|logit| logit.is_finite()).map(|&logit| f64::from(logit));
    let count = possible().count() as f64;
    let mean = possible().sum::<f64>() / count;
    let variance = possible().map(|logit| (logit - mean).powi(2)).sum::<f64>() / count;
    let floor = possible().fold(f64::MIN, f64::max) - f64::from(deviations) * variance.sqrt();
    for logit in logits.iter_mut().filter(|logit| f64::from(**logit) < floor) {
        *logit = f32::NEG_INFINITY;
    }
}

/// The same for some of the tokens. False if one of the others might rise, or there is much to do.
pub(super) fn some_tokens(
    options: &SamplerOptions,
    candidates: &mut [Candidate],
    history: &[u32],
    Scratch { recent, repetitions }: &mut Scratch,
) -> bool {
    let searches = options.bias.len() + options.banned.len() + repetitions.len();
    if searches > MOST_SEARCHES || !options.penalties_only_lower() || options.top_n_sigma > 0.0 {
        return false;
    }
    for &(token, bias) in &options.bias {
        match candidates.iter_mut().find(|candidate| candidate.token == token) {
            Some(candidate) => change(&mut candidate.logit, |logit| logit + bias),
            None if bias > 0.0 => return false,
            None => {}
        }
    }
    if options.has_penalty() {
        options.sort_recent(history, candidates.len(), recent);
        for Candidate { token, logit } in &mut *candidates {
            let from_token = &recent[recent.partition_point(|other| other < token)..];
            let count = from_token.partition_point(|other| other == token);
            if count > 0 {
                change(logit, |logit| options.penalised(logit, count));
            }
        }
    }
    for (token, penalty) in repetitions.penalties(options) {
        if let Some(candidate) = candidates.iter_mut().find(|candidate| candidate.token == token) {
            change(&mut candidate.logit, |logit| logit - penalty);
        }
    }
    for &token in &options.banned {
        if let Some(candidate) = candidates.iter_mut().find(|candidate| candidate.token == token) {
            candidate.logit = f32::NEG_INFINITY;
        }
    }
    true
}
