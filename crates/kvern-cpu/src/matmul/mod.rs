//! The ops over weights: a norm, the rounding of activations, and products a tile at a time.
//!
//! A *tile* is `2 * LANES` rows of a matrix. One item of work multiplies it by a chunk of tokens.

mod dense;
mod quantised;
mod unpack;

use std::ops::Range;

use kvern_formats::{Matrix, Norm, WeightType};
use kvern_ops::{GatedProject, Target};

use self::quantised::{ActivationRun, RUN_VECTORS, quantise};
use self::unpack::{
    Iq4Nl, Iq4Xs, KQuant, Q2K, Q3K, Q4_0, Q4_1, Q5_0, Q5_1, Q6K, Q8_0, RUN, Unpack,
};
use crate::activation::activate;
use crate::arena::{Arena, Disjoint};
use crate::isa::{Isa, MAX_LANES, vectorized};
use crate::rows::norm_factor;
use crate::step::Needs;
use crate::team::Team;
use crate::vector::{load, splat, store};

/// The columns of a tile that are unpacked at once: what fits the nearest cache.
const PANEL_DEPTH: usize = 512;
/// The tokens whose activations stay in the second cache while the weights stream past.
const TOKEN_CHUNK: usize = 192;
const MAX_TILE: usize = 2 * MAX_LANES;

/// `2 * LANES` whole rows.
#[derive(Clone, Copy)]
struct WeightTile<'a> {
    bytes: &'a [u8],
    stride: usize,
}

/// The input of a product, in the forms that its matrices take.
#[derive(Clone, Copy)]
pub struct Activations<'a> {
    tokens: usize,
    cols: usize,
    /// `[tokens, cols]`, after the norm. Without a norm it is empty until [`Self::over`].
    floats: &'a [f32],
    /// `[tokens, cols / RUN]`; empty when no matrix is quantised.
    runs: &'a [ActivationRun],
}

/// One thread's working memory.
struct Workspace<'a> {
    panel: &'a mut [u32],
    /// Two of `[TOKEN_CHUNK, tile]`, for a gated product.
    sums: [&'a mut [f32]; 2],
    /// A matrix's last rows, padded with zeros to a whole tile.
    ragged: &'a mut [u8],
}

impl<'a> Workspace<'a> {
    fn new(arena: &mut Arena<'a>, row_bytes: usize) -> Self {
        let panel_words =
            (PANEL_DEPTH / RUN * RUN_VECTORS).max(dense::DENSE_PANEL_DEPTH) * MAX_TILE;
        Self {
            panel: arena.take(panel_words),
            sums: [arena.take(TOKEN_CHUNK * MAX_TILE), arena.take(TOKEN_CHUNK * MAX_TILE)],
            ragged: arena.take(MAX_TILE * row_bytes),
        }
    }
}

fn carve_activations<'a>(
    arena: &mut Arena<'a>,
    values: usize,
    has_norm: bool,
    is_quantised: bool,
) -> (&'a mut [f32], &'a mut [ActivationRun]) {
    (
        arena.take(if has_norm { values } else { 0 }),
        arena.take(if is_quantised { values / RUN } else { 0 }),
    )
}

/// The working memory of a product of `tokens` rows with these matrices.
pub fn needs(matrices: &[&Matrix], tokens: usize, has_norm: bool) -> Needs {
    let is_quantised = matrices.iter().any(|matrix| matrix.ty().dense().is_none());
    let row_bytes = matrices.iter().map(|matrix| matrix.row_bytes()).max().unwrap_or(0);
    Needs {
        shared: Arena::measure(|arena| {
            carve_activations(arena, tokens * matrices[0].cols(), has_norm, is_quantised)
        }),
        each_thread: Arena::measure(|arena| Workspace::new(arena, row_bytes)),
    }
}

