//! Paged KV copy for a transposed plane.
//!
//! Both sides are strided, and the cache's stride is mostly a power of two, so that its lines evict
//! each other. Elements therefore pass through a tile, which lies like the cache but is dense, and
//! memory is only ever touched several whole lines at a time.

use std::ops::Range;

use super::Direction;
use crate::PAGE_ROWS;
use crate::kernels::arithmetic::Arithmetic;
use crate::kernels::moves::{self, Extent, Matrix, Moves};
use crate::kernels::runs::runs;
use crate::kernels::scratch::ScratchMatrix;
use crate::kernels::span::{Span, Stores};
use crate::kernels::writer::{Conversion, Writer};
use crate::kernels::{Cell, Part, Plane};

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
pub(super) unsafe fn copy(
    writer: &mut Writer<impl Moves + Arithmetic>,
    direction: Direction,
    plane: &Plane,
    part: &Part,
) {
    let (size, stride) = plane.pieces();
    let (elements, tile_elements) = (plane.row_bytes / size, TILE_BYTES.div_ceil(size));
    let mut tile = ScratchMatrix::new(tile_elements, part.cells.len().min(TILE_CELLS) * size);
    let mut strip = ScratchMatrix::new(STRIP_ROWS, tile_elements * size);

    let first_rows = (part.first_row..).step_by(TILE_CELLS);
    for (cells, first_row) in part.cells.chunks(TILE_CELLS).zip(first_rows) {
        let pieces = pieces(plane, cells, size, stride);
        let strips = strips(part, plane, first_row..first_row + cells.len());
        let band = Band { plane, size, pieces, strips, tile: tile.matrix() };
        for first in (0..elements).step_by(tile_elements) {
            let these = first..elements.min(first + tile_elements);
            // SAFETY: the elements lie in a row, and they and the cells fit both scratch matrices.
            unsafe {
                match direction {
                    Direction::Gather => band.gather(writer, these, strip.matrix()),
                    Direction::Scatter => band.scatter(writer, these, elements, strip.matrix()),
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

fn strips(part: &Part, plane: &Plane, rows: Range<usize>) -> Vec<Strip> {
    let starts = rows.clone().filter(|&row| row == rows.start || row % STRIP_ROWS == 0);
    let strip = |row: usize| Strip {
        in_payload: Matrix {
            start: part.row_address(plane, row) as *mut u8,
            stride: plane.stored_bytes(),
        },
        column: row - rows.start,
        rows: (row + 1).next_multiple_of(STRIP_ROWS).min(rows.end) - row,
    };
    starts.map(strip).collect()
}

/// The cells of one tile, as both sides see them.
struct Band<'a> {
    plane: &'a Plane,
    /// Of an element.
    size: usize,
    pieces: Vec<Piece>,
    strips: Vec<Strip>,
    tile: Matrix,
}

impl Band<'_> {
    /// # Safety
    ///
    /// That of the job. The plane has these elements, the tile has a row for each, and a strip of
    /// them fits `turned`.
    unsafe fn gather(
        &self,
        writer: &mut Writer<impl Moves + Arithmetic>,
        elements: Range<usize>,
        turned: Matrix,
    ) {
        let Self { size, tile, .. } = *self;
        for (line, element) in elements.clone().enumerate() {
            for Piece { in_cache, in_tile, bytes } in &self.pieces {
                writer
                    .processor
                    .prefetch(in_cache.at(element + PREFETCH_ELEMENTS, 0).start, *bytes);
                let (to, from) = (tile.at(line, *in_tile), in_cache.at(element, 0));
                // SAFETY: the piece is contiguous, as it ends with its stream.
                unsafe { moves::copy(to.start, from.start, *bytes) };
            }
        }
        for strip in &self.strips {
            let extent = Extent { rows: elements.len(), columns: strip.rows, element_bytes: size };
            // SAFETY: both matrices are scratch of at least that extent.
            unsafe { writer.processor.transpose(turned, tile.at(0, strip.column * size), extent) };
            for row in 0..strip.rows {
                let (to, from) =
                    (strip.in_payload.at(row, self.stored(elements.start)), turned.at(row, 0));
                // SAFETY: the elements lie in a row of the payload.
                unsafe { writer.write(Span::warm(to.start, from.start, elements.len() * size)) };
            }
        }
    }

    /// # Safety
    ///
    /// That of the job. The plane has these elements, and the tile has a row for each.
    unsafe fn scatter(
        &self,
        writer: &mut Writer<impl Moves + Arithmetic>,
        elements: Range<usize>,
        row_elements: usize,
        wide: Matrix,
    ) {
        let Self { size, tile, .. } = *self;
        for (index, strip) in self.strips.iter().enumerate() {
            if let (0, Some(next)) = (elements.start, self.strips.get(index + 1)) {
                self.prefetch(writer.processor, next, &elements);
            }
            let extent = Extent { rows: strip.rows, columns: elements.len(), element_bytes: size };
            let mut from = strip.in_payload.at(0, self.stored(elements.start));
            if let Conversion::Dequantize(to) = writer.conversion {
                for row in 0..strip.rows {
                    unsafe {
                        writer.processor.dequantize(
                            Span::warm(
                                wide.at(row, 0).start,
                                from.at(row, 0).start,
                                self.stored(elements.len()),
                            ),
                            to,
                            Stores::Cached,
                        )
                    }
                }
                from = wide;
            }
            // SAFETY: the strip lies in a page, and its columns in the tile.
            unsafe { writer.processor.transpose(tile.at(0, strip.column * size), from, extent) };
        }
        // The next tile is fetched strip by strip, so that memory reads while it writes this one.
        let next = elements.end..row_elements.min(elements.end + elements.len());
        let mut unfetched = self.strips.iter();
        let pace = elements.len().div_ceil(self.strips.len());
        for (line, element) in elements.enumerate() {
            if let Some(strip) = (line % pace == 0).then(|| unfetched.next()).flatten() {
                self.prefetch(writer.processor, strip, &next);
            }
            for Piece { in_cache, in_tile, bytes } in &self.pieces {
                let (to, from) = (in_cache.at(element, 0), tile.at(line, *in_tile));
                // SAFETY: the piece is contiguous, as it ends with its stream.
                unsafe { writer.copy(Span::warm(to.start, from.start, *bytes)) };
            }
        }
    }

    fn stored(&self, elements: usize) -> usize {
        match self.plane.codec {
            crate::kernels::Codec::Native => elements * self.size,
            _ => elements / 32 * 34,
        }
    }
    fn prefetch(&self, processor: impl Moves, strip: &Strip, elements: &Range<usize>) {
        for row in 0..strip.rows {
            let start = strip.in_payload.at(row, self.stored(elements.start)).start;
            processor.prefetch(start, self.stored(elements.len()));
        }
    }
}
