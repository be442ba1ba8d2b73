//! Splitting a program between a GPU and the CPU.
//!
//! A cache that both devices touch lies in host memory, where both use it in place. Activations
//! are small, and are copied when the other device needs them. So once an op has written a buffer,
//! the rows beyond its batch are unspecified.

use std::ops::Range;

use crate::{
    Backend, Batch, BufferId, CacheId, CacheRange, Capacity, Error, Executor, MemoryUse, OpKind,
    Program, Region, Result,
};

/// Where the caches that the GPU uses should lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum CachePlacement {
    /// On the device, unless the CPU has to use them too.
    #[default]
    Auto,
    /// In the device's own memory.
    Device,
    /// In host memory that the device uses in place.
    Host,
}

/// What the user asks of the split.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct RoutingOptions {
    /// The ops before this index run on the CPU.
    pub first_gpu_op: usize,
    /// Ops of these kinds run on the CPU.
    pub cpu_ops: Vec<OpKind>,
    /// Where the GPU's caches lie.
    pub cache: CachePlacement,
}

/// Ops of one kind that lie in the GPU's part of the program, but run on the CPU.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fallback {
    /// Their kind.
    pub op: OpKind,
    /// How many there are.
    pub count: usize,
    /// Why.
    pub reason: String,
}

const CPU: usize = 0;
const GPU: usize = 1;

/// The device of each op, and the place of each cache.
#[derive(Debug, Clone)]
pub struct Routing {
    program: Program,
    devices: Vec<usize>, // by op
    fallbacks: Vec<Fallback>,
}

impl Routing {
    /// Gives the GPU every op that it supports and the options leave to it.
    pub fn plan(program: &Program, gpu: &dyn Backend, options: &RoutingOptions) -> Result<Self> {
        let mut routing = Self {
            program: program.clone(),
            devices: vec![GPU; program.ops().len()],
            fallbacks: Vec::new(),
        };
        for (index, op) in program.ops().iter().enumerate() {
            if index < options.first_gpu_op {
                routing.devices[index] = CPU;
            } else if options.cpu_ops.contains(&op.kind()) {
                routing.fall_back(index, "as asked".into());
            } else if let Err(reason) = gpu.supports(program, op) {
                routing.fall_back(index, reason.to_string());
            }
        }

        let (name, can_share) = (&gpu.info().name, gpu.info().shares_host_memory);
        for cache in program.used_caches() {
            let users = |device: usize| {
                let uses = |&index: &usize| {
                    routing.devices[index] == device && program.ops()[index].cache() == Some(cache)
                };
                (0..program.ops().len()).filter(uses).collect::<Vec<_>>()
            };
            let (on_cpu, on_gpu) = (users(CPU), users(GPU));
            match (options.cache, on_cpu.first()) {
                _ if on_gpu.is_empty() => routing.program.place_on_host(cache)?,
                (CachePlacement::Auto | CachePlacement::Device, None) => {}
                (CachePlacement::Device, Some(&index)) => {
                    let op = program.ops()[index].kind();
                    return Err(Error::Unsupported(format!(
                        "{op} runs on the CPU, which cannot reach a cache in the memory of {name}: \
                         place the cache on the host"
                    )));
                }
                (CachePlacement::Host, _) if !can_share => {
                    return Err(Error::Unsupported(format!(
                        "{name} cannot use host memory in place: keep the cache on the device"
                    )));
                }
                _ => {
                    routing.program.place_on_host(cache)?;
                    for index in on_gpu.into_iter().filter(|_| !can_share) {
                        routing
                            .fall_back(index, format!("{name} cannot share a cache with the CPU"));
                    }
                }
            }
        }
        Ok(routing)
    }

    fn fall_back(&mut self, index: usize, reason: String) {
        self.devices[index] = CPU;
        let op = self.program.ops()[index].kind();
        match self.fallbacks.iter_mut().find(|known| known.op == op && known.reason == reason) {
            Some(known) => known.count += 1,
            None => self.fallbacks.push(Fallback { op, count: 1, reason }),
        }
    }

