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
    let compile = |path: &Path, source: &str| compile_template(folder, path, source).map(Some);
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

/// One of the model's other templates, such as `tool_use`.
pub(crate) fn named_template(folder: &Folder, name: &str) -> Result<Option<String>> {
    let path = folder.path.join("additional_chat_templates").join(format!("{name}.jinja"));
    match (disk::read_text(&path)?, folder.json(TOKENIZER_CONFIG)?) {
        (None, Some(config)) if config.value(KEY).is_some_and(Value::is_array) => {
            listed(&config, name)
        }
        (source, _) => Ok(source),
    }
}

/// `path` is where the source came from.
pub(crate) fn compile_template(folder: &Folder, path: &Path, source: &str) -> Result<ChatTemplate> {
    let token = |role| special_token(folder, role);
    ChatTemplate::new(path, source, token("bos_token")?, token("eos_token")?)
}

fn listed(config: &Json, name: &str) -> Result<Option<String>> {
    for entry in config.required_objects(KEY)? {
        if entry.required_text("name")? == name {
            return Ok(Some(entry.required_text("template")?.to_owned()));
        }
    }
    Ok(None)
}

/// The only template, or the default one of a list.
fn default_source(config: &Json) -> Result<Option<String>> {
    if !config.value(KEY).is_some_and(Value::is_array) {
        return Ok(config.text(KEY)?.map(str::to_owned));
    }
    if let Some(source) = listed(config, "default")? {
        return Ok(Some(source));
    }
    let cause = "chat_template lists several templates, and none is named \"default\"";
    let advice = "save the one you want as chat_template.jinja";
    Err(Error::new(ErrorKind::Template, config.path(), cause, advice))
}
