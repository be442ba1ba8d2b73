//! Finding cards, and opening one.

use std::ffi::CStr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use kvern_ops::gpu::is_set;
use kvern_ops::{DeviceInfo, DeviceKind, Error, Result};

use super::{check, fetch};

/// CUDA 12.2, whose compiler made the shipped PTX. It came with driver 535.
const OLDEST_DRIVER: i32 = 12020;
/// The first driver whose graphs can hold overlapping kernels.
const OVERLAPPING_DRIVER: i32 = 12030;
const OLDEST_CAPABILITY: i32 = 80;

/// What planning needs to know of a card.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Traits {
    pub multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes: usize,
    /// Whether it takes the PTX for compute capability 9.0, which no other does.
    pub is_hopper: bool,
    /// Whether a kernel can start while the one before it ends.
    pub overlaps_kernels: bool,
}

impl Traits {
    /// What every supported card has.
    pub const LEAST: Self = Self {
        multiprocessors: 1,
        shared_bytes: 99 << 10,
        is_hopper: false,
        overlaps_kernels: false,
    };

    /// The shared memory of each of so many blocks on one multiprocessor.
    pub fn shared_room(&self, sharing: usize) -> usize {
        // The driver keeps this much for each block.
        const RESERVED_BYTES: usize = 1024;
        (self.shared_bytes + RESERVED_BYTES) / sharing - RESERVED_BYTES
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Card {
    pub info: DeviceInfo,
    pub traits: Traits,
    pub driver_version: i32,
    device: sys::CUdevice,
}

impl Card {
    /// Whether its memory is the host's, as in a DGX Spark or a Jetson.
    pub fn is_integrated(&self) -> bool {
        self.info.kind == DeviceKind::IntegratedGpu
    }
}

/// Each NVIDIA card, or why it cannot be used. Empty where there is no driver or no card.
pub(crate) fn cards() -> Vec<Result<Card>> {
    // SAFETY: this loads the system's CUDA driver, whose initialisers we trust as any user does.
    if !unsafe { sys::is_culib_present() } {
        return Vec::new();
    }
    let all = || -> Result<Vec<_>> {
        // SAFETY: the library is there, every version of it has these functions, and each writes
        // one integer.
        let (version, count) = unsafe {
            match sys::cuInit(0) {
                CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => {
                    return Ok(Vec::new());
                }
                status => check("to start", status)?,
            }
            (
                fetch("to give its version", |version| sys::cuDriverGetVersion(version))?,
                fetch("to count cards", |count| sys::cuDeviceGetCount(count))?,
            )
        };
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(Error::Unsupported(format!(
                "the NVIDIA driver has CUDA {major}.{minor}, and kvern needs 12.2 (driver 535) or later"
            )));
        }
        Ok((0..count).map(|index| describe(index, version)).collect())
    };
    all().unwrap_or_else(|error| vec![Err(error)])
}

fn describe(index: i32, driver_version: i32) -> Result<Card> {
    const DOING: &str = "to describe a card";
    let mut name = [0u8; 256];
    // SAFETY: the driver has started, each call writes one value, and the name is given its size.
    let (device, memory_bytes) = unsafe {
        let device = fetch(DOING, |device| sys::cuDeviceGet(device, index))?;
        check(DOING, sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        (device, fetch(DOING, |bytes| sys::cuDeviceTotalMem_v2(bytes, device))?)
    };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
    // SAFETY: it writes one integer.
    let ask =
        |what| unsafe { fetch(DOING, |value| sys::cuDeviceGetAttribute(value, what, device)) };
    let major = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    if 10 * major + minor < OLDEST_CAPABILITY {
        return Err(Error::Unsupported(format!(
            "{name} has compute capability {major}.{minor}, and kvern's CUDA kernels need 8.0 or later"
        )));
    }

    let kind = match ask(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? {
        0 => DeviceKind::DiscreteGpu,
        _ => DeviceKind::IntegratedGpu,
    };
    let mut info = DeviceInfo::new(format!("CUDA{index}"), name, kind);
    info.memory_bytes = Some(memory_bytes as u64);
    info.shares_host_memory = ask(Attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)? != 0;
    let is_like_consumer = is_set("KVERN_CUDA_PORTABLE");
    let is_hopper = (major, minor) == (9, 0) && !is_like_consumer;
    let shared_bytes = match is_like_consumer {
        true => Traits::LEAST.shared_bytes,
        false => ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
    };
    let traits = Traits {
        multiprocessors: ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        shared_bytes,
        is_hopper,
        overlaps_kernels: is_hopper && driver_version >= OVERLAPPING_DRIVER,
    };
    Ok(Card { info, traits, driver_version, device })
}

/// An opened card: its primary context, which other users of CUDA in the process share.
#[derive(Debug)]
pub(crate) struct Context {
    pub card: Card,
    handle: sys::CUcontext,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(card: Card) -> Result<Self> {
        // SAFETY: the device is one that the driver listed.
        let handle = unsafe {
            fetch("to open the card", |handle| sys::cuDevicePrimaryCtxRetain(handle, card.device))?
        };
        Ok(Self { card, handle })
    }

    /// Runs a call of the driver with this context current on the calling thread.
    pub(super) fn call(&self, doing: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        // SAFETY: the context is retained.
        check(doing, unsafe { sys::cuCtxSetCurrent(self.handle) })?;
        check(doing, call())
    }

    /// The same for a call that gives a value.
    ///
    /// # Safety
    ///
    /// As for [`fetch`].
    pub(super) unsafe fn fetch<T>(
        &self,
        doing: &str,
        call: impl FnOnce(*mut T) -> CUresult,
    ) -> Result<T> {
        self.call(doing, || CUresult::CUDA_SUCCESS)?;
        // SAFETY: the caller's promise.
        unsafe { fetch(doing, call) }
    }

    /// The same for a call that frees something. It fails only on a card that has failed already,
    /// which has been reported.
    pub(super) fn release(&self, call: impl FnOnce() -> CUresult) {
        let _ = self.call("to free something", call);
    }

    /// The memory that no process is using.
    pub fn free_bytes(&self) -> Result<u64> {
        // The driver does not count what the system's cache of files would give back.
        #[cfg(target_os = "linux")]
        if self.card.is_integrated() {
            let mut system = sysinfo::System::new();
            system.refresh_memory();
            return Ok(system
                .available_memory()
                .min(self.card.info.memory_bytes.unwrap_or(u64::MAX)));
        }
        // SAFETY: it writes both sizes.
        let free = unsafe {
            self.fetch("to report its memory", |free| sys::cuMemGetInfo_v2(free, &mut 0))?
        };
        Ok(free as u64)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything that lives in the context holds it, and so has gone.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.card.device) };
    }
}
