//! Queueing a step: its launches are planned once for each shape, and replayed as a graph.

use std::collections::HashMap;
use std::ops::Range;

use kvern_ops::Result;
use kvern_ops::gpu::KernelTimes;

use super::CudaExecutor;
use crate::driver::{Graph, Stream};
use crate::kernel::ReadyLaunch;
use crate::plan;
use crate::tables::Shape;

/// The shapes of step that are remembered. Beyond that, the least recently used is forgotten.
const MOST_SHAPES: usize = 128;
/// A longer prompt takes the card more time than its launches take the host, and needs no graph.
const GRAPH_PROMPT_TOKENS: usize = 64;

/// The launches of one shape of step.
struct Planned {
    launches: Vec<ReadyLaunch>,
    /// Recorded when the shape comes a second time.
    graph: Option<Graph>,
    last_used: u64,
}

/// By the ops that run, and the shape.
#[derive(Default)]
pub(super) struct Steps {
    planned: HashMap<(Range<usize>, Shape), Planned>,
    /// Counts the steps.
    clock: u64,
}

impl Steps {
    /// Launches hold addresses, so this must follow whenever memory moves.
    pub fn clear(&mut self) {
        self.planned.clear();
    }

    fn make_room(&mut self) {
        if self.planned.len() >= MOST_SHAPES {
            let oldest = self.planned.values().map(|planned| planned.last_used).min();
            self.planned.retain(|_, planned| Some(planned.last_used) != oldest);
        }
    }
}

impl CudaExecutor {
    /// Queues a step.
    ///
    /// # Safety
    ///
    /// The tables of a checked batch of this shape must have been queued, and any host cache that
    /// the ops touch must be mapped, and locked until they have finished.
    pub(super) unsafe fn queue(&mut self, ops: Range<usize>, shape: Shape) -> Result<()> {
        let Self { stream, steps, gpu, program, memory, profile, tables, .. } = self;
        let key = (ops.clone(), shape);
        let is_new = !steps.planned.contains_key(&key);
        if is_new {
            let launches = plan::launches(program, ops.clone(), shape, memory, gpu.traits())?;
            let launches = gpu.kernels.ready(&gpu.context, launches)?;
            steps.make_room();
            steps.planned.insert(key.clone(), Planned { launches, graph: None, last_used: 0 });
        }
        steps.clock += 1;
        let planned = steps.planned.get_mut(&key).expect("it is planned");
        planned.last_used = steps.clock;

        // SAFETY: the program's shapes were checked as it was built, and the batch's indices
        // against the reserved capacity. A plan checks its scratch, plans are dropped whenever
        // memory moves, and `memory` outlives the stream's work.
        unsafe {
            match &planned.graph {
                Some(graph) => stream.replay(graph)?,
                None => launch_all(stream, &planned.launches, profile.as_mut())?,
            }
            if tables.filled_pages > 0 {
                let count = tables.filled_pages;
                let launches =
                    plan::sealing_launches(program, ops, shape, count, memory, gpu.traits())?;
                launch_all(stream, &gpu.kernels.ready(&gpu.context, launches)?, profile.as_mut())?;
            }
            // Recording comes last, so that the card works meanwhile.
            let is_short = shape.tokens - shape.short_tokens <= GRAPH_PROMPT_TOKENS;
            let is_worth_a_graph = !is_new && is_short && !planned.launches.is_empty();
            if is_worth_a_graph && planned.graph.is_none() && profile.is_none() {
                planned.graph =
                    Some(stream.record(|| launch_all(stream, &planned.launches, None))?);
            }
        }
        Ok(())
    }
}

/// Queues launches, or with a profile runs and times each alone.
///
/// # Safety
///
/// As for [`Stream::launch`].
unsafe fn launch_all(
    stream: &Stream,
    launches: &[ReadyLaunch],
    profile: Option<&mut KernelTimes>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let queue = |launch, overlaps| unsafe { stream.launch(launch, overlaps) };
    let Some(times) = profile else {
        return launches
            .iter()
            .enumerate()
            .try_for_each(|(index, launch)| queue(launch, index > 0));
    };
    let mut marks = vec![stream.mark()?];
    for launch in launches {
        queue(launch, false)?;
        marks.push(stream.mark()?);
    }
    stream.finish()?;
    for (ReadyLaunch { name, grid, shared_bytes, .. }, marks) in
        launches.iter().zip(marks.windows(2))
    {
        // Between them, these tell a model's launches apart.
        times.add(format!("{name} {grid:?}, {shared_bytes} B shared"), marks[1].since(&marks[0])?);
    }
    Ok(())
}
