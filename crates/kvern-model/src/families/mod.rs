//! The architectures that kvern knows. A family is one file that maps GGUF keys and `config.json`
//! to a [`Model`], and one row of [`FAMILIES`].

mod llama;
mod rope;

use crate::Model;
use crate::error::{Error, Result};
use crate::gguf::Gguf;
use crate::hf::{Folder, Json};
use crate::settings::Settings;

struct Family {
    /// GGUF's `general.architecture`.
    architecture: &'static str,
    /// `model_type` in `config.json`.
    model_type: &'static str,
    from_gguf: fn(&Gguf) -> Result<Model>,
    from_hf: fn(&Folder, &Json) -> Result<Model>,
}

const FAMILIES: &[Family] = &[Family {
    architecture: llama::ARCHITECTURE,
    model_type: "llama",
    from_gguf: llama::from_gguf,
    from_hf: llama::from_hf,
}];

pub(crate) fn from_gguf(file: &Gguf) -> Result<Model> {
    let family = find(file.metadata(), "general.architecture", |family| family.architecture)?;
    (family.from_gguf)(file)
}

pub(crate) fn from_hf(folder: &Folder) -> Result<Model> {
    let config = folder.config()?;
    let family = find(&config, "model_type", |family| family.model_type)?;
    if let Some(quantization) = config.object("quantization_config")? {
        let what = format!(
            "quantization_config ({})",
            quantization.text("quant_method")?.unwrap_or("unnamed")
        );
        return Err(Error::unsupported(config.path(), what, "unquantised safetensors, or a GGUF"));
    }
    (family.from_hf)(folder, &config)
}

fn find(settings: &impl Settings, key: &str, name: fn(&Family) -> &str) -> Result<&'static Family> {
    let wanted = settings.required_text(key)?;
    FAMILIES.iter().find(|family| name(family) == wanted).ok_or_else(|| {
        let known: Vec<_> = FAMILIES.iter().map(name).collect();
        let instead = format!("one of these architectures: {}", known.join(", "));
        Error::unsupported(settings.path(), format!("architecture {wanted}"), instead)
    })
}
