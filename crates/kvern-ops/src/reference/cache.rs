//! Storing keys and values in a paged cache, and attending over them.

use kvern_formats::{
    BLOCK_TOKENS, CacheLayout, DenseType, MetricTables, PAGE_TOKENS, Rope, SINK_TOKENS, Side,
    to_f16,
};

use super::{Step, Table, dot, normalised};
use crate::{Append, Attend, Attention, PagePool, Segment};

const F16: DenseType = DenseType::F16;

impl Step<'_> {
    pub(super) fn append(&mut self, Append { attention, head_norms, rope }: &Append) {
        let pool = PagePool::of(self.program.window(attention));
        let layout = self.program.layout(attention);
        for (index, buffer) in [attention.query, attention.key].into_iter().enumerate() {
            let norm = head_norms.as_ref().map(|norms| &norms[index]);
            let mut rows = normalised(self.load(buffer), norm);
            for (row, position) in rows.iter_mut().zip(self.batch.positions()) {
                let turns: Vec<_> = rope.turns(position).collect();
                row.chunks_mut(layout.head_size()).for_each(|head| rope.apply(&turns, head));
            }
            self.store(buffer, rows);
        }

        let queries = self.load(attention.query);
        let mut cache = self.state.caches[attention.cache.0].lock();
        let [keys, values, slots] = cache.regions_mut();
        for (side, buffer, pages) in
            [(Side::Key, attention.key, keys), (Side::Value, attention.value, values)]
        {
            let (rows, page_layout) = (self.load(buffer), layout.page(side));
            for segment in self.batch.segments() {
                let page =
                    &mut pages[self.batch.own_page(segment, pool) * page_layout.page_bytes()..];
                let rows = &rows[segment.tokens()];
                if page_layout.ty().is_sealed() {
                    let slot = &mut slots[segment.slot * layout.slot_bytes()..];
                    let queries = &queries[segment.tokens()];
                    SealedAppend { layout, side, segment, rope, rows, queries }.run(page, slot);
                } else {
                    segment
                        .rows()
                        .zip(rows)
                        .for_each(|(row, values)| page_layout.write_row(page, row, values));
                }
            }
        }
    }

    pub(super) fn attend(&mut self, op: &Attend) {
        let Attend { attention, scale, learned_logits, output, blocks } = op;
        let lists = blocks.map(|id| self.load(id));
        let layout = self.program.layout(attention);
        let (head_size, group) = (layout.head_size(), attention.heads / layout.kv_heads());
        let queries = self.load(attention.query);
        let window = self.program.window(attention).unwrap_or(usize::MAX);
        let mut outputs = Table::new();
        for segment in self.batch.segments() {
            let keys = self.visible_rows(attention, Side::Key, segment);
            let values = self.visible_rows(attention, Side::Value, segment);
            for (position, token) in (segment.position..).zip(segment.tokens()) {
                let seen = match &lists {
                    Some(lists) => chosen_positions(&lists[token], position),
                    None => Vec::from_iter((position + 1).saturating_sub(window)..=position),
                };
                let heads =
                    queries[token].chunks(head_size).enumerate().flat_map(|(head, query)| {
                        let start = head / group * head_size;
                        let score =
                            |&row: &usize| dot(query, &keys[row][start..]) * f64::from(*scale);
                        let scores: Vec<f64> = seen.iter().map(score).collect();
                        let learned = learned_logits.as_ref().map(|logits| f64::from(logits[head]));
                        let highest =
                            scores.iter().copied().chain(learned).fold(f64::MIN, f64::max);
                        let mut sums = vec![0.0; head_size];
                        let mut total = learned.map_or(0.0, |logit| (logit - highest).exp());
                        for (score, &row) in scores.iter().zip(&seen) {
                            let weight = (score - highest).exp();
                            sums.iter_mut()
                                .zip(&values[row][start..])
                                .for_each(|(sum, &v)| *sum += weight * f64::from(v));
                            total += weight;
                        }
                        sums.into_iter().map(move |sum| (sum / total) as f32)
                    });
                outputs.push(heads.collect());
            }
        }
        self.store(*output, outputs);
    }

    /// The `[kv_heads, head_size]` row of each position, as the queries of a segment see it.
    fn visible_rows(&self, attention: &Attention, side: Side, segment: &Segment) -> Table {
        let layout = self.program.layout(attention);
        let page_layout = layout.page(side);
        let mut cache = self.state.caches[attention.cache.0].lock();
        let [keys, values, slots] = cache.regions_mut();
        let (pages, fresh) = match side {
            Side::Key => (keys, self.load(attention.key)),
            Side::Value => (values, self.load(attention.value)),
        };
        let slot = &slots[segment.slot * layout.slot_bytes()..];
        let mut rows =
            vec![vec![0.0; layout.kv_heads() * layout.head_size()]; segment.position + segment.len];
        let window = self.program.window(attention);
        for (position, values) in rows.iter_mut().enumerate().skip(segment.first_visible(window)) {
            let (page_index, row) = (position / PAGE_TOKENS, position % PAGE_TOKENS);
            let is_own_page = page_index == segment.page_index();
            if !page_layout.ty().is_sealed() || !(is_own_page || position < SINK_TOKENS) {
                let page = self.batch.pages(segment, PagePool::of(window))[page_index] as usize;
                page_layout.read_row(&pages[page * page_layout.page_bytes()..], row, values);
            } else if is_own_page && segment.is_whole_page() {
                *values =
                    fresh[segment.first_token + row].iter().map(|&v| to_f16(v).to_f32()).collect();
            } else {
                for (head, values) in values.chunks_mut(layout.head_size()).enumerate() {
                    let sink = layout.sinks_offset(side, head) + 2 * row * page_layout.stride();
                    let offset =
                        if is_own_page { layout.open_offset(side, head, row) } else { sink };
                    F16.decode(&slot[offset..], values);
                }
            }
        }
        rows
    }
}

