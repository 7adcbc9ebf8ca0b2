//! A host program's KV cache behind safe calls: its planes, and the back ends that reach them.

use std::ops::Range;
use std::sync::Arc;

use crate::kernels::{Cell, KernelError, Kernels, Plane};
use crate::{PAGE_ROWS, Shape};

/// Planes that one back end reaches.
pub struct PlaneGroup {
    /// The back end.
    pub kernels: Arc<dyn Kernels>,
    /// Its planes.
    pub planes: Vec<Plane>,
    /// Whether they lie in host memory, where a call costs nothing beyond its bytes.
    pub in_host_memory: bool,
}

/// All planes of a KV cache, which may be spread over several devices.
pub struct KvCache {
    groups: Vec<PlaneGroup>,
    token_bytes: usize,
    cells: usize,
}

impl KvCache {
    /// Takes over a list of planes, whose offsets must tile a token's bytes.
    ///
    /// # Safety
    ///
    /// Each plane must describe memory that its back end reaches, and that is live whenever a
    /// method is called. Nobody may write a cell while it is gathered, or use one while it is
    /// scattered to.
    pub unsafe fn new(groups: Vec<PlaneGroup>) -> Self {
        let mut planes: Vec<&Plane> = groups.iter().flat_map(|group| &group.planes).collect();
        planes.sort_by_key(|plane| plane.offset);
        let token_bytes = planes.iter().fold(0, |offset, plane| {
            assert_eq!(plane.offset, offset, "planes must tile a token's bytes");
            offset + plane.row_bytes
        });
        let cells = planes.iter().map(|plane| plane.cells).min().unwrap_or(0);
        Self { groups, token_bytes, cells }
    }

    /// The layout of a payload with this many rows.
    pub fn shape(&self, rows: usize) -> Shape {
        Shape { rows, token_bytes: self.token_bytes }
    }

    /// The size of one token's rows in all planes together.
    pub fn token_bytes(&self) -> usize {
        self.token_bytes
    }

    /// How many tokens fit in `bytes`, in whole pages and at least one.
    pub fn rows_within(&self, bytes: usize) -> usize {
        (bytes / self.shape(PAGE_ROWS).bytes()).max(1) * PAGE_ROWS
    }

    /// Whether all planes lie in host memory.
    pub fn in_host_memory(&self) -> bool {
        self.groups.iter().all(|group| group.in_host_memory)
    }

    /// The back ends' names, for logs.
    pub fn back_ends(&self) -> String {
        let mut names: Vec<_> = self.groups.iter().map(|group| group.kernels.name()).collect();
        names.sort_unstable();
        names.dedup();
        names.join("+")
    }

    /// Copies cells to a payload with one row for each.
    pub fn gather(&self, cells: &[Cell], payload: &mut [u8]) -> Result<(), KernelError> {
        let shape = self.shape(cells.len());
        assert_eq!(payload.len(), shape.bytes());
        self.check(cells)?;
        self.groups.iter().try_for_each(|group| {
            // SAFETY: sizes and cells were just checked, and `new` vouches for the planes.
            unsafe { group.kernels.gather(&group.planes, cells, payload, shape) }
        })
    }

    /// Copies a payload's rows, from `first_row` on, to distinct cells.
    pub fn scatter(
        &self,
        cells: &[Cell],
        payload: &[u8],
        first_row: usize,
    ) -> Result<(), KernelError> {
        let shape = self.shape_of(payload);
        assert!(first_row + cells.len() <= shape.rows);
        self.check(cells)?;
        self.groups.iter().try_for_each(|group| {
            // SAFETY: sizes and cells were just checked, and `new` vouches for the planes.
            unsafe { group.kernels.scatter(&group.planes, cells, payload, shape, first_row) }
        })
    }

    /// Copies some rows of one payload to a payload of their own.
    pub fn slice(&self, payload: &[u8], rows: Range<usize>, slice: &mut [u8]) {
        let (from, to) = (self.shape_of(payload), self.shape(rows.len()));
        for &Plane { offset, row_bytes, .. } in self.groups.iter().flat_map(|group| &group.planes) {
            for (index, row) in rows.clone().enumerate() {
                let source = &payload[from.row_offset(row, offset, row_bytes)..][..row_bytes];
                slice[to.row_offset(index, offset, row_bytes)..][..row_bytes]
                    .copy_from_slice(source);
            }
        }
    }

    fn shape_of(&self, payload: &[u8]) -> Shape {
        let shape = self.shape(payload.len() / self.token_bytes);
        assert_eq!(payload.len(), shape.bytes());
        shape
    }

    fn check(&self, cells: &[Cell]) -> Result<(), KernelError> {
        match cells.iter().find(|cell| cell.index() >= self.cells) {
            Some(cell) => Err(KernelError(format!("cell {} is outside the KV cache", cell.0))),
            None => Ok(()),
        }
    }
}
