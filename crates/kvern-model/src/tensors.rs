//! A model's tensors by name, whatever the format. One can be had only by stating its shape, and
//! one that nobody asked for is an error.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use kvern_formats::{Matrix, Norm, SharedBytes, WeightType};

use crate::error::{Error, ErrorKind, Result};

pub(crate) struct Tensor {
    pub file: Arc<Path>,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    pub weight_type: WeightType,
    /// Exactly as long as `shape` and `weight_type` imply.
    pub bytes: SharedBytes,
}

pub(crate) struct Tensors {
    /// Blamed for a tensor that is in none of the files.
    model_path: Arc<Path>,
    unclaimed: BTreeMap<String, Tensor>,
}

impl Tensors {
    pub fn new(model_path: &Path) -> Self {
        Self { model_path: model_path.into(), unclaimed: BTreeMap::new() }
    }

    pub fn insert(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        if self.contains(name) {
            return Err(Error::invalid(&tensor.file, format!("tensor {name} is stored twice")));
        }
        self.unclaimed.insert(name.to_owned(), tensor);
        Ok(())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.unclaimed.contains_key(name)
    }

    /// The outermost dimension of a tensor, for a size that the settings do not give.
    pub fn rows(&self, name: &str) -> Result<usize> {
        let tensor = self.unclaimed.get(name).ok_or_else(|| self.missing(name))?;
        Ok(tensor.shape.first().copied().unwrap_or(1))
    }

    pub fn matrix(&mut self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let Tensor { file, weight_type, bytes, .. } = self.claim(name, &[rows, cols])?;
        Matrix::new(weight_type, rows, cols, bytes)
            .map_err(|error| Error::invalid(&file, format!("tensor {name}: {error}")))
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        let tensor = self.claim(name, &[len])?;
        let mut values = vec![0.0; len];
        tensor.weight_type.decode(&tensor.bytes, &mut values);
        if values.iter().any(|value| !value.is_finite()) {
            return Err(Error::invalid(
                &tensor.file,
                format!("tensor {name} holds a NaN or an infinity"),
            ));
        }
        Ok(values)
    }

    pub fn norm(&mut self, name: &str, len: usize, epsilon: f32) -> Result<Norm> {
        Ok(Norm::new(self.vector(name, len)?, epsilon))
    }

    /// Drops tensors that are known to say nothing new.
    pub fn discard(&mut self, is_redundant: impl Fn(&str) -> bool) {
        self.unclaimed.retain(|name, _| !is_redundant(name));
    }

    /// Fails if a tensor is left over, since ignoring it would give wrong answers silently.
    pub fn finish(self, architecture: &str) -> Result<()> {
        let Some((name, tensor)) = self.unclaimed.first_key_value() else {
            return Ok(());
        };
        let others = match self.unclaimed.len() - 1 {
            0 => String::new(),
            count => format!(" (and {count} more)"),
        };
        let cause =
            format!("tensor {name}{others} has no place in kvern's {architecture} architecture");
        let advice =
            format!("this is a variant that kvern cannot run, so use a plain {architecture} model");
        Err(Error::new(ErrorKind::Unsupported, &tensor.file, cause, advice))
    }

    fn claim(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.unclaimed.remove(name).ok_or_else(|| self.missing(name))?;
        if tensor.shape != shape {
            let found = &tensor.shape;
            let cause = format!(
                "tensor {name} has shape {found:?}, but the model's settings need {shape:?}"
            );
            return Err(Error::invalid(&tensor.file, cause));
        }
        Ok(tensor)
    }

    fn missing(&self, name: &str) -> Error {
        Error::invalid(&self.model_path, format!("tensor {name} is missing"))
    }
}
