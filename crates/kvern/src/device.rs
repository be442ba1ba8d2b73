//! Finding and opening the device that a model runs on.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use kvern_cpu::{CpuBackend, Level};
use kvern_ops::{Backend, DeviceInfo, DeviceKind};

use crate::error::require;
use crate::gpus::{Gpu, adapters, cuda_cards, gpus, missing_backends};
use crate::{Error, Result};

/// More than any machine has cores, and few enough that a slip cannot exhaust the system.
const MAX_THREADS: usize = 1024;

/// Which device to open. It parses from `auto`, `cpu`, `gpu`, a name, or names with commas between.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The best real GPU, through CUDA where that can run it, or else the CPU. A software adapter is
    /// never taken. A model that is too large for that GPU also takes the other cards of its kind.
    #[default]
    Auto,
    /// The CPU, with the best instructions that it has.
    Cpu,
    /// The best GPU, even if that is a software adapter.
    Gpu,
    /// One of [`Device::list`], in any case.
    Named(String),
    /// Several of its GPUs, which take a model's layers in this order.
    Several(Vec<String>),
}

impl FromStr for DeviceChoice {
    type Err = Infallible;

    fn from_str(name: &str) -> Result<Self, Infallible> {
        Ok(match name.to_ascii_lowercase().as_str() {
            "auto" => Self::Auto,
            // llama.cpp counts only GPUs as devices, so its name for the CPU is `none`.
            "cpu" | "none" => Self::Cpu,
            "gpu" => Self::Gpu,
            _ if name.contains(',') => {
                Self::Several(name.split(',').map(|it| it.trim().to_owned()).collect())
            }
            _ => Self::Named(name.to_owned()),
        })
    }
}

/// An opened device: the CPU, or GPUs together with the CPU that takes what they do not run.
/// Clones share it, and sessions on one device share the weights of a model.
#[derive(Clone)]
pub struct Device {
    cpu: Arc<dyn Backend>,
    gpus: Gpus,
    /// Where kvern has chosen the GPU: the other cards of its kind, once a model has needed them.
    other_cards: Option<Arc<OnceLock<Gpus>>>,
    threads: usize,
}

type Gpus = Vec<Arc<dyn Backend>>;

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
            return Ok(Self { cpu, gpus: Vec::new(), other_cards: None, threads });
        }
        let gpus = match choice {
            DeviceChoice::Auto => Vec::from_iter(best_real_gpu()),
            DeviceChoice::Cpu => Vec::new(),
            DeviceChoice::Named(name) if name.eq_ignore_ascii_case("cpu") => Vec::new(),
            DeviceChoice::Named(name) => vec![named_gpu(name)?],
            DeviceChoice::Several(names) => several_gpus(names)?,
            DeviceChoice::Gpu => vec![any_gpu()?],
        };
        let other_cards =
            matches!(choice, DeviceChoice::Auto | DeviceChoice::Gpu).then(Arc::default);
        Ok(Self { cpu: Arc::new(CpuBackend::new(threads)?), gpus, other_cards, threads })
    }

    /// Which device it is: the first GPU, if there is one.
    pub fn info(&self) -> &DeviceInfo {
        self.backend().info()
    }

    /// The number of threads that work on the CPU's share.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The device's kernels, for running programs of your own.
    pub fn backend(&self) -> &dyn Backend {
        self.gpus.first().unwrap_or(&self.cpu).as_ref()
    }

    /// Runs each op by its plain definition, slowly. It is for tests to compare with.
    #[doc(hidden)]
    pub fn reference() -> Self {
        Self::with_backends(Arc::new(kvern_ops::Reference::default()), Vec::new())
    }

    /// A device whose GPUs and CPU are stand-ins.
    pub(crate) fn with_backends(cpu: Arc<dyn Backend>, gpus: Gpus) -> Self {
        Self { cpu, gpus, other_cards: None, threads: 1 }
    }

    pub(crate) fn cpu(&self) -> &dyn Backend {
        &*self.cpu
    }

    pub(crate) fn gpus(&self) -> &[Arc<dyn Backend>] {
        &self.gpus
    }

    pub(crate) fn with_gpus(&self, gpus: Gpus) -> Self {
        Self { gpus, other_cards: None, ..self.clone() }
    }

    /// The same with the other cards of its kind, if nobody has named its GPU.
    pub(crate) fn with_other_cards(&self) -> Self {
        let Some((others, own)) = self.other_cards.as_ref().zip(self.gpus.first()) else {
            return self.clone();
        };
        let others = others.get_or_init(|| other_cards(own.info()));
        self.with_gpus(self.gpus.iter().chain(others).cloned().collect())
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

fn best_real_gpu() -> Option<Arc<dyn Backend>> {
    gpus().filter(|gpu| gpu.info.kind != DeviceKind::SoftwareGpu).find_map(|gpu| gpu.open_or_warn())
}

fn any_gpu() -> Result<Arc<dyn Backend>> {
    match gpus().next() {
        Some(gpu) => gpu.open(),
        None => Err(Error::NoDevice(format!(
            "there is no GPU adapter: install a Vulkan driver, or choose the CPU{}",
            missing_backends()
        ))),
    }
}

fn named_gpu(name: &str) -> Result<Arc<dyn Backend>> {
    if let Some(gpu) = gpus().find(|gpu| gpu.info.name.eq_ignore_ascii_case(name)) {
        return gpu.open();
    }
    let names: Vec<_> = Device::list()?.into_iter().map(|info| info.name).collect();
    Err(Error::NoDevice(format!(
        "there is no device {name:?}: choose auto, gpu or one of {}{}",
        names.join(", "),
        missing_backends()
    )))
}

fn several_gpus(names: &[String]) -> Result<Gpus> {
    for (index, name) in names.iter().enumerate() {
        let is_repeated = names[..index].iter().any(|other| other.eq_ignore_ascii_case(name));
        require!(!is_repeated, "the device {name} is named twice");
        require!(
            !name.to_ascii_lowercase().starts_with("cpu"),
            "a list of devices takes only GPUs, not {name}: the CPU runs what those do not"
        );
    }
    names.iter().map(|name| named_gpu(name)).collect()
}

/// One card can be listed under several APIs, so only those under `own`'s count.
fn other_cards(own: &DeviceInfo) -> Gpus {
    let api = |info: &DeviceInfo| info.name.trim_end_matches(char::is_numeric).to_owned();
    let is_other = |info: &DeviceInfo| {
        info.kind == DeviceKind::DiscreteGpu && api(info) == api(own) && info.name != own.name
    };
    let cards = match api(own).as_str() {
        "CUDA" => Vec::from_iter(cuda_cards().into_iter().flatten()),
        _ => adapters(),
    };
    cards.iter().filter(|gpu| is_other(&gpu.info)).filter_map(Gpu::open_or_warn).collect()
}
