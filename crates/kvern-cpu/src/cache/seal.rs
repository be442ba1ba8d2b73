//! The encoder of the sealed types, with one row of the page in each lane.

use fearless_simd::prelude::*;
use kvern_formats::{
    DenseType, Encoding, KeyMetric, PAGE_TOKENS, PageLayout, SCALE_TRIALS, STRIP_COLUMNS,
    SealedFormat, Side,
};

use super::codes::pack_run;
use crate::arena::{Arena, Disjoint};
use crate::isa::{Isa, LaneRows, MAX_LANES, vectorized};
use crate::rotate::Rotator;
use crate::vector::{
    ROUNDER, add_multiple, decode_dense, encode_dense, load, splat, store, transpose_dense,
};

/// The vectors of rows that are coded side by side. Error feedback is one long chain of
/// dependent steps, and several chains keep the processor busy.
const CHAINS: usize = 4;

type Lanes<S> = [<S as Simd>::f32s; CHAINS];

/// Working memory for sealing one head of a page, which then holds the result.
pub struct Sealer<'a> {
    layout: PageLayout,
    format: &'static SealedFormat,
    /// `[PAGE_TOKENS, stride]`. The caller may use it before [`Self::encode`].
    pub rows: &'a mut [f32],
    mean: &'a mut [f32],
    /// Each `[stride, CHAINS * LANES]`, for the rows in hand: their rotated values `y`, `G·y`, and
    /// one trial's errors and codes.
    values: &'a mut [f32],
    weighed: &'a mut [f32],
    errors: &'a mut [f32],
    trial_codes: &'a mut [f32],
    best_codes: &'a mut [f32],
    /// `[stride, PAGE_TOKENS]`
    codes: &'a mut [u8],
    scales: [f32; PAGE_TOKENS],
}

impl<'a> Sealer<'a> {
    pub fn new(arena: &mut Arena<'a>, layout: &PageLayout) -> Self {
        let Encoding::Sealed(format) = layout.ty().encoding() else {
            unreachable!("{} is not sealed", layout.ty())
        };
        let stride = layout.stride();
        let [values, weighed, errors, trial_codes, best_codes] =
            [(); 5].map(|()| arena.take(stride * CHAINS * MAX_LANES));
        Self {
            layout: *layout,
            format,
            rows: arena.take(PAGE_TOKENS * stride),
            mean: arena.take(stride),
            values,
            weighed,
            errors,
            trial_codes,
            best_codes,
            codes: arena.take(stride * PAGE_TOKENS),
            scales: [0.0; PAGE_TOKENS],
        }
    }

    /// Codes `[PAGE_TOKENS, stride]` f16 rows, as [`PageLayout::seal`] does. Without a metric
    /// there is no error feedback.
    #[inline(never)]
    pub fn encode<S: Isa>(
        &mut self,
        simd: S,
        rotator: &Rotator,
        halves: &[u8],
        sinks: usize,
        metric: Option<KeyMetric<'_>>,
    ) {
        let (stride, width) = (self.layout.stride(), CHAINS * S::LANES);
        vectorized!(simd, {
            decode_dense(simd, DenseType::F16, halves, self.rows);
            let (sink_rows, rows) = self.rows.split_at_mut(sinks * stride);
            self.layout.page_mean(rows, self.mean);
            let rounded = &mut self.codes[..2 * stride];
            encode_dense(simd, DenseType::F16, self.mean, rounded);
            decode_dense(simd, DenseType::F16, rounded, self.mean);
            sink_rows.fill(0.0);
            for row in rows.chunks_exact_mut(stride) {
                add_multiple(simd, row, -1.0, self.mean);
            }
            rotator.forward(simd, rows);

            for first in (0..PAGE_TOKENS).step_by(width) {
                for chain in 0..CHAINS {
                    let rows =
                        bytemuck::cast_slice(&self.rows[(first + chain * S::LANES) * stride..]);
                    let columns = &mut self.values[chain * S::LANES..];
                    transpose_dense(
                        simd,
                        DenseType::F32,
                        LaneRows::new(simd, rows, 4 * stride),
                        stride,
                        columns,
                        CHAINS * S::LANES,
                    );
                }
                self.encode_lanes(simd, metric, first);
                for (codes, best) in self
                    .codes
                    .chunks_exact_mut(PAGE_TOKENS)
                    .zip(self.best_codes.chunks_exact(CHAINS * S::LANES))
                {
                    for (code, best) in codes[first..][..CHAINS * S::LANES].iter_mut().zip(best) {
                        *code = best.to_bits() as u8;
                    }
                }
            }
        });
    }

