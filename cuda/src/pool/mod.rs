//! The backings of pools that take the driver: a GPU's memory, and pinned host memory.

mod buffer;
mod gpu_memory;
mod pinned_memory;

use std::io;

use kvkeep_engine::config::GpuBudget;
use kvkeep_engine::pool::{Backing, Driver, Extent};

pub use self::buffer::{allocate, can_spare};
use self::gpu_memory::GpuMemory;
use self::pinned_memory::PinnedMemory;

/// Makes backings with NVIDIA's driver.
pub struct CudaDriver;

impl Driver for CudaDriver {
    fn pinned(&self, gpu: usize, bytes: usize) -> io::Result<Box<dyn Backing>> {
        Ok(Box::new(PinnedMemory::new(gpu, bytes)?))
    }

    fn on_gpu(&self, gpu: usize, budget: GpuBudget) -> io::Result<Box<dyn Backing>> {
        Ok(Box::new(GpuMemory::new(gpu, budget).map_err(io::Error::other)?))
    }
}

/// Zeroed host memory of the RAM pool's kind. Its place tells whether it could be pinned.
pub fn pinned(gpu: usize, bytes: usize) -> io::Result<Extent> {
    Extent::alone(CudaDriver.pinned(gpu, bytes.next_multiple_of(crate::PINNED_GRANULE))?, bytes)
}
