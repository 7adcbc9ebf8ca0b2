//! The payload's side of a copy.

use super::{Cell, Plane};
use crate::Shape;

/// The kind of memory that a payload lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// Ordinary host memory.
    Heap,
    /// Host memory that any GPU reaches by DMA.
    Pinned,
    /// The memory of the GPU with this ordinal.
    Gpu(usize),
}

/// Consecutive rows of one payload, each with its cell.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    /// Where the payload starts.
    pub address: usize,
    /// What kind of memory that is.
    pub place: Place,
    /// The payload's layout.
    pub shape: Shape,
    /// The row that goes with the first cell.
    pub first_row: usize,
    /// The cells.
    pub cells: &'a [Cell],
}

impl Part<'_> {
    /// The address of one of the payload's rows.
    pub fn row_address(&self, plane: &Plane, row: usize) -> usize {
        self.address + self.shape.row_offset(row, plane.offset, plane.stored_bytes())
    }

    /// Each cell with the address of its row.
    pub fn rows(&self, plane: &Plane) -> impl Iterator<Item = (Cell, usize)> {
        (self.first_row..).zip(self.cells).map(|(row, &cell)| (cell, self.row_address(plane, row)))
    }
}
