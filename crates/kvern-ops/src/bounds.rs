//! How far a result is from the reference's, and how far it may be.

use kvern_formats::CacheType;

/// Turning by f32 factors, perhaps with a fused multiply-add.
pub const ROPE_ERROR: f64 = 1e-6;

/// What a type may lose of normal values: about 1.5 times the Lloyd-Max figure, which leaves room
/// for padded blocks, and for error feedback moving error to where queries do not look.
pub fn allowed_loss(ty: CacheType) -> f64 {
    match (ty, ty.bits()) {
        (CacheType::F32, _) => ROPE_ERROR,
        (CacheType::F16, _) => 4e-4,
        (CacheType::BF16, _) => 3e-3,
        (_, 8) => 0.008,
        (_, 6) => 0.05,
        (_, 4) => 0.17,
        (_, 3) => 0.29,
        _ => 0.52,
    }
}

pub fn length(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

pub fn distance(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&x, &y)| (f64::from(x) - f64::from(y)).powi(2)).sum::<f64>().sqrt()
}
