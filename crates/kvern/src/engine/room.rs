//! Who gets the pool's pages.
//!
//! A request starts once there are pages for its whole prompt. Pages that are only kept for later
//! give way, least recently used first. When running texts outgrow the pool, the youngest waits
//! again. One request always fits alone, so the oldest never stops.

use std::collections::HashSet;
use std::time::Instant;

use kvern_formats::PAGE_TOKENS;

use super::Engine;
use super::job::Job;
use crate::{Error, Result, ops};

impl Engine {
    /// Gives each running request the pages for its next token.
    pub(super) fn keep_room(&mut self) {
        for slot in self.running() {
            while self.slots[slot].job.is_some() {
                match self.reserve(slot) {
                    Ok(true) => break,
                    Ok(false) => self.preempt_youngest(),
                    Err(error) => self.fail(slot, error),
                }
            }
        }
    }

    /// Starts waiting requests, while there are slots and pages for them.
    pub(super) fn admit(&mut self) {
        for id in Vec::from_iter(self.waiting.keys().copied()) {
            if self.slots.iter().all(|slot| slot.job.is_some()) {
                return;
            }
            let Some(slot) = self.choose_slot(&self.waiting[&id]) else { continue };
            // Later requests wait behind one that does not fit, or a long prompt might never start.
            if !self.has_room_for(&self.waiting[&id]) {
                return;
            }
            self.slots[slot].job = self.waiting.remove(&id);
            match self.start(slot) {
                Ok(true) => {}
                Ok(false) => return self.preempt(slot),
                Err(error) => self.fail(slot, error),
            }
        }
    }

    /// The idle slot whose text the request goes on from, or else the least recently used.
    fn choose_slot(&self, job: &Job) -> Option<usize> {
        let is_wanted = |slot: usize| job.slot.is_none_or(|wanted| wanted == slot);
        let idle =
            (0..self.slots.len()).filter(|&it| self.slots[it].job.is_none() && is_wanted(it));
        idle.min_by_key(|&slot| {
            let sequence = &self.session.sequences[slot];
            let reusable = sequence.reusable(&self.session.retention, &job.tokens);
            let continues =
                job.reuse && 2 * reusable >= job.tokens.len().min(sequence.tokens.len());
            (std::cmp::Reverse(if continues { reusable } else { 0 }), self.slots[slot].used)
        })
    }

    fn has_room_for(&self, job: &Job) -> bool {
        let running = self.running_pages();
        let found = self.prefixes.find(&self.session, &job.tokens);
        let shared = self.prefixes.pages(&found).filter(|page| job.reuse && running.contains(page));
        let needed = self.session.retention.capacity(job.tokens.len()).pages - shared.count();
        running.is_empty() || running.len() + needed <= self.pool_pages
    }

    /// Readies the sequence of a job that has just got its slot. False if its pages are lacking.
    fn start(&mut self, slot: usize) -> Result<bool> {
        let Some(job) = &mut self.slots[slot].job else { return Ok(true) };
        job.started.get_or_insert_with(Instant::now);
        let (retention, end) = (self.session.retention, job.tokens.len());
        let own = self.session.sequences[slot].reusable(&retention, &job.tokens);
        let found = self.prefixes.find(&self.session, &job.tokens);
        let (own, cached) = if job.reuse { (own, found.tokens()) } else { (0, 0) };
        let start = own.max(cached);
        // Where two texts have parted, a third is likely to.
        let fork = (found.common > start && retention.checkpoints > 1).then_some(found.common);
        job.anchors = Vec::from_iter(fork.into_iter().chain(retention.prompt_anchor(start..end)));
        job.anchors.sort_unstable();
        job.anchors.dedup();
        if cached > own {
            self.prefixes.adopt(&mut self.session, self.slots[slot].sequence, &found)?;
        } else {
            self.shorten(slot, own);
        }
        self.reserve(slot)
    }

    /// Sets pages aside for all of a job's tokens. False if running requests hold too many.
    pub(super) fn reserve(&mut self, slot: usize) -> Result<bool> {
        let length = self.slots[slot].job.as_ref().map_or(0, |job| job.tokens.len());
        let wanted = self.session.retention.capacity(length).pages;
        let missing = wanted.saturating_sub(self.session.sequences[slot].pages.len());
        if self.session.pool.taken_pages() + missing > self.pool_pages {
            if wanted > self.pool_pages {
                let context = self.pool_pages * PAGE_TOKENS;
                return Err(Error::ContextFull { tokens: length, context });
            }
            if self.running_pages().len() + missing > self.pool_pages {
                return Ok(false);
            }
            self.evict(missing, slot);
        }
        let (outcome, pool) =
            (self.session.reserve(self.slots[slot].sequence, length), &self.session.pool);
        let (has, needs) = (pool.capacity().pages, pool.taken_pages() + missing);
        match outcome {
            // Memory has set a lower limit than the options did. It is a full pool like any other.
            Err(Error::Backend(ops::Error::OutOfMemory(cause)))
                if (wanted..needs).contains(&has) =>
            {
                tracing::warn!("the cache stays at {} tokens: {cause}", has * PAGE_TOKENS);
                self.pool_pages = has;
                self.reserve(slot)
            }
            outcome => outcome.map(|()| true),
        }
    }

    /// The pages that cannot be evicted.
    pub(super) fn running_pages(&self) -> HashSet<u32> {
        let pages = |slot: usize| self.session.sequences[slot].pages.iter().copied();
        self.running().into_iter().flat_map(pages).collect()
    }

    /// Drops what is only kept for later, until `count` more pages fit the pool.
    pub(super) fn evict(&mut self, count: usize, spared_slot: usize) {
        while self.session.pool.taken_pages() + count > self.pool_pages {
            let is_spare = |&slot: &usize| {
                slot != spared_slot
                    && self.slots[slot].job.is_none()
                    && !self.session.sequences[slot].pages.is_empty()
            };
            let slot = (0..self.slots.len()).filter(is_spare).min_by_key(|&it| self.slots[it].used);
            let leaf = self.prefixes.oldest_leaf(|page| !self.session.pool.is_shared(page));
            match (leaf, slot) {
                (leaf, Some(slot)) if leaf.is_none_or(|(used, _)| self.slots[slot].used < used) => {
                    self.clear(slot);
                }
                // A leaf that a running request holds too frees nothing, but its ancestors may.
                (leaf, _) => match leaf.or_else(|| self.prefixes.oldest_leaf(|_| true)) {
                    Some((_, leaf)) => self.prefixes.remove(&mut self.session.pool, leaf),
                    None => return,
                },
            }
        }
    }

    fn preempt_youngest(&mut self) {
        if let Some(slot) = self.running().pop() {
            self.preempt(slot);
        }
    }

    /// Its pages stay as long as there is room, so it may have little to compute again.
    pub(super) fn preempt(&mut self, slot: usize) {
        if let Some(job) = self.vacate(slot) {
            self.waiting.insert(job.id, job);
            self.preemptions += 1;
        }
    }
}
