//! The kernels that can make a product, and the shape of each one's workgroups.

use super::handover::Handover;
use super::operand::Operand;
use crate::fragments::Fragments;
use crate::shader::{Shader, THREADS, wgsl};
use crate::weights::RUN;

/// The threads that keep a large GPU's memory busy.
const BUSY_THREADS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// For this many tokens at a time.
    Matvec(usize),
    Matmul,
    Cooperative(Fragments),
}

/// How activations are laid out for a method.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Bytes,
    Floats,
    Halves,
}

impl Method {
    pub(super) fn form(self, operand: &Operand) -> Form {
        match self {
            Self::Matvec(_) if !operand.is_dense() => Form::Bytes,
            Self::Matvec(_) | Self::Matmul => Form::Floats,
            Self::Cooperative(_) => Form::Halves,
        }
    }
}

/// The threads of a matvec that share four rows. A large team reads long stretches of each row.
fn widest_team(operand: &Operand) -> usize {
    operand.runs().next_power_of_two().clamp(16, 64)
}

/// The team of a matvec that hands over. Its workgroups have a run of rows each, and the last of
/// them would run alone if they did not all fit on the device at once.
pub(super) fn handing_team(operand: &Operand) -> usize {
    let busy = 1 << (4 * BUSY_THREADS / operand.matrix_rows).max(16).ilog2();
    widest_team(operand).min(busy)
}

/// A method's shared source, the files that each matrix gets, and a workgroup's rows and tokens.
pub(super) type Recipe = (Shader, Vec<&'static str>, [usize; 2]);

pub(super) fn matvec(tokens: usize, operand: &Operand, handover: &Handover) -> Recipe {
    let (team, threads) = match handover.scratch {
        Some(_) => (handing_team(operand), RUN / 4 * handing_team(operand)),
        None => (widest_team(operand), THREADS),
    };
    let shader = Shader::new()
        .with_threads(threads)
        .count("TEAM", team)
        .count("TOKENS", tokens)
        .count("SUMS", tokens + 1)
        .file(wgsl!("product/matvec"));
    let files = vec![
        wgsl!("product/matvec_sums"),
        wgsl!("product/matvec_finish"),
        wgsl!("product/matvec_plain"),
    ];
    (handover.shader(shader, RUN), files, [4 * threads / team, tokens])
}

pub(super) fn matmul() -> Recipe {
    let [rows, tokens] = [THREADS, 64];
    let shader = Shader::new().count("TILE_ROWS", rows).count("TILE_TOKENS", tokens);
    (shader.file(wgsl!("product/matmul")), vec![wgsl!("product/matmul_tile")], [rows, tokens])
}

pub(super) fn cooperative(fragments: Fragments) -> Recipe {
    let Fragments { side, subgroup_size, .. } = fragments;
    // A tile is 8 x 8 fragments, and each of its subgroups has 4 x 2 of them.
    let (tile, pitch) = (8 * side, 2 * RUN + Fragments::PADDING);
    let threads = Fragments::SUBGROUPS * subgroup_size;
    let shader = fragments.shader(Shader::new(), Fragments::SUBGROUPS);
    let shader = fragments.cells(shader, "weight", "f16", tile * pitch);
    let shader = (fragments.cells(shader, "input", "f16", tile * pitch))
        .count("TILE_ROWS", tile)
        .count("TILE_TOKENS", tile)
        .count("PITCH", pitch)
        .count("ROW_FRAGMENTS", 4)
        .count("TOKEN_FRAGMENTS", 2)
        .count("DEPTH_FRAGMENTS", 2 * RUN / side)
        .count("WEIGHT_LOADS", (2 * tile).div_ceil(threads))
        .count("INPUT_LOADS", 8 * tile / threads)
        .count("LANE_SUMS", side * side / subgroup_size)
        .file(wgsl!("product/cooperative"));
    (shader, vec![wgsl!("product/cooperative_tile")], [tile; 2])
}