impl<'a> Activations<'a> {
    /// Normalises and rounds `input`, as far as `matrices` need it.
    pub fn prepare<'m, S: Isa>(
        team: &mut Team<'_, S>,
        shared: &'a mut [u8],
        input: &[f32],
        norm: Option<&Norm>,
        matrices: impl IntoIterator<Item = &'m Matrix>,
    ) -> Self {
        let (cols, is_quantised) = matrices
            .into_iter()
            .fold((1, false), |(_, any), m| (m.cols(), any || m.ty().dense().is_none()));
        let (simd, tokens) = (team.simd, input.len() / cols);
        let (normalised, runs) =
            carve_activations(&mut Arena::new(shared), input.len(), norm.is_some(), is_quantised);
        let (normalised_rows, run_rows) = (Disjoint::new(normalised), Disjoint::new(runs));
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
                if is_quantised {
                    // SAFETY: each item takes its own token's row.
                    quantise(simd, row, unsafe { run_rows.part(token * cols / RUN, cols / RUN) });
                }
            });
        });
        Self { tokens, cols, floats: normalised, runs }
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
        finish: impl Fn(&mut Workspace<'_>, Range<usize>, Range<usize>) + Sync,
    ) {
        let width = 2 * S::LANES;
        let (tiles, chunks) = (features.div_ceil(width), self.tokens.div_ceil(TOKEN_CHUNK));
        // Equal chunks of whole register blocks.
        let chunk_tokens = self.tokens.div_ceil(chunks).next_multiple_of(12);
        team.for_each(chunks * tiles, |worker, item| {
            let (token, feature) = (item / tiles * chunk_tokens, item % tiles * width);
            let tokens = token.min(self.tokens)..(token + chunk_tokens).min(self.tokens);
            if !tokens.is_empty() {
                finish(
                    &mut Workspace::new(&mut worker.arena(), row_bytes),
                    tokens,
                    feature..(feature + width).min(features),
                );
            }
        });
    }

    /// Leaves `[tokens, 2 * LANES]` products in `workspace.sums[which]`.
    fn multiply<S: Isa>(
        &self,
        simd: S,
        matrix: &Matrix,
        tokens: &Range<usize>,
        rows: &Range<usize>,
        workspace: &mut Workspace<'_>,
        which: usize,
    ) {
        let (width, stride) = (2 * S::LANES, matrix.row_bytes());
        let mut bytes = &matrix.data()[rows.start * stride..rows.end * stride];
        if rows.len() < width {
            let padded = &mut workspace.ragged[..width * stride];
            padded[..bytes.len()].copy_from_slice(bytes);
            padded[bytes.len()..].fill(0);
            bytes = padded;
        }
        let tile = WeightTile { bytes, stride };
        let (panel, sums) =
            (&mut *workspace.panel, &mut workspace.sums[which][..tokens.len() * width]);
        sums.fill(0.0);
        let values = tokens.start * self.cols..tokens.end * self.cols;
        let kernel = match (matrix.ty(), matrix.ty().dense()) {
            (_, Some(ty)) if tokens.len() == 1 => {
                return dense::matvec(simd, ty, tile, &self.floats[values], sums);
            }
            (_, Some(ty)) => {
                return dense::matmul(
                    simd,
                    ty,
                    tile,
                    &self.floats[values],
                    bytemuck::cast_slice_mut(panel),
                    sums,
                );
            }
            (WeightType::Q8_0, _) => multiply_quantised::<S, Q8_0>,
            (WeightType::Q4_0, _) => multiply_quantised::<S, Q4_0>,
            (WeightType::Q4_1, _) => multiply_quantised::<S, Q4_1>,
            (WeightType::Q5_0, _) => multiply_quantised::<S, Q5_0>,
            (WeightType::Q5_1, _) => multiply_quantised::<S, Q5_1>,
            (WeightType::Q4K, _) => multiply_quantised::<S, KQuant<false>>,
            (WeightType::Q5K, _) => multiply_quantised::<S, KQuant<true>>,
            (WeightType::Q6K, _) => multiply_quantised::<S, Q6K>,
            (WeightType::Q2K, _) => multiply_quantised::<S, Q2K>,
            (WeightType::Q3K, _) => multiply_quantised::<S, Q3K>,
            (WeightType::Iq4Nl, _) => multiply_quantised::<S, Iq4Nl>,
            (WeightType::Iq4Xs, _) => multiply_quantised::<S, Iq4Xs>,
            (other, _) => unreachable!("{other} has no unpack routine"),
        };
        kernel(simd, tile, &self.runs[values.start / RUN..values.end / RUN], panel, sums);
    }

    /// `output = matrix · self + bias`, or `+=`.
    pub fn project<S: Isa>(
        &self,
        team: &mut Team<'_, S>,
        Target { matrix, bias, .. }: &Target,
        output: &mut [f32],
        accumulate: bool,
    ) {
        let (simd, output) = (team.simd, Disjoint::new(output));
        self.for_each_tile(
            team,
            matrix.rows(),
            matrix.row_bytes(),
            |workspace, tokens, features| {
                self.multiply(simd, matrix, &tokens, &features, workspace, 0);
                vectorized!(simd, {
                    for (token, sums) in
                        tokens.zip(workspace.sums[0].chunks_exact_mut(2 * S::LANES))
                    {
                        if let Some(bias) = bias {
                            sums.iter_mut()
                                .zip(&bias[features.clone()])
                                .for_each(|(sum, bias)| *sum += bias);
                        }
                        // SAFETY: each item has its own block of tokens and features.
                        write(
                            simd,
                            unsafe {
                                output.part(token * matrix.rows() + features.start, features.len())
                            },
                            sums,
                            accumulate,
                        );
                    }
                });
            },
        );
    }

    /// `output = activation(gate · self) * (up · self)`.
    pub fn project_gated<S: Isa>(
        &self,
        team: &mut Team<'_, S>,
        GatedProject { gate, up, activation, .. }: &GatedProject,
        output: &mut [f32],
    ) {
        let (simd, output) = (team.simd, Disjoint::new(output));
        self.for_each_tile(
            team,
            gate.rows(),
            gate.row_bytes().max(up.row_bytes()),
            |workspace, tokens, features| {
                self.multiply(simd, gate, &tokens, &features, workspace, 0);
                self.multiply(simd, up, &tokens, &features, workspace, 1);
                let [gates, ups] = &mut workspace.sums;
                vectorized!(simd, {
                    let rows =
                        gates.chunks_exact_mut(2 * S::LANES).zip(ups.chunks_exact(2 * S::LANES));
                    for (token, (gates, ups)) in tokens.zip(rows) {
                        for start in [0, S::LANES] {
                            let gate = activate(simd, *activation, load(simd, &gates[start..]));
                            store::<S>(gate * load(simd, &ups[start..]), &mut gates[start..]);
                        }
                        // SAFETY: each item has its own block of tokens and features.
                        write(
                            simd,
                            unsafe {
                                output.part(token * gate.rows() + features.start, features.len())
                            },
                            gates,
                            false,
                        );
                    }
                });
            },
        );
    }
}

fn multiply_quantised<S: Isa, U: Unpack>(
    simd: S,
    tile: WeightTile<'_>,
    runs: &[ActivationRun],
    panel: &mut [u32],
    sums: &mut [f32],
) {
    if sums.len() == 2 * S::LANES {
        quantised::matvec::<S, U>(simd, tile, runs, sums);
    } else {
        quantised::matmul::<S, U>(simd, tile, runs, panel, sums);
    }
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
