//! Paged KV copy for a transposed plane.
//!
//! Both sides are strided, and the cache's stride is mostly a power of two, so that its lines evict
//! each other. Elements therefore pass through a small *tile*, where they lie like their target,
//! and memory is written several whole lines at a time. To keep memory busy, filling one tile takes
//! turns with writing out the one before it.

mod gather;
mod scatter;

use std::ops::Range;

pub(super) use self::gather::gather;
pub(super) use self::scatter::scatter;
use crate::PAGE_ROWS;
use crate::kernels::matrix::{Extent, Matrix};
use crate::kernels::runs::runs;
use crate::kernels::{Codec, Element, Part, Plane, Q8_VALUES};

/// A step transposes a square of this many cells and elements, which are whole lines on both sides.
const SIDE: usize = 32;
const _: () = assert!(PAGE_ROWS.is_multiple_of(SIDE), "a square must not cross a page");
const _: () = assert!(SIDE == Q8_VALUES, "a square has one group of each cell");

/// Some of a part's cells, and all of their elements on one side of the copy.
struct Section {
    /// Counted from the part's first.
    cells: Range<usize>,
    elements: Matrix,
}

/// The runs of consecutive cells in the cache, where a matrix has a row for each element. Each is
/// contiguous in those rows, as it ends with its stream.
fn pieces(plane: &Plane, part: &Part) -> Vec<Section> {
    let (size, stride) = plane.pieces();
    let stream_cells = stride / size;
    let runs = runs(part.cells, 0, |_, cell| cell.index() % stream_cells == 0).into_iter();
    runs.map(|run| {
        let start = (plane.address + plane.cell_offset(run.cell)) as *mut u8;
        Section { cells: run.row..run.row + run.rows, elements: Matrix { start, stride } }
    })
    .collect()
}

/// The rows in the payload, up to [`SIDE`] at a time.
fn strips(plane: &Plane, part: &Part) -> Vec<Section> {
    let first = part.first_row;
    let strip = |rows: Range<usize>| {
        let start = part.row_address(plane, rows.start) as *mut u8;
        let elements = Matrix { start, stride: plane.stored_bytes() };
        Section { cells: rows.start - first..rows.end - first, elements }
    };
    split(first..first + part.cells.len(), SIDE).map(strip).collect()
}

/// The size of this many of a plane's elements in a payload.
fn stored_bytes(plane: &Plane, elements: usize) -> usize {
    match plane.codec {
        Codec::Native => elements * plane.pieces().0,
        Codec::Q8_0 => Element::Q8_0.bytes(elements),
    }
}

fn extent(rows: usize, columns: usize, element_bytes: usize) -> Extent {
    Extent { rows, columns, element_bytes }
}

/// Cuts a range at each multiple of `step`.
fn split(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    (range.start / step..range.end.div_ceil(step))
        .map(move |index| range.start.max(index * step)..range.end.min((index + 1) * step))
}
