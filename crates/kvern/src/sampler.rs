//! From logits to the next token.

use std::cmp::Ordering;
use std::hash::{BuildHasher, RandomState};

use kvern_formats::SplitMix64;

use crate::error::require;
use crate::{Error, Result};

/// How to choose tokens. The defaults and the order of the stages are llama.cpp's: the biases,
/// the penalties, top-k, top-p, min-p, and last the temperature.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct SamplerOptions {
    /// Divides the logits of the tokens that the filters leave. Zero or less takes the likeliest.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities add up to this. One keeps all.
    pub top_p: f32,
    /// Drops the tokens that are less likely than this fraction of the likeliest. Zero keeps all.
    pub min_p: f32,
    /// Divides the positive logits of recent tokens, and multiplies the negative ones.
    pub repeat_penalty: f32,
    /// Is taken once from the logit of each recent token.
    pub presence_penalty: f32,
    /// Is taken from the logit of a recent token for each time that it came.
    pub frequency_penalty: f32,
    /// How many of the last tokens count as recent.
    pub repeat_last_n: usize,
    /// Tokens, and what is added to the logit of each. Minus infinity bans one.
    pub bias: Vec<(u32, f32)>,
    /// Tokens that are never chosen.
    pub banned: Vec<u32>,
    /// A seed gives the same draws on every platform. Without one, each sampler has its own.
    pub seed: Option<u64>,
}

impl Default for SamplerOptions {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repeat_last_n: 64,
            bias: Vec::new(),
            banned: Vec::new(),
            seed: None,
        }
    }
}

impl SamplerOptions {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }
}

#[derive(Debug, Clone, Copy)]
struct Candidate {
    token: u32,
    logit: f32,
}

/// Likeliest first. Ties go to the lower id, so that no result depends on the sort.
fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// Chooses tokens. After its first call it allocates nothing.
#[derive(Debug, Clone)]
pub struct Sampler {
    options: SamplerOptions,
    seed: u64,
    random: SplitMix64,
    adjusted: Vec<f32>,
    recent: Vec<u32>,
    candidates: Vec<Candidate>,
}

impl Sampler {
    /// Checks that each option is in its range.
    pub fn new(options: SamplerOptions) -> Result<Self> {
        let SamplerOptions { temperature, top_p, min_p, repeat_penalty, .. } = options;
        require!(temperature.is_finite(), "the temperature must be a number, not {temperature}");
        require!((0.0..=1.0).contains(&top_p), "top-p must be from 0 to 1, not {top_p}");
        require!((0.0..=1.0).contains(&min_p), "min-p must be from 0 to 1, not {min_p}");
        require!(
            repeat_penalty.is_finite() && repeat_penalty > 0.0,
            "the repeat penalty must be above 0, where 1 is none, not {repeat_penalty}"
        );
        let penalties =
            [("presence", options.presence_penalty), ("frequency", options.frequency_penalty)];
        for (name, penalty) in penalties {
            require!(penalty.is_finite(), "the {name} penalty must be a number, not {penalty}");
        }
        for (token, bias) in &options.bias {
            require!(*bias < f32::INFINITY, "the bias of token {token} cannot be {bias}");
        }
        // 32 bits are short enough to type back in.
        let seed = options.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32);
        let (adjusted, recent, candidates) = Default::default();
        Ok(Self { options, seed, random: SplitMix64(seed), adjusted, recent, candidates })
    }

    /// The seed in use, which repeats these draws.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The token to follow `history`, given one logit for each token of the vocabulary.
    /// A token whose logit is minus infinity is never chosen.
    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        let Self { options, random, adjusted, recent, candidates, .. } = self;
        let logits = adjust(options, logits, history, adjusted, recent);
        let top_k = if options.temperature <= 0.0 { 1 } else { options.top_k };
        let is_limited = (1..logits.len()).contains(&top_k);

        keep_likeliest(logits, if is_limited { top_k } else { 1 }, candidates);
        let Some(&best) = candidates.first() else {
            return Err(Error::Invalid("every token is ruled out, so none can be sampled".into()));
        };
        if top_k == 1 {
            return Ok(best.token);
        }

        // Probabilities are in units of the likeliest token's.
        let odds = |logit: f32| f64::from((logit - best.logit).exp());
        let mut floor = best.logit + options.min_p.ln();
        let mut nucleus = f64::INFINITY;
        if options.top_p < 1.0 {
            let total: f64 = match is_limited {
                true => candidates.iter().map(|candidate| odds(candidate.logit)).sum(),
                false => logits.iter().map(|&logit| odds(logit)).sum(),
            };
            nucleus = total * f64::from(options.top_p);
            // All tokens below this weigh less together than what top-p drops, so they need no sort.
            let negligible = (total - nucleus) / logits.len() as f64;
            floor = floor.max(best.logit + (negligible.ln() as f32).min(0.0));
        }
        if !is_limited {
            candidates.clear();
            candidates.reserve(logits.len());
            candidates.extend(numbered(logits, 0).filter(|candidate| candidate.logit >= floor));
        }
        candidates.retain(|candidate| candidate.logit >= floor && candidate.logit.is_finite());
        if nucleus.is_finite() {
            candidates.sort_unstable_by(by_rank);
            let last = reach(candidates, nucleus, odds);
            candidates.truncate(last + 1);
        }

        let weight = |logit: f32| f64::from(((logit - best.logit) / options.temperature).exp());
        let total: f64 = candidates.iter().map(|candidate| weight(candidate.logit)).sum();
        let chosen = reach(candidates, total * fraction(random), weight);
        Ok(candidates.get(chosen).unwrap_or(&best).token)
    }
}

