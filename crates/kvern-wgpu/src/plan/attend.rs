//! Attention: a decode kernel for short segments and a prefill kernel for long ones. Each leaves
//! partial results, which a third merges and turns back.

use std::f32::consts::LOG2_E;

use kvern_formats::{CacheLayout, Encoding, PAGE_TOKENS, PageLayout, STRIP_COLUMNS, Side};
use kvern_ops::{Attention, BufferId, Result};

use super::append::layer_bindings;
use super::formats::SIDES;
use super::{Binding, Planner, Scratch, Step, check_groups, named};
use crate::knob;
use crate::shader::{Shader, THREADS, wgsl};
use crate::tables::List;

/// The queries of one workgroup.
const DECODE_QUERIES: usize = 4;
const PREFILL_QUERIES: usize = 32;
/// The merge has a thread for each split.
const MAX_SPLITS: usize = THREADS;

/// The columns of the widest head's window.
fn window(page: &PageLayout) -> usize {
    (0..page.kv_heads()).map(|head| page.window(head).len()).max().unwrap_or(0)
}

/// The rotated and the plain columns of a query or of a partial result.
fn columns(page: &PageLayout) -> [usize; 2] {
    match page.ty().encoding() {
        Encoding::Dense(_) => [0, page.stride()],
        Encoding::Blocks(_) => [window(page), 0],
        Encoding::Sealed(_) => [page.stride(); 2],
    }
}

/// What all the attention kernels start with.
fn head_shader(layout: &CacheLayout, group: usize) -> Shader {
    let shader = Shader::for_cache(layout, group).file(wgsl!("attention/head"));
    SIDES.into_iter().fold(shader, |shader, (name, side)| {
        let page = layout.page(side);
        let windows = || (0..page.kv_heads()).map(|head| page.window(head));
        let (step, has_one_scale) = match page.ty().encoding() {
            Encoding::Blocks(format) => (
                page.rotation().block().max(STRIP_COLUMNS),
                windows().all(|span| span.start / format.values == (span.end - 1) / format.values),
            ),
            Encoding::Dense(_) | Encoding::Sealed(_) => (1, true),
        };
        let ([rotated, plain], widest) = (columns(page), window(page));
        shader
            .count(format_args!("{name}_WINDOW"), widest)
            .count(format_args!("{name}_WINDOW_STEP"), step)
            .count(format_args!("{name}_STRIPS"), widest.div_ceil(STRIP_COLUMNS))
            .count(format_args!("{name}_PANELS"), widest.div_ceil(THREADS))
            .count(format_args!("{name}_ROTATED_COLUMNS"), rotated)
            .count(format_args!("{name}_PLAIN_COLUMNS"), plain)
            .constant(
                format_args!("{name}_WINDOWS_ALIKE"),
                windows().all(|span| span.len() == widest),
            )
            .constant(format_args!("{name}_HAS_ONE_SCALE"), has_one_scale)
            .file_as(name, wgsl!("attention/window"))
    })
}

fn with_tiles(shader: Shader, is_prefill: bool) -> Shader {
    let shader = shader.constant("PREFILL", is_prefill).file(wgsl!("attention/tile"));
    SIDES
        .into_iter()
        .fold(shader, |shader, (name, _)| shader.file_as(name, wgsl!("attention/side")))
}

fn with_queries(shader: Shader, keys: &PageLayout) -> Shader {
    let shader = shader.rotating("vec4<f32>", columns(keys)[0]).rotation("key", keys.rotation());
    shader.file(wgsl!("attention/queries"))
}

fn stage_shader(layout: &CacheLayout) -> Shader {
    let sealed = SIDES.into_iter().filter(|(_, side)| layout.page(*side).ty().is_sealed());
    sealed.fold(Shader::for_cache(layout, 1).file(wgsl!("attention/stage")), |shader, (name, _)| {
        let shader = shader.each(name).file_as(name, wgsl!("cache/fresh"));
        shader.file_as(name, wgsl!("attention/stage_side"))
    })
}

/// How a list's tiles are divided among workgroups.
#[derive(Clone, Copy)]
struct Splitter {
    /// The tokens, times their splits, that the partial results have room for.
    room: usize,
    kv_heads: usize,
    has_sinks: bool,
}

