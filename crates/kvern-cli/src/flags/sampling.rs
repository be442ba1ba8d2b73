//! How tokens are chosen, and how many.

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use kvern::{Model, ModelFiles, Sampler, SamplerOptions, Tokenizer};

use super::{Count, unescape};

#[derive(Args)]
#[command(
    next_help_heading = "Sampling (what the model's files recommend comes before these defaults)"
)]
pub struct SamplingFlags {
    /// The most tokens to generate; -1 is until the model stops or the context is full
    #[arg(short, long, alias = "predict", value_name = "N", default_value = "-1")]
    pub n_predict: Count,
    /// The seed; -1 takes a random one
    #[arg(short, long, value_name = "N", default_value = "-1")]
    seed: Count,
    /// The temperature; 0 always takes the likeliest token [default: 0.8]
    #[arg(long, alias = "temperature", value_name = "X")]
    temp: Option<f32>,
    /// Keep the N likeliest tokens; 0 keeps all [default: 40]
    #[arg(long, value_name = "N")]
    top_k: Option<i64>,
    /// Keep the fewest tokens whose probabilities add up to X; 1 keeps all [default: 0.95]
    #[arg(long, value_name = "X")]
    top_p: Option<f32>,
    /// Drop tokens less likely than X times the likeliest; 0 keeps all [default: 0.05]
    #[arg(long, value_name = "X")]
    min_p: Option<f32>,
    /// Keep the most typical tokens, up to a probability of X [default: 1, all]
    #[arg(long, alias = "typical-p", value_name = "X")]
    typical: Option<f32>,
    /// Drop tokens over X standard deviations below the likeliest [default: -1, none]
    #[arg(long, alias = "top-nsigma", value_name = "X")]
    top_n_sigma: Option<f32>,
    /// How often XTC drops the likeliest tokens [default: 0]
    #[arg(long, value_name = "X")]
    xtc_probability: Option<f32>,
    /// It drops those at least this likely, but for the last of them [default: 0.1]
    #[arg(long, value_name = "X")]
    xtc_threshold: Option<f32>,
    /// Make recent tokens less likely [default: 1, no penalty]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Lower the logit of each recent token by X [default: 0]
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// Lower it by X for each time that it came [default: 0]
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// How many tokens count as recent; -1 is all [default: 64]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<i64>,
    /// DRY's penalty on a token that makes a repetition longer [default: 0]
    #[arg(long, value_name = "X")]
    dry_multiplier: Option<f32>,
    /// The factor on that for each token of the repetition [default: 1.75]
    #[arg(long, value_name = "X")]
    dry_base: Option<f32>,
    /// The shortest repetition that has a penalty [default: 2]
    #[arg(long, value_name = "N")]
    dry_allowed_length: Option<usize>,
    /// How many tokens DRY searches; -1 is all [default: 64]
    #[arg(long, value_name = "N")]
    dry_penalty_last_n: Option<i64>,
    /// A text that no repetition reaches across, or none; may be given more than once
    #[arg(long, value_name = "TEXT")]
    dry_sequence_breaker: Vec<String>,
    /// Never choose a token that ends the text
    #[arg(long)]
    ignore_eos: bool,
    /// Add to a token's logit, as in 15043+1.5 or 15043-inf; may be given more than once
    #[arg(short, long, value_name = "TOKEN+BIAS", value_parser = token_and_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Turn off the stages that this list leaves out, as in "top_k;temperature"; their order is fixed
    #[arg(long, value_name = "NAME;...")]
    samplers: Option<String>,
    /// The same by their letters, as in kt
    #[arg(long, value_name = "LETTERS", conflicts_with = "samplers")]
    sampler_seq: Option<String>,
}

/// llama.cpp's letters for the stages.
const LETTERS: [(&str, &str); 11] = [
    ("e", "penalties"),
    ("d", "dry"),
    ("s", "top_n_sigma"),
    ("k", "top_k"),
    ("y", "typ_p"),
    ("p", "top_p"),
    ("m", "min_p"),
    ("x", "xtc"),
    ("i", "infill"),
    ("a", "adaptive_p"),
    ("t", "temperature"),
];

fn token_and_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parts = text.find(['+', '-']).map(|sign| text.split_at(sign));
    let parsed = parts.and_then(|(token, bias)| token.parse().ok().zip(bias.parse().ok()));
    parsed.ok_or("expected a token's id, a sign and a number, as in 15043+1.5")
}

impl SamplingFlags {
    /// Options that are in their ranges.
    pub fn options(
        &self,
        files: &ModelFiles,
        model: &Model,
        tokenizer: &Tokenizer,
    ) -> Result<SamplerOptions> {
        let mut options = SamplerOptions::recommended(files)?;
        options.seed = self.seed.0.map(|seed| seed as u64);
        for (option, given) in [
            (&mut options.temperature, self.temp),
            (&mut options.top_p, self.top_p),
            (&mut options.min_p, self.min_p),
            (&mut options.typical_p, self.typical),
            (&mut options.top_n_sigma, self.top_n_sigma),
            (&mut options.xtc_probability, self.xtc_probability),
            (&mut options.xtc_threshold, self.xtc_threshold),
            (&mut options.repeat_penalty, self.repeat_penalty),
            (&mut options.presence_penalty, self.presence_penalty),
            (&mut options.frequency_penalty, self.frequency_penalty),
            (&mut options.dry_multiplier, self.dry_multiplier),
            (&mut options.dry_base, self.dry_base),
        ] {
            *option = given.unwrap_or(*option);
        }
        for (option, given, if_negative) in [
            (&mut options.top_k, self.top_k, 0),
            (&mut options.repeat_last_n, self.repeat_last_n, usize::MAX),
            (&mut options.dry_last_n, self.dry_penalty_last_n, usize::MAX),
        ] {
            *option = given.map_or(*option, |count| count.try_into().unwrap_or(if_negative));
        }
        options.dry_allowed_length = self.dry_allowed_length.unwrap_or(options.dry_allowed_length);
        if !self.dry_sequence_breaker.is_empty() {
            let breakers = self.dry_sequence_breaker.iter().filter(|text| *text != "none");
            options.dry_sequence_breakers = breakers.map(|text| unescape(text)).collect();
        }
        if self.ignore_eos {
            let tokens = 0..model.vocab_size as u32;
            options.banned = tokens.filter(|&id| tokenizer.is_end_of_generation(id)).collect();
        }
        for &(token, _) in &self.logit_bias {
            let size = model.vocab_size;
            ensure!(
                (token as usize) < size,
                "--logit-bias names token {token}, and the model has {size}"
            );
        }
        options.bias.clone_from(&self.logit_bias);
        self.keep_stages(&mut options).map_err(|fault| anyhow!("the list of samplers {fault}"))?;
        Sampler::new(options.clone())?;
        Ok(options)
    }

    fn keep_stages(&self, options: &mut SamplerOptions) -> Result<(), String> {
        if let Some(letters) = &self.sampler_seq {
            let name = |letter| LETTERS.iter().find(|it| it.0 == letter).map_or(letter, |it| it.1);
            return options.keep_stages(letters.split_inclusive(|_| true).map(name));
        }
        let Some(names) = &self.samplers else { return Ok(()) };
        options.keep_stages(names.replace('-', "_").split(';').filter(|name| !name.is_empty()))
    }
}
