//! A gate and up product that writes the down product's panels itself: see `hidden_panels.cuh`.

use bytemuck::{Pod, Zeroable};
use kvern_ops::{GatedProject, Op, Project, Result};

use super::matmul::{self, Hidden, Panels, panel_bytes};
use super::{Finish, ProductOp};
use crate::constants::Constant;
use crate::kernel::Kernel;
use crate::plan::{Needs, Step};
use crate::source::Source;
use crate::tiles::TILE_COLUMNS;

const MEASURING_WARPS: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LongestRows {
    tiles: u64,
    grid: u64,
    lengths: u64,
    row_tiles: u32,
    column_tiles: u32,
}

/// The gate and up rows of an op that can write panels.
fn source_of(op: &GatedProject) -> Result<Option<Source>> {
    let fills_whole_tiles = op.gate.rows().is_multiple_of(TILE_COLUMNS);
    if !op.is_transient || !fills_whole_tiles {
        return Ok(None);
    }
    let mut passes = ProductOp::gated(op)?.passes.into_iter().map(|(pass, _)| pass);
    Ok(passes.find(|pass| pass.finish == Finish::GatePairs).map(|pass| pass.source))
}

pub(in crate::plan) struct FeedForward<'a> {
    gated: &'a GatedProject,
    down: &'a Project,
}

impl<'a> FeedForward<'a> {
    pub const OPS: usize = 2;

    /// If `ops` start with a gated product, and one that takes its result as it is.
    pub fn find(ops: &'a [Op]) -> Option<Self> {
        let [Op::GatedProject(gated), Op::Project(down), ..] = ops else { return None };
        (down.input == gated.output && down.norm.is_none()).then_some(Self { gated, down })
    }
}

impl Needs {
    pub(in crate::plan) fn add_longest_rows(&mut self, op: &GatedProject) -> Result<()> {
        if let Some(source) = source_of(op)? {
            self.constants.add(Constant::LongestRows(source.id()));
        }
        Ok(())
    }
}

impl Step<'_> {
    /// Fills in the constant that [`Needs::add_longest_rows`] made room for.
    pub(in crate::plan) fn measure_rows(&mut self, op: &GatedProject) -> Result<()> {
        let Some(source) = source_of(op)? else { return Ok(()) };
        let parameters = LongestRows {
            tiles: self.tiles(&source),
            grid: self.grid(&source),
            lengths: self.constant(Constant::LongestRows(source.id())),
            row_tiles: source.row_tiles() as u32,
            column_tiles: source.column_tiles() as u32,
        };
        let format = source.format.with_grid_at(0, 0);
        let kernel = format.specialise(Kernel::new("longest_rows", MEASURING_WARPS), "first_");
        let grid = [source.row_tiles().div_ceil(MEASURING_WARPS), 1, 1];
        self.push(kernel.launch(grid, format.shared_bytes(), parameters));
        Ok(())
    }

    /// Plans both ops, or returns `false` if this step must take them one by one.
    pub(in crate::plan) fn feed_forward(&mut self, ops: &FeedForward) -> Result<bool> {
        let Some(source) = source_of(ops.gated)? else { return Ok(false) };
        let gated = self.operands(ProductOp::gated(ops.gated)?);
        let down = self.operands(ProductOp::plain(ops.down)?);
        if gated.tokens == 0 || self.fits_matvec(&gated) || self.fits_matvec(&down) {
            return Ok(false);
        }
        // The panels and their scales take the place of the f32.
        let shape = self.panels_for(&down, [down.input, 0]);
        let bytes = panel_bytes(shape.tokens.next_multiple_of(shape.tile_tokens), shape.cols);
        if bytes + 4 * shape.tokens > self.program.buffer(ops.gated.output)?.bytes {
            return Ok(false);
        }
        let hidden = Hidden {
            panels: Panels { scales: down.input + bytes as u64, ..shape },
            longest_rows: self.constant(Constant::LongestRows(source.id())),
        };

        let [values, scales, partial_sums] =
            self.work(matmul::work(self.traits, gated.tokens, gated.cols()));
        let panels = self.panels_for(&gated, [values, scales]);
        self.fill_panels(gated.input, gated.norm, panels, 0, Some(hidden));
        self.multiply_panels(&gated, panels, partial_sums, Some(hidden));
        self.multiply_panels(&down, hidden.panels, partial_sums, None);
        Ok(true)
    }
}
