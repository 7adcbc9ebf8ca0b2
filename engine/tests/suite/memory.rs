//! The memory that a back end is tested on.

use std::alloc::{self, Layout};
use std::{ptr, slice};

use kvkeep_engine::kernels::Place;

/// Bytes that a back end may write through their address, which is a multiple of 256.
pub trait Memory: Sync {
    /// Where it lies.
    fn place() -> Place
    where
        Self: Sized,
    {
        Place::Heap
    }

    /// Memory for a cache.
    fn holding(bytes: &[u8]) -> Self
    where
        Self: Sized;

    /// Memory for payloads. Choices 0 to 2 cover every place that the back end takes.
    fn for_payloads(choice: usize, bytes: &[u8]) -> (Box<dyn Memory>, Place)
    where
        Self: Sized;

    fn address(&self) -> usize;

    fn read(&self) -> Vec<u8>;
}

/// Memory on the heap.
pub struct Host {
    address: usize,
    bytes: usize,
}

fn layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes.max(1), 256).unwrap()
}

impl Memory for Host {
    fn holding(bytes: &[u8]) -> Self {
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc::alloc(layout(bytes.len())) };
        assert!(!start.is_null(), "out of memory");
        // SAFETY: the allocation is new, and has room for the bytes.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, bytes.len()) };
        Self { address: start as usize, bytes: bytes.len() }
    }

    fn for_payloads(choice: usize, bytes: &[u8]) -> (Box<dyn Memory>, Place) {
        // To a processor, pinned memory is like any other.
        (Box::new(Self::holding(bytes)), [Place::Heap, Place::Pinned][choice % 2])
    }

    fn address(&self) -> usize {
        self.address
    }

    fn read(&self) -> Vec<u8> {
        // SAFETY: the allocation is ours, and a back end has finished when it returns.
        unsafe { slice::from_raw_parts(self.address as *const u8, self.bytes) }.to_vec()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and has this layout.
        unsafe { alloc::dealloc(self.address as *mut u8, layout(self.bytes)) };
    }
}
