//! Running a program's ops in order, each spread over the pool.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use kvern_formats::{Activation, Gating};
use kvern_ops::{
    Append, Attend, Batch, BufferId, Cpy, Embed, Error, Feature, GatedProject, HostBuffer,
    HostKernels, HostRegions, HostState, Op, OpView, Program, Project, Result, SelectRows, SetRows,
};

use crate::activation::supports_gating;
use crate::arena::{Arena, Disjoint, Needs};
use crate::cache::{self, CacheOps};
use crate::convert::Conversion;
use crate::isa::{Extension, Isa, vectorized};
use crate::matmul::{self, ActivationBuffers, Activations, Linear};
use crate::pool::Pool;
use crate::recurrent::{self, Rule};
use crate::team::{Team, Worker};
use crate::vector::decode_dense;
use crate::{experts, indexer, ngrams, rows, streams, top_k};

/// The most working memory that any op of a program needs.
pub fn needs(program: &Program, threads: usize, extension: Extension) -> Needs {
    let max_rows = |id: &BufferId| program.buffers()[id.0].max_rows;
    let needs = program.ops().iter().map(|op| match op.view() {
        OpView::Project(Project { input, norm, .. })
        | OpView::GatedProject(GatedProject { input, norm, .. }) => {
            matmul::needs(&op.matrices(), max_rows(input), norm.is_some(), extension)
        }
        OpView::Experts(op) => experts::needs(&op.mixture, max_rows(&op.stream)),
        OpView::Append(op) => cache::append_needs(program, &op.attention),
        OpView::Attend(op) => cache::attend_needs(program, op, threads),
        OpView::Indexer(op) => indexer::needs(program, op),
        OpView::SetRows(SetRows { source, target }) | OpView::Cpy(Cpy { source, target, .. }) => {
            Conversion::new(program, source, target).needs()
        }
        OpView::GatedLinearAttn(op) => recurrent::needs(op.head_size),
        OpView::GatedDeltaNet(op) => recurrent::needs(op.head_size),
        OpView::Embed(_)
        | OpView::Normalize(_)
        | OpView::Elementwise(_)
        | OpView::Convolve(_)
        | OpView::TopK(_)
        | OpView::Rotate(_)
        | OpView::Streams(_)
        | OpView::EmbedNgrams(_)
        | OpView::SelectRows(_) => Needs::default(),
    });
    needs.fold(Needs::default(), Needs::max)
}

/// Gives [`Error::Unsupported`] for an op that [`Kernels`] could not run.
pub fn check_support(program: &Program, op: &Op) -> Result<()> {
    use Feature::*;
    program.check_features(
        op,
        &[
            EmbedScale,
            Bias,
            Gelu,
            HeadNorms,
            Window,
            LearnedLogits,
            ElementwiseScale,
            ExpertScales,
            ExpertsOutput,
            NormRuns,
            Dilation,
            SparseAttention,
        ],
    )?;
    let refuse = |what: &dyn Debug| {
        Err(Error::Unsupported(format!("the CPU has no kernel for {} with {what:?}", op.kind())))
    };
    if let Some(matrix) = op.matrices().into_iter().find(|matrix| !matmul::supports(matrix.ty())) {
        return refuse(&format_args!("{} weights", matrix.ty()));
    }
    match op.view() {
        OpView::Experts(op) if !supports_gating(op.mixture.gating) => refuse(&op.mixture.gating),
        OpView::GatedProject(op) if gating_of(op).is_none() => refuse(&op.activation),
        OpView::Embed(_)
        | OpView::Project(_)
        | OpView::GatedProject(_)
        | OpView::Experts(_)
        | OpView::Append(_)
        | OpView::Attend(_)
        | OpView::Normalize(_)
        | OpView::Elementwise(_)
        | OpView::Convolve(_)
        | OpView::GatedLinearAttn(_)
        | OpView::GatedDeltaNet(_)
        | OpView::TopK(_)
        | OpView::Rotate(_)
        | OpView::Streams(_)
        | OpView::EmbedNgrams(_)
        | OpView::Indexer(_)
        | OpView::SelectRows(_)
        | OpView::SetRows(_)
        | OpView::Cpy(_) => Ok(()),
    }
}

