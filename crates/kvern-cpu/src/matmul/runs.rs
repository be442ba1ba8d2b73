//! Activations rounded to bytes, and the product of one run of them with one run of weights.

use bytemuck::{Pod, Zeroable};

use super::unpack::{Codes, RUN, Run};
use crate::isa::{ByteDots, Floats, Ints, Isa, Registers};
use crate::rounding::{peak, round_row};

/// [`RUN`] activations, each `step * byte`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ActivationRun {
    quads: [u32; 8],
    step: f32,
    /// The sums of the rounded values, which the weights' offsets multiply.
    sum: f32,
    half_sums: [f32; 2],
    /// The sum of the bytes times -128, which cancels a [`ByteDots::EXTRA_BIAS`].
    correction: i32,
}

/// Rounds one row of activations.
#[inline(always)]
pub fn quantise<S: Isa>(simd: S, values: &[f32], runs: &mut [ActivationRun]) {
    for (values, run) in values.as_chunks::<RUN>().0.iter().zip(runs) {
        let peak = peak(simd, values);
        let mut byte_sum = 0i32;
        for half in 0..2 {
            let scale = round_row(
                simd,
                &values[half * RUN / 2..][..RUN / 2],
                peak,
                &mut run.quads[4 * half..],
            );
            (run.step, run.half_sums[half]) = (scale.step, scale.step * scale.sum as f32);
            // Values that are not finite give any sum.
            byte_sum = byte_sum.wrapping_add(scale.sum);
        }
        run.sum = run.half_sums[0] + run.half_sums[1];
        run.correction = byte_sum.wrapping_mul(-128);
    }
}

/// Adds the products of `WIDE` runs of weights and one run of each of `TOKENS` tokens to `sums`.
#[inline(always)]
pub fn add_run<D: ByteDots, const WIDE: usize, const TOKENS: usize>(
    dots: D,
    codes: Codes,
    weights: [Run<D::Registers>; WIDE],
    tokens: [&ActivationRun; TOKENS],
    sums: &mut [[Floats<D>; WIDE]; TOKENS],
) {
    // The optimiser would not unroll a loop this large, and would then copy the weights to index them.
    add_part(dots, codes, 0, weights, tokens, sums);
    if codes.parts() == 2 {
        add_part(dots, codes, 1, weights, tokens, sums);
    }
}

/// As [`add_run`], for the part of the runs that has one scale.
#[inline(always)]
fn add_part<D: ByteDots, const WIDE: usize, const TOKENS: usize>(
    dots: D,
    codes: Codes,
    part: usize,
    weights: [Run<D::Registers>; WIDE],
    tokens: [&ActivationRun; TOKENS],
    sums: &mut [[Floats<D>; WIDE]; TOKENS],
) {
    let registers = dots.registers();
    let products = dot_part(dots, codes, part, weights, tokens);
    for token in 0..TOKENS {
        let ActivationRun { step, sum, half_sums, .. } = *tokens[token];
        let step = registers.splat_float(step);
        let sum = registers.splat_float(if codes.parts() == 2 { half_sums[part] } else { sum });
        for w in 0..WIDE {
            let total = &mut sums[token][w];
            let product = registers.ints_to_floats(products[token][w]);
            let scale = registers.mul_floats(weights[w].scales[part], step);
            *total = registers.mul_add_floats(product, scale, *total);
            if codes != Codes::Wide || D::BIAS != 0 {
                *total = registers.mul_add_floats(weights[w].offsets[part], sum, *total);
            }
        }
    }
}

/// The sums of the products of codes and bytes over one part of the runs.
#[inline(always)]
fn dot_part<D: ByteDots, const WIDE: usize, const TOKENS: usize>(
    dots: D,
    codes: Codes,
    part: usize,
    weights: [Run<D::Registers>; WIDE],
    tokens: [&ActivationRun; TOKENS],
) -> [[Ints<D>; WIDE]; TOKENS] {
    const { assert!(matches!(D::EXTRA_BIAS, 0 | 128)) };
    let (registers, parts) = (dots.registers(), codes.parts());
    let quads = part * 8 / parts..(part + 1) * 8 / parts;

    let (mut weight_quads, mut token_quads) =
        ([weights[0].quads; WIDE], [&tokens[0].quads; TOKENS]);
    for w in 0..WIDE {
        weight_quads[w] = weights[w].quads;
    }
    for token in 0..TOKENS {
        token_quads[token] = &tokens[token].quads;
    }
    if let Some(products) = dots.dot_block(weight_quads, token_quads, quads.clone()) {
        return products;
    }

    let is_short = codes.short_quads() > 1;
    // The quads that are summed in one chain.
    let span = match codes {
        _ if D::HAS_SHORT_SUMS && is_short => codes.short_quads(),
        // A lone sum would wait on itself, so it is kept as two.
        _ if WIDE * TOKENS == 1 => 4 / parts,
        _ => 8 / parts,
    };
    let mut products = [[registers.splat_int(0); WIDE]; TOKENS];
    for first in quads.step_by(span) {
        let mut chains = [[registers.splat_int(0); WIDE]; TOKENS];
        if codes == Codes::Wide && D::EXTRA_BIAS != 0 && first == 0 {
            for token in 0..TOKENS {
                chains[token] =
                    [registers.splat_int(tokens[token].correction.cast_unsigned()); WIDE];
            }
        }
        for quad in first..first + span {
            for token in 0..TOKENS {
                let activations = registers.splat_int(tokens[token].quads[quad]);
                for w in 0..WIDE {
                    let (chain, weights) = (&mut chains[token][w], weights[w].quads[quad]);
                    *chain = match codes {
                        Codes::Wide => dots.dot_wide(*chain, weights, activations),
                        Codes::LargeHalved => dots.dot_small(*chain, weights, activations),
                        Codes::Nibbles | Codes::Small | Codes::Halved => {
                            dots.dot_short(*chain, weights, activations)
                        }
                    };
                }
            }
        }
        for token in 0..TOKENS {
            for w in 0..WIDE {
                let chain =
                    if is_short { dots.widened(chains[token][w]) } else { chains[token][w] };
                products[token][w] = registers.add_ints(products[token][w], chain);
            }
        }
    }
    products
}
