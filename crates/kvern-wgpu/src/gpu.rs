//! An open device: its failures, and what all its executors share.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;

use kvern_formats::householder_both_ways;
use kvern_ops::{DeviceInfo, Error, Result};
use wgpu::Features;

use crate::fragments::Fragments;
use crate::kernel::{Kernel, PARAMETER_WORDS};
use crate::offer::Offer;
use crate::shader::{Shader, wgsl};
use crate::traits::Traits;
use crate::units::mebibytes;
use crate::weights::placed::Stacks;
use crate::{adapter, native};

/// Refuses an adapter that the kernels cannot run on, naming all that it lacks.
fn check_adapter(adapter: &wgpu::Adapter, info: &DeviceInfo) -> Result<()> {
    let (features, limits) = (adapter.features(), adapter.limits());
    let subgroups = match adapter.get_info().backend {
        wgpu::Backend::Dx12 => "subgroup operations, for which dxcompiler.dll must be on the PATH",
        wgpu::Backend::Metal => {
            "subgroup operations, which Apple's chips have from the A14 and M1 on"
        }
        _ => "subgroup operations",
    };
    let needs = [
        (features.contains(Features::SUBGROUP), subgroups),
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
    pub facts: wgpu::AdapterInfo,
    pub traits: Traits,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub stacks: Stacks,
    kernels: Mutex<HashMap<Shader, Arc<Kernel>>>,
    householder: OnceLock<wgpu::Buffer>,
    mark: OnceLock<wgpu::Buffer>,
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

        let facts = adapter.get_info();
        let traits = Traits::of(&adapter, info.shares_host_memory);
        let offer = Offer::of(&adapter);
        let mut required_features = Features::SUBGROUP | Features::IMMEDIATES;
        required_features |=
            adapter.features() & (Features::TIMESTAMP_QUERY | Features::SHADER_F16);
        required_features.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, offer.is_some());
        required_features.set(Features::MAPPABLE_PRIMARY_BUFFERS, traits.hides_lost_work);
        required_features.set(Features::PASSTHROUGH_SHADERS, facts.backend == wgpu::Backend::Metal);
        let wanted = wgpu::DeviceDescriptor {
            label: Some("kvern"),
            required_features,
            required_limits: adapter.limits(),
            // SAFETY: the only experimental feature asked for is cooperative matrices, in a shape
            // that the adapter lists, and kernels use them in uniform control flow.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = native::open(&adapter, &wanted)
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
        let mut gpu = Self {
            info,
            facts,
            traits,
            device,
            queue,
            stacks: Stacks::default(),
            kernels: Mutex::default(),
            householder: OnceLock::new(),
            mark: OnceLock::new(),
            failure,
        };
        if let Some(offer) = offer {
            gpu.traits.fragments = offer.fragments(|guess| gpu.subgroup_width(guess))?;
        }
        Ok(gpu)
    }

    /// Runs a kernel on these fragments, to see how wide the driver makes its subgroups.
    fn subgroup_width(&self, guess: Fragments) -> Result<u32> {
        let shader =
            guess.shader(Shader::new(), Fragments::SUBGROUPS).file(wgsl!("subgroup_width"));
        let kernel = self.kernel("subgroup width", &shader)?;
        let report = self.allocate("a report", 4 * (4 + guess.side * guess.side) as u64)?;
        self.attempt("finding its subgroups' width", || {
            let buffers = kernel.bind(&self.device, "subgroup width", [&report]);
            let mut encoder = self.device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            kernel.dispatch(&mut pass, &buffers, &[], [1; 3]);
            drop(pass);
            self.queue.submit([encoder.finish()]);
            Ok(())
        })?;
        let mut width = [0; 4];
        self.download(&[(&report, 0..4)], &self.allocate_readback(4)?, &mut width)?;
        match f32::from_le_bytes(width) as u32 {
            0 => Err(self.interruption()),
            width => Ok(width),
        }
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

    /// The error for a submission that did not run.
    pub fn interruption(&self) -> Error {
        Error::Interrupted(format!(
            "the system stopped {} in the middle of its work, as it does when an app is in the \
             background, when memory is short or when the display needs the GPU",
            self.info.name
        ))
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
        let compile = || Kernel::compile(&self.device, self.traits, label, shader);
        let kernel = Arc::new(self.attempt(format_args!("compiling {label}"), compile)?);
        lock(&self.kernels).insert(shader.clone(), Arc::clone(&kernel));
        Ok(kernel)
    }

    /// Compiles those of some labelled shaders that are new, on a thread for each core. Those have
    /// more stack than an app's background threads, too.
    pub fn compile<'a>(&self, shaders: impl Iterator<Item = (&'a str, &'a Shader)>) -> Result<()> {
        let mut missing: HashMap<_, _> = shaders.map(|(label, shader)| (shader, label)).collect();
        missing.retain(|shader, _| !lock(&self.kernels).contains_key(*shader));
        if missing.is_empty() {
            return Ok(());
        }
        let threads = thread::available_parallelism().map_or(1, usize::from).min(missing.len());
        let missing = Mutex::new(missing.into_iter());
        let next = || lock(&missing).next();
        let compile_some = || {
            std::iter::from_fn(next)
                .try_for_each(|(shader, label)| self.kernel(label, shader).map(drop))
        };
        thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, compile_some).ok();
            let helpers = Vec::from_iter((0..threads).filter_map(spawn));
            for helper in helpers {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            // There is something left only if no thread could start.
            compile_some()
        })
    }

    /// A vector that is not zero, for copies to mark their receipts with.
    pub fn mark(&self) -> Result<&wgpu::Buffer> {
        if let Some(buffer) = self.mark.get() {
            return Ok(buffer);
        }
        let buffer = self.staging(&[1; 16])?;
        Ok(self.mark.get_or_init(|| buffer))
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
