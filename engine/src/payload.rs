//! A block's rows, wherever they lie.

use std::marker::PhantomData;

use crate::kernels::{Cell, Place};

/// A payload that may be read.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'a> {
    pub(crate) address: usize,
    pub(crate) bytes: usize,
    pub(crate) place: Place,
    borrow: PhantomData<&'a [u8]>,
}

/// A payload that may be written.
#[derive(Debug)]
pub struct PayloadMut<'a>(pub(crate) Payload<'a>);

/// Rows for a scatter: those of a payload from `first_row` on, one for each cell.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a> {
    /// The payload.
    pub payload: Payload<'a>,
    /// The row that goes to the first cell.
    pub first_row: usize,
    /// The cells.
    pub cells: &'a [Cell],
}

impl Payload<'_> {
    /// # Safety
    ///
    /// These bytes lie in that place, and stay live and unchanged for as long as the result.
    pub unsafe fn at(address: usize, bytes: usize, place: Place) -> Self {
        Self { address, bytes, place, borrow: PhantomData }
    }
}

impl PayloadMut<'_> {
    /// # Safety
    ///
    /// These bytes lie in that place, and stay live and otherwise unused for as long as the result.
    pub unsafe fn at(address: usize, bytes: usize, place: Place) -> Self {
        Self(Payload { address, bytes, place, borrow: PhantomData })
    }
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the result borrows the bytes.
        unsafe { Self::at(bytes.as_ptr() as usize, bytes.len(), Place::Heap) }
    }
}

impl<'a> From<&'a mut [u8]> for PayloadMut<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the result borrows the bytes, and nobody else can.
        unsafe { Self::at(bytes.as_mut_ptr() as usize, bytes.len(), Place::Heap) }
    }
}
