//! A model's tensors by name, whatever the format. One can be had only by stating its shape, and
//! one that nobody asked for is an error.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use kvern_formats::{Matrix, SharedBytes, WeightType};

use crate::error::{Error, ErrorKind, Result};

pub(crate) struct Tensor {
    pub file: Arc<Path>,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    pub element: Element,
    /// Exactly as long as `shape` and `element` imply.
    pub bytes: SharedBytes,
}

/// What a tensor holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Element {
    Weights(WeightType),
    /// Plain bytes, whose meaning only a family knows.
    U8,
    I64,
}

impl Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Weights(ty) => ty.fmt(f),
            Self::U8 => f.write_str("U8"),
            Self::I64 => f.write_str("I64"),
        }
    }
}

impl Tensor {
    fn weight_type(&self, name: &str) -> Result<WeightType> {
        match self.element {
            Element::Weights(ty) => Ok(ty),
            other => Err(unsupported_type(&self.file, name, other)),
        }
    }
}

/// Refuses a tensor of a safetensors file.
pub(crate) fn unsupported_type(path: &Path, name: &str, type_name: impl Display) -> Error {
    let what = format!("tensor {name} with type {type_name}");
    Error::unsupported(path, what, "safetensors in F32, F16 or BF16, or a GGUF")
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

    /// Whether two tensors are both there, and the same to the bit.
    pub fn are_equal(&self, names: [&str; 2]) -> bool {
        let [Some(a), Some(b)] = names.map(|name| self.unclaimed.get(name)) else { return false };
        (a.element, &a.shape) == (b.element, &b.shape) && *a.bytes == *b.bytes
    }

    /// The outermost dimension of a tensor, for a size that the settings do not give.
    pub fn rows(&self, name: &str) -> Result<usize> {
        let tensor = self.unclaimed.get(name).ok_or_else(|| self.missing(name))?;
        Ok(tensor.shape.first().copied().unwrap_or(1))
    }

    pub fn matrix(&mut self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(self.matrices(name, [1, rows, cols])?.remove(0))
    }

    /// The slices of a tensor of `[count, rows, cols]`, each with its scale if it has one.
    pub fn matrices(&mut self, name: &str, [count, rows, cols]: [usize; 3]) -> Result<Vec<Matrix>> {
        let shape = if count == 1 { &[rows, cols][..] } else { &[count, rows, cols] };
        let tensor = self.claim(name, shape)?;
        let all = Matrix::new(tensor.weight_type(name)?, count * rows, cols, tensor.bytes)
            .map_err(|error| Error::invalid(&tensor.file, format!("tensor {name}: {error}")))?;
        let slices = (0..count).filter_map(|index| all.slice(index * rows..(index + 1) * rows));
        self.apply_scales(name, slices.collect())
    }

    /// NVFP4 has a second scale for a whole matrix, which GGUF keeps in a tensor beside it.
    fn apply_scales(&mut self, name: &str, matrices: Vec<Matrix>) -> Result<Vec<Matrix>> {
        let stem = name.strip_suffix(".weight").unwrap_or(name);
        // This one is for rounding activations to 4 bits. llama.cpp has no use for it either.
        self.unclaimed.remove(&format!("{stem}.input_scale"));
        let scales_name = format!("{stem}.scale");
        if !self.contains(&scales_name) {
            return Ok(matrices);
        }
        let scales = self.values(&scales_name, &[matrices.len()])?;
        let scaled =
            matrices.into_iter().zip(scales).map(|(matrix, scale)| matrix.with_scale(scale));
        scaled.collect::<Result<_, _>>().map_err(|error| {
            Error::invalid(&self.model_path, format!("tensor {scales_name}: {error}"))
        })
    }

    /// A tensor of plain bytes.
    pub fn bytes(&mut self, name: &str, shape: &[usize]) -> Result<SharedBytes> {
        self.claim_as(name, shape, Element::U8)
    }

    /// A list of 64-bit integers, none of which may be negative.
    pub fn integers(&mut self, name: &str, len: usize) -> Result<Vec<u64>> {
        let bytes = self.claim_as(name, &[len], Element::I64)?;
        let numbers = bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes).try_into());
        numbers.collect::<Result<_, _>>().map_err(|_| {
            Error::invalid(&self.model_path, format!("tensor {name} holds a negative number"))
        })
    }

    fn claim_as(&mut self, name: &str, shape: &[usize], wanted: Element) -> Result<SharedBytes> {
        let Tensor { file, element, bytes, .. } = self.claim(name, shape)?;
        if element != wanted {
            let cause = format!("tensor {name} should be {wanted}, but is {element}");
            return Err(Error::invalid(&file, cause));
        }
        Ok(bytes)
    }

    /// If there is a matrix `joined` of `cols` columns, replaces it by its parts: each a name, and so
    /// many of its rows.
    pub fn split(&mut self, joined: &str, parts: [(String, usize); 2], cols: usize) -> Result<()> {
        if !self.contains(joined) {
            return Ok(());
        }
        let all_rows = parts[0].1.saturating_add(parts[1].1);
        let Tensor { file, element, bytes, .. } = self.claim(joined, &[all_rows, cols])?;
        let middle = bytes.len() / all_rows * parts[0].1;
        for ((name, rows), range) in parts.into_iter().zip([0..middle, middle..bytes.len()]) {
            let bytes = bytes.slice(range).expect("the shape was checked");
            self.insert(
                &name,
                Tensor { file: file.clone(), shape: vec![rows, cols], element, bytes },
            )?;
        }
        Ok(())
    }

    /// A small tensor, expanded.
    pub fn values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.claim(name, shape)?;
        let mut values = vec![0.0; shape.iter().product()];
        tensor.weight_type(name)?.decode(&tensor.bytes, &mut values);
        if values.iter().any(|value| !value.is_finite()) {
            return Err(Error::invalid(
                &tensor.file,
                format!("tensor {name} holds a NaN or an infinity"),
            ));
        }
        Ok(values)
    }

    /// Moves some tensors into a set of their own.
    pub fn split_off(&mut self, is_wanted: impl Fn(&str) -> bool) -> Self {
        let unclaimed = self.unclaimed.extract_if(.., |name, _| is_wanted(name)).collect();
        Self { model_path: Arc::clone(&self.model_path), unclaimed }
    }

    /// Whether any name has this in it.
    pub fn has(&self, part: &str) -> bool {
        self.unclaimed.keys().any(|name| name.contains(part))
    }

    pub fn is_empty(&self) -> bool {
        self.unclaimed.is_empty()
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
