//! A mixture of experts, in three rounds of the thread pool: the router, gate and up, and down.
//!
//! A token's input is normalised and rounded once, and each of its experts reads it in place. An
//! *assignment* is a token with one of its experts, and has a row of hidden values. Work is cut by
//! the matrices' rows as well as by expert, so it is spread evenly whatever the router chooses.

mod offloaded;
mod routing;

use std::ops::Range;

use kvern_formats::{Gating, Matrix, MatrixStack, Mixture};
use kvern_ops::{ExpertChoice, Experts};

pub use self::offloaded::Offloaded;
use self::routing::{Assignments, Group, Routing};
use crate::arena::{Arena, Disjoint, Needs};
use crate::isa::{Extension, Isa, vectorized};
use crate::matmul::{
    ActivationBuffers, ActivationRun, Activations, Linear, RUN, TOKEN_CHUNK, Tokens, Workspace,
    is_quantised, quantise,
};
use crate::team::Team;
use crate::vector::add_multiple;

/// A longer step goes through in passes of this many tokens, which bounds the scratch.
const PASS_TOKENS: usize = 1024;
/// An item of the down product takes up to this many tiles, so that a group's hidden values are still
/// in the cache for all but the first.
const DOWN_TILES: usize = 8;
/// It leaves each thread this many items. A lone token's are few, because it is bound by memory,
/// which is read fastest in long stretches.
const PREFILL_DOWN_ITEMS: usize = 8;
const DECODE_DOWN_ITEMS: usize = 2;

/// One of the three matrices of each expert in a [`Bank`].
#[derive(Clone, Copy)]
struct Stack<'a> {
    matrices: &'a [Matrix],
    /// `[experts, rows]`
    bias: Option<&'a [f32]>,
}

impl<'a> Stack<'a> {
    fn routed(stack: &'a MatrixStack) -> Self {
        Self { matrices: stack.matrices(), bias: stack.bias().map(|bias| &**bias) }
    }

    fn shared(matrix: &'a Matrix) -> Self {
        Self { matrices: std::slice::from_ref(matrix), bias: None }
    }

    fn of(&self, group: &Group) -> Linear<'a> {
        let matrix = &self.matrices[group.expert];
        let rows = matrix.rows();
        Linear { matrix, bias: self.bias.map(|bias| &bias[group.expert * rows..][..rows]) }
    }
}

/// Experts of one shape with their tokens: the routed ones, or the shared one.
struct Bank<'a> {
    gate: Stack<'a>,
    up: Stack<'a>,
    down: Stack<'a>,
    hidden_size: usize,
    assignments: Assignments<'a>,
    /// `[assignments, hidden_size]`, in the one form that `down` takes.
    hidden: Hidden<'a>,
}

enum Hidden<'a> {
    Floats(Disjoint<'a, f32>),
    Runs(Disjoint<'a, ActivationRun>),
}

/// One thread's working memory.
struct ThreadScratch<'a> {
    workspace: Workspace<'a>,
    /// [`RUN`] hidden values for each token of a group.
    hidden: &'a mut [[f32; RUN]],
}

impl<'a> ThreadScratch<'a> {
    fn new(arena: &mut Arena<'a>, row_bytes: usize) -> Self {
        Self { workspace: Workspace::new(arena, row_bytes), hidden: arena.take(TOKEN_CHUNK) }
    }
}

