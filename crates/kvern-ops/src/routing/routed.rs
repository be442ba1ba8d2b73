//! One executor over those of several devices, which moves activations between them.

use std::cmp::Reverse;
use std::ops::Range;

use super::CPU;
use crate::{
    Backend, Batch, BufferId, CacheId, CacheRange, Capacity, Executor, MemoryUse, Program, Region,
    Result,
};

/// Where an op runs, and what has to be there for it.
struct Place {
    device: usize,
    /// Its index in that device's program.
    index: usize,
    reads: Vec<BufferId>,
    writes: Vec<BufferId>,
}

pub(super) struct Routed {
    program: Program,
    /// By device.
    parts: Vec<Program>,
    executors: Vec<Box<dyn Executor>>,
    /// By cache: the CPU if that uses it, or else its GPU.
    cache_owners: Vec<usize>,
    places: Vec<Place>, // by op
    /// By buffer, then device: how many of its first bytes are up to date there.
    current: Vec<Vec<usize>>,
    capacity: Capacity,
    transfer: Vec<u8>,
}

/// The device that has most of a buffer up to date, and the CPU if that has as much.
fn freshest(current: &[usize]) -> usize {
    (0..current.len()).min_by_key(|&device| Reverse(current[device])).unwrap_or(CPU)
}

impl Routed {
    /// `devices` has each op's, and `parts` and `backends` are by device.
    pub fn new(
        program: Program,
        devices: &[usize],
        parts: Vec<Program>,
        backends: &[&dyn Backend],
    ) -> Result<Self> {
        let mut counts = vec![0; parts.len()];
        let places = program.ops().iter().zip(devices).map(|(op, &device)| {
            counts[device] += 1;
            Place { device, index: counts[device] - 1, reads: op.reads(), writes: op.writes() }
        });
        let owner = |cache| parts.iter().position(|part| part.uses_cache(CacheId(cache)));
        let executors = backends.iter().zip(&parts).map(|(backend, part)| backend.load(part));
        Ok(Self {
            places: places.collect(),
            current: program.buffers().iter().map(|spec| vec![spec.bytes; parts.len()]).collect(),
            cache_owners: (0..program.caches().len()).map(|it| owner(it).unwrap_or(CPU)).collect(),
            executors: executors.collect::<Result<_>>()?,
            parts,
            program,
            capacity: Capacity::default(),
            transfer: Vec::new(),
        })
    }

    /// Any executor refuses a cache that does not exist.
    fn cache_owner(&mut self, cache: CacheId) -> &mut dyn Executor {
        &mut *self.executors[self.cache_owners.get(cache.0).copied().unwrap_or(CPU)]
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
                let source = freshest(current);
                let wanted = used(buffer).min(current[source]);
                if current[device] < wanted {
                    self.transfer.resize(wanted, 0);
                    self.executors[source].read(buffer, &mut self.transfer)?;
                    self.executors[device].write(buffer, &self.transfer)?;
                    current[device] = wanted;
                }
            }
            for &buffer in &place.writes {
                let current = &mut self.current[buffer.0];
                let own = current[device].max(used(buffer));
                current.fill(0);
                current[device] = own;
            }
        }
        self.executors[device].run(batch, first..first + places.len())
    }
}

impl Executor for Routed {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        // The GPUs go first, so that they let go of each shared region as that one is replaced.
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
        for device in 0..self.parts.len() {
            if device == CPU || self.parts[device].uses_buffer(buffer) {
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
        self.executors[freshest(&self.current[buffer.0])].read_at(buffer, offset, bytes)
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

    fn write_cache_pieces(&mut self, pieces: &[(CacheRange, &[u8])]) -> Result<()> {
        let owners = self.cache_owners.clone();
        let mut runs = pieces.chunk_by(|a, b| owners.get(a.0.cache.0) == owners.get(b.0.cache.0));
        runs.try_for_each(|run| self.cache_owner(run[0].0.cache).write_cache_pieces(run))
    }

    fn read_cache_pieces(&mut self, pieces: &mut [(CacheRange, &mut [u8])]) -> Result<()> {
        let owners = self.cache_owners.clone();
        let mut runs =
            pieces.chunk_by_mut(|a, b| owners.get(a.0.cache.0) == owners.get(b.0.cache.0));
        runs.try_for_each(|run| self.cache_owner(run[0].0.cache).read_cache_pieces(run))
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
        let uses = Vec::from_iter(self.executors.iter().map(|executor| executor.memory()));
        let is_on_gpu =
            |&cache: &CacheId| self.parts[1..].iter().any(|part| part.uses_cache(cache));
        let shared = self.parts[CPU].used_caches().filter(is_on_gpu);
        let hosts = shared.filter_map(|cache| self.program.caches()[cache.0].host.as_ref());
        let counted_twice: u64 = hosts.map(|host| host.lock().bytes()).sum();
        MemoryUse {
            weights: uses.iter().map(|it| it.weights).sum(),
            cache: uses.iter().map(|it| it.cache).sum::<u64>().saturating_sub(counted_twice),
            scratch: uses.iter().map(|it| it.scratch).sum(),
        }
    }
}
