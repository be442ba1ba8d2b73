//! An engine's slots. Each has a sequence, which stays after its request until another needs the room.

use std::path::Path;

use super::scheduler::publish;
use super::{Engine, RequestId};
use crate::error::require;
use crate::saved::{CheckedFile, Target};
use crate::{Error, Result, Saved};

/// What one of an [`Engine`]'s slots holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotInfo {
    /// The request that runs in it.
    pub request: Option<RequestId>,
    /// The length of its sequence.
    pub tokens: usize,
    /// How many tokens the running request has generated.
    pub generated_tokens: usize,
    /// How many more it may, if it has a limit.
    pub remaining_tokens: Option<usize>,
}

impl Engine {
    /// Every slot, in order.
    pub fn slots(&self) -> Vec<SlotInfo> {
        Vec::from_iter(self.scheduler.slots().iter().map(|slot| SlotInfo {
            request: slot.task.as_ref().map(|task| task.id),
            tokens: self.session.cache().tokens(slot.sequence).len(),
            generated_tokens:
                slot.task.as_ref().map_or(0, |task| task.job.summary.generated_tokens),
            remaining_tokens: slot.task.as_ref().and_then(|task| task.job.remaining_tokens()),
        }))
    }

    /// Writes an idle slot's sequence to a file, as [`Session::save`](crate::Session::save) does.
    pub fn save_slot(&mut self, slot: usize, path: &Path) -> Result<Saved> {
        self.idle_sequence(slot)?;
        self.save_any_slot(slot, path)
    }

    /// The same for one that may be running.
    pub(crate) fn save_any_slot(&mut self, slot: usize, path: &Path) -> Result<Saved> {
        self.settle();
        let outcome = self.session.save_slot(self.scheduler.slots()[slot].sequence, path);
        outcome.inspect_err(|error| self.check_device(error))
    }

    /// Reads a file into an idle slot, as [`Session::restore`](crate::Session::restore) does.
    /// Requests in any slot can then reuse it.
    pub fn restore_slot(&mut self, slot: usize, path: &Path) -> Result<Saved> {
        let sequence = self.idle_sequence(slot)?;
        let file = CheckedFile::open(path, &Target::of(&self.session))?;
        let cache = self.session.cache_mut();
        if !cache.has_room_for_length(file.saved().tokens) {
            return Err(Error::PoolFull);
        }
        cache.mark_busy(sequence);
        let outcome = file.load(cache, sequence);
        publish(cache, sequence, true);
        cache.retire(sequence);
        outcome.inspect_err(|error| self.check_device(error))
    }

    /// Empties an idle slot, drops the pages that no other text shares from the cache and its tiers, and returns
    /// how many tokens it held.
    pub fn erase_slot(&mut self, slot: usize) -> Result<usize> {
        let sequence = self.idle_sequence(slot)?;
        let cache = self.session.cache_mut();
        let tokens = cache.tokens(sequence).len();
        cache.erase(sequence);
        cache.retire(sequence);
        Ok(tokens)
    }

    pub(super) fn check_slot(&self, slot: usize) -> Result<()> {
        let last = self.scheduler.slots().len() - 1;
        require!(slot <= last, "there is no slot {slot}: they are numbered 0 to {last}");
        Ok(())
    }

    /// The sequence of a slot that is idle, once the cache is free to change.
    pub(super) fn idle_sequence(&mut self, slot: usize) -> Result<usize> {
        self.check_slot(slot)?;
        self.settle();
        let found = &self.scheduler.slots()[slot];
        require!(found.task.is_none(), "slot {slot} is running a request");
        require!(!found.is_held, "slot {slot} is being saved or restored");
        Ok(found.sequence)
    }
}
