//! Paged KV copy, one contiguous piece at a time.

use std::slice;

use crate::kernels::{Cell, Plane};

/// # Safety
///
/// The cell lies in a live plane in host memory, and nobody writes it.
pub(super) unsafe fn read_cell(plane: &Plane, cell: Cell) -> Vec<u8> {
    let (size, stride) = plane.pieces();
    let mut row = vec![0; plane.row_bytes];
    for (index, piece) in row.chunks_exact_mut(size).enumerate() {
        let address = plane.address + plane.cell_offset(cell) + index * stride;
        // SAFETY: the piece lies in the cell.
        piece.copy_from_slice(unsafe { slice::from_raw_parts(address as *const u8, size) });
    }
    row
}

/// # Safety
///
/// The cell lies in a live plane in host memory, and nobody else uses it. The row has its size.
pub(super) unsafe fn write_cell(plane: &Plane, cell: Cell, row: &[u8]) {
    let (size, stride) = plane.pieces();
    for (index, piece) in row.chunks_exact(size).enumerate() {
        let address = plane.address + plane.cell_offset(cell) + index * stride;
        // SAFETY: the piece lies in the cell.
        unsafe { slice::from_raw_parts_mut(address as *mut u8, size) }.copy_from_slice(piece);
    }
}
