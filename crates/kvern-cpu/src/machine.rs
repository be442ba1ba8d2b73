//! What the system says of its processor and its memory.

pub use system::{brand_and_memory, performance_cores};

#[cfg(not(target_vendor = "apple"))]
mod system {
    use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

    /// Linux lists the threads of an Intel hybrid's two kinds of core apart. Its efficiency cores have
    /// one thread each.
    pub fn performance_cores() -> Option<usize> {
        let efficient = std::fs::read_to_string("/sys/devices/cpu_atom/cpus").unwrap_or_default();
        System::physical_core_count()?.checked_sub(count_listed(&efficient))
    }

    /// How many CPUs a list such as `8-15,20` has.
    fn count_listed(list: &str) -> usize {
        let count = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            (last.parse::<usize>().ok()? + 1).checked_sub(first.parse().ok()?)
        };
        list.trim().split(',').filter_map(count).sum()
    }

    #[test]
    fn lists_of_cpus_are_counted() {
        assert_eq!(["16-23\n", "8-15,20", ""].map(count_listed), [8, 9, 0]);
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

    /// An Intel Mac has no levels of performance.
    pub fn performance_cores() -> Option<usize> {
        let count = sysctl(c"hw.perflevel0.physicalcpu").or_else(|| sysctl(c"hw.physicalcpu"));
        count.map(|count| u32::from_ne_bytes(count) as usize)
    }

    /// The processor's name, and the machine's bytes of memory.
    pub fn brand_and_memory() -> (Option<String>, Option<u64>) {
        let brand = sysctl::<256>(c"machdep.cpu.brand_string")
            .map(|name| String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned());
        (brand, sysctl(c"hw.memsize").map(u64::from_ne_bytes))
    }
}
