//! Paged KV copy for a transposed plane.
//!
//! Both sides are strided, and the cache's stride is mostly a power of two, so that its lines evict
//! each other. Elements therefore pass through a tile, which lies like the cache but is dense, and
//! memory is only ever touched several whole lines at a time.

use std::ops::Range;

use super::{Direction, Job};
use crate::PAGE_ROWS;
use crate::kernels::moves::{Extent, LINE, Matrix, Moves};
use crate::kernels::runs::runs;
use crate::kernels::{Cell, Plane};

/// The most cells in a tile, and how much of their rows: together they fit the second-level cache.
const TILE_CELLS: usize = 256;
const TILE_BYTES: usize = 256;

/// The payload's rows are transposed in strips of this many.
const STRIP_ROWS: usize = 16;
const _: () = assert!(PAGE_ROWS.is_multiple_of(STRIP_ROWS), "a strip must not cross a page");

/// How many elements ahead a gather asks for the cache's lines.
const PREFETCH_ELEMENTS: usize = 16;

/// # Safety
///
/// That of the job, of which this is a plane.
pub(super) unsafe fn copy(job: &Job<impl Moves>, plane: &Plane) {
    let (size, stride) = plane.pieces();
    let (elements, tile_elements) = (plane.row_bytes / size, TILE_BYTES.div_ceil(size));
    let mut tile = Scratch::new(tile_elements, job.cells.len().min(TILE_CELLS) * size);
    let mut strip = Scratch::new(STRIP_ROWS, tile_elements * size);

    let first_rows = (job.payload.first_row..).step_by(TILE_CELLS);
    for (cells, first_row) in job.cells.chunks(TILE_CELLS).zip(first_rows) {
        let pieces = pieces(plane, cells, size, stride);
        let strips = strips(job, plane, first_row..first_row + cells.len());
        let band = Band { job, size, pieces, strips, tile: tile.matrix() };
        for first in (0..elements).step_by(tile_elements) {
            let these = first..elements.min(first + tile_elements);
            // SAFETY: the elements lie in a row, and they and the cells fit both scratch matrices.
            unsafe {
                match job.direction {
                    Direction::Gather => band.gather(these, strip.matrix()),
                    Direction::Scatter => band.scatter(these, elements),
                }
            }
        }
    }
}

/// A run of cells. In the cache it has a row for each element.
struct Piece {
    in_cache: Matrix,
    /// Where it starts in each of the tile's rows.
    in_tile: usize,
    bytes: usize,
}

fn pieces(plane: &Plane, cells: &[Cell], size: usize, stride: usize) -> Vec<Piece> {
    let stream_cells = stride / size;
    let runs = runs(cells, 0, |_, cell| cell.index() % stream_cells == 0).into_iter();
    runs.map(|run| {
        let start = (plane.address + plane.cell_offset(run.cell)) as *mut u8;
        Piece {
            in_cache: Matrix { start, stride },
            in_tile: run.row * size,
            bytes: run.rows * size,
        }
    })
    .collect()
}

/// A few of the payload's rows.
struct Strip {
    in_payload: Matrix,
    /// The first one's column in the tile.
    column: usize,
    rows: usize,
}

fn strips(job: &Job<impl Moves>, plane: &Plane, rows: Range<usize>) -> Vec<Strip> {
    let starts = rows.clone().filter(|&row| row == rows.start || row % STRIP_ROWS == 0);
    let strip = |row: usize| Strip {
        in_payload: Matrix { start: job.payload.row(plane, row), stride: plane.row_bytes },
        column: row - rows.start,
        rows: (row + 1).next_multiple_of(STRIP_ROWS).min(rows.end) - row,
    };
    starts.map(strip).collect()
}

/// The cells of one tile, as both sides see them.
struct Band<'a, M> {
    job: &'a Job<'a, M>,
    /// Of an element.
    size: usize,
    pieces: Vec<Piece>,
    strips: Vec<Strip>,
    tile: Matrix,
}

