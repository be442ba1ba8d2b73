//! Finding and opening the device that a model runs on.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use kvern_cpu::{CpuBackend, Level};
use kvern_cuda::CudaBackend;
use kvern_ops::{Backend, DeviceInfo, DeviceKind};
use kvern_wgpu::WgpuBackend;

use crate::error::require;
use crate::{Error, Result};

/// More than any machine has cores, and few enough that a slip cannot exhaust the system.
const MAX_THREADS: usize = 1024;

/// Which device to open. It parses from `auto`, `cpu`, `gpu` or a name.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The best real GPU, through CUDA where that can run it, or else the CPU. A software adapter is
    /// never taken.
    #[default]
    Auto,
    /// The CPU, with the best instructions that it has.
    Cpu,
    /// The best GPU, even if that is a software adapter.
    Gpu,
    /// One of [`Device::list`], in any case.
    Named(String),
}

impl FromStr for DeviceChoice {
    type Err = Infallible;

    fn from_str(name: &str) -> Result<Self, Infallible> {
        Ok(match name.to_ascii_lowercase().as_str() {
            "auto" => Self::Auto,
            // llama.cpp counts only GPUs as devices, so its name for the CPU is `none`.
            "cpu" | "none" => Self::Cpu,
            "gpu" => Self::Gpu,
            _ => Self::Named(name.to_owned()),
        })
    }
}

/// An opened device: the CPU, or a GPU together with the CPU that takes what it does not run.
/// Clones share it, and sessions on one device share the weights of a model.
#[derive(Clone)]
pub struct Device {
    cpu: Arc<dyn Backend>,
    gpu: Option<Arc<dyn Backend>>,
    threads: usize,
}

impl Device {
    /// Every device of this machine: the GPUs, best first, then `CPU`, then the CPU held to each
    /// instruction set that it has, as `CPU-avx2` and the like.
    pub fn list() -> Result<Vec<DeviceInfo>> {
        let mut devices: Vec<_> = gpus().map(|gpu| gpu.info).collect();
        devices.push(CpuBackend::new(1)?.info().clone());
        for level in Level::available() {
            devices.push(CpuBackend::with_level(level, 1)?.info().clone());
        }
        Ok(devices)
    }

    /// Opens a device. Without a number of threads, the CPU uses one for each core.
    pub fn open(choice: &DeviceChoice, threads: Option<usize>) -> Result<Self> {
        let threads = threads.unwrap_or_else(kvern_cpu::default_threads);
        require!(
            (1..=MAX_THREADS).contains(&threads),
            "the CPU takes 1 to {MAX_THREADS} threads, not {threads}"
        );
        if let DeviceChoice::Named(name) = choice
            && let Some(level) = cpu_level(name)
        {
            let cpu = Arc::new(CpuBackend::with_level(level, threads)?);
            return Ok(Self { cpu, gpu: None, threads });
        }
        let gpu = match choice {
            DeviceChoice::Auto => best_real_gpu(),
            DeviceChoice::Cpu => None,
            DeviceChoice::Named(name) if name.eq_ignore_ascii_case("cpu") => None,
            DeviceChoice::Named(name) => Some(named_gpu(name)?),
            DeviceChoice::Gpu => Some(any_gpu()?),
        };
        Ok(Self { cpu: Arc::new(CpuBackend::new(threads)?), gpu, threads })
    }

    /// Which device it is: the GPU, if there is one.
    pub fn info(&self) -> &DeviceInfo {
        self.backend().info()
    }

    /// The number of threads that work on the CPU's share.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The device's kernels, for running programs of your own.
    pub fn backend(&self) -> &dyn Backend {
        self.gpu().unwrap_or(self.cpu())
    }

    /// Runs each op by its plain definition, slowly. It is for tests to compare with.
    #[doc(hidden)]
    pub fn reference() -> Self {
        Self { cpu: Arc::new(kvern_ops::Reference::default()), gpu: None, threads: 1 }
    }

    /// A device whose GPU and CPU are stand-ins.
    #[cfg(test)]
    pub(crate) fn with_backends(cpu: Arc<dyn Backend>, gpu: Option<Arc<dyn Backend>>) -> Self {
        Self { cpu, gpu, threads: 1 }
    }

    pub(crate) fn cpu(&self) -> &dyn Backend {
        &*self.cpu
    }

    pub(crate) fn with_gpu(&self, gpu: Arc<dyn Backend>) -> Self {
        Self { gpu: Some(gpu), ..self.clone() }
    }

    pub(crate) fn shared_gpu(&self) -> Option<Arc<dyn Backend>> {
        self.gpu.clone()
    }

    pub(crate) fn gpu(&self) -> Option<&dyn Backend> {
        self.gpu.as_deref()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("info", self.info()).field("threads", &self.threads).finish()
    }
}

fn cpu_level(name: &str) -> Option<Level> {
    let is_named = |level: &Level| name.eq_ignore_ascii_case(&format!("CPU-{}", level.name()));
    Level::available().into_iter().find(is_named)
}

/// A GPU that one of the backends can open.
struct Gpu {
    info: DeviceInfo,
    is_cuda: bool,
}

impl Gpu {
    fn open(&self) -> Result<Arc<dyn Backend>> {
        Ok(match self.is_cuda {
            true => Arc::new(CudaBackend::open(&self.info.name)?),
            false => Arc::new(WgpuBackend::open(&self.info.name)?),
        })
    }
}

/// Best first. A card that CUDA cannot run is logged with the reason, and comes under wgpu's name.
/// wgpu's drivers are slow to start, so they are asked only once CUDA's cards have been passed.
fn gpus() -> impl Iterator<Item = Gpu> {
    let cards = kvern_cuda::devices().into_iter().filter_map(|card| {
        card.inspect_err(|error| tracing::warn!("not using CUDA, so trying Vulkan: {error}")).ok()
    });
    let adapters = std::iter::once_with(kvern_wgpu::adapters).flatten();
    cards
        .map(|info| Gpu { info, is_cuda: true })
        .chain(adapters.map(|info| Gpu { info, is_cuda: false }))
}

fn best_real_gpu() -> Option<Arc<dyn Backend>> {
    gpus().filter(|gpu| gpu.info.kind != DeviceKind::SoftwareGpu).find_map(|gpu| {
        gpu.open().inspect_err(|error| tracing::warn!("not using {}: {error}", gpu.info.name)).ok()
    })
}

fn any_gpu() -> Result<Arc<dyn Backend>> {
    match gpus().next() {
        Some(gpu) => gpu.open(),
        None => Err(Error::NoDevice(
            "there is no GPU adapter: install a Vulkan driver, or choose the CPU".into(),
        )),
    }
}

fn named_gpu(name: &str) -> Result<Arc<dyn Backend>> {
    if let Some(gpu) = gpus().find(|gpu| gpu.info.name.eq_ignore_ascii_case(name)) {
        return gpu.open();
    }
    let names: Vec<_> = Device::list()?.into_iter().map(|info| info.name).collect();
    Err(Error::NoDevice(format!(
        "there is no device {name:?}: choose auto, gpu or one of {}",
        names.join(", ")
    )))
}
