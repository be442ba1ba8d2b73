//! The activations, on vectors.

use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;
use kvern_formats::{Activation, Gating};

use crate::isa::Isa;
use crate::vector::{exp2, splat};

/// `eˣ`, which levels off at 2⁸⁰ and at 2⁻⁸⁰.
#[inline(always)]
fn exp<S: Isa>(simd: S, x: S::f32s) -> S::f32s {
    exp2(simd, splat(simd, 80.0).min(x * LOG2_E))
}

/// `factor · sigmoid(x)`
#[inline(always)]
fn times_sigmoid<S: Isa>(simd: S, factor: S::f32s, x: S::f32s) -> S::f32s {
    factor / (exp(simd, -x) + 1.0)
}

/// As [`Activation::apply`].
#[inline(always)]
pub fn activate<S: Isa>(simd: S, activation: Activation, x: S::f32s) -> S::f32s {
    let [linear, cubic] = Activation::GELU_FACTORS;
    match activation {
        Activation::Identity => x,
        Activation::Silu => times_sigmoid(simd, x, x),
        Activation::Gelu => times_sigmoid(simd, x, x * (x * x).mul_add(cubic, linear)),
        Activation::Sigmoid => times_sigmoid(simd, splat(simd, 1.0), x),
        Activation::Tanh => times_sigmoid(simd, splat(simd, 2.0), x + x) - 1.0,
        Activation::Decay => exp(simd, -exp(simd, x)),
        Activation::Complement => -x + 1.0,
        other => unreachable!("{other:?} has no kernel"),
    }
}

/// Whether [`gated`] has a kernel for this.
pub fn supports_gating(gating: Gating) -> bool {
    matches!(gating, Gating::Silu | Gating::Gelu | Gating::Clamped { .. })
}

/// As [`Gating::apply`].
#[inline(always)]
pub fn gated<S: Isa>(simd: S, gating: Gating, gate: S::f32s, up: S::f32s) -> S::f32s {
    match gating {
        Gating::Silu => activate(simd, Activation::Silu, gate) * up,
        Gating::Gelu => activate(simd, Activation::Gelu, gate) * up,
        Gating::Clamped { limit } => {
            let gate = gate.min(limit);
            let up = up.min(limit).max(-limit);
            times_sigmoid(simd, gate, gate * Gating::CLAMPED_SLOPE) * (up + 1.0)
        }
        other => unreachable!("{other:?} has no kernel"),
    }
}
