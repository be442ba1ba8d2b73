//! Rotary positions: from a file's settings and the caller's overrides to one frequency for each
//! pair of values. YaRN is from Peng et al., arXiv:2309.00071.

mod files;

use std::f64::consts::TAU;
use std::path::Path;

use kvern_formats::{Rope, RopePairing};

pub(super) use self::files::{
    base, from_gguf, from_hf, in_halves, turned_share, with_weighted_magnitude,
};
use crate::error::{Error, ErrorKind, Result};
use crate::settings::{MAX_SIZE, is_positive};
use crate::{RopeOptions, RopeScaling};

/// Far above any real model, and a bound on what a header can make us allocate.
const MAX_HEAD_SIZE: usize = 4096;

/// One model for every kind of scaling, as in llama.cpp: linear scaling is YaRN with an
/// `ext_factor` of 0, and no scaling has a `factor` of 1.
#[derive(Clone)]
pub(super) struct RopeSettings {
    pairing: RopePairing,
    pub base: f64,
    /// One for each pair that turns. They are all 1, except under Llama 3.1's scaling and Gemma 4's.
    divisors: Vec<f64>,
    /// How many times longer the context is than the original one.
    factor: f64,
    original_context: Option<usize>,
    ext_factor: f64,
    /// YaRN's factor on the turned values, where the file replaces the usual one.
    yarn_magnitude: Option<f64>,
    /// A further factor on the turned values.
    attn_factor: f64,
    beta_fast: f64,
    beta_slow: f64,
    /// Whether YaRN's ramp begins and ends at whole pairs.
    pub rounds_ramp: bool,
}

/// What attention needs of the settings.
pub(super) struct Rotation {
    pub rope: Rope,
    /// Multiplies the turned values of both queries and keys.
    pub magnitude: f64,
}

impl Rotation {
    /// For a layer that knows no positions.
    pub fn none() -> Self {
        Self { rope: Rope::new(RopePairing::Halves, Vec::new()), magnitude: 1.0 }
    }
}

impl RopeSettings {
    /// With no scaling. `turned` is how many values of a head turn.
    pub fn new(path: &Path, pairing: RopePairing, base: f64, turned: usize) -> Result<Self> {
        if !(2..=MAX_HEAD_SIZE).contains(&turned) || !turned.is_multiple_of(2) {
            let instead = format!("an even head size of at most {MAX_HEAD_SIZE}");
            return Err(Error::unsupported(path, format!("head size {turned}"), instead));
        }
        Ok(Self {
            pairing,
            base,
            divisors: vec![1.0; turned / 2],
            factor: 1.0,
            original_context: None,
            ext_factor: 0.0,
            yarn_magnitude: None,
            attn_factor: 1.0,
            beta_fast: 32.0,
            beta_slow: 1.0,
            rounds_ramp: true,
        })
    }

    /// The same scaling, for another base and another number of turned values.
    pub fn resized(&self, path: &Path, base: f64, turned: usize) -> Result<Self> {
        let Self { divisors, .. } = Self::new(path, self.pairing, base, turned)?;
        Ok(Self { base, divisors, ..self.clone() })
    }

    /// The context before any scaling, where the file states one.
    pub fn original_context(&self) -> Option<usize> {
        self.original_context
    }

    /// These settings with the caller's changes.
    pub fn overridden(&self, options: &RopeOptions) -> Self {
        let factor = match options.scaling {
            Some(RopeScaling::None) => 1.0,
            Some(RopeScaling::Linear | RopeScaling::Yarn) | None => {
                options.scale.unwrap_or(self.factor)
            }
        };
        let ext_factor = match options.scaling {
            Some(RopeScaling::None | RopeScaling::Linear) => 0.0,
            Some(RopeScaling::Yarn) => 1.0,
            None => self.ext_factor,
        };
        Self {
            base: options.freq_base.unwrap_or(self.base),
            factor,
            original_context: options.yarn_orig_ctx.or(self.original_context),
            ext_factor: options.yarn_ext_factor.unwrap_or(ext_factor),
            // A magnitude in the file was chosen for the file's own factor.
            yarn_magnitude: self.yarn_magnitude.filter(|_| factor == self.factor),
            attn_factor: self.attn_factor * options.yarn_attn_factor.unwrap_or(1.0),
            beta_fast: options.yarn_beta_fast.unwrap_or(self.beta_fast),
            beta_slow: options.yarn_beta_slow.unwrap_or(self.beta_slow),
            ..self.clone()
        }
    }

