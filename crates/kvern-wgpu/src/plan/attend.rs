//! Attention: a decode kernel for short segments and a prefill kernel for long ones, or a sparse
//! one for chosen blocks. Each leaves partial results, which another merges and turns back.

use std::f32::consts::LOG2_E;

use kvern_formats::{BLOCK_TOKENS, CacheLayout, CacheType, PAGE_BLOCKS, PAGE_TOKENS, Side};
use kvern_ops::gpu::follows_its_append;
use kvern_ops::{Attend, Result};

use super::cooperative::CooperativeAttention;
use super::formats::SIDES;
use super::layer::{LayerParams, columns, head_shader, query_shader, query_shader_for};
use super::tiles::{SPLITS_APART, with_lanes};
use super::{Binding, Planner, Scratch, Step, check_groups, named};
use crate::shader::{Shader, THREADS, wgsl};
use crate::tables::{List, SHORT_SEGMENT};
use crate::traits::Traits;
use crate::weights::RUN;

/// The queries of one workgroup.
const DECODE_QUERIES: usize = 4;
const PREFILL_QUERIES: usize = 32;
/// Beyond this, workgroup memory has no room for the operands of decoding in f16.
const WIDEST_HALF_HEAD: usize = 256;

/// The merge has a thread for each split.
const MAX_SPLITS: usize = THREADS;
/// The workgroups that keep a few cores busy.
const SOFTWARE_BUSY: usize = 8;

/// A kernel that takes queries through tiles.
struct Kernel {
    label: &'static str,
    shader: Shader,
    /// Those of one workgroup.
    queries: usize,
    /// The workgroups that fill a large GPU. A kernel with many registers has room for few, and
    /// more would only add their fixed costs.
    busy: usize,
}

fn decode_kernel(head: Shader, layout: &CacheLayout, traits: Traits) -> Kernel {
    let shader = with_lanes(head, layout, false).file(wgsl!("reduce"));
    let shader = shader.file(wgsl!("attention/decode"));
    let is_kv4 = SIDES.into_iter().all(|(_, side)| layout.page(side).ty() == CacheType::Kv4);
    let (shader, busy) = if is_kv4 && traits.has_f16 && layout.head_size() <= WIDEST_HALF_HEAD {
        (shader.with_f16().file(wgsl!("attention/half_runs")), 256)
    } else {
        (shader.file(wgsl!("attention/float_runs")), 1024)
    };
    Kernel { label: "decode", shader, queries: DECODE_QUERIES, busy }
}

fn prefill_kernel(head: Shader, layout: &CacheLayout, traits: Traits) -> Kernel {
    if let Some(shape) = CooperativeAttention::of(layout, traits) {
        let (shader, queries) = (shape.shader(head), shape.queries());
        return Kernel { label: "cooperative prefill", shader, queries, busy: 128 };
    }
    let shader = with_lanes(head, layout, true).file(wgsl!("attention/prefill"));
    Kernel { label: "prefill", shader, queries: PREFILL_QUERIES, busy: 512 }
}

/// The dispatches of sparse attention.
#[derive(Clone, Copy)]
struct Sparse {
    rotate: usize,
    kernel: usize,
    budget: usize,
}

fn sparse_shader(head: Shader, budget: usize) -> Shader {
    let shader = head.count("BUDGET", budget).file(wgsl!("reduce")).file(wgsl!("attention/sparse"));
    let add_side = |shader: Shader, (name, _)| shader.file_as(name, wgsl!("attention/sparse_side"));
    SIDES.into_iter().fold(shader, add_side)
}

fn stage_shader(layout: &CacheLayout) -> Shader {
    let sealed = SIDES.into_iter().filter(|(_, side)| layout.page(*side).ty().is_sealed());
    sealed.fold(Shader::for_cache(layout, 1).file(wgsl!("attention/stage")), |shader, (name, _)| {
        shader.each(name).file_as(name, wgsl!("attention/stage_side"))
    })
}

/// The arithmetic of attention.
#[derive(Clone, Copy)]
struct Cost {
    /// For one token to attend to one position.
    each_position: u64,
    /// The most positions that a token reads, under a window or a budget of blocks.
    reach: Option<usize>,
}

