//! How kernels see each weight type: its unpack routine, its blocks and its grid.

use std::ops::Range;

use kvern_formats::{Grid, WeightType};
use kvern_ops::{Error, Result};

use crate::shader::wgsl;

/// Kernels take a row in runs of this many values.
pub(crate) const RUN: usize = 32;

const WORD: usize = 4;
const VECTOR: usize = 16;

/// The blocks of a weight type. The floating-point types count as blocks of one run.
pub(crate) struct Blocks {
    pub unpack: &'static str,
    pub values: usize,
    pub bytes: usize,
    /// The bytes that its routine fetches at a time: a vector, or a word.
    pub unit: usize,
    /// The whole units of a block, which lie at one end of it.
    pub body: Range<usize>,
}

impl Blocks {
    pub fn of(ty: WeightType) -> Result<Self> {
        let (unpack, unit) = match ty {
            WeightType::F32 | WeightType::F16 | WeightType::BF16 => {
                (wgsl!("weights/float"), VECTOR)
            }
            WeightType::Q8_0 => (wgsl!("weights/q8_0"), VECTOR),
            WeightType::Q4_0 => (wgsl!("weights/q4_0"), VECTOR),
            WeightType::Q4_1 => (wgsl!("weights/q4_1"), VECTOR),
            WeightType::Q5_0 => (wgsl!("weights/q5_0"), VECTOR),
            WeightType::Q5_1 => (wgsl!("weights/q5_1"), VECTOR),
            WeightType::Q2K => (wgsl!("weights/q2_k"), VECTOR),
            WeightType::Q3K => (wgsl!("weights/q3_k"), VECTOR),
            WeightType::Q4K => (wgsl!("weights/q4_k"), VECTOR),
            WeightType::Q5K => (wgsl!("weights/q5_k"), VECTOR),
            WeightType::Q6K => (wgsl!("weights/q6_k"), VECTOR),
            WeightType::Iq4Nl => (wgsl!("weights/iq4_nl"), VECTOR),
            WeightType::Iq4Xs => (wgsl!("weights/iq4_xs"), VECTOR),
            WeightType::Mxfp4 => (wgsl!("weights/mxfp4"), VECTOR),
            WeightType::Nvfp4 => (wgsl!("weights/nvfp4"), VECTOR),
            WeightType::Iq3S => (wgsl!("weights/iq3_s"), WORD),
            WeightType::Iq3Xxs => (wgsl!("weights/iq3_xxs"), WORD),
            WeightType::Iq2S => (wgsl!("weights/iq2_s"), WORD),
            WeightType::Iq2Xs => (wgsl!("weights/iq2_xs"), WORD),
            WeightType::Iq2Xxs => (wgsl!("weights/iq2_xxs"), WORD),
            WeightType::Iq1S => (wgsl!("weights/iq1_s"), WORD),
            WeightType::Iq1M => (wgsl!("weights/iq1_m"), WORD),
            WeightType::Q2_0 => (wgsl!("weights/q2_0"), WORD),
            WeightType::Q1_0 => (wgsl!("weights/q1_0"), WORD),
            _ => {
                return Err(Error::Unsupported(format!("there is no GPU kernel for {ty} weights")));
            }
        };
        let values = ty.block_values().max(RUN);
        let bytes = values / ty.block_values() * ty.block_bytes();
        let rest = bytes % unit;
        let rest_is_last = matches!(ty, WeightType::Q2K | WeightType::Q3K | WeightType::Q6K);
        let body = if rest_is_last { 0..bytes - rest } else { rest..bytes };
        Ok(Self { unpack, values, bytes, unit, body })
    }

    /// The file that loads the units.
    pub fn fetch(&self, is_aligned: bool) -> &'static str {
        match self.unit {
            WORD => wgsl!("weights/words"),
            _ if is_aligned => wgsl!("weights/vectors"),
            _ => wgsl!("weights/unaligned_vectors"),
        }
    }

    /// The size of a row in the aligned layout.
    pub fn row_bytes(&self, columns: usize) -> usize {
        (columns.div_ceil(self.values) * self.bytes).next_multiple_of(VECTOR)
    }

    /// Copies a row from its file's layout into the aligned one: all bodies, then all the rest.
    pub fn align(&self, row: &[u8], aligned: &mut [u8]) {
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

/// A grid as `weights/runs.wgsl` reads it: the first four values of every entry, and then any
/// second four.
pub(crate) fn grid_words(grid: &'static Grid) -> impl Iterator<Item = u32> {
    (0..grid.width).step_by(WORD).flat_map(move |first| {
        let word = move |entry: &[i8]| std::array::from_fn(|index| entry[first + index] as u8);
        grid.values.chunks(grid.width).map(word).map(u32::from_le_bytes)
    })
}
