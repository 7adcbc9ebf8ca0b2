//! Gathers from a transposed plane. A tile has a row for each of a few cells, with a *band* of
//! their elements.

use std::ops::Range;
use std::{mem, slice};

use super::{SIDE, Section, extent, pieces, split, stored_bytes, strips};
use crate::kernels::arithmetic::Arithmetic;
use crate::kernels::matrix::Matrix;
use crate::kernels::moves::Moves;
use crate::kernels::scratch::ScratchMatrix;
use crate::kernels::span::Span;
use crate::kernels::writer::Writer;
use crate::kernels::{Codec, Part, Plane};

/// The elements in a band. Two bands of all cells fit the second-level cache.
const BAND: usize = 4 * SIDE;

/// Each band is prefetched while the one before it is moved. After the last comes the first of the
/// `next` plane.
///
/// # Safety
///
/// That of [`crate::kernels::Kernels::gather`], for this plane and this part.
pub(in crate::kernels) unsafe fn gather(
    writer: &mut Writer<impl Moves + Arithmetic>,
    plane: &Plane,
    part: &Part,
    next: &Plane,
) {
    let processor = writer.processor;
    let size = plane.pieces().0;
    let later = pieces(next, part);
    let pieces = pieces(plane, part);
    let strips = strips(plane, part);
    let row_elements = plane.row_bytes / size;
    let fetch = |element: usize| match element.checked_sub(row_elements) {
        None => prefetch(processor, &pieces, element, size),
        Some(element) => prefetch(processor, &later, element, next.pieces().0),
    };
    let pace = SIDE.div_ceil(strips.len());

    let mut scratch = ScratchMatrix::new(3, SIDE * BAND * size);
    let scratch = scratch.matrix();
    let [mut empty, mut full, floats] = [0, 1, 2].map(|tile| scratch.at(tile, 0).start);
    let mut unwritten = Unwritten::default();
    let quantizes = plane.codec == Codec::Q8_0;

    for band in split(0..row_elements, BAND) {
        let mut unfetched = band.start + BAND..band.end + BAND;
        for strip in &strips {
            let start = if quantizes { floats } else { empty };
            let tile = Matrix { start, stride: band.len() * size };
            for these in split(band.clone(), SIDE) {
                unfetched.by_ref().take(pace).for_each(fetch);
                for Section { cells, elements } in within(&pieces, &strip.cells, size) {
                    let row = cells.start - strip.cells.start;
                    let to = tile.at(row, (these.start - band.start) * size);
                    let extent = extent(these.len(), cells.len(), size);
                    // SAFETY: the piece has these elements, and the tile was made to fit them.
                    unsafe { processor.transpose(to, elements.at(these.start, 0), extent) };
                }
                // SAFETY: those rows are in the other tile.
                unsafe { unwritten.write(writer, SIDE * SIDE / BAND) };
            }
            // SAFETY: as above. A band that is quantized is whole groups, and they shrink.
            unsafe {
                unwritten.write(writer, SIDE);
                if quantizes {
                    let span = Span::new(empty, floats, strip.cells.len() * tile.stride);
                    processor.quantize(span, plane.element);
                }
                let bytes = strip.cells.len() * stored_bytes(plane, band.len());
                writer.scan(slice::from_raw_parts(empty, bytes));
            }
            mem::swap(&mut empty, &mut full);
            unwritten = Unwritten {
                to: strip.elements.at(0, stored_bytes(plane, band.start)),
                from: Matrix { start: full, stride: stored_bytes(plane, band.len()) },
                rows: 0..strip.cells.len(),
            };
        }
    }
    // SAFETY: the last tile has just been filled.
    unsafe { unwritten.write(writer, SIDE) };
}

/// A tile's rows that have yet to reach the payload. The tile has no gaps.
#[derive(Default)]
struct Unwritten {
    to: Matrix,
    from: Matrix,
    rows: Range<usize>,
}

impl Unwritten {
    /// Writes up to `count` of them.
    ///
    /// # Safety
    ///
    /// That of [`Writer::copy`], for each row.
    #[inline]
    unsafe fn write(&mut self, writer: &Writer<impl Moves + Arithmetic>, count: usize) {
        for row in self.rows.by_ref().take(count) {
            let to = self.to.at(row, 0);
            let from = self.from.at(row, 0);
            writer.processor.prefetch_ends(to.at(SIDE, 0).start, from.stride);
            // SAFETY: the caller vouches for both sides.
            unsafe { writer.copy(Span::new(to.start, from.start, from.stride)) };
        }
    }
}

/// Asks for one element of all cells.
#[inline]
fn prefetch(processor: impl Moves, pieces: &[Section], element: usize, size: usize) {
    for Section { cells, elements } in pieces {
        processor.prefetch_all(elements.at(element, 0).start, cells.len() * size);
    }
}

/// What the pieces have of these cells.
#[inline]
fn within(pieces: &[Section], cells: &Range<usize>, size: usize) -> impl Iterator<Item = Section> {
    let first = pieces.partition_point(|piece| piece.cells.end <= cells.start);
    let pieces = pieces[first..].iter().take_while(|piece| piece.cells.start < cells.end);
    pieces.map(move |piece| {
        let cells = piece.cells.start.max(cells.start)..piece.cells.end.min(cells.end);
        let elements = piece.elements.at(0, (cells.start - piece.cells.start) * size);
        Section { cells, elements }
    })
}
