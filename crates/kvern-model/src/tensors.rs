//! A model's tensors by name, whatever the format. One can be had only by stating its shape, and
//! one that nobody asked for is an error.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use kvern_formats::{Matrix, SharedBytes, WeightType};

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

    pub fn path(&self) -> &Path {
        &self.model_path
    }

    /// Replaces the start of every name that begins with `old`.
    pub fn rename(&mut self, old: &str, new: &str) -> Result<()> {
        let renamed: Vec<_> =
            self.unclaimed.extract_if(.., |name, _| name.starts_with(old)).collect();
        renamed
            .into_iter()
            .try_for_each(|(name, tensor)| self.insert(&name.replacen(old, new, 1), tensor))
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
        self.stacked(name, &[rows, cols], rows, cols)
    }

    /// A tensor of `[N, rows, cols]`.
    pub fn matrices<const N: usize>(
        &mut self,
        name: &str,
        rows: usize,
        cols: usize,
    ) -> Result<[Matrix; N]> {
        let all = self.stacked(name, &[N, rows, cols], N * rows, cols)?;
        Ok(std::array::from_fn(|i| all.slice(i * rows..(i + 1) * rows).expect("there are N parts")))
    }

    fn stacked(&mut self, name: &str, shape: &[usize], rows: usize, cols: usize) -> Result<Matrix> {
        let Tensor { file, weight_type, bytes, .. } = self.claim(name, shape)?;
        Matrix::new(weight_type, rows, cols, bytes)
            .map_err(|error| Error::invalid(&file, format!("tensor {name}: {error}")))
    }

    /// A small tensor, expanded.
    pub fn values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.claim(name, shape)?;
        let mut values = vec![0.0; shape.iter().product()];
        tensor.weight_type.decode(&tensor.bytes, &mut values);
        if values.iter().any(|value| !value.is_finite()) {
            return Err(Error::invalid(
                &tensor.file,
                format!("tensor {name} holds a NaN or an infinity"),
            ));
        }
        Ok(values)
    }

    /// Drops tensors that are known to have no part in the logits.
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
        // GGUF's writers disagree on whether to list leading dimensions of 1.
        let leading_ones = |shape: &[usize]| shape.iter().take_while(|&&size| size == 1).count();
        if tensor.shape[leading_ones(&tensor.shape)..] != shape[leading_ones(shape)..] {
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
