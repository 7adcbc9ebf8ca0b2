//! A host program's KV cache behind safe calls: its planes, and the back ends that reach them.
//!
//! Each call checks all that it was given before any back end writes a byte.

mod bands;
mod codec;
mod finite;
mod layout_only;

use std::ops::Range;
use std::sync::Arc;

use crate::counters::{self, Counter, Fault};
use crate::kernels::{Cell, Codec, KernelError, Kernels, MovePlan, Part, Place, Plane, Values};
use crate::{Key, KeyBuilder, PAGE_ROWS, Payload, PayloadMut, Rows, Shape, parallel};

/// A scatter of this size is worth a thread for each device.
const PARALLEL_BYTES: usize = 16 << 20;

/// Planes that one back end reaches.
pub struct PlaneGroup {
    /// The back end.
    pub kernels: Arc<dyn Kernels>,
    /// Its planes.
    pub planes: Vec<Plane>,
    /// Where they lie. `None` if only ggml knows.
    pub place: Option<Place>,
}

/// All planes of a KV cache, which may be spread over several devices.
pub struct KvCache {
    groups: Vec<PlaneGroup>,
    token_bytes: usize,
    cells: usize,
    /// If it is a part of another cache: each plane's offset in that one's payloads.
    origins: Vec<usize>,
}

impl KvCache {
    /// The cache of a model whose whole state is a checkpoint. Its blocks have tokens and no bytes,
    /// and tell which prefixes are known.
    pub fn without_planes() -> Self {
        Self { groups: Vec::new(), token_bytes: 0, cells: 0, origins: Vec::new() }
    }

    /// Takes over a list of planes, whose stored rows must tile a token's bytes.
    ///
    /// # Safety
    ///
    /// Each plane must describe memory of its own that its back end reaches, and that is live
    /// whenever a method is called. Nobody may write a cell while a call reads it, or use one while
    /// a call writes it.
    pub unsafe fn new(groups: Vec<PlaneGroup>) -> Result<Self, KernelError> {
        let mut planes: Vec<&Plane> = groups.iter().flat_map(|group| &group.planes).collect();
        planes.sort_by_key(|plane| plane.offset);
        let token_bytes = planes.iter().try_fold(0, |offset, plane| {
            plane.check()?;
            require!(plane.offset == offset, "a plane is stored at {}, not {offset}", plane.offset);
            Ok(offset + plane.stored_bytes())
        })?;
        let cells = planes.iter().map(|plane| plane.cells).min();
        let cells = cells.ok_or_else(|| KernelError("the KV cache has no planes".into()))?;
        Ok(Self { groups, token_bytes, cells, origins: Vec::new() })
    }

    /// The layout of a payload with this many rows.
    pub fn shape(&self, rows: usize) -> Shape {
        Shape { rows, token_bytes: self.token_bytes }
    }

    /// The size of one token's stored rows in all planes together.
    pub fn token_bytes(&self) -> usize {
        self.token_bytes
    }

    /// How many tokens fit in `bytes`, in whole pages and at least one.
    pub fn rows_within(&self, bytes: usize) -> usize {
        (bytes / self.shape(PAGE_ROWS).bytes().max(1)).max(1) * PAGE_ROWS
    }

    /// Whether all planes lie in host memory, where a call costs nothing beyond its bytes.
    pub fn in_host_memory(&self) -> bool {
        self.groups.iter().all(|group| group.place == Some(Place::Heap))
    }

    /// The first GPU that has planes of it.
    pub fn gpu(&self) -> Option<usize> {
        self.groups.iter().find_map(|group| match group.place {
            Some(Place::Gpu(gpu)) => Some(gpu),
            _ => None,
        })
    }

    /// Whether one of its back ends has failed for good.
    pub fn is_off(&self) -> bool {
        self.groups.iter().any(|group| group.kernels.is_off())
    }

    /// Logs a failed call, unless it has turned a back end off, which says so itself.
    pub fn warn(&self, consequence: &str, error: &KernelError) {
        counters::add(Counter::Errors(Fault::BackEnd), 1);
        if !self.is_off() {
            log::warn!("{consequence}: {error}");
        }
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
        self.gather_all(vec![(cells, payload.into())])
    }

    /// As [`Self::gather`], for several payloads at once.
    pub fn gather_all(&self, payloads: Vec<(&[Cell], PayloadMut)>) -> Result<(), KernelError> {
        self.gather_and_scan(payloads).map(drop)
    }

