//! Attention: a decode kernel for short segments and a prefill kernel for long ones. Each leaves
//! partial results, which a third merges and turns back.

use std::f32::consts::LOG2_E;

use kvern_formats::{CacheLayout, PAGE_TOKENS, Side};
use kvern_ops::{Append, Attend, Op, Result};

use super::cooperative::CooperativeAttention;
use super::formats::SIDES;
use super::layer::{LayerParams, columns, head_shader, query_shader, with_tiles};
use super::{Binding, Planner, Scratch, Step, check_groups, named};
use crate::shader::{Shader, THREADS, wgsl};
use crate::tables::List;
use crate::weights::RUN;

/// The queries of one workgroup.
const DECODE_QUERIES: usize = 4;
const PREFILL_QUERIES: usize = 32;

/// The merge has a thread for each split.
const MAX_SPLITS: usize = THREADS;

fn stage_shader(layout: &CacheLayout) -> Shader {
    let sealed = SIDES.into_iter().filter(|(_, side)| layout.page(*side).ty().is_sealed());
    sealed.fold(Shader::for_cache(layout, 1).file(wgsl!("attention/stage")), |shader, (name, _)| {
        shader.each(name).file_as(name, wgsl!("attention/stage_side"))
    })
}

/// How a list's tiles are divided among workgroups.
#[derive(Clone, Copy)]
struct Splitter {
    /// The tokens, times their splits, that the partial results have room for.
    room: usize,
    kv_heads: usize,
    has_sinks: bool,
    window: Option<usize>,
}

impl Splitter {
    /// Enough splits for about `wanted` workgroups, where each takes `chunks` to cover a segment.
    fn splits(self, list: List, chunks: usize, wanted: usize) -> usize {
        let all = list.deepest + 1 + usize::from(self.has_sinks && list.deepest > 0);
        let tiles = self.window.map_or(all, |window| all.min(window.div_ceil(PAGE_TOKENS) + 1));
        let useful = wanted.div_ceil(chunks * self.kv_heads * list.segments);
        let most = useful.min(MAX_SPLITS).min(self.room / list.tokens);
        // The fewest that leave the busiest workgroup no more tiles than `most` would.
        tiles.div_ceil(tiles.div_ceil(most))
    }
}

impl Planner<'_, '_> {
    pub(super) fn attend(&mut self, op: &Attend) -> Result<Step> {
        let Attend { ref attention, scale, output, .. } = *op;
        let layout = *self.program.layout(attention);
        let (keys, values) = (layout.page(Side::Key), layout.page(Side::Value));
        let (kv_heads, tokens) = (layout.kv_heads(), self.program.limits().tokens);
        let group = attention.heads / kv_heads;
        check_groups("queries of one KV head in a page", group * PAGE_TOKENS)?;

        let splitter = Splitter {
            room: tokens.max(MAX_SPLITS),
            kv_heads,
            has_sinks: layout.is_sealed(),
            window: self.program.window(attention),
        };
        let partials = splitter.room * attention.heads;
        let partial_bytes = 4 * columns(values).iter().sum::<usize>();
        let (mut bindings, params) = self.layer(attention)?;
        let params = LayerParams { scale: scale * LOG2_E, ..params };
        let follows_append = matches!(self.ops[..self.plan.steps.len()].last(), Some(Op::Append(Append { attention: appended, .. }))
            if (appended.query, appended.cache) == (attention.query, attention.cache));
        bindings.extend(named([
            ("output", Binding::Buffer(output)),
            ("partials", self.scratch(Scratch::Partials, partials * partial_bytes)?),
            ("softmaxes", self.scratch(Scratch::Factors, partials * 8)?),
        ]));

        let head = head_shader(&layout, group);
        let handover = self.handover(output, layout.head_size().is_multiple_of(RUN))?;
        bindings.extend(handover.bindings());
        let traits = self.traits;
        let mut add = |label: &str, shader| {
            self.dispatch(
                format!("{label} {} {}", keys.ty(), values.ty()),
                shader,
                bindings.clone(),
            )
        };
        let decode = with_tiles(head.clone(), &layout, THREADS, false).file(wgsl!("reduce"));
        let decode = add("decode", decode.file(wgsl!("attention/decode")));
        // Enough workgroups to fill a large GPU, or a few cores.
        let busy = if traits.is_software { 16 } else { 1024 };
        let prefill = match CooperativeAttention::of(&layout, traits) {
            Some(shape) => {
                (add("cooperative prefill", shape.shader(head.clone())), shape.queries(), busy / 4)
            }
            None => {
                let shader = with_tiles(head.clone(), &layout, THREADS, true);
                (add("prefill", shader.file(wgsl!("attention/prefill"))), PREFILL_QUERIES, busy / 2)
            }
        };
        let rotate = query_shader(&layout, group, traits).file(wgsl!("attention/rotate_queries"));
        let rotate = add("rotate queries", rotate);
        let stage = layout.is_sealed().then(|| add("stage", stage_shader(&layout)));
        let merge = head.rotating(columns(values)[0]).rotation("value", values.rotation());
        let merge = handover.shader(merge, layout.head_size());
        let merge = add("merge", merge.file(wgsl!("reduce")).file(wgsl!("attention/merge")));

        Ok(Box::new(move |tables, launches| {
            // An append that has just run left the queries prepared, and whole pages staged.
            let are_prepared = follows_append && !launches.is_empty();
            if let Some(stage) =
                stage.filter(|_| !are_prepared && tables.long.longest == PAGE_TOKENS)
            {
                let list = tables.completing;
                launches.push(
                    stage,
                    [PAGE_TOKENS, kv_heads, list.segments],
                    &params.over(tables, list),
                );
            }
            let work = [(tables.short, (decode, DECODE_QUERIES, busy)), (tables.long, prefill)];
            for (list, (kernel, queries, wanted)) in
                work.into_iter().filter(|job| job.0.segments > 0)
            {
                let chunks = (list.longest * group).div_ceil(queries);
                let splits = splitter.splits(list, chunks, wanted);
                let params = LayerParams { splits, ..params }.over(tables, list);
                let each_query = [list.longest * group, kv_heads, list.segments];
                if !are_prepared {
                    launches.push(rotate, each_query, &params);
                }
                launches.push(kernel, [kv_heads, chunks * splits, list.segments], &params);
                launches.push(merge, each_query, &params);
            }
        }))
    }
}
