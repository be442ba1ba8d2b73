//! Moves the f16 rows that the sealed types keep in a sequence's slot, to and from the host.

use std::ops::Range;

use kvern_formats::{CacheLayout, PAGE_TOKENS, SINK_TOKENS, Side};
use kvern_ops::{CacheId, CacheRange, Region};

use super::{Cache, Layout};
use crate::Result;

/// The bytes of a slot that a sequence of `length` tokens uses, in ascending order. The rest may be
/// left over from another sequence.
fn used_ranges(layout: &CacheLayout, length: usize) -> Vec<Range<usize>> {
    let heads = 0..layout.kv_heads();
    let open_rows = length % PAGE_TOKENS;
    let mut ranges = Vec::new();
    for side in [Side::Key, Side::Value] {
        for head in heads.clone() {
            let sinks = layout.sinks_offset(side, head);
            let open = layout.open_offset(side, head, 0);
            let open_end = layout.open_offset(side, head, open_rows);
            if length >= SINK_TOKENS {
                ranges.push(sinks..open_end);
            } else {
                ranges
                    .extend([sinks..sinks + (open - sinks) / SINK_TOKENS * length, open..open_end]);
            }
        }
    }
    ranges.extend(
        heads.map(|head| layout.query_offset(head, 0)..layout.query_offset(head, open_rows)),
    );
    ranges.retain(|range| !range.is_empty());
    ranges
}

impl Layout {
    /// The same over all layers.
    fn slot_ranges(&self, slot: usize, length: usize) -> Vec<CacheRange> {
        let mut ranges = Vec::new();
        for (index, shape) in self.shapes.iter().enumerate() {
            let Some(layout) = shape.layout() else { continue };
            let start = slot * layout.slot_bytes();
            ranges.extend(used_ranges(layout, length).into_iter().map(|used| CacheRange {
                cache: CacheId(index),
                region: Region::Slots,
                bytes: start + used.start..start + used.end,
            }));
        }
        ranges
    }

    /// How much of what [`Cache::read_slot`] gives a snapshot holds, from its start.
    pub(super) fn slot_rows_bytes(&self, length: usize) -> usize {
        let saved =
            self.slot_ranges(0, length).into_iter().filter(|it| it.cache.0 < self.saved_caches);
        saved.map(|range| range.bytes.len()).sum()
    }

    /// The size of what [`Cache::read_slot`] gives for whole pages.
    pub(super) fn sinks_bytes(&self) -> usize {
        self.slot_ranges(0, PAGE_TOKENS).iter().map(|range| range.bytes.len()).sum()
    }
}

impl Cache {
    /// The rows that a slot holds for a sequence of `length` tokens. For whole pages, these are
    /// the sinks alone.
    pub(super) fn read_slot(&mut self, slot: usize, length: usize) -> Result<Vec<u8>> {
        let ranges = self.layout.slot_ranges(slot, length);
        let mut rows = vec![0; ranges.iter().map(|range| range.bytes.len()).sum()];
        self.executor.read_cache_ranges(&ranges, &mut rows)?;
        Ok(rows)
    }

    /// Puts what [`Self::read_slot`] gave for `length` tokens into any slot. Zeros stand in for
    /// what a snapshot leaves out.
    pub(super) fn write_slot(&mut self, slot: usize, length: usize, rows: &[u8]) -> Result<()> {
        let ranges = self.layout.slot_ranges(slot, length);
        let mut rows = rows.to_vec();
        rows.resize(ranges.iter().map(|range| range.bytes.len()).sum(), 0);
        Ok(self.executor.write_cache_ranges(&ranges, &rows)?)
    }
}
