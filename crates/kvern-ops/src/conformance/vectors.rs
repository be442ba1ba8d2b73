//! Cases from known-answer files: what other engines' code gave for the same input.
//!
//! Each is a safetensors file with the metadata `op=codec` and `type`, and the tensors `input`
//! (f32 `[rows, width]`), `encoded` (u8 `[rows, bytes]`) and `decoded` (f32 `[rows, width]`).

use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs};

use kvern_formats::CacheType;
use safetensors::{Dtype, SafeTensors};

use super::check::{expect_each_close, expect_same_bytes};
use super::convert::{Conversion, DECODE_ERROR, MOVED_BYTES};
use super::{Case, Outcome};
use crate::error::require;
use crate::{Error, OpKind, Result};

/// The cases of every `.safetensors` file in a folder. A file for an op that kvern lacks becomes
/// a case that ends as [`Outcome::Unsupported`].
pub fn vector_cases(folder: impl AsRef<Path>) -> Result<Vec<Case>> {
    let folder = folder.as_ref();
    let at = |path: &Path, error: &dyn fmt::Display| {
        Error::Invalid(format!("{}: {error}", path.display()))
    };
    let entries =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = entries.map_err(|error| at(folder, &error))?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    paths.sort();
    let mut cases = Vec::new();
    for path in paths {
        let bytes = fs::read(&path).map_err(|error| at(&path, &error))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        cases.extend(file_cases(&name, &bytes).map_err(|error| at(&path, &error))?);
    }
    Ok(cases)
}

fn file_cases(file: &str, bytes: &[u8]) -> Result<Vec<Case>> {
    let invalid = |error: safetensors::SafeTensorError| {
        Error::Invalid(format!("not a known-answer file: {error}"))
    };
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(invalid)?;
    let field = |key: &str| {
        let value = header.metadata().as_ref().and_then(|metadata| metadata.get(key));
        value.ok_or_else(|| Error::Invalid(format!("the metadata has no {key:?}")))
    };
    if field("op")? != "codec" {
        let reason = format!("kvern has no op {:?}", field("op")?);
        let skip = move |_: &dyn crate::Backend| Err(Outcome::Unsupported(reason.clone()));
        return Ok(vec![Case::new(OpKind::Cpy, format!("file={file}"), skip)]);
    }

    let ty: CacheType = field("type")?.parse()?;
    let tensors = SafeTensors::deserialize(bytes).map_err(invalid)?;
    let shape = tensors.tensor("input").map_err(invalid)?.shape().to_vec();
    let &[rows @ (1..), width @ (1..)] = &shape[..] else {
        return Err(Error::Invalid(format!(
            "\"input\" must have rows and columns, not the shape {shape:?}"
        )));
    };
    let tensor = |name: &str, dtype: Dtype, width: usize| -> Result<Arc<[u8]>> {
        let found = tensors.tensor(name).map_err(invalid)?;
        require!(
            found.dtype() == dtype && found.shape() == [rows, width],
            "{name:?} must be {dtype:?} [{rows}, {width}]"
        );
        Ok(found.data().into())
    };
    let row_bytes =
        ty.row_bytes(width).ok_or_else(|| Error::Invalid(format!("{ty} has no published rows")))?;
    let (input, decoded) =
        (tensor("input", Dtype::F32, width)?, tensor("decoded", Dtype::F32, width)?);
    let encoded = tensor("encoded", Dtype::U8, row_bytes)?;

    let encoding = Conversion { from: CacheType::F32, to: ty, rows, width, qjl: false };
    let encode = |op: OpKind| {
        let (input, encoded) = (input.clone(), encoded.clone());
        let indices: Vec<u32> = (0..rows as u32).collect();
        Case::new(op, format!("file={file},from=f32,to={ty}"), move |backend| {
            let scatter = (op == OpKind::SetRows).then_some((&indices[..], rows));
            expect_same_bytes(&encoding.run(backend, &input, scatter)?, &encoded, MOVED_BYTES)
        })
    };
    let mut cases = vec![encode(OpKind::SetRows), encode(OpKind::Cpy)];
    cases.push(Case::new(OpKind::Cpy, format!("file={file},from={ty},to=f32"), move |backend| {
        let actual =
            Conversion { from: ty, to: CacheType::F32, ..encoding }.run(backend, &encoded, None)?;
        let floats = |bytes: &[u8]| encoding.values(CacheType::F32, bytes);
        expect_each_close(&floats(&actual)?, &floats(&decoded)?, width, DECODE_ERROR)
    }));
    Ok(cases)
}
