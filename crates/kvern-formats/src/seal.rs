//! kvern's own formats, and the plain version of their encoder.
//!
//! A row of a sealed head stands for `mean + Rᵀ · (unit · scale · level(codes))`.

use crate::{DenseType, Encoding, KeyMetric, PAGE_TOKENS, PageLayout, Side};

/// The factors on a row's RMS that the encoder tries as the width of its grid.
pub const SCALE_TRIALS: [f32; 6] = [0.80, 0.88, 0.96, 1.04, 1.12, 1.20];

/// The levels that codes stand for, as bytes.
///
/// Up to four bits they are a Lloyd-Max table for Gaussian values, and a code is a sign bit above a
/// magnitude index. At six bits they are an even grid, -126 to 126 in steps of 4, and a code is the
/// top six bits of its level.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub struct SealedFormat {
    /// The bits in a code.
    pub bits: usize,
    /// The table's positive levels, ascending to 126. An even grid has no table.
    pub magnitudes: &'static [i8],
    /// The standard deviations that level 1 stands for.
    pub step: f32,
}

pub(crate) const KV6: SealedFormat = SealedFormat { bits: 6, magnitudes: &[], step: 3.1 / 126.0 };
pub(crate) const KV4: SealedFormat =
    SealedFormat { bits: 4, magnitudes: &[6, 18, 30, 43, 58, 75, 95, 126], step: 2.7326 / 126.0 };
pub(crate) const KV3: SealedFormat =
    SealedFormat { bits: 3, magnitudes: &[14, 44, 79, 126], step: 2.1519 / 126.0 };
pub(crate) const KV2: SealedFormat =
    SealedFormat { bits: 2, magnitudes: &[38, 126], step: 1.5104 / 126.0 };

impl SealedFormat {
    /// Whether levels come from their codes by a shift, and not from a table.
    #[inline]
    pub const fn is_even_grid(&self) -> bool {
        self.magnitudes.is_empty()
    }

    /// What a code stands for.
    #[inline]
    pub fn level(&self, code: u8) -> i8 {
        if self.is_even_grid() {
            return (code << 2 | 2) as i8;
        }
        let count = self.magnitudes.len();
        let magnitude = self.magnitudes[usize::from(code) % count];
        if usize::from(code) < count { magnitude } else { -magnitude }
    }

    /// The midpoints between the magnitudes, ascending.
    pub fn cuts(&self) -> impl ExactSizeIterator<Item = f32> {
        self.magnitudes.windows(2).map(|pair| (f32::from(pair[0]) + f32::from(pair[1])) / 2.0)
    }

    /// The code whose level is nearest to `value`.
    fn nearest(&self, value: f32) -> u8 {
        if self.is_even_grid() {
            // The cast saturates, which clamps to the grid.
            return value.floor() as i8 as u8 >> 2;
        }
        let index = self.cuts().filter(|&cut| value.abs() > cut).count();
        (index + if value < 0.0 { self.magnitudes.len() } else { 0 }) as u8
    }

    /// The codes and the scale of one rotated row.
    fn encode(&self, row: &[f32], metric: Option<KeyMetric<'_>>) -> (Vec<u8>, f32) {
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(x, y)| x * y).sum::<f32>();
        let weigh = |x: &[f32]| match metric {
            Some(metric) => (0..x.len()).map(|d| dot(metric.row(d), x)).collect(),
            None => x.to_vec(),
        };
        let rms = (dot(row, row) / row.len() as f32).sqrt();
        let mut best = (vec![0; row.len()], 0.0);
        if rms < 1e-12 {
            return best;
        }
        let weighed_row = weigh(row);
        let mut best_fit = 0.0;
        for factor in SCALE_TRIALS {
            let step = factor * rms * self.step;
            let (mut codes, mut levels, mut errors) = (Vec::new(), Vec::new(), Vec::new());
            for (d, &value) in row.iter().enumerate() {
                // Error feedback: make up here for what the metric sees of the earlier errors.
                let carried =
                    metric.map_or(0.0, |metric| dot(metric.row(d), &errors) / metric.row(d)[d]);
                codes.push(self.nearest((value - carried) / step));
                levels.push(f32::from(self.level(codes[d])));
                errors.push(step * levels[d] - value);
            }
            let weighed_levels = weigh(&levels);
            let overlap = dot(&weighed_row, &weighed_levels);
            let fit = overlap / dot(&weighed_levels, &weighed_levels).sqrt();
            if fit > best_fit {
                // This scale keeps the row's projection on itself, so scores stay unbiased.
                (best, best_fit) = ((codes, dot(&weighed_row, &weighed_row) / overlap), fit);
            }
        }
        best
    }
}

impl PageLayout {
    /// Seals one head of a page from its `[PAGE_TOKENS, stride]` rows, which hold f16 values.
    ///
    /// The first `sinks` rows are left out and get scale 0. Without a metric there is no error
    /// feedback, as for values. Panics for a type that is not sealed.
    #[doc(hidden)]
    pub fn seal(
        &self,
        page: &mut [u8],
        head: usize,
        rows: &[f32],
        sinks: usize,
        metric: Option<KeyMetric<'_>>,
    ) {
        let Encoding::Sealed(format) = self.ty().encoding() else {
            panic!("{} is written a row at a time", self.ty());
        };
        let stride = self.stride();
        let mut mean = vec![0.0; stride];
        self.page_mean(&rows[sinks * stride..], &mut mean);
        let stored_mean = &mut page[self.mean_offset(head)..];
        DenseType::F16.encode(&mean, stored_mean);
        DenseType::F16.decode(stored_mean, &mut mean);

        let mut scales = [0.0; PAGE_TOKENS];
        for (row, values) in rows.chunks(stride).enumerate() {
            let mut centred = vec![0.0; stride];
            if row >= sinks {
                centred = values.iter().zip(&mean).map(|(value, mean)| value - mean).collect();
            }
            self.rotation().forward(&mut centred);
            let codes;
            (codes, scales[row]) = format.encode(&centred, metric);
            for (i, code) in codes.into_iter().enumerate() {
                self.set_code(page, row, head * stride + i, code);
            }
        }
        let (unit, bytes) = SealedFormat::share_unit(&scales);
        page[self.unit_offset(head)..][..4].copy_from_slice(&unit.to_le_bytes());
        page[self.scales_offset(head)..][..PAGE_TOKENS].copy_from_slice(&bytes);
    }

    /// The mean that a sealed head subtracts from its `[rows, stride]` values. Short value rows
    /// count for more, because they are the ones that large weights fall on.
    #[inline(always)]
    #[doc(hidden)]
    pub fn page_mean(&self, rows: &[f32], mean: &mut [f32]) {
        mean.fill(0.0);
        let mut total = 0.0;
        for row in rows.chunks_exact(mean.len()) {
            let weight = match self.side() {
                Side::Key => 1.0,
                Side::Value => (row.iter().map(|value| value * value).sum::<f32>() + 1e-12).recip(),
            };
            mean.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
            total += weight;
        }
        mean.iter_mut().for_each(|sum| *sum /= total);
    }
}

impl SealedFormat {
    /// Splits a page's row scales into one unit, the largest over 255, and a byte for each row.
    #[inline(always)]
    pub fn share_unit(scales: &[f32; PAGE_TOKENS]) -> (f32, [u8; PAGE_TOKENS]) {
        let unit = scales.iter().fold(0.0f32, |a, &b| a.max(b)) / 255.0;
        (unit, scales.map(|scale| if unit > 0.0 { (scale / unit).round() as u8 } else { 0 }))
    }
}
