//! A sequence as bytes, the same on every device: its [`arrays`](super::arrays), and then its slot's rows.

use std::collections::VecDeque;

use kvern_formats::PAGE_TOKENS;
use kvern_ops::{Batch, PagePool};

use super::arrays::{Array, are_finite};
use super::sequence::Checkpoint;
use super::{Cache, Layout};
use crate::{CacheType, Result};

/// All that decides which pages and states a snapshot has.
pub(crate) struct Outline {
    pub tokens: Vec<u32>,
    /// Each one's position, in ascending order, and whether it is pinned.
    pub checkpoints: Vec<(usize, bool)>,
}

/// A snapshot on its way out of the cache or into it, a piece at a time. Its sequence must stay as it is meanwhile.
pub(crate) struct Snapshot {
    slot: usize,
    length: usize,
    arrays: Vec<Array>,
    /// Those that are left: the index of each one's array, its first item, and how many it has.
    runs: VecDeque<(usize, usize, usize)>,
    /// The size of the last piece, until that has moved.
    rows_bytes: Option<usize>,
}

impl Snapshot {
    /// Of those that are left.
    pub fn piece_sizes(&self) -> Vec<usize> {
        let runs = self.runs.iter().map(|&(array, _, count)| count * self.arrays[array].item_bytes);
        runs.chain(self.rows_bytes).collect()
    }

    pub fn has_ended(&self) -> bool {
        self.rows_bytes.is_none()
    }
}

impl Layout {
    /// The first checkpoint that no sequence of this cache could have, if there is one.
    pub fn impossible_checkpoint(&self, outline: &Outline) -> Option<usize> {
        let mut last = 0;
        outline.checkpoints.iter().map(|&(position, _)| position).find(|&position| {
            let is_in_order = (last + 1..=outline.tokens.len()).contains(&position);
            last = position;
            !(self.retention.forgets() && is_in_order && position.is_multiple_of(PAGE_TOKENS))
        })
    }

    pub fn snapshot_bytes(&self, outline: &Outline) -> u64 {
        let arrays = self.arrays(outline);
        let sizes =
            arrays.iter().map(|array| array.item_bytes as u64 * array.positions.len() as u64);
        sizes.sum::<u64>() + self.slot_rows_bytes(outline.tokens.len()) as u64
    }

    /// Whether every number is finite, in the snapshot whose next bytes `read` gives.
    pub fn is_snapshot_finite<E>(
        &self,
        outline: &Outline,
        mut read: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<bool, E> {
        let mut item = Vec::new();
        for array in self.arrays(outline) {
            item.resize(array.item_bytes, 0);
            for _ in &array.positions {
                read(&mut item)?;
                if !array.is_finite(&item) {
                    return Ok(false);
                }
            }
        }
        item.resize(self.slot_rows_bytes(outline.tokens.len()), 0);
        read(&mut item)?;
        Ok(are_finite(CacheType::F16, &item))
    }
}

impl Cache {
    pub fn outline(&self, slot: usize) -> Outline {
        let sequence = &self.sequences[slot];
        let checkpoints = sequence.checkpoints.iter().map(|kept| (kept.position, kept.is_pinned));
        Outline { tokens: sequence.tokens.clone(), checkpoints: checkpoints.collect() }
    }

    pub fn begin_export(&self, slot: usize) -> Snapshot {
        let outline = self.outline(slot);
        let (length, arrays) = (outline.tokens.len(), self.layout.arrays(&outline));
        let mut runs = VecDeque::new();
        for (index, array) in arrays.iter().enumerate() {
            let own = array.runs(&self.sequences[slot]);
            runs.extend(own.into_iter().map(|(first, count)| (index, first, count)));
        }
        Snapshot {
            slot,
            length,
            arrays,
            runs,
            rows_bytes: Some(self.layout.slot_rows_bytes(length)),
        }
    }

