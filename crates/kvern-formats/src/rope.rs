//! Rotary position embedding.

use std::sync::Arc;

use crate::MAX_HEAD_SIZE;

/// Which two dimensions of a head turn together, as the weights give them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RopePairing {
    /// `2i` with `2i + 1`, as in GGUF's Llama files.
    Adjacent,
    /// `i` with `i + pairs`, as in Hugging Face's.
    Halves,
}

/// A factor on queries that grows with their position, so that attention stays sharp in a long
/// context: `1 + strength * ln(1 + floor(position / period))`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Temperature {
    /// At 0, the factor is always 1.
    pub strength: f32,
    /// How many positions share a factor. It is at least 1.
    pub period: usize,
}

impl Temperature {
    /// Names the settings.
    pub fn new(strength: f32, period: usize) -> Self {
        Self { strength, period }
    }

    /// The factor at a position.
    pub fn factor(&self, position: usize) -> f32 {
        1.0 + self.strength * ((position / self.period) as f32).ln_1p()
    }
}

/// The rotation that a position gives the first `2 * pairs` dimensions of each head.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    pairing: RopePairing,
    inverse_frequencies: Arc<[f64]>,
}

impl Rope {
    /// Pair `i` turns by `inverse_frequencies[i]` radians for each position.
    pub fn new(pairing: RopePairing, inverse_frequencies: Vec<f64>) -> Self {
        Self { pairing, inverse_frequencies: inverse_frequencies.into() }
    }

    /// Which dimensions turn together.
    pub fn pairing(&self) -> RopePairing {
        self.pairing
    }

    /// Radians for each position, by pair.
    pub fn inverse_frequencies(&self) -> &[f64] {
        &self.inverse_frequencies
    }

    /// The number of pairs that turn.
    #[inline]
    pub fn pairs(&self) -> usize {
        self.inverse_frequencies.len()
    }

    /// The same frequencies, for heads that [`Self::apply`] has already put in halves.
    pub(crate) fn in_halves(&self) -> Self {
        Self { pairing: RopePairing::Halves, ..self.clone() }
    }

    /// Each pair's `[cos, sin]` at a position. Angles reach 10⁵ radians, so they are taken in
    /// `f64` on the host, and every backend uses these values.
    pub fn turns(&self, position: usize) -> impl Iterator<Item = [f32; 2]> {
        self.inverse_frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f64 * frequency).sin_cos();
            [cos as f32, sin as f32]
        })
    }

    /// Turns one head, of at most [`MAX_HEAD_SIZE`], by what [`Self::turns`] gave.
    ///
    /// Whatever the pairing, pair `i` ends up in dimensions `i` and `i + pairs`. Queries and keys
    /// move alike, so no score changes, and a model's cache is the same from either kind of file.
    /// Small blocks also code this order better: the slow pairs, which carry the large values,
    /// then share blocks with the fast ones.
    #[inline]
    pub fn apply(&self, turns: &[[f32; 2]], head: &mut [f32]) {
        let turn = |[a, b]: [f32; 2], [cos, sin]: [f32; 2]| (a * cos - b * sin, a * sin + b * cos);
        let head = &mut head[..2 * self.pairs()];
        match self.pairing {
            RopePairing::Adjacent => {
                let copy = &mut [[0.0; 2]; MAX_HEAD_SIZE / 2][..self.pairs()];
                copy.as_flattened_mut().copy_from_slice(head);
                let (first, second) = head.split_at_mut(self.pairs());
                for (((a, b), &pair), &angle) in first.iter_mut().zip(second).zip(&*copy).zip(turns)
                {
                    (*a, *b) = turn(pair, angle);
                }
            }
            RopePairing::Halves => {
                let (first, second) = head.split_at_mut(self.pairs());
                for ((a, b), &angle) in first.iter_mut().zip(second).zip(turns) {
                    (*a, *b) = turn([*a, *b], angle);
                }
            }
        }
    }
}
