//! Each op, written to be read as its definition. Nothing here is meant to be fast.

mod cache;
mod convert;
mod experts;
mod indexer;
mod recurrent;
mod streams;

use std::ops::{Add, Mul, Range};
use std::sync::Arc;

use kvern_formats::{Matrix, Norm};

#[cfg(feature = "conformance")]
pub(crate) use self::experts::router_logits;
use crate::{
    Backend, Batch, BufferId, Columns, DeviceInfo, DeviceKind, Elementwise, Embed, Executor,
    GatedProject, HostExecutor, HostExperts, HostKernels, HostState, Normalize, Op, Program,
    Project, Result, Rotate, Target, TopK,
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

    fn host_experts(&self) -> Option<Arc<dyn HostExperts>> {
        Some(Arc::new(Self::default()))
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
/// A matrix, with any bias.
type Linear<'a> = (&'a Matrix, Option<&'a [f32]>);

impl Step<'_> {
    fn run(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Embed(Embed { table, scale, output }) => {
                let row = |&token: &u32| matrix_row(table, token as usize);
                let mut rows: Table = self.batch.tokens().iter().map(row).collect();
                rows.iter_mut().flatten().for_each(|value| *value *= scale);
                self.store(*output, rows);
            }
            Op::Project(Project { input, norm, targets, accumulate }) => {
                let input = normalised(self.load(*input), norm.as_ref());
                for Target { matrix, bias, output } in targets {
                    let rows = biased_product((matrix, bias.as_deref()), &input);
                    self.store_or_add(*output, rows, *accumulate);
                }
            }
            Op::GatedProject(GatedProject {
                input, norm, gate, up, activation, output, ..
            }) => {
                let input = normalised(self.load(*input), norm.as_ref());
                let gated = |gate: f32, up: f32| activation.apply(gate) * up;
                self.store(*output, combine(product(gate, &input), product(up, &input), gated));
            }
            Op::Experts(op) => self.experts(op),
            Op::Append(op) => self.append(op),
            Op::Attend(op) => self.attend(op),
            Op::Normalize(op) => self.normalize(op),
            Op::Streams(op) => self.streams(op),
            Op::EmbedNgrams(op) => self.embed_ngrams(op),
            Op::Indexer(op) => self.indexer(op),
            Op::Elementwise(op) => self.elementwise(op),
            Op::Convolve(op) => self.convolve(op),
            Op::GatedLinearAttn(op) => self.gated_linear_attn(op),
            Op::GatedDeltaNet(op) => self.gated_delta_net(op),
            Op::Rotate(op) => self.rotate(op),
            Op::TopK(TopK { input, count, output }) => {
                self.store(
                    *output,
                    self.load(*input).iter().map(|row| top_k(row, *count)).collect(),
                );
            }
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

    fn normalize(&mut self, op: &Normalize) {
        let each_run = op.norm.weight.chunks(op.run_len());
        let norms = Vec::from_iter(each_run.map(|weight| Norm::new(weight, op.norm.epsilon)));
        let mut rows = self.load(op.input);
        let runs = rows.iter_mut().flat_map(|row| row.chunks_mut(op.run_len()));
        runs.zip(norms.iter().cycle()).for_each(|(run, norm)| normalise(run, norm));
        self.store_or_add(op.output, rows, op.accumulate);
    }

    fn elementwise(&mut self, op: &Elementwise) {
        let width = self.program.buffers()[op.output.0].width;
        let columns = op.columns.unwrap_or(Columns::range(0, width));
        let activated = |row: Vec<f32>| {
            (0..width)
                .map(|column| op.activation.apply(row[columns.source(column)]) * op.scale)
                .collect()
        };
        let mut rows = self.load(op.input).into_iter().map(activated).collect();
        if let Some(factor) = op.factor {
            rows = combine(rows, self.load(factor), f32::mul);
        }
        if let Some(addend) = op.addend {
            rows = combine(rows, self.load(addend), f32::add);
        }
        self.store(op.output, rows);
    }

    fn rotate(&mut self, Rotate { input, head_size, rope, temperature, output }: &Rotate) {
        let mut rows = self.load(*input);
        for (row, position) in rows.iter_mut().zip(self.batch.positions()) {
            let turns: Vec<_> = rope.turns(position).collect();
            row.chunks_mut(*head_size).for_each(|head| rope.apply(&turns, head));
            if let Some(temperature) = temperature {
                row.iter_mut().for_each(|value| *value *= temperature.factor(position));
            }
        }
        self.store(*output, rows);
    }

    fn store_or_add(&mut self, id: BufferId, rows: Table, accumulate: bool) {
        self.store(id, if accumulate { combine(rows, self.load(id), f32::add) } else { rows });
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

/// Over the length of `a`. Several running sums, so that no addition waits for the one before it.
fn dot(a: &[f32], b: &[f32]) -> f64 {
    let product = |(&x, &y): (&f32, &f32)| f64::from(x) * f64::from(y);
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b[..a.len()].as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, pair)| *sum += product(pair));
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(product)).sum()
}

fn matrix_row(matrix: &Matrix, index: usize) -> Vec<f32> {
    let mut values = vec![0.0; matrix.cols()];
    matrix.ty().decode(matrix.row(index), &mut values);
    values.iter_mut().for_each(|value| *value *= matrix.scale());
    values
}

pub(crate) fn normalise(values: &mut [f32], norm: &Norm) {
    let rms = (dot(values, values) / values.len() as f64 + f64::from(norm.epsilon)).sqrt() as f32;
    values.iter_mut().zip(&*norm.weight).for_each(|(value, weight)| *value *= weight / rms);
}

/// Normalises each run of a row that is as long as the norm.
fn normalised(mut rows: Table, norm: Option<&Norm>) -> Table {
    if let Some(norm) = norm {
        let runs = rows.iter_mut().flat_map(|row| row.chunks_mut(norm.weight.len()));
        runs.for_each(|run| normalise(run, norm));
    }
    rows
}

fn top_k(row: &[f32], count: usize) -> Vec<f32> {
    let mut columns = Vec::from_iter(0..row.len());
    columns.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
    columns.truncate(count);
    let highest = f64::from(row[columns[0]]);
    let sum: f64 = row.iter().map(|&value| (f64::from(value) - highest).exp()).sum();
    let is_finite = row.iter().all(|value| value.is_finite());

    let mut output = Vec::from_iter(columns.iter().map(|&column| row[column]));
    output.extend(columns.iter().map(|&column| column as f32));
    output.push(if is_finite { sum as f32 } else { 0.0 });
    output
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

fn biased_product((matrix, bias): Linear, inputs: &Table) -> Table {
    let products = product(matrix, inputs);
    match bias {
        Some(bias) => combine(products, vec![bias.to_vec(); inputs.len()], f32::add),
        None => products,
    }
}

fn combine(mut a: Table, b: Table, f: impl Fn(f32, f32) -> f32) -> Table {
    a.iter_mut().flatten().zip(b.concat()).for_each(|(a, b)| *a = f(*a, b));
    a
}
