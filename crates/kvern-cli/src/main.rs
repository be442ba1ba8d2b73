//! The `kvern` command's entry point.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    skip_mesa_device_selection();
    relax_apples_watchdog();
    kvern_cli::main(env::args_os()).into()
}

/// Mesa's Vulkan layer for choosing a display's GPU prints lines that start with "error:" when there
/// is no desktop, as on servers and in containers. kvern ranks the adapters itself.
fn skip_mesa_device_selection() {
    let reasons_to_keep =
        ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME", "NODEVICE_SELECT"];
    if cfg!(target_os = "linux") && reasons_to_keep.iter().all(|name| env::var_os(name).is_none()) {
        // SAFETY: `main` calls this first, while the process has no other thread.
        unsafe { env::set_var("NODEVICE_SELECT", "1") };
    }
}

/// macOS 26 ends GPU work that it cannot interrupt at once when the display wants the GPU, unless this is set.
fn relax_apples_watchdog() {
    const SETTING: &str = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT";
    if cfg!(target_os = "macos") && env::var_os(SETTING).is_none() {
        // SAFETY: `main` calls this while the process has no other thread.
        unsafe { env::set_var(SETTING, "1") };
    }
}
