//! Weight matrices on the device: imported in place where memory is unified, or else uploaded.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Once, Weak};

use kvern_formats::{Matrix, WeightType};
use kvern_ops::{DeviceKind, Error, Result};

use crate::gpu::{Gpu, Traits, lock};
use crate::import::{self, HostPages, PAGE_BYTES};
use crate::memory::TRANSFER_BYTES;
use crate::shader::wgsl;

/// Kernels take a row in runs of this many values.
pub(crate) const RUN: usize = 32;
/// So that a part fits one dispatch, even at eight rows to a workgroup.
const MAX_PART_ROWS: usize = 1 << 18;

/// How kernels see a weight type: its unpack routine, and its blocks. The floating-point types
/// count as blocks of one run.
pub(crate) struct Blocks {
    pub unpack: &'static str,
    pub values: usize,
    pub bytes: usize,
    /// The whole vectors of a block, which lie at one end of it.
    pub body: Range<usize>,
}

impl Blocks {
    pub fn of(ty: WeightType) -> Result<Self> {
        let unpack = match ty {
            WeightType::F32 | WeightType::F16 | WeightType::BF16 => wgsl!("weights/float"),
            WeightType::Q8_0 => wgsl!("weights/q8_0"),
            WeightType::Q4_0 => wgsl!("weights/q4_0"),
            WeightType::Q4_1 => wgsl!("weights/q4_1"),
            WeightType::Q5_0 => wgsl!("weights/q5_0"),
            WeightType::Q5_1 => wgsl!("weights/q5_1"),
            WeightType::Q2K => wgsl!("weights/q2_k"),
            WeightType::Q3K => wgsl!("weights/q3_k"),
            WeightType::Q4K => wgsl!("weights/q4_k"),
            WeightType::Q5K => wgsl!("weights/q5_k"),
            WeightType::Q6K => wgsl!("weights/q6_k"),
            WeightType::Iq4Nl => wgsl!("weights/iq4_nl"),
            WeightType::Iq4Xs => wgsl!("weights/iq4_xs"),
            _ => {
                return Err(Error::Unsupported(format!("there is no GPU kernel for {ty} weights")));
            }
        };
        let values = ty.block_values().max(RUN);
        let bytes = values / ty.block_values() * ty.block_bytes();
        let rest = bytes % 16;
        let rest_is_last = matches!(ty, WeightType::Q2K | WeightType::Q3K | WeightType::Q6K);
        let body = if rest_is_last { 0..bytes - rest } else { rest..bytes };
        Ok(Self { unpack, values, bytes, body })
    }

    /// Copies a row from its file's layout into the aligned one: all bodies, then all the rest.
    fn align(&self, row: &[u8], aligned: &mut [u8]) {
        let (body, rest) = (self.body.len(), self.bytes - self.body.len());
        if rest == 0 {
            return aligned[..row.len()].copy_from_slice(row);
        }
        let rest_start = self.body.end % self.bytes;
        let (bodies, rests) = aligned.split_at_mut(row.len() / self.bytes * body);
        for (index, block) in row.chunks_exact(self.bytes).enumerate() {
            bodies[index * body..][..body].copy_from_slice(&block[self.body.clone()]);
            rests[index * rest..][..rest].copy_from_slice(&block[rest_start..][..rest]);
        }
    }
}

/// Some consecutive rows of a matrix, few enough for one binding.
#[derive(Debug, Clone)]
pub(crate) struct Part {
    pub rows: Range<usize>,
    /// Where the first row starts in its buffer.
    pub start: usize,
    pub row_bytes: usize,
    /// Whether it is in the layout that takes vector loads.
    pub is_aligned: bool,
    /// `None` in a plan that is only checked or measured.
    pub buffer: Option<wgpu::Buffer>,
}

/// The parts of a matrix as they are uploaded.
pub(crate) fn parts(matrix: &Matrix, traits: Traits) -> Result<Vec<Part>> {
    let blocks = Blocks::of(matrix.ty())?;
    let row_bytes = (matrix.cols().div_ceil(blocks.values) * blocks.bytes).next_multiple_of(16);
    // An import rounds both ends out to pages.
    let slack = 2 * PAGE_BYTES;
    traits.check_binding("one row of a matrix", (row_bytes + slack) as u64)?;
    let step = ((traits.binding_bytes as usize - slack) / row_bytes).min(MAX_PART_ROWS);
    let rows = (0..matrix.rows()).step_by(step).map(|row| row..matrix.rows().min(row + step));
    Ok(rows
        .map(|rows| Part { rows, start: 0, row_bytes, is_aligned: true, buffer: None })
        .collect())
}

