//! The ops over weights: a norm, the rounding of activations, and products a tile at a time.
//!
//! A *tile* is `2 * LANES` rows of a matrix. One item of work multiplies it by a chunk of tokens.

mod dense;
mod operands;
mod quantised;
mod unpack;

use std::ops::Range;

use fearless_simd::Fallback;
use kvern_formats::{Gating, Matrix, Norm, WeightType};
use kvern_ops::Batch;

pub use self::operands::Tokens;
use self::operands::{PANEL_DEPTH, WeightTile};
use self::quantised::RUN_VECTORS;
pub use self::quantised::{ActivationRun, quantise};
pub use self::unpack::RUN;
use crate::activation::gated;
use crate::arena::{Arena, Disjoint, Needs};
use crate::isa::{Isa, MAX_LANES, vectorized};
use crate::rows::norm_factor;
use crate::team::Team;
use crate::vector::{load, prefetch_far, scale, splat, store};

/// The tokens whose activations stay in the second cache while the weights stream past.
pub const TOKEN_CHUNK: usize = 192;
const MAX_TILE: usize = 2 * MAX_LANES;

/// Whether there are kernels for weights of this type.
pub fn supports(ty: WeightType) -> bool {
    ty.dense().is_some() || quantised::kernel::<Fallback>(ty).is_some()
}

/// Whether a matrix takes activations that are rounded to bytes.
pub fn is_quantised(matrix: &Matrix) -> bool {
    matrix.ty().dense().is_none()
}

/// Cuts `len` tokens into equal chunks of whole register blocks, of at most [`TOKEN_CHUNK`].
pub fn chunk_len(len: usize) -> usize {
    len.div_ceil(len.div_ceil(TOKEN_CHUNK)).next_multiple_of(12)
}

/// A matrix, and what is added to its products.
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub matrix: &'a Matrix,
    /// `[rows]`
    pub bias: Option<&'a [f32]>,
}

impl<'a> Linear<'a> {
    pub fn unbiased(matrix: &'a Matrix) -> Self {
        Self { matrix, bias: None }
    }

    /// Fetches half a tile from `first_row` on. A product fetches the rows that follow its own, so
    /// this is for the first of a series.
    pub fn prefetch<S: Isa>(&self, simd: S, first_row: usize) {
        let stride = self.matrix.row_bytes();
        let start = self.matrix.data().as_ptr().wrapping_add(first_row * stride);
        prefetch_far(simd, start, S::LANES * stride);
    }
}

/// The input of a product, in the forms that its matrices take.
#[derive(Clone, Copy)]
pub struct Activations<'a> {
    tokens: usize,
    /// `[tokens, cols]`, after the norm. Without a norm it is empty until [`Self::over`].
    floats: &'a [f32],
    /// `[tokens, cols / RUN]`; empty when no matrix is quantised.
    runs: &'a [ActivationRun],
}

/// Room for [`Activations`]. A form that is not wanted is empty.
pub struct ActivationBuffers<'a> {
    cols: usize,
    floats: &'a mut [f32],
    runs: &'a mut [ActivationRun],
}

impl<'a> ActivationBuffers<'a> {
    /// Room for what [`Activations::prepare`] makes of `tokens` rows for these matrices.
    pub fn new<'m>(
        arena: &mut Arena<'a>,
        tokens: usize,
        has_norm: bool,
        matrices: impl IntoIterator<Item = &'m Matrix>,
    ) -> Self {
        let (cols, has_runs) = matrices
            .into_iter()
            .fold((0, false), |(_, any), matrix| (matrix.cols(), any || is_quantised(matrix)));
        Self {
            cols,
            floats: arena.take(if has_norm { tokens * cols } else { 0 }),
            runs: arena.take(if has_runs { tokens * cols / RUN } else { 0 }),
        }
    }
}

/// One thread's working memory.
pub struct Workspace<'a> {
    panel: &'a mut [u32],
    /// Two of `[TOKEN_CHUNK, tile]`, for a gated product.
    pub sums: [&'a mut [f32]; 2],
    /// A matrix's last rows, padded with zeros to a whole tile.
    ragged: &'a mut [u8],
}

impl<'a> Workspace<'a> {
    /// For matrices with rows of up to `row_bytes`.
    pub fn new(arena: &mut Arena<'a>, row_bytes: usize) -> Self {
        let panel_words =
            (PANEL_DEPTH / RUN * RUN_VECTORS).max(dense::DENSE_PANEL_DEPTH) * MAX_TILE;
        Self {
            panel: arena.take(panel_words),
            sums: [arena.take(TOKEN_CHUNK * MAX_TILE), arena.take(TOKEN_CHUNK * MAX_TILE)],
            ragged: arena.take(MAX_TILE * row_bytes),
        }
    }
}

