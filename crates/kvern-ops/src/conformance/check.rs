//! Loading a case on a backend, and judging what comes back.

use super::{Check, Outcome};
use crate::bounds::{distance, length};
use crate::{Backend, Batch, BufferId, Executor, Program, Reference, Span};

/// As f32, f16 and bf16 alike, bytes of this value are NaN.
pub const POISON: u8 = 0xff;

/// A program on one backend.
pub struct Loaded {
    pub program: Program,
    pub executor: Box<dyn Executor>,
}

impl Loaded {
    /// Loads a program with every buffer poisoned.
    pub fn new(backend: &dyn Backend, program: &Program) -> Check<Self> {
        for op in program.ops() {
            backend
                .supports(program, op)
                .map_err(|reason| Outcome::Unsupported(reason.to_string()))?;
        }
        let mut loaded = Self { program: program.clone(), executor: backend.load(program)? };
        loaded.poison()?;
        Ok(loaded)
    }

    pub fn poison(&mut self) -> Check {
        for (index, spec) in self.program.buffers().iter().enumerate() {
            self.executor.write(BufferId(index), &vec![POISON; spec.bytes])?;
        }
        Ok(())
    }

    pub fn run(&mut self, batch: &Batch) -> Check {
        Ok(self.executor.run(batch, 0..self.program.ops().len())?)
    }

    pub fn write(&mut self, buffer: BufferId, values: &[f32]) -> Check {
        Ok(self.executor.write(buffer, bytemuck::cast_slice(values))?)
    }

    pub fn bytes(&mut self, buffer: BufferId) -> Check<Vec<u8>> {
        let mut bytes = vec![0; self.program.buffer(buffer)?.bytes];
        self.executor.read(buffer, &mut bytes)?;
        Ok(bytes)
    }

    /// The rows of an f32 buffer that a batch uses. The others must still be poisoned.
    pub fn rows(&mut self, buffer: BufferId, batch: &Batch) -> Check<Vec<f32>> {
        let spec = *self.program.buffer(buffer)?;
        let bytes = self.bytes(buffer)?;
        let (used, rest) = bytes.split_at(spec.bytes_of(batch.rows(spec.rows)));
        expect(rest.iter().all(|&byte| byte == POISON), || {
            "rows beyond the batch were written".into()
        })?;
        Ok(used.chunks(4).map(bytemuck::pod_read_unaligned).collect())
    }
}

/// A batch of one sequence from position 0, for ops that use no cache.
pub fn plain_batch(tokens: &[u32], outputs: usize) -> crate::Result<Batch> {
    let pages: Vec<u32> = (0..tokens.len() as u32).collect();
    let mut batch = Batch::default();
    batch.push(Span::new(tokens, 0, 0, &pages).with_outputs(outputs))?;
    Ok(batch)
}

/// Runs a program on a backend and on the reference, and compares what its ops write.
pub fn compare(
    backend: &dyn Backend,
    program: &Program,
    batch: &Batch,
    inputs: &[(BufferId, Vec<f32>)],
    bound: f64,
) -> Check {
    let mut sides = [Loaded::new(backend, program)?, Loaded::new(&Reference::default(), program)?];
    for loaded in &mut sides {
        inputs.iter().try_for_each(|(buffer, values)| loaded.write(*buffer, values))?;
        loaded.run(batch)?;
    }
    let [tested, reference] = &mut sides;
    for (index, spec) in program.buffers().iter().enumerate() {
        let buffer = BufferId(index);
        let is_written = program.ops().iter().any(|op| op.writes().contains(&buffer));
        let bound = if is_written { bound } else { 0.0 };
        let (actual, expected) = (tested.rows(buffer, batch)?, reference.rows(buffer, batch)?);
        expect_close(&format!("buffer {index}"), &actual, &expected, spec.width, bound)?;
    }
    Ok(())
}

pub fn expect(holds: bool, complaint: impl FnOnce() -> String) -> Check {
    if holds { Ok(()) } else { Err(Outcome::Failed(complaint())) }
}

/// Each row of `width` must be within `bound` of its expected length. NaN never passes.
pub fn expect_close(
    what: &str,
    actual: &[f32],
    expected: &[f32],
    width: usize,
    bound: f64,
) -> Check {
    for (row, (actual, expected)) in actual.chunks(width).zip(expected.chunks(width)).enumerate() {
        let (error, size) = (distance(actual, expected), length(expected));
        expect(error <= bound * size, || {
            format!(
                "{what}, row {row}: the relative error is {:.2e}, and the bound {bound:.1e}",
                error / size
            )
        })?;
    }
    Ok(())
}

/// Each value must be within `bound` of its row's largest magnitude. NaN never passes.
pub fn expect_each_close(actual: &[f32], expected: &[f32], width: usize, bound: f32) -> Check {
    for (row, (actual, expected)) in actual.chunks(width).zip(expected.chunks(width)).enumerate() {
        let largest = expected.iter().fold(0.0f32, |a, b| a.max(b.abs()));
        for (column, (a, e)) in actual.iter().zip(expected).enumerate() {
            expect((a - e).abs() <= bound * largest, || {
                format!("row {row}, column {column} is {a}, not {e}")
            })?;
        }
    }
    Ok(())
}

/// No more than the share `allowed` of the bytes may differ.
pub fn expect_same_bytes(actual: &[u8], expected: &[u8], allowed: f64) -> Check {
    let differing: Vec<_> = (0..expected.len()).filter(|&i| actual[i] != expected[i]).collect();
    expect(differing.len() as f64 <= allowed * expected.len() as f64, || {
        format!(
            "{} of {} bytes differ, first at byte {}",
            differing.len(),
            expected.len(),
            differing[0]
        )
    })
}
