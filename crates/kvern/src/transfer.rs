//! Moves the f16 rows that the sealed types keep in a sequence's slot, to and from the host.

use std::ops::Range;

use kvern_formats::{CacheLayout, PAGE_TOKENS, SINK_TOKENS, Side};
use kvern_ops::{CacheId, CacheShape, Region};

use crate::{Result, Session};

/// The bytes of a slot that a sequence of `length` tokens uses, in ascending order. The rest may be
/// left over from another sequence.
fn used_ranges(layout: &CacheLayout, length: usize) -> Vec<Range<usize>> {
    let (heads, rows) = (0..layout.kv_heads(), length % PAGE_TOKENS);
    let mut ranges = Vec::new();
    for side in [Side::Key, Side::Value] {
        for head in heads.clone() {
            let (sinks, open) =
                (layout.sinks_offset(side, head), layout.open_offset(side, head, 0));
            ranges.push(sinks..sinks + (open - sinks) / SINK_TOKENS * length.min(SINK_TOKENS));
            ranges.push(open..layout.open_offset(side, head, rows));
        }
    }
    ranges.extend(heads.map(|head| layout.query_offset(head, 0)..layout.query_offset(head, rows)));
    ranges.retain(|range| !range.is_empty());
    ranges
}

/// For each cache with rows in use: where the slot starts, and the ranges from there.
fn slot_parts(
    shapes: &[CacheShape],
    slot: usize,
    length: usize,
) -> impl Iterator<Item = (CacheId, usize, Vec<Range<usize>>)> {
    let parts = shapes.iter().enumerate().filter_map(move |(index, shape)| {
        let layout = shape.layout()?;
        Some((CacheId(index), slot * layout.slot_bytes(), used_ranges(layout, length)))
    });
    parts.filter(|(_, _, ranges)| !ranges.is_empty())
}

// A GPU is waited for at each transfer, so a layer's rows move in one, with the gaps between them.
impl Session {
    /// The size of what [`Self::read_slot`] gives.
    pub(crate) fn slot_rows_bytes(&self, length: usize) -> usize {
        let ranges = slot_parts(&self.shapes, 0, length).flat_map(|(_, _, ranges)| ranges);
        ranges.map(|range| range.len()).sum()
    }

    /// The rows that a slot holds for a sequence of `length` tokens. For whole pages, these are
    /// the sinks alone.
    pub(crate) fn read_slot(&mut self, slot: usize, length: usize) -> Result<Vec<u8>> {
        let (mut rows, mut whole) = (Vec::with_capacity(self.slot_rows_bytes(length)), Vec::new());
        for (cache, offset, ranges) in slot_parts(&self.shapes, slot, length) {
            whole.resize(ranges[ranges.len() - 1].end, 0);
            self.executor.read_cache(cache, Region::Slots, offset, &mut whole)?;
            ranges.into_iter().for_each(|range| rows.extend_from_slice(&whole[range]));
        }
        Ok(rows)
    }

    /// Puts what [`Self::read_slot`] gave for `length` tokens into any slot.
    pub(crate) fn write_slot(&mut self, slot: usize, length: usize, mut rows: &[u8]) -> Result<()> {
        let mut whole = Vec::new();
        for (cache, offset, ranges) in slot_parts(&self.shapes, slot, length) {
            whole.clear();
            for range in ranges {
                let (taken, rest) = rows.split_at(range.len());
                whole.resize(range.start, 0);
                whole.extend_from_slice(taken);
                rows = rest;
            }
            self.executor.write_cache(cache, Region::Slots, offset, &whole)?;
        }
        Ok(())
    }
}
