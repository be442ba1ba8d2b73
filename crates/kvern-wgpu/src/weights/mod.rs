//! Weights on the device: imported in place where memory is unified, or else uploaded.
//!
//! Everything here takes a stack: one matrix for each expert, all alike. A plain matrix is a stack
//! of one.

mod blocks;
pub(crate) mod placed;

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Once, Weak};

use kvern_formats::Matrix;
use kvern_ops::Result;

pub(crate) use self::blocks::{Blocks, RUN, grid_words};
use self::placed::Stacks;
pub(crate) use self::placed::{DeviceStack, Part};
use crate::gpu::{Gpu, lock};
use crate::memory::TRANSFER_BYTES;
use crate::native::{self, HostPages, PAGE_BYTES};
use crate::traits::{Traits, WeightLayout};

/// So that a part fits one dispatch, even at eight rows to a workgroup.
const MAX_PART_ROWS: usize = 1 << 18;
/// How far past a matrix in a file's layout kernels may read: the rest of a run of f32, and a word.
const OVERREAD_BYTES: usize = 4 * RUN + 4;
/// An import also rounds both ends out to pages.
const SLACK_BYTES: usize = OVERREAD_BYTES + 2 * PAGE_BYTES;

/// Cuts `0..count` into ranges of at most `step`.
fn ranges(count: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(step).map(move |first| first..count.min(first + step))
}

/// The parts of a stack as they are uploaded.
pub(crate) fn parts(stack: &[Matrix], traits: Traits) -> Result<Vec<Part>> {
    let matrix = &stack[0];
    let row_bytes = Blocks::of(matrix.ty())?.row_bytes(matrix.cols());
    traits.check_binding("one row of a matrix", (row_bytes + SLACK_BYTES) as u64)?;
    let most_rows = (traits.binding_bytes as usize - SLACK_BYTES) / row_bytes;
    let row_step = most_rows.min(MAX_PART_ROWS);
    let matrix_step = if matrix.rows() <= row_step { most_rows / matrix.rows() } else { 1 };
    let parts = ranges(stack.len(), matrix_step).flat_map(|matrices| {
        ranges(matrix.rows(), row_step).map(move |rows| Part {
            starts: (0..matrices.len()).map(|index| index * rows.len() * row_bytes).collect(),
            matrices: matrices.clone(),
            rows,
            row_bytes,
            is_aligned: true,
            buffer: None,
        })
    });
    Ok(parts.collect())
}

impl Stacks {
    pub fn get(&self, gpu: &Gpu, stack: &[Matrix]) -> Result<Arc<DeviceStack>> {
        let addresses = stack.iter().map(|matrix| matrix.data().as_ptr().addr()).collect();
        let identity = (addresses, stack[0].ty(), stack[0].rows(), stack[0].cols());
        let mut known = lock(&self.0);
        if let Some(found) = known.get(&identity).and_then(Weak::upgrade) {
            return Ok(found);
        }
        let mut placed = Vec::new();
        for part in parts(stack, gpu.traits)? {
            match import_in_place(gpu, stack, &part)? {
                Some(imported) => placed.extend(imported),
                None if gpu.traits.weights == WeightLayout::AsInFile => {
                    placed.push(upload_as_in_file(gpu, stack, &part)?);
                }
                None => placed.push(upload(gpu, stack, part)?),
            }
        }
        let placed = Arc::new(DeviceStack { _source: stack.to_vec(), parts: placed });
        known.retain(|_, stack| stack.strong_count() > 0);
        known.insert(identity, Arc::downgrade(&placed));
        Ok(placed)
    }
}

/// Consecutive matrices of a stack that lie close together in one mapped file.
struct Stretch<'a> {
    file: &'a [u8],
    /// From the lowest byte of any of them to the highest.
    bytes: Range<usize>,
    first_matrix: usize,
    /// In the file.
    starts: Vec<usize>,
}

/// Groups a part's matrices so that each group fits a binding, with whatever lies between them in
/// their file. `None` unless all are mapped.
fn stretches<'a>(stack: &'a [Matrix], part: &Part, traits: Traits) -> Option<Vec<Stretch<'a>>> {
    let most_bytes = traits.binding_bytes as usize - SLACK_BYTES;
    let row_bytes = stack[0].row_bytes();
    let mut stretches: Vec<Stretch> = Vec::new();
    for index in part.matrices.clone() {
        let (file, offset) = stack[index].data().mapping()?;
        let start = offset + part.rows.start * row_bytes;
        let end = offset + part.rows.end * row_bytes;
        if let Some(last) = stretches.last_mut().filter(|last| std::ptr::eq(last.file, file)) {
            let joined = last.bytes.start.min(start)..last.bytes.end.max(end);
            if joined.len() <= most_bytes {
                last.bytes = joined;
                last.starts.push(start);
                continue;
            }
        }
        stretches.push(Stretch {
            file,
            bytes: start..end,
            first_matrix: index,
            starts: vec![start],
        });
    }
    Some(stretches)
}

