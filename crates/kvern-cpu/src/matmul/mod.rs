//! The ops over weights: a norm, the rounding of activations, and products a tile at a time.
//!
//! A *tile* is `2 * LANES` rows of a matrix. One item of work multiplies it by a chunk of tokens.

#[cfg(target_arch = "x86_64")]
mod amx;
mod dense;
mod operands;
mod panel;
mod quantised;
mod runs;
mod sums;
mod unpack;

use std::ops::Range;

use fearless_simd::Fallback;
use kvern_formats::{Gating, Matrix, Norm, WeightType};
use kvern_ops::Batch;

pub use self::operands::{Linear, Tokens};
use self::operands::{PANEL_DEPTH, WeightTile};
use self::panel::RUN_VECTORS;
pub use self::runs::{ActivationRun, quantise};
use self::sums::{Output, apply_gating, scale_and_bias};
pub use self::unpack::RUN;
use crate::arena::{Arena, Disjoint, Needs};
#[cfg(target_arch = "x86_64")]
use crate::isa::Amx;
use crate::isa::{Extension, Isa, MAX_LANES, vectorized};
use crate::rows::norm_factor;
use crate::team::Team;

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

/// The input of a product, in the forms that its matrices take.
#[derive(Clone, Copy)]
pub struct Activations<'a> {
    tokens: usize,
    /// `[tokens, cols]`, after the norm. Without a norm it is empty until [`Self::over`].
    floats: &'a [f32],
    /// `[tokens, cols / RUN]`; empty when no matrix is quantised.
    runs: &'a [ActivationRun],
    extension: Extension,
    /// The tokens as bf16, where AMX takes them.
    #[cfg(target_arch = "x86_64")]
    for_amx: Option<amx::Rounded<'a>>,
}

/// Room for [`Activations`]. A form that is not wanted is empty.
pub struct ActivationBuffers<'a> {
    tokens: usize,
    cols: usize,
    has_runs: bool,
    floats: &'a mut [f32],
    runs: &'a mut [ActivationRun],
    #[cfg(target_arch = "x86_64")]
    for_amx: Option<(Amx, &'a mut [u32])>,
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
            tokens,
            cols,
            has_runs,
            floats: arena.take(if has_norm { tokens * cols } else { 0 }),
            runs: arena.take(if has_runs { tokens * cols / RUN } else { 0 }),
            #[cfg(target_arch = "x86_64")]
            for_amx: None,
        }
    }

    /// Adds room for the form that an extension's own product takes, if it has one.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables, reason = "only AMX has one"))]
    pub fn extended(self, arena: &mut Arena<'a>, extension: Extension) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Extension::Amx(amx) = extension
            && self.has_runs
            && self.tokens >= amx::BLOCK
        {
            let words = arena.take(amx::activation_words(self.tokens, self.cols));
            return Self { for_amx: Some((amx, words)), ..self };
        }
        self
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
pub fn needs(matrices: &[&Matrix], tokens: usize, has_norm: bool, extension: Extension) -> Needs {
    let row_bytes = matrices.iter().map(|matrix| matrix.row_bytes()).max().unwrap_or(0);
    let each_thread = Arena::measure(|arena| Workspace::new(arena, row_bytes));
    #[cfg(target_arch = "x86_64")]
    let each_thread = match extension {
        Extension::Amx(_) => {
            each_thread.max(Arena::measure(|arena| amx::Workspace::new(arena, tokens, row_bytes)))
        }
        _ => each_thread,
    };
    Needs {
        shared: Arena::measure(|arena| {
            ActivationBuffers::new(arena, tokens, has_norm, matrices.iter().copied())
                .extended(arena, extension)
        }),
        each_thread,
    }
}

impl<'a> Activations<'a> {
    /// Activations that are ready. A form that no matrix will ask for may be empty.
    pub fn new(
        tokens: usize,
        floats: &'a [f32],
        runs: &'a [ActivationRun],
        extension: Extension,
    ) -> Self {
        Self {
            tokens,
            floats,
            runs,
            extension,
            #[cfg(target_arch = "x86_64")]
            for_amx: None,
        }
    }

    /// Normalises and rounds the `[tokens, cols]` of `input`, as far as `buffers` have room.
    pub fn prepare<S: Isa>(
        team: &mut Team<'_, S>,
        buffers: ActivationBuffers<'a>,
        input: &[f32],
        norm: Option<&Norm>,
    ) -> Self {
        let simd = team.simd;
        let ActivationBuffers { tokens, cols, has_runs, .. } = buffers;
        let normalised_rows = Disjoint::new(buffers.floats);
        let run_rows = Disjoint::new(buffers.runs);
        #[cfg(target_arch = "x86_64")]
        let mut for_amx = buffers.for_amx;
        #[cfg(target_arch = "x86_64")]
        let amx_rows = for_amx.as_mut().map(|(amx, words)| (amx.simd(), Disjoint::new(words)));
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
                #[cfg(target_arch = "x86_64")]
                if let Some((simd, words)) = &amx_rows {
                    // SAFETY: each item takes its own token.
                    unsafe { amx::round_token(*simd, row, token, words) };
                }
            });
        });
        Self {
            #[cfg(target_arch = "x86_64")]
            for_amx: for_amx.map(|(amx, words)| amx::Rounded { amx, tokens, words }),
            ..Self::new(tokens, buffers.floats, buffers.runs, team.extension)
        }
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
        linear: Linear<'_>,
        tokens: Tokens<'_>,
        rows: &Range<usize>,
        workspace: &mut Workspace<'_>,
        which: usize,
    ) {
        let (matrix, width) = (linear.matrix, 2 * S::LANES);
        let has_few_tokens = tokens.len() <= Batch::FEW_TOKENS;
        let takes_any_rows = has_few_tokens && !is_quantised(matrix);
        let padded_rows = if takes_any_rows { rows.len() } else { width };
        let tile = WeightTile::padded(matrix, rows, padded_rows, workspace.ragged);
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
                kernel.multiply((simd, self.extension), tile, self.runs, tokens, panel, sums);
            }
        }
        scale_and_bias(simd, linear, rows, sums);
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
        apply_gating(simd, gating, &mut gates[..tokens.len() * 2 * S::LANES], ups);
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
        let rows = linear.matrix.rows();
        let output = Output { values: Disjoint::new(output), features: rows, accumulate };
        #[cfg(target_arch = "x86_64")]
        if let Some(rounded) = self.for_amx.filter(|_| is_quantised(linear.matrix)) {
            return rounded.project(team, linear, None, &output);
        }
        self.for_each_tile(team, rows, linear.matrix.row_bytes(), |workspace, tokens, features| {
            self.multiply(simd, linear, tokens, &features, workspace, 0);
            // SAFETY: each item has its own block of tokens and features.
            unsafe { output.write_tile(simd, workspace.sums[0], tokens, features) };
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
        let rows = gate.rows();
        let output = Output { values: Disjoint::new(output), features: rows, accumulate: false };
        let linears = [gate, up].map(Linear::unbiased);
        #[cfg(target_arch = "x86_64")]
        if let Some(rounded) = self.for_amx.filter(|_| is_quantised(gate) && is_quantised(up)) {
            return rounded.project(team, linears[0], Some((linears[1], gating)), &output);
        }
        let row_bytes = gate.row_bytes().max(up.row_bytes());
        self.for_each_tile(team, rows, row_bytes, |workspace, tokens, features| {
            self.multiply_gated(simd, linears, gating, tokens, &features, workspace);
            // SAFETY: each item has its own block of tokens and features.
            unsafe { output.write_tile(simd, workspace.sums[0], tokens, features) };
        });
    }
}