impl Splitter {
    /// Enough splits for about `wanted` workgroups, where each takes `chunks` to cover a segment.
    fn splits(self, list: List, chunks: usize, wanted: usize) -> usize {
        let tiles = list.deepest + 1 + usize::from(self.has_sinks && list.deepest > 0);
        let useful = wanted.div_ceil(chunks * self.kv_heads * list.segments);
        let most = useful.min(MAX_SPLITS).min(self.room / list.tokens);
        // The fewest that leave the busiest workgroup no more tiles than `most` would.
        tiles.div_ceil(tiles.div_ceil(most))
    }
}

impl Planner<'_, '_> {
    pub(super) fn attend(
        &mut self,
        attention: &Attention,
        scale: f32,
        output: BufferId,
    ) -> Result<Step> {
        let layout = self.program.cache(attention.cache)?.layout;
        let (keys, values) = (layout.page(Side::Key), layout.page(Side::Value));
        let (kv_heads, tokens) = (layout.kv_heads(), self.program.limits().tokens);
        let group = attention.heads / kv_heads;
        check_groups("queries of one KV head in a page", group * PAGE_TOKENS)?;

        let splitter =
            Splitter { room: tokens.max(MAX_SPLITS), kv_heads, has_sinks: layout.is_sealed() };
        let partials = splitter.room * attention.heads;
        let row_bytes = |page| 4 * columns(page).iter().sum::<usize>();
        let query_rows = (tokens * group).next_multiple_of(4) * kv_heads;
        let mut bindings = layer_bindings(attention);
        bindings.extend(named([
            ("output", Binding::Buffer(output)),
            ("partials", self.scratch(Scratch::Partials, partials * row_bytes(values))?),
            ("softmaxes", self.scratch(Scratch::Factors, partials * 8)?),
            ("rotated", self.scratch(Scratch::Prepared, query_rows * row_bytes(keys))?),
            ("staged", self.scratch(Scratch::Staged, tokens / PAGE_TOKENS * layout.slot_bytes())?),
        ]));

        let head = head_shader(&layout, group);
        let mut add = |label: &str, shader| {
            self.dispatch(
                format!("{label} {} {}", keys.ty(), values.ty()),
                shader,
                bindings.clone(),
            )
        };
        let decode = with_queries(with_tiles(head.clone(), false), keys).file(wgsl!("reduce"));
        let decode = add("decode", decode.file(wgsl!("attention/decode")));
        let prefill =
            add("prefill", with_tiles(head.clone(), true).file(wgsl!("attention/prefill")));
        let rotate = with_queries(head.clone(), keys).file(wgsl!("attention/rotate_queries"));
        let rotate = add("rotate queries", rotate);
        let stage = layout.is_sealed().then(|| add("stage", stage_shader(&layout)));
        let merge = head.rotating("f32", columns(values)[0]).rotation("value", values.rotation());
        let merge = add("merge", merge.file(wgsl!("reduce")).file(wgsl!("attention/merge")));

        // Enough workgroups to fill a large GPU, or a few cores.
        let busy = if self.traits.is_software { 16 } else { knob("BUSY", 1024) };
        let scale = (scale * LOG2_E).to_bits() as usize;
        Ok(Box::new(move |tables, launches| {
            let (short, long, completing) = (tables.short, tables.long, tables.completing);
            if long.segments > 0 {
                let grid = [group, kv_heads, tables.tokens.div_ceil(4)];
                launches.push(rotate, grid, &[0, 0, scale, 0, tables.tokens]);
            }
            if let Some(stage) = stage.filter(|_| long.longest == PAGE_TOKENS) {
                let grid = [PAGE_TOKENS, kv_heads, completing.segments];
                launches.push(stage, grid, &[completing.start, 0, 0, 0, 0]);
            }
            // Prefill takes aligned fours of queries, so a segment may start inside one.
            let lead = if group.is_multiple_of(4) { 0 } else { 3 };
            let work = [
                (decode, short, (short.longest * group).div_ceil(DECODE_QUERIES), busy),
                (prefill, long, (long.longest * group + lead).div_ceil(PREFILL_QUERIES), busy / 2),
            ];
            for (kernel, list, chunks, wanted) in work.into_iter().filter(|job| job.1.segments > 0)
            {
                let splits = splitter.splits(list, chunks, wanted);
                let params = [list.start, 0, scale, splits, list.tokens];
                launches.push(kernel, [chunks * splits, kv_heads, list.segments], &params);
                launches.push(merge, [list.longest * group, kv_heads, list.segments], &params);
            }
        }))
    }
}
