//! A block for multi-token prediction (MTP), and how to find a model's.

use std::path::Path;
use std::sync::Arc;

use kvern_formats::{Matrix, Norm};

use crate::error::{Error, ErrorKind, Result};
use crate::gguf::Gguf;
use crate::{Layer, Model, RopeOptions, StreamGate, disk, families};

/// What llama.cpp's converter puts before the name of a file that has only such a block.
const FILE_PREFIX: &str = "mtp-";
/// Training on moves a norm's weights by far less than this share, and another model's differ by more.
const MOST_NORM_DISTANCE: f32 = 0.02;

/// One more layer, which guesses the token after the next. At each position it reads that token's
/// embedding and the last hidden state of the position before, or zeros at the first.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MtpBlock {
    /// In place of the model's.
    pub embedding: Option<Matrix>,
    /// On the embedding.
    pub embedding_norm: Norm,
    /// `[width, width]`. Each residual stream starts with this product.
    pub embedding_projection: Matrix,
    /// On each stream of the hidden state.
    pub hidden_norm: Norm,
    /// A square over all the streams, whose product is added to them.
    pub hidden_projection: Matrix,
    /// Its first block is attention.
    pub layer: Layer,
    /// In place of the model's.
    pub output_norm: Option<Norm>,
    /// What joins several streams.
    pub output_gate: Option<StreamGate>,
    /// In place of the model's.
    pub output: Option<Matrix>,
}

/// What a file with only a block says of its model.
pub(crate) struct Parent {
    pub layers: usize,
    pub width: usize,
    /// Where the file has a copy of them.
    pub vocab_size: Option<usize>,
    pub output_norm: Option<Norm>,
}

/// Whether a file's name says that it has only a block.
pub(crate) fn is_side_file(path: &Path) -> bool {
    disk::file_name(path).to_lowercase().starts_with(FILE_PREFIX)
}

/// The block of a file that has nothing else, if it is this model's.
pub(crate) fn load(file: &Gguf, model: &Model, options: &RopeOptions) -> Result<Arc<MtpBlock>> {
    let refuse = |difference: String| {
        let cause = format!("this MTP block is not {}'s: {difference}", model.name);
        let advice = "use the one that was converted from the same model";
        Err(Error::new(ErrorKind::BadOption, file.path(), cause, advice))
    };
    let architecture = families::architecture(file)?;
    if architecture != model.architecture {
        return refuse(format!("it is for {architecture}, and not {}", model.architecture));
    }
    let (block, parent) = families::mtp_from_gguf(file, options)?;
    for (what, found, wanted) in [
        ("number of layers", parent.layers, model.layers.len()),
        ("width", parent.width, model.width),
        ("vocabulary", parent.vocab_size.unwrap_or(model.vocab_size), model.vocab_size),
        ("hidden state", block.hidden_norm.weight.len(), hidden_width(model)),
    ] {
        if found != wanted {
            return refuse(format!("its model's {what} is {found}, and not {wanted}"));
        }
    }
    if parent.output_norm.is_some_and(|norm| !are_close(&norm, &model.output_norm)) {
        return refuse("its model's last norm has other weights".into());
    }
    Ok(Arc::new(block))
}

/// The first `mtp-*.gguf` beside a model's file that is that model's. A folder may hold other models'.
pub(crate) fn find_beside(
    path: &Path,
    model: &Model,
    options: &RopeOptions,
) -> Option<Arc<MtpBlock>> {
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut refusals = Vec::new();
    for path in disk::list(folder, "gguf").ok()?.iter().filter(|path| is_side_file(path)) {
        match Gguf::open(path).and_then(|file| load(&file, model, options)) {
            Ok(block) => return Some(block),
            Err(error) => refusals.push(error),
        }
    }
    refusals.iter().for_each(|error| tracing::warn!("an MTP block is not used: {error}"));
    None
}

fn hidden_width(model: &Model) -> usize {
    model.width * model.output_gate.as_ref().map_or(1, |gate| gate.count)
}

fn are_close(a: &Norm, b: &Norm) -> bool {
    let pairs = || a.weight.iter().zip(b.weight.iter());
    let distance: f32 = pairs().map(|(a, b)| (a - b).powi(2)).sum();
    distance <= MOST_NORM_DISTANCE.powi(2) * pairs().map(|(_, b)| b * b).sum::<f32>()
}