impl<'a> Bank<'a> {
    fn new(arena: &mut Arena<'a>, [gate, up, down]: [Stack<'a>; 3], assignments: usize) -> Self {
        let hidden_size = down.matrices[0].cols();
        let values = assignments * hidden_size;
        let hidden = if is_quantised(&down.matrices[0]) {
            Hidden::Runs(Disjoint::new(arena.take(values / RUN)))
        } else {
            Hidden::Floats(Disjoint::new(arena.take(values)))
        };
        let assignments = Assignments::new(arena, assignments, gate.matrices.len());
        Self { gate, up, down, hidden_size, assignments, hidden }
    }

    /// An item of the gate and up products makes one run of hidden values for one group. It can
    /// then round them itself, which saves a round of the pool.
    fn gate_items(&self) -> usize {
        self.assignments.groups().len() * self.hidden_size.div_ceil(RUN)
    }

    /// Does one of the [`Self::gate_items`].
    ///
    /// # Safety
    ///
    /// No other thread may be doing this item, or reading the hidden values.
    unsafe fn gate_and_up<S: Isa>(
        &self,
        simd: S,
        input: &Activations<'_>,
        gating: Gating,
        item: usize,
        ThreadScratch { workspace, hidden }: &mut ThreadScratch<'_>,
    ) {
        let runs = self.hidden_size.div_ceil(RUN);
        let group = &self.assignments.groups()[item / runs];
        let run = item % runs;
        let features = run * RUN..((run + 1) * RUN).min(self.hidden_size);
        let tokens = Tokens::Listed(&self.assignments.tokens[group.assignments()]);
        let linears = [self.gate.of(group), self.up.of(group)];
        if run == 0 {
            linears.iter().for_each(|linear| linear.prefetch(simd, 0));
        }
        let hidden = &mut hidden[..group.len];
        for rows in tiles::<S>(&features) {
            input.multiply_gated(simd, linears, gating, tokens, &rows, workspace);
            for (values, sums) in
                hidden.iter_mut().zip(workspace.sums[0].chunks_exact(2 * S::LANES))
            {
                values[rows.start % RUN..][..2 * S::LANES].copy_from_slice(sums);
            }
        }
        vectorized!(simd, {
            for (assignment, values) in group.assignments().zip(&*hidden) {
                match &self.hidden {
                    Hidden::Floats(floats) => {
                        let start = assignment * self.hidden_size + features.start;
                        // SAFETY: only this item has these features of these assignments.
                        let floats = unsafe { floats.part(start, features.len()) };
                        floats.copy_from_slice(&values[..features.len()]);
                    }
                    Hidden::Runs(rounded) => {
                        // SAFETY: likewise.
                        quantise(simd, values, unsafe { rounded.part(assignment * runs + run, 1) });
                    }
                }
            }
        });
    }

    /// Adds some features of every expert's result to the `[tokens, width]` stream. The experts
    /// come in order, so a token's sum does not depend on the threads' timing.
    ///
    /// # Safety
    ///
    /// No other thread may be using these features of the stream, or writing the hidden values.
    unsafe fn add_down<S: Isa>(
        &self,
        (simd, extension): (S, Extension),
        features: &Range<usize>,
        stream: &Disjoint<'_, f32>,
        workspace: &mut Workspace<'_>,
    ) {
        let width = self.down.matrices[0].rows();
        let count = self.assignments.tokens.len();
        let values = count * self.hidden_size;
        // SAFETY: the caller rules out writers.
        let (floats, runs) = unsafe {
            match &self.hidden {
                Hidden::Floats(floats) => (floats.view(0, values), &[][..]),
                Hidden::Runs(runs) => (&[][..], runs.view(0, values / RUN)),
            }
        };
        let hidden = Activations::new(count, floats, runs, extension);
        for group in self.assignments.groups() {
            let own_rows = Tokens::Consecutive { first: group.first, len: group.len };
            let tokens = &self.assignments.tokens[group.assignments()];
            let weights = &self.assignments.weights[group.assignments()];
            self.down.of(group).prefetch(simd, features.start);
            for rows in tiles::<S>(features) {
                hidden.multiply(simd, self.down.of(group), own_rows, &rows, workspace, 0);
                vectorized!(simd, {
                    let results = workspace.sums[0].chunks_exact(2 * S::LANES);
                    for ((&token, &weight), result) in tokens.iter().zip(weights).zip(results) {
                        let start = token as usize * width + rows.start;
                        // SAFETY: the caller keeps other threads from these features.
                        let sums = unsafe { stream.part(start, rows.len()) };
                        if sums.len() == result.len() {
                            add_multiple(simd, sums, weight, result);
                        } else {
                            sums.iter_mut().zip(result).for_each(|(sum, x)| *sum += weight * x);
                        }
                    }
                });
            }
        }
    }
}

/// Cuts some rows of a matrix into tiles.
fn tiles<S: Isa>(rows: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(2 * S::LANES).map(|first| first..(first + 2 * S::LANES).min(rows.end))
}

/// The matrices that read a token's input, with one expert standing for all the routed ones.
fn input_matrices(mixture: &Mixture) -> impl Iterator<Item = &Matrix> {
    let routed = [&mixture.gate, &mixture.up].map(|stack| &stack.matrices()[0]);
    let shared = mixture.shared.iter();
    let shared =
        shared.flat_map(|shared| [&shared.gate, &shared.up].into_iter().chain(&shared.router));
    routed.into_iter().chain([&mixture.router.matrix]).chain(shared)
}

/// The size of the longest row of any matrix.
fn row_bytes(mixture: &Mixture) -> usize {
    let shared_down = mixture.shared.as_ref().map(|shared| &shared.down);
    let matrices = input_matrices(mixture).chain([&mixture.down.matrices()[0]]).chain(shared_down);
    matrices.map(Matrix::row_bytes).max().unwrap_or(0)
}

