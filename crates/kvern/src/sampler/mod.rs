//! From logits to the next token.

mod adjust;
mod shortlist;

use std::hash::{BuildHasher, RandomState};

use kvern_formats::SplitMix64;
use kvern_ops::Candidate;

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

    /// How many tokens top-k keeps, if that is fewer than all.
    fn kept_by_top_k(&self, vocab_size: usize) -> Option<usize> {
        if self.is_greedy() {
            Some(1)
        } else {
            Some(self.top_k).filter(|k| (1..vocab_size).contains(k))
        }
    }

    /// Whether a token is chosen with no draw.
    fn is_greedy(&self) -> bool {
        self.temperature <= 0.0 || self.top_k == 1
    }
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
        let logits = adjust::whole_row(options, logits, history, adjusted, recent);
        let top_k = options.kept_by_top_k(logits.len());
        Candidate::keep_likeliest(logits, top_k.unwrap_or(1), candidates);
        let Some(&best) = candidates.first() else {
            return Err(Error::Invalid("every token is ruled out, so none can be sampled".into()));
        };
        if options.is_greedy() {
            return Ok(best.token);
        }
        let cutoffs = Cutoffs::new(options, best, logits.len(), || match top_k {
            Some(_) => total_odds(best, candidates),
            None => logits.iter().map(|&logit| odds(best, logit)).sum(),
        });
        if top_k.is_none() {
            candidates.clear();
            candidates.reserve(logits.len());
            let all = Candidate::numbered(logits, 0);
            candidates.extend(all.filter(|candidate| candidate.logit >= cutoffs.floor));
        }
        Ok(cutoffs.draw(candidates, options.temperature, random))
    }

    /// Adds to [`SamplerOptions::banned`].
    pub(crate) fn ban(&mut self, tokens: &[u32]) {
        self.options.banned.extend(tokens);
    }

    /// Moves on as choosing a token does, to keep pace with a clone that has chosen one.
    pub(crate) fn skip_draw(&mut self) {
        if !self.options.is_greedy() {
            fraction(&mut self.random);
        }
    }
}

/// A probability, in units of the likeliest token's.
fn odds(best: Candidate, logit: f32) -> f64 {
    f64::from((logit - best.logit).exp())
}

fn total_odds(best: Candidate, candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| odds(best, candidate.logit)).sum()
}

/// Where top-p and min-p cut.
struct Cutoffs {
    best: Candidate,
    /// No token with a lower logit is kept.
    floor: f32,
    /// The [`odds`] that top-p keeps. It is infinite where that keeps all.
    nucleus: f64,
}

impl Cutoffs {
    /// `total` gives the odds of all the tokens that top-k keeps.
    fn new(
        options: &SamplerOptions,
        best: Candidate,
        vocab_size: usize,
        total: impl FnOnce() -> f64,
    ) -> Self {
        let floor = best.logit + options.min_p.ln();
        if options.top_p >= 1.0 {
            return Self { best, floor, nucleus: f64::INFINITY };
        }
        let total = total();
        let nucleus = total * f64::from(options.top_p);
        // All tokens below this weigh less together than what top-p drops, so they need no sort.
        let negligible = (total - nucleus) / vocab_size as f64;
        Self { best, floor: floor.max(best.logit + (negligible.ln() as f32).min(0.0)), nucleus }
    }

    /// Cuts the candidates, and chooses among the rest. Without top-p, their order decides which
    /// token a draw means.
    fn draw(
        &self,
        candidates: &mut Vec<Candidate>,
        temperature: f32,
        random: &mut SplitMix64,
    ) -> u32 {
        let Self { best, floor, nucleus } = *self;
        candidates.retain(|candidate| candidate.logit >= floor && candidate.logit.is_finite());
        if nucleus.is_finite() {
            candidates.sort_unstable_by(Candidate::by_rank);
            let last = reach(candidates, nucleus, |logit| odds(best, logit));
            candidates.truncate(last + 1);
        }
        let weight = |logit: f32| f64::from(((logit - best.logit) / temperature).exp());
        let total: f64 = candidates.iter().map(|candidate| weight(candidate.logit)).sum();
        let chosen = reach(candidates, total * fraction(random), weight);
        candidates.get(chosen).unwrap_or(&best).token
    }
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
