//! Single allocations on a GPU, for rows that are in no pool.

use kvkeep_engine::anchors::Allocation;

use super::gpu_memory::headroom;
use crate::driver::{Context, DeviceBuffer, Usage};

/// Whether llama.cpp would have enough of a GPU's memory without this much.
pub fn can_spare(gpu: usize, bytes: usize) -> bool {
    let usage = Context::primary(gpu).and_then(|context| Usage::of(&context.enter()?));
    usage.is_ok_and(|usage| bytes <= usage.free.saturating_sub(headroom(usage)))
}

/// Memory on a GPU, if it can spare that.
pub fn allocate(gpu: usize, bytes: usize) -> Option<Box<dyn Allocation>> {
    let context = can_spare(gpu, bytes).then(|| Context::primary(gpu))?.ok()?;
    Some(Box::new(DeviceBuffer::new(&context.enter().ok()?, bytes).ok()?))
}

// SAFETY: a buffer owns its bytes until it is dropped.
unsafe impl Allocation for DeviceBuffer {
    fn address(&self) -> usize {
        Self::address(self) as usize
    }
}
