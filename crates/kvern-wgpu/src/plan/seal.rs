//! Sealing the pages that a batch completes. Values take one kernel. Keys take a chain, which fits
//! a metric to the page's queries and then rounds with error feedback under it.

use kvern_formats::{
    CacheLayout, Encoding, MetricTables, PAGE_TOKENS, PageLayout, Rope, STRIP_COLUMNS, Side,
};
use kvern_ops::Result;

use super::formats::SIDES;
use super::layer::LayerParams;
use super::{Binding, Bindings, Launches, Planner, Scratch, index_of, named};
use crate::shader::{Shader, THREADS, wgsl};
use crate::tables::Tables;

/// The threads of `seal/encode.wgsl` that share a row.
const ROW_THREADS: usize = 8;

/// The side of the metric's diagonal blocks, whose columns are each one thread's.
fn metric_block(stride: usize) -> usize {
    let sides = (STRIP_COLUMNS..=THREADS).step_by(STRIP_COLUMNS);
    sides.filter(|&side| stride.is_multiple_of(side)).max().unwrap_or(STRIP_COLUMNS)
}

/// What `seal/moments.wgsl` calls `metric_tables`.
pub(crate) fn metric_tables(keys: &PageLayout, rope: &Rope) -> Vec<f32> {
    let tables = MetricTables::new(keys, rope);
    let turns = tables.to_last_row().iter().flat_map(|turns| turns.as_flattened());
    tables.products().as_flattened().iter().chain(turns).copied().collect()
}

/// The kernel of the long jobs, and how many it has for a head.
fn pages_shader(mut shader: Shader, layout: &CacheLayout) -> (Shader, usize) {
    let (mut stride, mut jobs) = (0, 0);
    for (name, side) in SIDES {
        let page = layout.page(side);
        if let Encoding::Sealed(format) = page.ty().encoding() {
            stride = page.stride();
            let (file, count) = match side {
                Side::Key => (wgsl!("seal/factor"), 1 + stride / metric_block(stride)),
                Side::Value => (wgsl!("seal/values"), 1),
            };
            jobs += count;
            shader = shader.each(name).sealer(name, format, page);
            shader = shader.file_as(name, wgsl!("seal/source")).file(file);
        }
    }
    (shader.sealing(stride).file(wgsl!("seal/slot")).file(wgsl!("seal/pages")), jobs)
}

/// One layer's kernels.
#[derive(Default)]
pub(super) struct Sealing {
    /// Dispatches, with their workgroups for each head.
    chain: Vec<(usize, usize)>,
    kv_heads: usize,
    /// The segments that the scratch has room for.
    room: usize,
}

impl Sealing {
    pub fn launch(&self, tables: &Tables, params: LayerParams, launches: &mut Launches) {
        let list = tables.completing;
        if self.chain.is_empty() {
            return;
        }
        // Even an empty list is launched, which has the kernels compiled.
        for first in (0..list.segments.max(1)).step_by(self.room) {
            let count = self.room.min(list.segments - first);
            for &(dispatch, groups) in &self.chain {
                let grid = [groups, self.kv_heads, count];
                launches.push(dispatch, grid, &params.over(tables, list.skip(first)));
            }
        }
    }
}

impl Planner<'_, '_> {
    pub(super) fn sealing(
        &mut self,
        layout: &CacheLayout,
        rope: &Rope,
        mut bindings: Bindings,
    ) -> Result<Sealing> {
        if !layout.is_sealed() {
            return Ok(Sealing::default());
        }
        let (keys, kv_heads) = (layout.page(Side::Key), layout.kv_heads());
        let room = self.program.limits().tokens.div_ceil(PAGE_TOKENS);
        // Sealing reads only the queries that were kept, so one pipeline serves any group.
        let shader = Shader::for_cache(layout, 1);
        let Encoding::Sealed(format) = keys.ty().encoding() else {
            let (shader, jobs) = pages_shader(shader, layout);
            let chain = vec![(self.dispatch("seal", shader, bindings), jobs)];
            return Ok(Sealing { chain, kv_heads, room });
        };

        let (stride, heads) = (keys.stride(), room * kv_heads);
        let work_bytes = 4 * (2 * stride * stride + (stride + 1) * PAGE_TOKENS);
        let metric = index_of(&mut self.plan.metrics, (*keys, rope.clone()), PartialEq::eq);
        bindings.extend(named([
            ("work", self.scratch(Scratch::Partials, heads * work_bytes)?),
            ("row_scales", self.scratch(Scratch::Factors, heads * 4 * PAGE_TOKENS)?),
            ("metric_tables", Binding::Metric(metric)),
        ]));
        let block = metric_block(stride);
        let shader = shader
            .count("PAIRS", rope.pairs())
            .count("METRIC_BLOCK", block)
            .count("METRIC_QUADS", block / 4)
            .count("METRIC_STRIPS", block / STRIP_COLUMNS)
            .float("DAMPING", MetricTables::DAMPING)
            .file(wgsl!("seal/work"));
        let moments = shader.clone().file(wgsl!("seal/slot")).file(wgsl!("seal/moments"));
        let rotate = shader.clone().rotating(stride).rotation("key", keys.rotation());
        let rotate = rotate.file(wgsl!("seal/rotate"));
        let fields = shader.clone().sealing(stride).sealed_fields("key", format);
        let (pages, jobs) = pages_shader(shader, layout);
        let kernels = [
            ("query moments", moments, stride / 8),
            ("rotate metric rows", rotate.clone().constant("IS_FIRST", true), stride),
            ("rotate metric columns", rotate.constant("IS_FIRST", false), stride),
            ("seal", pages, jobs),
            (
                "encode keys",
                fields.clone().file(wgsl!("seal/encode")),
                PAGE_TOKENS * ROW_THREADS / THREADS,
            ),
            ("key scales", fields.file(wgsl!("seal/scales")), 1),
        ];
        let chain = kernels.map(|(label, shader, groups)| {
            (self.dispatch(label, shader, bindings.clone()), groups)
        });
        Ok(Sealing { chain: chain.into(), kv_heads, room })
    }
}
