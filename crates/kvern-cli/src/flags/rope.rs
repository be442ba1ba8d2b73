//! llama.cpp's flags for stretching a model's context.

use anyhow::Result;
use clap::{Args, ValueEnum};
use kvern::{Model, ModelFiles, RopeOptions, RopeScaling};

#[derive(Clone, Copy, ValueEnum)]
enum Scaling {
    None,
    Linear,
    Yarn,
}

/// A number, or the value with which llama.cpp's flag asks for the model's own.
#[derive(Clone, Copy)]
struct Override(Option<f64>);

#[derive(Args)]
#[command(next_help_heading = "RoPE (each default is the model's own)")]
pub struct RopeFlags {
    /// How the context is stretched; linear if the model names no method
    #[arg(long, value_name = "METHOD")]
    rope_scaling: Option<Scaling>,
    /// How many times longer the context becomes
    #[arg(long, value_name = "N", value_parser = positive)]
    rope_scale: Option<f64>,
    /// The inverse of --rope-scale
    #[arg(long, value_name = "N", value_parser = positive_unless_zero)]
    #[arg(overrides_with = "rope_scale")]
    rope_freq_scale: Option<Override>,
    /// The base of the frequencies
    #[arg(long, value_name = "N", value_parser = positive_unless_zero)]
    rope_freq_base: Option<Override>,
    /// The context before it was stretched, in tokens
    #[arg(long, value_name = "N")]
    yarn_orig_ctx: Option<u32>,
    /// How far high frequencies are spared, from 0 (linear scaling) to 1
    #[arg(long, value_name = "N", value_parser = share_unless_negative)]
    yarn_ext_factor: Option<Override>,
    /// A factor on the turned values of queries and keys, on top of YaRN's own
    #[arg(long, value_name = "N", value_parser = positive_unless_negative)]
    yarn_attn_factor: Option<Override>,
    /// Pairs with fewer turns than this in the original context are slowed in full
    #[arg(long, value_name = "N", value_parser = positive_unless_negative)]
    yarn_beta_slow: Option<Override>,
    /// Pairs with more turns than this in the original context are spared
    #[arg(long, value_name = "N", value_parser = positive_unless_negative)]
    yarn_beta_fast: Option<Override>,
}

impl RopeFlags {
    /// The model in these files, under these flags.
    pub fn load(&self, files: &ModelFiles) -> Result<Model> {
        Ok(files.model_with_rope(&self.options())?)
    }

    pub fn options(&self) -> RopeOptions {
        let given = |flag: Option<Override>| flag.and_then(|Override(number)| number);
        let mut options = RopeOptions::default();
        options.scaling = self.rope_scaling.map(|scaling| match scaling {
            Scaling::None => RopeScaling::None,
            Scaling::Linear => RopeScaling::Linear,
            Scaling::Yarn => RopeScaling::Yarn,
        });
        options.scale = self.rope_scale.or(given(self.rope_freq_scale).map(f64::recip));
        options.freq_base = given(self.rope_freq_base);
        options.yarn_orig_ctx =
            self.yarn_orig_ctx.filter(|&tokens| tokens > 0).map(|tokens| tokens as usize);
        options.yarn_ext_factor = given(self.yarn_ext_factor);
        options.yarn_attn_factor = given(self.yarn_attn_factor);
        options.yarn_beta_slow = given(self.yarn_beta_slow);
        options.yarn_beta_fast = given(self.yarn_beta_fast);
        options
    }
}

// The library checks these ranges too, but only after a download that may be long.

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|&number: &f64| number > 0.0 && number.is_finite());
    number.ok_or("expected a number above 0")
}

fn positive_unless_zero(text: &str) -> Result<Override, &'static str> {
    match text.parse() {
        Ok(0.0) => Ok(Override(None)),
        _ => positive(text).map(|number| Override(Some(number))),
    }
}

fn positive_unless_negative(text: &str) -> Result<Override, &'static str> {
    match text.parse() {
        Ok(..0.0) => Ok(Override(None)),
        _ => positive(text).map(|number| Override(Some(number))),
    }
}

fn share_unless_negative(text: &str) -> Result<Override, &'static str> {
    match text.parse() {
        Ok(..0.0) => Ok(Override(None)),
        Ok(share @ 0.0..=1.0) => Ok(Override(Some(share))),
        _ => Err("expected a number from 0 to 1"),
    }
}