pub(crate) struct DeviceMatrix {
    /// Held so that no other matrix can take its address, by which it is found.
    _source: Matrix,
    pub parts: Vec<Part>,
}

/// The matrices that a device's executors hold.
#[derive(Default)]
pub(crate) struct Matrices(Mutex<HashMap<Identity, Weak<DeviceMatrix>>>);

/// A matrix's address, type, rows and columns.
type Identity = (usize, WeightType, usize, usize);

impl Matrices {
    pub fn get(&self, gpu: &Gpu, matrix: &Matrix) -> Result<Arc<DeviceMatrix>> {
        let identity = (matrix.data().as_ptr().addr(), matrix.ty(), matrix.rows(), matrix.cols());
        let mut known = lock(&self.0);
        if let Some(found) = known.get(&identity).and_then(Weak::upgrade) {
            return Ok(found);
        }
        let mut parts = parts(matrix, gpu.traits)?;
        for part in &mut parts {
            if !import_in_place(gpu, matrix, part)? {
                upload(gpu, matrix, part)?;
            }
        }
        let placed = Arc::new(DeviceMatrix { _source: matrix.clone(), parts });
        known.retain(|_, matrix| matrix.strong_count() > 0);
        known.insert(identity, Arc::downgrade(&placed));
        Ok(placed)
    }
}

/// Lets the device read a part from its mapped file, if that is where it is best kept.
fn import_in_place(gpu: &Gpu, matrix: &Matrix, part: &mut Part) -> Result<bool> {
    let is_unified = gpu.info.kind != DeviceKind::DiscreteGpu && gpu.info.shares_host_memory;
    let Some((file, offset)) = matrix.data().mapping().filter(|_| is_unified) else {
        return Ok(false);
    };
    let row_bytes = matrix.row_bytes();
    let (start, end) = (offset + part.rows.start * row_bytes, offset + part.rows.end * row_bytes);
    let first_page = start / PAGE_BYTES * PAGE_BYTES;
    let pages = HostPages {
        start: NonNull::from(&file[first_page..]).cast(),
        len: end.next_multiple_of(PAGE_BYTES) - first_page,
        owner: Box::new(matrix.data().clone()),
    };
    // SAFETY: a mapping covers the whole of its last page, and the clone keeps it alive. Neither
    // the CPU nor a kernel ever writes weights.
    match unsafe { import::import(&gpu.device, pages) } {
        Ok(buffer) => {
            let blocks = Blocks::of(matrix.ty())?;
            part.is_aligned = blocks.body.len() == blocks.bytes
                && row_bytes == part.row_bytes
                && start.is_multiple_of(16);
            (part.start, part.row_bytes, part.buffer) =
                (start - first_page, row_bytes, Some(buffer));
            Ok(true)
        }
        Err(reason) => {
            static WARNING: Once = Once::new();
            let name = &gpu.info.name;
            WARNING.call_once(|| {
                tracing::warn!(
                    "{name} cannot read mapped weights in place ({reason}), so it copies them"
                );
            });
            Ok(false)
        }
    }
}

/// Uploads a part a chunk at a time, and gives back the file's pages behind it.
fn upload(gpu: &Gpu, matrix: &Matrix, part: &mut Part) -> Result<()> {
    let blocks = Blocks::of(matrix.ty())?;
    let what = format!("a {} x {} {} matrix", matrix.rows(), matrix.cols(), matrix.ty());
    let buffer = gpu.allocate(&what, (part.rows.len() * part.row_bytes) as u64)?;
    let step = (TRANSFER_BYTES / part.row_bytes).clamp(1, part.rows.len());
    let mut chunk = vec![0; step * part.row_bytes];
    for first in part.rows.clone().step_by(step) {
        let rows = first..part.rows.end.min(first + step);
        for (row, aligned) in rows.clone().zip(chunk.chunks_mut(part.row_bytes)) {
            blocks.align(matrix.row(row), aligned);
        }
        let offset = (first - part.rows.start) * part.row_bytes;
        gpu.upload(&buffer, offset, &chunk[..rows.len() * part.row_bytes])?;
        gpu.finish()?;
        let copied = rows.start * matrix.row_bytes()..rows.end * matrix.row_bytes();
        matrix.data().slice(copied).inspect(|bytes| bytes.release());
    }
    part.buffer = Some(buffer);
    Ok(())
}