    /// Every op that left the GPU, other than by [`RoutingOptions::first_gpu_op`].
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }

    /// The GPU's ops. Its caches say whether they lie on the host.
    pub fn gpu_program(&self) -> Program {
        self.program.subset(|index| self.devices[index] == GPU)
    }

    /// The CPU's ops.
    pub fn cpu_program(&self) -> Program {
        self.program.subset(|index| self.devices[index] == CPU)
    }

    /// Loads each part on its backend, behind one executor of the whole program.
    pub fn load(self, gpu: &dyn Backend, cpu: &dyn Backend) -> Result<Box<dyn Executor>> {
        if !self.devices.contains(&CPU) {
            return gpu.load(&self.program);
        }
        if !self.devices.contains(&GPU) {
            return cpu.load(&self.program);
        }
        let parts = [self.cpu_program(), self.gpu_program()];
        let mut counts = [0; 2];
        let places = self.program.ops().iter().zip(&self.devices).map(|(op, &device)| {
            counts[device] += 1;
            Place { device, index: counts[device] - 1, reads: op.reads(), writes: op.writes() }
        });
        let current = self.program.buffers().iter().map(|spec| [spec.bytes; 2]).collect();
        Ok(Box::new(Routed {
            places: places.collect(),
            current,
            gpu_uses: (0..self.program.buffers().len())
                .map(|id| parts[GPU].uses_buffer(BufferId(id)))
                .collect(),
            executors: [cpu.load(&parts[CPU])?, gpu.load(&parts[GPU])?],
            parts,
            program: self.program,
            capacity: Capacity::default(),
            transfer: Vec::new(),
        }))
    }
}

/// Where an op runs, and what has to be there for it.
struct Place {
    device: usize,
    /// Its index in that device's program.
    index: usize,
    reads: Vec<BufferId>,
    writes: Vec<BufferId>,
}

struct Routed {
    program: Program,
    parts: [Program; 2],
    executors: [Box<dyn Executor>; 2],
    places: Vec<Place>, // by op
    /// By buffer, then device: how many of its first bytes are up to date there.
    current: Vec<[usize; 2]>,
    gpu_uses: Vec<bool>, // by buffer
    capacity: Capacity,
    transfer: Vec<u8>,
}

impl Routed {
    fn cache_owner(&mut self, cache: CacheId) -> &mut dyn Executor {
        &mut *self.executors[if self.parts[CPU].uses_cache(cache) { CPU } else { GPU }]
    }

    /// Runs neighbouring ops of one device, after bringing over what they read.
    fn run_on_one_device(&mut self, batch: &Batch, ops: Range<usize>) -> Result<()> {
        let places = &self.places[ops];
        let (device, first) = (places[0].device, places[0].index);
        let used = |buffer: BufferId| {
            let spec = &self.program.buffers()[buffer.0];
            spec.bytes_of(batch.rows(spec.rows))
        };
        for place in places {
            for &buffer in &place.reads {
                let current = &mut self.current[buffer.0];
                let wanted = used(buffer).min(current[1 - device]);
                if current[device] < wanted {
                    self.transfer.resize(wanted, 0);
                    self.executors[1 - device].read(buffer, &mut self.transfer)?;
                    self.executors[device].write(buffer, &self.transfer)?;
                    current[device] = wanted;
                }
            }
            for &buffer in &place.writes {
                let current = &mut self.current[buffer.0];
                (current[device], current[1 - device]) = (current[device].max(used(buffer)), 0);
            }
        }
        self.executors[device].run(batch, first..first + places.len())
    }
}