/// The positions of the listed blocks, and of the token's own if that is unfinished.
fn chosen_positions(list: &[f32], position: usize) -> Vec<usize> {
    let whole = (position + 1) / BLOCK_TOKENS;
    let starts =
        list.iter().take(whole).map(|&block| (block as usize).min(whole - 1) * BLOCK_TOKENS);
    let listed = starts.flat_map(|start| start..start + BLOCK_TOKENS);
    listed.chain(whole * BLOCK_TOKENS..=position).collect()
}

/// One segment's rows on their way into a sealed side of a cache.
struct SealedAppend<'a> {
    layout: &'a CacheLayout,
    side: Side,
    segment: &'a Segment,
    rope: &'a Rope,
    rows: &'a [Vec<f32>],    // [segment.len][kv_heads, head_size]
    queries: &'a [Vec<f32>], // [segment.len][heads, head_size]
}

impl SealedAppend<'_> {
    fn run(&self, page: &mut [u8], slot: &mut [u8]) {
        let Self { layout, side, segment, .. } = *self;
        let page_layout = layout.page(side);
        let (head_size, stride) = (layout.head_size(), page_layout.stride());
        let group = self.queries[0].len() / self.rows[0].len();
        // A whole page must leave the open page alone, so it goes through a slot of its own.
        let mut spare = vec![0; layout.slot_bytes()];
        let put = |slot: &mut [u8], offset: usize, head: &[f32]| {
            slot[offset..][..2 * stride].fill(0);
            F16.encode(&head[..head_size], &mut slot[offset..]);
        };
        for head in 0..layout.kv_heads() {
            for (position, values) in (segment.position..SINK_TOKENS).zip(self.rows) {
                put(
                    slot,
                    layout.sinks_offset(side, head) + 2 * position * stride,
                    &values[head * head_size..],
                );
            }
            let open = if segment.is_whole_page() { &mut spare[..] } else { &mut *slot };
            for (index, row) in segment.rows().enumerate() {
                put(
                    open,
                    layout.open_offset(side, head, row),
                    &self.rows[index][head * head_size..],
                );
                if side == Side::Key {
                    let kept = head * group + (segment.position + index) % group;
                    put(
                        open,
                        layout.query_offset(head, row),
                        &self.queries[index][kept * head_size..],
                    );
                }
            }
            if segment.completes_page() {
                let mut rows = vec![0.0; PAGE_TOKENS * stride];
                let mut scratch = vec![0.0; MetricTables::scratch_len(stride)];
                let metric = (side == Side::Key).then(|| {
                    F16.decode(&open[layout.query_offset(head, 0)..], &mut rows);
                    MetricTables::new(page_layout, self.rope).fit(&mut rows, &mut scratch)
                });
                F16.decode(&open[layout.open_offset(side, head, 0)..], &mut rows);
                let sinks = if segment.page_index() == 0 { SINK_TOKENS } else { 0 };
                page_layout.seal(page, head, &rows, sinks, metric);
            }
        }
    }
}
