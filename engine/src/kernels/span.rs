//! The piece of work that the CPU's loops hand to a processor's code.

use std::slice;

/// The size of a cache line.
pub(super) const LINE: usize = 64;

/// A smaller result is left in the processor's cache, where it may still be when it is next read.
const STREAM_FROM_BYTES: usize = 512 << 10;

/// Contiguous bytes, and the contiguous place for what becomes of them.
///
/// A span is *valid* if its source can be read, its target can be written for the length of the
/// result, and the two do not overlap.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub to: *mut u8,
    pub from: *const u8,
    /// The size of the source.
    pub bytes: usize,
    /// What will be read a little later, to be prefetched in step with the source. Any address
    /// will do.
    pub ahead: *const u8,
}

impl Span {
    /// A span that prefetches nothing but its own source.
    pub fn new(to: *mut u8, from: *const u8, bytes: usize) -> Self {
        Self { to, from, bytes, ahead: from }
    }

    /// Cuts the source into pieces of at most `from_bytes`, each of which becomes `to_bytes`.
    #[inline]
    pub fn chunks(
        self,
        from_bytes: usize,
        to_bytes: usize,
    ) -> impl DoubleEndedIterator<Item = Self> {
        (0..self.bytes.div_ceil(from_bytes)).map(move |index| Self {
            to: self.to.wrapping_add(index * to_bytes),
            from: self.from.wrapping_add(index * from_bytes),
            bytes: from_bytes.min(self.bytes - index * from_bytes),
            ahead: self.ahead.wrapping_add(index * from_bytes),
        })
    }

    /// As many whole pieces of this size as it has, and the rest. A result is as large as its source.
    #[cfg(target_arch = "x86_64")]
    pub fn split(self, piece_bytes: usize) -> (Self, Self) {
        let bytes = self.bytes - self.bytes % piece_bytes;
        let rest = Self {
            to: self.to.wrapping_add(bytes),
            from: self.from.wrapping_add(bytes),
            bytes: self.bytes - bytes,
            ahead: self.ahead.wrapping_add(bytes),
        };
        (Self { bytes, ..self }, rest)
    }

    /// # Safety
    ///
    /// The source can be read, and nobody writes it while the result is in use.
    pub unsafe fn source<'a>(self) -> &'a [u8] {
        // SAFETY: the caller guarantees it.
        unsafe { slice::from_raw_parts(self.from, self.bytes) }
    }

    /// # Safety
    ///
    /// This many bytes of the target can be written, and nobody else uses them meanwhile.
    pub unsafe fn target<'a>(self, bytes: usize) -> &'a mut [u8] {
        // SAFETY: the caller guarantees it.
        unsafe { slice::from_raw_parts_mut(self.to, bytes) }
    }
}

/// How a result should reach memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stores {
    /// Through the processor's cache.
    Cached,
    /// Past it where that is possible, which saves reading the target first. The thread must call
    /// [`super::moves::Moves::fence`] before anyone touches those bytes again.
    Streaming,
}

impl Stores {
    /// The better way for a call that writes this much.
    pub fn for_call(bytes: usize) -> Self {
        if bytes < STREAM_FROM_BYTES { Self::Cached } else { Self::Streaming }
    }
}
