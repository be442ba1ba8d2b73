//! Seeded inputs for conformance and speed cases.

use half::f16;
use kvern_formats::{Matrix, Norm, SharedBytes, WeightType, nvfp4_scale};

use crate::{Error, Result};

/// The root mean square of `FP4_LEVELS`.
const FP4_SPREAD: f32 = 5.85;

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
        self.blocks(ty, rows * cols, (cols as f32).sqrt().recip())
    }

    /// The blocks of `values` weights with about this spread.
    fn blocks(&mut self, ty: WeightType, values: usize, spread: f32) -> Vec<u8> {
        let mut bytes = vec![0; values / ty.block_values() * ty.block_bytes()];
        if let Some(dense) = ty.dense() {
            dense.encode(&self.normal(values, spread), &mut bytes);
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
            WeightType::Iq3S | WeightType::Iq3Xxs => &[(0, 1.0 / 150.0)],
            WeightType::Iq2S | WeightType::Iq2Xs | WeightType::Iq2Xxs => &[(0, 1.0 / 55.0)],
            WeightType::Iq1S => &[(0, 1.0 / 7.4)],
            WeightType::Q2_0 => &[(0, 1.0 / 1.2)],
            WeightType::Q1_0 => &[(0, 1.0)],
            WeightType::Iq1M => return self.iq1_m_blocks(bytes, spread),
            WeightType::Mxfp4 => return self.mxfp4_blocks(bytes, spread),
            WeightType::Nvfp4 => return self.nvfp4_blocks(bytes, spread),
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

    /// `d` is spread over the top nibbles of a block's last four half-words.
    fn iq1_m_blocks(&mut self, mut bytes: Vec<u8>, spread: f32) -> Vec<u8> {
        self.0.fill(&mut bytes);
        for block in bytes.chunks_mut(WeightType::Iq1M.block_bytes()) {
            let d = f16::from_f32(spread / 7.4 * (0.75 + self.0.f32() / 2.0)).to_bits();
            for part in 0..4 {
                let byte = &mut block[49 + 2 * part];
                *byte = (*byte & 15) | ((d >> (4 * part)) as u8) << 4;
            }
        }
        bytes
    }

    /// The blocks have three different exponents.
    fn mxfp4_blocks(&mut self, mut bytes: Vec<u8>, spread: f32) -> Vec<u8> {
        self.0.fill(&mut bytes);
        let middle = (128.0 + (spread / FP4_SPREAD).log2()) as u8;
        for block in bytes.chunks_mut(WeightType::Mxfp4.block_bytes()) {
            block[0] = self.0.u8(middle - 1..=middle + 1);
        }
        bytes
    }

    /// The scales lie within a factor of two or so of the one that gives `spread`.
    fn nvfp4_blocks(&mut self, mut bytes: Vec<u8>, spread: f32) -> Vec<u8> {
        self.0.fill(&mut bytes);
        let middle = (8..118).find(|&byte| nvfp4_scale(byte) >= spread / FP4_SPREAD).unwrap_or(118);
        for block in bytes.chunks_mut(WeightType::Nvfp4.block_bytes()) {
            block[..4].fill_with(|| self.0.u8(middle - 8..=middle + 8));
        }
        bytes
    }

    /// A matrix with the spread of [`Self::weights`], which is mapped as a model's are.
    pub fn matrix(&mut self, ty: WeightType, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(self.matrices(ty, 1, [rows, cols], 0)?.remove(0))
    }

    /// Several in one mapping, each after `gap` other bytes. One in `NVFP4` has a second scale, and
    /// its blocks' scales make up for that.
    pub fn matrices(
        &mut self,
        ty: WeightType,
        count: usize,
        [rows, cols]: [usize; 2],
        gap: usize,
    ) -> Result<Vec<Matrix>> {
        let (mut file, mut places) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let scale = (ty == WeightType::Nvfp4).then(|| (-1.0 - 10.0 * self.0.f32()).exp2());
            let spread = (cols as f32).sqrt().recip() / scale.unwrap_or(1.0);
            let start = file.len() + gap;
            file.resize(start, 0xff);
            file.extend(self.blocks(ty, rows * cols, spread));
            places.push((start..file.len(), scale));
        }
        // Another tensor would follow.
        file.extend([0xff; 256]);
        let file = SharedBytes::mapped_copy(&file)
            .map_err(|error| Error::OutOfMemory(format!("a case's weights: {error}")))?;
        let matrices = places.into_iter().map(|(place, scale)| {
            let matrix = Matrix::new(ty, rows, cols, file.slice(place).expect("it was written"))?;
            Ok(if let Some(scale) = scale { matrix.with_scale(scale)? } else { matrix })
        });
        matrices.collect()
    }
}
