//! The generation loop. A step is launched, and later settled: waited for, committed and sampled.
//!
//! While one is in flight, nothing may change the cache or the running requests.

use std::time::{Duration, Instant};

use super::scheduler::Chunk;
use super::tokens::Sampling;
use super::{Engine, Event, RequestId};
use crate::{Error, Result, ops};

/// How long a step with nothing else to do leaves to the threads that read and write files.
const FILE_POLLING: Duration = Duration::from_micros(200);

impl Engine {
    /// Makes one pass through the model, and returns what came of it. That is nothing while there
    /// are only parts of prompts to compute, and several tokens of a request whose draft was right.
    ///
    /// On a GPU the next pass may be under way when this returns, so that the device is busy while
    /// the caller handles the events.
    pub fn step(&mut self) -> Vec<(RequestId, Event)> {
        if let Some(sampling) = self.paused.take() {
            self.take_tokens(sampling);
        } else if self.in_flight.is_empty() && self.events.is_empty() {
            self.launch();
        }
        self.settle();
        // When a request has ended, the caller gets its chance at the idle slot before others do.
        let has_ended =
            self.events.iter().any(|(_, event)| matches!(event, Event::Done(_) | Event::Failed(_)));
        if self.runs_ahead && !has_ended {
            self.launch();
        }
        std::mem::take(&mut self.events)
    }

    /// Schedules a step, and hands it to the device.
    fn launch(&mut self) {
        let has_moved = self.advance_transfers() | self.store_slice();
        let mut chunks = self.scheduler.schedule(self.session.cache_mut());
        for (id, error) in self.scheduler.take_failures() {
            self.report_failure(id, error);
        }
        if chunks.is_empty() {
            let waits_for_files =
                !has_moved && !self.scheduler.has_loaded && self.events.is_empty();
            if waits_for_files && !self.is_idle() {
                std::thread::sleep(FILE_POLLING);
            }
            return;
        }
        for chunk in &chunks {
            let task = self.scheduler.task_mut(chunk.slot);
            let progress = task.job.record_launch(chunk.positions.start);
            self.events.extend(progress.map(|progress| (task.id, Event::Progress(progress))));
        }
        self.launched = self.add_drafts(&mut chunks).then(Instant::now);
        match self.submit_chunks(&chunks) {
            Ok(()) => self.in_flight = chunks,
            Err(error) => self.recover(&chunks, error),
        }
    }

    /// Gives the tiers some of what waits for them. A failure costs only reuse.
    fn store_slice(&mut self) -> bool {
        self.session.cache_mut().store_slice().unwrap_or_else(|error| {
            tracing::warn!("a prompt could not be stored: {error}");
            true
        })
    }

    /// Waits for any step in flight, and keeps its events for [`Self::step`] to return.
    pub(super) fn settle(&mut self) {
        let chunks = std::mem::take(&mut self.in_flight);
        if chunks.is_empty() {
            return;
        }
        if let Err(error) = self.collect_chunks(&chunks) {
            self.recover(&chunks, error);
        }
    }

    fn submit_chunks(&mut self, chunks: &[Chunk]) -> Result<()> {
        self.scheduler.push_step(self.session.cache_mut(), chunks)?;
        let is_embedding =
            |chunk: &Chunk| self.scheduler.task(chunk.slot).job.prompt_outputs.is_embedding();
        self.session.submit(!chunks.iter().all(|chunk| chunk.outputs == 0 || is_embedding(chunk)))
    }

    fn collect_chunks(&mut self, chunks: &[Chunk]) -> Result<()> {
        self.session.collect()?;
        if let Some(launched) = self.launched.take() {
            let drafted = chunks.iter().map(|chunk| chunk.draft.tokens.len()).sum();
            self.drafter.record_step(drafted, launched.elapsed());
        }
        self.session.cache_mut().commit();
        let mut row = 0;
        for chunk in chunks {
            self.take_result(chunk, row);
            row += chunk.outputs + chunk.draft.tokens.len();
        }
        Ok(())
    }

    /// A failed step changes nothing, so each request can be tried alone to find the one at fault.
    fn recover(&mut self, chunks: &[Chunk], error: Error) {
        self.launched = None;
        if let [only] = chunks {
            return self.abort(only.slot, error);
        }
        for alone in chunks.chunks(1) {
            if let Err(error) = self.submit_chunks(alone).and_then(|()| self.collect_chunks(alone))
            {
                self.abort(alone[0].slot, error);
            }
        }
    }

    /// Takes the outputs of a committed chunk, which are the step's from `first_row` on, and samples
    /// if it has reached its request's last token.
    fn take_result(&mut self, chunk: &Chunk, first_row: usize) {
        let task = self.scheduler.task_mut(chunk.slot);
        let id = task.id;
        task.record_step(chunk.positions.len());
        self.events
            .extend(task.job.progress(chunk.positions.end).map(|it| (id, Event::Progress(it))));
        if task.job.summary.generated_tokens == 0 && chunk.outputs > 0 {
            let positions = chunk.positions.end - chunk.outputs..chunk.positions.end;
            match task.job.prompt_outputs.take(
                &mut self.session,
                &task.tokens,
                positions,
                first_row,
            ) {
                Ok(events) => self.events.extend(events.into_iter().map(|event| (id, event))),
                Err(error) => return self.abort(chunk.slot, error),
            }
        }
        task.wants_every_output &= !chunk.has_output;
        match chunk.has_output {
            true => self.take_tokens(Sampling::new(chunk.clone(), first_row + chunk.outputs - 1)),
            false => self.end_chunk(chunk),
        }
    }

    /// Ends a request that has stopped, or readies it for its next step.
    pub(super) fn end_chunk(&mut self, chunk: &Chunk) {
        if self.scheduler.task(chunk.slot).job.summary.stop.is_some() {
            let task = self.scheduler.finish(self.session.cache_mut(), chunk.slot);
            self.events.push((task.id, Event::Done(task.job.finish(chunk.slot))));
        } else {
            self.scheduler.advance(self.session.cache_mut(), chunk);
        }
    }

    pub(super) fn abort(&mut self, slot: usize, error: Error) {
        let cache = self.session.cache_mut();
        let task = match error.is_interruption() {
            // Nothing is wrong with the sequence, so a later request can go on from it.
            true => self.scheduler.finish(cache, slot),
            false => self.scheduler.abort(cache, slot),
        };
        self.report_failure(task.id, error);
    }

    pub(super) fn report_failure(&mut self, id: RequestId, error: Error) {
        self.check_device(&error);
        self.events.push((id, Event::Failed(error)));
    }

    /// After an error of the device, finds out whether that can still do anything.
    pub(super) fn check_device(&mut self, error: &Error) {
        let is_new =
            self.failure.is_none() && matches!(error, Error::Backend(ops::Error::Device(_)));
        if is_new && self.session.cache_mut().executor().finish().is_err() {
            self.failure = Some(error.to_string());
        }
    }
}