    /// The context that these settings reach, in a model whose files have the settings `stated`
    /// and a context of `stated_context`.
    pub fn context(&self, stated: &Self, stated_context: usize) -> usize {
        let stated_context = stated_context as f64;
        let original = self.original_context.map_or(stated_context, |tokens| tokens as f64);
        let tokens = if !self.is_yarn() && !stated.is_yarn() {
            stated_context * (self.factor / stated.factor).max(1.0)
        } else if self.factor < stated.factor {
            original * self.factor
        } else {
            // People add YaRN to a config.json, and leave its context as it was.
            stated_context.max(original * self.factor)
        };
        (tokens.round() as usize).clamp(1, MAX_SIZE)
    }

    /// `stated_context` stands in for an original context that nobody gave.
    pub fn rotation(&self, path: &Path, stated_context: usize) -> Result<Rotation> {
        self.check(path)?;
        let [first, last] = self.ramp(self.original_context.unwrap_or(stated_context));
        let frequencies = self.divisors.iter().enumerate().map(|(pair, divisor)| {
            let frequency = self.unscaled(pair) / divisor;
            if !self.is_yarn() {
                return frequency / self.factor;
            }
            let progress = ((pair as f64 - first) / (last - first).max(0.001)).clamp(0.0, 1.0);
            let spared = (1.0 - progress) * self.ext_factor;
            frequency * (spared + (1.0 - spared) / self.factor)
        });
        let rope = Rope::new(self.pairing, frequencies.collect());
        Ok(Rotation { rope, magnitude: self.magnitude() })
    }

    fn is_yarn(&self) -> bool {
        self.ext_factor != 0.0
    }

    /// Radians for each position, before any scaling.
    fn unscaled(&self, pair: usize) -> f64 {
        self.base.powf(-(pair as f64) / self.divisors.len() as f64)
    }

    /// The pairs between which YaRN goes from sparing a frequency to slowing it in full.
    fn ramp(&self, original_context: usize) -> [f64; 2] {
        let pairs = self.divisors.len() as f64;
        let pair_with =
            |turns: f64| pairs * (original_context as f64 / (turns * TAU)).log(self.base);
        let mut first = pair_with(self.beta_fast);
        let mut last = pair_with(self.beta_slow);
        if self.rounds_ramp {
            first = first.floor();
            last = last.ceil();
        }
        // The upper limit counts values, not pairs, in both transformers and llama.cpp.
        [first.max(0.0), last.min(2.0 * pairs - 1.0)]
    }

    fn magnitude(&self) -> f64 {
        let yarn = self.yarn_magnitude.unwrap_or(usual_magnitude(self.factor, 1.0));
        self.attn_factor * if self.is_yarn() { yarn } else { 1.0 }
    }

    /// Checks what depends on several values, each of which may be the file's or the caller's.
    fn check(&self, path: &Path) -> Result<()> {
        let Self { base, beta_fast, beta_slow, .. } = *self;
        let cause = if self.is_yarn() && base <= 1.0 {
            format!("YaRN needs a RoPE base above 1, not {base}")
        } else if self.is_yarn() && beta_fast < beta_slow {
            format!("YaRN's beta_fast, {beta_fast}, is below its beta_slow, {beta_slow}")
        } else if !is_positive(self.magnitude().powi(2)) {
            format!("RoPE's attention factor, {:e}, is out of range", self.magnitude())
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Invalid, path, cause, "check the RoPE settings and options"))
    }
}

/// The paper's `sqrt(1 / t)`, with a weight on its logarithm.
fn usual_magnitude(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}
