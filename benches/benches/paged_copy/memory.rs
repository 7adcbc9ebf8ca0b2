//! Memory for a KV cache, on the host or on a GPU.

use std::ops::{Deref, DerefMut};

use cudarc::driver::{result, sys};

/// A cache line, which is what ggml aligns its buffers to.
const ALIGNMENT: usize = 64;

/// Host memory that has been written, so that every page is really there.
pub struct HostBuffer {
    allocation: Vec<u8>,
    start: usize,
}

impl HostBuffer {
    pub fn new(bytes: usize) -> Self {
        let mut allocation = vec![1; bytes + ALIGNMENT];
        let start = allocation.as_ptr().align_offset(ALIGNMENT);
        allocation.truncate(start + bytes);
        Self { allocation, start }
    }

    pub fn address(&mut self) -> usize {
        self.as_mut_ptr() as usize
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.allocation[self.start..]
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.allocation[self.start..]
    }
}

/// Memory in the first GPU's primary context, which it makes current on this thread.
pub struct GpuBuffer {
    pub address: usize,
}

impl GpuBuffer {
    pub fn new(bytes: usize) -> Self {
        // SAFETY: the device is the driver's own, and its context stays retained.
        let address = result::device::get(0).and_then(|device| unsafe {
            sys::cuCtxPushCurrent_v2(result::primary_ctx::retain(device)?).result()?;
            result::malloc_sync(bytes)
        });
        Self { address: address.expect("cannot allocate on the GPU") as usize }
    }
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and this pops the context that `new` pushed.
        unsafe {
            sys::cuMemFree_v2(self.address as sys::CUdeviceptr);
            sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut());
        }
    }
}
