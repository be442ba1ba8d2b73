//! How tokens are chosen, and how many.

use anyhow::Result;
use clap::Args;
use kvern::{Model, Sampler, SamplerOptions, Tokenizer};

use super::Count;

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// The most tokens to generate; -1 is until the model stops or the context is full
    #[arg(short, long, alias = "predict", value_name = "N", default_value = "-1")]
    pub n_predict: Count,
    /// The seed; -1 takes a random one
    #[arg(short, long, value_name = "N", default_value = "-1")]
    seed: Count,
    /// The temperature; 0 always takes the likeliest token
    #[arg(long, alias = "temperature", value_name = "X")]
    #[arg(default_value_t = SamplerOptions::default().temperature)]
    temp: f32,
    /// Keep the N likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N", default_value_t = SamplerOptions::default().top_k as i64)]
    top_k: i64,
    /// Keep the fewest tokens whose probabilities add up to X; 1 keeps all
    #[arg(long, value_name = "X", default_value_t = SamplerOptions::default().top_p)]
    top_p: f32,
    /// Drop tokens less likely than X times the likeliest; 0 keeps all
    #[arg(long, value_name = "X", default_value_t = SamplerOptions::default().min_p)]
    min_p: f32,
    /// Make recent tokens less likely; 1 is no penalty
    #[arg(long, value_name = "X", default_value_t = SamplerOptions::default().repeat_penalty)]
    repeat_penalty: f32,
    /// Lower the logit of each recent token by X
    #[arg(long, value_name = "X", default_value_t = SamplerOptions::default().presence_penalty)]
    presence_penalty: f32,
    /// Lower it by X for each time that it came
    #[arg(long, value_name = "X", default_value_t = SamplerOptions::default().frequency_penalty)]
    frequency_penalty: f32,
    /// How many tokens count as recent; -1 is all
    #[arg(long, value_name = "N", default_value_t = SamplerOptions::default().repeat_last_n as i64)]
    repeat_last_n: i64,
    /// Never choose a token that ends the text
    #[arg(long)]
    ignore_eos: bool,
}

impl SamplingFlags {
    pub fn sampler(&self, model: &Model, tokenizer: &Tokenizer) -> Result<Sampler> {
        Ok(Sampler::new(self.options(model, tokenizer)?)?)
    }

    /// Options that are in their ranges.
    pub fn options(&self, model: &Model, tokenizer: &Tokenizer) -> Result<SamplerOptions> {
        let mut options = SamplerOptions::default();
        options.seed = self.seed.0.map(|seed| seed as u64);
        options.temperature = self.temp;
        options.top_k = self.top_k.try_into().unwrap_or(0);
        options.top_p = self.top_p;
        options.min_p = self.min_p;
        options.repeat_penalty = self.repeat_penalty;
        options.presence_penalty = self.presence_penalty;
        options.frequency_penalty = self.frequency_penalty;
        options.repeat_last_n = self.repeat_last_n.try_into().unwrap_or(usize::MAX);
        if self.ignore_eos {
            let tokens = 0..model.vocab_size as u32;
            options.banned = tokens.filter(|&id| tokenizer.is_end_of_generation(id)).collect();
        }
        Sampler::new(options.clone())?;
        Ok(options)
    }
}
