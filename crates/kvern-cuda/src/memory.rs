//! Everything that a loaded program holds on the card.

use std::collections::HashMap;
use std::sync::Arc;

use kvern_ops::gpu::{used_cache, used_caches};
use kvern_ops::{BufferId, CacheId, Program, Result};

use crate::Gpu;
use crate::cache::Cache;
use crate::constants::Constants;
use crate::driver::{Allocation, Stream};
use crate::offload::Offloaded;
use crate::plan::{COUNTERS, Needs, loading_launches};
use crate::source::SourceId;
use crate::tables::Tables;
use crate::weights::Tiles;

pub(crate) struct Memory {
    pub weights: HashMap<SourceId, Arc<Tiles>>,
    /// By id. A buffer that no op uses is allocated only if it is written or read.
    pub buffers: Vec<Option<Allocation>>,
    /// By id, for those that an op uses.
    pub caches: Vec<Option<Cache>>,
    pub constants: (Constants, Allocation),
    /// The batch's tables.
    pub tables: Allocation,
    /// What kernels of one op pass to each other.
    pub work: Allocation,
    /// The f16 rows of a step's whole pages, from an append until its attention.
    pub spare_slots: Allocation,
    /// For finding the last block of a group. They are 0 between kernels.
    pub counters: Allocation,
    /// Where any experts lie in RAM.
    pub offloaded: Option<Offloaded>,
}

impl Memory {
    pub fn new(gpu: &Gpu, stream: &Stream, program: &Program, needs: Needs) -> Result<Self> {
        let allocate = |what, bytes| Allocation::new(&gpu.context, what, bytes);
        let contents = needs.constants.contents();
        let mut memory = Self {
            buffers: program.buffers().iter().map(|_| None).collect(),
            caches: used_caches(program, Cache::new),
            tables: allocate("a batch", Tables::usual_bytes(program))?,
            work: allocate("scratch", needs.work_bytes)?,
            spare_slots: allocate("scratch", needs.spare_bytes)?,
            counters: allocate("scratch", 4 * COUNTERS)?,
            weights: gpu.weights.load(gpu, stream, &needs.sources)?,
            offloaded: Offloaded::new(gpu, stream, program, &needs.offload)?,
            constants: (needs.constants, allocate("constants", contents.len())?),
        };
        let mut fill = || {
            stream.clear(&memory.counters, 0)?;
            stream.upload(&contents, &memory.constants.1, 0)?;
            let launches = loading_launches(program, &memory, gpu.traits())?;
            for launch in gpu.kernels.ready(&gpu.context, launches)? {
                // SAFETY: it reads weights and writes constants of `memory`, which the wait below
                // keeps alive.
                unsafe { stream.launch(&launch, false)? };
            }
            program
                .used_buffers()
                .try_for_each(|id| memory.buffer(gpu, stream, program, id).map(drop))
        };
        fill().and(stream.finish())?;
        Ok(memory)
    }

    pub fn buffer(
        &mut self,
        gpu: &Gpu,
        stream: &Stream,
        program: &Program,
        id: BufferId,
    ) -> Result<&Allocation> {
        let bytes = program.buffer(id)?.bytes;
        Ok(match &mut self.buffers[id.0] {
            Some(buffer) => buffer,
            empty => {
                let buffer = empty.insert(Allocation::new(&gpu.context, "a buffer", bytes)?);
                stream.clear(buffer, 0)?;
                buffer
            }
        })
    }

    pub fn cache(&self, id: CacheId) -> Result<&Cache> {
        used_cache(&self.caches, id)
    }

    /// All but the caches.
    pub fn fixed_bytes(&self) -> u64 {
        let weights = self.weights.values().map(|tiles| &tiles.memory);
        let scratch =
            [&self.constants.1, &self.tables, &self.work, &self.spare_slots, &self.counters];
        let all = weights.chain(self.buffers.iter().flatten()).chain(scratch);
        let offloaded = self.offloaded.as_ref().map_or(0, |it| it.card_bytes);
        (all.map(Allocation::bytes).sum::<usize>() + offloaded) as u64
    }
}