impl Cost {
    fn of(self, list: List) -> u64 {
        let most =
            self.reach.map_or(u64::MAX, |reach| (reach as u64).saturating_mul(list.tokens as u64));
        self.each_position * list.visible.min(most)
    }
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
        // The open page and the sinks, which `tile_step` keeps apart.
        let apart = if self.has_sinks && most >= SPLITS_APART && tiles > most { 2 } else { 0 };
        let (tiles, most) = (tiles - apart, most - apart);
        // The fewest that leave the busiest workgroup no more tiles than `most` would.
        apart + tiles.div_ceil(tiles.div_ceil(most))
    }

    /// The same, for tokens that each see `budget` blocks and their own.
    fn sparse_splits(self, list: List, chunks: usize, wanted: usize, budget: usize) -> usize {
        let useful = wanted.div_ceil(chunks * self.kv_heads * list.segments);
        useful.min(MAX_SPLITS).min(self.room / list.tokens).min((budget + 1).div_ceil(PAGE_BLOCKS))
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
        let follows_append =
            follows_its_append(op, self.ops[..self.plan.steps.len()].last().copied());
        bindings.extend(named([
            ("output", Binding::Buffer(output)),
            ("lists", op.blocks.map_or(Binding::Nothing, Binding::Buffer)),
            ("learned_logits", self.optional(op.learned_logits.as_ref())),
            ("partials", self.scratch(Scratch::Partials, partials * partial_bytes)?),
            ("softmaxes", self.scratch(Scratch::Factors, partials * 8)?),
        ]));

        let head =
            head_shader(&layout, group).constant("HAS_LEARNED_LOGITS", op.learned_logits.is_some());
        let handover = self.handover(output, layout.head_size().is_multiple_of(RUN))?;
        bindings.extend(handover.bindings());
        let traits = self.traits;
        let budget = op.blocks.map(|lists| self.program.buffers()[lists.0].width);
        let mut add = |label: &str, shader| {
            self.dispatch(
                format!("{label} {} {}", keys.ty(), values.ty()),
                shader,
                bindings.clone(),
            )
        };
        let kernels = [decode_kernel, prefill_kernel].map(|kernel| {
            let Kernel { label, shader, queries, busy } = kernel(head.clone(), &layout, traits);
            (add(label, shader), queries, if traits.is_software { SOFTWARE_BUSY } else { busy })
        });
        let rotate = query_shader(&layout, group, traits).file(wgsl!("attention/rotate_queries"));
        let rotate = add("rotate queries", rotate);
        let sparse = budget.map(|budget| {
            let rotate = query_shader_for(&layout, group, false);
            let rotate = add("rotate queries", rotate.file(wgsl!("attention/rotate_queries")));
            Sparse { rotate, kernel: add("sparse", sparse_shader(head.clone(), budget)), budget }
        });
        let stage = layout.is_sealed().then(|| add("stage", stage_shader(&layout)));
        let merge = head.rotating(columns(values)[0]).rotation("value", values.rotation());
        let merge = handover.shader(merge, layout.head_size()).float("LOG2_E", LOG2_E);
        let merge = add("merge", merge.file(wgsl!("reduce")).file(wgsl!("attention/merge")));

        let reach = [splitter.window, budget.map(|budget| budget * BLOCK_TOKENS)];
        let cost = Cost {
            each_position: 4 * (attention.heads * layout.head_size()) as u64,
            reach: reach.into_iter().flatten().min().map(|reach| reach.saturating_add(PAGE_TOKENS)),
        };

        Ok(Box::new(move |tables, launches| {
            let most_flops = launches.most_flops;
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
            let work = [tables.short, tables.long].into_iter().zip(kernels);
            let work = work.filter(|(list, _)| list.segments > 0).flat_map(|(list, kernel)| {
                // A list that costs too much goes a segment at a time. Each then has all the room for
                // partial results, and so more splits, which keep the device full.
                let is_whole = cost.of(list) <= most_flops;
                let segments = tables.segments(list).filter(move |_| !is_whole);
                is_whole.then_some(list).into_iter().chain(segments).map(move |it| (it, kernel))
            });
            for (list, (kernel, queries, wanted)) in work {
                // Within the budget a token sees every block, and so attends as any other does.
                let sparse = sparse.filter(|it| (list.deepest + 1) * PAGE_BLOCKS > it.budget);
                let (chunks, splits);
                let (kernel, rotate) = if let Some(Sparse { rotate, kernel, budget }) = sparse {
                    chunks = list.longest * group.div_ceil(DECODE_QUERIES);
                    splits = splitter.sparse_splits(list, chunks, wanted, budget);
                    // An append may have left a long segment's queries in f16.
                    (kernel, (!are_prepared || list.longest > SHORT_SEGMENT).then_some(rotate))
                } else {
                    chunks = (list.longest * group).div_ceil(queries);
                    splits = splitter.splits(list, chunks, wanted);
                    (kernel, (!are_prepared).then_some(rotate))
                };
                let mut params = LayerParams { splits, ..params }.over(tables, list);
                let each_query = [list.longest * group, kv_heads, list.segments];
                if let Some(rotate) = rotate {
                    launches.push(rotate, each_query, &params);
                }
                let grid = [kv_heads, chunks * splits, list.segments];
                launches.push_sliced(cost.of(list), kernel, grid, &mut params);
                launches.push(merge, each_query, &params);
            }
        }))
    }
}
