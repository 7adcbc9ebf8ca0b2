//! Random copies, and a model of their result that shares no arithmetic with the engine.

use std::ops::{Range, RangeInclusive};

use fastrand::Rng;
use kvkeep_engine::kernels::{Cell, Layout, Part, Place, Plane};
use kvkeep_engine::{PAGE_ROWS, Shape};

/// A cache, a payload, and the cells to copy between them.
#[derive(Debug)]
pub struct Case {
    seed: u64,
    /// All planes of the payload, with addresses from the cache's start, and whether the back end
    /// is given them. The others stand for layers on another device.
    planes: Vec<(Plane, bool)>,
    cache_bytes: usize,
    /// The bytes before and after the payload, which also misalign it.
    margin: usize,
    pub shape: Shape,
    /// One for each row.
    pub cells: Vec<Cell>,
    /// The rows that the scatter takes.
    pub scattered: Range<usize>,
}

impl Case {
    /// Odd sizes and edges.
    pub fn small(seed: u64) -> Self {
        let rows = [0..=3, 1..=70, 60..=200, 250..=300][seed as usize % 4].clone();
        let row_bytes = [1..=40, 1..=700][seed as usize / 4 % 2].clone();
        Self::draw(seed, 1..=4, row_bytes, rows)
    }

    /// Enough for streaming stores, and at times for several turns of a GPU's staging buffers.
    pub fn large(seed: u64) -> Self {
        let planes = if seed.is_multiple_of(4) { 24..=24 } else { 4..=6 };
        Self::draw(seed, planes, 1000..=2100, 400..=600)
    }

    /// More planes than a GPU can stage at once.
    pub fn wide(seed: u64) -> Self {
        Self::draw(seed, 40..=40, 5000..=6000, 36..=40)
    }

    /// Over 64 MiB in each direction.
    pub fn huge(seed: u64) -> Self {
        let mut case = Self::draw(seed, 12..=12, 8000..=8192, 760..=768);
        case.planes.iter_mut().for_each(|(_, given)| *given = true);
        Self { scattered: 0..case.shape.rows, ..case }
    }

