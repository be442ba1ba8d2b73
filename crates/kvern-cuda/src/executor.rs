//! A loaded program, and the replay of its steps.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use kvern_ops::gpu::KernelTimes;
use kvern_ops::{
    Batch, BufferId, CacheId, Capacity, Error, Executor, MemoryUse, Program, Region, Result,
};

use crate::Gpu;
use crate::cache::Cache;
use crate::driver::{Allocation, Graph, Module, Pinned, Stream};
use crate::kernel::Launch;
use crate::memory::Memory;
use crate::plan::{self, Needs};
use crate::tables::{Shape, Tables};

/// The shapes of step that are remembered. Beyond that, all are forgotten.
const MOST_STEPS: usize = 128;

/// A longer step takes the card more time than its launches take the host, and so needs no graph.
const GRAPH_TOKENS: usize = 64;

/// The launches of one shape of step.
struct Planned {
    launches: Vec<Launch>,
    modules: Vec<Arc<Module>>,
    /// Recorded when the shape comes a second time.
    graph: Option<Graph>,
}

pub(crate) struct CudaExecutor {
    /// It comes first, so that dropping it waits for the card before any memory goes.
    stream: Stream,
    /// The steps that have run since memory last moved.
    steps: HashMap<(Range<usize>, Shape), Planned>,
    memory: Memory,
    readback: Pinned,
    gpu: Arc<Gpu>,
    program: Program,
    capacity: Capacity,
    tables: Tables,
    profile: Option<KernelTimes>,
}

impl CudaExecutor {
    pub fn new(gpu: Arc<Gpu>, program: &Program) -> Result<Self> {
        let needs = Needs::of(program, program.ops(), gpu.traits())?;
        let stream = Stream::new(&gpu.context)?;
        Ok(Self {
            memory: Memory::new(&gpu, &stream, program, needs)?,
            stream,
            steps: HashMap::new(),
            readback: Pinned::new(&gpu.context)?,
            gpu,
            program: program.clone(),
            capacity: Capacity::default(),
            tables: Tables::default(),
            profile: KernelTimes::from_environment(),
        })
    }

    /// Refuses a growth that would fail part of the way through, and leave the card full.
    fn check_room(&self, capacity: Capacity) -> Result<()> {
        let own = || self.memory.caches.iter().flatten().filter(|cache| cache.spec.host.is_none());
        let needed =
            own().map(|cache| cache.spec.shape.bytes(capacity)).fold(0, u64::saturating_add);
        let available = own().map(Cache::bytes).sum::<u64>() + self.gpu.context.free_bytes()?;
        if needed <= available {
            return Ok(());
        }
        Err(Error::OutOfMemory(format!(
            "{} has room for a cache of {} MiB, and this one needs {} MiB",
            self.gpu.context.card.info.name,
            available >> 20,
            needed.div_ceil(1 << 20)
        )))
    }

    fn upload_tables(&mut self, batch: &Batch) -> Result<Shape> {
        let shape = self.tables.fill(batch);
        let bytes: &[u8] = bytemuck::cast_slice(&self.tables.words);
        if bytes.len() > self.memory.tables.bytes() {
            self.stream.finish()?;
            self.steps.clear();
            self.memory.tables =
                Allocation::new(&self.gpu.context, "page tables", 2 * bytes.len())?;
        }
        self.stream.upload(bytes, &self.memory.tables, 0)?;
        Ok(shape)
    }

    /// Queues a step.
    ///
    /// # Safety
    ///
    /// The tables of a checked batch of this shape must have been queued, and any host cache that
    /// the ops touch must be mapped, and locked until they have finished.
    unsafe fn queue(&mut self, ops: Range<usize>, shape: Shape) -> Result<()> {
        let Self { stream, steps, gpu, .. } = self;
        let key = (ops.clone(), shape);
        let is_new = !steps.contains_key(&key);
        if is_new {
            if steps.len() >= MOST_STEPS {
                steps.clear();
            }
            let launches = plan::launches(&self.program, ops, shape, &self.memory, gpu.traits())?;
            let modules = gpu.kernels.for_launches(&gpu.context, &launches)?;
            steps.insert(key.clone(), Planned { launches, modules, graph: None });
        }
        let Planned { launches, modules, graph } = steps.get_mut(&key).expect("it is planned");
        // SAFETY: the program's shapes were checked as it was built, and the batch's indices
        // against the reserved capacity. The plan checks its scratch, plans are dropped whenever
        // memory moves, and `memory` outlives the stream's work.
        let launch = |index: usize, overlaps| unsafe {
            stream.launch(&modules[index], &launches[index], overlaps)
        };
        let launch_all = || (0..launches.len()).try_for_each(|index| launch(index, index > 0));

        if let Some(profile) = &mut self.profile {
            return time_each(profile, stream, launches, |index| launch(index, false));
        }
        let graph = match graph {
            Some(graph) => graph,
            None if is_new || launches.is_empty() || shape.tokens > GRAPH_TOKENS => {
                return launch_all();
            }
            None => graph.insert(stream.record(launch_all)?),
        };
        // SAFETY: as for the launches in it.
        unsafe { stream.replay(graph) }
    }
}

