//! The sampling that a model's files recommend.

use crate::error::Result;
use crate::gguf::Metadata;
use crate::hf::Folder;
use crate::settings::Settings;

/// Each is `None` where the files are silent. Their ranges have not been checked.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are the sampler's options of the same names")]
pub struct RecommendedSampling {
    pub temperature: Option<f64>,
    pub top_k: Option<f64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub typical_p: Option<f64>,
    pub xtc_probability: Option<f64>,
    pub xtc_threshold: Option<f64>,
    pub repeat_penalty: Option<f64>,
    pub repeat_last_n: Option<f64>,
}

impl RecommendedSampling {
    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let number = |key| metadata.number(&format!("general.sampling.{key}"));
        Ok(Self {
            temperature: number("temp")?,
            top_k: number("top_k")?,
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            typical_p: None,
            xtc_probability: number("xtc_probability")?,
            xtc_threshold: number("xtc_threshold")?,
            repeat_penalty: number("penalty_repeat")?,
            repeat_last_n: number("penalty_last_n")?,
        })
    }

    pub(crate) fn from_hf(folder: &Folder) -> Result<Self> {
        let Some(config) = folder.json("generation_config.json")? else {
            return Ok(Self::default());
        };
        Ok(Self {
            temperature: config.number("temperature")?,
            top_k: config.number("top_k")?,
            top_p: config.number("top_p")?,
            min_p: config.number("min_p")?,
            typical_p: config.number("typical_p")?,
            repeat_penalty: config.number("repetition_penalty")?,
            ..Self::default()
        })
    }
}
