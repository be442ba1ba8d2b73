//! Running a program's ops in order, each spread over the pool.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use kvern_ops::{
    Append, Attend, Batch, BufferId, Embed, Error, GatedProject, HostBuffer, HostKernels,
    HostRegions, HostState, Normalize, Op, Program, Project, Result,
};

use crate::arena::Disjoint;
use crate::cache::{self, CacheOps};
use crate::convert::Conversion;
use crate::isa::{Isa, vectorized};
use crate::matmul::{self, Activations};
use crate::pool::Pool;
use crate::recurrent::{self, Rule};
use crate::rows;
use crate::team::{Team, Worker};
use crate::vector::decode_dense;

/// Bytes of working memory.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    /// What the threads of an op share.
    pub shared: usize,
    pub each_thread: usize,
}

impl Needs {
    /// The most that any op of a program needs.
    pub fn of(program: &Program, threads: usize) -> Self {
        let needs = program.ops().iter().map(|op| match op {
            Op::Project(Project { input, norm, .. })
            | Op::GatedProject(GatedProject { input, norm, .. }) => {
                matmul::needs(&op.matrices(), program.buffers()[input.0].max_rows, norm.is_some())
            }
            Op::Append(Append { attention, .. }) => cache::append_needs(program, attention),
            Op::Attend(Attend { attention, .. }) => {
                cache::attend_needs(program, attention, threads)
            }
            Op::SetRows { source, target } | Op::Cpy { source, target, .. } => {
                Conversion::new(program, *source, *target).needs()
            }
            Op::GatedLinearAttn(op) => recurrent::needs(op.head_size),
            Op::GatedDeltaNet(op) => recurrent::needs(op.head_size),
            _ => Self::default(),
        });
        needs.fold(Self::default(), |a, b| Self {
            shared: a.shared.max(b.shared),
            each_thread: a.each_thread.max(b.each_thread),
        })
    }

    pub fn bytes(self, threads: usize) -> u64 {
        (self.shared + threads * self.each_thread) as u64
    }
}

/// A program's kernels for one instruction set.
pub struct Kernels<S> {
    simd: S,
    pool: Arc<Mutex<Pool>>,
    workers: Vec<Worker>,
    shared: HostBuffer,
    needs: Needs,
    cache_ops: CacheOps,
}

impl<S: Isa> Kernels<S> {
    pub fn new(simd: S, pool: Arc<Mutex<Pool>>, threads: usize, program: &Program) -> Result<Self> {
        let needs = Needs::of(program, threads);
        let worker = |_| Worker::new(needs.each_thread);
        Ok(Self {
            simd,
            pool,
            workers: (0..threads).map(worker).collect::<Result<_>>()?,
            shared: HostBuffer::new(needs.shared)?,
            needs,
            cache_ops: CacheOps::new::<S>(program),
        })
    }
}

/// The rows of a program's f32 buffers that a batch uses.
struct Buffers<'a> {
    program: &'a Program,
    batch: &'a Batch,
    buffers: &'a mut [HostBuffer],
}

impl Buffers<'_> {
    /// The program has checked that an op's operands are distinct.
    fn bytes<const N: usize>(&mut self, ids: [BufferId; N]) -> [&mut [u8]; N] {
        let buffers = self.buffers.get_disjoint_mut(ids.map(|id| id.0)).expect("distinct operands");
        let mut specs = ids.into_iter().map(|id| &self.program.buffers()[id.0]);
        buffers.map(|buffer| {
            let used = specs.next().map_or(0, |spec| spec.bytes_of(self.batch.rows(spec.rows)));
            &mut buffer.as_mut_slice()[..used]
        })
    }

    fn floats<const N: usize>(&mut self, ids: [BufferId; N]) -> [&mut [f32]; N] {
        self.bytes(ids).map(bytemuck::cast_slice_mut)
    }

    /// One buffer to write, and a way to read any other.
    fn output_and_inputs<'b>(
        &'b mut self,
        output: BufferId,
    ) -> (&'b mut [f32], impl Fn(BufferId) -> &'b [f32]) {
        let (specs, batch) = (self.program.buffers(), self.batch);
        let used = move |id: BufferId| specs[id.0].bytes_of(batch.rows(specs[id.0].rows));
        let (before, rest) = self.buffers.split_at_mut(output.0);
        let (written, after) = rest.split_at_mut(1);
        let (before, after) = (&*before, &*after);
        let read = move |id: BufferId| {
            let buffer = before.get(id.0).unwrap_or_else(|| &after[id.0 - output.0 - 1]);
            bytemuck::cast_slice(&buffer.as_slice()[..used(id)])
        };
        (bytemuck::cast_slice_mut(&mut written[0].as_mut_slice()[..used(output)]), read)
    }
}

/// A cache's recurrent states. Only a region that is still empty is not aligned for them.
fn states(cache: &mut HostRegions) -> &mut [f32] {
    let [_, _, states] = cache.regions_mut();
    bytemuck::try_cast_slice_mut(states).unwrap_or_default()
}

