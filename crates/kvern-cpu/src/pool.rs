//! A small thread pool for work that comes in bursts of a few microseconds.
//!
//! Workers spin between the ops of a step, and park when no job has come for a while. A job never
//! waits for a worker that has not joined it, so a busy machine slows a step but cannot stall it.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use kvern_ops::{Error, Result};

use crate::arena::Disjoint;

/// Longer than the pause between two tokens, and short enough for an idle process to be idle.
const SPIN_TIME: Duration = Duration::from_millis(2);
const SPINS_BEFORE_YIELD: u32 = 1024;

// The state is one word: the job's number, above whether it may be joined, above who has.
const JOINED: u64 = 0xffff;
const OPEN: u64 = 1 << 16;
const JOB: u64 = 1 << 17;

/// A counter on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

type Job = &'static (dyn Fn(usize) + Sync);

struct Shared {
    state: AtomicU64,
    job: UnsafeCell<Job>,
    parked: AtomicUsize,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

// SAFETY: `job` is written only while the state is closed with nobody joined, and read only by
// workers that have joined; the state's orderings put the write before those reads.
unsafe impl Sync for Shared {}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// For each thread, how many items of its share have been claimed.
    cursors: Vec<Cursor>,
}

impl Pool {
    pub const MAX_THREADS: usize = 1024;

    /// A pool of `threads`, of which the caller is one.
    pub fn new(threads: usize) -> Result<Self> {
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: UnsafeCell::new(&|_| {}),
            parked: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        });
        let cursors = (0..threads).map(|_| Cursor::default()).collect();
        let mut pool = Self { shared, workers: Vec::new(), cursors };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let spawned = thread::Builder::new()
                .name(format!("kvern-{index}"))
                .spawn(move || shared.serve(index));
            let failed = |error| {
                Error::Device(format!("could not start thread {index} of {threads}: {error}"))
            };
            pool.workers.push(spawned.map_err(failed)?);
        }
        Ok(pool)
    }

    /// Calls `work` once for each item, with the state of the thread that runs it.
    ///
    /// Each thread walks its own contiguous share, so that its reads of memory form one stream,
    /// and then helps with what is left of the others'.
    pub fn for_each<T: Send>(
        &mut self,
        states: &mut [T],
        items: usize,
        work: impl Fn(&mut T, usize) + Sync,
    ) {
        let threads = self.cursors.len();
        if threads == 1 || items <= 1 {
            return (0..items).for_each(|item| work(&mut states[0], item));
        }
        self.cursors.iter().for_each(|cursor| cursor.0.store(0, Relaxed));
        let states = Disjoint::new(states);
        self.broadcast(&|thread| {
            // SAFETY: each thread has its own index, and runs a job at most once.
            let state = unsafe { &mut states.part(thread, 1)[0] };
            for owner in (thread..threads).chain(0..thread) {
                let (start, end) = (items * owner / threads, items * (owner + 1) / threads);
                let cursor = &self.cursors[owner].0;
                while start + cursor.load(Relaxed) < end {
                    let item = start + cursor.fetch_add(1, Relaxed);
                    if item < end {
                        work(state, item);
                    }
                }
            }
        });
    }

    /// Runs `job` here and on the workers that come in time. Only `for_each` may call this.
    fn broadcast(&self, job: &(dyn Fn(usize) + Sync)) {
        let shared = &*self.shared;
        // SAFETY: `for_each` holds the pool exclusively and the last job has drained, so nobody
        // reads the cell. The borrow is not used after this function returns, even by a panic,
        // because it first closes the job and waits for everyone who joined.
        unsafe { *shared.job.get() = std::mem::transmute::<&(dyn Fn(usize) + Sync), Job>(job) };
        shared.state.fetch_add(JOB + OPEN, SeqCst);
        if shared.parked.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| job(0)));
        shared.state.fetch_and(!OPEN, Relaxed);
        let mut spins = 0;
        while shared.state.load(Acquire) & JOINED != 0 {
            pause(&mut spins);
        }
        let worker_panicked = shared.panicked.swap(false, Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!worker_panicked, "a kernel panicked on a worker thread");
    }
}

/// Spins, and now and then lets another thread have the core. Returns whether it did.
fn pause(spins: &mut u32) -> bool {
    *spins = (*spins + 1) % SPINS_BEFORE_YIELD;
    if *spins == 0 {
        thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    *spins == 0
}

impl Shared {
    fn serve(&self, index: usize) {
        let (mut last_job, mut spins, mut idle_since) = (0, 0, None);
        while !self.stopping.load(Relaxed) {
            let state = self.state.load(Relaxed);
            if state & OPEN != 0 && state / JOB != last_job {
                if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_ok() {
                    // SAFETY: the job was stored before it opened, and stays valid until every
                    // worker that joined has left.
                    let job = unsafe { *self.job.get() };
                    if catch_unwind(AssertUnwindSafe(|| job(index))).is_err() {
                        self.panicked.store(true, Relaxed);
                    }
                    self.state.fetch_sub(1, Release);
                    (last_job, spins, idle_since) = (state / JOB, 0, None);
                }
            } else if pause(&mut spins)
                && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME
            {
                // Either the pool sees this count, or this load sees its next job.
                self.parked.fetch_add(1, SeqCst);
                if self.state.load(SeqCst) / JOB == state / JOB {
                    thread::park();
                }
                self.parked.fetch_sub(1, Relaxed);
                idle_since = None;
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        // Workers catch their jobs' panics, so joining cannot fail.
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_runs_once_with_spinning_or_parked_workers() {
        let mut pool = Pool::new(5).unwrap();
        for items in (0..300).chain([10_000]) {
            if items % 100 == 0 {
                thread::sleep(3 * SPIN_TIME);
            }
            let mut seen = vec![Vec::new(); 5];
            pool.for_each(&mut seen, items, |seen, item| seen.push(item));
            let mut seen = seen.concat();
            seen.sort_unstable();
            assert_eq!(seen, (0..items).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let mut pool = Pool::new(3).unwrap();
        let mut sums = [0; 3];
        let failing = || pool.for_each(&mut sums, 100, |_, item| assert_ne!(item, 99));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        pool.for_each(&mut sums, 100, |sum, item| *sum += item);
        assert_eq!(sums.iter().sum::<usize>(), 4950);
    }
}
