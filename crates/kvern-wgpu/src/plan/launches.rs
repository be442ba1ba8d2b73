//! The launches of one step, and how they are cut into submissions.

use std::ops::{Deref, Range};

use crate::kernel::PARAMETER_WORDS;

/// The launches in a step's first submission, and the most in any.
const FIRST_SUBMITTED: usize = 16;
pub(crate) const MOST_SUBMITTED: usize = 1024;

/// One use of a dispatch.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Launch {
    pub dispatch: usize,
    pub grid: [u32; 3],
    /// Its arithmetic, if it is a product, attention or an indexer's scores. The rest take little time.
    pub flops: u64,
    params: [u32; PARAMETER_WORDS],
    words: usize,
}

impl Launch {
    pub fn is_empty(&self) -> bool {
        self.grid.contains(&0)
    }

    pub fn params(&self) -> &[u8] {
        bytemuck::cast_slice(&self.params[..self.words])
    }
}

/// In order.
#[derive(Debug)]
pub(crate) struct Launches {
    all: Vec<Launch>,
    /// For one submission, and so for one launch.
    pub most_flops: u64,
}

impl Launches {
    pub fn new(most_flops: u64) -> Self {
        Self { all: Vec::new(), most_flops }
    }

    pub(super) fn clear(&mut self) {
        self.all.clear();
    }

    /// `params` are the fields of the shader's `Params`.
    pub(super) fn push(&mut self, dispatch: usize, grid: [usize; 3], params: &[usize]) {
        self.push_costing(0, dispatch, grid, params);
    }

    pub(super) fn push_costing(
        &mut self,
        flops: u64,
        dispatch: usize,
        grid: [usize; 3],
        params: &[usize],
    ) {
        self.all.push(Launch {
            dispatch,
            grid: grid.map(|count| count as u32),
            flops,
            params: std::array::from_fn(|index| params.get(index).map_or(0, |&word| word as u32)),
            words: params.len(),
        });
    }

    /// Pushes a grid in as many slices along y as its cost needs. The last of `params` is set to
    /// where each slice starts.
    pub(super) fn push_sliced(
        &mut self,
        flops: u64,
        dispatch: usize,
        [x, y, z]: [usize; 3],
        params: &mut [usize],
    ) {
        let each = flops.div_ceil(y as u64).max(1);
        let most = (self.most_flops / each).clamp(1, y as u64) as usize;
        let step = y.div_ceil(y.div_ceil(most));
        for first in (0..y).step_by(step) {
            let count = step.min(y - first);
            params[params.len() - 1] = first;
            self.push_costing(each * count as u64, dispatch, [x, count, z], params);
        }
    }

    /// The submissions grow, so that the device starts early and the CPU encodes each while the one
    /// before it runs. None costs more than `most_flops`.
    pub fn submissions(&self) -> Vec<Range<usize>> {
        let mut submissions = Vec::new();
        let (mut start, mut flops, mut most) = (0, 0, FIRST_SUBMITTED);
        for (index, launch) in self.all.iter().enumerate() {
            if index > start && (index - start == most || flops + launch.flops > self.most_flops) {
                submissions.push(start..index);
                (start, flops, most) = (index, 0, MOST_SUBMITTED.min(most * 3 / 2));
            }
            flops += launch.flops;
        }
        submissions.extend((start < self.all.len()).then_some(start..self.all.len()));
        submissions
    }
}

impl Deref for Launches {
    type Target = [Launch];

    fn deref(&self) -> &[Launch] {
        &self.all
    }
}

/// The cost of multiplying some weights by some tokens. Reading a weight takes as long as using it
/// for about 16 tokens, so fewer cost no less.
pub(super) fn product_flops(weights: usize, tokens: usize) -> u64 {
    2 * weights as u64 * tokens.max(16) as u64
}
