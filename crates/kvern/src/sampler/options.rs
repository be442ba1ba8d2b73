//! How tokens are to be chosen.

use crate::error::require;
use crate::{ModelFiles, Result};

const MAX_BREAKERS: usize = 64;
const MAX_BREAKER_BYTES: usize = 64;

/// How to choose tokens. The defaults and the order of the stages are llama.cpp's: the biases,
/// the penalties, DRY, top-n-sigma, top-k, typical, top-p, min-p, XTC, and last the temperature.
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
    /// DRY lowers the logit of a token that would make a repetition longer, by this for one of
    /// [`Self::dry_allowed_length`] tokens. Zero turns it off.
    pub dry_multiplier: f32,
    /// And by this factor more for each further token.
    pub dry_base: f32,
    /// A shorter repetition is free.
    pub dry_allowed_length: usize,
    /// How many of the last tokens it searches.
    pub dry_last_n: usize,
    /// A repetition does not reach back across any of these. They count only in an engine or a
    /// generator, which knows the tokens' texts.
    pub dry_sequence_breakers: Vec<String>,
    /// Drops the tokens whose logits are over so many standard deviations below the highest. Zero or
    /// less keeps all.
    pub top_n_sigma: f32,
    /// Keeps the tokens whose surprise is nearest the expected one, up to this probability. One keeps all.
    pub typical_p: f32,
    /// How often XTC drops all the tokens that reach its threshold, but for the least likely of them.
    pub xtc_probability: f32,
    /// That threshold, as a probability.
    pub xtc_threshold: f32,
    /// For completing code: ends the text where no continuation is likely, as llama.cpp's `infill`
    /// sampler does. It too counts only in an engine or a generator.
    pub infill: bool,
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
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_last_n: 64,
            dry_sequence_breakers: ["\n", ":", "\"", "*"].map(String::from).into(),
            top_n_sigma: -1.0,
            typical_p: 1.0,
            xtc_probability: 0.0,
            xtc_threshold: 0.1,
            infill: false,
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

    /// The defaults, but for what the model's GGUF or `generation_config.json` recommends.
    pub fn recommended(files: &ModelFiles) -> Result<Self> {
        let stated = files.recommended_sampling()?;
        let mut options = Self::default();
        for (option, value) in [
            (&mut options.temperature, stated.temperature),
            (&mut options.top_p, stated.top_p),
            (&mut options.min_p, stated.min_p),
            (&mut options.typical_p, stated.typical_p),
            (&mut options.xtc_probability, stated.xtc_probability),
            (&mut options.xtc_threshold, stated.xtc_threshold),
            (&mut options.repeat_penalty, stated.repeat_penalty),
        ] {
            *option = value.map_or(*option, |value| value as f32);
        }
        // A negative count is all of them.
        options.top_k = stated.top_k.map_or(options.top_k, |count| count.max(0.0) as usize);
        if let Some(count) = stated.repeat_last_n {
            options.repeat_last_n = if count < 0.0 { usize::MAX } else { count as usize };
        }
        options.check().map(|()| options).map_err(|error| {
            let path = files.path().display();
            crate::Error::Invalid(format!(
                "{path} recommends sampling that is out of range: {error}"
            ))
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        let SamplerOptions { temperature, top_p, min_p, repeat_penalty, .. } = *self;
        require!(temperature.is_finite(), "the temperature must be a number, not {temperature}");
        require!((0.0..=1.0).contains(&top_p), "top-p must be from 0 to 1, not {top_p}");
        require!((0.0..=1.0).contains(&min_p), "min-p must be from 0 to 1, not {min_p}");
        require!(
            repeat_penalty.is_finite() && repeat_penalty > 0.0,
            "the repeat penalty must be above 0, where 1 is none, not {repeat_penalty}"
        );
        let penalties =
            [("presence", self.presence_penalty), ("frequency", self.frequency_penalty)];
        for (name, penalty) in penalties {
            require!(penalty.is_finite(), "the {name} penalty must be a number, not {penalty}");
        }
        for (token, bias) in &self.bias {
            require!(*bias < f32::INFINITY, "the bias of token {token} cannot be {bias}");
        }
        let fractions = [
            ("typical-p", self.typical_p),
            ("XTC's probability", self.xtc_probability),
            ("XTC's threshold", self.xtc_threshold),
        ];
        for (name, fraction) in fractions {
            require!((0.0..=1.0).contains(&fraction), "{name} must be from 0 to 1, not {fraction}");
        }
        let Self { dry_multiplier, dry_base, top_n_sigma, .. } = *self;
        require!(top_n_sigma.is_finite(), "top-n-sigma must be a number, not {top_n_sigma}");
        require!(
            dry_multiplier.is_finite() && dry_multiplier >= 0.0,
            "DRY's multiplier must be 0 or more, not {dry_multiplier}"
        );
        require!(dry_base.is_finite(), "DRY's base must be a number, not {dry_base}");
        let breakers = &self.dry_sequence_breakers;
        require!(
            breakers.len() <= MAX_BREAKERS
                && breakers.iter().all(|it| it.len() <= MAX_BREAKER_BYTES),
            "DRY takes up to {MAX_BREAKERS} sequence breakers, of up to {MAX_BREAKER_BYTES} bytes"
        );
        Ok(())
    }

    /// How many tokens top-k keeps, if that is fewer than all.
    pub(super) fn kept_by_top_k(&self, vocab_size: usize) -> Option<usize> {
        if self.is_greedy() {
            Some(1)
        } else {
            Some(self.top_k).filter(|k| (1..vocab_size).contains(k))
        }
    }

    /// Whether a token is chosen with no draw.
    pub(super) fn is_greedy(&self) -> bool {
        let may_drop_the_best = self.typical_p < 1.0 || self.xtc_probability > 0.0 || self.infill;
        self.temperature <= 0.0 && !may_drop_the_best || self.top_k == 1
    }
}
