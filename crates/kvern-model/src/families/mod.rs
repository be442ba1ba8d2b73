//! The architectures that kvern knows. A family is one file that maps GGUF keys and `config.json`
//! to a [`Model`], and its rows of [`GGUF`] and [`HF`].

mod experts;
mod gemma3;
mod gpt_oss;
mod granite;
mod llama;
mod loader;
mod qwen;
mod qwen35;
mod rope;
mod rwkv6qwen2;
mod shape;

use crate::error::{Error, Result};
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::settings::Settings;
use crate::{Model, RopeOptions};

type FromGguf = fn(&Gguf, &Section, &RopeOptions) -> Result<Model>;
type FromHf = fn(&Folder, Json, &RopeOptions) -> Result<Model>;

/// By `general.architecture`, which also names the section of its keys.
const GGUF: &[(&str, FromGguf)] = &[
    (gemma3::ARCHITECTURE, gemma3::from_gguf),
    (gpt_oss::ARCHITECTURE, gpt_oss::from_gguf),
    (granite::DENSE, granite::from_gguf),
    (granite::MIXTURE, granite::from_gguf),
    (llama::ARCHITECTURE, llama::from_gguf),
    (qwen::QWEN2, qwen::from_gguf),
    (qwen::QWEN3, qwen::from_gguf),
    (qwen::QWEN3_MIXTURE, qwen::from_gguf),
    (qwen35::DENSE, qwen35::from_gguf),
    (qwen35::MIXTURE, qwen35::from_gguf),
    (rwkv6qwen2::ARCHITECTURE, rwkv6qwen2::from_gguf),
];

/// By `model_type` in `config.json`.
const HF: &[(&str, FromHf)] = &[
    ("gemma3", |folder, config, rope| gemma3::from_hf(folder, text_part(&config)?, rope)),
    ("gemma3_text", gemma3::from_hf),
    (gpt_oss::MODEL_TYPE, gpt_oss::from_hf),
    ("granite", granite::dense_from_hf),
    ("granitemoe", granite::mixture_from_hf),
    ("granitemoeshared", granite::mixture_from_hf),
    ("llama", llama::from_hf),
    ("mistral", llama::mistral_from_hf),
    ("mixtral", llama::mixtral_from_hf),
    ("qwen2", qwen::qwen2_from_hf),
    ("qwen3", qwen::qwen3_from_hf),
    ("qwen3_moe", qwen::mixture_from_hf),
    ("qwen3_5", |folder, config, rope| qwen35::dense_from_hf(folder, text_part(&config)?, rope)),
    ("qwen3_5_text", qwen35::dense_from_hf),
    ("qwen3_5_moe", |folder, config, rope| {
        qwen35::mixture_from_hf(folder, text_part(&config)?, rope)
    }),
    ("qwen3_5_moe_text", qwen35::mixture_from_hf),
];

pub(crate) fn from_gguf(file: &Gguf, options: &RopeOptions) -> Result<Model> {
    let (architecture, load) = find(file.metadata(), "general.architecture", GGUF)?;
    load(file, &file.metadata().section(architecture), options)
}

pub(crate) fn from_hf(folder: &Folder, options: &RopeOptions) -> Result<Model> {
    let config = folder.config()?;
    let (model_type, load) = find(&config, "model_type", HF)?;
    if let Some(quantization) = config.object("quantization_config")? {
        let method = quantization.text("quant_method")?.unwrap_or("unnamed");
        if (model_type, method) != (gpt_oss::MODEL_TYPE, "mxfp4") {
            let what = format!("quantization_config ({method})");
            return Err(Error::unsupported(
                config.path(),
                what,
                "unquantised safetensors, or a GGUF",
            ));
        }
    }
    load(folder, config, options)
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
