//! Gates between several residual streams and one row.

use fearless_simd::prelude::*;
use kvern_formats::Activation::Sigmoid;
use kvern_ops::{StreamAction, Streams};

use crate::activation::activate;
use crate::arena::Disjoint;
use crate::isa::{Isa, vectorized};
use crate::rows::VALUES_WORTH_SHARING;
use crate::team::Team;
use crate::vector::{dot, load_some, splat, store_some};

pub fn run<S: Isa>(
    team: &mut Team<'_, S>,
    action: StreamAction,
    [count, width]: [usize; 2],
    [streams, gates, rows]: [&mut [f32]; 3],
) {
    let simd = team.simd;
    let tokens = rows.len() / width;
    let is_worth_sharing = streams.len() >= VALUES_WORTH_SHARING;
    let gates_len = gates.len() / tokens.max(1);
    let (all_streams, rows) = (Disjoint::new(streams), Disjoint::new(rows));
    team.for_each_if(is_worth_sharing, tokens, |_, token| {
        // SAFETY: each item takes its own token's streams and row.
        let (streams, row) = unsafe {
            (
                all_streams.part(token * count * width, count * width),
                rows.part(token * width, width),
            )
        };
        let gates = &gates[token * gates_len..][..gates_len];
        vectorized!(
            simd,
            match action {
                StreamAction::Read => read(simd, streams, gates, row),
                StreamAction::Add => {
                    for (stream, &gate) in streams.chunks_exact_mut(width).zip(gates) {
                        let weight = 2.0 * Sigmoid.apply(gate);
                        stream
                            .iter_mut()
                            .zip(&*row)
                            .for_each(|(sum, value)| *sum += weight * value);
                    }
                }
                StreamAction::Spread => {
                    for (stream, gates) in streams.chunks_exact_mut(width).zip(gates.chunks(width))
                    {
                        let weight = Streams::spread_weight(dot(simd, stream, gates), width);
                        stream.iter_mut().zip(&*row).for_each(|(to, value)| *to = weight * value);
                    }
                }
            }
        );
    });
}

/// `streams` and `gates` are `[count, width]`.
#[inline(always)]
fn read<S: Isa>(simd: S, streams: &[f32], gates: &[f32], row: &mut [f32]) {
    let width = row.len();
    for column in (0..width).step_by(S::LANES) {
        let mut sums = splat(simd, 0.0);
        for (stream, gates) in streams.chunks_exact(width).zip(gates.chunks_exact(width)) {
            let weights = activate(simd, Sigmoid, load_some(simd, &gates[column..]));
            sums = weights.mul_add(load_some(simd, &stream[column..]), sums);
        }
        store_some::<S>(sums, &mut row[column..]);
    }
}
