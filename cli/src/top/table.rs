//! A table that gives up columns as the terminal gets narrower.

use super::line::{Line, Style};

const GAP: usize = 2;

/// A column, and what it shows of a row.
pub struct Column<T> {
    pub title: &'static str,
    /// Those of the lowest rank are left out first.
    pub rank: u8,
    pub kind: Kind,
    pub cell: fn(&T) -> Line,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// It stands to the right, and is never cut.
    Number,
    /// It stands to the left, and is cut to this width before a column is left out.
    Text(usize),
}

/// A column with its cells.
struct Laid<'a, T> {
    column: &'a Column<T>,
    /// The title comes first.
    cells: Vec<Line>,
    width: usize,
}

/// The titles, and a line for each row. None is wider than `width`.
pub fn lines<T>(columns: &[Column<T>], rows: &[T], width: usize) -> Vec<Line> {
    let mut laid = Vec::from_iter(columns.iter().map(|column| Laid::new(column, rows)));
    let total = |laid: &[Laid<T>]| laid.iter().map(|it| it.width + GAP).sum::<usize>() - GAP;
    while total(&laid) > width && laid.len() > 1 {
        let lowest = laid.iter().enumerate().min_by_key(|(_, it)| it.column.rank);
        laid.remove(lowest.map_or(0, |(index, _)| index));
    }
    // Texts share what is left.
    while let Some(narrow) = (total(&laid) < width).then_some(()).and_then(|()| {
        let cut = laid.iter_mut().filter(|it| it.width < it.full_width());
        cut.min_by_key(|it| it.width)
    }) {
        narrow.width += 1;
    }
    let line = |row| {
        let style = if row == 0 { Style::Inverse } else { Style::Plain };
        let cells = laid.iter().map(|it| it.cell(row, style));
        let line = cells.reduce(|line, cell| line.and(" ".repeat(GAP), style).join(cell));
        line.unwrap_or_default().cut(width)
    };
    (0..=rows.len()).map(line).collect()
}

impl<'a, T> Laid<'a, T> {
    /// As narrow as it can be.
    fn new(column: &'a Column<T>, rows: &[T]) -> Self {
        let title = Line::new(column.title, Style::Inverse);
        let cells = [title].into_iter().chain(rows.iter().map(column.cell)).collect();
        let laid = Self { column, cells, width: 0 };
        let most = if let Kind::Text(least) = column.kind { least } else { usize::MAX };
        Self { width: laid.full_width().min(most), ..laid }
    }

    fn full_width(&self) -> usize {
        self.cells.iter().map(Line::width).max().unwrap_or(0)
    }

    fn cell(&self, row: usize, background: Style) -> Line {
        let cell = self.cells[row].clone().cut(self.width);
        let padding = Line::new(cell.padding(self.width), background);
        match self.column.kind {
            Kind::Number => padding.join(cell),
            Kind::Text(_) => cell.join(padding),
        }
    }
}
