//! A caller's changes to how a model turns positions, as llama.cpp's flags make them.

use std::path::Path;

use crate::error::{Error, ErrorKind, Result};

/// How RoPE is stretched over a longer context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// It is not, whatever the scale says.
    None,
    /// Every frequency is divided by the scale.
    Linear,
    /// YaRN: only the low frequencies are divided by the scale, and attention is sharpened.
    Yarn,
}

/// Overrides of a model's RoPE settings, named after llama.cpp's `--rope-*` and `--yarn-*` flags.
/// A field that is `None` keeps what the model's files say.
///
/// ```
/// use kvern_model::{ModelFiles, RopeOptions, RopeScaling};
///
/// let mut rope = RopeOptions::default();
/// rope.scaling = Some(RopeScaling::Yarn);
/// rope.scale = Some(4.0);
/// rope.yarn_orig_ctx = Some(4096);
/// let model = ModelFiles::open("../../testdata/families/qwen3/hf")?.model_with_rope(&rope)?;
/// assert_eq!(model.trained_context, 16_384);
/// # Ok::<(), kvern_model::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RopeOptions {
    /// The method. It is linear where neither this nor the files name one.
    pub scaling: Option<RopeScaling>,
    /// How many times longer the context becomes. llama.cpp's `--rope-freq-scale` is its inverse.
    pub scale: Option<f64>,
    /// The base of the frequencies, which transformers calls `rope_theta`.
    pub freq_base: Option<f64>,
    /// The context that the model had before it was stretched, in tokens.
    pub yarn_orig_ctx: Option<usize>,
    /// How far the high frequencies are spared, from 0 (linear scaling) to 1 (YaRN).
    pub yarn_ext_factor: Option<f64>,
    /// A factor on the turned values of queries and keys, on top of YaRN's own.
    pub yarn_attn_factor: Option<f64>,
    /// Pairs that turn more often than this in the original context are spared. Usually 32.
    pub yarn_beta_fast: Option<f64>,
    /// Pairs that turn less often than this in the original context are slowed in full. Usually 1.
    pub yarn_beta_slow: Option<f64>,
}

impl RopeOptions {
    /// Checks each value by itself. `path` is that of the model.
    pub(crate) fn check(&self, path: &Path) -> Result<()> {
        let refuse = |name: &str, value: f64, expected: &str| {
            let cause = format!("the RoPE option {name} should be {expected}, but is {value}");
            Err(Error::new(ErrorKind::BadOption, path, cause, "change it, or leave it out"))
        };
        for (name, value) in [
            ("scale", self.scale),
            ("freq_base", self.freq_base),
            ("yarn_orig_ctx", self.yarn_orig_ctx.map(|tokens| tokens as f64)),
            ("yarn_attn_factor", self.yarn_attn_factor),
            ("yarn_beta_fast", self.yarn_beta_fast),
            ("yarn_beta_slow", self.yarn_beta_slow),
        ] {
            if let Some(value) = value.filter(|&value| !crate::settings::is_positive(value)) {
                return refuse(name, value, "a positive number");
            }
        }
        match self.yarn_ext_factor {
            Some(mix) if !(0.0..=1.0).contains(&mix) => refuse("yarn_ext_factor", mix, "0 to 1"),
            _ => Ok(()),
        }
    }
}
