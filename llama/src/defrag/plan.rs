//! Decides whether moving cells gains anything, and which go where. It is plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::api::{Position, Record, SeqId};

/// Attention runs up to a multiple of this many cells.
const PADDING: usize = 256;

/// The used cells of one stream.
pub struct Occupancy {
    pub stream: usize,
    /// In ascending order.
    pub used: Vec<Range<u32>>,
    /// The number of its cells, used or not.
    pub size: usize,
}

/// Some moves within a stream, and what they change in llama.cpp's table.
pub struct Step {
    pub stream: usize,
    /// Each from a used cell to a free one, in ascending order of both.
    pub moves: Vec<(u32, u32)>,
    /// llama.cpp frees cells only by position, so this also takes some that stay.
    pub removed: Vec<(SeqId, Range<Position>)>,
    /// All that is removed, in its new cell or its old one.
    pub entered: Vec<Record>,
}

impl Occupancy {
    pub fn count(&self) -> usize {
        self.used.iter().map(|range| range.len()).sum()
    }

    /// The cells up to the highest used one.
    pub fn span(&self) -> usize {
        self.used.last().map_or(0, |range| range.end as usize)
    }

    /// The cells that attention runs over.
    pub fn attended(&self) -> usize {
        self.padded(self.span())
    }

    /// Whether more than this share of the span is holes.
    pub fn exceeds(&self, threshold: f64) -> bool {
        threshold >= 0.0 && (self.span() - self.count()) as f64 / self.span() as f64 > threshold
    }

    /// Whether attention could run over fewer cells, with this many more tokens in the stream.
    pub fn can_gain(&self, incoming: usize) -> bool {
        self.padded(self.count() + incoming) < self.attended()
    }

    /// The used cells that have to move for any gain.
    pub fn top(&self) -> Vec<Range<u32>> {
        let start = (self.span().saturating_sub(1) / PADDING * PADDING) as u32;
        let ranges = self.used.iter().filter(|range| range.end > start);
        ranges.map(|range| range.start.max(start)..range.end).collect()
    }

    /// The cells that have to move for the most gain, in ascending order. Those below the last
    /// multiple of the padding stay, as new tokens fill the holes between them.
    pub fn stranded(
        &self,
        records: &[Record],
        held: &BTreeSet<SeqId>,
        incoming: usize,
    ) -> Vec<u32> {
        let least = (self.count() + incoming).max(end_of_fixed(records, held));
        let end = self.padded(least);
        records.iter().map(|record| record.cell).filter(|cell| *cell as usize >= end).collect()
    }

    /// Whether one of the records of [`Self::top`] cannot move.
    pub fn is_pinned(top: &[Record], held: &BTreeSet<SeqId>) -> bool {
        end_of_fixed(top, held) > 0
    }

    /// The free cells within the span, in ascending order.
    pub fn holes(&self) -> impl Iterator<Item = u32> {
        let starts = [0].into_iter().chain(self.used.iter().map(|range| range.end));
        starts.zip(&self.used).flat_map(|(start, next)| start..next.start)
    }

    fn padded(&self, cells: usize) -> usize {
        cells.max(1).next_multiple_of(PADDING).min(self.size)
    }
}

impl Step {
    /// `records` are those of all cells of the sequences that move.
    pub fn new(stream: usize, records: &[Record], moves: Vec<(u32, u32)>) -> Self {
        let moved = |record: &Record| {
            let index = moves.binary_search_by_key(&record.cell, |(from, _)| *from).ok()?;
            Some(Record { cell: moves[index].1, ..*record })
        };
        let movers = Vec::from_iter(records.iter().filter_map(moved));

        let mut removed = BTreeMap::<SeqId, Range<Position>>::new();
        for &Record { seq, position, .. } in &movers {
            let range = removed.entry(seq).or_insert(position..position);
            *range = range.start.min(position)..range.end.max(position.next());
        }
        let is_removed =
            |r: &Record| removed.get(&r.seq).is_some_and(|at| at.contains(&r.position));
        let staying = records.iter().filter(|record| is_removed(record) && moved(record).is_none());
        // The highest target comes last, so that llama.cpp's search goes on at the lowest hole.
        let entered = staying.copied().chain(movers).collect();
        Self { stream, moves, removed: removed.into_iter().collect(), entered }
    }
}

/// The end of the cells that cannot move: those of held sequences, shared ones, and all of a
/// sequence that lie at or before a shared one's position, so that no removal meets that.
fn end_of_fixed(records: &[Record], held: &BTreeSet<SeqId>) -> usize {
    let mut last_shared = BTreeMap::<SeqId, Position>::new();
    let cells = records.chunk_by(|a, b| a.cell == b.cell);
    for record in cells.filter(|sharers| sharers.len() > 1).flatten() {
        let last = last_shared.entry(record.seq).or_insert(record.position);
        *last = record.position.max(*last);
    }
    let is_fixed = |record: &&Record| {
        held.contains(&record.seq)
            || last_shared.get(&record.seq).is_some_and(|last| record.position <= *last)
    };
    records.iter().rfind(is_fixed).map_or(0, |record| record.cell as usize + 1)
}
