//! An engine's slots. Each has a sequence, which stays after its request until another needs the room.

use std::path::Path;

use super::job::Job;
use super::{Engine, Event, RequestId};
use crate::error::require;
use crate::saved::CheckedFile;
use crate::{Error, Result, Saved, SequenceId};

/// Its index is also that of its sequence in the session.
pub(super) struct Slot {
    pub sequence: SequenceId,
    pub job: Option<Job>,
    /// When its last request ended, by the clock of the prefixes. Zero for an empty one.
    pub used: u64,
}

impl Slot {
    pub fn new(sequence: SequenceId) -> Self {
        Self { sequence, job: None, used: 0 }
    }

    pub fn request(&self) -> Option<RequestId> {
        self.job.as_ref().map(|job| job.id)
    }
}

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
}

impl Engine {
    /// Every slot, in order.
    pub fn slots(&self) -> Vec<SlotInfo> {
        let slots = self.slots.iter().zip(&self.session.sequences);
        Vec::from_iter(slots.map(|(slot, sequence)| SlotInfo {
            request: slot.request(),
            tokens: sequence.tokens.len(),
            generated_tokens: slot.job.as_ref().map_or(0, |job| job.summary.generated_tokens),
        }))
    }

    /// Writes an idle slot's sequence to a file, as [`Session::save`](crate::Session::save) does.
    pub fn save_slot(&mut self, slot: usize, path: &Path) -> Result<Saved> {
        self.session.save(self.idle_sequence(slot)?, path)
    }

    /// Reads a file into an idle slot, as [`Session::restore`](crate::Session::restore) does.
    /// Requests in any slot can then reuse it.
    pub fn restore_slot(&mut self, slot: usize, path: &Path) -> Result<Saved> {
        let sequence = self.idle_sequence(slot)?;
        let file = CheckedFile::open(path, &self.session)?;
        let pages = self.session.retention.capacity(file.tokens()).pages;
        if self.running_pages().len() + pages > self.pool_pages {
            return Err(Error::PoolFull);
        }
        self.clear(slot);
        self.evict(pages, slot);
        let saved = file.load(&mut self.session, sequence)?;
        self.vacate(slot);
        Ok(saved)
    }

    /// Empties an idle slot, drops the pages that no other text shares from the cache, and returns
    /// how many tokens it held.
    pub fn erase_slot(&mut self, slot: usize) -> Result<usize> {
        let sequence = self.idle_sequence(slot)?;
        let tokens = self.session.tokens(sequence)?.len();
        self.prefixes.forget(&mut self.session, sequence)?;
        self.clear(slot);
        Ok(tokens)
    }

    pub(super) fn check_slot(&self, slot: usize) -> Result<()> {
        let last = self.slots.len() - 1;
        require!(slot <= last, "there is no slot {slot}: they are numbered 0 to {last}");
        Ok(())
    }

    fn idle_sequence(&self, slot: usize) -> Result<SequenceId> {
        self.check_slot(slot)?;
        require!(self.slots[slot].job.is_none(), "slot {slot} is running a request");
        Ok(self.slots[slot].sequence)
    }

    /// The running slots, oldest request first.
    pub(super) fn running(&self) -> Vec<usize> {
        let mut running = Vec::from_iter(0..self.slots.len());
        running.retain(|&slot| self.slots[slot].job.is_some());
        running.sort_unstable_by_key(|&slot| self.slots[slot].request());
        running
    }

    /// Takes the job out of a slot, and offers what it computed to later requests.
    pub(super) fn vacate(&mut self, slot: usize) -> Option<Job> {
        // Pages that were set aside for the rest of a prompt go back.
        self.shorten(slot, usize::MAX);
        self.publish(slot, true);
        self.slots[slot].used = self.prefixes.tick();
        self.slots[slot].job.take()
    }

    pub(super) fn fail(&mut self, slot: usize, error: Error) {
        // What a failed request has computed may be its cause, so none of it is offered.
        if let Err(error) = self.prefixes.forget(&mut self.session, self.slots[slot].sequence) {
            tracing::warn!("could not drop a failed request's pages: {error}");
        }
        self.clear(slot);
        if let Some(job) = self.slots[slot].job.take() {
            self.events.push((job.id, Event::Failed(error)));
        }
    }

    /// A failure costs only reuse. If the device is at fault, the next step says so.
    pub(super) fn publish(&mut self, slot: usize, is_done: bool) {
        let sequence = self.slots[slot].sequence;
        if let Err(error) = self.prefixes.publish(&mut self.session, sequence, is_done) {
            tracing::warn!("a prompt could not be kept for reuse: {error}");
        }
    }

    /// Empties a slot's sequence. Its full pages stay in the cache.
    pub(super) fn clear(&mut self, slot: usize) {
        self.shorten(slot, 0);
        self.slots[slot].used = 0;
    }

    pub(super) fn shorten(&mut self, slot: usize, length: usize) {
        let session = &mut self.session;
        session.sequences[slot].rewind(&session.retention, &mut session.pool, length);
    }
}
