//! llama.cpp's flags for speculative decoding.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use kvern::{CacheType, DraftModel, DraftOptions, Model, ModelFiles};

use super::{Count, ModelFlags, RopeFlags};
use crate::hub::{Repository, Wanted};
use crate::output::note;

const MOST_TOKENS: usize = 15;
/// llama.cpp's default length, which its synthetic acceptance is spread over.
const SYNTHETIC_TOKENS: usize = 3;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Drafter {
    None,
    /// Look-up in the prompt and in the text so far
    #[value(name = "ngram-simple")]
    #[value(aliases = ["ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"])]
    Lookup,
    /// The model's own block for multi-token prediction
    #[value(name = "draft-mtp")]
    Mtp,
    /// The model that -md or -hfd names
    #[value(name = "draft-simple")]
    Model,
}

#[derive(Args)]
#[command(next_help_heading = "Drafts")]
pub struct DraftFlags {
    /// Only these drafters [default: look-up, and the draft model or else any MTP block]
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',')]
    spec_type: Vec<Drafter>,
    /// A small model with the same vocabulary, or a file with the model's MTP block
    #[arg(long, alias = "model-draft", value_name = "PATH")]
    spec_draft_model: Option<PathBuf>,
    /// The same, from Hugging Face
    #[arg(long, alias = "hf-repo-draft", value_name = "REPO[:QUANT]")]
    #[arg(conflicts_with = "spec_draft_model")]
    spec_draft_hf: Option<Repository>,
    /// The longest draft; 0 makes none [default: 15]
    #[arg(long, aliases = ["draft", "draft-n", "draft-max"], value_name = "N")]
    spec_draft_n_max: Option<usize>,
    /// Drop shorter drafts
    #[arg(long, aliases = ["draft-min", "draft-n-min"], value_name = "N", default_value_t = 0)]
    spec_draft_n_min: usize,
    /// End an MTP block's or a draft model's draft before a token that is less likely
    #[arg(long, alias = "draft-p-min", value_name = "P", default_value_t = 0.0)]
    spec_draft_p_min: f32,
    /// How the draft model's keys are stored [default: as -ctk]
    #[arg(long, alias = "cache-type-k-draft", value_name = "TYPE")]
    spec_draft_type_k: Option<CacheType>,
    /// How the draft model's values are stored [default: as -ctv]
    #[arg(long, alias = "cache-type-v-draft", value_name = "TYPE")]
    spec_draft_type_v: Option<CacheType>,
    /// How many of the draft model's last layers run on the GPU
    #[arg(long, aliases = ["gpu-layers-draft", "n-gpu-layers-draft"])]
    #[arg(value_name = "N", default_value = "all")]
    spec_draft_ngl: Count,
    /// For benchmarks: accept drafts at random, for this mean of tokens from a step. The text is garbage.
    #[arg(long, value_name = "L")]
    spec_synth_len: Option<f32>,
    /// The same, by the share of steps that accept each token of their draft
    #[arg(long, value_name = "P,...", value_delimiter = ',', conflicts_with = "spec_synth_len")]
    spec_synth_rates: Vec<f32>,
}

impl DraftFlags {
    fn asks_for(&self, drafter: Drafter) -> bool {
        self.spec_type.contains(&drafter)
    }

    fn allows(&self, drafter: Drafter) -> bool {
        (self.spec_type.is_empty() || self.asks_for(drafter)) && self.spec_draft_n_max != Some(0)
    }

    /// What to download of the model's own repository.
    pub fn wanted(&self) -> Wanted {
        let has_other = self.spec_draft_model.is_some() || self.spec_draft_hf.is_some();
        if self.allows(Drafter::Mtp) && !has_other { Wanted::ModelAndBlock } else { Wanted::Model }
    }