    fn gather_and_scan(&self, payloads: Vec<(&[Cell], PayloadMut)>) -> Result<Values, KernelError> {
        let mut parts = Vec::new();
        for &(cells, PayloadMut(payload)) in &payloads {
            let part = self.part(Rows { payload, first_row: 0, cells })?;
            let rows = part.shape.rows;
            require!(rows == cells.len(), "{} cells do not fill {rows} rows", cells.len());
            parts.push(part);
        }
        self.check_alignment(&parts, 0)?;
        self.groups.iter().try_fold(Values::Finite, |values, group| {
            // SAFETY: the parts were just checked, and `new` vouches for the planes.
            Ok(values.max(unsafe { group.kernels.gather(&group.planes, &parts) }?))
        })
    }

    /// Copies a payload's rows, from `first_row` on, to distinct cells.
    pub fn scatter(
        &self,
        cells: &[Cell],
        payload: &[u8],
        first_row: usize,
    ) -> Result<(), KernelError> {
        self.scatter_all(&[Rows { payload: payload.into(), first_row, cells }], 0)
    }

    /// As [`Self::scatter`], for several payloads at once. Keys are rotated on their way, to lie
    /// `shift` positions later.
    pub fn scatter_all(&self, rows: &[Rows], shift: i32) -> Result<(), KernelError> {
        self.check_shift(shift)?;
        let parts: Vec<_> = rows.iter().map(|rows| self.part(*rows)).collect::<Result<_, _>>()?;
        self.check_alignment(&parts, shift)?;
        check_distinct(&Vec::from_iter(rows.iter().map(|rows| rows.cells)))?;
        let threads = self.threads_for(parts.iter().map(|part| part.cells.len()).sum());
        let scatter = |index| {
            let PlaneGroup { kernels, planes, .. } = &self.groups[index];
            // SAFETY: the parts and the shift were just checked, and `new` vouches for the planes.
            unsafe { kernels.scatter(planes, &parts, shift) }
        };
        parallel::map(self.groups.len(), threads, scatter).into_iter().collect()
    }

    /// Rotates the keys in distinct cells to lie `shift` positions later.
    pub fn rope(&self, cells: &[Cell], shift: i32) -> Result<(), KernelError> {
        self.check_shift(shift)?;
        self.check_alignment(&[], shift)?;
        self.check_end(Cell::needed_for(cells))?;
        check_distinct(&[cells])?;
        // SAFETY: the cells and the shift were just checked, and `new` vouches for the planes.
        self.groups.iter().try_for_each(|g| unsafe { g.kernels.rope(&g.planes, cells, shift) })
    }

    /// Makes a plan's moves in every plane.
    pub fn defrag(&self, plan: &MovePlan) -> Result<(), KernelError> {
        self.check_end(plan.cells())?;
        // SAFETY: the cells were just checked, and `new` vouches for the planes.
        self.groups.iter().try_for_each(|g| unsafe { g.kernels.defrag(&g.planes, plan) })
    }

    /// Copies some rows of one payload to a payload of their own.
    pub fn slice(&self, payload: &[u8], rows: Range<usize>, slice: &mut [u8]) {
        self.copy_rows(payload, rows, slice, 0);
    }

    /// How many threads a scatter of this many rows is worth: one for each device, if it is large.
    /// Memory that only ggml knows stays with the calling thread.
    pub(crate) fn threads_for(&self, rows: usize) -> usize {
        let is_large = self.shape(rows).bytes() >= PARALLEL_BYTES;
        if is_large && self.groups.iter().all(|g| g.place.is_some()) {
            self.groups.len()
        } else {
            1
        }
    }

    /// A copy for another thread. It is the same memory, so what `new` asks holds for calls to it too.
    pub(crate) fn alias(&self) -> Self {
        let copy = |PlaneGroup { kernels, planes, place }: &PlaneGroup| PlaneGroup {
            kernels: Arc::clone(kernels),
            planes: planes.clone(),
            place: *place,
        };
        let groups = self.groups.iter().map(copy).collect();
        Self { groups, origins: self.origins.clone(), ..*self }
    }

