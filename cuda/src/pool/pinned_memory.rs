//! Host memory that is pinned granule by granule, as a pool's backing.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use kvkeep_engine::config::GpuBudget;
use kvkeep_engine::kernels::Place;
use kvkeep_engine::pool::{Backing, HostMemory, Page};
use parking_lot::Once;

use super::gpu_memory::allowance;
use crate::PINNED_GRANULE;
use crate::driver::{Context, Usage};

/// Each page is one registration. One that cannot be pinned serves as ordinary memory.
pub(super) struct PinnedMemory {
    host: HostMemory,
    context: Arc<Context>,
    failure: Once,
}

impl PinnedMemory {
    pub fn new(gpu: usize, bytes: usize) -> io::Result<Self> {
        let context = Context::primary(gpu).map_err(io::Error::other)?;
        Ok(Self {
            host: HostMemory::with_pages(bytes, PINNED_GRANULE)?,
            context,
            failure: Once::new(),
        })
    }
}

// SAFETY: the pages are those of `HostMemory`, and count as pinned only if they are.
unsafe impl Backing for PinnedMemory {
    fn bytes(&self) -> usize {
        self.host.bytes()
    }

    fn page_bytes(&self) -> usize {
        self.host.page_bytes()
    }

    fn commit(&self, page: Range<usize>) -> io::Result<Page> {
        let mut page = self.host.commit(page)?;
        // SAFETY: the page stays mapped until `release`, which unpins it first.
        match unsafe { self.context.pin(page.address, page.bytes) } {
            Ok(()) => page.place = Place::Pinned,
            Err(error) => self.failure.call_once(|| {
                log::info!("not all of the ram pool is pinned, so restores are slower: {error}");
            }),
        }
        Ok(page)
    }

    unsafe fn release(&self, page: Page) {
        // SAFETY: the page is ours, and nobody uses it.
        unsafe {
            if page.place == Place::Pinned {
                self.context.unpin(page.address);
            }
            self.host.release(page);
        }
    }

    /// Where the GPU needs the same memory, the pool yields as one on a GPU does.
    fn allowance(&self, committed: usize) -> Option<usize> {
        self.context.shares_host_memory().then(|| {
            let usage = self.context.enter().and_then(|current| Usage::of(&current));
            let budget = GpuBudget::Bytes(self.bytes() as u64);
            usage.map_or(0, |usage| allowance(budget, usage, committed))
        })
    }

    /// CUDA refuses a copy that leaves a registration, and llama.cpp aborts on that.
    fn can_lend(&self, offsets: Range<usize>) -> bool {
        offsets.start % PINNED_GRANULE + offsets.len() <= PINNED_GRANULE
    }
}
