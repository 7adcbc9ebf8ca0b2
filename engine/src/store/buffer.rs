//! Memory for rows that are on their way to the tiers.

use std::ops::Deref;

use super::Store;
use crate::pool::Extent;
use crate::{PayloadMut, staged};

/// A smaller buffer is not worth the hole that it would leave in the pool.
const MIN_POOLED_BYTES: usize = 4 << 20;

/// Host memory, which may be borrowed from the RAM pool.
pub enum Buffer {
    /// It counts towards the pool's budget until it is dropped.
    Pooled(Extent),
    /// Ordinary memory.
    Heap(Vec<u8>),
}

impl Store {
    /// A buffer from the RAM pool if that has room, since its memory is pinned and costs no page
    /// faults. `None` if memory is short.
    pub fn buffer(&self, bytes: usize) -> Option<Buffer> {
        let ram = self.common.pools.lock().ram.clone();
        ram.filter(|_| bytes >= MIN_POOLED_BYTES)
            .and_then(|pool| pool.lend(bytes))
            .map(Buffer::Pooled)
            .or_else(|| {
                let mut heap = Vec::new();
                staged(&mut heap, bytes)?;
                Some(Buffer::Heap(heap))
            })
    }
}

impl Buffer {
    /// Its bytes, for a gather.
    pub fn payload_mut(&mut self) -> PayloadMut<'_> {
        match self {
            Self::Pooled(extent) => extent.payload_mut(),
            Self::Heap(bytes) => bytes.as_mut_slice().into(),
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Pooled(extent) => extent.in_host_memory().unwrap_or_default(),
            Self::Heap(bytes) => bytes,
        }
    }
}
