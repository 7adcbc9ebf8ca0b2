//! The few ways of moving bytes that a processor can do better than plain code.

use std::ptr;

use super::span::{Span, Stores};

/// Rows of bytes, a fixed distance apart.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub start: *mut u8,
    pub stride: usize,
}

impl Matrix {
    /// The part that starts at this row and byte.
    pub fn at(self, row: usize, byte: usize) -> Self {
        Self { start: self.start.wrapping_add(row * self.stride + byte), ..self }
    }
}

/// How many elements a matrix has, and how large they are.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub rows: usize,
    pub columns: usize,
    pub element_bytes: usize,
}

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
    /// That of [`ptr::copy`], and the fence that the stores ask for.
    unsafe fn slide(self, to: *mut u8, from: *const u8, bytes: usize, _stores: Stores) {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { ptr::copy(from, to, bytes) }
    }

    /// Completes this thread's streaming stores.
    fn fence(self) {}

    /// Hints that these bytes will be read soon. Any address will do.
    fn prefetch(self, _start: *const u8, _bytes: usize) {}

    /// Makes the rows of `from`, which has this extent, the columns of `to`.
    ///
    /// # Safety
    ///
    /// Those elements of `from` can be read, those of `to` can be written, and none is in both.
    unsafe fn transpose(self, to: Matrix, from: Matrix, extent: Extent) {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { transpose(to, from, extent) }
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

/// [`Moves::transpose`], element by element.
///
/// # Safety
///
/// That of [`Moves::transpose`].
pub(super) unsafe fn transpose(to: Matrix, from: Matrix, extent: Extent) {
    let with_size = |size: usize| {
        for column in 0..extent.columns {
            for row in 0..extent.rows {
                let (to, from) = (to.at(column, row * size), from.at(row, column * size));
                // SAFETY: the element lies in the extent.
                unsafe { ptr::copy_nonoverlapping(from.start, to.start, size) };
            }
        }
    };
    // A constant size turns each copy from a call into a move.
    match extent.element_bytes {
        2 => with_size(2),
        4 => with_size(4),
        size => with_size(size),
    }
}
