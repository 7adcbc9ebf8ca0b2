//! Paged KV copy through ggml's tensor calls, for memory that our kernels cannot reach.

use std::ptr;

use kvkeep_engine::Shape;
use kvkeep_engine::kernels::{Cell, KernelError, Kernels, Layout, Plane};

use crate::sys::bindings::ggml_tensor;
use crate::sys::real;

/// The back end that works on all of ggml's. A plane's address is that of its tensor's record.
///
/// A call to ggml may cost a round trip to the device, so each covers a whole run of cells. Unlike
/// our own kernels, it must not run while the host is inside llama.cpp.
pub struct TensorCalls {
    has_2d_calls: bool,
}

/// Consecutive cells of one stream, whose bytes are `lines` equal pieces of the tensor.
struct Run<'a> {
    plane: &'a Plane,
    first_row: usize,
    rows: usize,
    offset: usize,
    lines: usize,
    line_bytes: usize,
    line_stride: usize,
}

impl TensorCalls {
    pub fn new() -> Self {
        let calls = ["ggml_backend_tensor_get_2d", "ggml_backend_tensor_set_2d"];
        Self { has_2d_calls: calls.iter().all(|name| real::address_of(name).is_some()) }
    }

    /// # Safety
    ///
    /// The run lies within a live tensor, and `buffer` has its size.
    unsafe fn transfer(&self, run: &Run<'_>, buffer: &mut [u8], to_tensor: bool) {
        let Run { offset, lines, line_bytes: size, line_stride: stride, .. } = *run;
        let tensor = ptr::with_exposed_provenance_mut::<ggml_tensor>(run.plane.address);
        if lines > 1 && self.has_2d_calls {
            let data = buffer.as_mut_ptr().cast();
            // SAFETY: the caller vouches for the tensor and the sizes.
            return unsafe {
                match to_tensor {
                    true => real::ggml_backend_tensor_set_2d(
                        tensor, data, offset, size, lines, stride, size,
                    ),
                    false => real::ggml_backend_tensor_get_2d(
                        tensor, data, offset, size, lines, stride, size,
                    ),
                }
            };
        }
        for (index, line) in buffer.chunks_exact_mut(size).enumerate() {
            let (data, offset) = (line.as_mut_ptr().cast(), offset + index * stride);
            // SAFETY: as above.
            unsafe {
                match to_tensor {
                    true => real::ggml_backend_tensor_set(tensor, data, offset, size),
                    false => real::ggml_backend_tensor_get(tensor, data, offset, size),
                }
            }
        }
    }
}

impl Run<'_> {
    /// Visits each contiguous piece with its offset in the run's bytes and in the payload.
    fn for_each_piece(&self, shape: Shape, mut visit: impl FnMut(usize, usize, usize)) {
        let (size, _) = self.plane.pieces();
        for row in 0..self.rows {
            let start =
                shape.row_offset(self.first_row + row, self.plane.offset, self.plane.row_bytes);
            for line in 0..self.lines {
                visit(line * self.line_bytes + row * size, start + line * size, size);
            }
        }
    }
}

fn runs<'a>(
    plane: &'a Plane,
    cells: &'a [Cell],
    first_row: usize,
) -> impl Iterator<Item = Run<'a>> {
    let (size, line_stride) = plane.pieces();
    let starts_stream = move |cell: &Cell| match plane.layout {
        Layout::Rows => false,
        Layout::Transposed { stream_cells, .. } => cell.index().is_multiple_of(stream_cells),
    };
    let groups = cells.chunk_by(move |a, b| a.index() + 1 == b.index() && !starts_stream(b));
    groups.scan(first_row, move |next_row, cells| {
        let (first_row, rows) = (*next_row, cells.len());
        *next_row += rows;
        let (offset, lines) = (plane.cell_offset(cells[0]), plane.row_bytes / size);
        Some(Run { plane, first_row, rows, offset, lines, line_bytes: rows * size, line_stride })
    })
}

/// ggml does not promise that two threads may call on one device.
static ONE_AT_A_TIME: parking_lot::Mutex<Vec<u8>> = parking_lot::Mutex::new(Vec::new());

impl Kernels for TensorCalls {
    fn name(&self) -> &'static str {
        "ggml"
    }

    unsafe fn gather(
        &self,
        planes: &[Plane],
        cells: &[Cell],
        payload: &mut [u8],
        shape: Shape,
    ) -> Result<(), KernelError> {
        let mut buffer = ONE_AT_A_TIME.lock();
        for run in planes.iter().flat_map(|plane| runs(plane, cells, 0)) {
            buffer.resize(run.lines * run.line_bytes, 0);
            // SAFETY: the caller vouches for the plane and the cells.
            unsafe { self.transfer(&run, &mut buffer, false) };
            run.for_each_piece(shape, |from, to, size| {
                payload[to..][..size].copy_from_slice(&buffer[from..][..size]);
            });
        }
        Ok(())
    }

    unsafe fn scatter(
        &self,
        planes: &[Plane],
        cells: &[Cell],
        payload: &[u8],
        shape: Shape,
        first_row: usize,
    ) -> Result<(), KernelError> {
        let mut buffer = ONE_AT_A_TIME.lock();
        for run in planes.iter().flat_map(|plane| runs(plane, cells, first_row)) {
            buffer.resize(run.lines * run.line_bytes, 0);
            run.for_each_piece(shape, |to, from, size| {
                buffer[to..][..size].copy_from_slice(&payload[from..][..size]);
            });
            // SAFETY: the caller vouches for the plane and the cells.
            unsafe { self.transfer(&run, &mut buffer, true) };
        }
        Ok(())
    }
}
