//! The GPUs of the backends that this build has.

use std::sync::Arc;

use kvern_ops::{Backend, DeviceInfo};

use crate::Result;

/// A GPU that one of the backends can open.
pub struct Gpu {
    pub info: DeviceInfo,
    open_by_name: fn(&str) -> Result<Arc<dyn Backend>>,
}

impl Gpu {
    pub fn open(&self) -> Result<Arc<dyn Backend>> {
        (self.open_by_name)(&self.info.name)
    }

    pub fn open_or_warn(&self) -> Option<Arc<dyn Backend>> {
        self.open()
            .inspect_err(|error| tracing::warn!("not using {}: {error}", self.info.name))
            .ok()
    }
}

/// Best first. A card that CUDA cannot run is logged with the reason, and comes under wgpu's name.
/// wgpu's drivers are slow to start, so they are asked only once CUDA's cards have been passed.
pub fn gpus() -> impl Iterator<Item = Gpu> {
    let cards = cuda_cards().into_iter().filter_map(|card| {
        card.inspect_err(|error| tracing::warn!("not using CUDA, so trying Vulkan: {error}")).ok()
    });
    cards.chain(std::iter::once_with(adapters).flatten())
}

#[cfg(feature = "cuda")]
pub fn cuda_cards() -> Vec<Result<Gpu>> {
    let gpu = |info| Gpu {
        info,
        open_by_name: |name| Ok(Arc::new(kvern_cuda::CudaBackend::open(name)?)),
    };
    kvern_cuda::devices().into_iter().map(|card| Ok(gpu(card?))).collect()
}

#[cfg(not(feature = "cuda"))]
pub fn cuda_cards() -> Vec<Result<Gpu>> {
    Vec::new()
}

#[cfg(feature = "wgpu")]
pub fn adapters() -> Vec<Gpu> {
    let gpu = |info| Gpu {
        info,
        open_by_name: |name| Ok(Arc::new(kvern_wgpu::WgpuBackend::open(name)?)),
    };
    kvern_wgpu::adapters().into_iter().map(gpu).collect()
}

#[cfg(not(feature = "wgpu"))]
pub fn adapters() -> Vec<Gpu> {
    Vec::new()
}

/// The end of an error about a GPU that is not there.
pub fn missing_backends() -> &'static str {
    match (cfg!(feature = "cuda"), cfg!(feature = "wgpu")) {
        (true, true) => "",
        (true, false) => "; this build lacks the feature `wgpu`",
        (false, true) => "; this build lacks the feature `cuda`",
        (false, false) => "; this build lacks the features `cuda` and `wgpu`",
    }
}
