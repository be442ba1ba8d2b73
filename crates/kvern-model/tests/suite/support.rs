//! Fixtures and assertions that the tests share.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use kvern_model::{
    Attention, EncodeOptions, ErrorKind, Layer, Mixer, Model, ModelFiles, Result, Tokenizer,
};
use serde_json::Value;
use tempfile::TempDir;

pub const GGUF_PARTS: [&str; 2] =
    ["tiny-llama-00001-of-00002.gguf", "tiny-llama-00002-of-00002.gguf"];

pub fn tiny_llama(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/tiny-llama").join(name)
}

pub fn family(name: &str, file: &str) -> PathBuf {
    tiny_llama("../families").join(name).join(file)
}

/// The tiny model as a GGUF and as a Hugging Face folder.
pub fn both_formats() -> [ModelFiles; 2] {
    [GGUF_PARTS[0], "hf"].map(|name| ModelFiles::open(tiny_llama(name)).unwrap())
}

pub fn load(path: impl AsRef<Path>) -> Result<Model> {
    ModelFiles::open(path)?.model()
}

pub fn attention(layer: &Layer) -> &Attention {
    let Mixer::Attention(block) = &layer.mixer else { panic!("the layer has no attention") };
    block
}

pub fn plain(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encode(text, EncodeOptions::default())
}

pub fn parsed(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encode(text, EncodeOptions::default().parse_special(true))
}

/// Asserts a failure of this kind, on one line that has advice and mentions all of `words`.
#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.unwrap_err();
    let line = error.to_string();
    assert_eq!(error.kind(), kind, "{line}");
    assert!(!line.contains(char::is_control) && line.contains("; "), "{line}");
    for word in words {
        assert!(line.contains(word), "{word:?} is not in: {line}");
    }
}

/// A family's folder with other settings for its text.
pub fn reconfigured(name: &str, fields: Value) -> HfCopy {
    HfCopy::of(&family(name, "hf")).edit("config.json", |config| {
        let text =
            if config["text_config"].is_object() { &mut config["text_config"] } else { config };
        text.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    })
}

pub fn with_config(name: &str, fields: Value) -> Result<Model> {
    reconfigured(name, fields).open().model()
}

/// A copy of a tiny model's Hugging Face folder, for a test to alter.
pub struct HfCopy(TempDir);

impl HfCopy {
    pub fn new() -> Self {
        Self::of(&tiny_llama("hf"))
    }

    pub fn of(folder: &Path) -> Self {
        let copy = Self(TempDir::new().unwrap());
        for entry in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap()) {
            fs::write(copy.0.path().join(entry.file_name()), fs::read(entry.path()).unwrap())
                .unwrap();
        }
        copy
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn open(&self) -> ModelFiles {
        ModelFiles::open(self.0.path()).unwrap()
    }

    pub fn write(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(name), contents).unwrap();
        self
    }

    pub fn remove(self, name: &str) -> Self {
        fs::remove_file(self.path(name)).unwrap();
        self
    }

    pub fn edit(self, name: &str, change: impl FnOnce(&mut Value)) -> Self {
        let mut json = serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap();
        change(&mut json);
        self.write(name, json.to_string())
    }

    /// Replaces top-level fields of a JSON file.
    pub fn set(self, name: &str, fields: Value) -> Self {
        self.edit(name, |json| {
            json.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone())
        })
    }
}
