//! The few ways of moving bytes that a processor can do better than plain code.

use std::ptr;

use super::matrix::{self, Extent, Matrix};
use super::span::{LINE, Span, Stores};

/// What the copy loops ask of a processor. The defaults suit any. Nothing needs to be aligned.
pub(super) trait Moves: Copy + Sync {
    /// Copies bytes that will not be read soon.
    ///
    /// # Safety
    ///
    /// The span is valid, and this thread calls [`Self::fence`] before anyone touches its target.
    unsafe fn stream(self, span: Span) {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { ptr::copy_nonoverlapping(span.from, span.to, span.bytes) }
    }

    /// Copies bytes within a plane, where source and target may overlap.
    ///
    /// # Safety
    ///
    /// The span is valid but for that, and has the fence that its stores ask for.
    unsafe fn slide(self, span: Span, _stores: Stores) {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { ptr::copy(span.from, span.to, span.bytes) }
    }

    /// Completes this thread's streaming stores.
    fn fence(self) {}

    /// Hints that these bytes will be read soon. Any address will do.
    fn prefetch(self, _start: *const u8, _bytes: usize) {}

    /// The same for bytes that need not start a line, and so may reach into one more.
    #[inline]
    fn prefetch_all(self, start: *const u8, bytes: usize) {
        self.prefetch(start, start.addr() % LINE + bytes);
    }

    /// Prefetches the first and the last line of a target. Those that it fills only in part may get
    /// plain stores, and the streaming ones behind those would wait until the line is read.
    #[inline]
    fn prefetch_ends(self, start: *const u8, bytes: usize) {
        for end in [start, start.wrapping_add(bytes)] {
            if !end.addr().is_multiple_of(LINE) {
                self.prefetch(end, 1);
            }
        }
    }

    /// Makes the rows of `from`, which has this extent, the columns of `to`.
    ///
    /// # Safety
    ///
    /// Those elements of `from` can be read, those of `to` can be written, and none is in both.
    unsafe fn transpose(self, to: Matrix, from: Matrix, extent: Extent) {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { matrix::transpose(to, from, extent) }
    }
}

/// A plain copy that makes no call for a lone element.
///
/// # Safety
///
/// That of [`ptr::copy`].
#[inline]
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller's guarantees are passed on.
    unsafe {
        match bytes {
            2 => to.cast::<u16>().write_unaligned(from.cast::<u16>().read_unaligned()),
            4 => to.cast::<u32>().write_unaligned(from.cast::<u32>().read_unaligned()),
            _ => ptr::copy(from, to, bytes),
        }
    }
}
