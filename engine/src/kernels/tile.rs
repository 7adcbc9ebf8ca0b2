//! The work of the kernels that compute on payloads alone, a page of a plane at a time.

use super::Element;

/// The partial sums of a row's distance. Value `i` goes to sum `i % 32`, and the upper half of the
/// sums is then added to the lower until one is left.
pub const ROW_SUMS: usize = 32;

/// The most values in a tile's row.
pub const MAX_TILE_VALUES: usize = 1 << 16;

/// The most tiles that are added to one with this many values in a row. Their factors
/// fit a GPU's staging buffer.
pub fn max_terms(values: usize) -> usize {
    (1 << 20) / values.max(128)
}

/// Rows that lie one after another, at an even address. They are never opaque.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    /// Where the first row starts.
    pub address: usize,
    /// The type of the values.
    pub element: Element,
}

impl Tile {
    /// The rest of it, behind this many values.
    pub(super) fn behind(self, values: usize) -> Self {
        Self { address: self.address + self.element.bytes(values), ..self }
    }
}

/// A tile, and others of its size to measure its distance from.
#[derive(Clone, Debug)]
pub struct Comparison {
    /// The rows of each tile: at least one, and a page at most.
    pub rows: usize,
    /// The values in a row.
    pub values: usize,
    /// The one.
    pub content: Tile,
    /// The others.
    pub anchors: Vec<Tile>,
}

impl Comparison {
    /// How many sums an anchor gets: one for each row, and then one for each column.
    pub fn sums(&self) -> usize {
        self.rows + self.values
    }
}

/// Gets the [sums](Comparison::sums) of one anchor in one comparison.
pub type TakeSums<'a> = &'a mut dyn FnMut(&[f32]);

/// What the values of a tile are multiplied by.
#[derive(Clone, Copy, Debug)]
pub enum Factors<'a> {
    /// One for each row.
    ByRow(&'a [f32]),
    /// One for each column.
    ByColumn(&'a [f32]),
}

impl<'a> Factors<'a> {
    /// All of them.
    pub fn all(self) -> &'a [f32] {
        let (Self::ByRow(all) | Self::ByColumn(all)) = self;
        all
    }

    /// Those for the rest of the tile, behind this many rows.
    pub(super) fn behind(self, rows: usize) -> Self {
        match self {
            Self::ByRow(all) => Self::ByRow(&all[rows..]),
            Self::ByColumn(_) => self,
        }
    }
}

/// A tile that becomes another one plus a weighted sum.
#[derive(Clone, Debug)]
pub struct Blend<'a> {
    /// The rows of each tile: at least one, and a page at most.
    pub rows: usize,
    /// The values in a row.
    pub values: usize,
    /// What the sum starts from.
    pub base: Tile,
    /// What is added to it, in this order: [`max_terms`] at most.
    pub terms: Vec<(Tile, Factors<'a>)>,
    /// Where it goes.
    pub target: Tile,
}
