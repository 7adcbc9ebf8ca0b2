//! Kernels, loaded from a fatbin in our own binary.

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::{Context, Current, Result, check};

/// nvcc's output for one `.cu` file. The driver reads its header in place, hence the alignment.
#[repr(C, align(16))]
pub(crate) struct Fatbin<Bytes: ?Sized = [u8]>(pub Bytes);

/// A fatbin, loaded into a context.
pub(crate) struct Module {
    handle: sys::CUmodule,
    context: Arc<Context>,
}

// SAFETY: the driver's handles may be used on any thread, and a module never changes.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    pub fn load(current: &Current, fatbin: &'static Fatbin) -> Result<Arc<Self>> {
        let mut handle = ptr::null_mut();
        // SAFETY: a context is current, and the image is whole and outlives the module.
        check("cuModuleLoadData", unsafe {
            sys::cuModuleLoadData(&mut handle, fatbin.0.as_ptr().cast())
        })?;
        Ok(Arc::new(Self { handle, context: current.context() }))
    }

    pub fn function(self: &Arc<Self>, _: &Current, name: &CStr) -> Result<Function> {
        let mut handle = ptr::null_mut();
        // SAFETY: the module is loaded, and the output is a live pointer.
        check("cuModuleGetFunction", unsafe {
            sys::cuModuleGetFunction(&mut handle, self.handle, name.as_ptr())
        })?;
        Ok(Function { handle, _module: self.clone() })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: none of its functions is left.
        self.context.destroy(|| unsafe { sys::cuModuleUnload(self.handle) });
    }
}

/// A kernel.
pub(crate) struct Function {
    pub(super) handle: sys::CUfunction,
    _module: Arc<Module>,
}

// SAFETY: as for `Module`.
unsafe impl Send for Function {}
// SAFETY: as for `Module`.
unsafe impl Sync for Function {}