    fn draw(
        seed: u64,
        planes: RangeInclusive<usize>,
        row_bytes: RangeInclusive<usize>,
        rows: RangeInclusive<usize>,
    ) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (rows, streams) = (rng.usize(rows), rng.usize(1..=3));
        let stream_cells = rows.div_ceil(streams) + rng.usize(1..=20);
        let (mut cache_bytes, mut token_bytes) = (0, 0);
        let planes = (0..rng.usize(planes)).map(|_| {
            let element_bytes = [2, 4][rng.usize(..2)];
            let unit = [element_bytes, 16, 64, 68][rng.usize(..4)];
            let row_bytes = rng.usize(row_bytes.clone()).next_multiple_of(unit);
            let (layout, bytes) = if rng.bool() {
                (Layout::Rows, streams * stream_cells * row_bytes)
            } else {
                let stream_bytes = stream_cells * row_bytes + [0, 0, 0, 64, 4, 1][rng.usize(..6)];
                let layout = Layout::Transposed { element_bytes, stream_cells, stream_bytes };
                (layout, streams * stream_bytes)
            };
            let alignment = [64, 64, 16, 4, 2, 1][rng.usize(..6)];
            let address = (cache_bytes + rng.usize(..64)).next_multiple_of(alignment);
            let (cells, offset) = (streams * stream_cells, token_bytes);
            (cache_bytes, token_bytes) = (address + bytes, token_bytes + row_bytes);
            (Plane::opaque(address, cells, row_bytes, offset, layout), rng.u8(..6) > 0)
        });
        let planes = planes.collect();
        let cells = draw_cells(rng, streams * stream_cells, rows);
        let scattered =
            if rng.bool() { 0..rows } else { rng.usize(..=rows / 2)..rng.usize(rows / 2..=rows) };
        let shape = Shape { rows, token_bytes };
        Self { seed, planes, cache_bytes, margin: rng.usize(..70), shape, cells, scattered }
    }

    /// The planes that the back end is given, for a cache at this address.
    pub fn planes_at(&self, cache: usize) -> Vec<Plane> {
        let given = self.planes.iter().filter(|(_, given)| *given);
        given.map(|(plane, _)| Plane { address: cache + plane.address, ..plane.clone() }).collect()
    }

    pub fn random_cache(&self) -> Vec<u8> {
        random_bytes(self.cache_bytes, self.seed * 3)
    }

    /// The first or second random payload, with its margins.
    pub fn random_payload(&self, which: u64) -> Vec<u8> {
        random_bytes(self.payload().end + self.margin, self.seed * 3 + which)
    }

    /// Where the payload lies between its margins.
    pub fn payload(&self) -> Range<usize> {
        self.margin..self.margin + self.shape.rows * self.shape.token_bytes
    }

    /// Some rows of the payload between these margins.
    pub fn part(&self, padded: *const u8, rows: Range<usize>) -> Part<'_> {
        let (address, shape) = (padded as usize + self.margin, self.shape);
        Part { address, place: Place::Heap, shape, first_row: rows.start, cells: &self.cells[rows] }
    }

    /// What the gather must make of the payload.
    pub fn gathered(&self, cache: &[u8], payload: &[u8]) -> Vec<u8> {
        let mut payload = payload.to_vec();
        self.for_each_byte(0..self.shape.rows, |in_cache, at| payload[at] = cache[in_cache]);
        payload
    }

    /// What the scatter must make of the cache.
    pub fn scattered(&self, mut cache: Vec<u8>, payload: &[u8]) -> Vec<u8> {
        self.for_each_byte(self.scattered.clone(), |in_cache, at| cache[in_cache] = payload[at]);
        cache
    }

    /// Reads the payload from front to back, as its format is described, and visits each byte that
    /// is to be copied with its place in the cache.
    fn for_each_byte(&self, rows: Range<usize>, mut visit: impl FnMut(usize, usize)) {
        let mut at = self.margin;
        for (page, cells) in self.cells.chunks(PAGE_ROWS).enumerate() {
            for (plane, given) in &self.planes {
                for (row, cell) in (page * PAGE_ROWS..).zip(cells) {
                    if *given && rows.contains(&row) {
                        for_each_in_cell(plane, cell.0 as usize, |byte, place| {
                            visit(place, at + byte)
                        });
                    }
                    at += plane.row_bytes;
                }
            }
        }
    }
}

/// Visits each byte of a cell's row with its place in the cache.
fn for_each_in_cell(plane: &Plane, cell: usize, mut visit: impl FnMut(usize, usize)) {
    match plane.layout {
        Layout::Rows => {
            for byte in 0..plane.row_bytes {
                visit(byte, plane.address + cell * plane.row_bytes + byte);
            }
        }
        Layout::Transposed { element_bytes, stream_cells, stream_bytes } => {
            let stream = plane.address + cell / stream_cells * stream_bytes;
            for element in 0..plane.row_bytes / element_bytes {
                let index = element * stream_cells + cell % stream_cells;
                for byte in 0..element_bytes {
                    visit(element * element_bytes + byte, stream + index * element_bytes + byte);
                }
            }
        }
    }
}

/// Distinct cells: one run, a few long ones, many short ones, or none at all.
fn draw_cells(rng: &mut Rng, available: usize, wanted: usize) -> Vec<Cell> {
    let all: Vec<_> = (0..available as u32).map(Cell).collect();
    let longest = [available, 90, 6, 1][rng.usize(..4)];
    let (mut runs, mut rest) = (Vec::new(), &all[..]);
    while !rest.is_empty() {
        let length = rng.usize(longest.div_ceil(2)..=longest).min(rest.len());
        runs.push(&rest[..length]);
        rest = &rest[length..];
    }
    rng.shuffle(&mut runs);
    runs.concat()[rng.usize(..=available - wanted)..][..wanted].to_vec()
}

fn random_bytes(count: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; count];
    Rng::with_seed(!seed).fill(&mut bytes);
    bytes
}
