//! Memory on the GPU, and host memory that it can reach by DMA.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys;

use super::{Context, Current, Result, check};

/// An allocation on the GPU.
pub(crate) struct DeviceBuffer {
    address: sys::CUdeviceptr,
    context: Arc<Context>,
}

impl DeviceBuffer {
    pub fn new(current: &Current, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: a context is current, and the output is a live integer.
        check("cuMemAlloc", unsafe { sys::cuMemAlloc_v2(&mut address, bytes) })?;
        Ok(Self { address, context: current.context() })
    }

    /// Where it starts: a multiple of 256.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and whoever queued work on it has waited for that.
        self.context.destroy(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Page-locked host memory, at first zeroed.
pub(crate) struct PinnedBuffer {
    start: *mut u8,
    bytes: usize,
    context: Arc<Context>,
}

// SAFETY: it owns its bytes like a `Box`.
unsafe impl Send for PinnedBuffer {}

impl PinnedBuffer {
    pub fn new(current: &Current, bytes: usize) -> Result<Self> {
        let mut start = ptr::null_mut();
        // SAFETY: a context is current, and the output is a live pointer.
        check("cuMemHostAlloc", unsafe { sys::cuMemHostAlloc(&mut start, bytes, 0) })?;
        let start = start.cast::<u8>();
        // SAFETY: that many bytes were just allocated.
        unsafe { start.write_bytes(0, bytes) };
        Ok(Self { start, bytes, context: current.context() })
    }
}

impl Deref for PinnedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are ours and initialized.
        unsafe { slice::from_raw_parts(self.start, self.bytes) }
    }
}

impl DerefMut for PinnedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are ours and initialized.
        unsafe { slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and whoever queued work on it has waited for that.
        self.context.destroy(|| unsafe { sys::cuMemFreeHost(self.start.cast()) });
    }
}