impl<S: Isa> HostKernels for Kernels<S> {
    unsafe fn run(
        &mut self,
        program: &Program,
        state: &mut HostState,
        batch: &Batch,
        ops: Range<usize>,
    ) -> Result<()> {
        let mut pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        let team = &mut Team::new(self.simd, &mut pool, &mut self.workers);
        let mut buffers = Buffers { program, batch, buffers: &mut state.buffers };
        self.cache_ops.begin_batch();
        for index in ops {
            let (op, shared) = (&program.ops()[index], self.shared.as_mut_slice());
            match op {
                Op::Project(Project { input, .. })
                | Op::GatedProject(GatedProject { input, .. })
                    if batch.rows(program.buffers()[input.0].rows) == 0 => {}
                Op::Embed(Embed { table, scale, output, .. }) => {
                    let [output] = buffers.floats([*output]);
                    let (simd, output) = (team.simd, Disjoint::new(output));
                    team.for_each(batch.tokens().len(), |_, index| {
                        let row = table.row(batch.tokens()[index] as usize);
                        // SAFETY: each item takes its own token's row.
                        let output = unsafe { output.part(index * table.cols(), table.cols()) };
                        match table.ty().dense() {
                            Some(ty) => vectorized!(simd, decode_dense(simd, ty, row, output)),
                            None => table.ty().decode(row, output),
                        }
                        output.iter_mut().for_each(|value| *value *= scale);
                    });
                }
                Op::Project(Project { input, norm, targets, accumulate, .. }) => {
                    let matrices = targets.iter().map(|target| &target.matrix);
                    let prepared = Activations::prepare(
                        team,
                        shared,
                        buffers.floats([*input])[0],
                        norm.as_ref(),
                        matrices,
                    );
                    for target in targets {
                        let [input, output] = buffers.floats([*input, target.output]);
                        prepared.over(input).project(team, target, output, *accumulate);
                    }
                }
                Op::GatedProject(op @ GatedProject { input, norm, gate, up, output, .. }) => {
                    let [input, output] = buffers.floats([*input, *output]);
                    let prepared =
                        Activations::prepare(team, shared, input, norm.as_ref(), [gate, up]);
                    prepared.over(input).project_gated(team, op, output);
                }
                Op::Append(Append { attention, head_norms, .. }) => {
                    let operands =
                        buffers.floats([attention.query, attention.key, attention.value]);
                    let mut cache = state.caches[attention.cache.0].lock();
                    self.cache_ops.append(
                        team,
                        (index, head_norms.as_ref()),
                        batch,
                        operands,
                        cache.regions_mut(),
                    );
                }
                Op::Attend(Attend { attention, scale, output, .. }) => {
                    let operands =
                        buffers.floats([attention.query, attention.key, attention.value, *output]);
                    let mut cache = state.caches[attention.cache.0].lock();
                    self.cache_ops.attend(
                        team,
                        shared,
                        (index, *scale),
                        batch,
                        operands,
                        cache.regions_mut(),
                    );
                }
                Op::Normalize(Normalize { input, norm, output, accumulate, .. }) => {
                    let [input, output] = buffers.floats([*input, *output]);
                    rows::normalize(team, norm, input, output, *accumulate);
                }
                Op::Elementwise(op) => {
                    let widths = [op.input, op.output].map(|id| program.buffers()[id.0].width);
                    let (output, read) = buffers.output_and_inputs(op.output);
                    let operands = [op.factor, op.addend].map(|id| id.map(&read));
                    rows::elementwise(team, op, widths, read(op.input), operands, output);
                }
                Op::Convolve(op) => {
                    let (operands, mut cache) =
                        (buffers.floats([op.input, op.output]), state.caches[op.state.0].lock());
                    recurrent::convolve(team, op, batch, operands, states(&mut cache));
                }
                Op::GatedLinearAttn(op) => {
                    let (output, read) = buffers.output_and_inputs(op.output);
                    let rule = Rule::Linear(op, [op.query, op.key, op.value, op.gate].map(read));
                    rule.run(team, batch, states(&mut state.caches[op.state.0].lock()), output);
                }
                Op::GatedDeltaNet(op) => {
                    let (output, read) = buffers.output_and_inputs(op.output);
                    let rule = Rule::Delta(op, [op.input, op.alpha, op.beta].map(read));
                    rule.run(team, batch, states(&mut state.caches[op.state.0].lock()), output);
                }
                Op::SelectRows { input, output } => {
                    let width = program.buffers()[input.0].width;
                    let [input, output] = buffers.floats([*input, *output]);
                    for (output, &token) in output.chunks_exact_mut(width).zip(batch.outputs()) {
                        output.copy_from_slice(&input[token as usize * width..][..width]);
                    }
                }
                Op::SetRows { source, target } => {
                    let [from, to] = buffers.bytes([*source, *target]);
                    Conversion::new(program, *source, *target).scatter(
                        team,
                        from,
                        batch.row_indices(),
                        to,
                    );
                }
                Op::Cpy { source, target, qjl } => {
                    let [from, to] = buffers.bytes([*source, *target]);
                    Conversion::new(program, *source, *target).copy(team, from, *qjl, to);
                }
                _ => {
                    return Err(Error::Unsupported(format!(
                        "the CPU has no kernel for {}",
                        op.kind()
                    )));
                }
            }
        }
        Ok(())
    }

    fn scratch_bytes(&self) -> u64 {
        self.needs.bytes(self.workers.len())
    }
}
