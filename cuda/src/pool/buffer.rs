//! Single allocations on a GPU, for rows that are in no pool.

use kvkeep_engine::anchors::Allocation;

use super::gpu_memory::headroom;
use crate::driver::{Context, DeviceBuffer, Usage};

/// Memory on a GPU, unless that would leave llama.cpp too little.
pub fn allocate(gpu: usize, bytes: usize) -> Option<Box<dyn Allocation>> {
    let context = Context::primary(gpu).ok()?;
    let current = context.enter().ok()?;
    let usage = Usage::of(&current).ok()?;
    (bytes <= usage.free.saturating_sub(headroom(usage))).then_some(())?;
    Some(Box::new(DeviceBuffer::new(&current, bytes).ok()?))
}

// SAFETY: a buffer owns its bytes until it is dropped.
unsafe impl Allocation for DeviceBuffer {
    fn address(&self) -> usize {
        Self::address(self) as usize
    }
}
