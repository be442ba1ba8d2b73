//! What the kernels over one layer's cache share.

use kvern_formats::{
    CacheLayout, Encoding, MAX_HEAD_SIZE, PAGE_TOKENS, PageLayout, STRIP_COLUMNS, Side,
};
use kvern_ops::{Attention, Region, Result};

use super::cooperative::CooperativeAttention;
use super::formats::SIDES;
use super::tiles::{are_windows_alike, has_one_scale};
use super::{Binding, Bindings, Planner, Scratch, named};
use crate::shader::{Shader, THREADS, wgsl};
use crate::tables::{List, SHORT_SEGMENT, Tables};
use crate::traits::Traits;

/// The most queries that a workgroup of attention takes, and so may read beyond the last.
const MOST_QUERIES: usize = 128;

/// The rotated and the plain columns of a query or of a partial result.
pub(super) fn columns(page: &PageLayout) -> [usize; 2] {
    match page.ty().encoding() {
        Encoding::Dense(_) => [0, page.stride()],
        Encoding::Blocks(_) => [page.widest_window(), 0],
        Encoding::Sealed(_) => [page.stride(); 2],
    }
}

/// What all the kernels over queries start with.
pub(super) fn head_shader(layout: &CacheLayout, group: usize) -> Shader {
    let shader = Shader::for_cache(layout, group).file(wgsl!("attention/head"));
    SIDES.into_iter().fold(shader, |shader, (name, side)| {
        let page = layout.page(side);
        let step = match page.ty().encoding() {
            Encoding::Blocks(_) => page.rotation().block().max(STRIP_COLUMNS),
            Encoding::Sealed(_) | Encoding::Dense(_) => 1,
        };
        let ([rotated, plain], widest) = (columns(page), page.widest_window());
        shader
            .count(format_args!("{name}_WINDOW"), widest)
            .count(format_args!("{name}_WINDOW_STEP"), step)
            .count(format_args!("{name}_RUN_WORDS"), page.ty().bits().min(8))
            .count(format_args!("{name}_PANELS"), widest.div_ceil(THREADS))
            .count(format_args!("{name}_ROTATED_COLUMNS"), rotated)
            .count(format_args!("{name}_PLAIN_COLUMNS"), plain)
            .constant(format_args!("{name}_WINDOWS_ALIKE"), are_windows_alike(page))
            .constant(format_args!("{name}_HAS_ONE_SCALE"), has_one_scale(page))
            .file_as(name, wgsl!("cache/window"))
    })
}

/// What the kernels that prepare queries start with.
pub(super) fn query_shader(layout: &CacheLayout, group: usize, traits: Traits) -> Shader {
    query_shader_for(layout, group, CooperativeAttention::of(layout, traits).is_some())
}

/// The same, where long segments' queries are wanted in f16 or not.
pub(super) fn query_shader_for(layout: &CacheLayout, group: usize, takes_halves: bool) -> Shader {
    let keys = layout.page(Side::Key);
    head_shader(layout, group)
        .count("SHORT_SEGMENT", SHORT_SEGMENT)
        .constant("PREFILL_TAKES_HALVES", takes_halves)
        .rotating(columns(keys)[0].max(MAX_HEAD_SIZE))
        .rotation("key", keys.rotation())
        .file(wgsl!("cache/query"))
}

/// The `Params` of `cache/segment.wgsl`.
#[derive(Clone, Copy, Default)]
pub(super) struct LayerParams {
    pub turns: usize,
    pub scale: f32,
    pub splits: usize,
    pub queries: usize,
    pub window: Option<usize>,
}

impl LayerParams {
    pub fn over(self, tables: &Tables, list: List) -> [usize; 9] {
        [
            list.start,
            self.turns,
            self.scale.to_bits() as usize,
            self.splits,
            list.tokens,
            self.queries,
            self.window.map_or(1 << 31, |window| window.min(1 << 31)),
            self.window.map_or(0, |_| tables.to_window_pool),
            0,
        ]
    }
}

impl Planner<'_, '_> {
    /// Every name that a kernel may use for a layer's own memory, and the layer's parameters.
    pub(super) fn layer(&mut self, attention: &Attention) -> Result<(Bindings, LayerParams)> {
        let Attention { query, key, value, cache, heads, .. } = *attention;
        let layout = *self.program.layout(attention);
        let queries = self.program.limits().tokens * (heads / layout.kv_heads()) + MOST_QUERIES;
        let query_bytes = 4 * columns(layout.page(Side::Key)).iter().sum::<usize>();
        let rotated = self.scratch(Scratch::Prepared, layout.kv_heads() * queries * query_bytes)?;
        let whole_pages = self.program.limits().tokens / PAGE_TOKENS;
        let bindings = named([
            ("queries", Binding::Buffer(query)),
            ("rotated", rotated),
            ("keys", Binding::Buffer(key)),
            ("key_fresh", Binding::Buffer(key)),
            ("values", Binding::Buffer(value)),
            ("value_fresh", Binding::Buffer(value)),
            ("key_pages", Binding::Cache(cache, Region::Keys)),
            ("key_halves", Binding::Cache(cache, Region::Keys)),
            ("key_words", Binding::Cache(cache, Region::Keys)),
            ("value_pages", Binding::Cache(cache, Region::Values)),
            ("value_halves", Binding::Cache(cache, Region::Values)),
            ("value_words", Binding::Cache(cache, Region::Values)),
            ("slots", Binding::Cache(cache, Region::Slots)),
            ("staged", self.scratch(Scratch::Staged, whole_pages * layout.slot_bytes())?),
        ]);
        let window = self.program.window(attention);
        Ok((bindings, LayerParams { queries, window, ..LayerParams::default() }))
    }
}