    /// `None` after the last piece.
    pub fn export_next(&mut self, snapshot: &mut Snapshot) -> Result<Option<Vec<u8>>> {
        let Some((index, first, count)) = snapshot.runs.pop_front() else {
            let Some(len) = snapshot.rows_bytes.take() else { return Ok(None) };
            let mut rows = self.read_slot(snapshot.slot, snapshot.length)?;
            rows.truncate(len);
            return Ok(Some(rows));
        };
        let array = &snapshot.arrays[index];
        let size = array.item_bytes;
        let mut bytes = vec![0; count * size];
        self.executor.read_cache(array.cache, array.region, first * size, &mut bytes)?;
        if snapshot.runs.front().is_none_or(|&(next, ..)| next != index) {
            array.clear_unused_rows(&mut bytes[(count - 1) * size..], snapshot.length);
        }
        Ok(Some(bytes))
    }

    /// Starts to replace a busy sequence by a snapshot that has been checked. After a failure here or in
    /// [`Self::import_next`], the sequence is empty.
    pub fn begin_import(&mut self, slot: usize, outline: &Outline) -> Result<Snapshot> {
        self.rewind(slot, 0);
        self.lay_out(slot, outline).inspect_err(|_| self.empty(slot))?;
        Ok(self.begin_export(slot))
    }

    /// Whether some of a sequence's pages still hold what is on its way to the tiers. An import that
    /// waits for that lets it leave in slices.
    pub fn is_spilling(&self, slot: usize) -> bool {
        self.has_departures_in(&self.sequences[slot].pages)
    }

    /// Takes the next of [`Snapshot::piece_sizes`], or the failure to read it.
    pub fn import_next(&mut self, snapshot: &mut Snapshot, piece: Result<Vec<u8>>) -> Result<()> {
        let outcome = piece.and_then(|bytes| self.write_piece(snapshot, &bytes));
        outcome.inspect_err(|_| self.empty(snapshot.slot))
    }

    fn write_piece(&mut self, snapshot: &mut Snapshot, bytes: &[u8]) -> Result<()> {
        let slot = snapshot.slot;
        if self.has_entries_to_store() {
            self.clear_for_writing(self.sequences[slot].pages.clone())?;
        }
        if let Some((index, first, _)) = snapshot.runs.pop_front() {
            let Array { cache, region, item_bytes, .. } = snapshot.arrays[index];
            return Ok(self.executor.write_cache(cache, region, first * item_bytes, bytes)?);
        }
        snapshot.rows_bytes = None;
        let unsaved = self.layout.saved_caches..self.layout.shapes.len();
        for array in self.layout.arrays_of(unsaved, &self.outline(slot)) {
            for (first, count) in array.runs(&self.sequences[slot]) {
                let zeros = vec![0; count * array.item_bytes];
                self.executor.write_cache(
                    array.cache,
                    array.region,
                    first * array.item_bytes,
                    &zeros,
                )?;
            }
        }
        self.write_slot(slot, snapshot.length, bytes)?;
        Ok(self.executor.finish()?)
    }

    /// Gives an empty sequence an outline's tokens and checkpoints, with pages and states to fill.
    pub(super) fn lay_out(&mut self, slot: usize, outline: &Outline) -> Result<()> {
        let length = outline.tokens.len();
        let in_window = self.layout.saved_window_pages(outline);
        let state_count = if self.retention.has_state { outline.resumable().len() } else { 0 };
        self.reserve_evicting(slot, length)?;
        self.retry_evicting(|Self { pool, executor, .. }| {
            pool.ensure_free_states(&mut **executor, state_count)?;
            Ok(pool.ensure_free(&mut **executor, PagePool::Window, in_window.len())?)
        })?;
        let mut taken = Vec::new();
        self.pool.extend_table(
            &mut *self.executor,
            PagePool::Window,
            &mut taken,
            in_window.len(),
        )?;

        let sequence = &mut self.sequences[slot];
        if self.retention.window.is_some() {
            sequence.window_pages.resize(length.div_ceil(PAGE_TOKENS), Batch::NO_PAGE);
        }
        for (index, page) in in_window.into_iter().zip(taken) {
            sequence.window_pages[index] = page;
        }
        let states = Vec::from_iter((0..state_count).map(|_| self.pool.take_state()));
        sequence.state = states.last().copied();
        for (index, &(position, is_pinned)) in outline.checkpoints.iter().enumerate() {
            let state = states.get(index).copied();
            sequence.checkpoints.push(Checkpoint { position, state, is_pinned });
        }
        sequence.tokens.extend(&outline.tokens);
        Ok(())
    }
}
