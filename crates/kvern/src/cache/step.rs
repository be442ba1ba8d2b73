//! Extending sequences. A step is put together, computed, and then committed.
//!
//! Computing writes only rows and states that no sequence holds yet. So a step that fails, or that
//! is never committed, changes nothing. No sequence may change between the two.

use std::ops::Range;

use kvern_formats::PAGE_TOKENS;
use kvern_ops::{PagePool, Span};

use super::Cache;
use crate::Result;

/// One sequence's part of the step.
pub(super) struct Pending {
    slot: usize,
    /// Where its tokens are in the batch.
    tokens: Range<usize>,
    anchor: Option<usize>,
}

impl Cache {
    /// Starts an empty step, in place of any that was not committed.
    pub fn begin_step(&mut self) {
        self.batch.clear();
        self.pending.clear();
    }

    /// Allocates what the `index`-th sequence of a step needs in order to reach `length` tokens.
    /// That is more than [`Self::reserve`] sets aside: its window's next pages, and a state to end in.
    pub(super) fn reserve_in_step(
        &mut self,
        index: usize,
        slot: usize,
        length: usize,
    ) -> Result<()> {
        self.reserve(slot, length)?;
        let executor = &mut *self.executor;
        if self.retention.has_state {
            self.pool.ensure_free_states(executor, index + 1)?;
        }
        if self.retention.window.is_some() {
            let table = &mut self.sequences[slot].window_pages;
            self.pool.extend_table(
                executor,
                PagePool::Window,
                table,
                length.div_ceil(PAGE_TOKENS),
            )?;
        }
        Ok(())
    }

    /// Adds a sequence's next tokens to the step, of which the last `outputs` give logits. An
    /// `anchor` is a position among them at which to pin a checkpoint.
    pub fn push(
        &mut self,
        slot: usize,
        tokens: &[u32],
        outputs: usize,
        anchor: Option<usize>,
    ) -> Result<()> {
        let index = self.pending.len();
        let position = self.tokens(slot).len();
        self.reserve_in_step(index, slot, position + tokens.len())?;
        let sequence = &self.sequences[slot];
        let mut span = Span::new(tokens, position, slot, &sequence.pages)
            .with_window_pages(&sequence.window_pages)
            .with_outputs(outputs);
        span.states = self.pool.free_state(index).map(|to| (sequence.state, to));
        let first = self.batch.tokens().len();
        self.batch.push(span)?;
        self.pending.push(Pending { slot, tokens: first..first + tokens.len(), anchor });
        Ok(())
    }

    /// How many of the step's tokens give logits.
    pub fn outputs(&self) -> usize {
        self.batch.outputs().len()
    }

    /// Runs ops of the program on the step. A GPU may still be working when this returns.
    pub fn compute(&mut self, ops: Range<usize>) -> Result<()> {
        Ok(self.executor.run(&self.batch, ops)?)
    }

    /// Gives each sequence the tokens that have been computed for it.
    pub fn commit(&mut self) {
        // All the new states are taken before any old one is freed, which would reorder the free ones.
        for _ in self.batch.recurrences() {
            self.pool.take_state();
        }
        for (index, Pending { slot, tokens, anchor }) in self.pending.drain(..).enumerate() {
            let tokens = &self.batch.tokens()[tokens];
            let state = self.batch.recurrences().get(index).map(|span| span.to);
            self.sequences[slot].advance(&self.retention, &mut self.pool, tokens, state, anchor);
        }
    }
}
