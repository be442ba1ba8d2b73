//! The ops in which each row stands alone: the norm, and the elementwise one.

use kvern_formats::Norm;
use kvern_ops::{Columns, Elementwise};

use crate::activation::activate;
use crate::arena::Disjoint;
use crate::isa::{Isa, vectorized};
use crate::team::Team;
use crate::vector::{dot, load_some, store_some};

/// Fewer values than this are done sooner than another thread could be told of them.
pub const VALUES_WORTH_SHARING: usize = 1 << 14;

/// What a norm multiplies `values` by, before its weights.
#[inline(always)]
pub fn norm_factor<S: Isa>(simd: S, norm: &Norm, values: &[f32]) -> f32 {
    (dot(simd, values, values) / values.len() as f32 + norm.epsilon).sqrt().recip()
}

pub fn normalize<S: Isa>(
    team: &mut Team<'_, S>,
    norm: &Norm,
    input: &[f32],
    output: &mut [f32],
    accumulate: bool,
) {
    let (simd, len, outputs) = (team.simd, norm.weight.len(), Disjoint::new(output));
    team.for_each_if(input.len() >= VALUES_WORTH_SHARING, input.len() / len, |_, run| {
        vectorized!(simd, {
            // SAFETY: each item takes its own run.
            let (input, output) =
                (&input[run * len..][..len], unsafe { outputs.part(run * len, len) });
            let factor = norm_factor(simd, norm, input);
            for ((output, value), weight) in output.iter_mut().zip(input).zip(&*norm.weight) {
                *output = value * factor * weight + if accumulate { *output } else { 0.0 };
            }
        });
    });
}

/// `widths` are those of the input and the output.
pub fn elementwise<S: Isa>(
    team: &mut Team<'_, S>,
    op: &Elementwise,
    [input_width, width]: [usize; 2],
    input: &[f32],
    [factors, addends]: [Option<&[f32]>; 2],
    output: &mut [f32],
) {
    let (simd, len, outputs) = (team.simd, output.len(), Disjoint::new(output));
    let columns = op.columns.unwrap_or(Columns::range(0, width));
    team.for_each_if(len >= VALUES_WORTH_SHARING, len / width, |_, row| {
        vectorized!(simd, {
            let (activation, run, factors, addends) =
                (op.activation, columns.run, factors, addends);
            for column in (0..width).step_by(run) {
                let input = &input[row * input_width + columns.source(column)..][..run];
                let start = row * width + column;
                // SAFETY: each item takes its own row.
                let output = unsafe { outputs.part(start, run) };
                for i in (0..run).step_by(S::LANES) {
                    let mut values = activate(simd, activation, load_some(simd, &input[i..]));
                    if let Some(factors) = factors {
                        values *= load_some(simd, &factors[start + i..]);
                    }
                    if let Some(addends) = addends {
                        values += load_some(simd, &addends[start + i..]);
                    }
                    store_some::<S>(values, &mut output[i..]);
                }
            }
        });
    });
}
