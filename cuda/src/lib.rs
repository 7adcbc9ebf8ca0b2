//! The CUDA back end. The driver is loaded at run time, so the same binary runs without one.

#![warn(clippy::disallowed_types)]

mod backend;
mod catalogue;
mod defrag;
mod driver;
mod pool;
mod segments;
mod staging;
mod tables;
mod tiles;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use kvkeep_engine::kernels::{KernelError, Kernels};
use parking_lot::Mutex;

use backend::Cuda;
pub use driver::{device_of, devices};
pub use pool::{CudaDriver, allocate, can_spare, pinned};

/// Pinned memory is locked in aligned pieces of this size, and no transfer may span two.
pub(crate) const PINNED_GRANULE: usize = 32 << 20;

/// The back end for memory on the GPU with this ordinal.
///
/// A GPU has one, which keeps its staging buffers until the process ends: freeing device memory
/// would make the driver wait for the host's work.
pub fn kernels(device: usize) -> Result<Arc<dyn Kernels>, KernelError> {
    static BACK_ENDS: Mutex<BTreeMap<usize, Arc<Cuda>>> = Mutex::new(BTreeMap::new());
    Ok(match BACK_ENDS.lock().entry(device) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => entry.insert(Arc::new(Cuda::new(device)?)).clone(),
    })
}
