//! Finds a folder's safetensors files and maps their tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvern_formats::{SharedBytes, WeightType};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Deserialize;

use super::{Folder, json};
use crate::disk;
use crate::error::{Error, ErrorKind, Result};
use crate::tensors::{Element, Tensor, Tensors, unsupported_type};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(super) fn read(folder: &Folder) -> Result<Tensors> {
    let paths = shard_paths(folder)?;
    let mut tensors = Tensors::new(folder.path());
    for (index, path) in paths.iter().enumerate() {
        collect_tensors(path, disk::map_shard(path, index, paths.len())?, &mut tensors)?;
    }
    Ok(tensors)
}

fn shard_paths(folder: &Folder) -> Result<Vec<PathBuf>> {
    let single = folder.path.join(SINGLE);
    // transformers too prefers the single file when a folder has both.
    let preferred = folder.chosen_weights.clone().or(single.exists().then_some(single));
    let Some(path) = preferred else {
        return match indexed_shards(&folder.path)? {
            Some(shards) => Ok(shards),
            None => unindexed_file(&folder.path).map(|path| vec![path]),
        };
    };
    let is_among =
        |shards: &Vec<PathBuf>| shards.iter().any(|shard| shard.file_name() == path.file_name());
    Ok(indexed_shards(&folder.path)?.filter(is_among).unwrap_or_else(|| vec![path]))
}

fn indexed_shards(folder: &Path) -> Result<Option<Vec<PathBuf>>> {
    #[derive(Deserialize)]
    struct Index {
        /// From tensor to file.
        weight_map: BTreeMap<String, String>,
    }

    let path = folder.join(INDEX);
    let Some(text) = disk::read_text(&path)? else {
        return Ok(None);
    };
    let names: BTreeSet<_> = json::parse::<Index>(&path, &text)?.weight_map.into_values().collect();
    let shards = names.into_iter().map(|name| match disk::file_name(Path::new(&name)) == name {
        true => Ok(folder.join(name)),
        false => {
            Err(Error::invalid(&path, format!("it lists {name}, which is not in its own folder")))
        }
    });
    shards.collect::<Result<_>>().map(Some)
}

fn unindexed_file(folder: &Path) -> Result<PathBuf> {
    let (cause, advice) = match disk::list(folder, "safetensors")?.as_slice() {
        [only] if !disk::file_name(only).contains("-of-") => return Ok(only.clone()),
        [] => (
            "this folder has no .safetensors weights".to_owned(),
            "download them, or convert PyTorch .bin weights to safetensors",
        ),
        _ => (
            format!("{INDEX} is missing"),
            "download it too, or give the path of one complete .safetensors file",
        ),
    };
    disk::refuse_unfinished(folder)?;
    Err(Error::new(ErrorKind::Io, folder, cause, advice))
}

fn collect_tensors(path: &Path, file: SharedBytes, tensors: &mut Tensors) -> Result<()> {
    // This checks that the tensors' sizes match their shapes, and that they tile the file.
    let (header_len, header) = SafeTensors::read_metadata(&file).map_err(|error| match error {
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => Error::truncated(
            path,
            format!("its {} bytes are not what its header describes", file.len()),
        ),
        other => Error::invalid(path, format!("this is not a valid safetensors file ({other})")),
    })?;
    let data_start = size_of::<u64>() + header_len;
    let path: Arc<Path> = path.into();

    for (name, info) in header.tensors().into_iter().collect::<BTreeMap<_, _>>() {
        let element = match info.dtype {
            Dtype::F32 => Element::Weights(WeightType::F32),
            Dtype::F16 => Element::Weights(WeightType::F16),
            Dtype::BF16 => Element::Weights(WeightType::BF16),
            Dtype::U8 => Element::U8,
            Dtype::I64 => Element::I64,
            other => return Err(unsupported_type(&path, &name, other)),
        };
        let (start, end) = info.data_offsets;
        let bytes = file
            .slice(data_start + start..data_start + end)
            .ok_or_else(|| Error::truncated(&path, format!("tensor {name} runs past its end")))?;
        tensors.insert(
            &name,
            Tensor { file: path.clone(), shape: info.shape.clone(), element, bytes },
        )?;
    }
    Ok(())
}
