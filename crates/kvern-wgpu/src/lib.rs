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
#[cfg(all(not(target_vendor = "apple"), feature = "metal-emulator"))]
#[path = "../emulator/adapter/mod.rs"]
#[doc(hidden)]
pub mod emulator;
mod executor;
mod fragments;
mod gpu;
mod kernel;
mod memory;
#[cfg(any(target_vendor = "apple", feature = "metal-emulator"))]
mod msl;
mod native;
mod offer;
mod plan;
mod profile;
mod shader;
mod tables;
mod tally;
mod traits;
mod units;
mod weights;

use std::sync::Arc;

use kvern_ops::gpu::check_placement;
use kvern_ops::{Backend, DeviceInfo, DeviceKind, Driver, Executor, Op, Program, Result};

pub use adapter::adapters;

use crate::executor::GpuExecutor;
use crate::gpu::Gpu;
use crate::plan::Plan;
use crate::traits::{Traits, WeightLayout};

/// Whether the least of the GPUs that this backend opens could run an op. It needs no adapter.
pub fn supports_everywhere(program: &Program, op: &Op) -> Result<()> {
    Plan::without_weights(program, [op], Traits::LEAST).map(drop)
}

/// An opened GPU.
pub struct WgpuBackend {
    gpu: Arc<Gpu>,
    /// The GPU's own, unless its plainest kernels have been asked for.
    traits: Traits,
}

impl WgpuBackend {
    /// Opens one of [`adapters`] by its name, in any case.
    pub fn open(name: &str) -> Result<Self> {
        Self::open_changed(name, |_| {})
    }

    /// The same GPU, as if it could bind no more than this, so that tests can split small weights.
    #[doc(hidden)]
    pub fn open_with_binding_limit(name: &str, bytes: u64) -> Result<Self> {
        Self::open_changed(name, |traits| traits.binding_bytes = traits.binding_bytes.min(bytes))
    }

    /// The same GPU, where it copies mapped weights as a discrete one does, so that tests reach that
    /// layout without one.
    #[doc(hidden)]
    pub fn open_copying_weights(name: &str) -> Result<Self> {
        Self::open_changed(name, |traits| traits.weights = WeightLayout::Aligned)
    }

    /// The same GPU, as if a submission could take no more arithmetic than this, so that tests can
    /// split small steps.
    #[doc(hidden)]
    pub fn open_with_submission_limit(name: &str, flops: u64) -> Result<Self> {
        Self::open_changed(name, |traits| traits.submission_flops = flops)
    }

    fn open_changed(name: &str, change: impl FnOnce(&mut Traits)) -> Result<Self> {
        let mut gpu = Gpu::open(name)?;
        change(&mut gpu.traits);
        Ok(Self { traits: gpu.traits, gpu: Arc::new(gpu) })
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
        Plan::without_weights(program, [op], self.traits).map(drop)
    }

    fn scratch_bytes(&self, program: &Program) -> u64 {
        // An op that cannot be planned runs elsewhere, or not at all.
        let ops = program.ops().iter().filter(|op| self.supports(program, op).is_ok());
        let plan = Plan::without_weights(program, ops, self.traits);
        program.buffer_bytes() + plan.map_or(0, |plan| executor::working_bytes(program, &plan))
    }

    /// Only Metal says. What Vulkan calls a laptop GPU's memory is often a small part of what it can use.
    fn available_bytes(&self, program: &Program) -> Option<u64> {
        let is_metal = self.gpu.facts.backend == wgpu::Backend::Metal;
        let working_set = self.info().memory_bytes.filter(|_| is_metal)?;
        let allowed = native::process_bytes_left().map(|left| left + program.weight_bytes());
        Some(allowed.map_or(working_set, |allowed| allowed.min(working_set)))
    }

    fn load(&self, program: &Program) -> Result<Box<dyn Executor>> {
        Ok(Box::new(GpuExecutor::new(Arc::clone(&self.gpu), self.traits, program)?))
    }

    fn driver(&self) -> Driver {
        let wgpu::AdapterInfo { backend, name, driver, driver_info, .. } = &self.gpu.facts;
        let is_hopper = ["NVIDIA H100", "NVIDIA H200"].iter().any(|card| name.starts_with(card));
        let is_tested =
            *backend == wgpu::Backend::Vulkan && is_hopper && driver_info.starts_with("580.");
        // A software adapter is only for tests, and its check would take minutes.
        let is_proven = is_tested || self.info().kind == DeviceKind::SoftwareGpu;
        let system = native::system_version();
        let description = format!("{backend} {driver} {driver_info} {system}");
        Driver::new(Vec::from_iter(description.split_whitespace()).join(" "), is_proven)
    }

    fn with_plainest_kernels(&self) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Self { gpu: Arc::clone(&self.gpu), traits: self.traits.plainest() }))
    }
}
