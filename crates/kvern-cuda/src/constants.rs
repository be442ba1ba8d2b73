//! The small arrays that ops bring with them, gathered into one upload.

use std::f64::consts::TAU;
use std::sync::Arc;

use kvern_formats::{
    HOUSEHOLDER_SIZE, MetricTables, PageLayout, Rope, WeightType, householder_both_ways,
};

use crate::source::SourceId;
use crate::tiles::grid_codes;

#[derive(Debug, Clone)]
pub(crate) enum Constant {
    /// A norm's weights, a bias or the like.
    Floats(Arc<[f32]>),
    /// Each pair's whole turns for a position, as f64.
    Frequencies(Rope),
    /// [`MetricTables::to_last_row`], and then [`MetricTables::products`].
    Metric(PageLayout, Rope),
    /// TurboQuant's dense rotation: its transpose, and then itself.
    Householder,
    /// A weight type's grid, which most lack.
    Grid(WeightType),
    /// The lengths of a source's longest gate row and up row. They start at 0, and the card finds them.
    LongestRows(SourceId),
}

impl Constant {
    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Floats(a), Self::Floats(b)) => Arc::ptr_eq(a, b),
            (Self::Frequencies(a), Self::Frequencies(b)) => a == b,
            (Self::Metric(a, rope), Self::Metric(b, other_rope)) => a == b && rope == other_rope,
            (Self::Householder, Self::Householder) => true,
            (Self::Grid(a), Self::Grid(b)) => a == b,
            (Self::LongestRows(a), Self::LongestRows(b)) => a == b,
            (
                Self::Floats(_)
                | Self::Frequencies(_)
                | Self::Metric(..)
                | Self::Householder
                | Self::Grid(_)
                | Self::LongestRows(_),
                _,
            ) => false,
        }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Floats(values) => 4 * values.len(),
            Self::Frequencies(rope) => 8 * rope.pairs(),
            Self::Metric(layout, rope) => MetricTables::bytes(layout, rope),
            Self::Householder => 8 * HOUSEHOLDER_SIZE.pow(2),
            Self::Grid(ty) => grid_codes(*ty).count(),
            Self::LongestRows(_) => 8,
        }
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        let mut floats = |values: &[f32]| bytes.extend_from_slice(bytemuck::cast_slice(values));
        match self {
            Self::Floats(values) => floats(values),
            Self::Frequencies(rope) => {
                bytes.extend(
                    rope.inverse_frequencies()
                        .iter()
                        .flat_map(|radians| (radians / TAU).to_le_bytes()),
                );
            }
            Self::Metric(layout, rope) => {
                let tables = MetricTables::new(layout, rope);
                tables.to_last_row().iter().for_each(|turns| floats(turns.as_flattened()));
                floats(tables.products().as_flattened());
            }
            Self::Householder => floats(&householder_both_ways()),
            Self::Grid(ty) => bytes.extend(grid_codes(*ty)),
            Self::LongestRows(_) => floats(&[0.0; 2]),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Constants {
    /// With their offsets.
    placed: Vec<(Constant, usize)>,
    pub bytes: usize,
}

impl Constants {
    pub fn add(&mut self, constant: Constant) {
        if self.offset(&constant).is_none() {
            let offset = self.bytes;
            self.bytes += constant.bytes().next_multiple_of(128);
            self.placed.push((constant, offset));
        }
    }

    pub fn offset(&self, constant: &Constant) -> Option<usize> {
        self.placed.iter().find(|(known, _)| known.is_same(constant)).map(|(_, offset)| *offset)
    }

    pub fn contents(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.bytes);
        for (constant, offset) in &self.placed {
            bytes.resize(*offset, 0);
            constant.write(&mut bytes);
        }
        bytes
    }
}
