//! The two ways to have llama.cpp reserve cells for tokens without computing them.
//!
//! A dry run is a decode whose graphs are built and not run. A direct reservation is no decode: it
//! enters the tokens into the table of cells, as loading a state does. So it carries out no shift or
//! copy that is pending, and leaves recurrent state behind.

use kvkeep_engine::kernels::Cell;
use kvkeep_manager::{Error, Result, Streams};

use crate::api::{CellTable, Context, Entry};
use crate::call_trace::{CallTrace, KnownTensors, Purpose};

/// A table that was shown to take direct reservations.
#[derive(Clone, Copy)]
pub struct Direct {
    pub context: Context,
    pub table: CellTable,
    pub streams: Streams,
}

impl Direct {
    /// The entries are tokens that continue one sequence. An error says that the cache is full.
    pub fn reserve(self, entries: &[Entry]) -> Result<Vec<Cell>> {
        let mut cells = Vec::with_capacity(entries.len());
        // Where llama.cpp looks for cells depends on how many it needs at once.
        for entries in entries.chunks(self.context.micro_batch_size()) {
            let (stream, chosen) = self.table.append(entries).ok_or_else(Error::full)?;
            let first = (stream * self.streams.cells) as u32;
            cells.extend(chosen.into_iter().map(|cell| Cell(first + cell)));
        }
        Ok(cells)
    }
}

/// Entries that continue one sequence, and want no output.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub context: Context,
    pub entries: &'a [Entry],
    pub known: KnownTensors,
}

impl Request<'_> {
    /// Reserves directly what it can, but leaves the first token to a dry run if `needs_decode`.
    /// After an error, the caller has to remove what was reserved.
    pub fn reserve(self, direct: Option<Direct>, needs_decode: bool) -> Result<Vec<Cell>> {
        // Older versions take tokens and embeddings only in separate batches.
        let goes_on = |a: &Entry, b: &Entry| {
            a.is_embedding() == b.is_embedding() && b.position <= a.position.next()
        };
        // Only under M-RoPE may a decode skip the positions by which recurrent state lags.
        let may_lag = !self.known.is_recurrent || self.context.has_mrope();
        let mut cells = Vec::with_capacity(self.entries.len());
        for stretch in self.entries.chunk_by(goes_on) {
            let is_last = cells.len() + stretch.len() == self.entries.len();
            let direct = direct.filter(|_| !stretch[0].is_embedding() && (is_last || may_lag));
            let dry = direct.map_or(stretch.len(), |_| (needs_decode && cells.is_empty()).into());
            let (first, rest) = stretch.split_at(dry);
            // llama.cpp aborts on a batch that is larger than the context's.
            for entries in first.chunks(self.context.batch_size()) {
                cells.extend(Self { entries, ..self }.dry_run()?);
            }
            if let Some(direct) = direct {
                cells.extend(direct.reserve(rest)?);
            }
        }
        Ok(cells)
    }

    /// However llama.cpp refuses the tokens, that counts as a full cache.
    pub fn dry_run(self) -> Result<Vec<Cell>> {
        let trace = CallTrace::new(Purpose::DryRun).knowing(self.known);
        let (status, seen) = trace.during(|| self.context.decode(self.entries));
        if status != 0 {
            return Err(Error::full());
        }
        if seen.has_other_results() {
            return Err("the context exports hidden states".into());
        }
        if !seen.has_same_cells() {
            return Err("the parts of its memory have chosen different cells".into());
        }
        let (tokens, cells): (Vec<_>, Vec<_>) = seen.placed.into_iter().unzip();
        let same_tokens = !self.is_text() || self.entries.iter().map(|e| e.token).eq(tokens);
        if !same_tokens || cells.len() != self.entries.len() {
            return Err("the graphs do not show which cells were reserved".into());
        }
        Ok(cells)
    }

    fn is_text(self) -> bool {
        !self.entries.iter().any(Entry::is_embedding)
    }
}
