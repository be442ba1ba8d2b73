//! A Hugging Face folder: `config.json`, safetensors weights and the tokenizer's files.

mod json;
mod steps;
mod template;
mod text;
mod weights;

use std::path::{Path, PathBuf};

pub(crate) use self::json::Json;
pub(crate) use self::template::{chat_template, compile_template, named_template};
pub(crate) use self::text::tokenizer;
use crate::disk;
use crate::error::{Error, ErrorKind, Result};
use crate::tensors::Tensors;

#[derive(Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    /// The weights file that the user named, if they did.
    chosen_weights: Option<PathBuf>,
}

impl Folder {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), chosen_weights: None }
    }

    /// The folder that holds a `.safetensors` file. Links are not resolved, because a file in the
    /// Hugging Face cache links to a blob that has no siblings.
    pub fn around(weights: &Path) -> Self {
        let parent = weights.parent().filter(|parent| !parent.as_os_str().is_empty());
        Self {
            path: parent.unwrap_or(Path::new(".")).to_owned(),
            chosen_weights: Some(weights.to_owned()),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder's name, or the repository's for `models--OWNER--NAME/snapshots/COMMIT`.
    pub fn name(&self) -> String {
        let path = self.path.canonicalize().unwrap_or_else(|_| self.path.clone());
        let grandparent = path.ancestors().nth(2).map(disk::file_name).unwrap_or_default();
        match grandparent.strip_prefix("models--") {
            Some(repository) => repository.replacen("--", "/", 1),
            None => disk::file_name(&path),
        }
    }

    pub fn config(&self) -> Result<Json> {
        self.json("config.json")?.ok_or_else(|| {
            let advice = "download the whole model, not only its weights";
            Error::new(ErrorKind::Io, &self.path, "config.json is missing", advice)
        })
    }

    pub fn tensors(&self) -> Result<Tensors> {
        weights::read(self)
    }

    pub fn json(&self, name: &str) -> Result<Option<Json>> {
        Json::read(&self.path.join(name))
    }
}
