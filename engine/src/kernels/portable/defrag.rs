//! Defragmentation in runs of consecutive cells, on top of a processor's [`Moves`].

use crate::kernels::moves::{self, Moves};
use crate::kernels::schedule::{self, Spot, Step};
use crate::kernels::scratch::ScratchMatrix;
use crate::kernels::span::{LINE, Stores};
use crate::kernels::{Cell, Layout, MovePlan, Plane, threads};

/// How much of a plane is set aside at a time to open cycles, unless one row is more.
const STASH_BYTES: usize = 128 << 10;

/// # Safety
///
/// That of [`crate::kernels::Kernels::defrag`], on host memory.
pub(in crate::kernels) unsafe fn defrag(processor: impl Moves, planes: &[Plane], plan: &MovePlan) {
    let largest_piece = planes.iter().map(|plane| plane.pieces().0).max().unwrap_or(1);
    let stash_cells = (STASH_BYTES / largest_piece).max(1);
    let streams = stream_sizes(planes);
    let starts_stream = |cell: Cell| streams.iter().any(|&size| cell.index().is_multiple_of(size));
    let steps = schedule::steps(plan, stash_cells, starts_stream);

    let bytes = plan.moves().len() * planes.iter().map(|plane| plane.row_bytes).sum::<usize>();
    threads::for_each(planes.len(), bytes, |index| {
        let plane = &planes[index];
        let mut stash = ScratchMatrix::new(1, stash_cells * plane.pieces().0);
        // SAFETY: the caller vouches for the plane, and it has one thread.
        unsafe { take(processor, plane, &steps, stash.matrix().start, Stores::for_call(bytes)) };
        processor.fence();
    });
}

/// The distinct numbers of cells in a transposed plane's stream.
fn stream_sizes(planes: &[Plane]) -> Vec<usize> {
    let size = |plane: &Plane| match plane.layout {
        Layout::Rows => None,
        Layout::Transposed { stream_cells, .. } => Some(stream_cells),
    };
    let mut sizes: Vec<_> = planes.iter().filter_map(size).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

/// Takes all steps for the first piece of each row, then for the second, and so on: a transposed
/// plane is a series of planes whose rows are one element.
///
/// # Safety
///
/// That of [`defrag`] for this plane, and the fence that the stores ask for. No step crosses into
/// another stream, and the stash holds one piece of each cell that a step puts there.
unsafe fn take(
    processor: impl Moves,
    plane: &Plane,
    steps: &[Step],
    stash: *mut u8,
    stores: Stores,
) {
    let (size, stride) = plane.pieces();
    let offset = |spot: Spot| match spot {
        Spot::Cells(cell) => Some(plane.cell_offset(cell)),
        Spot::Stash => None,
    };
    let in_bytes = |step: &Step| (offset(step.to), offset(step.from), step.cells * size);
    let steps: Vec<_> = steps.iter().map(in_bytes).collect();

    for piece in 0..plane.row_bytes / size {
        let start = plane.address + piece * stride;
        let address = |offset: Option<usize>| offset.map_or(stash, |at| (start + at) as *mut u8);
        for &(to, from, bytes) in &steps {
            // SAFETY: a step is contiguous, and only the stash is read after it was written.
            unsafe {
                if to.is_some() && bytes >= LINE {
                    processor.slide(address(to), address(from), bytes, stores);
                } else {
                    moves::copy(address(to), address(from), bytes);
                }
            }
        }
    }
}
