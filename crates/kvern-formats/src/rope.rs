//! Rotary position embedding.

use std::sync::Arc;

/// Which two dimensions of a head turn together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RopePairing {
    /// `2i` with `2i + 1`, as in GGUF's Llama files.
    Adjacent,
    /// `i` with `i + pairs`, as in Hugging Face's.
    Halves,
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
    pub fn pairs(&self) -> usize {
        self.inverse_frequencies.len()
    }

    /// The two dimensions of a pair.
    #[inline]
    pub fn dimensions(&self, pair: usize) -> (usize, usize) {
        match self.pairing {
            RopePairing::Adjacent => (2 * pair, 2 * pair + 1),
            RopePairing::Halves => (pair, pair + self.pairs()),
        }
    }

    /// Each pair's `[cos, sin]` at a position. Angles reach 10⁵ radians, so they are taken in
    /// `f64` on the host, and every backend uses these values.
    pub fn turns(&self, position: usize) -> impl Iterator<Item = [f32; 2]> {
        self.inverse_frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f64 * frequency).sin_cos();
            [cos as f32, sin as f32]
        })
    }

    /// Turns one head by what [`Self::turns`] gave.
    #[inline]
    pub fn apply(&self, turns: &[[f32; 2]], head: &mut [f32]) {
        let turn = |a: &mut f32, b: &mut f32, [cos, sin]: [f32; 2]| {
            (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        };
        match self.pairing {
            RopePairing::Adjacent => {
                for ([a, b], &angle) in head.as_chunks_mut().0.iter_mut().zip(turns) {
                    turn(a, b, angle);
                }
            }
            RopePairing::Halves => {
                let (first, second) = head.split_at_mut(self.pairs());
                for ((a, b), &angle) in first.iter_mut().zip(second).zip(turns) {
                    turn(a, b, angle);
                }
            }
        }
    }
}
