//! The experts in gpt-oss's safetensors, which no kernel can read in place. The rows of gate and up
//! alternate, and the matrices are either transposed, or MXFP4 with the scales kept apart. Each is
//! converted once, into what a GGUF would hold, and its pages of the file are given back.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread;

use kvern_formats::{Matrix, MatrixStack, SharedBytes, WeightType};

use super::ExpertShape;
use crate::error::Result;
use crate::families::loader::Loader;

/// The values in a block of MXFP4, and the bytes of their codes.
const BLOCK_VALUES: usize = 32;
const CODE_BYTES: usize = BLOCK_VALUES / 2;
/// How many rows a transposition writes at a time, so that they stay in the processor's cache.
const TILE_ROWS: usize = 32;

/// A tensor with `PARTS` matrices of `[rows, cols]` for each expert, whose rows alternate.
enum Stored {
    /// `[experts, PARTS * rows, cols / 32, 16]` bytes of codes, and a byte of scale for each block.
    Mxfp4 { codes: SharedBytes, scales: SharedBytes },
    /// `[experts][cols, PARTS * rows]`
    Transposed(Vec<Matrix>),
}

/// The gate, up and down matrices of the layer in hand, with their biases.
pub(in crate::families) fn stacks(
    loader: &mut Loader,
    shape: ExpertShape,
) -> Result<[MatrixStack; 3]> {
    let ExpertShape { count, hidden, .. } = shape;
    let width = loader.shape.width;
    let [gate, up] = parts(loader, "mlp.experts.gate_up_proj", [count, hidden, width])?;
    let [down] = parts(loader, "mlp.experts.down_proj", [count, width, hidden])?;
    Ok([gate, up, down])
}

fn parts<const PARTS: usize>(
    loader: &mut Loader,
    name: &str,
    [count, rows, cols]: [usize; 3],
) -> Result<[MatrixStack; PARTS]> {
    let full_name = loader.in_layer(name);
    let biases = loader.tensors.values(&format!("{full_name}_bias"), &[count, PARTS * rows])?;
    let stored = if loader.tensors.contains(&full_name) {
        Stored::Transposed(loader.tensors.matrices(&full_name, [count, cols, PARTS * rows])?)
    } else {
        let shape = [count, PARTS * rows, cols / BLOCK_VALUES, CODE_BYTES];
        Stored::Mxfp4 {
            codes: loader.tensors.bytes(&format!("{full_name}_blocks"), &shape)?,
            scales: loader.tensors.bytes(&format!("{full_name}_scales"), &shape[..3])?,
        }
    };

    let mut converted = in_parallel(count, |expert| stored.convert::<PARTS>(expert, [rows, cols]));
    let stack = |part: usize| {
        let matrices = converted.iter_mut().map(|parts| {
            Matrix::new(stored.weight_type(), rows, cols, std::mem::take(&mut parts[part]).into())
        });
        let bias: Arc<[f32]> = biases.iter().copied().skip(part).step_by(PARTS).collect();
        MatrixStack::new(matrices.collect::<Result<Vec<_>, _>>()?)?.with_bias(bias)
    };
    let stacks: Result<Vec<_>, _> = (0..PARTS).map(stack).collect();
    let stacks = stacks.map_err(|error| loader.tensor_error(name, error))?;
    Ok(stacks.try_into().expect("there is a stack for each part"))
}

impl Stored {
    fn weight_type(&self) -> WeightType {
        match self {
            Self::Mxfp4 { .. } => WeightType::Mxfp4,
            Self::Transposed(matrices) => matrices[0].ty(),
        }
    }

