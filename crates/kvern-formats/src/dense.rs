//! Plain floating-point storage, and the rule that keeps every cache finite.

use half::{bf16, f16};

/// The largest magnitude that an encoder takes in. Sums of squares of it stay finite in `f32`.
pub const MAX_MAGNITUDE: f32 = 1_073_741_824.0;

/// What every encoder does to its input first: NaN becomes 0, and the rest is clamped to
/// [`MAX_MAGNITUDE`].
#[inline]
pub fn finite(value: f32) -> f32 {
    if value.is_nan() { 0.0 } else { value.clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE) }
}

/// Rounds to the nearest finite `f16`; NaN becomes 0.
#[inline]
pub fn to_f16(value: f32) -> f16 {
    f16::from_f32(finite(value).clamp(f16::MIN.to_f32(), f16::MAX.to_f32()))
}

/// The `f16` in the first two bytes.
pub(crate) fn read_f16(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// A floating-point storage type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DenseType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
}

impl DenseType {
    /// The size of one value.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
        }
    }

    /// Stores each of `values`, made [`finite`], at the start of `bytes`.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        let bytes = &mut bytes[..values.len() * self.bytes()];
        for (&value, stored) in values.iter().zip(bytes.chunks_exact_mut(self.bytes())) {
            match self {
                Self::F32 => stored.copy_from_slice(&finite(value).to_le_bytes()),
                Self::F16 => stored.copy_from_slice(&to_f16(value).to_le_bytes()),
                Self::BF16 => stored.copy_from_slice(&bf16::from_f32(finite(value)).to_le_bytes()),
            }
        }
    }

    /// Fills `values` from the start of `bytes`.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        let bytes = &bytes[..values.len() * self.bytes()];
        for (value, stored) in values.iter_mut().zip(bytes.chunks_exact(self.bytes())) {
            *value = match self {
                Self::F32 => f32::from_le_bytes([stored[0], stored[1], stored[2], stored[3]]),
                Self::F16 => read_f16(stored),
                Self::BF16 => bf16::from_le_bytes([stored[0], stored[1]]).to_f32(),
            };
        }
    }
}
