//! A kernel that the driver has compiled.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};
use kvern_ops::Result;

use super::Context;

#[derive(Debug)]
pub(crate) struct Module {
    context: Arc<Context>,
    library: sys::CUlibrary,
    pub(super) function: sys::CUfunction,
}

// SAFETY: the driver lets any thread use a module, and nothing changes it after loading.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    /// Compiles PTX, or takes it from the driver's cache on disk. It is loaded as a library because
    /// threads can compile those side by side, while `cuModuleLoadData` takes one at a time.
    pub fn load(context: &Arc<Context>, ptx: String, entry: &str) -> Result<Self> {
        let doing = format!("to compile the kernel {entry}");
        let [ptx, entry] =
            [ptx, entry.to_owned()].map(|text| CString::new(text).expect("PTX is text"));
        // SAFETY: the text ends in a zero, the driver copies it, and there are no options.
        let library = unsafe {
            context.fetch(&doing, |library| {
                let code = ptx.as_ptr().cast();
                sys::cuLibraryLoadData(
                    library,
                    code,
                    null_mut(),
                    null_mut(),
                    0,
                    null_mut(),
                    null_mut(),
                    0,
                )
            })?
        };

        let mut module = Self { context: Arc::clone(context), library, function: null_mut() };
        let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let bytes = context.card.traits.shared_bytes as i32;
        // SAFETY: the library is loaded, and the name ends in a zero.
        unsafe {
            let handle = context.fetch(&doing, |found| sys::cuLibraryGetModule(found, library))?;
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
        self.context.release(|| unsafe { sys::cuLibraryUnload(self.library) });
    }
}
