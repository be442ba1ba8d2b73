//! From a committed step's logits to a request's tokens: one, and one more for each drafted token
//! that turns out right.

use kvern_formats::PAGE_TOKENS;

use super::scheduler::Chunk;
use super::{Engine, Event};
use crate::drafts::{Decoding, Drafter};
use crate::{Error, Stop};

/// A chunk whose outputs are being sampled.
pub(super) struct Sampling {
    chunk: Chunk,
    /// The step's output to sample next.
    row: usize,
    /// How many of the draft's tokens have been found right.
    accepted: usize,
}

impl Sampling {
    /// `row` is that of the chunk's last token before its draft.
    pub fn new(chunk: Chunk, row: usize) -> Self {
        Self { chunk, row, accepted: 0 }
    }
}

impl Engine {
    /// Gives a step's chunks their drafts. False if it is no step for those: one with a prompt in it,
    /// or with too many requests.
    pub(super) fn add_drafts(&mut self, chunks: &mut [Chunk]) -> bool {
        let is_decoding = |chunk: &Chunk| {
            chunk.is_one_plain_token()
                && self.scheduler.task(chunk.slot).job.summary.generated_tokens > 0
        };
        if !Drafter::has_room(&self.session, chunks.len()) || !chunks.iter().all(is_decoding) {
            return false;
        }
        // A failure only shortens the drafts. If the device is at fault, the step says so.
        if let Err(error) = self.session.cache_mut().reserve_spare_states(chunks.len()) {
            tracing::debug!("there are no spare states for drafts: {error}");
        }
        // So that they are in the order in which the scheduler lends their tasks.
        chunks.sort_by_key(|chunk| chunk.slot);
        let context = self.session.context();
        let slots = self.scheduler.slots_mut().iter_mut().enumerate();
        let slots = slots.filter(|(slot, _)| chunks.iter().any(|chunk| chunk.slot == *slot));
        let mut requests = Vec::from_iter(slots.map(|(slot, held)| {
            let task = held.task.as_mut().expect("the slot is running");
            // The last token that it may generate is never computed.
            let useful = task.job.remaining_tokens().map_or(usize::MAX, |left| left - 1);
            let in_page = task.tokens.len().next_multiple_of(PAGE_TOKENS) - task.tokens.len();
            let room = useful.min(in_page).min(context - task.tokens.len());
            Decoding {
                slot,
                sequence: held.sequence,
                tokens: &task.tokens,
                room,
                guesses: &mut task.job.guesses,
            }
        }));
        let drafts = self.drafter.propose(&mut self.session, &mut requests);
        chunks.iter_mut().zip(drafts).for_each(|(chunk, draft)| chunk.draft = draft);
        true
    }

    /// Samples until a token is not the drafted one. A generator's caller sees the session after each
    /// token as it would be without drafts, so there this stops after one, and leaves the rest for later.
    pub(super) fn take_tokens(&mut self, mut sampling: Sampling) {
        let slot = sampling.chunk.slot;
        let sequence = self.scheduler.slots()[slot].sequence;
        loop {
            if sampling.accepted > 0 {
                self.session.cache_mut().accept(sequence);
                self.scheduler.task_mut(slot).record_step(0);
                sampling.chunk.positions.end += 1;
                sampling.row += 1;
            }
            match self.take_token(&sampling) {
                Err(Error::NonFiniteLogits) => return self.abort(slot, Error::NonFiniteLogits),
                Err(error) => {
                    // The sequence itself is sound, so it stays.
                    let id = self.scheduler.finish(self.session.cache_mut(), slot).id;
                    return self.report_failure(id, error);
                }
                Ok(true) if self.scheduler.task(slot).job.summary.stop.is_none() => {
                    sampling.accepted += 1
                }
                Ok(_) => break,
            }
            if self.pauses_at_tokens {
                self.paused = Some(sampling);
                return;
            }
        }
        self.session.cache_mut().drop_ahead(sequence);
        self.end_chunk(&sampling.chunk);
    }

    /// Samples one row. True if that gave the draft's next token.
    fn take_token(&mut self, Sampling { chunk, row, accepted }: &Sampling) -> crate::Result<bool> {
        let context = self.session.context();
        let task = self.scheduler.task_mut(chunk.slot);
        if task.job.prompt_outputs.is_embedding() {
            task.job.summary.stop = Some(Stop::MaxTokens);
            return Ok(false);
        }
        let mut row = self.session.row(*row);
        if !row.shortlist.is_finite() {
            return Err(Error::NonFiniteLogits);
        }
        if self.fetches_logits {
            row.whole()?;
        }
        let drafted = chunk.draft.tokens.get(*accepted).copied();
        let pretended = drafted.filter(|_| self.drafter.pretends_right(*accepted));
        let token =
            task.job.next_token(&mut row, pretended, &mut task.tokens, &self.tokenizer, context)?;
        let is_right = drafted.is_some() && token.as_ref().map(|token| token.id) == drafted;
        if drafted.is_some() {
            let summary = &mut task.job.summary;
            summary.drafted_tokens += if *accepted == 0 { chunk.draft.tokens.len() } else { 0 };
            summary.accepted_tokens += usize::from(is_right);
            self.drafter.record_guess(&mut task.job.guesses, &chunk.draft, *accepted, is_right);
        }
        self.events.extend(token.map(|token| (task.id, Event::Token(token))));
        Ok(is_right)
    }
}