    /// A cache for each group, whose payloads hold that group's planes alone. They are the same
    /// memory, so what `new` asks holds for calls to them too.
    pub(crate) fn split(&self) -> Vec<Self> {
        let part = |PlaneGroup { kernels, planes, place }: &PlaneGroup| {
            let mut planes = planes.clone();
            let mut token_bytes = 0;
            planes.sort_by_key(|plane| plane.offset);
            let origins = planes.iter().map(|plane| plane.offset).collect();
            for plane in &mut planes {
                plane.offset = token_bytes;
                token_bytes += plane.stored_bytes();
            }
            let groups = vec![PlaneGroup { kernels: Arc::clone(kernels), planes, place: *place }];
            Self { groups, token_bytes, cells: self.cells, origins }
        };
        self.groups.iter().filter(|group| !group.planes.is_empty()).map(part).collect()
    }

    /// For a part that `split` made: a key that stands for its choice of planes.
    pub(crate) fn tag(&self) -> Key {
        KeyBuilder::new("planes").bytes(bytemuck::cast_slice(&self.origins)).finish()
    }

    /// Copies the planes of a part that `split` made from one of our payloads to one of its own.
    pub(crate) fn extract(&self, payload: &[u8], part: &Self, extracted: &mut [u8]) {
        let from = self.shape(payload.len() / self.token_bytes);
        let to = part.shape(from.rows);
        for rows in (0..from.pages()).map(|page| from.page_rows(page)) {
            for (plane, &origin) in part.planes().zip(&part.origins) {
                let row_bytes = plane.stored_bytes();
                let bytes = rows.len() * plane.stored_bytes();
                let source = &payload[from.row_offset(rows.start, origin, row_bytes)..][..bytes];
                extracted[to.row_offset(rows.start, plane.offset, row_bytes)..][..bytes]
                    .copy_from_slice(source);
            }
        }
    }

    /// The planes in the order of a payload.
    pub(crate) fn planes_in_order(&self) -> impl Iterator<Item = &Plane> {
        let mut planes = Vec::from_iter(self.planes());
        planes.sort_by_key(|plane| plane.offset);
        planes.into_iter()
    }

    /// The back ends whose memory is known, each with its place.
    pub(crate) fn placed_kernels(&self) -> impl Iterator<Item = (Place, Arc<dyn Kernels>)> {
        self.groups.iter().filter_map(|group| Some((group.place?, Arc::clone(&group.kernels))))
    }

    fn planes(&self) -> impl Iterator<Item = &Plane> {
        self.groups.iter().flat_map(|group| &group.planes)
    }

    fn part<'a>(&self, rows: Rows<'a>) -> Result<Part<'a>, KernelError> {
        let Rows { payload: Payload { address, bytes, place, .. }, first_row, cells } = rows;
        require!(self.token_bytes > 0, "the KV cache has no planes");
        let shape = self.shape(bytes / self.token_bytes);
        require!(bytes == shape.bytes(), "{bytes} bytes are not rows of {}", self.token_bytes);
        require!(
            first_row <= shape.rows && cells.len() <= shape.rows - first_row,
            "a payload of {} rows does not have {} from row {first_row} on",
            shape.rows,
            cells.len()
        );
        if let Place::Gpu(gpu) = place {
            let is_reached = self.groups.iter().all(|group| group.place == Some(place));
            require!(is_reached, "a payload is on GPU {gpu}, and some planes are not");
        }
        self.check_end(Cell::needed_for(cells))?;
        Ok(Part { address, place, shape, first_row, cells })
    }

    fn check_shift(&self, shift: i32) -> Result<(), KernelError> {
        self.planes().try_for_each(|plane| plane.check_shift(shift))
    }

    fn check_alignment(&self, parts: &[Part], shift: i32) -> Result<(), KernelError> {
        let computes =
            |plane: &Plane| plane.codec != Codec::Native || plane.rope_for(shift).is_some();
        let is_aligned = |part: &Part| part.address.is_multiple_of(2) || part.cells.is_empty();
        let is_even = || parts.iter().all(is_aligned) && self.planes().all(Plane::is_even);
        require!(
            !self.planes().any(computes) || is_even(),
            "rows can only be converted or turned at even addresses"
        );
        Ok(())
    }

    fn check_end(&self, end: usize) -> Result<(), KernelError> {
        require!(end <= self.cells, "cell {} is outside the KV cache of {}", end - 1, self.cells);
        Ok(())
    }
}

fn check_distinct(lists: &[&[Cell]]) -> Result<(), KernelError> {
    let refuse = |cell: Cell| Err(KernelError(format!("cell {} is written twice", cell.0)));
    Cell::repeated_in(lists).map_or(Ok(()), refuse)
}
