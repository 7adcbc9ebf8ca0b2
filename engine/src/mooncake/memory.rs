//! Memory that is shared with the bridge.

use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::{io, ptr, slice};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

/// It holds the largest note.
pub const MEMORY_BYTES: usize = 8 << 20;

/// The address of a mapping. The bridge uses it only during a call, which borrows its channel.
pub struct SharedMemory(usize);

impl SharedMemory {
    /// With the file that the bridge is to map.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("kvkeep-mooncake", flags)?;
        fs::ftruncate(&file, MEMORY_BYTES as u64)?;
        // A mapped file that is cut short would kill the host.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the system picks addresses that are free.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), MEMORY_BYTES, access, MapFlags::SHARED, &file, 0) }?;
        Ok((Self(start as usize), file))
    }
}

impl Deref for SharedMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping has that size, and no call is under way while it is borrowed.
        unsafe { slice::from_raw_parts(self.0 as *const u8, MEMORY_BYTES) }
    }
}

impl DerefMut for SharedMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the same.
        unsafe { slice::from_raw_parts_mut(self.0 as *mut u8, MEMORY_BYTES) }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        _ = unsafe { mm::munmap(self.0 as *mut _, MEMORY_BYTES) };
    }
}
