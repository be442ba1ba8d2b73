//! An open device: its traits, its failures, and what all its executors share.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use kvern_formats::householder_both_ways;
use kvern_ops::{DeviceInfo, DeviceKind, Error, Result};
use wgpu::Features;

use crate::fragments::Fragments;
use crate::kernel::{Kernel, PARAMETER_WORDS};
use crate::shader::Shader;
use crate::weights::Stacks;
use crate::{adapter, import};

/// What the choice and the shape of kernels depend on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Traits {
    /// The largest buffer that a kernel can bind.
    pub binding_bytes: u64,
    /// The most threads that a kernel with many registers may have in a workgroup.
    pub wide_threads: usize,
    /// Whether kernels may compute in f16.
    pub has_f16: bool,
    pub fragments: Option<Fragments>,
    pub is_software: bool,
}

impl Traits {
    /// Checks that a kernel can bind this much.
    pub fn check_binding(&self, what: impl Display, bytes: u64) -> Result<()> {
        if bytes > self.binding_bytes {
            return Err(Error::OutOfMemory(format!(
                "{what} would take {}, and this GPU binds at most {} at once",
                mebibytes(bytes),
                mebibytes(self.binding_bytes)
            )));
        }
        Ok(())
    }
}

pub(crate) fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

pub(crate) const TIMESTAMPS: Features =
    Features::TIMESTAMP_QUERY.union(Features::TIMESTAMP_QUERY_INSIDE_PASSES);

