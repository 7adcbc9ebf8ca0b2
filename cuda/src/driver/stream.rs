//! A queue of work for the GPU that neither waits for the host's streams nor holds them up.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use cudarc::driver::sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};

use super::{Context, Current, Function, Result, check};

/// A non-blocking stream.
pub(crate) struct Stream {
    handle: sys::CUstream,
    /// One that is waited for asleep.
    event: sys::CUevent,
    context: Arc<Context>,
}

// SAFETY: the driver's handles may be used on any thread.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new(current: &Current) -> Result<Self> {
        let mut handle = ptr::null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: a context is current, and the output is a live pointer.
        check("cuStreamCreate", unsafe { sys::cuStreamCreate(&mut handle, flags) })?;
        let mut stream = Self { handle, event: ptr::null_mut(), context: current.context() };
        let flags = CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: as above.
        check("cuEventCreate", unsafe { sys::cuEventCreate(&mut stream.event, flags) })?;
        Ok(stream)
    }

    /// Queues a copy to the GPU.
    ///
    /// # Safety
    ///
    /// `to` has room. Both sides stay alive and unchanged until [`Self::wait`] returns.
    pub unsafe fn upload(&self, _: &Current, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's guarantees are passed on.
        check("cuMemcpyHtoDAsync", unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.handle)
        })
    }

    /// Queues a copy from the GPU.
    ///
    /// # Safety
    ///
    /// `from` is long enough. Both sides stay alive and unused until [`Self::wait`] returns.
    pub unsafe fn download(&self, _: &Current, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: the caller's guarantees are passed on.
        check("cuMemcpyDtoHAsync", unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.handle)
        })
    }

    /// Queues a kernel.
    ///
    /// # Safety
    ///
    /// The kernel's one parameter is laid out like `argument`, and what it touches with this grid
    /// is its to touch until [`Self::wait`] returns.
    pub unsafe fn launch(
        &self,
        _: &Current,
        kernel: &Function,
        (x, y): (u32, u32),
        threads: u32,
        mut argument: impl bytemuck::Pod,
    ) -> Result<()> {
        let kernel = kernel.handle;
        let stream = self.handle;
        let none = ptr::null_mut();
        let mut arguments = [(&raw mut argument).cast()];
        // SAFETY: the driver copies the argument at once. The caller answers for the rest.
        check("cuLaunchKernel", unsafe {
            sys::cuLaunchKernel(kernel, x, y, 1, threads, 1, 1, 0, stream, &mut arguments[0], none)
        })
    }

    /// Waits until all that was queued is done. Spinning ends sooner, but a thread of ours
    /// leaves its core to the host.
    pub fn wait(&self, _: &Current) -> Result<()> {
        // SAFETY: the stream and the event are alive.
        unsafe {
            if !kvkeep_os::is_own_thread() {
                return check("cuStreamSynchronize", sys::cuStreamSynchronize(self.handle));
            }
            check("cuEventRecord", sys::cuEventRecord(self.event, self.handle))?;
            check("cuEventSynchronize", sys::cuEventSynchronize(self.event))
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: both are ours, and not used again. A null event is refused.
        self.context.destroy(|| unsafe {
            sys::cuEventDestroy_v2(self.event);
            sys::cuStreamDestroy_v2(self.handle)
        });
    }
}
