//! The bytes of a backing that hold one block.

use std::ops::Range;
use std::sync::Arc;
use std::{io, slice};

use super::Backing;
use super::arena::Arena;
use crate::kernels::Place;
use crate::{Payload, PayloadMut, staged};

/// Contiguous, committed bytes of a backing, which are owned like a `Box`.
pub struct Extent {
    arena: Arc<Arena>,
    range: Range<usize>,
    address: usize,
    bytes: usize,
    place: Place,
}

impl Extent {
    /// Takes over a committed range that was taken from the arena's holes.
    pub(super) fn new(arena: &Arc<Arena>, range: Range<usize>, bytes: usize) -> Self {
        let (address, place) = arena.locate(&range);
        Self { arena: Arc::clone(arena), range, address, bytes, place }
    }

    /// The first bytes of a backing, for use outside a pool.
    pub fn alone(backing: Box<dyn Backing>, bytes: usize) -> io::Result<Self> {
        let limit = backing.bytes();
        let arena = Arena::new(backing);
        let range = arena.allocate(bytes, limit)?.ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self::new(&arena, range, bytes))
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

    /// Its bytes, to be filled in place, unless they lie on a GPU.
    pub(crate) fn in_host_memory_mut(&mut self) -> Option<&mut [u8]> {
        let start = self.address as *mut u8;
        // SAFETY: the bytes are ours and in host memory, and the result borrows them alone.
        let bytes = || unsafe { slice::from_raw_parts_mut(start, self.bytes) };
        (!matches!(self.place, Place::Gpu(_))).then(bytes)
    }

    /// Replaces all its bytes.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        assert_eq!(bytes.len(), self.bytes);
        // SAFETY: they go to bytes that are ours.
        unsafe { self.arena.backing.write(self.address, bytes) }
    }

    /// Its bytes, unless they are on a GPU.
    pub(crate) fn in_host_memory(&self) -> Option<&[u8]> {
        let is_in_host_memory = !matches!(self.place, Place::Gpu(_));
        // SAFETY: the bytes are ours and in host memory, and the result borrows them.
        is_in_host_memory.then(|| unsafe { slice::from_raw_parts(self.address as _, self.bytes) })
    }

    /// Some of its bytes. Those on a GPU, and those that cannot be lent, are copied to `staging`.
    pub fn read<'a>(&'a self, part: Range<usize>, staging: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        assert!(part.start <= part.end && part.end <= self.bytes);
        let start = self.address + part.start;
        let offsets = self.range.start + part.start..self.range.start + part.end;
        if let Some(all) = self.in_host_memory().filter(|_| self.arena.backing.can_lend(offsets)) {
            return Some(&all[part]);
        }
        let copy = staged(staging, part.len())?;
        // SAFETY: they come from bytes that are ours.
        unsafe { self.arena.backing.read(start, copy) }.ok()?;
        Some(copy)
    }

    /// Where it lies in the address space.
    pub(super) fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// A copy at the start of a hole that lies below it, and is large enough.
    pub(super) fn copy_to(&self, start: usize) -> io::Result<Self> {
        let size = self.range.len();
        let copy = Self::new(&self.arena, self.take_below(start, size)?, self.bytes);
        // SAFETY: we borrow the source, and own the target.
        unsafe { self.arena.move_down(self.address, copy.address, size) }.map(|()| copy)
    }

    /// Slides it to the start of a smaller hole right below it. After an error it is garbage.
    pub(super) fn slide_to(&mut self, start: usize) -> io::Result<()> {
        let old = self.range();
        let from = self.address;
        self.take_below(start, old.start - start)?;
        self.range = start..start + old.len();
        (self.address, self.place) = self.arena.locate(&self.range);
        // SAFETY: we own all from the new start to the old end.
        let moved = unsafe { self.arena.move_down(from, self.address, old.len()) };
        self.arena.holes.lock().free(self.range.end..old.end);
        moved
    }

    fn take_below(&self, start: usize, bytes: usize) -> io::Result<Range<usize>> {
        let taken = self.arena.holes.lock().take_at(start, bytes, self.range.start);
        taken.ok_or_else(|| io::Error::other("a hole is gone"))
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.arena.holes.lock().free(self.range.clone());
    }
}