/// The working memory of a product of `tokens` rows with these matrices.
pub fn needs(matrices: &[&Matrix], tokens: usize, has_norm: bool) -> Needs {
    let row_bytes = matrices.iter().map(|matrix| matrix.row_bytes()).max().unwrap_or(0);
    Needs {
        shared: Arena::measure(|arena| {
            ActivationBuffers::new(arena, tokens, has_norm, matrices.iter().copied())
        }),
        each_thread: Arena::measure(|arena| Workspace::new(arena, row_bytes)),
    }
}

impl<'a> Activations<'a> {
    /// Activations that are ready. A form that no matrix will ask for may be empty.
    pub fn new(tokens: usize, floats: &'a [f32], runs: &'a [ActivationRun]) -> Self {
        Self { tokens, floats, runs }
    }

    /// Normalises and rounds the `[tokens, cols]` of `input`, as far as `buffers` have room.
    pub fn prepare<S: Isa>(
        team: &mut Team<'_, S>,
        buffers: ActivationBuffers<'a>,
        input: &[f32],
        norm: Option<&Norm>,
    ) -> Self {
        let simd = team.simd;
        let cols = buffers.cols;
        let tokens = input.len() / cols;
        let has_runs = !buffers.runs.is_empty();
        let normalised_rows = Disjoint::new(buffers.floats);
        let run_rows = Disjoint::new(buffers.runs);
        team.for_each(tokens, |_, token| {
            vectorized!(simd, {
                let mut row = &input[token * cols..][..cols];
                if let Some(norm) = norm {
                    let factor = norm_factor(simd, norm, row);
                    // SAFETY: each item takes its own token's row.
                    let normalised = unsafe { normalised_rows.part(token * cols, cols) };
                    for ((normalised, value), weight) in
                        normalised.iter_mut().zip(row).zip(&*norm.weight)
                    {
                        *normalised = value * factor * weight;
                    }
                    row = normalised;
                }
                if has_runs {
                    // SAFETY: each item takes its own token's row.
                    quantise(simd, row, unsafe { run_rows.part(token * cols / RUN, cols / RUN) });
                }
            });
        });
        Self::new(tokens, buffers.floats, buffers.runs)
    }

    /// Lends the input again, which dense matrices read in place when there is no norm.
    pub fn over(self, input: &'a [f32]) -> Self {
        Self { floats: if self.floats.is_empty() { input } else { self.floats }, ..self }
    }

    /// Runs `finish(workspace, tokens, features)` for each chunk of tokens and tile of `features`.
    fn for_each_tile<S: Isa>(
        &self,
        team: &mut Team<'_, S>,
        features: usize,
        row_bytes: usize,
        finish: impl Fn(&mut Workspace<'_>, Tokens<'_>, Range<usize>) + Sync,
    ) {
        let width = 2 * S::LANES;
        let tiles = features.div_ceil(width);
        let chunk_len = chunk_len(self.tokens);
        team.for_each(self.tokens.div_ceil(chunk_len) * tiles, |worker, item| {
            let first = item / tiles * chunk_len;
            let feature = item % tiles * width;
            finish(
                &mut Workspace::new(&mut worker.arena(), row_bytes),
                Tokens::Consecutive { first, len: chunk_len.min(self.tokens - first) },
                feature..(feature + width).min(features),
            );
        });
    }

    /// Leaves `[tokens, 2 * LANES]` products with a tile of `rows` in `workspace.sums[which]`.
    pub fn multiply<S: Isa>(
        &self,
        simd: S,
        Linear { matrix, bias }: Linear<'_>,
        tokens: Tokens<'_>,
        rows: &Range<usize>,
        workspace: &mut Workspace<'_>,
        which: usize,
    ) {
        let width = 2 * S::LANES;
        let stride = matrix.row_bytes();
        let mut bytes = &matrix.data()[rows.start * stride..rows.end * stride];
        let has_few_tokens = tokens.len() <= Batch::FEW_TOKENS;
        let takes_any_rows = has_few_tokens && !is_quantised(matrix);
        if rows.len() < width && !takes_any_rows {
            let padded = &mut workspace.ragged[..width * stride];
            padded[..bytes.len()].copy_from_slice(bytes);
            padded[bytes.len()..].fill(0);
            bytes = padded;
        }
        let tile = WeightTile { bytes, stride };
        let panel = &mut *workspace.panel;
        let sums = &mut workspace.sums[which][..tokens.len() * width];
        sums.fill(0.0);
        match matrix.ty().dense() {
            Some(ty) if has_few_tokens => dense::matvec(simd, ty, tile, self.floats, tokens, sums),
            Some(ty) => {
                let panel = bytemuck::cast_slice_mut(panel);
                dense::matmul(simd, ty, tile, self.floats, tokens, panel, sums);
            }
            None => {
                let kernel = quantised::kernel(matrix.ty()).expect("the backend supports the type");
                kernel(simd, tile, self.runs, tokens, panel, sums);
            }
        }
        if matrix.scale() != 1.0 {
            vectorized!(simd, scale(simd, sums, matrix.scale()));
        }
        if let Some(bias) = bias {
            vectorized!(simd, {
                let bias = &bias[rows.clone()];
                for sums in sums.chunks_exact_mut(2 * S::LANES) {
                    sums.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
                }
            });
        }
    }

