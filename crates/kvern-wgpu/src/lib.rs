//! kvern's GPU backend for Metal, Vulkan and DX12.
//!
//! [`adapters`] lists the machine's GPUs, and [`WgpuBackend::open`] makes one of them a
//! [`kvern_ops::Backend`] that runs every op, weight type and cache type.
//!
//! ```no_run
//! use kvern_ops::Backend;
//!
//! if let Some(best) = kvern_wgpu::adapters().first() {
//!     let backend = kvern_wgpu::WgpuBackend::open(&best.name)?;
//!     println!("running on {}", backend.info().description);
//! }
//! # Ok::<(), kvern_ops::Error>(())
//! ```

mod adapter;
mod cache;
mod executor;
mod fragments;
mod gpu;
mod import;
mod kernel;
mod memory;
mod plan;
mod profile;
mod shader;
mod tables;
mod weights;

use std::sync::Arc;

use kvern_ops::gpu::check_placement;
use kvern_ops::{Backend, DeviceInfo, Executor, Op, Program, Result};

pub use adapter::adapters;

use crate::executor::GpuExecutor;
use crate::gpu::Gpu;
use crate::plan::Plan;

/// Whether the least of the GPUs that this backend opens could run an op. It needs no adapter.
pub fn supports_everywhere(program: &Program, op: &Op) -> Result<()> {
    // The smallest binding that Vulkan and Metal allow.
    let traits = gpu::Traits {
        binding_bytes: 128 << 20,
        wide_threads: 256,
        has_f16: false,
        fragments: None,
        is_software: false,
    };
    Plan::without_weights(program, [op], traits).map(drop)
}

/// An opened GPU.
pub struct WgpuBackend {
    gpu: Arc<Gpu>,
}

impl WgpuBackend {
    /// Opens one of [`adapters`] by its name, in any case.
    pub fn open(name: &str) -> Result<Self> {
        Ok(Self { gpu: Arc::new(Gpu::open(name)?) })
    }

    /// The same GPU, as if it could bind no more than this, so that tests can split small weights.
    #[doc(hidden)]
    pub fn open_with_binding_limit(name: &str, bytes: u64) -> Result<Self> {
        let mut gpu = Gpu::open(name)?;
        gpu.traits.binding_bytes = gpu.traits.binding_bytes.min(bytes);
        Ok(Self { gpu: Arc::new(gpu) })
    }
}

impl Backend for WgpuBackend {
    fn info(&self) -> &DeviceInfo {
        &self.gpu.info
    }

    fn supports(&self, program: &Program, op: &Op) -> Result<()> {
        if let Some(cache) = op.cache() {
            check_placement(self.info(), program.cache(cache)?)?;
        }
        Plan::without_weights(program, [op], self.gpu.traits).map(drop)
    }

    fn scratch_bytes(&self, program: &Program) -> u64 {
        // An op that cannot be planned runs elsewhere, or not at all.
        let ops = program.ops().iter().filter(|op| self.supports(program, op).is_ok());
        let plan = Plan::without_weights(program, ops, self.gpu.traits);
        program.buffer_bytes() + plan.map_or(0, |plan| executor::working_bytes(program, &plan))
    }

    fn load(&self, program: &Program) -> Result<Box<dyn Executor>> {
        Ok(Box::new(GpuExecutor::new(Arc::clone(&self.gpu), program)?))
    }
}
