//! Where the stacks that are on a device lie.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, Weak};

use kvern_formats::{Matrix, WeightType};
use kvern_ops::Result;

use super::blocks::Blocks;

/// As much of a stack as fits one binding: some whole matrices, or else some rows of one.
#[derive(Debug, Clone)]
pub(crate) struct Part {
    pub matrices: Range<usize>,
    /// Those that it has of each of its matrices.
    pub rows: Range<usize>,
    /// For each of its matrices, where the first of those rows starts in the buffer.
    pub starts: Vec<usize>,
    pub row_bytes: usize,
    /// Whether it is in the layout that takes whole loads.
    pub is_aligned: bool,
    /// `None` in a plan that is only checked or measured.
    pub buffer: Option<wgpu::Buffer>,
}

impl Part {
    /// Whether its matrices lie end to end from the start of the buffer, as uploaded ones do.
    pub fn is_packed(&self) -> bool {
        let stride = self.rows.len() * self.row_bytes;
        self.starts.iter().enumerate().all(|(index, &start)| start == index * stride)
    }

    /// 4, 2 or 1: what the address of every block and of its body is a multiple of.
    pub fn alignment(&self, blocks: &Blocks) -> usize {
        let steps = [4, self.row_bytes, blocks.bytes, blocks.body.start];
        1 << self.starts.iter().chain(&steps).fold(0, |bits, step| bits | step).trailing_zeros()
    }

    /// The same rows of some of its matrices, where they lie as in a file, from these `starts`.
    pub fn as_in_file(&self, stack: &[Matrix], first: usize, starts: Vec<usize>) -> Result<Self> {
        let (blocks, row_bytes) = (Blocks::of(stack[0].ty())?, stack[0].row_bytes());
        let has_aligned_rows = blocks.body.len() == blocks.bytes && row_bytes == self.row_bytes;
        Ok(Self {
            matrices: first..first + starts.len(),
            rows: self.rows.clone(),
            is_aligned: has_aligned_rows && starts.iter().all(|start| start.is_multiple_of(16)),
            starts,
            row_bytes,
            buffer: None,
        })
    }
}

pub(crate) struct DeviceStack {
    /// Held so that no other matrices can take their addresses, by which the stack is found.
    pub(super) _source: Vec<Matrix>,
    pub parts: Vec<Part>,
}

/// The stacks that a device's executors hold.
#[derive(Default)]
pub(crate) struct Stacks(pub(super) Mutex<HashMap<Identity, Weak<DeviceStack>>>);

/// The addresses of a stack's matrices, and their type, rows and columns.
type Identity = (Vec<usize>, WeightType, usize, usize);
