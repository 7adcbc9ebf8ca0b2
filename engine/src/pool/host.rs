//! Ordinary host memory, as a pool's backing.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use super::{Backing, Page};
use crate::kernels::Place;

const HUGE_PAGE: usize = 2 << 20;

/// Saves most page faults of a large buffer that is about to be filled.
pub(crate) fn ask_for_huge_pages(fresh: &mut [MaybeUninit<u8>]) {
    let skipped = fresh.as_ptr().align_offset(HUGE_PAGE);
    if let Some(pages) = fresh.get_mut(skipped..).filter(|pages| pages.len() >= HUGE_PAGE) {
        let bytes = pages.len() - pages.len() % HUGE_PAGE;
        // SAFETY: the memory is ours, and this changes none of its bytes.
        let _ = unsafe { mm::madvise(pages.as_mut_ptr().cast(), bytes, Advice::LinuxHugepage) };
    }
}

/// An anonymous mapping, which a forked process does not inherit.
pub struct HostMemory {
    /// It has room to align the start.
    mapping: Range<usize>,
    bytes: usize,
    page_bytes: usize,
}

impl HostMemory {
    /// Reserves as much of `bytes` as makes whole pages of the system's.
    pub fn new(bytes: usize) -> io::Result<Self> {
        Self::with_pages(bytes, HUGE_PAGE)
    }

    /// The same, with pages that start at multiples of their size.
    pub fn with_pages(bytes: usize, page_bytes: usize) -> io::Result<Self> {
        let bytes = bytes - bytes % rustix::param::page_size();
        let size = bytes.saturating_add(page_bytes);
        let access = ProtFlags::empty();
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the system picks addresses that are free.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, flags) }?;
        // A fork would copy the page tables, and each page that we write after it.
        for advice in [Advice::LinuxDontFork, Advice::LinuxHugepage] {
            // SAFETY: the mapping is ours, and works without either.
            let _ = unsafe { mm::madvise(start, size, advice) };
        }
        Ok(Self { mapping: start as usize..start as usize + size, bytes, page_bytes })
    }
}

// SAFETY: the pages are consecutive parts of our own mapping, from an aligned address on.
unsafe impl Backing for HostMemory {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    fn commit(&self, page: Range<usize>) -> io::Result<Page> {
        assert!(page.end <= self.bytes);
        let address = self.mapping.start.next_multiple_of(self.page_bytes) + page.start;
        let start = address as *mut c_void;
        let bytes = page.len();
        // SAFETY: the page lies in our mapping, and neither call changes a byte.
        unsafe {
            mm::mprotect(start, bytes, MprotectFlags::READ | MprotectFlags::WRITE)?;
            // Otherwise, as before Linux 5.14, the page faults come while rows are copied out.
            let _ = mm::madvise(start, bytes, Advice::LinuxPopulateWrite);
        }
        Ok(Page { address, bytes, place: Place::Heap })
    }

    unsafe fn release(&self, page: Page) {
        let start = page.address as *mut c_void;
        // SAFETY: the page lies in our mapping, and nobody uses it. A failure only keeps it.
        unsafe {
            let _ = mm::madvise(start, page.bytes, Advice::LinuxDontNeed);
            let _ = mm::mprotect(start, page.bytes, MprotectFlags::empty());
        }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its pages do not outlive it.
        let _ = unsafe { mm::munmap(self.mapping.start as *mut c_void, self.mapping.len()) };
    }
}
