//! The computations on tiles that each processor does in its own way.
//!
//! Tiles pass through the processor's cache in bands. A band of the content, or of the sum, stays
//! there as f32 while the same rows of all other tiles stream by, so each byte is read once.

use std::ops::Range;

use super::{Factors, Tile};

/// A band has as many whole rows as fit in this, and at least one.
const BAND_VALUES: usize = 4096;

/// How many streams ahead memory is asked for. One of q8_0 is over before the next has arrived.
const LEAD: usize = 3;

/// The rows of a band.
pub(super) fn band_rows(values: usize) -> usize {
    (BAND_VALUES / values).max(1)
}

/// A band of a tile that is read once.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub tile: Tile,
    /// The values in a row.
    pub values: usize,
    /// What will be read soon, to be prefetched in step. Any address will do.
    pub ahead: usize,
}

/// These rows of each tile. Each stream leads to a later one, the last ones to the next band.
pub(super) fn streams(
    tiles: impl Iterator<Item = Tile> + Clone,
    rows: Range<usize>,
    values: usize,
) -> impl Iterator<Item = Stream> {
    let from = move |row: usize| tiles.clone().map(move |tile| tile.behind(row * values));
    let these = from(rows.start);
    let later = (rows.start..).step_by(rows.len()).flat_map(from).skip(LEAD);
    these.zip(later).map(move |(tile, later)| Stream { tile, values, ahead: later.address })
}

/// What the loops ask of a processor for one band. Each method computes the bits of
/// [`super::Scalar`].
///
/// # Safety
///
/// The slice of f32 has whole rows. The tile has as many, and nobody else writes it meanwhile.
pub(super) trait Bands: Copy + Sync {
    /// Reads a tile's values.
    unsafe fn widen(self, band: &mut [f32], from: Stream);

    /// Writes a tile's values. Nobody else reads it meanwhile.
    unsafe fn narrow(self, to: Tile, band: &[f32]);

    /// Sets the distance of each row from the anchor's, and adds to that of each column.
    unsafe fn compare(self, band: &[f32], anchor: Stream, rows: &mut [f32], columns: &mut [f32]);

    /// Adds a tile's values, each times its factor.
    unsafe fn add(self, band: &mut [f32], term: Stream, factors: Factors);
}
