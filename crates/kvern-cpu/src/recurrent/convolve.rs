//! The short causal convolution.

use fearless_simd::prelude::*;
use kvern_ops::{Batch, Convolve, Recurrence};

use crate::activation::activate;
use crate::arena::Disjoint;
use crate::isa::{Isa, vectorized};
use crate::rows::VALUES_WORTH_SHARING;
use crate::team::Team;
use crate::vector::{load_some, splat, store_some};

/// A span's inputs with its state in front: `kept + span.len` rows of `width`.
#[derive(Clone, Copy)]
struct History<'a> {
    width: usize,
    kept: usize,
    input: &'a [f32],
    states: &'a Disjoint<'a, f32>,
}

impl<'a> History<'a> {
    /// `None` for a row of zeros.
    #[inline(always)]
    fn row(self, span: &Recurrence, index: usize) -> Option<&'a [f32]> {
        let Self { width, kept, input, states } = self;
        match index.checked_sub(kept) {
            Some(token) => Some(&input[(span.first_token + token) * width..][..width]),
            None => {
                let start = (span.from? * kept + index) * width;
                // SAFETY: a batch writes no state that a span starts from.
                Some(unsafe { states.view(start, width) })
            }
        }
    }
}

pub fn convolve<S: Isa>(
    team: &mut Team<'_, S>,
    op: &Convolve,
    batch: &Batch,
    [input, output]: [&mut [f32]; 2],
    states: &mut [f32],
) {
    let (simd, spans, tokens) = (team.simd, batch.recurrences(), batch.tokens().len());
    let Some(width) = input.len().checked_div(tokens) else { return };
    let tap_count = op.taps.len() / width;
    let kept = (tap_count - 1) * op.dilation;
    let (states, outputs) = (Disjoint::new(states), Disjoint::new(output));
    let history = History { width, kept, input, states: &states };
    team.for_each_if(input.len() >= VALUES_WORTH_SHARING, tokens, |_, token| {
        let span = &spans[spans.partition_point(|span| span.tokens().end <= token)];
        let mut terms = [None; Convolve::MAX_TAPS];
        for ((index, taps), term) in (token - span.first_token..)
            .step_by(op.dilation)
            .zip(op.taps.chunks(width))
            .zip(&mut terms)
        {
            *term = history.row(span, index).map(|row| (taps, row));
        }
        // SAFETY: each item takes its own token's row.
        let output = unsafe { outputs.part(token * width, width) };
        vectorized!(simd, {
            let (terms, activation) = (&terms[..tap_count], op.activation);
            for column in (0..width).step_by(S::LANES) {
                let mut sum = splat(simd, 0.0);
                for (taps, row) in terms.iter().flatten() {
                    sum = load_some(simd, &taps[column..])
                        .mul_add(load_some(simd, &row[column..]), sum);
                }
                store_some::<S>(activate(simd, activation, sum), &mut output[column..]);
            }
        });
    });
    for span in spans.iter().chain(batch.prefixes()) {
        // SAFETY: no span starts from the state that this one ends in.
        let state = unsafe { states.part(span.to * kept * width, kept * width) };
        for (index, kept) in (span.len..).zip(state.chunks_mut(width)) {
            match history.row(span, index) {
                Some(row) => kept.copy_from_slice(row),
                None => kept.fill(0.0),
            }
        }
    }
}
