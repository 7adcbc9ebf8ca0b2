//! Hands out extents of a backing, and keeps the pages below them committed.

use std::ops::Range;
use std::sync::Arc;
use std::{io, slice};

use parking_lot::Mutex;

use super::holes::Holes;
use super::{Backing, Page};
use crate::kernels::Place;
use crate::{Payload, PayloadMut, staged};

/// Extents start at multiples of this, so that kernels can use their widest accesses.
const ALIGNMENT: usize = 256;

/// A backing in use. Its committed pages are the first ones, and reach at least to the top.
pub(super) struct Arena {
    pub backing: Box<dyn Backing>,
    /// Held while the backing is called, which may take long.
    pages: Mutex<Vec<Page>>,
    /// Held briefly, as the host's thread takes it when it drops an extent.
    holes: Mutex<Holes>,
}

impl Arena {
    pub fn new(backing: Box<dyn Backing>) -> Arc<Self> {
        Arc::new(Self { backing, pages: Mutex::default(), holes: Mutex::new(Holes::new()) })
    }

    /// Where the highest extent ends.
    pub fn top(&self) -> usize {
        self.holes.lock().top()
    }

    pub fn committed(&self) -> usize {
        self.offset_of(self.pages.lock().len())
    }

    /// How much of `bytes` makes whole pages.
    pub fn whole_pages(&self, bytes: usize) -> usize {
        let (all, page) = (self.backing.bytes(), self.backing.page_bytes());
        if bytes >= all { all } else { bytes - bytes % page }
    }

    /// The lowest free extent of this size, unless that ends above `limit`.
    pub fn allocate(self: &Arc<Self>, bytes: usize, limit: usize) -> io::Result<Option<Extent>> {
        let mut pages = self.pages.lock();
        let size = bytes.max(1).next_multiple_of(ALIGNMENT);
        let Some(range) = self.holes.lock().take(size, limit) else { return Ok(None) };
        self.commit(&mut pages, range.end)
            .inspect_err(|_| self.holes.lock().free(range.clone()))?;

        let page_bytes = self.backing.page_bytes();
        let below = &pages[range.start / page_bytes..range.end.div_ceil(page_bytes)];
        let address = below[0].address + range.start % page_bytes;
        // It counts as pinned only if all of it is.
        let place = below.iter().fold(below[0].place, |place, page| place.min(page.place));
        Ok(Some(Extent { arena: Arc::clone(self), range, address, bytes, place }))
    }

    /// Commits the pages below `end`.
    pub fn grow(&self, end: usize) -> io::Result<()> {
        self.commit(&mut self.pages.lock(), end)
    }

    /// Releases the pages that lie wholly above both `end` and the top.
    pub fn shrink(&self, end: usize) {
        let mut pages = self.pages.lock();
        let kept = end.max(self.top()).div_ceil(self.backing.page_bytes()).min(pages.len());
        // SAFETY: each is the last in its turn, and has no extent, nor gets one without the lock.
        pages.drain(kept..).rev().for_each(|page| unsafe { self.backing.release(page) });
    }

    fn commit(&self, pages: &mut Vec<Page>, end: usize) -> io::Result<()> {
        assert!(end <= self.backing.bytes());
        for index in pages.len()..end.div_ceil(self.backing.page_bytes()) {
            pages.push(self.backing.commit(self.offset_of(index)..self.offset_of(index + 1))?);
        }
        Ok(())
    }

    fn offset_of(&self, page: usize) -> usize {
        self.backing.bytes().min(page * self.backing.page_bytes())
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.shrink(0);
    }
}

/// Contiguous, committed bytes of a backing, which are owned like a `Box`.
pub struct Extent {
    arena: Arc<Arena>,
    range: Range<usize>,
    address: usize,
    bytes: usize,
    place: Place,
}

impl Extent {
    /// The first bytes of a backing, for use outside a pool.
    pub fn alone(backing: Box<dyn Backing>, bytes: usize) -> io::Result<Self> {
        let limit = backing.bytes();
        Arena::new(backing).allocate(bytes, limit)?.ok_or(io::ErrorKind::OutOfMemory.into())
    }

    /// Where it starts: a multiple of 256.
    pub fn address(&self) -> usize {
        self.address
    }

    /// What kind of memory it is.
    pub fn place(&self) -> Place {
        self.place
    }

    /// Its bytes, for a scatter.
    pub fn payload(&self) -> Payload<'_> {
        // SAFETY: the bytes are ours, and the result borrows them.
        unsafe { Payload::at(self.address, self.bytes, self.place) }
    }

    /// Its bytes, for a gather.
    pub fn payload_mut(&mut self) -> PayloadMut<'_> {
        // SAFETY: the bytes are ours, and the result borrows them alone.
        unsafe { PayloadMut::at(self.address, self.bytes, self.place) }
    }

    /// Replaces all its bytes.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        assert_eq!(bytes.len(), self.bytes);
        // SAFETY: they go to bytes that are ours.
        unsafe { self.arena.backing.write(self.address, bytes) }
    }

    /// Some of its bytes. Those on a GPU are copied to `staging`.
    pub fn read<'a>(&'a self, part: Range<usize>, staging: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        assert!(part.start <= part.end && part.end <= self.bytes);
        let start = self.address + part.start;
        if !matches!(self.place, Place::Gpu(_)) {
            // SAFETY: the bytes are ours and in host memory, and the result borrows them.
            return Some(unsafe { slice::from_raw_parts(start as *const u8, part.len()) });
        }
        let copy = staged(staging, part.len())?;
        // SAFETY: they come from bytes that are ours.
        unsafe { self.arena.backing.read(start, copy) }.ok()?;
        Some(copy)
    }

    /// Where it ends in the address space.
    pub(super) fn end(&self) -> usize {
        self.range.end
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.arena.holes.lock().free(self.range.clone());
    }
}
