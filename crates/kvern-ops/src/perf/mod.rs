//! How long single ops take on cold data, at the shapes of Llama-3.1-8B.
//!
//! A case repeats its op over enough separate copies of the weights or the cache to flush the
//! device's own caches, and reports the median time for one op.

mod programs;

use std::fmt;
use std::time::{Duration, Instant};

use kvern_formats::{CacheType, WeightType};

use self::programs::{HEAD_SIZE, HEADS, PREFILL, Prepared, append, attend, copy, product, recur};
use crate::{Backend, DeviceKind, OpKind, Result};

const MEASURING_TIME: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy)]
enum Work {
    Product { ty: WeightType, tokens: usize, gated: bool },
    Append { ty: CacheType },
    Attend { ty: CacheType, tokens: usize, depth: usize },
    Copy { from: CacheType, to: CacheType },
    Recur { tokens: usize },
}

/// One op to time.
#[derive(Debug, Clone)]
pub struct PerfCase {
    /// The op.
    pub op: OpKind,
    /// Its parameters, as `key=value` pairs with commas between.
    pub name: String,
    work: Work,
}

/// What one run of an op took.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Measurement {
    /// The median time.
    pub time: Duration,
    /// The bytes of weights, cache or rows that it must read and write.
    pub bytes: u64,
}

impl Measurement {
    /// The rate, in 10⁹ bytes a second.
    pub fn gigabytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.time.as_secs_f64() / 1e9
    }
}

/// All the cases, grouped by op.
pub fn cases() -> Vec<PerfCase> {
    let mut cases = Vec::new();
    let mut add = |op, name, work| cases.push(PerfCase { op, name, work });
    for &ty in WeightType::ALL {
        for (op, tokens) in
            [(OpKind::Matmul, 1), (OpKind::Matmul, PREFILL), (OpKind::GatedMatmul, 1)]
        {
            add(
                op,
                format!("type={ty},tokens={tokens}"),
                Work::Product { ty, tokens, gated: op == OpKind::GatedMatmul },
            );
        }
    }
    // The steps of a server, in which each of so many sequences decodes a token.
    for tokens in [8, 16, 32, 64, 128, 256] {
        for op in [OpKind::Matmul, OpKind::GatedMatmul] {
            let ty = WeightType::Q4K;
            let work = Work::Product { ty, tokens, gated: op == OpKind::GatedMatmul };
            add(op, format!("type={ty},tokens={tokens}"), work);
        }
    }
    for &ty in CacheType::ALL {
        add(OpKind::SetRows, format!("type={ty},tokens={PREFILL}"), Work::Append { ty });
        for (tokens, depth) in [(1, 8192), (1, 32768), (1, 131_072), (PREFILL, 4096)] {
            add(
                OpKind::Attention,
                format!("type={ty},tokens={tokens},depth={depth}"),
                Work::Attend { ty, tokens, depth },
            );
        }
        for (from, to) in
            [(CacheType::F32, ty), (ty, CacheType::F32)].into_iter().filter(|(from, to)| from != to)
        {
            add(OpKind::Cpy, format!("from={from},to={to}"), Work::Copy { from, to });
        }
    }
    for op in [OpKind::GatedLinearAttn, OpKind::GatedDeltaNet] {
        for tokens in [1, PREFILL, 4096] {
            let name = format!("heads={HEADS},head_size={HEAD_SIZE},tokens={tokens}");
            add(op, name, Work::Recur { tokens });
        }
    }
    cases.sort_by_key(|case| case.op);
    cases
}

impl fmt::Display for PerfCase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.op, self.name)
    }
}

impl PerfCase {
    /// Times the op. [`crate::Error::Unsupported`] says that the backend cannot run it.
    pub fn measure(&self, backend: &dyn Backend) -> Result<Measurement> {
        let Prepared { mut executor, batch, first_op, copies, bytes } = match self.work {
            Work::Product { ty, tokens, gated } => product(backend, ty, tokens, gated)?,
            Work::Append { ty } => append(backend, ty)?,
            Work::Attend { ty, tokens, depth } => attend(backend, ty, tokens, depth)?,
            Work::Copy { from, to } => copy(backend, from, to)?,
            Work::Recur { tokens } => recur(backend, self.op, tokens)?,
        };
        // A GPU needs many ops in a submission to hide the wait. The processor is slow enough to
        // take one at a time, which keeps a case short.
        let is_gpu =
            matches!(backend.info().kind, DeviceKind::DiscreteGpu | DeviceKind::IntegratedGpu);
        let (at_once, rounds) = if is_gpu { (copies, 8) } else { (1, 1) };
        let mut starts = (first_op..first_op + copies).step_by(at_once).cycle();
        let mut sample = || -> Result<Vec<Duration>> {
            let (mut times, began) = (Vec::new(), Instant::now());
            while times.is_empty() || began.elapsed() < MEASURING_TIME {
                let started = Instant::now();
                for start in starts.by_ref().take(rounds) {
                    executor.run(&batch, start..start + at_once)?;
                }
                executor.finish()?;
                times.push(started.elapsed() / (at_once * rounds) as u32);
            }
            Ok(times)
        };
        let _warm_up = sample()?;
        let mut times = sample()?;
        times.sort();
        Ok(Measurement { time: times[times.len() / 2], bytes: bytes as u64 })
    }
}
