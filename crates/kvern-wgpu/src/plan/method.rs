//! The kernels that can make a product, and the shape of each one's workgroups.

use kvern_formats::WeightType;

use super::handover::Handover;
use crate::fragments::Fragments;
use crate::shader::{Shader, THREADS, wgsl};
use crate::traits::Traits;
use crate::weights::RUN;

/// The threads that keep a large GPU's memory busy.
const BUSY_THREADS: usize = 1 << 16;
/// The threads of a matvec that has a run of rows in each workgroup, for each member of a team.
pub(super) const RUN_TEAMS: usize = RUN / 4;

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
    /// As [`Handover`] leaves them.
    Handed,
    Floats,
    Halves,
}

impl Method {
    /// An adapter's best method for many tokens.
    pub(super) fn for_many(traits: Traits) -> Self {
        traits.fragments.map_or(Self::Matmul, Self::Cooperative)
    }

    pub(super) fn form(self, ty: WeightType) -> Form {
        match self {
            Self::Matvec(_) if ty.dense().is_none() => Form::Handed,
            Self::Matvec(_) | Self::Matmul => Form::Floats,
            Self::Cooperative(_) => Form::Halves,
        }
    }

    /// The kernel for rows of this many runs, where it hands nothing over.
    pub(super) fn recipe(self, runs: usize) -> Recipe {
        match self {
            Self::Matvec(tokens) => {
                // Each row of each token ends with a thread of its own.
                let team = widest_team(runs).max(4 * tokens);
                matvec(tokens, team, THREADS, &Handover::NONE)
            }
            Self::Matmul => matmul(),
            Self::Cooperative(fragments) => cooperative(fragments),
        }
    }
}

/// The threads of a matvec that share four rows. A large team reads long stretches of each row.
fn widest_team(runs: usize) -> usize {
    runs.next_power_of_two().clamp(16, 64)
}

/// The team of a matvec that hands over. Its workgroups have a run of rows each, and the last of
/// them would run alone if they did not all fit on the device at once.
pub(super) fn handing_team(rows: usize, runs: usize) -> usize {
    let busy = 1 << (4 * BUSY_THREADS / rows).max(16).ilog2();
    widest_team(runs).min(busy)
}

/// A kernel for products, before it has any weights.
pub(super) struct Recipe {
    pub label: &'static str,
    pub shader: Shader,
    /// Those that each matrix gets. The first makes its sums.
    pub files: Vec<&'static str>,
    pub is_matvec: bool,
    /// Those of one workgroup.
    pub rows: usize,
    pub tokens: usize,
    /// The workgroup memory that is left for grids.
    pub spare_bytes: usize,
}

/// The file with which a matvec multiplies runs of this type.
pub(super) fn run_file(ty: WeightType, traits: Traits) -> &'static str {
    match ty.dense().is_none() && traits.has_half_matvec() {
        true => wgsl!("product/matvec_half_run"),
        false => wgsl!("product/matvec_run"),
    }
}

pub(super) fn matvec(tokens: usize, team: usize, threads: usize, handover: &Handover) -> Recipe {
    let sums = tokens + tokens.div_ceil(4);
    // As many as take 18 KiB of workgroup memory, or are a lone token's.
    let turn_sums = (1024 / threads).clamp(2, 5).min(sums);
    let own_bytes = 2 * threads * (9 * turn_sums + sums) + 8 * (RUN + 1) * tokens;
    let shader = Shader::new()
        .with_threads(threads)
        .count("TEAM", team)
        .count("TOKENS", tokens)
        .count("SUMS", sums)
        .count("TURN_SUMS", turn_sums)
        .count("TURNS", sums.div_ceil(turn_sums))
        .file(wgsl!("product/matvec"));
    Recipe {
        label: "matvec",
        shader: handover.shader(shader, RUN * tokens),
        is_matvec: true,
        files: vec![
            wgsl!("product/matvec_sums"),
            wgsl!("product/matvec_finish"),
            wgsl!("product/matvec_plain"),
        ],
        rows: 4 * threads / team,
        tokens,
        // More would leave room for too few workgroups.
        spare_bytes: ((32 << 10) - own_bytes).min(11 << 10),
    }
}

fn matmul() -> Recipe {
    let [rows, tokens] = [THREADS, 64];
    let shader = Shader::new().count("TILE_ROWS", rows).count("TILE_TOKENS", tokens);
    Recipe {
        label: "matmul",
        shader: shader.file(wgsl!("product/matmul")),
        files: vec![wgsl!("product/matmul_tile")],
        is_matvec: false,
        rows,
        tokens,
        spare_bytes: (32 << 10) - 4 * RUN * (rows + tokens),
    }
}

fn cooperative(fragments: Fragments) -> Recipe {
    let Fragments { side, subgroup_size, workgroup_bytes } = fragments;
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
    let own_bytes = 2 * 2 * tile * pitch + 4 * Fragments::SUBGROUPS * side * side;
    Recipe {
        label: "cooperative matmul",
        shader,
        files: vec![wgsl!("product/cooperative_tile")],
        is_matvec: false,
        rows: tile,
        tokens: tile,
        spare_bytes: workgroup_bytes - own_bytes,
    }
}