/// Lets the device read a part from its mapped files, if that is where it is best kept. Matrices
/// that lie far apart come back as several parts.
fn import_in_place(gpu: &Gpu, stack: &[Matrix], part: &Part) -> Result<Option<Vec<Part>>> {
    let is_wanted = gpu.traits.weights == WeightLayout::InPlace;
    let Some(stretches) = stretches(stack, part, gpu.traits).filter(|_| is_wanted) else {
        return Ok(None);
    };
    let mut imported = Vec::new();
    for Stretch { file, bytes, first_matrix, starts } in stretches {
        let first_page = bytes.start / PAGE_BYTES * PAGE_BYTES;
        let starts = starts.iter().map(|start| start - first_page).collect();
        let in_file = part.as_in_file(stack, first_matrix, starts)?;
        let end = bytes.end + if in_file.is_aligned { 0 } else { OVERREAD_BYTES };
        // A file that ends just before a page does has no room after its last matrix.
        if end > file.len().next_multiple_of(PAGE_BYTES) {
            return Ok(None);
        }
        let pages = HostPages {
            start: NonNull::from(&file[first_page..]).cast(),
            len: end.next_multiple_of(PAGE_BYTES) - first_page,
            owner: Box::new(stack[first_matrix].data().clone()),
        };
        // SAFETY: a mapping covers the whole of its last page, and the clone keeps it alive.
        // Neither the CPU nor a kernel ever writes weights.
        let buffer = match unsafe { native::import(&gpu.device, pages) } {
            Ok(buffer) => buffer,
            Err(reason) => {
                warn_of_copying(gpu, &reason);
                return Ok(None);
            }
        };
        imported.push(Part { buffer: Some(buffer), ..in_file });
    }
    Ok(Some(imported))
}

fn warn_of_copying(gpu: &Gpu, reason: &str) {
    static WARNING: Once = Once::new();
    let name = &gpu.info.name;
    WARNING.call_once(|| {
        tracing::warn!("{name} cannot read mapped weights in place ({reason}), so it copies them");
    });
}

fn upload_as_in_file(gpu: &Gpu, stack: &[Matrix], part: &Part) -> Result<Part> {
    let (mut bytes, mut starts) = (Vec::new(), Vec::new());
    for matrix in &stack[part.matrices.clone()] {
        starts.push(bytes.len());
        part.rows.clone().for_each(|row| bytes.extend_from_slice(matrix.row(row)));
    }
    bytes.resize((bytes.len() + OVERREAD_BYTES).next_multiple_of(4), 0);
    let buffer = gpu.allocate("a matrix", bytes.len() as u64)?;
    gpu.upload(&buffer, 0, &bytes)?;
    Ok(Part { buffer: Some(buffer), ..part.as_in_file(stack, part.matrices.start, starts)? })
}

/// Uploads a part a chunk at a time, and gives back the files' pages behind it.
fn upload(gpu: &Gpu, stack: &[Matrix], part: Part) -> Result<Part> {
    let matrices = &stack[part.matrices.clone()];
    let blocks = Blocks::of(matrices[0].ty())?;
    let shape = format!("{} x {} {}", matrices[0].rows(), matrices[0].cols(), matrices[0].ty());
    let what = match matrices.len() {
        1 => format!("a {shape} matrix"),
        count => format!("{count} experts' {shape} matrices"),
    };
    let all_rows = matrices.len() * part.rows.len();
    let buffer = gpu.allocate(&what, (all_rows * part.row_bytes) as u64)?;

    // A chunk is some whole matrices where they are small, and else some rows of one.
    let chunk_rows = (TRANSFER_BYTES / part.row_bytes).clamp(1, all_rows);
    let mut chunk = vec![0; chunk_rows * part.row_bytes];
    let mut offset = 0;
    for group in matrices.chunks((chunk_rows / part.rows.len()).max(1)) {
        for rows in ranges(part.rows.len(), chunk_rows) {
            let rows = part.rows.start + rows.start..part.rows.start + rows.end;
            let mut targets = chunk.chunks_mut(part.row_bytes);
            for matrix in group {
                for (row, aligned) in rows.clone().zip(&mut targets) {
                    blocks.align(matrix.row(row), aligned);
                }
                matrix.slice(rows.clone()).inspect(|copied| copied.data().release());
            }
            let bytes = group.len() * rows.len() * part.row_bytes;
            gpu.upload(&buffer, offset, &chunk[..bytes])?;
            offset += bytes;
        }
    }
    Ok(Part { buffer: Some(buffer), ..part })
}
