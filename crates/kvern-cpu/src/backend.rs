//! The CPU as a [`Backend`].

use std::sync::{Arc, Mutex};

use kvern_ops::{
    Backend, DeviceInfo, DeviceKind, Error, Executor, HostExecutor, HostExperts, Op, Program,
    Result,
};

use crate::experts::Offloaded;
use crate::isa::Isa;
use crate::level::{Level, Token};
use crate::machine;
use crate::pool::Pool;
use crate::step::{self, Kernels};

/// One thread for each physical core that this process may use. Two threads of one core would
/// only compete for its vector units, and each job would wait for the efficiency cores, so those are left out.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    machine::performance_cores()
        .map_or(allowed, |cores| cores.clamp(1, allowed))
        .min(Pool::MAX_THREADS)
}

/// The processor, with a pool of threads that all its executors share.
pub struct CpuBackend {
    info: DeviceInfo,
    level: Level,
    threads: usize,
    pool: Arc<Mutex<Pool>>,
}

impl CpuBackend {
    /// The device `CPU`: the best instruction set that this processor has.
    pub fn new(threads: usize) -> Result<Self> {
        let mut backend = Self::with_level(Level::available()[0], threads)?;
        backend.info.name = "CPU".into();
        Ok(backend)
    }

    /// The device `CPU-<level>`, for testing and comparing instruction sets.
    pub fn with_level(level: Level, threads: usize) -> Result<Self> {
        if !(1..=Pool::MAX_THREADS).contains(&threads) {
            return Err(Error::Invalid(format!(
                "the CPU takes 1 to {} threads, not {threads}",
                Pool::MAX_THREADS
            )));
        }
        let (brand, memory) = machine::brand_and_memory();
        let brand = brand.as_deref().map(str::trim).filter(|brand| !brand.is_empty());
        let description = format!("{} ({})", brand.unwrap_or(std::env::consts::ARCH), level.name());
        let mut info =
            DeviceInfo::new(format!("CPU-{}", level.name()), description, DeviceKind::Cpu);
        info.memory_bytes = memory.filter(|&bytes| bytes > 0);
        info.shares_host_memory = true;
        Ok(Self { info, level, threads, pool: Arc::new(Mutex::new(Pool::new(threads)?)) })
    }

    fn load_for<S: Isa>(&self, simd: S, program: &Program) -> Result<Box<dyn Executor>> {
        let kernels = |program: &Program| {
            Kernels::new(simd, self.level.extension, Arc::clone(&self.pool), self.threads, program)
        };
        Ok(Box::new(HostExecutor::new(program, kernels)?))
    }
}

impl Backend for CpuBackend {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn supports(&self, program: &Program, op: &Op) -> Result<()> {
        step::check_support(program, op)
    }

    fn scratch_bytes(&self, program: &Program) -> u64 {
        program.buffer_bytes()
            + step::needs(program, self.threads, self.level.extension).bytes(self.threads)
    }

    fn load(&self, program: &Program) -> Result<Box<dyn Executor>> {
        program.ops().iter().try_for_each(|op| self.supports(program, op))?;
        match self.level.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(simd) => self.load_for(simd, program),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(simd) => self.load_for(simd, program),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(simd) => self.load_for(simd, program),
            Token::Portable(simd) => self.load_for(simd, program),
        }
    }

    fn host_experts(&self) -> Option<Arc<dyn HostExperts>> {
        let (pool, threads) = (Arc::clone(&self.pool), self.threads);
        let extension = self.level.extension;
        Some(match self.level.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(simd) => Arc::new(Offloaded::new(simd, extension, pool, threads)),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(simd) => Arc::new(Offloaded::new(simd, extension, pool, threads)),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(simd) => Arc::new(Offloaded::new(simd, extension, pool, threads)),
            Token::Portable(simd) => Arc::new(Offloaded::new(simd, extension, pool, threads)),
        })
    }
}
