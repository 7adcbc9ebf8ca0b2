//! Where a KV cache keeps its rows.

/// The place of one token's rows in a KV cache. Cells are numbered through all streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Cell(pub u32);

impl Cell {
    /// The cell's number, for arithmetic.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One layer's keys, or its values: a row for each cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plane {
    /// Where the plane starts, as its back end understands it. No alignment is promised.
    pub address: usize,
    /// How many cells it has.
    pub cells: usize,
    /// The size of a row. Quantized rows make this any even number.
    pub row_bytes: usize,
    /// The sum of `row_bytes` over the planes that precede this one in a page.
    pub offset: usize,
    /// How rows lie in memory.
    pub layout: Layout,
}

/// How a plane's rows lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Row after row.
    Rows,
    /// Each stream holds the first element of all its cells, then the second, and so on. Values
    /// are kept like this without flash attention.
    Transposed {
        /// The size of an element: 2 or 4.
        element_bytes: usize,
        /// The cells in a stream.
        stream_cells: usize,
        /// The distance between streams, which is at least `stream_cells * row_bytes`.
        stream_bytes: usize,
    },
}

impl Plane {
    /// How far behind `address` a cell's first element lies.
    pub fn cell_offset(&self, cell: Cell) -> usize {
        match self.layout {
            Layout::Rows => cell.index() * self.row_bytes,
            Layout::Transposed { element_bytes, stream_cells, stream_bytes } => {
                cell.index() / stream_cells * stream_bytes
                    + cell.index() % stream_cells * element_bytes
            }
        }
    }

    /// The size of the contiguous pieces of a row, and the distance from one to the next.
    pub fn pieces(&self) -> (usize, usize) {
        match self.layout {
            Layout::Rows => (self.row_bytes, self.row_bytes),
            Layout::Transposed { element_bytes, stream_cells, .. } => {
                (element_bytes, stream_cells * element_bytes)
            }
        }
    }
}
