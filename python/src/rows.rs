//! The row codecs, over many rows at once.

use kvern::CacheType;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::error::{Result, invalid};

pub fn floats<'py>(py: Python<'py>, values: &[f32]) -> Bound<'py, PyByteArray> {
    PyByteArray::new(py, bytemuck::cast_slice(values))
}

#[pyfunction]
pub fn row_bytes(cache_type: &str, width: usize) -> Result<usize> {
    let ty: CacheType = cache_type.parse()?;
    if width == 0 {
        return Err(invalid("a row needs at least one value"));
    }
    ty.row_bytes(width).ok_or_else(|| invalid(format!("{ty} codes whole pages, not single rows")))
}

/// `values` is `[rows, width]` of f32, and the result `[rows, row_bytes]`.
#[pyfunction]
pub fn encode_rows<'py>(
    py: Python<'py>,
    cache_type: &str,
    values: &[u8],
    width: usize,
) -> Result<Bound<'py, PyByteArray>> {
    let (ty, size): (CacheType, _) = (cache_type.parse()?, row_bytes(cache_type, width)?);
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(values);
    let mut bytes = vec![0; values.len() / width * size];
    py.detach(|| {
        let mut rows = values.chunks(width).zip(bytes.chunks_mut(size));
        rows.try_for_each(|(values, bytes)| ty.encode_row(values, bytes))
    })?;
    Ok(PyByteArray::new(py, &bytes))
}

/// The inverse.
#[pyfunction]
pub fn decode_rows<'py>(
    py: Python<'py>,
    cache_type: &str,
    bytes: &[u8],
    width: usize,
    qjl: bool,
) -> Result<Bound<'py, PyByteArray>> {
    let (ty, size): (CacheType, _) = (cache_type.parse()?, row_bytes(cache_type, width)?);
    let mut values = vec![0.0; bytes.len() / size * width];
    py.detach(|| {
        let mut rows = bytes.chunks(size).zip(values.chunks_mut(width));
        rows.try_for_each(|(bytes, values)| ty.decode_row(bytes, values, qjl))
    })?;
    Ok(floats(py, &values))
}
