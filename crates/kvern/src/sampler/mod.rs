//! From logits to the next token.

mod adjust;
mod dry;
mod filters;
mod options;
mod shortlist;
mod stages;

use std::hash::{BuildHasher, RandomState};

use kvern_formats::SplitMix64;
use kvern_ops::Candidate;

use self::adjust::Scratch;
pub use self::options::SamplerOptions;
use crate::{Error, Result, Tokenizer};

/// Chooses tokens. After its first call it allocates nothing.
#[derive(Debug, Clone)]
pub struct Sampler {
    options: SamplerOptions,
    seed: u64,
    random: SplitMix64,
    /// For the stages that go by the tokens' texts.
    tokenizer: Option<Tokenizer>,
    adjusted: Vec<f32>,
    scratch: Scratch,
    candidates: Vec<Candidate>,
}

impl Sampler {
    /// Checks that each option is in its range.
    pub fn new(options: SamplerOptions) -> Result<Self> {
        options.check()?;
        // 32 bits are short enough to type back in.
        let seed = options.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32);
        let (adjusted, scratch, candidates) = Default::default();
        let random = SplitMix64(seed);
        Ok(Self { options, seed, random, tokenizer: None, adjusted, scratch, candidates })
    }

    /// The seed in use, which repeats these draws.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The token to follow `history`, given one logit for each token of the vocabulary.
    /// A token whose logit is minus infinity is never chosen.
    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        let Self { options, random, tokenizer, adjusted, scratch, candidates, .. } = self;
        scratch.repetitions.find(options, history, tokenizer.as_ref());
        let logits = adjust::whole_row(options, logits, history, adjusted, scratch);
        let top_k = options.kept_by_top_k(logits.len());
        Candidate::keep_likeliest(logits, top_k.unwrap_or(1), candidates);
        let Some(&best) = candidates.first() else {
            return Err(Error::Invalid("every token is ruled out, so none can be sampled".into()));
        };
        if options.is_greedy() {
            return Ok(best.token);
        }
        let mut keep_from = |floor: f32| {
            candidates.clear();
            candidates.reserve(logits.len());
            candidates.extend(Candidate::numbered(logits, 0).filter(|it| it.logit >= floor));
        };
        let cutoffs = if top_k.is_some() {
            Cutoffs::among(options, candidates, logits.len())
        } else if options.typical_p < 1.0 {
            keep_from(f32::MIN);
            Cutoffs::among(options, candidates, logits.len())
        } else {
            let total = || logits.iter().map(|&logit| odds(best, logit)).sum();
            let cutoffs = Cutoffs::new(options, best, logits.len(), total);
            keep_from(cutoffs.floor);
            cutoffs
        };
        Ok(cutoffs.draw(candidates, options, tokenizer.as_ref(), random))
    }

    /// Bans the tokens that the model must never give, and lets stages go by the tokens' texts.
    pub(crate) fn set_tokenizer(&mut self, tokenizer: &Tokenizer) {
        self.options.banned.extend(tokenizer.suppressed_tokens());
        self.tokenizer = Some(tokenizer.clone());
    }

    /// Moves on as choosing a token does, to keep pace with a clone that has chosen one.
    pub(crate) fn skip_draw(&mut self) {
        if !self.options.is_greedy() {
            for _ in 0..1 + usize::from(self.options.xtc_probability > 0.0) {
                fraction(&mut self.random);
            }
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

    /// For candidates that are all that top-k keeps, of which this first drops the untypical.
    fn among(options: &SamplerOptions, candidates: &mut Vec<Candidate>, vocab_size: usize) -> Self {
        if options.typical_p < 1.0 {
            filters::keep_typical(candidates, options.typical_p);
        }
        let best = candidates[0];
        Self::new(options, best, vocab_size, || total_odds(best, candidates))
    }

    /// Cuts the candidates, and chooses among the rest. Without top-p, their order decides which
    /// token a draw means.
    fn draw(
        &self,
        candidates: &mut Vec<Candidate>,
        options: &SamplerOptions,
        tokenizer: Option<&Tokenizer>,
        random: &mut SplitMix64,
    ) -> u32 {
        let Self { mut best, floor, nucleus } = *self;
        candidates.retain(|candidate| candidate.logit >= floor && candidate.logit.is_finite());
        if nucleus.is_finite() {
            candidates.sort_unstable_by(Candidate::by_rank);
            let last = reach(candidates, nucleus, |logit| odds(best, logit));
            candidates.truncate(last + 1);
        }
        if options.xtc_probability > 0.0 && fraction(random) <= f64::from(options.xtc_probability) {
            filters::exclude_top_choices(candidates, options.xtc_threshold);
            best = candidates[0];
        }
        if let Some(tokenizer) = tokenizer.filter(|_| options.infill) {
            filters::keep_for_infill(candidates, tokenizer);
            best = candidates[0];
        }
        let temperature = options.temperature.max(f32::MIN_POSITIVE);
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