    /// As [`Self::multiply`], for `gating(gate · self, up · self)`, into `workspace.sums[0]`.
    pub fn multiply_gated<S: Isa>(
        &self,
        simd: S,
        [gate, up]: [Linear<'_>; 2],
        gating: Gating,
        tokens: Tokens<'_>,
        rows: &Range<usize>,
        workspace: &mut Workspace<'_>,
    ) {
        self.multiply(simd, gate, tokens, rows, workspace, 0);
        self.multiply(simd, up, tokens, rows, workspace, 1);
        let [gates, ups] = &mut workspace.sums;
        vectorized!(simd, {
            #[allow(clippy::redundant_locals, reason = "a copy is not read again after each store")]
            let gating = gating;
            let gates = gates[..tokens.len() * 2 * S::LANES].chunks_exact_mut(S::LANES);
            for (gates, ups) in gates.zip(ups.chunks_exact(S::LANES)) {
                store::<S>(gated(simd, gating, load(simd, gates), load(simd, ups)), gates);
            }
        });
    }

    /// `output = matrix · self + bias`, or `+=`.
    pub fn project<S: Isa>(
        &self,
        team: &mut Team<'_, S>,
        linear: Linear<'_>,
        output: &mut [f32],
        accumulate: bool,
    ) {
        let simd = team.simd;
        let output = Disjoint::new(output);
        let rows = linear.matrix.rows();
        self.for_each_tile(team, rows, linear.matrix.row_bytes(), |workspace, tokens, features| {
            self.multiply(simd, linear, tokens, &features, workspace, 0);
            // SAFETY: each item has its own block of tokens and features.
            unsafe { write_tile(simd, workspace, (&output, rows), tokens, features, accumulate) };
        });
    }

    /// `output = gating(gate · self, up · self)`.
    pub fn project_gated<S: Isa>(
        &self,
        team: &mut Team<'_, S>,
        [gate, up]: [&Matrix; 2],
        gating: Gating,
        output: &mut [f32],
    ) {
        let simd = team.simd;
        let output = Disjoint::new(output);
        let rows = gate.rows();
        let linears = [gate, up].map(Linear::unbiased);
        let row_bytes = gate.row_bytes().max(up.row_bytes());
        self.for_each_tile(team, rows, row_bytes, |workspace, tokens, features| {
            self.multiply_gated(simd, linears, gating, tokens, &features, workspace);
            // SAFETY: each item has its own block of tokens and features.
            unsafe { write_tile(simd, workspace, (&output, rows), tokens, features, false) };
        });
    }
}

/// Stores or adds `workspace.sums[0]` in an `output` whose rows have `stride` features.
///
/// # Safety
///
/// No other thread may be using these features of these tokens.
unsafe fn write_tile<S: Isa>(
    simd: S,
    workspace: &Workspace<'_>,
    (output, stride): (&Disjoint<'_, f32>, usize),
    tokens: Tokens<'_>,
    features: Range<usize>,
    accumulate: bool,
) {
    vectorized!(simd, {
        let sums = workspace.sums[0].chunks_exact(2 * S::LANES).take(tokens.len());
        for (index, sums) in sums.enumerate() {
            // SAFETY: that is what the caller promises.
            let output =
                unsafe { output.part(tokens.row(index) * stride + features.start, features.len()) };
            write(simd, output, sums, accumulate);
        }
    });
}

/// Stores or adds one token's part of a tile.
#[inline(always)]
fn write<S: Isa>(simd: S, output: &mut [f32], sums: &[f32], accumulate: bool) {
    if output.len() == 2 * S::LANES {
        for start in [0, S::LANES] {
            let held = if accumulate { load(simd, &output[start..]) } else { splat(simd, 0.0) };
            store::<S>(held + load(simd, &sums[start..]), &mut output[start..]);
        }
    } else {
        for (output, sum) in output.iter_mut().zip(sums) {
            *output = if accumulate { *output + sum } else { *sum };
        }
    }
}