impl Executor for Routed {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        // The GPU goes first, so that it lets go of each shared region as that one is replaced.
        self.executors.iter_mut().rev().try_for_each(|executor| executor.reserve(capacity))?;
        self.capacity = self.capacity.max(capacity);
        Ok(())
    }

    fn run(&mut self, batch: &Batch, ops: Range<usize>) -> Result<()> {
        batch.check(&self.program, &ops, self.capacity)?;
        let mut start = ops.start;
        while start < ops.end {
            let device = self.places[start].device;
            let end =
                (start..ops.end).find(|&op| self.places[op].device != device).unwrap_or(ops.end);
            self.run_on_one_device(batch, start..end)?;
            start = end;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.executors.iter_mut().try_for_each(|executor| executor.finish())
    }

    fn write(&mut self, buffer: BufferId, bytes: &[u8]) -> Result<()> {
        self.program.check_transfer(buffer, bytes.len())?;
        for device in [CPU, GPU] {
            if device == CPU || self.gpu_uses[buffer.0] {
                self.executors[device].write(buffer, bytes)?;
                let current = &mut self.current[buffer.0][device];
                *current = bytes.len().max(*current);
            }
        }
        Ok(())
    }

    fn read(&mut self, buffer: BufferId, bytes: &mut [u8]) -> Result<()> {
        self.read_at(buffer, 0, bytes)
    }

    fn read_at(&mut self, buffer: BufferId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.program.check_transfer(buffer, offset.saturating_add(bytes.len()))?;
        let current = self.current[buffer.0];
        let device = if current[CPU] >= current[GPU] { CPU } else { GPU };
        self.executors[device].read_at(buffer, offset, bytes)
    }

    fn warm_up(&mut self) -> Result<()> {
        self.executors.iter_mut().try_for_each(|executor| executor.warm_up())
    }

    fn write_cache_ranges(&mut self, ranges: &[CacheRange], mut bytes: &[u8]) -> Result<()> {
        CacheRange::check_total(ranges, bytes.len())?;
        for ranges in ranges.chunk_by(|a, b| a.cache == b.cache) {
            let len: usize = ranges.iter().map(|range| range.bytes.len()).sum();
            let own = bytes.split_off(..len).expect("the total is checked");
            self.cache_owner(ranges[0].cache).write_cache_ranges(ranges, own)?;
        }
        Ok(())
    }

    fn read_cache_ranges(&mut self, ranges: &[CacheRange], mut bytes: &mut [u8]) -> Result<()> {
        CacheRange::check_total(ranges, bytes.len())?;
        for ranges in ranges.chunk_by(|a, b| a.cache == b.cache) {
            let len: usize = ranges.iter().map(|range| range.bytes.len()).sum();
            let own = bytes.split_off_mut(..len).expect("the total is checked");
            self.cache_owner(ranges[0].cache).read_cache_ranges(ranges, own)?;
        }
        Ok(())
    }

    fn write_cache(
        &mut self,
        cache: CacheId,
        region: Region,
        offset: usize,
        bytes: &[u8],
    ) -> Result<()> {
        self.cache_owner(cache).write_cache(cache, region, offset, bytes)
    }

    fn read_cache(
        &mut self,
        cache: CacheId,
        region: Region,
        offset: usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        self.cache_owner(cache).read_cache(cache, region, offset, bytes)
    }

    fn memory(&self) -> MemoryUse {
        let [cpu, gpu] = self.executors.each_ref().map(|executor| executor.memory());
        let shared =
            self.parts[CPU].used_caches().filter(|&cache| self.parts[GPU].uses_cache(cache));
        let hosts = shared.filter_map(|cache| self.program.caches()[cache.0].host.as_ref());
        let counted_twice: u64 = hosts.map(|host| host.lock().bytes()).sum();
        MemoryUse {
            weights: cpu.weights + gpu.weights,
            cache: (cpu.cache + gpu.cache).saturating_sub(counted_twice),
            scratch: cpu.scratch + gpu.scratch,
        }
    }
}
