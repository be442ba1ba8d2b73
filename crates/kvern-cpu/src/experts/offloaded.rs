//! The CPU's share of a mixture that runs on a GPU: the chosen experts which that does not hold.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use kvern_ops::{ExpertChoice, Experts, HostBuffer, HostExperts, Result};

use super::{PASS_TOKENS, Pass, needs};
use crate::arena::{Arena, Needs};
use crate::isa::{Extension, Isa};
use crate::pool::Pool;
use crate::team::{Team, Worker};

pub struct Offloaded<S> {
    simd: S,
    extension: Extension,
    pool: Arc<Mutex<Pool>>,
    threads: usize,
    /// It grows to suit the largest step so far.
    scratch: Mutex<Option<Scratch>>,
}

struct Scratch {
    needs: Needs,
    shared: HostBuffer,
    workers: Vec<Worker>,
}

impl<S> Offloaded<S> {
    pub fn new(simd: S, extension: Extension, pool: Arc<Mutex<Pool>>, threads: usize) -> Self {
        Self { simd, extension, pool, threads, scratch: Mutex::default() }
    }
}

impl<S: Isa> HostExperts for Offloaded<S> {
    fn compute(
        &self,
        op: &Experts,
        input: &[f32],
        choices: &[ExpertChoice],
        output: &mut [f32],
    ) -> Result<()> {
        let (width, used) = (op.mixture.width(), op.mixture.router.used);
        let mut held = self.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        let held_needs = held.as_ref().map_or_else(Needs::default, |scratch| scratch.needs);
        let needs = needs(&op.mixture, input.len() / width).max(held_needs);
        let scratch = match &mut *held {
            Some(scratch) if needs == held_needs => scratch,
            held => {
                let workers = (0..self.threads).map(|_| Worker::new(needs.each_thread));
                let workers = workers.collect::<Result<_>>()?;
                held.insert(Scratch { needs, shared: HostBuffer::new(needs.shared)?, workers })
            }
        };

        let mut pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        let team = &mut Team::new(self.simd, self.extension, &mut pool, &mut scratch.workers);
        output.fill(0.0);
        let rows = input.chunks(PASS_TOKENS * width).zip(output.chunks_mut(PASS_TOKENS * width));
        for ((input, output), choices) in rows.zip(choices.chunks(PASS_TOKENS * used)) {
            let arena = &mut Arena::new(scratch.shared.as_mut_slice());
            let pass = Pass::new(arena, &op.mixture, input.len() / width);
            pass.run(team, op, Some(input), Some(choices), output);
        }
        Ok(())
    }
}

impl<S> fmt::Debug for Offloaded<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offloaded").field("threads", &self.threads).finish_non_exhaustive()
    }
}
