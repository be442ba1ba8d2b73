//! The chat template in a Hugging Face folder, wherever its version of transformers put it.

use std::path::Path;

use serde_json::Value;

use super::text::{TOKENIZER_CONFIG, special_token};
use super::{Folder, Json};
use crate::error::{Error, ErrorKind, Result};
use crate::settings::Settings;
use crate::{ChatTemplate, disk};

const KEY: &str = "chat_template";

pub(crate) fn chat_template(folder: &Folder) -> Result<Option<ChatTemplate>> {
    let compile = |path: &Path, source: &str| {
        let token = |role| special_token(folder, role);
        ChatTemplate::new(path, source, token("bos_token")?, token("eos_token")?).map(Some)
    };
    let path = folder.path.join("chat_template.jinja");
    if let Some(source) = disk::read_text(&path)? {
        return compile(&path, &source);
    }
    // A model that also sees images may have the second alone.
    for name in [TOKENIZER_CONFIG, "chat_template.json"] {
        if let Some(config) = folder.json(name)?
            && let Some(source) = default_source(&config)?
        {
            return compile(config.path(), &source);
        }
    }
    Ok(None)
}

/// The only template, or the default one of a list.
fn default_source(config: &Json) -> Result<Option<String>> {
    if !config.value(KEY).is_some_and(Value::is_array) {
        return Ok(config.text(KEY)?.map(str::to_owned));
    }
    for entry in config.required_objects(KEY)? {
        if entry.required_text("name")? == "default" {
            return Ok(Some(entry.required_text("template")?.to_owned()));
        }
    }
    let cause = "chat_template lists several templates, and none is named \"default\"";
    let advice = "save the one you want as chat_template.jinja";
    Err(Error::new(ErrorKind::Template, config.path(), cause, advice))
}
