//! Each op, written to be read as its definition. Nothing here is meant to be fast.

mod cache;
mod convert;

use std::ops::Range;

use kvern_formats::{Matrix, Norm};

use crate::{
    Backend, Batch, BufferId, DeviceInfo, DeviceKind, Executor, HostExecutor, HostKernels,
    HostState, Op, Program, Result,
};

/// The backend that all others are tested against. It sums in `f64`.
#[derive(Debug)]
pub struct Reference {
    info: DeviceInfo,
}

impl Default for Reference {
    fn default() -> Self {
        Self {
            info: DeviceInfo::new("reference", "the plain definition of each op", DeviceKind::Cpu),
        }
    }
}

impl Backend for Reference {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn supports(&self, _: &Program, _: &Op) -> Result<()> {
        Ok(())
    }

    fn scratch_bytes(&self, program: &Program) -> u64 {
        program.buffer_bytes()
    }

    fn load(&self, program: &Program) -> Result<Box<dyn Executor>> {
        Ok(Box::new(HostExecutor::new(program, |_| Ok(Definitions))?))
    }
}

struct Definitions;

impl HostKernels for Definitions {
    unsafe fn run(
        &mut self,
        program: &Program,
        state: &mut HostState,
        batch: &Batch,
        ops: Range<usize>,
    ) -> Result<()> {
        let mut step = Step { program, state, batch };
        program.ops()[ops].iter().try_for_each(|op| step.run(op))
    }

    fn scratch_bytes(&self) -> u64 {
        0
    }
}

/// A batch on its way through a program.
struct Step<'a> {
    program: &'a Program,
    state: &'a mut HostState,
    batch: &'a Batch,
}

/// `[rows][width]`
type Table = Vec<Vec<f32>>;

impl Step<'_> {
    fn run(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Embed { table, output } => {
                let rows =
                    self.batch.tokens().iter().map(|&token| matrix_row(table, token as usize));
                self.store(*output, rows.collect());
            }
            Op::Project { input, norm, targets, accumulate } => {
                let input = normalised(self.load(*input), norm);
                for (matrix, output) in targets {
                    let mut rows = product(matrix, &input);
                    if *accumulate {
                        rows = combine(rows, self.load(*output), |product, held| product + held);
                    }
                    self.store(*output, rows);
                }
            }
            Op::GatedProject { input, norm, gate, up, output } => {
                let input = normalised(self.load(*input), norm);
                let gated = |gate: f32, up: f32| gate / (1.0 + (-gate).exp()) * up;
                self.store(*output, combine(product(gate, &input), product(up, &input), gated));
            }
            Op::Append { attention, rope } => self.append(attention, rope),
            Op::Attend { attention, scale, output } => self.attend(attention, *scale, *output),
            Op::SelectRows { input, output } => {
                let rows = self.load(*input);
                let selected =
                    self.batch.outputs().iter().map(|&index| rows[index as usize].clone());
                self.store(*output, selected.collect());
            }
            Op::SetRows { source, target } => self.set_rows(*source, *target)?,
            Op::Cpy { source, target, qjl } => self.cpy(*source, *target, *qjl)?,
        }
        Ok(())
    }

    /// The rows of an f32 buffer that the batch uses.
    fn load(&self, id: BufferId) -> Table {
        let spec = &self.program.buffers()[id.0];
        let values: &[f32] = bytemuck::cast_slice(self.state.buffers[id.0].as_slice());
        values.chunks(spec.width).take(self.batch.rows(spec.rows)).map(<[f32]>::to_vec).collect()
    }

    fn store(&mut self, id: BufferId, rows: Table) {
        let values: &mut [f32] = bytemuck::cast_slice_mut(self.state.buffers[id.0].as_mut_slice());
        values.iter_mut().zip(rows.concat()).for_each(|(stored, value)| *stored = value);
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&x, &y)| f64::from(x) * f64::from(y)).sum()
}

fn matrix_row(matrix: &Matrix, index: usize) -> Vec<f32> {
    let mut values = vec![0.0; matrix.cols()];
    matrix.ty().decode(matrix.row(index), &mut values);
    values
}

fn normalised(mut rows: Table, norm: &Option<Norm>) -> Table {
    if let Some(norm) = norm {
        for row in &mut rows {
            let rms = (dot(row, row) / row.len() as f64 + f64::from(norm.epsilon)).sqrt() as f32;
            row.iter_mut().zip(&*norm.weight).for_each(|(value, weight)| *value *= weight / rms);
        }
    }
    rows
}

fn product(matrix: &Matrix, input: &Table) -> Table {
    let mut output = vec![Vec::new(); input.len()];
    for feature in 0..matrix.rows() {
        let weights = matrix_row(matrix, feature);
        output
            .iter_mut()
            .zip(input)
            .for_each(|(output, row)| output.push(dot(&weights, row) as f32));
    }
    output
}

fn combine(mut a: Table, b: Table, f: impl Fn(f32, f32) -> f32) -> Table {
    a.iter_mut().flatten().zip(b.concat()).for_each(|(a, b)| *a = f(*a, b));
    a
}
