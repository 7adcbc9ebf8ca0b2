//! Joins consecutive cells, so that they are moved in one piece.

use super::Cell;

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
