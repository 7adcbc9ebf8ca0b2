//! Paged KV copy in runs of consecutive cells, on top of a processor's [`Moves`].

mod transposed;

use std::ptr;

use crate::kernels::moves::{LINE, Moves};
use crate::kernels::runs::{Run, runs};
use crate::kernels::{Cell, Layout, Part, Plane, threads};
use crate::{PAGE_ROWS, Shape};

/// A smaller copy is left in the processor's cache, where it may still be when it is next read.
const STREAM_FROM_BYTES: usize = 512 << 10;

/// How many runs ahead a gather asks for cells, and how much of each. The processor finds the rest
/// of a run by itself, but cannot guess where the next one starts.
const PREFETCH_RUNS: usize = 8;
const PREFETCH_BYTES: usize = 2048;

/// # Safety
///
/// That of [`crate::kernels::Kernels::gather`], on host memory.
pub(in crate::kernels) unsafe fn gather(moves: impl Moves, planes: &[Plane], part: &Part) {
    let Part { address, shape, first_row, cells, .. } = *part;
    let payload = Payload { address, shape, first_row };
    // SAFETY: the caller's guarantees are passed on.
    unsafe { Job::new(moves, Direction::Gather, planes, cells, payload).run() }
}

/// # Safety
///
/// That of [`crate::kernels::Kernels::scatter`], on host memory.
pub(in crate::kernels) unsafe fn scatter(moves: impl Moves, planes: &[Plane], part: &Part) {
    let Part { address, shape, first_row, cells, .. } = *part;
    let payload = Payload { address, shape, first_row };
    // SAFETY: the caller's guarantees are passed on, and a scatter only reads the payload.
    unsafe { Job::new(moves, Direction::Scatter, planes, cells, payload).run() }
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Gather,
    Scatter,
}

/// An address rather than a slice, since several threads may each write their planes' part.
#[derive(Clone, Copy)]
struct Payload {
    address: usize,
    shape: Shape,
    /// The row that goes with the first cell.
    first_row: usize,
}

impl Payload {
    fn row(self, plane: &Plane, row: usize) -> *mut u8 {
        (self.address + self.shape.row_offset(row, plane.offset, plane.row_bytes)) as *mut u8
    }
}

/// One call of gather or scatter. Its unsafe methods ask what that call asks.
struct Job<'a, M> {
    moves: M,
    direction: Direction,
    planes: &'a [Plane],
    cells: &'a [Cell],
    payload: Payload,
    bytes: usize,
}

impl<'a, M: Moves> Job<'a, M> {
    fn new(
        moves: M,
        direction: Direction,
        planes: &'a [Plane],
        cells: &'a [Cell],
        payload: Payload,
    ) -> Self {
        let bytes = cells.len() * planes.iter().map(|plane| plane.row_bytes).sum::<usize>();
        Self { moves, direction, planes, cells, payload, bytes }
    }

    unsafe fn run(&self) {
        let runs = runs(self.cells, self.payload.first_row, |row, _| row % PAGE_ROWS == 0);
        threads::for_each(self.planes, self.bytes, |plane| {
            // SAFETY: planes overlap neither in the cache nor in the payload, and each has one thread.
            unsafe {
                match plane.layout {
                    Layout::Rows => self.copy_rows(plane, &runs),
                    Layout::Transposed { .. } => transposed::copy(self, plane),
                }
            }
            self.moves.fence();
        });
    }

    unsafe fn copy_rows(&self, plane: &Plane, runs: &[Run]) {
        let in_cache = |run: &Run| (plane.address + plane.cell_offset(run.cell)) as *mut u8;
        for (index, run) in runs.iter().enumerate() {
            let in_payload = self.payload.row(plane, run.row);
            let (to, from) = match self.direction {
                Direction::Scatter => (in_cache(run), in_payload),
                Direction::Gather => {
                    if let Some(later) = runs.get(index + PREFETCH_RUNS) {
                        let bytes = PREFETCH_BYTES.min(later.rows * plane.row_bytes);
                        self.moves.prefetch(in_cache(later), bytes);
                    }
                    (in_payload, in_cache(run))
                }
            };
            // SAFETY: a run is contiguous on both sides, as it ends with its page.
            unsafe { self.write(to, from, run.rows * plane.row_bytes) };
        }
    }

    /// Copies bytes to their final place.
    ///
    /// # Safety
    ///
    /// That of [`Moves::stream`].
    #[inline]
    unsafe fn write(&self, to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: the caller's guarantees are passed on.
        unsafe {
            if bytes >= LINE && self.bytes >= STREAM_FROM_BYTES {
                self.moves.stream(to, from, bytes);
            } else {
                copy(to, from, bytes);
            }
        }
    }
}

/// A plain copy that makes no call for a lone element.
///
/// # Safety
///
/// That of [`ptr::copy_nonoverlapping`].
#[inline]
unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller's guarantees are passed on.
    unsafe {
        match bytes {
            2 => to.cast::<u16>().write_unaligned(from.cast::<u16>().read_unaligned()),
            4 => to.cast::<u32>().write_unaligned(from.cast::<u32>().read_unaligned()),
            _ => ptr::copy_nonoverlapping(from, to, bytes),
        }
    }
}
