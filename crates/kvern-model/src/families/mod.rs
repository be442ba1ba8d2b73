//! The architectures that kvern knows. A family is one file that maps GGUF keys and `config.json`
//! to a [`Model`], and its rows of [`GGUF`] and [`HF`].

mod experts;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod loader;
mod mistral3;
mod mtp;
mod muse_glimmer;
mod qwen;
mod qwen35;
mod qwen4;
mod rope;
mod rwkv6qwen2;
mod shape;
mod smollm3;
mod spark;

use crate::error::{Error, Result};
use crate::gguf::{Gguf, Section};
use crate::hf::{Folder, Json};
use crate::mtp::Parent;
use crate::settings::Settings;
use crate::{Model, MtpBlock, RopeOptions};

type FromGguf = fn(&Gguf, &Section, &RopeOptions) -> Result<Model>;
type MtpFromGguf = fn(&Gguf, &Section, &RopeOptions) -> Result<(MtpBlock, Parent)>;
type FromHf = fn(&Folder, Json, &RopeOptions) -> Result<Model>;

/// By `general.architecture`, which also names the section of its keys.
const GGUF: &[(&str, FromGguf)] = &[
    (gemma3::ARCHITECTURE, gemma3::from_gguf),
    (gemma4::ARCHITECTURE, gemma4::from_gguf),
    (gpt_oss::ARCHITECTURE, gpt_oss::from_gguf),
    (granite::DENSE, granite::from_gguf),
    (granite::MIXTURE, granite::from_gguf),
    (lfm2::ARCHITECTURE, lfm2::from_gguf),
    (llama::ARCHITECTURE, llama::from_gguf),
    (mistral3::ARCHITECTURE, mistral3::from_gguf),
    (muse_glimmer::ARCHITECTURE, muse_glimmer::from_gguf),
    (qwen::QWEN2, qwen::from_gguf),
    (qwen::QWEN3, qwen::from_gguf),
    (qwen::QWEN3_MIXTURE, qwen::from_gguf),
    (qwen35::DENSE, qwen35::from_gguf),
    (qwen35::MIXTURE, qwen35::from_gguf),
    (qwen4::ARCHITECTURE, qwen4::from_gguf),
    (rwkv6qwen2::ARCHITECTURE, rwkv6qwen2::from_gguf),
    (smollm3::ARCHITECTURE, smollm3::from_gguf),
    (spark::ARCHITECTURE, spark::from_gguf),
];

/// Those whose MTP block may have a file of its own.
const MTP: &[(&str, MtpFromGguf)] = &[
    (qwen35::DENSE, qwen35::mtp_from_gguf),
    (qwen35::MIXTURE, qwen35::mtp_from_gguf),
    (qwen4::ARCHITECTURE, qwen4::mtp_from_gguf),
];

/// By `model_type` in `config.json`.
const HF: &[(&str, FromHf)] = &[
    ("gemma3", |folder, config, rope| gemma3::from_hf(folder, text_part(&config)?, rope)),
    ("gemma3_text", gemma3::from_hf),
    ("gemma4", |folder, config, rope| gemma4::from_hf(folder, text_part(&config)?, rope)),
    ("gemma4_text", gemma4::from_hf),
    ("gemma4_unified", |folder, config, rope| {
        gemma4::unified_from_hf(folder, text_part(&config)?, rope)
    }),
    ("gemma4_unified_text", gemma4::unified_from_hf),
    (gpt_oss::MODEL_TYPE, gpt_oss::from_hf),
    ("granite", granite::dense_from_hf),
    ("granitemoe", granite::mixture_from_hf),
    ("granitemoeshared", granite::mixture_from_hf),
    ("lfm2", lfm2::from_hf),
    ("llama", llama::from_hf),
    ("ministral", llama::mistral_from_hf),
    ("ministral3", mistral3::ministral_from_hf),
    ("mistral", llama::mistral_from_hf),
    ("mistral3", mistral3::from_hf),
    ("mixtral", llama::mixtral_from_hf),
    ("muse_glimmer", |folder, config, rope| {
        muse_glimmer::from_hf(folder, text_part(&config)?, rope)
    }),
    ("muse_glimmer_text", muse_glimmer::from_hf),
    ("qwen2", qwen::qwen2_from_hf),
    ("qwen3", qwen::qwen3_from_hf),
    ("qwen3_moe", qwen::mixture_from_hf),
    ("qwen3_5", |folder, config, rope| qwen35::dense_from_hf(folder, text_part(&config)?, rope)),
    ("qwen3_5_text", qwen35::dense_from_hf),
    ("qwen3_5_moe", |folder, config, rope| {
        qwen35::mixture_from_hf(folder, text_part(&config)?, rope)
    }),
    ("qwen3_5_moe_text", qwen35::mixture_from_hf),
    ("qwen4_exp", |folder, config, rope| qwen4::from_hf(folder, text_part(&config)?, rope)),
    ("qwen4_exp_text", qwen4::from_hf),
    ("qwen4_moe", |folder, config, rope| qwen4::mixture_from_hf(folder, text_part(&config)?, rope)),
    ("qwen4_moe_text", qwen4::mixture_from_hf),
    ("smollm3", smollm3::from_hf),
];

pub(crate) fn from_gguf(file: &Gguf, options: &RopeOptions) -> Result<Model> {
    refuse_ollama(file)?;
    let (architecture, load) = find(file.metadata(), "general.architecture", GGUF)?;
    load(file, &file.metadata().section(architecture), options)
}

pub(crate) fn architecture(file: &Gguf) -> Result<&str> {
    file.metadata().required_text("general.architecture")
}

/// Whether kvern can use the MTP blocks of an architecture.
pub(crate) fn has_mtp(architecture: &str) -> bool {
    MTP.iter().any(|(name, _)| *name == architecture)
}

pub(crate) fn mtp_from_gguf(file: &Gguf, options: &RopeOptions) -> Result<(MtpBlock, Parent)> {
    let (architecture, load) = find(file.metadata(), "general.architecture", MTP)?;
    load(file, &file.metadata().section(architecture), options)
}

/// Ollama's own converter writes other keys than llama.cpp's, so that some settings would silently
/// take their defaults. It also keeps a model's vision part in the same file.
fn refuse_ollama(file: &Gguf) -> Result<()> {
    let metadata = file.metadata();
    let architecture = metadata.required_text("general.architecture")?;
    let keys = metadata.section(architecture);
    let own_keys = ["rope.global.freq_base", "rope.local.freq_base", "vision.block_count"];
    let own_key = own_keys.into_iter().find(|key| matches!(keys.number(key), Ok(Some(_))));
    let sign = match own_key {
        Some(key) => keys.full_name(key),
        None if architecture == "gptoss" => "architecture gptoss".into(),
        None => return Ok(()),
    };
    let what = format!("Ollama's own dialect of GGUF ({sign})");
    Err(Error::unsupported(metadata.path(), what, "a GGUF that llama.cpp's converter made"))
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
