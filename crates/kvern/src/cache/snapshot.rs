//! A sequence as bytes, the same on every device: its [`arrays`](super::arrays), and then its slot's rows.

use kvern_formats::PAGE_TOKENS;
use kvern_ops::{Batch, PagePool};

use super::Cache;
use super::arrays::are_finite;
use super::sequence::Checkpoint;
use crate::{CacheType, Result};

/// All that decides which pages and states a snapshot has.
pub(crate) struct Outline {
    pub tokens: Vec<u32>,
    /// Each one's position, in ascending order, and whether it is pinned.
    pub checkpoints: Vec<(usize, bool)>,
}

impl Cache {
    pub fn outline(&self, slot: usize) -> Outline {
        let sequence = &self.sequences[slot];
        let checkpoints = sequence.checkpoints.iter().map(|kept| (kept.position, kept.is_pinned));
        Outline { tokens: sequence.tokens.clone(), checkpoints: checkpoints.collect() }
    }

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

    /// Gives `write` a sequence's snapshot, a piece at a time.
    pub fn export(
        &mut self,
        slot: usize,
        mut write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let outline = self.outline(slot);
        let length = outline.tokens.len();
        let mut bytes = Vec::new();
        for array in self.arrays(&outline) {
            let size = array.item_bytes;
            let runs = array.runs(&self.sequences[slot]);
            for (index, &(first, count)) in runs.iter().enumerate() {
                bytes.resize(count * size, 0);
                self.executor.read_cache(array.cache, array.region, first * size, &mut bytes)?;
                if index + 1 == runs.len() {
                    array.clear_unused_rows(&mut bytes[(count - 1) * size..], length);
                }
                write(&bytes)?;
            }
        }
        write(&self.read_slot(slot, length)?[..self.slot_rows_bytes(length)])
    }

    /// Replaces a busy sequence by a snapshot that has been checked, whose next bytes `read` gives.
    /// After a failure the sequence is empty.
    pub fn import(
        &mut self,
        slot: usize,
        outline: &Outline,
        read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.rewind(slot, 0);
        let outcome = self.lay_out(slot, outline).and_then(|()| self.fill(slot, outline, read));
        if outcome.is_err() {
            self.rewind(slot, 0);
        }
        outcome
    }

    /// Gives an empty sequence an outline's tokens and checkpoints, with pages and states to fill.
    fn lay_out(&mut self, slot: usize, outline: &Outline) -> Result<()> {
        let length = outline.tokens.len();
        let in_window = self.saved_window_pages(outline);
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

    fn fill(
        &mut self,
        slot: usize,
        outline: &Outline,
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let length = outline.tokens.len();
        let mut bytes = Vec::new();
        for array in self.arrays_of(0..self.shapes.len(), outline) {
            for (first, count) in array.runs(&self.sequences[slot]) {
                bytes.resize(count * array.item_bytes, 0);
                match array.cache.0 < self.saved_caches {
                    true => read(&mut bytes)?,
                    false => bytes.fill(0),
                }
                self.executor.write_cache(
                    array.cache,
                    array.region,
                    first * array.item_bytes,
                    &bytes,
                )?;
            }
        }
        bytes.resize(self.slot_rows_bytes(length), 0);
        read(&mut bytes)?;
        self.write_slot(slot, length, &bytes)?;
        Ok(self.executor.finish()?)
    }
}
