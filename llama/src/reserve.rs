//! The two ways to have llama.cpp reserve cells for tokens without computing them.
//!
//! A ghost builds a graph for each micro-batch, and enters each token into the cache twice, as
//! llama.cpp first tries whether all micro-batches fit. A booking is a decode of one micro-batch of
//! any size, which needs no such trial, and which our hooks end before it has a graph.

use kvkeep_engine::kernels::Cell;

use crate::api::{Context, Entry};
use crate::watch::{KnownTensors, Purpose, Watch};

/// The status of a decode that finds too few free cells.
pub const FULL: i32 = 1;
/// What llama.cpp allocates for a larger booking fits neither the processor's cache nor the memory
/// that the last one freed, which makes it slower.
const BOOKING_TOKENS: usize = 2048;

/// Entries that continue one sequence, and want no output.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub context: Context,
    pub entries: &'a [Entry],
    pub known: KnownTensors,
}

impl Request<'_> {
    /// Leaves the first `ghosted` tokens to a ghost and books the others. Returns their cells, or
    /// none if llama.cpp refuses any. An error says why this context must not be cached. In both
    /// cases, the caller has to remove what was reserved.
    pub fn reserve(self, ghosted: usize) -> Result<Vec<Cell>, &'static str> {
        // Older versions take tokens and embeddings only in separate batches.
        let goes_on = |a: &Entry, b: &Entry| {
            a.is_embedding() == b.is_embedding() && b.position <= a.position.next()
        };
        let mut cells = Vec::with_capacity(self.entries.len());
        for entries in self.entries.chunk_by(goes_on) {
            let reserved = Self { entries, ..self }.stretch(ghosted.saturating_sub(cells.len()))?;
            if reserved.is_empty() {
                return Ok(Vec::new());
            }
            cells.extend(reserved);
        }
        Ok(cells)
    }

    /// The same for entries of one kind.
    fn stretch(self, ghosted: usize) -> Result<Vec<Cell>, &'static str> {
        // A booking that goes wrong is undone by position, which rows of an image may share.
        let ghosted =
            if self.is_text() { ghosted.min(self.entries.len()) } else { self.entries.len() };
        let (first, rest) = self.entries.split_at(ghosted);
        // llama.cpp aborts on a batch that is larger than the context's.
        let size = self.context.batch_size();
        let pieces = first.chunks(size).chain(rest.chunks(size.min(BOOKING_TOKENS)));
        let mut cells = Vec::with_capacity(self.entries.len());
        for entries in pieces {
            let piece = Self { entries, ..self };
            let booked = if cells.len() < ghosted { None } else { piece.book() };
            let reserved = booked.map_or_else(|| piece.ghost(), Ok)?;
            if reserved.is_empty() {
                return Ok(Vec::new());
            }
            cells.extend(reserved);
        }
        Ok(cells)
    }

    /// Returns the tokens' cells, or none if llama.cpp refuses them.
    pub fn ghost(self) -> Result<Vec<Cell>, &'static str> {
        let (status, seen) = Watch::new(Purpose::Ghost)
            .knowing(self.known)
            .during(|| self.context.decode(self.entries));
        if status != 0 {
            return Ok(Vec::new());
        }
        if seen.fetched_results {
            return Err("the context exports hidden states");
        }
        let (tokens, cells): (Vec<_>, Vec<_>) = seen.placed.into_iter().unzip();
        let same_tokens = !self.is_text() || self.entries.iter().map(|e| e.token).eq(tokens);
        if !same_tokens || cells.len() != self.entries.len() {
            return Err("the graphs do not show which cells were reserved");
        }
        Ok(cells)
    }

    /// Returns the tokens' cells, or none if the cache is full. `None` if anything else happened,
    /// and then the sequence is as it was.
    pub fn book(self) -> Option<Vec<Cell>> {
        let Self { context, entries, .. } = self;
        let (first, last) = entries.first().zip(entries.last())?;
        let watch = Watch::of_booking(context.memory(), entries.len());
        let (status, seen) = watch.during(|| context.decode_quietly(entries));
        let end = context.next_position(first.seq);
        match seen.booked {
            Some(cells) if end == last.position.next() => Some(cells),
            None if status == FULL => Some(Vec::new()),
            _ => {
                context.remove_from(first.seq, first.position);
                None
            }
        }
    }

    fn is_text(self) -> bool {
        !self.entries.iter().any(Entry::is_embedding)
    }
}