    /// Tries each width of grid on the rows in `values`, and keeps each row's best.
    #[inline(always)]
    fn encode_lanes<S: Isa>(&mut self, simd: S, metric: Option<KeyMetric<'_>>, first: usize) {
        let (stride, zero) = (self.layout.stride(), [splat(simd, 0.0); CHAINS]);
        let (mut energy, mut weighed_energy) = (zero, zero);
        for d in 0..stride {
            let value = get(simd, self.values, d);
            let weighed = match metric {
                Some(metric) => combination(simd, metric.row(d), self.values),
                None => value,
            };
            put::<S>(weighed, self.weighed, d);
            for c in 0..CHAINS {
                energy[c] = value[c].mul_add(value[c], energy[c]);
                weighed_energy[c] = weighed[c].mul_add(weighed[c], weighed_energy[c]);
            }
        }

        let (mut best_fit, mut best_scale) = (zero, zero);
        self.best_codes.fill(0.0);
        for factor in SCALE_TRIALS {
            let mut step = zero;
            for c in 0..CHAINS {
                // A row that is too small to code gets a step that rounds nothing, and scale 0.
                let rms = (energy[c] / stride as f32).sqrt();
                step[c] = rms.simd_lt(1e-12).select(zero[c], rms * (factor * self.format.step));
            }
            let (overlap, length) = self.trial(simd, metric, step);
            for c in 0..CHAINS {
                let fit = overlap[c] / length[c].sqrt();
                let is_better = fit.simd_gt(best_fit[c]) & step[c].simd_gt(0.0);
                best_fit[c] = is_better.select(fit, best_fit[c]);
                best_scale[c] = is_better.select(weighed_energy[c] / overlap[c], best_scale[c]);
                for at in (0..stride).map(|d| (d * CHAINS + c) * S::LANES) {
                    let kept = is_better.select(
                        load(simd, &self.trial_codes[at..]),
                        load(simd, &self.best_codes[at..]),
                    );
                    store::<S>(kept, &mut self.best_codes[at..]);
                }
            }
        }
        put::<S>(best_scale, &mut self.scales[first..], 0);
    }

    /// Rounds every dimension in turn to levels `c`. Returns `Gy·Gc` and `Gc·Gc`.
    #[inline(always)]
    fn trial<S: Isa>(
        &mut self,
        simd: S,
        metric: Option<KeyMetric<'_>>,
        step: Lanes<S>,
    ) -> (Lanes<S>, Lanes<S>) {
        let zero = [splat(simd, 0.0); CHAINS];
        let (mut inverse, mut overlap, mut length) = (zero, zero, zero);
        for c in 0..CHAINS {
            inverse[c] = step[c].simd_gt(0.0).select(step[c].recip(), zero[c]);
        }
        for d in 0..self.layout.stride() {
            // What the metric's row `d` sees of the errors so far.
            let (carried, diagonal) = match metric {
                Some(metric) => {
                    (combination(simd, &metric.row(d)[..d], self.errors), metric.row(d)[d])
                }
                None => (zero, 1.0),
            };
            let (value, weighed) = (get(simd, self.values, d), get(simd, self.weighed, d));
            let (mut target, mut errors) = (zero, zero);
            for c in 0..CHAINS {
                target[c] = carried[c].mul_add(-diagonal.recip(), value[c]) * inverse[c];
            }
            let (level, codes) = match self.format.is_even_grid() {
                true => round_to_grid(simd, target),
                false => round_to_table(simd, self.format.magnitudes, target),
            };
            for c in 0..CHAINS {
                errors[c] = step[c].mul_sub(level[c], value[c]);
                // step·Gc = Gy + Ge, and Ge is already at hand.
                let weighed_level =
                    (errors[c].mul_add(diagonal, carried[c]) + weighed[c]) * inverse[c];
                overlap[c] = weighed[c].mul_add(weighed_level, overlap[c]);
                length[c] = weighed_level.mul_add(weighed_level, length[c]);
            }
            put::<S>(errors, self.errors, d);
            put::<S>(codes, self.trial_codes, d);
        }
        (overlap, length)
    }

