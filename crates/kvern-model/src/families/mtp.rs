//! The MTP block of Qwen3.5 and its successors. A GGUF has it as the block after the last layer, and
//! safetensors under `mtp.`.

use std::sync::Arc;

use kvern_formats::Matrix;

use super::loader::{Loader, Name};
use crate::error::{Error, Result};
use crate::mtp::Parent;
use crate::{Layer, MtpBlock, StreamGate};

/// Both projections side by side, the embedding's first.
const JOINED_PROJECTIONS: Name = ["nextn.eh_proj", "fc"];
const PROJECTIONS: [Name; 2] = [["fc_embedding"; 2], ["fc_hidden"; 2]];
const OUTPUT_NORM: Name = ["nextn.shared_head_norm", "norm"];

/// What a family's block has of its own.
pub(super) trait Design {
    fn layer(&self, loader: &mut Loader) -> Result<Layer>;

    /// Where there are several residual streams.
    fn output_gate(&self, _loader: &mut Loader) -> Result<Option<StreamGate>> {
        Ok(None)
    }
}

/// Takes the block out of a model's tensors. One that cannot be used leaves the model usable.
pub(super) fn take_own(loader: &mut Loader, design: &impl Design) -> Option<Arc<MtpBlock>> {
    let own = split_off(loader);
    if own.tensors.is_empty() {
        return None;
    }
    let block = load(own, design);
    block
        .inspect_err(|error| tracing::warn!("the MTP block is not used: {error}"))
        .ok()
        .map(Arc::new)
}

/// For a file with only a block, and perhaps copies of what it shares with its model.
pub(super) fn from_side_file(
    mut loader: Loader,
    design: &impl Design,
) -> Result<(MtpBlock, Parent)> {
    let block = load(split_off(&mut loader), design)?;
    let (norm, width) = (["output_norm"; 2], loader.shape.width);
    let parent = Parent {
        layers: loader.shape.layers,
        width,
        vocab_size: Some(loader.vocab_size).filter(|&size| size > 0),
        output_norm: loader
            .contains(norm, ".weight")
            .then(|| loader.norm(norm, width))
            .transpose()?,
    };
    Ok((block, parent))
}

fn split_off(loader: &mut Loader) -> Loader {
    let prefix = loader.choose([format!("blk.{}.", loader.shape.layers), "mtp.".into()]);
    let has_mtp = loader.has_mtp;
    loader.split_off(|name| has_mtp && name.starts_with(&prefix))
}

fn load(mut loader: Loader, design: &impl Design) -> Result<MtpBlock> {
    let (width, vocab_size) = (loader.shape.width, loader.vocab_size);
    let in_gguf = format!("blk.{}.", loader.shape.layers);
    loader.enter(loader.choose([&in_gguf, "mtp.layers.0."]));
    let layer = design.layer(&mut loader)?;

    loader.enter(loader.choose([&in_gguf, "mtp."]));
    let output_gate = design.output_gate(&mut loader)?;
    let streams = output_gate.as_ref().map_or(1, |gate| gate.count);
    let [embedding_projection, for_one_stream] = projections(&mut loader)?;
    let mut own_table = |name: &'static str| {
        let is_there = loader.contains([name; 2], ".weight");
        is_there.then(|| loader.matrix([name; 2], vocab_size, width)).transpose()
    };
    let [embedding, output] =
        [own_table("nextn.embed_tokens")?, own_table("nextn.shared_head_head")?];
    let has_norm = loader.contains(OUTPUT_NORM, ".weight");
    let block = MtpBlock {
        embedding,
        embedding_norm: loader.norm(["nextn.enorm", "pre_fc_norm_embedding"], width)?,
        embedding_projection,
        hidden_norm: loader.norm(["nextn.hnorm", "pre_fc_norm_hidden"], streams * width)?,
        hidden_projection: on_diagonal(for_one_stream, streams),
        layer,
        output_norm: has_norm.then(|| loader.norm(OUTPUT_NORM, width)).transpose()?,
        output_gate,
        output,
    };
    // A second block would be for the token after that. The first serves for those too.
    loader
        .tensors
        .discard(|name| name.starts_with("mtp.layers.") && !name.starts_with("mtp.layers.0."));
    loader.tensors.finish("MTP")?;
    Ok(block)
}

/// Those of the embedding and of the hidden state.
fn projections(loader: &mut Loader) -> Result<[Matrix; 2]> {
    let width = loader.shape.width;
    if loader.contains(PROJECTIONS[0], ".weight") {
        let [first, second] = PROJECTIONS.map(|name| loader.matrix(name, width, width));
        return Ok([first?, second?]);
    }
    let joined = loader.matrix(JOINED_PROJECTIONS, width, 2 * width)?;
    let Some(half_bytes) = joined.ty().row_bytes(width) else {
        let what = format!("an MTP block of width {width} in {}", joined.ty());
        return Err(Error::unsupported(loader.tensors.path(), what, "that block in Q8_0"));
    };
    Ok([0, half_bytes].map(|start| {
        let halves = (0..width).map(|row| &joined.row(row)[start..][..half_bytes]);
        square(&joined, width, Vec::from_iter(halves).concat())
    }))
}

/// A square matrix that applies this one to each of so many streams. Bytes of 0 are weights of 0.
fn on_diagonal(matrix: Matrix, streams: usize) -> Matrix {
    if streams == 1 {
        return matrix;
    }
    let (size, run_bytes) = (matrix.rows(), matrix.row_bytes());
    let mut bytes = vec![0; streams * size * streams * run_bytes];
    for (row, runs) in bytes.chunks_exact_mut(streams * run_bytes).enumerate() {
        runs[row / size * run_bytes..][..run_bytes].copy_from_slice(matrix.row(row % size));
    }
    square(&matrix, streams * size, bytes)
}

/// With the type and the scale of another.
fn square(like: &Matrix, size: usize, bytes: Vec<u8>) -> Matrix {
    let matrix =
        Matrix::new(like.ty(), size, size, bytes.into()).expect("its rows are whole blocks");
    match like.scale() {
        1.0 => matrix,
        scale => matrix.with_scale(scale).expect("the scale was good for this type"),
    }
}
