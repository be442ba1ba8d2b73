//! How an embedding model makes one vector of a text.

use crate::error::{Error, Result};
use crate::gguf::Metadata;
use crate::hf::Folder;
use crate::settings::Settings;

/// What to make of the last hidden states of a text's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// All of them, one after another.
    None,
    /// Their mean.
    Mean,
    /// The first token's.
    First,
    /// The last token's, which alone has seen the whole text.
    Last,
    /// The same, for a reranker to score.
    Rank,
}

impl Pooling {
    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Option<Self>> {
        let keys = metadata.section(metadata.required_text("general.architecture")?);
        let Some(id) = keys.integer("pooling_type")? else { return Ok(None) };
        let by_id = [Self::None, Self::Mean, Self::First, Self::Last, Self::Rank];
        let known = usize::try_from(id).ok().and_then(|id| by_id.get(id));
        known.copied().map(Some).ok_or_else(|| keys.unsupported("pooling_type", id, "0 to 4"))
    }

    /// From the files of sentence-transformers.
    pub(crate) fn from_hf(folder: &Folder) -> Result<Option<Self>> {
        if folder.path().join("2_Dense").exists() {
            let instead = "a model whose embedding is its pooled hidden state";
            return Err(Error::unsupported(folder.path(), "a dense layer after pooling", instead));
        }
        let Some(config) = folder.json("1_Pooling/config.json")? else { return Ok(None) };
        let mut modes = Vec::from_iter(config.text("pooling_mode")?);
        for (key, mode) in
            config.keys().filter_map(|key| Some((key, key.strip_prefix("pooling_mode_")?)))
        {
            modes.extend((config.flag(key)? == Some(true)).then_some(mode));
        }
        match modes[..] {
            ["mean" | "mean_tokens"] => Ok(Some(Self::Mean)),
            ["cls" | "cls_token"] => Ok(Some(Self::First)),
            ["lasttoken"] => Ok(Some(Self::Last)),
            _ => Err(config.unsupported(
                "pooling_mode",
                modes.join(" and "),
                "mean, cls or lasttoken",
            )),
        }
    }
}
