//! Storing keys and values.

use bytemuck::{Pod, Zeroable};
use kvern_formats::{CacheLayout, Encoding, MAX_HEAD_SIZE, RopePairing};
use kvern_ops::{Append, Attention, Program, Result};

use super::pages::{Cache, SIDES, has_dense_rotation};
use super::{Needs, Step};
use crate::constants::Constant;
use crate::kernel::Kernel;

const WARPS: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AppendParameters {
    cache: Cache,
    rows: [u64; 3],
    norms: [u64; 3],
    frequencies: u64,
    epsilons: [f32; 3],
    fills_spares_only: u32,
}

/// The turns, a head for each warp, and a whole row of a type with blocks, before and after any
/// dense rotation.
fn append_shared_bytes(layout: &CacheLayout) -> usize {
    let pages = SIDES.map(|side| layout.page(side));
    let with_blocks =
        pages.iter().filter(|page| matches!(page.ty().encoding(), Encoding::Blocks(_)));
    4 * (MAX_HEAD_SIZE * (1 + WARPS)
        + with_blocks
            .map(|page| page.columns() * (1 + usize::from(has_dense_rotation(page))))
            .max()
            .unwrap_or(0))
}

impl Needs {
    pub(super) fn add_append(&mut self, program: &Program, op: &Append) -> Result<()> {
        self.add_cache(program, &op.attention)?;
        self.add_floats(op.head_norms.iter().flatten().map(|norm| &norm.weight));
        self.constants.add(Constant::Frequencies(op.rope.clone()));
        let layout = program.layout(&op.attention);
        self.check_shared("rows of this width", append_shared_bytes(layout))?;
        self.add_sealing(program, op)
    }
}

impl Step<'_> {
    fn append_parameters(&self, attention: &Attention) -> Result<AppendParameters> {
        let rows = [attention.key, attention.value, attention.query].map(|id| self.buffer(id));
        Ok(AppendParameters { cache: self.cache(attention)?, rows, ..Zeroable::zeroed() })
    }

    fn append_kernel(&self, attention: &Attention, op: Option<&Append>) -> Kernel {
        let layout = self.program.layout(attention);
        let holds_matrix = SIDES.into_iter().any(|side| has_dense_rotation(layout.page(side)));
        self.cache_kernel("append", WARPS, attention)
            .with_blocks(if holds_matrix { 2 } else { 4 })
            .with("pairs", op.map_or(0, |op| op.rope.pairs()))
            .with(
                "has_adjacent_pairs",
                op.is_some_and(|op| op.rope.pairing() == RopePairing::Adjacent),
            )
            .with("has_norms", op.is_some_and(|op| op.head_norms.is_some()))
    }

    /// Puts the rows of the step's whole pages where attention reads them, as an append would.
    pub(super) fn fill_spare_slots(&mut self, attention: &Attention) -> Result<()> {
        let parameters =
            AppendParameters { fills_spares_only: 1, ..self.append_parameters(attention)? };
        self.push(self.append_kernel(attention, None).launch(
            [self.shape.tokens, 2, 1],
            append_shared_bytes(self.program.layout(attention)),
            parameters,
        ));
        Ok(())
    }

    pub(super) fn append(&mut self, op: &Append) -> Result<()> {
        let norms =
            op.head_norms.as_ref().map_or([None; 3], |[query, key]| [Some(key), None, Some(query)]);
        let parameters = AppendParameters {
            norms: norms.map(|norm| self.floats(norm.map(|norm| &norm.weight))),
            frequencies: self.constant(Constant::Frequencies(op.rope.clone())),
            epsilons: norms.map(|norm| norm.map_or(0.0, |norm| norm.epsilon)),
            ..self.append_parameters(&op.attention)?
        };
        let grid = [self.shape.tokens, 2 + op.attention.heads.div_ceil(WARPS), 1];
        let layout = self.program.layout(&op.attention);
        let (kernel, shared_bytes) =
            (self.append_kernel(&op.attention, Some(op)), append_shared_bytes(layout));
        self.push(kernel.launch(grid, shared_bytes, parameters));
        self.seal_whole_pages(op)
    }
}
