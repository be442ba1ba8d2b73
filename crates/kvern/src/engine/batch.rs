//! What goes into an engine's next step, and what is done with its logits.

use std::ops::Range;

use kvern_formats::PAGE_TOKENS;

use super::job::Job;
use super::{Engine, Event};
use crate::sequence::page_start;
use crate::{Input, Result};

/// One slot's part of a step.
#[derive(Clone)]
pub(super) struct Chunk {
    slot: usize,
    positions: Range<usize>,
}

impl Engine {
    fn job(&self, slot: usize) -> &Job {
        self.slots[slot].job.as_ref().expect("the slot is running")
    }

    /// The positions that a running slot has yet to compute. There is always one.
    fn uncomputed(&self, slot: usize) -> Range<usize> {
        self.session.sequences[slot].tokens.len()..self.job(slot).tokens.len()
    }

    /// A token for every text, and as much of the prompts as the step has room for.
    pub(super) fn choose_chunks(&mut self) -> Vec<Chunk> {
        for slot in self.running() {
            match self.catch_up(slot) {
                Ok(true) => {}
                Ok(false) => self.preempt(slot),
                Err(error) => self.fail(slot, error),
            }
        }
        let (texts, mut prompts): (Vec<_>, Vec<_>) =
            self.running().into_iter().partition(|&slot| self.uncomputed(slot).len() == 1);
        let whole = |slot| Chunk { slot, positions: self.uncomputed(slot) };
        let mut chunks = Vec::from_iter(texts.into_iter().map(whole));
        let mut room = self.session.step_tokens - chunks.len();
        if !chunks.is_empty() {
            room = room.min(self.prompt_share);
        }
        // The shortest prompt and the oldest lead in turn, so neither can hold the other up for long.
        if self.steps.is_multiple_of(2) {
            prompts.sort_by_key(|&slot| self.uncomputed(slot).len());
        }
        let mut is_first = true;
        for slot in prompts {
            let (waiting, anchors) = (self.uncomputed(slot), &self.job(slot).anchors);
            // A step passes one anchor at most.
            let end = anchors.get(1).copied().unwrap_or(waiting.end);
            let count =
                self.session.retention.chunk(waiting.start..end, anchors.first().copied(), room);
            // What is left of a step is not worth cutting a page in two.
            let is_scrap = !is_first && room < PAGE_TOKENS && room < waiting.len();
            if count > 0 && !is_scrap && !chunks.iter().any(|other| self.will_provide(other, slot))
            {
                chunks.push(Chunk { slot, positions: waiting.start..waiting.start + count });
                (room, is_first) = (room - count, false);
            }
        }
        chunks
    }

    /// Lets a prompt skip the pages that other requests have computed since it started.
    fn catch_up(&mut self, slot: usize) -> Result<bool> {
        let waiting = self.uncomputed(slot);
        let (sequence, Some(job)) = (self.slots[slot].sequence, &mut self.slots[slot].job) else {
            return Ok(true);
        };
        let mut position = waiting.start;
        if job.reuse && page_start(waiting.end - 1) > position {
            let found = self.prefixes.find(&self.session, &job.tokens);
            if found.tokens() > position {
                self.prefixes.adopt(&mut self.session, sequence, &found)?;
                position = found.tokens();
            }
        }
        while job.anchors.get(1).is_some_and(|&next| next <= position) {
            job.anchors.remove(0);
        }
        if position > waiting.start { self.reserve(slot) } else { Ok(true) }
    }

    /// Whether a chunk works on the very page that a slot needs next, so that the slot should wait.
    fn will_provide(&self, chunk: &Chunk, slot: usize) -> bool {
        let (job, other) = (self.job(slot), self.job(chunk.slot));
        let end = page_start(self.uncomputed(slot).start) + PAGE_TOKENS;
        job.reuse
            && end < job.tokens.len()
            && chunk.positions.start < end
            && chunk.positions.len() > 1
            && other.tokens.starts_with(&job.tokens[..end])
    }

    pub(super) fn run(&mut self, chunks: &[Chunk]) {
        if chunks.is_empty() {
            return;
        }
        let mut inputs = Vec::new();
        for Chunk { slot, positions } in chunks {
            let slot = &self.slots[*slot];
            let Some(job) = &slot.job else { continue };
            let outputs = usize::from(positions.end == job.tokens.len());
            let mut input = Input::new(slot.sequence, &job.tokens[positions.clone()], outputs);
            input.anchor = job.anchors.first().copied().filter(|&anchor| anchor < positions.end);
            inputs.push(input);
        }
        self.steps += 1;
        match (self.session.step(&inputs), chunks) {
            (Ok(()), _) => self.take_results(chunks),
            (Err(error), [only]) => self.fail(only.slot, error),
            // A failed step changes nothing, so each can be tried alone to find the one at fault.
            (Err(_), _) => chunks.chunks(1).for_each(|alone| self.run(alone)),
        }
    }

    fn take_results(&mut self, chunks: &[Chunk]) {
        let mut row = 0;
        for &Chunk { slot, ref positions } in chunks {
            let Some(job) = &mut self.slots[slot].job else { continue };
            job.count_computed(positions.len());
            let has_pinned = job.anchors.first().is_some_and(|&anchor| anchor < positions.end);
            job.anchors.drain(..usize::from(has_pinned));
            let mut token = Ok(None);
            if positions.end == job.tokens.len() {
                let logits = self.session.logits().nth(row).expect("the chunk wanted an output");
                token = job.advance(logits, &self.tokenizer, self.session.context());
                row += 1;
            }
            let (id, is_done) = (job.id, job.summary.stop.is_some());
            match token {
                Ok(token) => self.events.extend(token.map(|token| (id, Event::Token(token)))),
                Err(error) => {
                    // The sequence itself is sound, so it stays.
                    self.vacate(slot);
                    self.events.push((id, Event::Failed(error)));
                    continue;
                }
            }
            if is_done {
                let outcome = self.vacate(slot).map(|job| job.finish(slot));
                self.events.extend(outcome.map(|outcome| (id, Event::Done(outcome))));
            } else if has_pinned || page_start(positions.end) > positions.start {
                self.publish(slot, false);
            }
        }
    }
}