/// The logits with the biases, the penalties and the bans applied; copied only when there are any.
fn adjust<'a>(
    options: &SamplerOptions,
    logits: &'a [f32],
    history: &[u32],
    adjusted: &'a mut Vec<f32>,
    recent: &mut Vec<u32>,
) -> &'a [f32] {
    let &SamplerOptions { repeat_penalty, presence_penalty, frequency_penalty, .. } = options;
    let has_penalty = (repeat_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0);
    if !has_penalty && options.bias.is_empty() && options.banned.is_empty() {
        return logits;
    }
    adjusted.clear();
    adjusted.extend_from_slice(logits);
    // What is ruled out stays so, and nothing becomes infinitely likely.
    let mut change = |token: u32, change: &dyn Fn(f32) -> f32| {
        if let Some(logit) = adjusted.get_mut(token as usize).filter(|logit| logit.is_finite()) {
            *logit = change(*logit).min(f32::MAX);
        }
    };
    for &(token, bias) in &options.bias {
        change(token, &|logit| logit + bias);
    }
    if has_penalty {
        recent.clear();
        recent.reserve(options.repeat_last_n.min(logits.len()));
        recent.extend(&history[history.len().saturating_sub(options.repeat_last_n)..]);
        recent.sort_unstable();
        for same in recent.chunk_by(u32::eq) {
            change(same[0], &|logit| {
                let scaled =
                    if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
                scaled - presence_penalty - frequency_penalty * same.len() as f32
            });
        }
    }
    for &token in &options.banned {
        if let Some(logit) = adjusted.get_mut(token as usize) {
            *logit = f32::NEG_INFINITY;
        }
    }
    adjusted
}

/// The natural logarithm of the probability of `token`, and the `count` likeliest tokens with theirs.
pub(crate) fn log_probabilities(
    logits: &[f32],
    token: u32,
    count: usize,
) -> (f32, Vec<(u32, f32)>) {
    let mut likeliest = Vec::new();
    keep_likeliest(logits, count.clamp(1, logits.len()), &mut likeliest);
    let best = likeliest.first().map_or(0.0, |best| best.logit);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - best).exp())).sum();
    let of = |logit: f32| logit - best - total.ln() as f32;
    let likeliest = likeliest.iter().take(count).map(|found| (found.token, of(found.logit)));
    (of(logits[token as usize]), likeliest.collect())
}

fn numbered(logits: &[f32], first: usize) -> impl Iterator<Item = Candidate> {
    logits.iter().zip(first as u32..).map(|(&logit, token)| Candidate { token, logit })
}

/// The `count` likeliest tokens in order, in one pass that mostly only compares with a threshold.
fn keep_likeliest(logits: &[f32], count: usize, candidates: &mut Vec<Candidate>) {
    const LANES: usize = 32;
    let mut threshold = f32::NEG_INFINITY;
    candidates.clear();
    candidates.reserve(2 * count + LANES);
    for (index, run) in logits.chunks(LANES).enumerate() {
        // A fold vectorises, where `any` would stop early and so would not.
        if !run.iter().fold(false, |found, &logit| found | (logit > threshold)) {
            continue;
        }
        candidates.extend(numbered(run, index * LANES).filter(|found| found.logit > threshold));
        if candidates.len() >= 2 * count {
            threshold = candidates.select_nth_unstable_by(count - 1, by_rank).1.logit;
            candidates.truncate(count);
        }
    }
    candidates.sort_unstable_by(by_rank);
    candidates.truncate(count);
}

/// The index of the candidate at which the running sum of weights reaches `target`.
fn reach(candidates: &[Candidate], target: f64, weight: impl Fn(f32) -> f64) -> usize {
    let mut sum = 0.0;
    let reached = candidates.iter().position(|candidate| {
        sum += weight(candidate.logit);
        sum >= target
    });
    reached.unwrap_or(candidates.len().saturating_sub(1))
}

/// Uniform above 0 and up to 1, so that a token of no weight is never reached.
fn fraction(random: &mut SplitMix64) -> f64 {
    ((random.next_u64() >> 11) + 1) as f64 / (1u64 << 53) as f64
}
