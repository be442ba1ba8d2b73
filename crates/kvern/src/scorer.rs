//! Perplexity, and what a cache type costs against f16.

use kvern_formats::PAGE_TOKENS;

use crate::error::require;
use crate::{CacheType, Device, Input, Model, Result, SequenceId, Session, SessionOptions};

/// How well a model predicted the text so far.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// The number of predictions that were scored.
    pub tokens: usize,
    /// `e` to the mean negative log-likelihood.
    pub perplexity: f64,
    /// Its standard error.
    pub perplexity_error: f64,
    /// The same predictions with an f16 cache, if that was asked for.
    pub comparison: Option<Comparison>,
}

/// How far predictions lie from those with an f16 cache. Divergences are KL(f16 ‖ chosen), in nats.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// The perplexity with the f16 cache.
    pub f16_perplexity: f64,
    /// The mean divergence.
    pub mean_divergence: f64,
    /// The divergence that 99% of the predictions stay under.
    pub p99_divergence: f64,
    /// The fraction of predictions with the same likeliest token.
    pub same_top_token: f64,
}

/// Scores chunks of text as llama-perplexity does: each from an empty cache, and only its second
/// half, so that every prediction has some context.
#[derive(Debug)]
pub struct Scorer {
    chosen: Track,
    /// Runs in step with the other, so that only one step's logits are ever held.
    f16: Option<Track>,
    divergences: Vec<f64>,
    same_top_tokens: usize,
}

impl Scorer {
    /// With `compare_with_f16`, a second session shares the weights and keeps an f16 cache.
    pub fn new(
        model: &Model,
        device: &Device,
        options: &SessionOptions,
        compare_with_f16: bool,
    ) -> Result<Self> {
        let mut options = SessionOptions { step_outputs: PAGE_TOKENS, ..options.clone() };
        options.drafts.max_tokens = Some(0);
        let chosen = Track::new(Session::new(model, device, &options)?)?;
        (options.key_type, options.value_type) = (CacheType::F16, CacheType::F16);
        options.layer_types.clear();
        let f16 = compare_with_f16.then(|| Track::new(Session::new(model, device, &options)?));
        Ok(Self { chosen, f16: f16.transpose()?, divergences: Vec::new(), same_top_tokens: 0 })
    }

    /// The session with the chosen cache types.
    pub fn session(&self) -> &Session {
        &self.chosen.session
    }

    /// Scores one more chunk, and returns the scores over all so far. For a model that expects a
    /// BOS token, the caller puts one first.
    pub fn score(&mut self, chunk: &[u32]) -> Result<Scores> {
        require!(chunk.len() >= 3, "a chunk needs at least 3 tokens, not {}", chunk.len());
        let mut position = chunk.len() / 2;
        for track in [Some(&mut self.chosen), self.f16.as_mut()].into_iter().flatten() {
            track.session.truncate(track.sequence, 0)?;
            track.session.reserve(track.sequence, chunk.len())?;
            track.session.feed(track.sequence, &chunk[..position])?;
        }
        // The last token is predicted, but predicts nothing.
        while position + 1 < chunk.len() {
            let waiting = (chunk.len() - 1 - position).min(PAGE_TOKENS);
            let count = self.chosen.session.next_chunk(self.chosen.sequence, waiting)?;
            let tokens = &chunk[position..][..count];
            let targets = &chunk[position + 1..][..count];
            self.chosen.predict(tokens, targets)?;
            if let Some(f16) = &mut self.f16 {
                f16.predict(tokens, targets)?;
                for (exact, found) in f16.predictions().zip(self.chosen.predictions()) {
                    self.divergences.push(exact.divergence(found));
                    self.same_top_tokens += usize::from(exact.top_token() == found.top_token());
                }
            }
            position += count;
        }
        Ok(self.scores())
    }

    fn scores(&mut self) -> Scores {
        let losses = &self.chosen.losses;
        let count = losses.len() as f64;
        let loss = mean(losses);
        let variance = losses.iter().map(|one| (one - loss).powi(2)).sum::<f64>() / count;
        self.divergences.sort_unstable_by(f64::total_cmp);
        Scores {
            tokens: losses.len(),
            perplexity: loss.exp(),
            perplexity_error: loss.exp() * (variance / (count - 1.0).max(1.0)).sqrt(),
            comparison: self.f16.as_ref().map(|f16| Comparison {
                f16_perplexity: mean(&f16.losses).exp(),
                mean_divergence: mean(&self.divergences),
                p99_divergence: self.divergences[(self.divergences.len() * 99).div_ceil(100) - 1],
                same_top_token: self.same_top_tokens as f64 / count,
            }),
        }
    }
}

/// One session, and how it has predicted.
#[derive(Debug)]
struct Track {
    session: Session,
    sequence: SequenceId,
    /// Each prediction's negative log-likelihood.
    losses: Vec<f64>,
    /// For each row of the last step's logits.
    log_sums: Vec<f64>,
}

impl Track {
    fn new(mut session: Session) -> Result<Self> {
        let sequence = session.add_sequence()?;
        Ok(Self { session, sequence, losses: Vec::new(), log_sums: Vec::new() })
    }

    fn predict(&mut self, tokens: &[u32], targets: &[u32]) -> Result<()> {
        self.session.step(&[Input::new(self.sequence, tokens, tokens.len())])?;
        self.log_sums.clear();
        for (logits, &target) in self.session.logits().zip(targets) {
            let size = logits.len();
            require!((target as usize) < size, "token {target} is not among the model's {size}");
            let log_sum = log_sum_exp(logits);
            self.log_sums.push(log_sum);
            self.losses.push(log_sum - f64::from(logits[target as usize]));
        }
        Ok(())
    }

    fn predictions(&self) -> impl Iterator<Item = Prediction<'_>> {
        let rows = self.session.logits().zip(&self.log_sums);
        rows.map(|(logits, &log_sum)| Prediction { logits, log_sum })
    }
}

/// A token's log-probability is its logit less `log_sum`.
#[derive(Clone, Copy)]
struct Prediction<'a> {
    logits: &'a [f32],
    log_sum: f64,
}

impl Prediction<'_> {
    fn divergence(self, other: Self) -> f64 {
        let shift = other.log_sum - self.log_sum;
        let terms = self.logits.iter().zip(other.logits).map(|(&own, &others)| {
            let probability = (own - self.log_sum as f32).exp();
            f64::from(probability) * (f64::from(own - others) + shift)
        });
        terms.sum::<f64>().max(0.0)
    }

    fn top_token(self) -> Option<usize> {
        let top = largest(self.logits);
        self.logits.iter().position(|&logit| logit == top)
    }
}

fn largest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

fn log_sum_exp(logits: &[f32]) -> f64 {
    let top = largest(logits);
    f64::from(top) + logits.iter().map(|logit| f64::from((logit - top).exp())).sum::<f64>().ln()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}
