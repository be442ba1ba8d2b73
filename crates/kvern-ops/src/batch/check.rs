//! The bounds on a batch's indices, which kernels rely on.

use std::ops::Range;

use kvern_formats::{BLOCK_TOKENS, NgramTable, PAGE_TOKENS};

use super::Batch;
use crate::error::require;
use crate::{CacheShape, Capacity, Embed, Op, PagePool, Program, Result};

impl Batch {
    /// Checks that running `ops` on this batch stays inside every buffer, table and cache.
    /// Every executor calls this before it touches anything.
    pub fn check(&self, program: &Program, ops: &Range<usize>, capacity: Capacity) -> Result<()> {
        let limits = program.limits();
        let (tokens, outputs) = (self.tokens.len(), self.outputs.len());
        require!(tokens <= limits.tokens, "{tokens} tokens do not fit a step of {}", limits.tokens);
        require!(
            outputs <= limits.outputs,
            "{outputs} outputs do not fit a step of {}",
            limits.outputs
        );
        require!(
            ops.start <= ops.end && ops.end <= program.ops().len(),
            "there are no ops {ops:?}"
        );
        let (mut has_full, mut widest, mut has_states) = (false, None, false);
        for op in &program.ops()[ops.clone()] {
            match op.cache().map(|id| &program.caches()[id.0].shape) {
                Some(CacheShape::Full(_) | CacheShape::Index(_)) => has_full = true,
                Some(CacheShape::Window(_, window)) => widest = widest.max(Some(*window)),
                Some(CacheShape::State(_)) => has_states = true,
                None => {}
            }
            let (what, count, beyond) = match op {
                Op::Embed(Embed { table, .. }) => {
                    ("token", table.rows(), first_beyond(&self.tokens, table.rows()))
                }
                Op::SetRows { source, target } => {
                    let (given, rows) = (self.row_indices.len(), program.buffer(*source)?.max_rows);
                    require!(
                        given <= rows,
                        "{given} row indices were given for {rows} source rows"
                    );
                    let rows = program.buffer(*target)?.max_rows;
                    ("row index", rows, first_beyond(&self.row_indices, rows))
                }
                Op::EmbedNgrams(_) => {
                    let count = NgramTable::ID_LIMIT;
                    ("token", count, first_beyond(&self.tokens, count))
                }
                Op::Indexer(op) => {
                    let count = op.score_room * BLOCK_TOKENS;
                    let last = self.segments.iter().map(|it| it.position + it.len - 1).max();
                    ("position", count, last.filter(|&last| last >= count).map(|last| last as u32))
                }
                // No other op takes an index from the batch's tokens or row indices.
                Op::Project(_)
                | Op::GatedProject(_)
                | Op::Experts(_)
                | Op::Append(_)
                | Op::Attend(_)
                | Op::Normalize(_)
                | Op::Elementwise(_)
                | Op::Convolve(_)
                | Op::GatedLinearAttn(_)
                | Op::GatedDeltaNet(_)
                | Op::TopK(_)
                | Op::Rotate(_)
                | Op::Streams(_)
                | Op::SelectRows { .. }
                | Op::Cpy { .. } => continue,
            };
            require!(
                beyond.is_none(),
                "{what} {} is out of range: there are {count}",
                beyond.unwrap_or(0)
            );
        }
        if has_full {
            self.check_pages(None, capacity)?;
        }
        if widest.is_some() {
            self.check_pages(widest, capacity)?;
        }
        if has_states { self.check_states(capacity.states) } else { Ok(()) }
    }

    fn check_pages(&self, window: Option<usize>, capacity: Capacity) -> Result<()> {
        let pool = PagePool::of(window);
        let count = capacity.pages_in(pool).min(Self::NO_PAGE as usize);
        for span in self.segments.chunk_by(|a, b| a.slot == b.slot) {
            let first = span[0].first_visible(window) / PAGE_TOKENS;
            let beyond = first_beyond(&self.pages(&span[span.len() - 1], pool)[first..], count);
            require!(beyond != Some(Self::NO_PAGE), "a span lacks pages of the {pool:?} pool");
            require!(
                beyond.is_none(),
                "page {} is not among the {count} reserved",
                beyond.unwrap_or(0)
            );
            let (slot, slots) = (span[0].slot, capacity.slots);
            require!(slot < slots, "slot {slot} is not among the {slots} reserved");
        }
        Ok(())
    }

    fn check_states(&self, count: usize) -> Result<()> {
        let covered: usize = self.recurrences.iter().map(|span| span.len).sum();
        require!(covered == self.tokens.len(), "a span names no states for the recurrent ops");
        let spans = self.recurrences.iter().chain(&self.prefixes);
        for state in spans.flat_map(|span| [span.from, Some(span.to)]).flatten() {
            require!(state < count, "state {state} is not among the {count} reserved");
        }
        Ok(())
    }
}

fn first_beyond(ids: &[u32], count: usize) -> Option<u32> {
    ids.iter().copied().find(|&id| id as usize >= count)
}
