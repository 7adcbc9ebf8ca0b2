//! The batches of embeddings in a text: its images and sounds, kept so that it can be computed again.

use std::ops::Range;
use std::sync::Arc;

use crate::api::Entry;

/// The most memory that one text's pictures take. It is not followed past one that needs more.
const MAX_BYTES: usize = 256 << 20;

/// One batch of embeddings.
#[derive(Clone, Debug)]
pub struct Picture {
    /// The number of its first row.
    pub start: usize,
    pub causal: bool,
    pub entries: Arc<[Entry]>,
}

impl Picture {
    /// `None` if the entries are tokens.
    pub fn of(start: usize, entries: &[Entry], causal: bool) -> Option<Self> {
        entries.first()?.is_embedding().then(|| Self { start, causal, entries: entries.into() })
    }

    pub fn end(&self) -> usize {
        self.start + self.entries.len()
    }
}

/// In the order of their rows.
#[derive(Clone, Debug, Default)]
pub struct Pictures(Vec<Picture>);

impl Pictures {
    pub fn extend(&mut self, pictures: impl IntoIterator<Item = Picture>) {
        self.0.extend(pictures);
    }

    /// Keeps those that end within `len` rows.
    pub fn truncate(&mut self, len: usize) {
        self.0.retain(|picture| picture.end() <= len);
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|picture| picture.entries.len() * row_bytes(&picture.entries[0])).sum()
    }

    pub fn has_room_for(&self, entries: &[&Entry]) -> bool {
        self.bytes() + entries.iter().copied().map(row_bytes).sum::<usize>() <= MAX_BYTES
    }

    /// The first row of the picture that a cut before `row` would split.
    pub fn split_at(&self, row: usize) -> Option<usize> {
        let split = self.0.iter().find(|picture| picture.start < row && row < picture.end());
        split.map(|picture| picture.start)
    }

    /// What they have of some rows.
    pub fn within(&self, rows: Range<usize>) -> impl Iterator<Item = Picture> {
        self.0.iter().filter_map(move |picture| {
            let (start, end) = (picture.start.max(rows.start), picture.end().min(rows.end));
            let entries =
                picture.entries.get(start - picture.start..end.checked_sub(picture.start)?);
            Picture::of(start, entries?, picture.causal)
        })
    }
}

fn row_bytes(entry: &Entry) -> usize {
    entry.embedding.as_ref().map_or(0, |embedding| size_of_val(&*embedding.values))
}
