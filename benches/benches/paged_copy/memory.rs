//! The buffers of a workload.

use std::ops::{Deref, DerefMut};

use cudarc::driver::{CudaContext, CudaSlice, DevicePtr};

/// A cache line, which is what ggml aligns its buffers to.
const ALIGNMENT: usize = 64;

/// Host memory with random contents, so that every page is really there.
pub struct HostBuffer {
    allocation: Vec<u8>,
    start: usize,
}

impl HostBuffer {
    pub fn random(bytes: usize, seed: u64) -> Self {
        let mut allocation = vec![0; bytes + ALIGNMENT];
        let start = allocation.as_ptr().align_offset(ALIGNMENT);
        allocation.truncate(start + bytes);
        fastrand::Rng::with_seed(seed).fill(&mut allocation[start..]);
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

/// Memory on the first GPU.
pub struct GpuBuffer(CudaSlice<u8>);

impl GpuBuffer {
    pub fn new(bytes: usize) -> Self {
        let stream = CudaContext::new(0).expect("no context").default_stream();
        let slice = stream.alloc_zeros(bytes).expect("no room on the GPU");
        stream.synchronize().expect("the GPU failed");
        Self(slice)
    }

    pub fn address(&self) -> usize {
        self.0.device_ptr(self.0.stream()).0 as usize
    }
}
