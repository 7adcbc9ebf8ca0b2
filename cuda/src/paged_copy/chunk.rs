//! Cuts a copy into chunks that fit a staging slot, and lays each one out for the kernel.
//!
//! A slot holds the table of planes, then the cells, then each plane's rows.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use kvkeep_engine::kernels::{Cell, KernelError, Layout, Plane};
use kvkeep_engine::{PAGE_ROWS, Shape};

use crate::driver::Result;

/// The rows and the threads of one of the kernel's blocks.
const TILE_ROWS: usize = 32;
pub(super) const THREADS: u32 = 256;

/// The kernel's widest access.
const WIDEST: usize = 16;

/// What a plane takes of a slot besides its rows.
const PLANE_OVERHEAD: usize = size_of::<KernelPlane>() + WIDEST;

/// The kernel's `Plane`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KernelPlane {
    cache: u64,
    staged: u64,
    stream_bytes: u64,
    stream_cells: u32,
    row_bytes: u32,
    element_bytes: u64,
}

/// The kernel's `Chunk`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct KernelChunk {
    planes: u64,
    cells: u64,
    rows: u64,
}

/// The work of one launch: at least one row of at least one plane.
pub(super) struct Chunk<'a> {
    planes: &'a [Plane],
    cells: &'a [Cell],
    /// The payload's row for the first cell.
    first_row: usize,
}

/// Cuts by rows, and by planes too if a tile of them all would not fit.
pub(super) fn split<'a>(
    mut planes: &'a [Plane],
    cells: &'a [Cell],
    first_row: usize,
    slot_bytes: usize,
) -> Result<Vec<Chunk<'a>>> {
    let mut chunks = Vec::new();
    while !planes.is_empty() && !cells.is_empty() {
        let (count, rows) = what_fits(planes, cells.len().min(TILE_ROWS), slot_bytes);
        let (group, rest) = planes.split_at(count);
        if rows == 0 {
            let bytes = group[0].row_bytes;
            return Err(KernelError(format!("a row of {bytes} bytes is too large to stage")));
        }
        let parts = cells.chunks(rows).zip((first_row..).step_by(rows));
        chunks.extend(parts.map(|(cells, first_row)| Chunk { planes: group, cells, first_row }));
        planes = rest;
    }
    Ok(chunks)
}

/// How many of the planes fit with `wanted_rows` each (at least one), and with how many rows.
fn what_fits(planes: &[Plane], wanted_rows: usize, slot_bytes: usize) -> (usize, usize) {
    let (mut count, mut rows, mut row_bytes) = (0, 0, size_of::<Cell>());
    for plane in planes {
        row_bytes += plane.row_bytes;
        let fitting = slot_bytes.saturating_sub((count + 1) * PLANE_OVERHEAD) / row_bytes;
        if count > 0 && fitting < wanted_rows {
            break;
        }
        (count, rows) = (count + 1, fitting);
    }
    (count, if rows > TILE_ROWS { rows - rows % TILE_ROWS } else { rows })
}

impl Chunk<'_> {
    /// The kernel's blocks: tiles by planes.
    pub fn grid(&self) -> (u32, u32) {
        (self.cells.len().div_ceil(TILE_ROWS) as u32, self.planes.len() as u32)
    }

    /// The kernel's argument, for a slot at this address on the GPU.
    pub fn at(&self, slot: u64) -> KernelChunk {
        let cells = slot + self.cells_in_slot().start as u64;
        KernelChunk { planes: slot, cells, rows: self.cells.len() as u64 }
    }

    /// Writes the planes and cells to the host's side of a slot that lies at `address` on the GPU.
    pub fn write_tables(&self, slot: &mut [u8], address: u64) {
        let entries = slot.chunks_exact_mut(size_of::<KernelPlane>());
        for (entry, (plane, staged)) in entries.zip(self.planes_in_slot()) {
            let mut described = KernelPlane {
                cache: plane.address as u64,
                staged: address + staged.start as u64,
                row_bytes: plane.row_bytes as u32,
                ..KernelPlane::zeroed()
            };
            if let Layout::Transposed { element_bytes, stream_cells, stream_bytes } = plane.layout {
                described.element_bytes = element_bytes as u64;
                described.stream_cells = stream_cells as u32;
                described.stream_bytes = stream_bytes as u64;
            }
            entry.copy_from_slice(bytemuck::bytes_of(&described));
        }
        slot[self.cells_in_slot()].copy_from_slice(bytemuck::cast_slice(self.cells));
    }

    /// The part of a slot behind the tables.
    pub fn rows_in_slot(&self) -> Range<usize> {
        let start = self.cells_in_slot().end;
        start..self.planes_in_slot().last().map_or(start, |(_, staged)| staged.end)
    }

    /// Visits the bytes of each plane and page, in the slot and in the payload.
    pub fn for_each_piece(&self, shape: Shape, mut visit: impl FnMut(Range<usize>, Range<usize>)) {
        let end = self.first_row + self.cells.len();
        for (plane, staged) in self.planes_in_slot() {
            let mut row = self.first_row;
            while row < end {
                let rows = shape.page_rows(row / PAGE_ROWS).end.min(end) - row;
                let bytes = rows * plane.row_bytes;
                let in_slot = staged.start + (row - self.first_row) * plane.row_bytes;
                let in_payload = shape.row_offset(row, plane.offset, plane.row_bytes);
                visit(in_slot..in_slot + bytes, in_payload..in_payload + bytes);
                row += rows;
            }
        }
    }

    fn cells_in_slot(&self) -> Range<usize> {
        let start = self.planes.len() * size_of::<KernelPlane>();
        start..start + size_of_val(self.cells)
    }

    /// Each plane's rows. They are as misaligned as its first cell, so that a run of consecutive
    /// cells gets the widest access whatever the size of a row.
    fn planes_in_slot(&self) -> impl Iterator<Item = (&Plane, Range<usize>)> {
        self.planes.iter().scan(self.cells_in_slot().end, |end, plane| {
            let aligned_like = match plane.layout {
                Layout::Rows => plane.address + plane.cell_offset(self.cells[0]),
                Layout::Transposed { .. } => 0,
            };
            let start = *end + aligned_like.wrapping_sub(*end) % WIDEST;
            *end = start + self.cells.len() * plane.row_bytes;
            Some((plane, start..*end))
        })
    }
}