impl<M: Moves> Band<'_, M> {
    /// # Safety
    ///
    /// That of the job. The plane has these elements, the tile has a row for each, and a strip of
    /// them fits `turned`.
    unsafe fn gather(&self, elements: Range<usize>, turned: Matrix) {
        let Self { job, size, tile, .. } = *self;
        for (line, element) in elements.clone().enumerate() {
            for Piece { in_cache, in_tile, bytes } in &self.pieces {
                job.moves.prefetch(in_cache.at(element + PREFETCH_ELEMENTS, 0).start, *bytes);
                let (to, from) = (tile.at(line, *in_tile), in_cache.at(element, 0));
                // SAFETY: the piece is contiguous, as it ends with its stream.
                unsafe { super::copy(to.start, from.start, *bytes) };
            }
        }
        for strip in &self.strips {
            let extent = Extent { rows: elements.len(), columns: strip.rows, element_bytes: size };
            // SAFETY: both matrices are scratch of at least that extent.
            unsafe { job.moves.transpose(turned, tile.at(0, strip.column * size), extent) };
            for row in 0..strip.rows {
                let (to, from) =
                    (strip.in_payload.at(row, elements.start * size), turned.at(row, 0));
                // SAFETY: the elements lie in a row of the payload.
                unsafe { job.write(to.start, from.start, elements.len() * size) };
            }
        }
    }

    /// # Safety
    ///
    /// That of the job. The plane has these elements, and the tile has a row for each.
    unsafe fn scatter(&self, elements: Range<usize>, row_elements: usize) {
        let Self { job, size, tile, .. } = *self;
        for (index, strip) in self.strips.iter().enumerate() {
            if let (0, Some(next)) = (elements.start, self.strips.get(index + 1)) {
                self.prefetch(next, &elements);
            }
            let extent = Extent { rows: strip.rows, columns: elements.len(), element_bytes: size };
            let from = strip.in_payload.at(0, elements.start * size);
            // SAFETY: the strip lies in a page, and its columns in the tile.
            unsafe { job.moves.transpose(tile.at(0, strip.column * size), from, extent) };
        }
        // The next tile is fetched strip by strip, so that memory reads while it writes this one.
        let next = elements.end..row_elements.min(elements.end + elements.len());
        let mut unfetched = self.strips.iter();
        let pace = elements.len().div_ceil(self.strips.len());
        for (line, element) in elements.enumerate() {
            if let Some(strip) = (line % pace == 0).then(|| unfetched.next()).flatten() {
                self.prefetch(strip, &next);
            }
            for Piece { in_cache, in_tile, bytes } in &self.pieces {
                let (to, from) = (in_cache.at(element, 0), tile.at(line, *in_tile));
                // SAFETY: the piece is contiguous, as it ends with its stream.
                unsafe { job.write(to.start, from.start, *bytes) };
            }
        }
    }

    fn prefetch(&self, strip: &Strip, elements: &Range<usize>) {
        for row in 0..strip.rows {
            let start = strip.in_payload.at(row, elements.start * self.size).start;
            self.job.moves.prefetch(start, elements.len() * self.size);
        }
    }
}

/// Room for a matrix whose rows start on cache lines and do not evict each other. It is left
/// uninitialized: each byte is written before it is read.
struct Scratch {
    bytes: Vec<u8>,
    stride: usize,
}

impl Scratch {
    fn new(rows: usize, row_bytes: usize) -> Self {
        let stride = (row_bytes.div_ceil(LINE) | 1) * LINE;
        Self { bytes: Vec::with_capacity(rows * stride + LINE), stride }
    }

    fn matrix(&mut self) -> Matrix {
        let start = self.bytes.as_mut_ptr().map_addr(|address| address.next_multiple_of(LINE));
        Matrix { start, stride: self.stride }
    }
}
