//! Storing a batch's keys and values: one kernel for RoPE and the rows, and one that seals.

use kvern_formats::{CacheLayout, Encoding, Rope, RopePairing, Side};
use kvern_ops::{Attention, Result};

use super::formats::{SIDES, chunk_columns};
use super::layer::{LayerParams, query_shader};
use super::{Planner, Step, check_groups};
use crate::shader::{Shader, wgsl};

/// The kernel that stores rows, and its workgroups for each token.
fn append_shader(layout: &CacheLayout, group: usize, rope: &Rope) -> (Shader, usize) {
    let mut shader = query_shader(layout, group)
        .count("PAIRS", rope.pairs())
        .constant("ADJACENT", rope.pairing() == RopePairing::Adjacent)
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

fn seal_shader(layout: &CacheLayout) -> Shader {
    // Sealing reads no queries, so one pipeline serves any group.
    let mut shader = Shader::for_cache(layout, 1).file(wgsl!("cache/seal"));
    let mut stride = 0;
    for (name, side) in SIDES {
        let page = layout.page(side);
        if let Encoding::Sealed(format) = page.ty().encoding() {
            stride = page.stride();
            shader = shader
                .each(name)
                .sealer(name, format, page)
                .file_as(name, wgsl!("cache/fresh"))
                .file_as(name, wgsl!("cache/seal_source"));
        }
    }
    shader.sealing(stride)
}

impl Planner<'_, '_> {
    pub(super) fn append(&mut self, attention: &Attention, rope: &Rope) -> Result<Step> {
        let layout = *self.program.layout(attention);
        let kv_heads = layout.kv_heads();
        let ropes = &mut self.plan.ropes;
        let rope_index = ropes.iter().position(|known| known == rope).unwrap_or_else(|| {
            ropes.push(rope.clone());
            ropes.len() - 1
        });
        let (shader, groups) = append_shader(&layout, attention.heads / kv_heads, rope);
        check_groups("query, key and value heads", groups)?;
        let (bindings, params) = self.layer(attention)?;
        let append = self.dispatch("append", shader, bindings.clone());
        let seal =
            layout.is_sealed().then(|| self.dispatch("seal", seal_shader(&layout), bindings));

        Ok(Box::new(move |tables, launches| {
            let params = LayerParams { turns: tables.turns[rope_index], ..params };
            for list in [tables.short, tables.long].into_iter().filter(|list| list.segments > 0) {
                launches.push(append, [list.longest, groups, list.segments], &params.over(list));
            }
            if let Some(seal) = seal {
                let list = tables.completing;
                launches.push(seal, [SIDES.len(), kv_heads, list.segments], &params.over(list));
            }
        }))
    }
}
