//! Paged KV copy in runs of consecutive cells. Rows are converted and turned in the same pass.

mod transposed;

use crate::PAGE_ROWS;
use crate::kernels::arithmetic::Arithmetic;
use crate::kernels::moves::Moves;
use crate::kernels::runs::{Run, runs};
use crate::kernels::span::{Span, Stores};
use crate::kernels::turning::Turning;
use crate::kernels::writer::{Conversion, Writer};
use crate::kernels::{Codec, Layout, Part, Plane, threads};

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Gather,
    Scatter,
}

/// # Safety
///
/// That of [`crate::kernels::Kernels::gather`], on host memory.
pub(in crate::kernels) unsafe fn gather(
    processor: impl Moves + Arithmetic,
    planes: &[Plane],
    parts: &[Part],
) {
    let conversion = |plane: &Plane| match plane.codec {
        Codec::Native => Conversion::None,
        Codec::Q8_0 => Conversion::Quantize(plane.element),
    };
    let planes: Vec<_> = planes.iter().map(|plane| (plane, conversion(plane))).collect();
    // SAFETY: the caller's guarantees are passed on.
    unsafe { copy(processor, Direction::Gather, &planes, parts) }
}

/// # Safety
///
/// That of [`crate::kernels::Kernels::scatter`], on host memory.
pub(in crate::kernels) unsafe fn scatter(
    processor: impl Moves + Arithmetic,
    planes: &[Plane],
    parts: &[Part],
    shift: i32,
) {
    let turnings = Turning::of_each(planes, shift, Plane::stored_element);
    let planes =
        planes.iter().zip(&turnings).map(|(plane, turning)| match (turning, plane.codec) {
            (Some(turning), _) => (plane, Conversion::Turn(turning)),
            (None, Codec::Native) => (plane, Conversion::None),
            (None, Codec::Q8_0) => (plane, Conversion::Dequantize(plane.element)),
        });
    // SAFETY: the caller's guarantees are passed on.
    unsafe { copy(processor, Direction::Scatter, &Vec::from_iter(planes), parts) }
}

/// # Safety
///
/// That of the call that goes in this direction.
unsafe fn copy(
    processor: impl Moves + Arithmetic,
    direction: Direction,
    planes: &[(&Plane, Conversion)],
    parts: &[Part],
) {
    let cells: usize = parts.iter().map(|part| part.cells.len()).sum();
    let bytes = cells * planes.iter().map(|(plane, _)| plane.row_bytes).sum::<usize>();
    let runs_of = |part: &Part| runs(part.cells, part.first_row, |row, _| row % PAGE_ROWS == 0);
    let runs: Vec<_> = parts.iter().map(runs_of).collect();

    threads::for_each(parts.len() * planes.len(), bytes, |task| {
        let (part, (plane, conversion)) = (task / planes.len(), planes[task % planes.len()]);
        let (part, runs) = (&parts[part], &runs[part]);
        let mut writer = Writer::new(processor, plane, conversion, Stores::for_call(bytes));
        // SAFETY: tasks overlap neither in the cache nor in a payload, and each has one thread.
        unsafe {
            match plane.layout {
                Layout::Rows => copy_rows(&mut writer, direction, plane, part, runs),
                Layout::Transposed { .. } => transposed::copy(&mut writer, direction, plane, part),
            }
        }
    });
}

/// # Safety
///
/// That of [`copy`]. The runs are the part's, and end with their page.
unsafe fn copy_rows(
    writer: &mut Writer<impl Moves + Arithmetic>,
    direction: Direction,
    plane: &Plane,
    part: &Part,
    runs: &[Run],
) {
    let in_cache = |row: usize| plane.address + plane.cell_offset(part.cells[row - part.first_row]);
    let in_payload = |row: usize| part.row_address(plane, row);
    let end = part.first_row + part.cells.len();
    let mut write = |row_bytes, to: &dyn Fn(usize) -> usize, from: &dyn Fn(usize) -> usize| {
        for run in runs {
            let ahead = run.ahead(row_bytes, |row| (row < end).then(|| from(row)));
            let (to, from) = (to(run.row) as *mut u8, from(run.row) as *const u8);
            // SAFETY: a run is contiguous on both sides.
            unsafe { writer.write(Span { to, from, bytes: run.rows * row_bytes, ahead }) };
        }
    };
    match direction {
        Direction::Gather => write(plane.row_bytes, &in_payload, &in_cache),
        Direction::Scatter => write(plane.stored_bytes(), &in_cache, &in_payload),
    }
}