    /// The bytes of each of one expert's matrices.
    fn convert<const PARTS: usize>(
        &self,
        expert: usize,
        [rows, cols]: [usize; 2],
    ) -> [Vec<u8>; PARTS] {
        match self {
            Self::Mxfp4 { codes, scales } => {
                let row_blocks = cols / BLOCK_VALUES;
                let blocks = PARTS * rows * row_blocks;
                let own = |all: &SharedBytes, len: usize| {
                    all.slice(expert * len..(expert + 1) * len).expect("the shape was checked")
                };
                let codes = own(codes, blocks * CODE_BYTES);
                let scales = own(scales, blocks);
                let parts = join_blocks(codes.as_chunks().0, &scales, row_blocks);
                codes.release();
                scales.release();
                parts
            }
            Self::Transposed(matrices) => {
                let matrix = &matrices[expert];
                let parts = std::array::from_fn(|part| match matrix.ty().block_bytes() {
                    2 => transpose::<2>(matrix, part, PARTS),
                    _ => transpose::<4>(matrix, part, PARTS),
                });
                matrix.data().release();
                parts
            }
        }
    }
}

/// Deals rows of `row_blocks` blocks to the parts in turn, as GGUF's blocks.
fn join_blocks<const PARTS: usize>(
    codes: &[[u8; CODE_BYTES]],
    scales: &[u8],
    row_blocks: usize,
) -> [Vec<u8>; PARTS] {
    let mut parts: [Vec<[u8; 1 + CODE_BYTES]>; PARTS] =
        std::array::from_fn(|_| Vec::with_capacity(scales.len() / PARTS));
    // A row too short for a block has no bytes, which the caller's `Matrix::new` refuses.
    let row_blocks = row_blocks.max(1);
    for (row, (codes, scales)) in
        codes.chunks(row_blocks).zip(scales.chunks(row_blocks)).enumerate()
    {
        parts[row % PARTS]
            .extend(codes.iter().zip(scales).map(|(codes, &scale)| block(scale, codes)));
    }
    parts.map(Vec::into_flattened)
}

/// Byte `i` of `codes` has values `2i` and `2i + 1`, the first in its low half. In GGUF the scale
/// comes first, and then byte `i` has values `i` and `i + 16`.
fn block(scale: u8, codes: &[u8; CODE_BYTES]) -> [u8; 1 + CODE_BYTES] {
    let mut block = [scale; 1 + CODE_BYTES];
    let (early, late) = codes.split_at(CODE_BYTES / 2);
    for (index, (early, late)) in early.iter().zip(late).enumerate() {
        block[1 + 2 * index] = early & 0x0f | late << 4;
        block[2 + 2 * index] = early >> 4 | late & 0xf0;
    }
    block
}

/// Columns `first`, `first + step` and so on of a matrix whose values take `BYTES` each, as rows.
fn transpose<const BYTES: usize>(matrix: &Matrix, first: usize, step: usize) -> Vec<u8> {
    let cols = matrix.rows();
    let mut values = vec![[0; BYTES]; matrix.cols() / step * cols];
    for (tile_index, tile) in values.chunks_mut(TILE_ROWS * cols).enumerate() {
        let start = first + tile_index * TILE_ROWS * step;
        for col in 0..cols {
            let source = matrix.row(col).as_chunks::<BYTES>().0[start..].iter().step_by(step);
            for (row, &value) in tile.chunks_mut(cols).zip(source) {
                row[col] = value;
            }
        }
    }
    values.into_flattened()
}

/// The results of `work` for `0..count`, in order, from a thread for each core.
fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let share = count.div_ceil(thread::available_parallelism().map_or(1, NonZeroUsize::get));
    let work_from = |first: usize| Vec::from_iter((first..count.min(first + share)).map(&work));
    thread::scope(|scope| {
        let spawn =
            |first| (first, thread::Builder::new().spawn_scoped(scope, move || work_from(first)));
        let threads: Vec<_> = (0..count).step_by(share).map(spawn).collect();
        let results = threads.into_iter().flat_map(|(first, thread)| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            // The system has no thread to spare.
            Err(_) => work_from(first),
        });
        results.collect()
    })
}
