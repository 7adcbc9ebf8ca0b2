//! Joins consecutive cells, so that they are moved in one piece.

use super::Cell;
use super::span::AHEAD_BYTES;

/// Prefetching beyond the end of a run this long wastes little.
const LONG_RUN_BYTES: usize = 8 * AHEAD_BYTES;

/// Consecutive rows of a payload whose cells are consecutive too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    /// The first row.
    pub row: usize,
    /// Its cell.
    pub cell: Cell,
    /// How many rows there are.
    pub rows: usize,
}

impl Run {
    /// What to prefetch in step with this run. `source` has the address of each row, if there is
    /// such a row: a processor finds the rest of a run by itself, but not where the next one starts.
    #[inline]
    pub fn ahead(self, row_bytes: usize, source: impl Fn(usize) -> Option<usize>) -> *const u8 {
        let address = if self.rows * row_bytes >= LONG_RUN_BYTES {
            source(self.row).map(|start| start + AHEAD_BYTES)
        } else {
            source(self.row + self.rows.max(AHEAD_BYTES.div_ceil(row_bytes)))
        };
        address.or_else(|| source(self.row)).unwrap_or(0) as *const u8
    }
}

/// The longest runs of `cells`, which belong to the rows from `first_row` on. A run also ends
/// before each row and cell that `is_border` holds for.
pub(super) fn runs(
    cells: &[Cell],
    first_row: usize,
    is_border: impl Fn(usize, Cell) -> bool,
) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for (row, &cell) in (first_row..).zip(cells) {
        match runs.last_mut() {
            Some(run) if run.cell.index() + run.rows == cell.index() && !is_border(row, cell) => {
                run.rows += 1;
            }
            _ => runs.push(Run { row, cell, rows: 1 }),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_only_at_a_gap_or_a_border() {
        let cells = [5, 6, 7, 8, 3, 4].map(Cell);
        let found = runs(&cells, 10, |row, _| row == 13);
        let found: Vec<_> = found.iter().map(|run| (run.row, run.cell.0, run.rows)).collect();
        assert_eq!(found, [(10, 5, 3), (13, 8, 1), (14, 3, 2)]);
    }
}
