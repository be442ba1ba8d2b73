//! What the system says of its processor and its memory.

pub use system::{brand_and_memory, physical_cores};

#[cfg(not(target_vendor = "apple"))]
mod system {
    use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

    pub fn physical_cores() -> Option<usize> {
        System::physical_core_count()
    }

    /// The processor's name, and the bytes that this process may use.
    pub fn brand_and_memory() -> (Option<String>, Option<u64>) {
        let wanted = RefreshKind::nothing()
            .with_cpu(CpuRefreshKind::nothing())
            .with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(wanted);
        let memory =
            system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
        (system.cpus().first().map(|cpu| cpu.brand().to_owned()), Some(memory))
    }
}

/// sysinfo does not build for iOS, and would make every app link IOKit.
#[cfg(target_vendor = "apple")]
mod system {
    use std::ffi::CStr;
    use std::ptr::null_mut;

    /// A value of up to `N` bytes, with zeros after it.
    fn sysctl<const N: usize>(name: &CStr) -> Option<[u8; N]> {
        let (mut value, mut size) = ([0; N], N);
        // SAFETY: the name ends in a NUL, `value` has `size` bytes, and nothing is being set.
        let status = unsafe {
            libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut size, null_mut(), 0)
        };
        (status == 0).then_some(value)
    }

    pub fn physical_cores() -> Option<usize> {
        sysctl(c"hw.physicalcpu").map(|count| u32::from_ne_bytes(count) as usize)
    }

    /// The processor's name, and the machine's bytes of memory.
    pub fn brand_and_memory() -> (Option<String>, Option<u64>) {
        let brand = sysctl::<256>(c"machdep.cpu.brand_string")
            .map(|name| String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned());
        (brand, sysctl(c"hw.memsize").map(u64::from_ne_bytes))
    }
}
