//! A kernel that the driver has compiled.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUjit_option as JitOption};
use kvern_ops::{Error, Result};

use super::Context;

#[derive(Debug)]
pub(crate) struct Module {
    context: Arc<Context>,
    handle: sys::CUmodule,
    pub(super) function: sys::CUfunction,
}

// SAFETY: the driver lets any thread use a module, and nothing changes it after loading.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    /// Compiles PTX, or takes it from the driver's cache on disk.
    pub fn load(context: &Arc<Context>, ptx: String, entry: &str) -> Result<Self> {
        let doing = format!("to compile the kernel {entry}");
        let [ptx, entry] =
            [ptx, entry.to_owned()].map(|text| CString::new(text).expect("PTX is text"));
        let mut log = [0u8; 1024];
        let mut options =
            [JitOption::CU_JIT_ERROR_LOG_BUFFER, JitOption::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values =
            [log.as_mut_ptr().cast::<c_void>(), std::ptr::without_provenance_mut(log.len())];
        // SAFETY: the text ends in a zero, and the log is given its size.
        let handle = unsafe {
            context.fetch(&doing, |handle| {
                sys::cuModuleLoadDataEx(
                    handle,
                    ptx.as_ptr().cast(),
                    2,
                    options.as_mut_ptr(),
                    values.as_mut_ptr(),
                )
            })
        };
        let handle = handle.map_err(|error| {
            let log = String::from_utf8_lossy(&log);
            match log.split(['\0', '\n']).next() {
                Some(line) if !line.is_empty() => Error::Device(format!("{error}: {line}")),
                _ => error,
            }
        })?;

        let mut module =
            Self { context: Arc::clone(context), handle, function: std::ptr::null_mut() };
        let (limit, bytes) = (
            Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            context.card.traits.shared_bytes as i32,
        );
        // SAFETY: the module is loaded, and the name ends in a zero.
        unsafe {
            module.function = context
                .fetch(&doing, |found| sys::cuModuleGetFunction(found, handle, entry.as_ptr()))?;
            context.call(&doing, || sys::cuFuncSetAttribute(module.function, limit, bytes))?;
        }
        Ok(module)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: executors hold their modules, and wait for the card before they go.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.handle) });
    }
}