/// Times each launch alone. `queue` is given its index.
fn time_each(
    times: &mut KernelTimes,
    stream: &Stream,
    launches: &[Launch],
    queue: impl Fn(usize) -> Result<()>,
) -> Result<()> {
    let mut marks = vec![stream.mark()?];
    for index in 0..launches.len() {
        queue(index)?;
        marks.push(stream.mark()?);
    }
    stream.finish()?;
    for (Launch { kernel, grid, shared_bytes, .. }, marks) in launches.iter().zip(marks.windows(2))
    {
        // Between them, these tell a model's launches apart.
        let description = format!("{} {grid:?}, {shared_bytes} B shared", kernel.module);
        times.add(description, marks[1].since(&marks[0])?);
    }
    Ok(())
}

impl Executor for CudaExecutor {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        let capacity = capacity.max(self.capacity);
        if capacity == self.capacity {
            return Ok(());
        }
        self.check_room(capacity)?;
        self.stream.finish()?;
        self.steps.clear();
        for cache in self.memory.caches.iter_mut().flatten() {
            cache.reserve(&self.gpu, &self.stream, capacity)?;
        }
        self.capacity = capacity;
        Ok(())
    }

    fn run(&mut self, batch: &Batch, ops: Range<usize>) -> Result<()> {
        batch.check(&self.program, &ops, self.capacity)?;
        let shape = self.upload_tables(batch)?;
        let hosts = self.program.host_caches(&self.program.ops()[ops.clone()]);
        let mut locks = Vec::new();
        for (id, host) in &hosts {
            let (regions, cache) = (host.lock(), self.memory.caches[id.0].as_mut());
            // SAFETY: only this function queues work on a host cache, and below it waits for the
            // card before it lets go of the locks.
            unsafe {
                cache.expect("an op uses it").follow(&self.gpu, &regions, || self.steps.clear())?
            };
            locks.push(regions);
        }
        // SAFETY: the batch is checked and uploaded, and the host caches are mapped and locked.
        let queued = unsafe { self.queue(ops, shape) };
        if locks.is_empty() { queued } else { queued.and(self.stream.finish()) }
    }

    fn finish(&mut self) -> Result<()> {
        self.stream.finish()
    }

    fn write(&mut self, id: BufferId, bytes: &[u8]) -> Result<()> {
        self.program.check_transfer(id, bytes.len())?;
        let buffer = self.memory.buffer(&self.gpu, &self.stream, &self.program, id)?;
        self.stream.upload(bytes, buffer, 0)
    }

    fn read(&mut self, id: BufferId, bytes: &mut [u8]) -> Result<()> {
        self.program.check_transfer(id, bytes.len())?;
        let buffer = self.memory.buffer(&self.gpu, &self.stream, &self.program, id)?;
        self.stream.download(buffer, 0, &mut self.readback, bytes)
    }

    fn write_cache(
        &mut self,
        id: CacheId,
        region: Region,
        offset: usize,
        bytes: &[u8],
    ) -> Result<()> {
        let cache = self.memory.cache(id)?;
        region.check(&cache.spec.shape, self.capacity, offset, bytes.len())?;
        if let Some(host) = &cache.spec.host {
            host.lock().slice_mut(region, offset, bytes.len())?.copy_from_slice(bytes);
        }
        cache.allocation(region).map_or(Ok(()), |memory| self.stream.upload(bytes, memory, offset))
    }

    fn read_cache(
        &mut self,
        id: CacheId,
        region: Region,
        offset: usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        let cache = self.memory.cache(id)?;
        region.check(&cache.spec.shape, self.capacity, offset, bytes.len())?;
        if let Some(host) = &cache.spec.host {
            bytes.copy_from_slice(host.lock().slice_mut(region, offset, bytes.len())?);
        }
        let download = |memory| self.stream.download(memory, offset, &mut self.readback, bytes);
        cache.allocation(region).map_or(Ok(()), download)
    }

    fn memory(&self) -> MemoryUse {
        let weights = self.program.weight_bytes();
        let cache = self.memory.caches.iter().flatten().map(|cache| cache.bytes()).sum();
        // The tiles' padding counts as scratch, so that weights have one size on every device.
        MemoryUse::new(weights, cache, self.memory.fixed_bytes().saturating_sub(weights))
    }
}
