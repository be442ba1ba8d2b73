//! Finding and opening the device that a model runs on.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use kvern_cpu::{CpuBackend, Level};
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
    /// The best real GPU, or else the CPU. A software adapter is never taken.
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
        let mut devices = kvern_wgpu::adapters();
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

    pub(crate) fn cpu(&self) -> &dyn Backend {
        &*self.cpu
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

fn open_gpu(info: &DeviceInfo) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(WgpuBackend::open(&info.name)?))
}

fn best_real_gpu() -> Option<Arc<dyn Backend>> {
    let adapters = kvern_wgpu::adapters();
    adapters.iter().filter(|info| info.kind != DeviceKind::SoftwareGpu).find_map(|info| {
        open_gpu(info).inspect_err(|error| tracing::warn!("not using {}: {error}", info.name)).ok()
    })
}

fn any_gpu() -> Result<Arc<dyn Backend>> {
    match kvern_wgpu::adapters().first() {
        Some(info) => open_gpu(info),
        None => Err(Error::NoDevice(
            "there is no GPU adapter: install a Vulkan driver, or choose the CPU".into(),
        )),
    }
}

fn named_gpu(name: &str) -> Result<Arc<dyn Backend>> {
    if let Some(info) = kvern_wgpu::adapters().iter().find(|i| i.name.eq_ignore_ascii_case(name)) {
        return open_gpu(info);
    }
    let names: Vec<_> = Device::list()?.into_iter().map(|info| info.name).collect();
    Err(Error::NoDevice(format!(
        "there is no device {name:?}: choose auto, gpu or one of {}",
        names.join(", ")
    )))
}
