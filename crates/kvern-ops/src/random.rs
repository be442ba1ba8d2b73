//! Seeded inputs for conformance and speed cases.

use half::f16;
use kvern_formats::{Matrix, Norm, SharedBytes, WeightType};

use crate::Result;

pub(crate) struct Random(fastrand::Rng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    /// Normal values with mean 0.
    pub fn normal(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        let mut draw = || {
            let radius = (-2.0 * (1.0 - self.0.f32()).ln()).sqrt();
            deviation * radius * (std::f32::consts::TAU * self.0.f32()).cos()
        };
        (0..count).map(|_| draw()).collect()
    }

    /// A norm whose weights differ from 1.
    pub fn norm(&mut self, width: usize) -> Norm {
        Norm::new((0..width).map(|_| 0.5 + self.0.f32()).collect::<Vec<_>>(), 1e-5)
    }

    /// Rows with every code and sub-scale random, and a spread of about `1 / sqrt(cols)`.
    pub fn weights(&mut self, ty: WeightType, rows: usize, cols: usize) -> Vec<u8> {
        let spread = (cols as f32).sqrt().recip();
        let mut bytes = vec![0; rows * cols / ty.block_values() * ty.block_bytes()];
        if let Some(dense) = ty.dense() {
            dense.encode(&self.normal(rows * cols, spread), &mut bytes);
            return bytes;
        }
        // The offset of each f16 in a block, with the factor that keeps values in range.
        let halves: &[(usize, f32)] = match ty {
            WeightType::Q8_0 => &[(0, 1.0 / 74.0)],
            WeightType::Q4_0 => &[(0, 1.0 / 4.6)],
            WeightType::Q4_1 => &[(0, 1.0 / 4.6), (2, -1.6)],
            WeightType::Q5_0 => &[(0, 1.0 / 9.2)],
            WeightType::Q5_1 => &[(0, 1.0 / 9.2), (2, -1.7)],
            WeightType::Q4K => &[(0, 1.0 / 250.0), (2, 1.0 / 33.0)],
            WeightType::Q5K => &[(0, 1.0 / 500.0), (2, 1.0 / 33.0)],
            WeightType::Q6K => &[(208, 1.0 / 1370.0)],
            WeightType::Q2K => &[(80, 1.0 / 14.0), (82, 1.0 / 9.0)],
            WeightType::Q3K => &[(108, 1.0 / 43.0)],
            WeightType::Iq4Nl => &[(0, 1.0 / 68.0)],
            WeightType::Iq4Xs => &[(0, 1.0 / 1260.0)],
            _ => unreachable!("{ty} needs its scales listed here"),
        };
        self.0.fill(&mut bytes);
        for block in bytes.chunks_mut(ty.block_bytes()) {
            let sign = if self.0.bool() { 1.0 } else { -1.0 };
            for &(offset, factor) in halves {
                let scale = f16::from_f32(sign * factor * spread * (0.75 + self.0.f32() / 2.0));
                block[offset..][..2].copy_from_slice(&scale.to_le_bytes());
            }
        }
        bytes
    }

    pub fn matrix(&mut self, ty: WeightType, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(Matrix::new(ty, rows, cols, SharedBytes::from(self.weights(ty, rows, cols)))?)
    }
}
