//! The routines that fetch and unpack a kernel's weights, and the grids that they look up.

use kvern_formats::{IQ1_DELTA, IQ4_LEVELS, WeightType};
use kvern_ops::Result;

use super::formats::float_name;
use super::handover::handed_vectors;
use super::{Binding, Bindings, Planner, index_of, named};
use crate::shader::{Shader, wgsl};
use crate::traits::Traits;
use crate::weights::{Blocks, Part, grid_words};

/// A part of some weights, under the name that it has in a shader.
pub(super) struct Weights<'a> {
    pub name: &'static str,
    pub ty: WeightType,
    pub part: &'a Part,
}

impl Weights<'_> {
    /// `grid_start` is where its type's grid lies among the kernel's, in words.
    fn shader(&self, shader: Shader, grid_start: usize, traits: Traits) -> Result<Shader> {
        let Self { name, ty, part } = *self;
        let blocks = Blocks::of(ty)?;
        let is_dense = ty.dense().is_some();
        let entries = ty.grid().map_or(0, |grid| grid.values.len() / grid.width);
        Ok(shader
            .constant(format_args!("{name}_ALIGNED"), part.is_aligned)
            .count(format_args!("{name}_ALIGNMENT"), part.alignment(&blocks))
            .constant(format_args!("{name}_IS_DENSE"), is_dense)
            .constant(format_args!("{name}_FLOAT"), float_name(ty.dense()))
            .count(format_args!("{name}_INPUT_VECTORS"), input_vectors(ty, traits))
            .count(format_args!("{name}_BLOCK_VALUES"), blocks.values)
            .count(format_args!("{name}_BLOCK_BYTES"), blocks.bytes)
            .count(format_args!("{name}_UNIT_BYTES"), blocks.unit)
            .count(format_args!("{name}_BODY_START"), blocks.body.start)
            .count(format_args!("{name}_BODY_BYTES"), blocks.body.len())
            .count(format_args!("{name}_BODY_UNITS"), blocks.body.len() / blocks.unit)
            .count(format_args!("{name}_GRID"), grid_start)
            .count(format_args!("{name}_GRID_ENTRIES"), entries)
            .file_as(name, wgsl!("weights/blocks"))
            .file_as(name, blocks.fetch(part.is_aligned))
            .file_as(name, blocks.unpack)
            .file_as(
                name,
                if is_dense { wgsl!("weights/dense") } else { wgsl!("weights/quantised") },
            ))
    }
}

/// The 16-byte vectors in a run of the activations that a matvec over this type reads.
pub(super) fn input_vectors(ty: WeightType, traits: Traits) -> usize {
    if ty.dense().is_some() { 8 } else { handed_vectors(traits) }
}

/// The size of some types' grids, in words.
fn grid_size(types: &[WeightType]) -> usize {
    types.iter().filter_map(|ty| ty.grid()).map(|grid| grid.values.len() / 4).sum()
}

impl Planner<'_, '_> {
    /// Adds the routines for some weights to a shader, and gives their buffers. Their grids are
    /// copied into workgroup memory if they fit in `spare_bytes`, and are else read where they lie.
    pub(super) fn unpacking(
        &mut self,
        shader: Shader,
        all: &[Weights],
        spare_bytes: usize,
    ) -> Result<(Shader, Bindings)> {
        let mut shader = shader.file(wgsl!("weights/runs"));
        if self.traits.has_half_matvec() {
            shader = shader.with_f16();
        }
        if all.iter().any(|weights| weights.ty.dense().is_none()) {
            shader = shader
                .table("IQ4_LEVELS", IQ4_LEVELS.map(f32::from))
                .float("IQ1_DELTA", IQ1_DELTA)
                .file(wgsl!("weights/codes"));
        }
        let mut with_grids = Vec::new();
        let mut bindings = Bindings::new();
        for weights in all {
            let earlier = match weights.ty.grid() {
                Some(_) => index_of(&mut with_grids, weights.ty, PartialEq::eq),
                None => 0,
            };
            shader = weights.shader(shader, grid_size(&with_grids[..earlier]), self.traits)?;
            let buffer = Binding::Weights(weights.part.buffer.clone());
            bindings.push((format!("{}_weights", weights.name), buffer));
        }
        let words = grid_size(&with_grids);
        let copied = if 4 * words <= spare_bytes { words } else { 0 };
        bindings.extend(named([("grids", self.grids(with_grids))]));
        Ok((shader.count("COPIED_GRID_WORDS", copied), bindings))
    }

    /// The grids of these types, end to end. Constants are only ever copied, so they can carry bits.
    fn grids(&mut self, types: Vec<WeightType>) -> Binding {
        if types.is_empty() {
            return Binding::Nothing;
        }
        let constants = &mut self.plan.constants;
        Binding::Constants(*self.grids.entry(types).or_insert_with_key(|types| {
            let words = types.iter().filter_map(|ty| ty.grid()).flat_map(grid_words);
            constants.push(words.map(f32::from_bits).collect());
            constants.len() - 1
        }))
    }
}
