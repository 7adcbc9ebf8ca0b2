//! A GPU's primary context, which is the one that llama.cpp's tensors live in.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUstreamCaptureMode};

use super::{Result, check, device};

/// A share in a primary context. Each object that lives in the context holds on to it.
pub(crate) struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn primary(ordinal: usize) -> Result<Arc<Self>> {
        let device = device::handle(ordinal)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the device is the driver's own, and the output is a live pointer.
        check("cuDevicePrimaryCtxRetain", unsafe {
            sys::cuDevicePrimaryCtxRetain(&mut handle, device)
        })?;
        Ok(Arc::new(Self { device, handle }))
    }

    pub(super) fn device(&self) -> sys::CUdevice {
        self.device
    }

    /// Makes the context current on this thread for as long as the result lives.
    pub fn enter(self: &Arc<Self>) -> Result<Current<'_>> {
        // SAFETY: the context is retained, and `Current` pops it.
        check("cuCtxPushCurrent", unsafe { sys::cuCtxPushCurrent_v2(self.handle) })?;
        // In any other mode, allocating or waiting would break a graph capture that the host has
        // under way, even on another thread.
        let capture_mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let mut current = Current { context: self, capture_mode, not_send: PhantomData };
        current.swap_capture_mode()?;
        Ok(current)
    }

    /// Destroys one of the context's objects. A failure has nobody to go to, and only leaks it.
    pub(super) fn destroy(self: &Arc<Self>, destroy: impl FnOnce() -> sys::CUresult) {
        if let Ok(_current) = self.enter() {
            destroy();
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes our one retain, after all our objects in the context are gone.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// Proof that a context is current on this thread. Dropping it leaves the thread as it was.
pub(crate) struct Current<'a> {
    context: &'a Arc<Context>,
    capture_mode: CUstreamCaptureMode,
    not_send: PhantomData<*const ()>,
}

impl Current<'_> {
    pub(super) fn context(&self) -> Arc<Context> {
        self.context.clone()
    }

    fn swap_capture_mode(&mut self) -> Result<()> {
        // SAFETY: the driver swaps a valid mode for another.
        check("cuThreadExchangeStreamCaptureMode", unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode)
        })
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        let _ = self.swap_capture_mode();
        let mut popped = ptr::null_mut();
        // SAFETY: this pops what `enter` pushed on this thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut popped) };
    }
}
