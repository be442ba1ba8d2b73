//! The architectures that kvern knows. A family is one file that maps GGUF keys and `config.json`
//! to a [`Model`], and its rows of [`GGUF`] and [`HF`].

mod gemma3;
mod llama;
mod loader;
mod qwen;
mod qwen35;
mod rope;
mod rwkv6qwen2;
mod shape;

use crate::Model;
use crate::error::{Error, Result};
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::Settings;

type FromGguf = fn(&Gguf, &Section) -> Result<Model>;
type FromHf = fn(&Folder, Json) -> Result<Model>;

/// By `general.architecture`, which also names the section of its keys.
const GGUF: &[(&str, FromGguf)] = &[
    (gemma3::ARCHITECTURE, gemma3::from_gguf),
    (llama::ARCHITECTURE, llama::from_gguf),
    (qwen::QWEN2, |file, keys| qwen::from_gguf(file, keys, qwen::QWEN2)),
    (qwen::QWEN3, |file, keys| qwen::from_gguf(file, keys, qwen::QWEN3)),
    (qwen35::ARCHITECTURE, qwen35::from_gguf),
    (rwkv6qwen2::ARCHITECTURE, rwkv6qwen2::from_gguf),
];

/// By `model_type` in `config.json`.
const HF: &[(&str, FromHf)] = &[
    ("gemma3", |folder, config| gemma3::from_hf(folder, text_part(&config)?)),
    ("gemma3_text", gemma3::from_hf),
    ("llama", llama::from_hf),
    ("mistral", llama::mistral_from_hf),
    ("qwen2", |folder, config| qwen::from_hf(folder, config, qwen::QWEN2)),
    ("qwen3", |folder, config| qwen::from_hf(folder, config, qwen::QWEN3)),
    ("qwen3_5", |folder, config| qwen35::from_hf(folder, text_part(&config)?)),
    ("qwen3_5_text", qwen35::from_hf),
];

pub(crate) fn from_gguf(file: &Gguf) -> Result<Model> {
    let (architecture, load) = find(file.metadata(), "general.architecture", GGUF)?;
    load(file, &file.metadata().section(architecture))
}

pub(crate) fn from_hf(folder: &Folder) -> Result<Model> {
    let config = folder.config()?;
    let (_, load) = find(&config, "model_type", HF)?;
    if let Some(quantization) = config.object("quantization_config")? {
        let what = format!(
            "quantization_config ({})",
            quantization.text("quant_method")?.unwrap_or("unnamed")
        );
        return Err(Error::unsupported(config.path(), what, "unquantised safetensors, or a GGUF"));
    }
    load(folder, config)
}

/// The settings of the text part of a model that also sees images.
fn text_part(config: &Json) -> Result<Json> {
    let text = config.object("text_config")?.ok_or_else(|| config.missing("text_config"))?;
    Ok(match config.flag("tie_word_embeddings")? {
        Some(is_tied) => text.with_field("tie_word_embeddings", is_tied),
        None => text,
    })
}

fn find<T: Copy>(
    settings: &impl Settings,
    key: &str,
    table: &[(&'static str, T)],
) -> Result<(&'static str, T)> {
    let wanted = settings.required_text(key)?;
    table.iter().copied().find(|(name, _)| *name == wanted).ok_or_else(|| {
        let known: Vec<_> = table.iter().map(|(name, _)| *name).collect();
        let instead = format!("one of these architectures: {}", known.join(", "));
        Error::unsupported(settings.path(), format!("architecture {wanted}"), instead)
    })
}
