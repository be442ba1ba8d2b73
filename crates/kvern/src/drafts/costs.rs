//! What steps with more or fewer drafted tokens take, as measured on the device in hand.

use std::collections::HashMap;
use std::time::Duration;

use super::MOST_TOKENS;

/// What is assumed until it is measured: the share of a plain step that each drafted token adds, on a
/// GPU and on a CPU, and that one pass of a network takes.
const GPU_TOKEN_SHARE: f32 = 0.07;
const CPU_TOKEN_SHARE: f32 = 0.2;
const PASS_SHARE: f32 = 0.1;
/// The first steps of a size also compile kernels and record a graph, so it takes the least of so many.
const SAMPLES: usize = 3;
/// A time is forgotten after so many steps, or one bad spell would rule a size out for good.
const MEMORY_STEPS: u64 = 1024;
/// Below so many tokens in the cache, their number hardly matters.
const SHALLOW: usize = 1024;

#[derive(Default, Clone, Copy)]
struct Times {
    seconds: [f32; SAMPLES],
    count: usize,
    last_step: u64,
}

impl Times {
    fn record(&mut self, time: Duration, step: u64) {
        if step > self.last_step + MEMORY_STEPS {
            self.count = 0;
        }
        self.seconds[self.count % SAMPLES] = time.as_secs_f32();
        (self.count, self.last_step) = (self.count + 1, step);
    }

    fn get(&self, step: u64) -> Option<f32> {
        let is_known = self.count >= SAMPLES && step <= self.last_step + MEMORY_STEPS;
        is_known.then(|| self.seconds.into_iter().fold(f32::MAX, f32::min).max(1e-9))
    }
}

/// For some number of requests, at about some depth.
#[derive(Default, Clone, Copy)]
struct Load {
    /// By the number of drafted tokens.
    steps: [Times; MOST_TOKENS + 1],
    pass: Times,
}

pub(super) struct Costs {
    token_share: f32,
    loads: HashMap<(usize, u32), Load>,
    current: (usize, u32),
    step: u64,
}

impl Costs {
    pub fn new(is_on_gpu: bool) -> Self {
        let token_share = if is_on_gpu { GPU_TOKEN_SHARE } else { CPU_TOKEN_SHARE };
        let mut costs = Self { token_share, loads: HashMap::new(), current: (0, 0), step: 0 };
        costs.enter(1, 0);
        costs
    }

    /// Says how many requests the next step has, and how many tokens they hold together.
    pub fn enter(&mut self, requests: usize, tokens: usize) {
        self.current = (requests, tokens.max(SHALLOW).ilog2());
        self.loads.entry(self.current).or_default();
    }

    pub fn record_step(&mut self, drafted: usize, time: Duration) {
        self.step += 1;
        self.loads.entry(self.current).or_default().steps[drafted].record(time, self.step);
    }

    pub fn record_pass(&mut self, time: Duration) {
        self.loads.entry(self.current).or_default().pass.record(time, self.step);
    }

    /// The time of a step with so many drafted tokens, after so many passes of a network. Only ratios
    /// mean anything. A size that has not been measured is judged from the nearest that has.
    pub fn of(&self, drafted: usize, passes: usize) -> f32 {
        let load = &self.loads[&self.current];
        let step = |drafted: usize| {
            let assumed = |drafted: usize| 1.0 + self.token_share * drafted as f32;
            let scaled = |near: usize| Some(load.steps[near].get(self.step)? / assumed(near));
            let unit = (0..=drafted).rev().chain(drafted..=MOST_TOKENS).find_map(scaled);
            (unit.unwrap_or(1.0) * assumed(drafted), unit.is_some())
        };
        let (plain, is_measured) = step(0);
        let pass = load.pass.get(self.step).filter(|_| is_measured).unwrap_or(PASS_SHARE * plain);
        step(drafted).0 + passes as f32 * pass
    }
}
