//! How format 1 knows a model: by three sums. They miss an epsilon or the order of the layers, but a
//! file of that format has nothing else to check.

use kvern_model::Mixer;

use super::identity::{Difference, TOLERANCE};
use crate::Model;

pub(super) struct Sums {
    /// Of every matrix's CRC-32.
    pub matrices: u64,
    /// Of the magnitudes in all norms and biases.
    pub vectors: f64,
    /// Of the logarithms of the attention layers' RoPE frequencies, scales and windows.
    pub settings: f64,
}

impl Sums {
    pub fn of(model: &Model) -> Self {
        let (matrices, vectors) = model.weights();
        let checksums = matrices.into_iter().map(|matrix| crc32fast::hash(matrix.data()));
        let magnitudes = vectors.into_iter().flatten().map(|&value| f64::from(value.abs()));
        let mut settings = Vec::new();
        for layer in &model.layers {
            if let Mixer::Attention(block) = &layer.mixer {
                settings.extend(block.rope.inverse_frequencies());
                settings.extend([f64::from(block.scale), block.window.unwrap_or(1) as f64]);
            }
        }
        settings.retain(|&number| number > 0.0);
        Self {
            matrices: checksums.map(u64::from).sum(),
            vectors: magnitudes.filter(|magnitude| magnitude.is_finite()).sum(),
            settings: settings.iter().map(|number| number.ln().abs()).sum(),
        }
    }

    /// How a file's sums differ from a session's.
    pub fn difference(&self, session: &Self) -> Option<Difference> {
        let is_close = |a: f64, b: f64| (a - b).abs() <= TOLERANCE * b.abs();
        if self.matrices != session.matrices || !is_close(self.vectors, session.vectors) {
            Some(Difference::Weights)
        } else if !is_close(self.settings, session.settings) {
            Some(Difference::Setting("RoPE or attention settings".into()))
        } else {
            None
        }
    }
}
