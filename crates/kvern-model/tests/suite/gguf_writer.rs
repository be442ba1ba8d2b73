//! Writes small GGUF files, including wrong ones.

use std::collections::BTreeMap;

use kvern_model::{Model, ModelFiles, Result, Tokenizer};
use tempfile::TempDir;

pub const WIDTH: u64 = 64;

/// A metadata value: its type id and its bytes.
pub struct Field(u32, Vec<u8>);

impl From<u32> for Field {
    fn from(value: u32) -> Self {
        Self(4, value.to_le_bytes().into())
    }
}

impl From<f32> for Field {
    fn from(value: f32) -> Self {
        Self(6, value.to_le_bytes().into())
    }
}

impl From<bool> for Field {
    fn from(value: bool) -> Self {
        Self(7, vec![value.into()])
    }
}

impl From<&str> for Field {
    fn from(value: &str) -> Self {
        Self(8, string(value))
    }
}

impl<T: Into<Field>> From<Vec<T>> for Field {
    fn from(items: Vec<T>) -> Self {
        let items: Vec<Field> = items.into_iter().map(Into::into).collect();
        let mut bytes = items[0].0.to_le_bytes().to_vec();
        bytes.extend((items.len() as u64).to_le_bytes());
        bytes.extend(items.into_iter().flat_map(|item| item.1));
        Self(9, bytes)
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

#[derive(Default)]
pub struct GgufWriter {
    fields: BTreeMap<String, Field>,
    /// Shape (outermost first), type id and data.
    tensors: BTreeMap<String, (Vec<u64>, u32, Vec<u8>)>,
}

impl GgufWriter {
    /// One layer with two heads of 32, a tied output, zero weights and no vocabulary.
    pub fn llama() -> Self {
        Self::decoder("llama", 1)
    }

    /// The same keys and tensors under any architecture, with any number of layers.
    pub fn decoder(architecture: &str, layers: u32) -> Self {
        let key = |name| format!("{architecture}.{name}");
        let matrices =
            ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
        Self::default()
            .set("general.architecture", architecture)
            .set("tokenizer.ggml.model", "none")
            .set(&key("block_count"), layers)
            .set(&key("context_length"), 128)
            .set(&key("embedding_length"), WIDTH as u32)
            .set(&key("feed_forward_length"), WIDTH as u32)
            .set(&key("attention.head_count"), 2)
            .set(&key("attention.layer_norm_rms_epsilon"), 1e-5)
            .f32_tensor("token_embd.weight", &[10, WIDTH])
            .f32_tensor("output_norm.weight", &[WIDTH])
            .in_layers(layers, &["attn_norm", "ffn_norm"], &[WIDTH])
            .in_layers(layers, &matrices, &[WIDTH, WIDTH])
    }

    /// Adds weights of one shape to each of the first `layers`.
    pub fn in_layers(mut self, layers: u32, names: &[&str], shape: &[u64]) -> Self {
        for layer in 0..layers {
            for name in names {
                self = self.f32_tensor(&format!("blk.{layer}.{name}.weight"), shape);
            }
        }
        self
    }

    pub fn set(mut self, key: &str, value: impl Into<Field>) -> Self {
        self.fields.insert(key.to_owned(), value.into());
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        assert!(self.fields.remove(name).is_some() || self.tensors.remove(name).is_some());
        self
    }

    pub fn f32_tensor(self, name: &str, shape: &[u64]) -> Self {
        self.tensor(name, shape, 0, 4 * shape.iter().product::<u64>() as usize)
    }

    pub fn tensor(mut self, name: &str, shape: &[u64], type_id: u32, data_len: usize) -> Self {
        self.tensors.insert(name.to_owned(), (shape.to_vec(), type_id, vec![0; data_len]));
        self
    }

    /// An F32 tensor that is not all zeros.
    pub fn values(mut self, name: &str, shape: &[u64], values: &[f32]) -> Self {
        let data = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.tensors.insert(name.to_owned(), (shape.to_vec(), 0, data));
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        bytes.extend((self.tensors.len() as u64).to_le_bytes());
        bytes.extend((self.fields.len() as u64).to_le_bytes());
        for (key, Field(type_id, value)) in &self.fields {
            bytes.extend([&string(key)[..], &type_id.to_le_bytes(), value].concat());
        }
        let mut offset = 0;
        for (name, (shape, type_id, data)) in &self.tensors {
            bytes.extend(string(name));
            bytes.extend((shape.len() as u32).to_le_bytes());
            bytes.extend(shape.iter().rev().flat_map(|size| size.to_le_bytes()));
            bytes.extend(type_id.to_le_bytes());
            bytes.extend((offset as u64).to_le_bytes());
            offset += data.len().next_multiple_of(32);
        }
        bytes.resize(bytes.len().next_multiple_of(32), 0);
        for (_, _, data) in self.tensors.values() {
            bytes.extend(data);
            bytes.resize(bytes.len().next_multiple_of(32), 0);
        }
        bytes
    }

    pub fn model(&self) -> Result<Model> {
        open_bytes(&self.bytes())?.model()
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        open_bytes(&self.bytes())?.tokenizer()
    }
}

/// Opens `bytes` as a file named `test.gguf`. The mapping outlives the file.
pub fn open_bytes(bytes: &[u8]) -> Result<ModelFiles> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("test.gguf");
    std::fs::write(&path, bytes).unwrap();
    ModelFiles::open(path)
}
