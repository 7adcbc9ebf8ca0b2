//! Paged KV copy, one contiguous piece at a time.

use std::ops::Range;
use std::slice;

use crate::Shape;
use crate::kernels::{Cell, Plane};

/// # Safety
///
/// That of [`crate::kernels::Kernels::gather`], on host memory.
pub(super) unsafe fn gather(planes: &[Plane], cells: &[Cell], payload: &mut [u8], shape: Shape) {
    for_each_piece(planes, cells, shape, 0, |address, bytes| {
        // SAFETY: the piece lies in a cell of a live plane, which nobody writes.
        let piece = unsafe { slice::from_raw_parts(address as *const u8, bytes.len()) };
        payload[bytes].copy_from_slice(piece);
    });
}

/// # Safety
///
/// That of [`crate::kernels::Kernels::scatter`], on host memory.
pub(super) unsafe fn scatter(
    planes: &[Plane],
    cells: &[Cell],
    payload: &[u8],
    shape: Shape,
    first_row: usize,
) {
    for_each_piece(planes, cells, shape, first_row, |address, bytes| {
        // SAFETY: the piece lies in a cell of a live plane, which nobody else reads or writes.
        let piece = unsafe { slice::from_raw_parts_mut(address as *mut u8, bytes.len()) };
        piece.copy_from_slice(&payload[bytes]);
    });
}

/// Visits each piece's address in the cache and its bytes in the payload.
fn for_each_piece(
    planes: &[Plane],
    cells: &[Cell],
    shape: Shape,
    first_row: usize,
    mut visit: impl FnMut(usize, Range<usize>),
) {
    for plane in planes {
        let (size, stride) = plane.pieces();
        for (row, &cell) in (first_row..).zip(cells) {
            let in_cache = plane.address + plane.cell_offset(cell);
            let in_payload = shape.row_offset(row, plane.offset, plane.row_bytes);
            for piece in 0..plane.row_bytes / size {
                let start = in_payload + piece * size;
                visit(in_cache + piece * stride, start..start + size);
            }
        }
    }
}
