//! Defragmentation: reads all sources, and then writes all targets.

use super::paged_copy::{read_cell, write_cell};
use crate::kernels::{Move, Plane};

/// # Safety
///
/// That of [`crate::kernels::Kernels::defrag`], on host memory.
pub(super) unsafe fn defrag(plane: &Plane, moves: &[Move]) {
    // SAFETY: the caller vouches for the plane and the cells.
    let rows = Vec::from_iter(moves.iter().map(|one| unsafe { read_cell(plane, one.from) }));
    for (one, row) in moves.iter().zip(rows) {
        // SAFETY: as above.
        unsafe { write_cell(plane, one.to, &row) };
    }
}
