//! Queueing a step: its launches are planned once for each shape, and replayed as a graph.

use std::collections::HashMap;
use std::ops::Range;

use kvern_ops::Result;
use kvern_ops::gpu::KernelTimes;

use super::CudaExecutor;
use crate::driver::{Graph, Stream};
use crate::kernel::ReadyLaunch;
use crate::offload::Pause;
use crate::plan;
use crate::tables::Shape;

/// The shapes of step that are remembered. Beyond that, the least recently used is forgotten.
const MOST_SHAPES: usize = 128;
/// A longer prompt takes the card more time than its launches take the host, and needs no graph.
const GRAPH_PROMPT_TOKENS: usize = 64;

/// Launches that are queued together, and what the host does after them.
struct Stage {
    launches: Vec<ReadyLaunch>,
    /// Recorded when the shape comes a second time.
    graph: Option<Graph>,
    pause: Option<Pause>,
}

/// The stages of one shape of step, by the ops that run. Beside other devices, a step has many such runs.
#[derive(Default)]
struct Planned {
    runs: HashMap<Range<usize>, Vec<Stage>>,
    last_used: u64,
}

#[derive(Default)]
pub(super) struct Steps {
    planned: HashMap<Shape, Planned>,
    /// Counts the runs.
    clock: u64,
}

impl Steps {
    /// Launches hold addresses, so this must follow whenever memory moves.
    pub fn clear(&mut self) {
        self.planned.clear();
    }

    /// What is known of a shape, which may take the place of another.
    fn of(&mut self, shape: Shape) -> &mut Planned {
        if self.planned.len() >= MOST_SHAPES && !self.planned.contains_key(&shape) {
            let oldest = self.planned.values().map(|planned| planned.last_used).min();
            self.planned.retain(|_, planned| Some(planned.last_used) != oldest);
        }
        self.clock += 1;
        let planned = self.planned.entry(shape).or_default();
        planned.last_used = self.clock;
        planned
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
        let runs = &mut steps.of(shape).runs;
        let is_new = !runs.contains_key(&ops);
        if is_new {
            let stages = plan::stages(program, ops.clone(), shape, memory, gpu.traits())?;
            let launches = stages.iter().flat_map(|stage| &stage.launches);
            gpu.kernels.compile(&gpu.context, launches.map(|launch| &launch.kernel))?;
            let ready = stages.into_iter().map(|plan::Stage { launches, pause }| {
                Ok(Stage {
                    launches: gpu.kernels.ready(&gpu.context, launches)?,
                    graph: None,
                    pause,
                })
            });
            runs.insert(ops.clone(), ready.collect::<Result<_>>()?);
        }
        let stages = runs.get_mut(&ops).expect("it is planned");

        // SAFETY: the program's shapes were checked as it was built, and the batch's indices
        // against the reserved capacity. A plan checks its scratch, plans are dropped whenever
        // memory moves, and `memory` outlives the stream's work.
        unsafe {
            for stage in stages.iter() {
                match &stage.graph {
                    Some(graph) => stream.replay(graph)?,
                    None => launch_all(stream, &stage.launches, profile.as_mut())?,
                }
                if let Some((pause, offloaded)) = stage.pause.zip(memory.offloaded.as_mut()) {
                    offloaded.act(pause, gpu, stream)?;
                }
            }
            if tables.filled_pages > 0 {
                let count = tables.filled_pages;
                let launches =
                    plan::sealing_launches(program, ops, shape, count, memory, gpu.traits())?;
                launch_all(stream, &gpu.kernels.ready(&gpu.context, launches)?, profile.as_mut())?;
            }
            // Recording comes last, so that the card works meanwhile.
            let is_short = shape.tokens - shape.short_tokens <= GRAPH_PROMPT_TOKENS;
            let is_worth_graphs = !is_new && is_short && profile.is_none();
            for stage in stages {
                if is_worth_graphs && stage.graph.is_none() && !stage.launches.is_empty() {
                    stage.graph =
                        Some(stream.record(|| launch_all(stream, &stage.launches, None))?);
                }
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
