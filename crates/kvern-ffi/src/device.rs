//! Listing and opening devices.

use std::ffi::{CString, c_char, c_void};
use std::mem::offset_of;

use kvern::{Device, DeviceInfo, DeviceKind};

use crate::arguments::{self, Output};
use crate::status::{KvernStatus, c_string, guard};
use crate::versioned::{StructOutput, Versioned};

/// What sort a device is. Later versions may add kinds.
pub type KvernDeviceKind = i32;

/// None of the others.
pub const KVERN_KIND_OTHER: KvernDeviceKind = 0;
/// The host's processor.
pub const KVERN_KIND_CPU: KvernDeviceKind = 1;
/// A GPU with its own memory.
pub const KVERN_KIND_DISCRETE_GPU: KvernDeviceKind = 2;
/// A GPU that uses the host's memory.
pub const KVERN_KIND_INTEGRATED_GPU: KvernDeviceKind = 3;
/// A GPU that the processor emulates.
pub const KVERN_KIND_SOFTWARE_GPU: KvernDeviceKind = 4;

/// The CPU, or a GPU together with the CPU threads that take what it does not run.
pub struct KvernDevice {
    pub(crate) device: Device,
    described: Described,
}

/// A device, as users see it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct KvernDeviceInfo {
    /// The size of this struct.
    pub size: usize,
    /// What `kvern_device_open` takes, such as "Metal0".
    pub name: *const c_char,
    /// The maker's name for it.
    pub description: *const c_char,
    /// The memory that it can use, or 0 if that is unknown.
    pub memory_bytes: u64,
    /// What sort it is.
    pub kind: KvernDeviceKind,
    /// 1 if it can use a cache in the host's memory in place, or else 0.
    pub shares_host_memory: i32,
}

// SAFETY: it is `#[repr(C)]`, begins with its size, and holds only numbers and pointers.
unsafe impl Versioned for KvernDeviceInfo {
    const FIRST_SIZE: usize = offset_of!(Self, shares_host_memory) + size_of::<i32>();
}

/// Is given each device. Returns 0 to go on, and anything else to stop.
pub type KvernDeviceCallback =
    Option<unsafe extern "C" fn(user_data: *mut c_void, info: *const KvernDeviceInfo) -> i32>;

/// Owns the strings that a [`KvernDeviceInfo`] points to.
struct Described {
    info: DeviceInfo,
    name: CString,
    description: CString,
}

impl Described {
    fn new(info: DeviceInfo) -> Self {
        Self { name: c_string(&info.name), description: c_string(&info.description), info }
    }

    fn view(&self) -> KvernDeviceInfo {
        KvernDeviceInfo {
            size: size_of::<KvernDeviceInfo>(),
            name: self.name.as_ptr(),
            description: self.description.as_ptr(),
            memory_bytes: self.info.memory_bytes.unwrap_or(0),
            kind: match self.info.kind {
                DeviceKind::Cpu => KVERN_KIND_CPU,
                DeviceKind::DiscreteGpu => KVERN_KIND_DISCRETE_GPU,
                DeviceKind::IntegratedGpu => KVERN_KIND_INTEGRATED_GPU,
                DeviceKind::SoftwareGpu => KVERN_KIND_SOFTWARE_GPU,
                _ => KVERN_KIND_OTHER,
            },
            shares_host_memory: self.info.shares_host_memory.into(),
        }
    }
}

/// Lists this machine's devices: the GPUs, best first, then "CPU", and then the CPU held to each of
/// its instruction sets.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_list_devices(
    callback: KvernDeviceCallback,
    user_data: *mut c_void,
) -> KvernStatus {
    guard(|| {
        let callback = arguments::callback(callback)?;
        for described in Device::list()?.into_iter().map(Described::new) {
            // SAFETY: the callback is the caller's, and what it is given outlives the call.
            if unsafe { callback(user_data, &described.view()) } != 0 {
                break;
            }
        }
        Ok(())
    })
}

/// Opens "cpu", "gpu", a listed name, or "auto": the best real GPU, or else the CPU. With 0
/// `threads`, the CPU uses one for each core.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_device_open(
    name: *const c_char,
    threads: usize,
    device: *mut *mut KvernDevice,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (name, output) =
            unsafe { (arguments::string(name, "name")?, Output::new(device, "device")?) };
        let Ok(choice) = name.parse();
        let device = Device::open(&choice, Some(threads).filter(|&count| count > 0))?;
        output.set_handle(KvernDevice { described: Described::new(device.info().clone()), device })
    })
}

/// Says which device was opened. The strings live as long as `device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_device_info(
    device: *const KvernDevice,
    info: *mut KvernDeviceInfo,
) -> KvernStatus {
    guard(|| {
        // SAFETY: the caller's pointers are null or valid.
        let (device, output) =
            unsafe { (arguments::handle(device, "device")?, StructOutput::new(info, "info")?) };
        output.set(device.described.view())
    })
}

/// Frees a device. Its sessions go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kvern_device_free(device: *mut KvernDevice) -> KvernStatus {
    // SAFETY: the caller's handle is null or live, and in use nowhere else.
    guard(|| unsafe { arguments::free(device) })
}