    /// Writes the result as one head of the page at byte `page` of `pages`.
    ///
    /// # Safety
    ///
    /// Nothing else may be using that head's part of that page.
    #[inline(never)]
    pub unsafe fn store<S: Isa>(
        &self,
        simd: S,
        pages: &Disjoint<'_, u8>,
        page: usize,
        head: usize,
    ) {
        let (layout, bits, stride) = (&self.layout, self.format.bits, self.layout.stride());
        let codes_bytes = stride / STRIP_COLUMNS * layout.strip_bytes();
        // SAFETY: these are the four separate parts that the layout gives this head alone.
        let [strips, scales, mean, unit] = unsafe {
            [
                pages.part(page + head * codes_bytes, codes_bytes),
                pages.part(page + layout.scales_offset(head), PAGE_TOKENS),
                pages.part(page + layout.mean_offset(head), 2 * stride),
                pages.part(page + layout.unit_offset(head), 4),
            ]
        };
        vectorized!(simd, {
            let (shared_unit, row_scales) = SealedFormat::share_unit(&self.scales);
            unit.copy_from_slice(&shared_unit.to_le_bytes());
            scales.copy_from_slice(&row_scales);
            encode_dense(simd, DenseType::F16, self.mean, mean);

            let strips =
                bytemuck::cast_slice_mut::<u8, u32>(strips).chunks_exact_mut(PAGE_TOKENS * bits);
            for (strip, codes) in
                strips.zip(self.codes.as_chunks::<{ STRIP_COLUMNS * PAGE_TOKENS }>().0)
            {
                for index in 0..PAGE_TOKENS {
                    let (run, first_word, word_stride) = match layout.side() {
                        Side::Key => (
                            std::array::from_fn(|column| codes[column * PAGE_TOKENS + index]),
                            index,
                            PAGE_TOKENS,
                        ),
                        Side::Value => {
                            let (run, column) = (index / STRIP_COLUMNS, index % STRIP_COLUMNS);
                            (
                                codes.as_chunks().0[4 * column + run],
                                run * bits * STRIP_COLUMNS + column,
                                STRIP_COLUMNS,
                            )
                        }
                    };
                    let words = pack_run(bits, &run);
                    (0..bits).for_each(|word| strip[first_word + word * word_stride] = words[word]);
                }
            }
        });
    }
}

/// The nearest levels in a table, and their codes: integers that travel in the bits of floats.
#[inline(always)]
fn round_to_table<S: Isa>(simd: S, magnitudes: &[i8], target: Lanes<S>) -> (Lanes<S>, Lanes<S>) {
    let mut level = [splat(simd, f32::from(magnitudes[0])); CHAINS];
    let mut codes = [splat(simd, 0.0); CHAINS];
    for (index, pair) in magnitudes.windows(2).enumerate() {
        let (lower, upper) = (f32::from(pair[0]), f32::from(pair[1]));
        for c in 0..CHAINS {
            let is_above = target[c].abs().simd_gt((lower + upper) / 2.0);
            level[c] = is_above.select(splat(simd, upper), level[c]);
            codes[c] = is_above.select(splat(simd, f32::from_bits(index as u32 + 1)), codes[c]);
        }
    }
    for c in 0..CHAINS {
        let is_negative = target[c].simd_lt(0.0);
        let negative_codes = (codes[c].to_bits() | magnitudes.len() as u32).bitcast();
        codes[c] = is_negative.select(negative_codes, codes[c]);
        level[c] = is_negative.select(-level[c], level[c]);
    }
    (level, codes)
}

/// The same on the six-bit grid, where code `n`, from -32 to 31, stands for `4n + 2`.
#[inline(always)]
fn round_to_grid<S: Isa>(simd: S, target: Lanes<S>) -> (Lanes<S>, Lanes<S>) {
    let (mut level, mut codes) = (target, target);
    for c in 0..CHAINS {
        // The sum has `n` in its lowest bits.
        let rounded =
            target[c].mul_add(0.25, -0.5).max(splat(simd, -32.0)).min(splat(simd, 31.0)) + ROUNDER;
        level[c] = (rounded - ROUNDER).mul_add(4.0, 2.0);
        codes[c] = (rounded.to_bits() & 63).bitcast();
    }
    (level, codes)
}

/// Row `d` of a `[stride, CHAINS * LANES]` table.
#[inline(always)]
fn get<S: Isa>(simd: S, table: &[f32], d: usize) -> Lanes<S> {
    let row = &table[d * CHAINS * S::LANES..][..CHAINS * S::LANES];
    let mut vectors = [splat(simd, 0.0); CHAINS];
    for c in 0..CHAINS {
        vectors[c] = load(simd, &row[c * S::LANES..]);
    }
    vectors
}

#[inline(always)]
fn put<S: Isa>(vectors: Lanes<S>, table: &mut [f32], d: usize) {
    let row = &mut table[d * CHAINS * S::LANES..][..CHAINS * S::LANES];
    for c in 0..CHAINS {
        store::<S>(vectors[c], &mut row[c * S::LANES..]);
    }
}

/// `Σ factors[i] * table[i]`.
#[inline(always)]
fn combination<S: Isa>(simd: S, factors: &[f32], table: &[f32]) -> Lanes<S> {
    let mut sums = [splat(simd, 0.0); CHAINS];
    for (&factor, row) in factors.iter().zip(table.chunks_exact(CHAINS * S::LANES)) {
        let row = get(simd, row, 0);
        for c in 0..CHAINS {
            sums[c] = row[c].mul_add(factor, sums[c]);
        }
    }
    sums
}