/// A gated product joins its two halves as an expert does.
fn gating_of(op: &GatedProject) -> Option<Gating> {
    match op.activation {
        Activation::Silu => Some(Gating::Silu),
        Activation::Gelu => Some(Gating::Gelu),
        _ => None,
    }
}

/// A program's kernels for one instruction set.
pub struct Kernels<S> {
    simd: S,
    extension: Extension,
    pool: Arc<Mutex<Pool>>,
    workers: Vec<Worker>,
    shared: HostBuffer,
    needs: Needs,
    cache_ops: CacheOps,
}

impl<S: Isa> Kernels<S> {
    pub fn new(
        simd: S,
        extension: Extension,
        pool: Arc<Mutex<Pool>>,
        threads: usize,
        program: &Program,
    ) -> Result<Self> {
        let needs = needs(program, threads, extension);
        let worker = |_| Worker::new(needs.each_thread);
        Ok(Self {
            simd,
            extension,
            pool,
            workers: (0..threads).map(worker).collect::<Result<_>>()?,
            shared: HostBuffer::new(needs.shared)?,
            needs,
            cache_ops: CacheOps::new::<S>(program, extension),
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
        let team = &mut Team::new(self.simd, self.extension, &mut pool, &mut self.workers);
        let mut buffers = Buffers { program, batch, buffers: &mut state.buffers };
        self.cache_ops.begin_batch();
        for index in ops {
            let (op, shared) = (&program.ops()[index], self.shared.as_mut_slice());
            match op.view() {
                OpView::Project(Project { input, .. })
                | OpView::GatedProject(GatedProject { input, .. })
                    if batch.rows(program.buffers()[input.0].rows) == 0 => {}
                OpView::Embed(Embed { table, scale, output, .. }) => {
                    let [output] = buffers.floats([*output]);
                    let (simd, output) = (team.simd, Disjoint::new(output));
                    let scale = scale * table.scale();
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
                OpView::Project(Project { input, norm, targets, accumulate, .. }) => {
                    let tokens = batch.rows(program.buffers()[input.0].rows);
                    let matrices = targets.iter().map(|target| &target.matrix);
                    let arena = &mut Arena::new(shared);
                    let room = ActivationBuffers::new(arena, tokens, norm.is_some(), matrices)
                        .extended(arena, team.extension);
                    let prepared = Activations::prepare(
                        team,
                        room,
                        buffers.floats([*input])[0],
                        norm.as_ref(),
                    );
                    for target in targets {
                        let [input, output] = buffers.floats([*input, target.output]);
                        let linear =
                            Linear { matrix: &target.matrix, bias: target.bias.as_deref() };
                        prepared.over(input).project(team, linear, output, *accumulate);
                    }
                }
                OpView::GatedProject(op @ GatedProject { input, norm, gate, up, output, .. }) => {
                    let tokens = batch.rows(program.buffers()[input.0].rows);
                    let arena = &mut Arena::new(shared);
                    let room = ActivationBuffers::new(arena, tokens, norm.is_some(), [gate, up])
                        .extended(arena, team.extension);
                    let [input, output] = buffers.floats([*input, *output]);
                    let prepared = Activations::prepare(team, room, input, norm.as_ref());
                    let gating = gating_of(op).expect("the backend supports the activation");
                    prepared.over(input).project_gated(team, [gate, up], gating, output);
                }
                OpView::Experts(op) => match op.output {
                    None => experts::run(team, shared, op, None, buffers.floats([op.stream])[0]),
                    Some(output) => {
                        let [input, output] = buffers.floats([op.stream, output]);
                        output.fill(0.0);
                        experts::run(team, shared, op, Some(input), output);
                    }
                },
                OpView::Append(Append { attention, head_norms, .. }) => {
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
                OpView::Attend(op @ Attend { attention, .. }) => {
                    let (output, read) = buffers.output_and_inputs(op.output);
                    let inputs = [attention.query, attention.key, attention.value].map(&read);
                    let operands = cache::Operands { inputs, lists: op.blocks.map(read), output };
                    let mut cache = state.caches[attention.cache.0].lock();
                    self.cache_ops.attend(
                        team,
                        shared,
                        (index, op),
                        batch,
                        operands,
                        cache.regions_mut(),
                    );
                }
                OpView::Indexer(op) => {
                    let operands = buffers.floats([op.query, op.key, op.output]);
                    let mut cache = state.caches[op.cache.0].lock();
                    let [stored, _, _] = cache.regions_mut();
                    indexer::run(team, shared, (program, op), batch, operands, stored);
                }
                OpView::Streams(op) => {
                    let operands = buffers.floats([op.streams, op.gates, op.row]);
                    streams::run(team, op.action, op.shape(program), operands);
                }
                OpView::EmbedNgrams(op) => {
                    let [output] = buffers.floats([op.output]);
                    let mut cache = state.caches[op.state.0].lock();
                    ngrams::embed(team, op, batch, states(&mut cache), output);
                }
                OpView::Normalize(op) => {
                    let [input, output] = buffers.floats([op.input, op.output]);
                    rows::normalize(team, op, input, output);
                }
                OpView::Elementwise(op) => {
                    let widths = [op.input, op.output].map(|id| program.buffers()[id.0].width);
                    let (output, read) = buffers.output_and_inputs(op.output);
                    let operands = [op.factor, op.addend].map(|id| id.map(&read));
                    rows::elementwise(team, op, widths, read(op.input), operands, output);
                }
                OpView::Convolve(op) => {
                    let (operands, mut cache) =
                        (buffers.floats([op.input, op.output]), state.caches[op.state.0].lock());
                    recurrent::convolve(team, op, batch, operands, states(&mut cache));
                }
                OpView::GatedLinearAttn(op) => {
                    let (output, read) = buffers.output_and_inputs(op.output);
                    let rule = Rule::Linear(op, [op.query, op.key, op.value, op.gate].map(read));
                    rule.run(team, batch, states(&mut state.caches[op.state.0].lock()), output);
                }
                OpView::GatedDeltaNet(op) => {
                    let (output, read) = buffers.output_and_inputs(op.output);
                    let rule = Rule::Delta(op, [op.input, op.alpha, op.beta].map(read));
                    rule.run(team, batch, states(&mut state.caches[op.state.0].lock()), output);
                }
                OpView::Rotate(op) => {
                    let [input, output] = buffers.floats([op.input, op.output]);
                    rows::rotate(
                        team,
                        op,
                        batch,
                        program.buffers()[op.input.0].width,
                        input,
                        output,
                    );
                }
                OpView::TopK(op) => {
                    let [input, output] = buffers.floats([op.input, op.output]);
                    top_k::run(team, op, program.buffers()[op.input.0].width, input, output);
                }
                OpView::SelectRows(SelectRows { input, output }) => {
                    let width = program.buffers()[input.0].width;
                    let [input, output] = buffers.floats([input, output]);
                    for (output, &token) in output.chunks_exact_mut(width).zip(batch.outputs()) {
                        output.copy_from_slice(&input[token as usize * width..][..width]);
                    }
                }
                OpView::SetRows(SetRows { source, target }) => {
                    let [from, to] = buffers.bytes([source, target]);
                    Conversion::new(program, source, target).scatter(
                        team,
                        from,
                        batch.row_indices(),
                        to,
                    );
                }
                OpView::Cpy(Cpy { source, target, qjl }) => {
                    let [from, to] = buffers.bytes([source, target]);
                    Conversion::new(program, source, target).copy(team, from, qjl, to);
                }
            }
        }
        Ok(())
    }

    fn scratch_bytes(&self) -> u64 {
        self.needs.bytes(self.workers.len())
    }
}
