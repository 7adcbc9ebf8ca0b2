//! The rows that a draft head has computed along a sequence, and that are only in its cells so far.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use kvkeep_engine::kernels::Cell;
use kvkeep_engine::{Cursor, Key};

use crate::plan::Plan;

/// By the number of the head's part.
#[derive(Clone, Default)]
pub struct DraftRows(pub BTreeMap<usize, PartRows>);

#[derive(Clone, Default)]
pub struct PartRows {
    /// The number of the first row.
    pub start: usize,
    pub cells: Vec<Cell>,
    pub cursor: Cursor,
    /// The rows that the target's latest plan counts on, with the target's key at their end.
    pub planned: Option<(Key, Arc<Plan<'static>>)>,
}

impl DraftRows {
    pub fn of(&mut self, part: usize) -> &mut PartRows {
        self.0.entry(part).or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.values().all(|rows| rows.cells.is_empty())
    }

    /// Forgets all from a row on.
    pub fn truncate(&mut self, len: usize) {
        for rows in self.0.values_mut() {
            rows.cells.truncate(len.saturating_sub(rows.start));
        }
    }
}

impl PartRows {
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.cells.len()
    }
}
