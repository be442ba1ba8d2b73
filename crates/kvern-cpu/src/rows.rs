//! The ops in which each row stands alone: the norm, the elementwise one, and RoPE.

use kvern_formats::{MAX_HEAD_SIZE, Norm};
use kvern_ops::{Batch, Columns, Elementwise, Normalize, Rotate};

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
    op: &Normalize,
    input: &[f32],
    output: &mut [f32],
) {
    let (norm, accumulate) = (&op.norm, op.accumulate);
    let (simd, len, outputs) = (team.simd, op.run_len(), Disjoint::new(output));
    team.for_each_if(input.len() >= VALUES_WORTH_SHARING, input.len() / len, |_, run| {
        vectorized!(simd, {
            // SAFETY: each item takes its own run.
            let (input, output) =
                (&input[run * len..][..len], unsafe { outputs.part(run * len, len) });
            let factor = norm_factor(simd, norm, input);
            let weights = &norm.weight[run % op.runs * len..];
            for ((output, value), weight) in output.iter_mut().zip(input).zip(weights) {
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
            let scale = op.scale;
            for column in (0..width).step_by(run) {
                let input = &input[row * input_width + columns.source(column)..][..run];
                let start = row * width + column;
                // SAFETY: each item takes its own row.
                let output = unsafe { outputs.part(start, run) };
                for i in (0..run).step_by(S::LANES) {
                    let mut values =
                        activate(simd, activation, load_some(simd, &input[i..])) * scale;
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

/// The input and the output are `[tokens, width]`.
pub fn rotate<S: Isa>(
    team: &mut Team<'_, S>,
    op: &Rotate,
    batch: &Batch,
    width: usize,
    input: &[f32],
    output: &mut [f32],
) {
    let simd = team.simd;
    let outputs = Disjoint::new(output);
    let segments = batch.segments();
    let temperature = op.temperature_or_neutral();
    team.for_each_if(input.len() >= VALUES_WORTH_SHARING, batch.tokens().len(), |_, token| {
        let segment = &segments[segments.partition_point(|it| it.tokens().end <= token)];
        let position = segment.position + token - segment.first_token;
        let factor = temperature.factor(position);
        let mut turns = [[0.0; 2]; MAX_HEAD_SIZE / 2];
        turns.iter_mut().zip(op.rope.turns(position)).for_each(|(kept, turn)| *kept = turn);
        vectorized!(simd, {
            // SAFETY: each item takes its own token's row.
            let row = unsafe { outputs.part(token * width, width) };
            row.iter_mut().zip(&input[token * width..]).for_each(|(to, from)| *to = from * factor);
            row.chunks_exact_mut(op.head_size).for_each(|head| op.rope.apply(&turns, head));
        });
    });
}