    /// Loads the model, with any MTP block that these flags name, and gives the options for its drafts.
    pub fn load(
        &self,
        files: &ModelFiles,
        source: &ModelFlags,
        rope: &RopeFlags,
    ) -> Result<(Model, DraftOptions)> {
        let mut model = rope.load(files)?;
        let mut options = self.lengths()?;
        options.lookup = self.allows(Drafter::Lookup);
        options.mtp = self.allows(Drafter::Mtp);
        match self.open(source)? {
            Some(block) if block.is_mtp_block() => {
                block.attach_mtp_block(&mut model, &rope.options())?
            }
            // In llama.cpp too, naming a model is enough to have it draft.
            Some(small) if !self.asks_for(Drafter::None) && !self.asks_for(Drafter::Mtp) => {
                let mut draft = DraftModel::new(&small, &files.tokenizer()?)?;
                draft.key_type = self.spec_draft_type_k;
                draft.value_type = self.spec_draft_type_v;
                draft.gpu_layers = self.spec_draft_ngl.0;
                options.model = Some(draft);
            }
            Some(small) if self.asks_for(Drafter::Mtp) => bail!(
                "--spec-type draft-mtp needs an MTP block, and {} is a whole model: use draft-simple",
                small.path().display()
            ),
            _ => {}
        }
        ensure!(
            !self.asks_for(Drafter::Mtp) || model.mtp.is_some(),
            "--spec-type draft-mtp needs an MTP block, and {} has none: name its mtp-*.gguf with -md",
            model.name
        );
        ensure!(
            !self.asks_for(Drafter::Model) || options.model.is_some(),
            "--spec-type draft-simple needs a draft model: name one with -md or -hfd"
        );
        Ok((model, options))
    }

    fn open(&self, source: &ModelFlags) -> Result<Option<ModelFiles>> {
        let wanted = if self.asks_for(Drafter::Mtp) { Wanted::Block } else { Wanted::ModelOrBlock };
        let fetched = self.spec_draft_hf.as_ref().map(|it| source.fetch(it, wanted));
        let path = fetched.transpose()?.or_else(|| self.spec_draft_model.clone());
        Ok(path.map(ModelFiles::open).transpose()?)
    }

    fn lengths(&self) -> Result<DraftOptions> {
        let mut options = DraftOptions::default();
        if self.spec_draft_n_max.is_some_and(|tokens| tokens > MOST_TOKENS) {
            note!(
                "note: a draft has at most {MOST_TOKENS} tokens, so that it cannot change the text"
            );
        }
        options.max_tokens = self.spec_draft_n_max.map(|tokens| tokens.min(MOST_TOKENS));
        options.min_tokens = self.spec_draft_n_min.min(MOST_TOKENS);
        options.min_probability = self.spec_draft_p_min;
        let rates = &self.spec_synth_rates;
        let usual = if rates.is_empty() { SYNTHETIC_TOKENS } else { rates.len().min(MOST_TOKENS) };
        let tokens = options.max_tokens.unwrap_or(usual);
        options.synthetic_chances = match self.spec_synth_len {
            Some(length) => vec![chance_for_length(length, tokens)?; tokens],
            None if rates.is_empty() => return Ok(options),
            None => chances_for_rates(rates, tokens)?,
        };
        note!(
            "note: drafts are accepted at random, so the text means nothing and its speed is synthetic"
        );
        options.max_tokens = Some(tokens);
        options.is_adaptive = false;
        Ok(options)
    }
}

/// The chance for each of a draft's tokens with which a step gives `length` tokens on average.
fn chance_for_length(length: f32, tokens: usize) -> Result<f32> {
    let most = tokens + 1;
    ensure!(
        (1.0..=most as f32).contains(&length),
        "--spec-synth-len is from 1 to {most}, not {length}"
    );
    let mean_length =
        |chance: f32| (0..=tokens as i32).map(|count| chance.powi(count)).sum::<f32>();
    // A bisection, from the highest bit down.
    let bits = (0..24).map(|bit| 0.5_f32.powi(bit));
    Ok(bits.fold(
        0.0,
        |chance, bit| if mean_length(chance + bit) <= length { chance + bit } else { chance },
    ))
}

/// From the share of steps that accept each token, to its chance once those before it are accepted.
fn chances_for_rates(rates: &[f32], tokens: usize) -> Result<Vec<f32>> {
    let pairs = || [1.0].iter().chain(rates).zip(rates);
    ensure!(
        rates.len() == tokens && pairs().all(|(&before, rate)| (0.0..=before).contains(rate)),
        "--spec-synth-rates takes {tokens} numbers from 1 down to 0, one for each token of a draft"
    );
    Ok(pairs().map(|(before, rate)| rate / before.max(f32::MIN_POSITIVE)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn synthetic_acceptance_has_the_mean_that_was_asked_for() {
        // 1 + p + p² + p³ = 3
        assert!((chance_for_length(3.0, 3).unwrap() - 0.8105).abs() < 1e-4);
        assert_eq!(
            [1.0, 4.0].map(|length| chance_for_length(length, 3).unwrap().round()),
            [0.0, 1.0]
        );
        assert!(chance_for_length(4.5, 3).is_err());
        assert_eq!(chances_for_rates(&[0.5, 0.25, 0.0], 3).unwrap(), [0.5, 0.5, 0.0]);
        assert!(chances_for_rates(&[0.5, 0.6], 2).is_err());
    }
}
