//! Cache types and layouts as the kernels of `kernels/cache` take them: shapes as constants, and
//! addresses and tables as parameters.

use bytemuck::{Pod, Zeroable};
use kvern_formats::{
    CacheType, DenseType, Encoding, HOUSEHOLDER_SIZE, PageLayout, Rotation, STRIP_COLUMNS,
    ScaleRule, Side, qjl_signs,
};
use kvern_ops::{Attention, PagePool, Program, Region, Result};

use super::{MOST_BLOCKS, Needs, Step, limit};
use crate::constants::Constant;
use crate::header::shared_enum;
use crate::kernel::{Kernel, Launch};
use crate::tables::{NONE, Table, most_whole_pages};

pub(super) const SIDES: [Side; 2] = [Side::Key, Side::Value];

shared_enum! {
    /// The kinds of [`Encoding`].
    Family {
        Dense,
        Blocks,
        Sealed,
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Pages {
    start: u64,
    dense_rotation: u64,
    negated: [u32; 16],
    levels: [f32; 16],
    cuts: [f32; 16],
    qjl_negated: [u32; 4],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Cache {
    pub sides: [Pages; 2],
    slots: u64,
    pub spare_slots: u64,
    segments: u64,
    token_segments: u64,
    page_tables: u64,
    pool: u32,
    window: u32,
}

/// The cuts between a type's levels. There are none at six bits or more.
fn cuts(ty: CacheType) -> Vec<f32> {
    match ty.encoding() {
        Encoding::Dense(_) => Vec::new(),
        Encoding::Blocks(format) => format.cuts.to_vec(),
        Encoding::Sealed(format) => format.cuts().collect(),
    }
}

pub(super) fn has_dense_rotation(page: &PageLayout) -> bool {
    page.rotation() == Rotation::Householder
}

/// The strips of the widest window that a head's values are spread over.
pub(super) fn strips(page: &PageLayout) -> usize {
    page.widest_window().div_ceil(STRIP_COLUMNS)
}

impl Kernel {
    /// Gives the values of `OF_SIDE`.
    pub(super) fn with_side(self, side: Side, constants: &[(&'static str, usize)]) -> Self {
        let prefix = if side == Side::Key { "key_" } else { "value_" };
        constants
            .iter()
            .fold(self, |kernel, (name, value)| kernel.with_prefixed(prefix, name, *value))
    }

    /// Gives a side its type and layout. Its f16 rows lie `slot_offset` bytes into a slot.
    pub(super) fn with_pages(
        self,
        side: Side,
        page: &PageLayout,
        rotation: Rotation,
        slot_offset: usize,
    ) -> Self {
        let ty = page.ty();
        let (family, block_values, rule, gain) = match ty.encoding() {
            Encoding::Dense(_) => (Family::Dense, 1, ScaleRule::AbsMax, 1.0),
            Encoding::Blocks(format) => (Family::Blocks, format.values, format.rule, format.gain),
            Encoding::Sealed(format) => (Family::Sealed, 1, ScaleRule::AbsMax, format.step),
        };
        let bits = |value: f32| value.to_bits() as usize;
        let constants = [
            ("family", family as usize),
            ("bits", ty.bits()),
            ("is_bfloat", (ty.encoding() == Encoding::Dense(DenseType::BF16)).into()),
            ("rotation_block", rotation.block()),
            ("has_dense_rotation", (rotation == Rotation::Householder).into()),
            ("staged_offset", 0),
            ("normaliser", bits(rotation.normaliser())),
            ("block_bits", block_values.ilog2() as usize),
            ("rule", rule as usize),
            ("gain", bits(gain)),
            ("peak", bits(ty.encoding().largest_level().log2().ceil().exp2())),
            ("cut_count", cuts(ty).len()),
            ("page_bytes", page.page_bytes()),
            ("stride", page.stride()),
            ("columns", page.columns()),
            ("strips", strips(page)),
            ("window_step", rotation.block().max(STRIP_COLUMNS)),
            ("scales_offset", page.scales_offset(0)),
            ("residuals_offset", page.residuals_offset(0)),
            ("means_offset", page.mean_offset(0)),
            ("units_offset", page.unit_offset(0)),
            ("slot_offset", slot_offset),
        ];
        self.with_side(side, &constants)
    }
}

impl Needs {
    pub(super) fn add_rotation(&mut self, rotation: Rotation) {
        if rotation == Rotation::Householder {
            self.constants.add(Constant::Householder);
        }
    }

    /// What an append and its attention both need.
    pub(super) fn add_cache(&mut self, program: &Program, attention: &Attention) -> Result<()> {
        let layout = program.layout(attention);
        limit("heads", attention.heads + 2 * layout.kv_heads(), MOST_BLOCKS / 8)?;
        SIDES.into_iter().for_each(|side| self.add_rotation(layout.page(side).rotation()));
        self.spare_bytes = self.spare_bytes.max(most_whole_pages(program) * layout.slot_bytes());
        Ok(())
    }
}

impl Step<'_> {
    /// A kernel with the constants of a layer's cache.
    pub(super) fn cache_kernel(
        &self,
        module: &'static str,
        warps: usize,
        attention: &Attention,
    ) -> Kernel {
        let layout = self.program.layout(attention);
        let kernel = Kernel::new(module, warps)
            .with("slot_bytes", layout.slot_bytes())
            .with("queries_offset", layout.query_offset(0, 0))
            .with("head_size", layout.head_size())
            .with("kv_heads", layout.kv_heads())
            .with("group", attention.heads / layout.kv_heads());
        SIDES.into_iter().fold(kernel, |kernel, side| {
            kernel.with_pages(
                side,
                layout.page(side),
                layout.page(side).rotation(),
                layout.sinks_offset(side, 0),
            )
        })
    }

    /// Adds shared memory for a side's dense rotation, if it has one and there is room.
    pub(super) fn stage_rotation(
        &self,
        mut launch: Launch,
        side: Side,
        attention: &Attention,
    ) -> Launch {
        let offset = launch.shared_bytes.next_multiple_of(16);
        let end = offset + 4 * HOUSEHOLDER_SIZE.pow(2);
        if has_dense_rotation(self.program.layout(attention).page(side))
            && end <= self.traits.shared_bytes
        {
            launch.kernel = launch.kernel.with_side(side, &[("staged_offset", offset)]);
            launch.shared_bytes = end;
        }
        launch
    }

    pub(super) fn pages(&self, ty: CacheType, rotation: Rotation, start: u64) -> Pages {
        let mut pages = Pages { start, ..Zeroable::zeroed() };
        match rotation {
            Rotation::Identity => {}
            Rotation::Hadamard { negated, .. } => pages.negated = negated,
            Rotation::Householder => pages.dense_rotation = self.constant(Constant::Householder),
        }
        let (levels, cuts) = (ty.encoding().levels(), cuts(ty));
        pages.levels[..levels.len()].copy_from_slice(&levels);
        pages.cuts[..cuts.len()].copy_from_slice(&cuts);
        for (index, sign) in qjl_signs().into_iter().enumerate() {
            pages.qjl_negated[index / 32] |= u32::from(sign < 0.0) << (index % 32);
        }
        pages
    }

    pub(super) fn cache(&self, attention: &Attention) -> Result<Cache> {
        let (layout, window) = (self.program.layout(attention), self.program.window(attention));
        let memory = self.memory.cache(attention.cache)?;
        let pages = |page: &PageLayout, region| {
            self.pages(page.ty(), page.rotation(), memory.address(region))
        };
        Ok(Cache {
            sides: [
                pages(layout.page(Side::Key), Region::Keys),
                pages(layout.page(Side::Value), Region::Values),
            ],
            slots: memory.address(Region::Slots),
            spare_slots: self.memory.spare_slots.address(),
            segments: self.table(Table::Segments),
            token_segments: self.table(Table::TokenSegments),
            page_tables: self.table(Table::Pages),
            pool: PagePool::of(window) as u32,
            window: window.and_then(|window| u32::try_from(window).ok()).unwrap_or(NONE),
        })
    }
}