/// Refuses an adapter that the kernels cannot run on, naming all that it lacks.
fn check_adapter(adapter: &wgpu::Adapter, info: &DeviceInfo) -> Result<()> {
    let (features, limits) = (adapter.features(), adapter.limits());
    let needs = [
        (features.contains(Features::SUBGROUP), "subgroup operations"),
        (adapter.get_info().subgroup_min_size >= 4, "subgroups of at least 4"),
        (limits.max_immediate_size >= 4 * PARAMETER_WORDS as u32, "128 bytes of immediates"),
        (limits.max_compute_workgroup_storage_size >= 32 << 10, "32 KiB of workgroup memory"),
        (limits.max_storage_buffers_per_shader_stage >= 12, "12 storage buffers in a kernel"),
    ];
    let lacking: Vec<_> = needs.iter().filter(|(has, _)| !has).map(|(_, need)| *need).collect();
    if lacking.is_empty() {
        return Ok(());
    }
    let DeviceInfo { name, description, .. } = info;
    Err(Error::Unsupported(format!("{name} ({description}) lacks {}", lacking.join(", "))))
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    // The maps behind these locks are whole after any panic.
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Gpu {
    pub info: DeviceInfo,
    pub traits: Traits,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub stacks: Stacks,
    kernels: Mutex<HashMap<Shader, Arc<Kernel>>>,
    householder: OnceLock<wgpu::Buffer>,
    /// Why the device can no longer be used.
    failure: Arc<OnceLock<String>>,
}

impl Gpu {
    pub fn open(name: &str) -> Result<Self> {
        let mut found = adapter::enumerate();
        let Some(index) = found.iter().position(|(_, info)| info.name.eq_ignore_ascii_case(name))
        else {
            let names: Vec<_> = found.iter().map(|(_, info)| info.name.as_str()).collect();
            let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
            return Err(Error::Invalid(format!(
                "there is no GPU {name:?}: this machine has {names}"
            )));
        };
        let (adapter, info) = found.swap_remove(index);
        check_adapter(&adapter, &info)?;

        let (limits, fragments) = (adapter.limits(), Fragments::of(&adapter));
        let traits = Traits {
            // Kernels hold byte addresses in 32 bits, and look a little past the one they want.
            binding_bytes: (limits.max_storage_buffer_binding_size.min(limits.max_buffer_size))
                .min(0xffff_0000)
                & !0xffff,
            // Metal's limit shrinks with a kernel's registers, which wgpu cannot foresee.
            wide_threads: match adapter.get_info().backend {
                wgpu::Backend::Metal => 256,
                _ => limits
                    .max_compute_invocations_per_workgroup
                    .min(limits.max_compute_workgroup_size_x) as usize,
            },
            has_f16: adapter.features().contains(Features::SHADER_F16),
            fragments,
            is_software: info.kind == DeviceKind::SoftwareGpu,
        };
        let wanted = wgpu::DeviceDescriptor {
            label: Some("kvern"),
            required_features: Features::SUBGROUP
                | Features::IMMEDIATES
                | fragments.map_or(Features::empty(), |_| Fragments::FEATURES)
                | adapter.features() & (TIMESTAMPS | Features::SHADER_F16),
            required_limits: limits,
            // SAFETY: the only experimental feature asked for is cooperative matrices, in a shape
            // that the adapter lists, and kernels use them in uniform control flow.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = import::open(&adapter, &wanted)
            .map_err(|error| Error::Device(format!("{} did not open: {error}", info.name)))?;

        // Without these handlers wgpu would panic.
        let failure = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (Arc::clone(&failure), Arc::clone(&failure));
        device.set_device_lost_callback(move |_, message| {
            on_loss.get_or_init(|| format!("the device was lost: {message}"));
        });
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| error.to_string());
        }));
        Ok(Self {
            info,
            traits,
            device,
            queue,
            stacks: Stacks::default(),
            kernels: Mutex::default(),
            householder: OnceLock::new(),
            failure,
        })
    }

    /// Runs calls to wgpu, and turns whatever it reports about them into an error.
    pub fn attempt<T>(&self, action: impl Display, work: impl FnOnce() -> Result<T>) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let [outer, middle, inner] =
            [Validation, Internal, OutOfMemory].map(|filter| self.device.push_error_scope(filter));
        let result = work();
        let errors = [inner, middle, outer].map(|scope| pollster::block_on(scope.pop()));
        let name = &self.info.name;
        let reason = match (errors.into_iter().flatten().next(), self.failure.get()) {
            (Some(wgpu::Error::OutOfMemory { .. }), _) => {
                let total = self.info.memory_bytes.map_or("memory".to_owned(), mebibytes);
                return Err(Error::OutOfMemory(format!(
                    "{name} ran out of its {total} while {action}"
                )));
            }
            (_, Some(failure)) => failure.clone(),
            (Some(error), None) if result.is_ok() => error.to_string(),
            _ => return result,
        };
        let reason = reason.split_whitespace().collect::<Vec<_>>().join(" ");
        Err(Error::Device(format!("{name} failed while {action}: {reason}")))
    }

    /// Waits for everything that has been submitted.
    pub fn wait(&self) -> Result<()> {
        // wgpu's own `poll` panics when the device is lost, and its core's does not.
        let polled =
            self.device.as_core().map(|core| core.poll(wgpu::wgt::PollType::wait_indefinitely()));
        match polled {
            Some(Err(error)) => Err(Error::Device(format!("{} failed: {error}", self.info.name))),
            _ => Ok(()),
        }
    }

    /// Submits any queued writes, and waits for the device.
    pub fn finish(&self) -> Result<()> {
        self.attempt("finishing its work", || {
            self.queue.submit([]);
            self.wait()
        })
    }

    /// The pipeline for a shader, compiled on its first use.
    pub fn kernel(&self, label: &str, shader: &Shader) -> Result<Arc<Kernel>> {
        if let Some(kernel) = lock(&self.kernels).get(shader) {
            return Ok(Arc::clone(kernel));
        }
        let kernel = Arc::new(Kernel::compile(self, label, shader)?);
        lock(&self.kernels).insert(shader.clone(), Arc::clone(&kernel));
        Ok(kernel)
    }

    /// TurboQuant's matrix by columns, and then by rows.
    pub fn householder(&self) -> Result<&wgpu::Buffer> {
        if let Some(buffer) = self.householder.get() {
            return Ok(buffer);
        }
        let buffer = self.constants("the Householder matrix", &householder_both_ways())?;
        Ok(self.householder.get_or_init(|| buffer))
    }
}