/// What the threads share during one pass.
struct Pass<'a> {
    input: ActivationBuffers<'a>,
    routing: Routing<'a>,
    routed: Bank<'a>,
    shared: Option<Bank<'a>>,
}

impl<'a> Pass<'a> {
    fn new(arena: &mut Arena<'a>, mixture: &'a Mixture, tokens: usize) -> Self {
        let stacks = [&mixture.gate, &mixture.up, &mixture.down].map(Stack::routed);
        Self {
            input: ActivationBuffers::new(arena, tokens, true, input_matrices(mixture)),
            routing: Routing::new(arena, mixture, tokens),
            routed: Bank::new(arena, stacks, tokens * mixture.router.used),
            shared: mixture.shared.as_ref().map(|shared| {
                Bank::new(
                    arena,
                    [&shared.gate, &shared.up, &shared.down].map(Stack::shared),
                    tokens,
                )
            }),
        }
    }

    /// With `choices`, only those experts count, and the shared one does not.
    fn run<S: Isa>(
        self,
        team: &mut Team<'_, S>,
        op: &Experts,
        source: Option<&[f32]>,
        choices: Option<&[ExpertChoice]>,
        stream: &mut [f32],
    ) {
        let Self { input, mut routing, mut routed, mut shared } = self;
        let (simd, extension) = (team.simd, team.extension);
        let mixture = &*op.mixture;
        let width = mixture.width();
        let row_bytes = row_bytes(mixture);

        let input = Activations::prepare(team, input, source.unwrap_or(stream), Some(&op.norm));
        if let Some(choices) = choices {
            routing.take(choices, mixture.router.used, &mut routed.assignments);
            shared = None;
        } else {
            routing.route(team, mixture, &input, &mut routed.assignments);
        }
        if let Some((bank, expert)) = shared.as_mut().zip(mixture.shared.as_ref()) {
            bank.assignments.share(team, expert.router.as_ref().map(Linear::unbiased), &input);
        }

        let routed_items = routed.gate_items();
        let shared_items = shared.as_ref().map_or(0, Bank::gate_items);
        team.for_each(routed_items + shared_items, |worker, item| {
            let (bank, item) = match &shared {
                Some(shared) if item >= routed_items => (shared, item - routed_items),
                _ => (&routed, item),
            };
            let mut scratch = ThreadScratch::new(&mut worker.arena(), row_bytes);
            // SAFETY: the pool runs each item once, and finishes them all before the down product.
            unsafe { bank.gate_and_up(simd, &input, mixture.gating, item, &mut scratch) };
        });

        let tile = 2 * S::LANES;
        let items_each = if stream.len() == width { DECODE_DOWN_ITEMS } else { PREFILL_DOWN_ITEMS };
        let item_tiles = width / tile / (items_each * team.threads());
        let item_features = tile * item_tiles.clamp(1, DOWN_TILES);
        let stream = Disjoint::new(stream);
        team.for_each(width.div_ceil(item_features), |worker, item| {
            let features = item * item_features..((item + 1) * item_features).min(width);
            let mut workspace = Workspace::new(&mut worker.arena(), row_bytes);
            for bank in [&routed].into_iter().chain(&shared) {
                // SAFETY: each item has its own features, and the hidden values are complete.
                unsafe { bank.add_down((simd, extension), &features, &stream, &mut workspace) };
            }
        });
    }
}

/// The working memory for a step of up to `tokens`.
pub fn needs(mixture: &Mixture, tokens: usize) -> Needs {
    Needs {
        shared: Arena::measure(|arena| Pass::new(arena, mixture, tokens.min(PASS_TOKENS))),
        each_thread: Arena::measure(|arena| ThreadScratch::new(arena, row_bytes(mixture))),
    }
}

/// Adds the mixture of the `[tokens, width]` of `source`, or else of `stream` itself, to `stream`.
pub fn run<S: Isa>(
    team: &mut Team<'_, S>,
    shared: &mut [u8],
    op: &Experts,
    source: Option<&[f32]>,
    stream: &mut [f32],
) {
    let width = op.mixture.width();
    let mut sources = source.into_iter().flat_map(|source| source.chunks(PASS_TOKENS * width));
    for stream in stream.chunks_mut(PASS_TOKENS * width) {
        let pass = Pass::new(&mut Arena::new(shared), &op.mixture, stream.len() / width);
        pass.run(team, op, sources.next(), None, stream);
    }
}
