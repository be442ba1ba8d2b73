//! The highest values of each row, and the sum of a softmax over it.

use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;
use kvern_ops::{Candidate, TopK};

use crate::arena::Disjoint;
use crate::isa::{Isa, vectorized};
use crate::team::Team;
use crate::vector::{exp2, load, splat};

/// So many values are summed in f32, before their sum joins the row's in f64.
const BLOCK: usize = 1024;

/// `input` is `[rows, width]`. A thread takes a row.
pub fn run<S: Isa>(
    team: &mut Team<'_, S>,
    op: &TopK,
    width: usize,
    input: &[f32],
    output: &mut [f32],
) {
    let simd = team.simd;
    let output_width = TopK::output_width(op.count);
    let outputs = Disjoint::new(output);
    let rows = input.len() / width;
    team.for_each_if(rows > 1, rows, |_, row| {
        let values = &input[row * width..][..width];
        // SAFETY: each item takes its own row.
        let output = unsafe { outputs.part(row * output_width, output_width) };
        let mut highest = Vec::new();
        Candidate::keep_likeliest(values, op.count, &mut highest);
        for (rank, found) in highest.iter().enumerate() {
            output[rank] = found.logit;
            output[op.count + rank] = found.token as f32;
        }
        output[2 * op.count] = vectorized!(simd, {
            // A fold vectorises, where `all` would stop early and so would not.
            let is_finite = values.iter().fold(true, |all, value| all & value.is_finite());
            if is_finite { softmax_sum(simd, values, highest[0].logit) } else { 0.0 }
        });
    });
}

#[inline(always)]
fn softmax_sum<S: Isa>(simd: S, values: &[f32], highest: f32) -> f32 {
    let mut total = 0.0;
    for block in values.chunks(BLOCK) {
        let vectors = block.chunks_exact(S::LANES);
        let rest: f32 = vectors.remainder().iter().map(|value| (value - highest).exp()).sum();
        let mut sums = splat(simd, 0.0);
        for vector in vectors {
            sums += exp2(simd, (load(simd, vector) - highest) * LOG2_E);
        }
        total += f64::from(sums.reduce_sum() + rest);
    }
    total as f32
}
