//! Storing a batch's keys and values: one kernel for RoPE and the rows, and then those that seal.

use kvern_formats::{CacheLayout, Encoding, Rope, RopePairing, Side};
use kvern_ops::{Append, Result};

use super::formats::{SIDES, chunk_columns};
use super::layer::{LayerParams, query_shader};
use super::{Binding, Planner, Step, check_groups, index_of, named};
use crate::shader::{Shader, wgsl};
use crate::traits::Traits;

/// The kernel that stores rows, and its workgroups for each token.
fn append_shader(
    layout: &CacheLayout,
    group: usize,
    rope: &Rope,
    traits: Traits,
) -> (Shader, usize) {
    let mut shader = query_shader(layout, group, traits)
        .count("PAIRS", rope.pairs())
        .constant("ADJACENT", rope.pairing() == RopePairing::Adjacent)
        .file(wgsl!("reduce"))
        .file(wgsl!("cache/append"));
    let mut groups = layout.kv_heads() * group;
    for (name, side) in SIDES {
        let (page, mut heads) = (layout.page(side), 1);
        shader = match page.ty().encoding() {
            Encoding::Dense(_) => shader.file_as(name, wgsl!("cache/store_dense")),
            Encoding::Sealed(_) => shader.file_as(name, wgsl!("cache/store_open")),
            Encoding::Blocks(format) => {
                // The fewest heads that are whole chunks, which are a power of two.
                let chunk = chunk_columns(format, page.rotation());
                heads = (chunk >> layout.head_size().trailing_zeros()).max(1);
                // The keys' rotation came with the queries.
                if side == Side::Value {
                    shader = shader.rotation(name, page.rotation());
                }
                shader
                    .quantizer(name, format, chunk)
                    .file_as(name, wgsl!("codec/fields"))
                    .file_as(name, wgsl!("codec/strips"))
                    .file_as(name, wgsl!("cache/store_blocks"))
            }
        };
        let units = layout.kv_heads().div_ceil(heads);
        groups += units;
        shader = shader
            .count(format_args!("{name}_UNIT_HEADS"), heads)
            .count(format_args!("{name}_UNIT_COUNT"), units);
    }
    (shader, groups)
}

impl Planner<'_, '_> {
    pub(super) fn append(&mut self, op: &Append) -> Result<Step> {
        let Append { attention, head_norms, rope, .. } = op;
        let layout = *self.program.layout(attention);
        let kv_heads = layout.kv_heads();
        let rope_index = index_of(&mut self.plan.ropes, rope.clone(), PartialEq::eq);
        let (shader, groups) =
            append_shader(&layout, attention.heads / kv_heads, rope, self.traits);
        check_groups("query, key and value heads", groups)?;
        let (mut bindings, params) = self.layer(attention)?;
        let weights = head_norms
            .as_ref()
            .map(|[query, key]| self.constants(&[&*query.weight, &*key.weight].concat().into()));
        bindings
            .extend(named([("head_norms", weights.map_or(Binding::Nothing, Binding::Constants))]));
        let [query, key] =
            head_norms.as_ref().map_or([0.0; 2], |norms| norms.each_ref().map(|norm| norm.epsilon));
        let shader = shader
            .constant("HAS_HEAD_NORMS", head_norms.is_some())
            .float("QUERY_EPSILON", query)
            .float("KEY_EPSILON", key);
        let append = self.dispatch("append", shader, bindings.clone());
        let sealing = self.sealing(&layout, rope, bindings)?;

        Ok(Box::new(move |tables, launches| {
            let params = LayerParams { turns: tables.turns[rope_index], ..params };
            for list in [tables.short, tables.long].into_iter().filter(|list| list.segments > 0) {
                launches.push(
                    append,
                    [list.longest, groups, list.segments],
                    &params.over(tables, list),
                );
            }
            sealing.launch(tables, params, launches);
        }))
    }
}
