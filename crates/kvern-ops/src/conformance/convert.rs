//! Cases for `set_rows` and `cpy` on buffers in the published layouts.

use kvern_formats::{CacheType, Encoding, PAGE_TOKENS};

use super::check::{Loaded, expect, expect_each_close, expect_same_bytes};
use super::{Case, Check};
use crate::bounds::distance;
use crate::random::Random;
use crate::{Backend, Batch, Limits, Op, OpKind, Program, Reference, Rows};

/// Decoding to f32 differs only in the order of its sums.
pub const DECODE_ERROR: f32 = 5e-5;
/// Decoding to f16 may then round the other way.
const HALF_ERROR: f32 = 1e-3;
/// Rounding may move a value that lies on a cut to the next code, or a scale by one step.
pub const MOVED_BYTES: f64 = 0.002;
/// Sealing may settle on another of two nearly equal trials.
const SEALING_SLACK: f64 = 1.03;

/// Rows of one type on their way into another.
#[derive(Clone, Copy)]
pub struct Conversion {
    pub from: CacheType,
    pub to: CacheType,
    pub rows: usize,
    pub width: usize,
    pub qjl: bool,
}

impl Conversion {
    /// All the bytes of the target after `cpy`, or after `set_rows` into `target_rows` rows.
    pub fn run(
        &self,
        backend: &dyn Backend,
        bytes: &[u8],
        scatter: Option<(&[u32], usize)>,
    ) -> Check<Vec<u8>> {
        let target_rows = scatter.map_or(self.rows, |(_, target_rows)| target_rows);
        let mut program = Program::new(Limits::new(1, 1));
        let source = program.add_typed_buffer(Rows::Fixed(self.rows), self.width, self.from)?;
        let target = program.add_typed_buffer(Rows::Fixed(target_rows), self.width, self.to)?;
        let mut batch = Batch::default();
        if let Some((indices, _)) = scatter {
            batch.set_row_indices(indices)?;
            program.push(Op::SetRows { source, target })?;
        } else {
            program.push(Op::Cpy { source, target, qjl: self.qjl })?;
        }
        let mut loaded = Loaded::new(backend, &program)?;
        loaded.executor.write(source, bytes)?;
        loaded.run(&batch)?;
        loaded.bytes(target)
    }

    /// What bytes of type `ty` in this shape stand for.
    pub fn values(&self, ty: CacheType, bytes: &[u8]) -> Check<Vec<f32>> {
        let mut values = vec![0.0; self.rows * self.width];
        if let Encoding::Dense(dense) = ty.encoding() {
            dense.decode(bytes, &mut values);
            return Ok(values);
        }
        let decoding = Self { from: ty, to: CacheType::F32, qjl: false, ..*self };
        self.values(CacheType::F32, &decoding.run(&Reference::default(), bytes, None)?)
    }

    /// Random rows in the source type. With `wild`, some are zero, huge or not finite.
    fn source(&self, wild: bool) -> Check<Vec<u8>> {
        let mut values = Random::new(self.width as u64).normal(self.rows * self.width, 2.0);
        if wild {
            values[..self.width].fill(0.0);
            let extremes = [-125_000.0, f32::NAN, f32::INFINITY, f32::MIN, 3e7];
            for (row, extreme) in values.chunks_mut(self.width).skip(1).zip(extremes) {
                row[5] = extreme;
            }
        }
        match self.from {
            CacheType::F32 => Ok(bytemuck::cast_slice(&values).to_vec()),
            CacheType::F16 => {
                Ok(values.iter().flat_map(|&v| half::f16::from_f32(v).to_le_bytes()).collect())
            }
            to => Self { from: CacheType::F32, to, ..*self }.run(
                &Reference::default(),
                bytemuck::cast_slice(&values),
                None,
            ),
        }
    }

    fn check(&self, backend: &dyn Backend, scatter: Option<(&[u32], usize)>) -> Check {
        let source = self.source(false)?;
        let actual = self.run(backend, &source, scatter)?;
        let expected = self.run(&Reference::default(), &source, scatter)?;
        match (self.from.encoding(), self.to.encoding()) {
            (Encoding::Dense(_), Encoding::Dense(_)) => expect_same_bytes(&actual, &expected, 0.0),
            (_, Encoding::Blocks(_)) => expect_same_bytes(&actual, &expected, MOVED_BYTES),
            (_, Encoding::Dense(_)) => {
                let bound = if self.to == CacheType::F32 { DECODE_ERROR } else { HALF_ERROR };
                expect_each_close(
                    &self.values(self.to, &actual)?,
                    &self.values(self.to, &expected)?,
                    self.width,
                    bound,
                )
            }
            (_, Encoding::Sealed(_)) => {
                let truth = self.values(self.from, &source)?;
                let loss = distance(&self.values(self.to, &actual)?, &truth);
                let due = distance(&self.values(self.to, &expected)?, &truth);
                expect(loss <= SEALING_SLACK * due, || {
                    format!("the loss is {loss:.3}, and the reference's {due:.3}")
                })
            }
        }
    }

    fn check_finite(&self, backend: &dyn Backend) -> Check {
        let decoded = self.values(self.to, &self.run(backend, &self.source(true)?, None)?)?;
        // Decoding makes its output finite too, so look for the clamp that it would have needed.
        let overflowed =
            |value: &f32| !value.is_finite() || (self.to.bits() < 16 && value.abs() >= 1e9);
        expect(!decoded.iter().any(overflowed), || "a stored value is not finite".into())?;
        let outlier = decoded[self.width + 5];
        expect(outlier < -3e4, || format!("a huge negative value came back as {outlier}"))
    }
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for &ty in CacheType::ALL {
        // 352 values are an odd number of small blocks, and need padding in the large ones.
        let shapes = if ty.is_sealed() {
            [(2 * PAGE_TOKENS, 64), (PAGE_TOKENS, 80)]
        } else {
            [(37, 352), (33, 101)]
        };
        for (float, (rows, width)) in [CacheType::F32, CacheType::F16].into_iter().zip(shapes) {
            let is_essential = float == CacheType::F32
                || matches!(
                    ty,
                    CacheType::F16 | CacheType::Kv4 | CacheType::Tbq3_0 | CacheType::Tbq4K
                );
            let mut add = |case: Case| cases.push(case.essential_if(is_essential));
            let encoding = Conversion { from: float, to: ty, rows, width, qjl: false };
            let decoding = Conversion { from: ty, to: float, ..encoding };
            let mut conversions = vec![encoding];
            if !matches!(ty, CacheType::F32 | CacheType::F16) {
                conversions.push(decoding);
            }
            if ty == CacheType::Q4Polar {
                conversions.push(Conversion { qjl: true, ..decoding });
            }
            for conversion @ Conversion { from, to, qjl, .. } in conversions {
                let name = format!("from={from},to={to},rows={rows},width={width},qjl={qjl}");
                add(Case::new(OpKind::Cpy, name, move |backend| conversion.check(backend, None)));
            }
            let name = format!("from={float},to={ty},data=extreme");
            add(Case::new(OpKind::Cpy, name, move |backend| encoding.check_finite(backend)));
            if !ty.is_sealed() {
                let name = format!("from={float},to={ty},rows={rows},width={width}");
                let indices: Vec<u32> = (0..rows as u32 - 1).map(|i| (i * 7 + 42) % 43).collect();
                add(Case::new(OpKind::SetRows, name, move |backend| {
                    encoding.check(backend, Some((&indices, 43)))
                }));
            }
        }
    }
    cases
}
