//! Checks a GGUF file's tensor records against its data.
//!
//! Forks reuse type ids for other layouts. Tensors are packed back to back, so each one's size is
//! compared with the distance to the next, and the error falls on the tensor that has the wrong
//! size rather than on its neighbour.

use std::path::Path;
use std::sync::Arc;

use kvern_formats::WeightType;

use super::header::{Part, TensorRecord};
use crate::error::{Error, ErrorKind, Result};
use crate::settings::Settings;
use crate::tensors::{Element, Tensor, Tensors};

/// ggml's type names by id, to say what an unsupported tensor holds.
const GGML_TYPE_NAMES: &str = "F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K \
    Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 \
    Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8 MXFP4 NVFP4 Q1_0 Q2_0";

pub(super) fn collect_tensors(part: &Part, tensors: &mut Tensors) -> Result<()> {
    let path: Arc<Path> = part.metadata.path().into();
    let file = part.metadata.file();
    let data_len = file.len().saturating_sub(part.data_start);
    let mut records: Vec<_> = part.tensors.iter().collect();
    records.sort_by_key(|record| record.offset);

    for (index, record) in records.iter().enumerate() {
        let weight_type = weight_type(&path, record)?;
        let len = byte_len(&path, record, weight_type)?;
        let next = records.get(index + 1);
        let room = next.map_or(data_len, |next| next.offset).saturating_sub(record.offset);
        // A short last tensor is more likely a cut-off download, which is reported below.
        let is_short = room < len && next.is_some();
        if is_short || room.saturating_sub(len) >= part.alignment {
            let cause =
                format!("{} needs {len} bytes, but the file gives it {room}", describe(record));
            return Err(from_a_fork(&path, cause));
        }
        let start = part.data_start.saturating_add(record.offset);
        let end = start.saturating_add(len);
        let Some(bytes) = file.slice(start..end) else {
            let detail =
                format!("it has {} bytes, but {} ends at byte {end}", file.len(), describe(record));
            return Err(Error::truncated(&path, detail));
        };
        let shape = record.shape.clone();
        let tensor =
            Tensor { file: path.clone(), shape, element: Element::Weights(weight_type), bytes };
        tensors.insert(&record.name, tensor)?;
    }
    Ok(())
}

fn weight_type(path: &Path, record: &TensorRecord) -> Result<WeightType> {
    WeightType::from_ggml_id(record.type_id).ok_or_else(|| {
        let supported: Vec<_> = WeightType::ALL.iter().map(|supported| supported.name()).collect();
        Error::unsupported(path, describe(record), format!("weights in {}", supported.join(", ")))
    })
}

fn byte_len(path: &Path, record: &TensorRecord, weight_type: WeightType) -> Result<usize> {
    let (&cols, outer) = record.shape.split_last().unwrap_or((&1, &[]));
    let row_bytes = weight_type.row_bytes(cols);
    let len =
        row_bytes.and_then(|row| outer.iter().try_fold(row, |len, &size| len.checked_mul(size)));
    len.filter(|&len| len > 0).ok_or_else(|| {
        from_a_fork(path, format!("{} cannot have shape {:?}", describe(record), record.shape))
    })
}

fn describe(record: &TensorRecord) -> String {
    let TensorRecord { name, type_id, .. } = record;
    let type_name = GGML_TYPE_NAMES.split(' ').nth(*type_id as usize).unwrap_or("unknown to ggml");
    format!("tensor {name} with type id {type_id} ({type_name})")
}

fn from_a_fork(path: &Path, cause: String) -> Error {
    let advice = "the file is damaged or from a fork that gives this id another layout, so use a standard GGUF";
    Error::new(ErrorKind::Invalid, path, cause, advice)
}
