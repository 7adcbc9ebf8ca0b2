//! What is copied: a model's cache, filled block by block.

use kvkeep_engine::kernels::{Cell, Kernels, Layout, Part, Place, Plane};
use kvkeep_engine::{PAGE_ROWS, Shape};

/// The least size of the cache, and so of one iteration: far more than processors' caches hold.
const LEAST_BYTES: usize = 256 << 20;

const BLOCK_ROWS: usize = 256;

/// The shape of an f16 KV cache.
#[derive(Clone, Copy)]
pub struct Model {
    pub name: &'static str,
    planes: usize,
    row_bytes: usize,
}

pub const MODELS: [Model; 2] = [
    Model { name: "smollm2-135m", planes: 60, row_bytes: 384 },
    Model { name: "llama-8b", planes: 64, row_bytes: 2048 },
];

/// How a cache is filled. With nothing set, it is by whole blocks in consecutive cells.
#[derive(Clone, Copy)]
pub struct Case {
    /// A page for each call, always in the same buffer, as when a restore reads a file.
    hot_pages: bool,
    /// Each row in a random cell.
    scattered: bool,
    /// V is transposed, as it is without flash attention.
    transposed: bool,
}

const BLOCKS: Case = Case { hot_pages: false, scattered: false, transposed: false };

pub const CASES: [(&str, Case); 5] = [
    ("blocks", BLOCKS),
    ("pages", Case { hot_pages: true, ..BLOCKS }),
    ("scattered", Case { scattered: true, ..BLOCKS }),
    ("transposed-blocks", Case { transposed: true, ..BLOCKS }),
    ("transposed-pages", Case { transposed: true, hot_pages: true, ..BLOCKS }),
];

#[derive(Clone, Copy)]
pub enum Direction {
    Scatter,
    Gather,
}

pub const DIRECTIONS: [(&str, Direction); 2] =
    [("scatter", Direction::Scatter), ("gather", Direction::Gather)];

/// A series of calls that touches every cell of a cache once.
pub struct Workload {
    model: Model,
    case: Case,
    cells: Vec<Cell>,
    /// Of each call's payload.
    shape: Shape,
}

impl Workload {
    pub fn new(model: Model, case: Case) -> Self {
        let token_bytes = model.planes * model.row_bytes;
        // Contexts are mostly a power of two long, which is the worst stride for a transposed plane.
        let cells = LEAST_BYTES.div_ceil(token_bytes).next_power_of_two();
        let mut cells: Vec<_> = (0..cells as u32).map(Cell).collect();
        if case.scattered {
            fastrand::Rng::with_seed(1).shuffle(&mut cells);
        }
        let rows = if case.hot_pages { PAGE_ROWS } else { BLOCK_ROWS };
        Self { model, case, cells, shape: Shape { rows, token_bytes } }
    }

    /// The size of the cache, which is also what one run moves.
    pub fn bytes(&self) -> usize {
        self.cells.len() * self.shape.token_bytes
    }

    /// The size of the payloads together.
    pub fn payload_bytes(&self) -> usize {
        if self.case.hot_pages { self.shape.bytes() } else { self.bytes() }
    }

    /// Runs all calls.
    ///
    /// # Safety
    ///
    /// `cache` is the address of [`Self::bytes`] unborrowed bytes that `kernels` can work on.
    pub unsafe fn run(
        &self,
        kernels: &dyn Kernels,
        direction: Direction,
        cache: usize,
        payloads: &mut [u8],
    ) {
        let (planes, shape) = (self.planes(cache), self.shape);
        for (call, cells) in self.cells.chunks(shape.rows).enumerate() {
            let start = call * shape.bytes() % self.payload_bytes();
            let address = payloads[start..][..shape.bytes()].as_mut_ptr() as usize;
            let parts = [Part { address, place: Place::Heap, shape, first_row: 0, cells }];
            // SAFETY: the planes divide the cache among them, and the cells are distinct.
            let outcome = unsafe {
                match direction {
                    Direction::Scatter => kernels.scatter(&planes, &parts, 0),
                    Direction::Gather => kernels.gather(&planes, &parts),
                }
            };
            outcome.expect("the copy failed");
        }
    }

    /// The yardstick: as many bytes between the same buffers, in as few calls as can be.
    pub fn memcpy(&self, direction: Direction, cache: &mut [u8], payloads: &mut [u8]) {
        for part in cache.chunks_exact_mut(payloads.len()) {
            match direction {
                Direction::Scatter => part.copy_from_slice(payloads),
                Direction::Gather => payloads.copy_from_slice(part),
            }
            std::hint::black_box((part, &mut *payloads));
        }
    }

    fn planes(&self, cache: usize) -> Vec<Plane> {
        let (cells, row_bytes) = (self.cells.len(), self.model.row_bytes);
        let stream_bytes = cells * row_bytes;
        let transposed = Layout::Transposed { element_bytes: 2, stream_cells: cells, stream_bytes };
        let plane = |index: usize| {
            let is_transposed = self.case.transposed && index % 2 == 1;
            let layout = if is_transposed { transposed } else { Layout::Rows };
            let (address, offset) = (cache + index * stream_bytes, index * row_bytes);
            Plane::opaque(address, cells, row_bytes, offset, layout)
        };
        (0..self.model.planes).map(plane).collect()
    }
}
