//! The kernels that read and unpack each expert once for all of a few tokens. A token gets the same
//! bits from them as from those of `few.rs`.

use bytemuck::{Pod, Zeroable};

use super::ExpertsOp;
use super::few::{Down, Up, UpPasses, up_job};
use crate::driver::Traits;
use crate::kernel::{Kernel, Launch, WARP};
use crate::plan::product::matvec::{
    GROUP_TOKENS, MOST_TOKENS, ROUNDING_WARPS, Rings, TILE_SUMS_BYTES,
};

/// The tokens for each expert from which these kernels are quicker. With fewer, the time is that of
/// reading memory, and a second token's blocks find their expert in the L2 cache.
const LEAST_TAKERS: usize = 2;
/// On one multiprocessor. With more, their registers would spill.
const WARPS: usize = 16;
/// With fewer, too few tiles would be on their way.
const LEAST_WARPS: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ExpertsUpFew {
    up: Up,
    rounded: u64,
    tokens: u32,
    epsilon: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RoundHidden {
    down: Down,
    rounded: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ExpertsDownFew {
    down: Down,
    rounded: u64,
    tokens: u32,
    padding: u32,
}

pub(super) struct Together<'a> {
    op: &'a ExpertsOp<'a>,
    tokens: usize,
    traits: Traits,
    down_rings: Rings<'a>,
    /// The blocks of the down products on one multiprocessor, and the shared memory of each.
    sharing: usize,
    down_bytes: usize,
}

/// The size of the kernels' `Chosen`.
fn chosen_bytes(op: &ExpertsOp) -> usize {
    let experts = op.mixture.experts();
    8 * WARP * MOST_TOKENS + 16 + MOST_TOKENS * experts + 4 * experts.next_multiple_of(4)
}

impl<'a> Together<'a> {
    /// `None` if too few tokens share an expert, or if their down products do not fit shared memory.
    pub fn of(op: &'a ExpertsOp<'a>, tokens: usize, traits: Traits) -> Option<Self> {
        if tokens * op.used() < LEAST_TAKERS * op.mixture.experts() {
            return None;
        }
        let job = op.down_job();
        // The warps are compiled in, so steps of nearly the same size get the same.
        let products = tokens.next_multiple_of(GROUP_TOKENS) * job.column_tiles;
        let held_bytes = chosen_bytes(op) + products * TILE_SUMS_BYTES;
        // Two blocks share a multiprocessor where some would otherwise have to wait for one.
        let most_sharing =
            op.routed.down.source.row_tiles().div_ceil(traits.multiprocessors).min(2);
        (1..=most_sharing).rev().find_map(|sharing| {
            let room = traits.shared_room(sharing);
            let down_rings = Rings::new(job, room, [held_bytes, 0], WARPS / sharing);
            let least_warps = if sharing == 1 { LEAST_WARPS } else { WARPS / sharing };
            let down_bytes = down_rings.bytes + held_bytes;
            (down_rings.warps >= least_warps).then_some(Self {
                op,
                tokens,
                traits,
                down_rings,
                sharing,
                down_bytes,
            })
        })
    }

    /// `rounded` has the op's input.
    pub fn up(&self, passes: UpPasses, up: Up, rounded: u64) -> Launch {
        let Self { op, traits, .. } = *self;
        let (held_bytes, warp_bytes) = (chosen_bytes(op), MOST_TOKENS * TILE_SUMS_BYTES);
        let rings =
            Rings::new(up_job(passes), traits.shared_bytes, [held_bytes, warp_bytes], WARPS);
        let parameters =
            ExpertsUpFew { up, rounded, tokens: self.tokens as u32, epsilon: op.op.norm.epsilon };
        let kernel = op.with_up(rings.kernel("experts_up_few"), passes);
        let shared_bytes = rings.bytes + held_bytes + rings.warps * warp_bytes;
        kernel.launch([traits.multiprocessors, 1, 1], shared_bytes, parameters)
    }

    /// Rounds the hidden values into `rounded`, and multiplies them.
    pub fn down(&self, down: Down, rounded: u64) -> [Launch; 2] {
        let Self { op, tokens, .. } = *self;
        let column_tiles = op.down_job().column_tiles;
        let round = Kernel::new("round_hidden", ROUNDING_WARPS)
            .with("column_tiles", column_tiles)
            .with("has_norm", false);
        let round_grid = [column_tiles.div_ceil(ROUNDING_WARPS), tokens, 1];
        let multiply = self.down_rings.kernel("experts_down_few").with_blocks(self.sharing);
        [
            op.with_down(round).launch(round_grid, 0, RoundHidden { down, rounded }),
            op.with_down(multiply).launch(
                [op.routed.down.source.row_tiles(), 1, 1],
                self.down_bytes,
                ExpertsDownFew { down, rounded, tokens: tokens as u32, padding: 0 },
            ),
        ]
    }
}
