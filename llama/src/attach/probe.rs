//! A free sequence, borrowed for the few tokens that examine and test a context.

use std::cell::Cell as Slot;
use std::rc::Rc;

use kvkeep_engine::Token;
use kvkeep_engine::kernels::Cell;

use super::Error;
use crate::api::{CellTable, Context, Entry, Graph, HiddenState, Position, SeqId};
use crate::call_trace::{CallTrace, KnownTensors, Purpose, used_cells};
use crate::reserve::{Direct, Request};

/// The tokens in a graph that is examined. Its signature depends on their number.
pub const PROBE_TOKENS: usize = 2;
/// Enough for a memory that has one row for many tokens to grow.
pub const MEASURED_TOKENS: usize = 128;
/// Where a graph that is examined begins. Settings such as an attention temperature only show far into a prompt.
pub const PROBE_START: Position = Position(1_000_003);

/// Dropping it empties the sequence.
pub struct Probe {
    pub context: Context,
    pub seq: SeqId,
    pub known: KnownTensors,
    /// What each token comes with, if the context is a draft head.
    pub hidden: Option<HiddenState>,
    /// How many tokens it has really had computed.
    pub computed: Slot<usize>,
}

impl Probe {
    pub fn on(context: Context, seq: SeqId, known: KnownTensors) -> Self {
        Self { context, seq, known, hidden: None, computed: Slot::new(0) }
    }

    /// Borrows the last free sequence, which shows whether we understand streams.
    pub fn borrow(context: Context) -> Result<Self, Error> {
        let is_free = |seq: &SeqId| context.next_position(*seq) == Position::FIRST;
        // In a window's cache, it would take the cells of other sequences' older rows.
        if context.window_tokens().is_some() && !context.sequences().all(|seq| is_free(&seq)) {
            return Err(Error::full());
        }
        let seq = context.sequences().rev().find(is_free).ok_or_else(Error::full)?;
        Ok(Self::on(context, seq, KnownTensors::default()))
    }

    /// Borrows a second sequence, if one is free.
    pub fn another(&self) -> Option<Self> {
        let is_free = |seq: &SeqId| self.context.next_position(*seq) == Position::FIRST;
        let seq = self.context.sequences().filter(|seq| *seq != self.seq).find(is_free)?;
        Some(Self::on(self.context, seq, self.known))
    }

    /// How many tokens all sequences have together.
    pub fn tokens_in_context(&self) -> usize {
        self.context.sequences().map(|seq| self.context.next_position(seq).0 as usize).sum()
    }

    pub fn trace(&self, purpose: Purpose) -> CallTrace {
        CallTrace::new(purpose).knowing(self.known)
    }

    /// Ordinary words: those at either end of a vocabulary are often special, or never trained.
    pub fn words(&self, seed: usize, count: usize) -> Vec<Token> {
        let all = self.context.words().max(2) as usize;
        let word = |index: usize| all / 4 + (seed * 101 + index * 37) % (all / 2);
        (0..count).map(|index| word(index) as Token).collect()
    }

    /// The same as a text begins.
    pub fn prompt(&self, seed: usize, count: usize) -> Vec<Token> {
        self.context.first_token().into_iter().chain(self.words(seed, count)).take(count).collect()
    }

    /// Decodes one batch, and returns what was seen.
    pub fn decode(&self, entries: &[Entry], trace: CallTrace) -> Result<CallTrace, Error> {
        if !trace.is_dry_run() {
            self.computed.set(self.computed.get() + entries.len());
        }
        let (status, seen) = trace.during(|| self.context.decode(entries));
        match Error::check_status(status) {
            Err(error) if !error.is_full() => {
                Err(format!("a trial decode failed with code {status}").into())
            }
            result => result.map(|()| seen),
        }
    }

    /// Entries for as many of some tokens as one batch takes.
    pub fn entries(&self, start: Position, tokens: &[Token]) -> Vec<Entry> {
        let tokens = &tokens[..tokens.len().min(self.context.batch_size())];
        let mut entries = Entry::consecutive(self.seq, start, tokens);
        for entry in &mut entries {
            entry.hidden = self.hidden.clone().map(Box::new);
        }
        entries
    }

    /// Decodes those.
    pub fn dry_run(
        &self,
        start: Position,
        tokens: &[Token],
        trace: CallTrace,
    ) -> Result<CallTrace, Error> {
        self.decode(&self.entries(start, tokens), trace)
    }

    /// Also returns what `examine` makes of the dry run's first graph.
    pub fn examine<T: 'static>(
        &self,
        start: Position,
        tokens: &[Token],
        examine: impl FnOnce(Graph<'_>) -> T + 'static,
    ) -> Result<(T, CallTrace), Error> {
        let (trace, found) = examining(self.trace(Purpose::Probe), examine);
        let seen = self.dry_run(start, tokens, trace)?;
        Ok((found.take().ok_or("the graphs of this llama.cpp cannot be seen")?, seen))
    }

    /// The table of the paged cells, if it is understood. It empties the sequence.
    pub fn table(&self) -> Option<CellTable> {
        self.clear();
        let trace = self.trace(Purpose::DryRun).finding_table(self.seq, PROBE_START);
        let found = self.dry_run(PROBE_START, &[0; PROBE_TOKENS], trace).ok()?.table;
        let table = found.and_then(|found| CellTable::of(self.context, found, used_cells));
        self.clear();
        table
    }

    /// Gives an empty sequence this many cells, without computing them.
    pub fn fill(&self, count: usize) -> Result<(), Error> {
        let entries = Entry::consecutive(self.seq, Position::FIRST, &vec![0; count]);
        for batch in entries.chunks(self.context.batch_size()) {
            self.decode(batch, self.trace(Purpose::DryRun))?;
        }
        Ok(())
    }

    /// Reserves cells for tokens as a restore does, and returns them.
    pub fn reserve(
        &self,
        direct: Option<Direct>,
        start: Position,
        tokens: &[Token],
    ) -> Result<Vec<Cell>, Error> {
        let entries = Entry::consecutive(self.seq, start, tokens);
        let request = Request { context: self.context, entries: &entries, known: self.known };
        let cells = request.reserve(direct, true)?;
        self.context.synchronize();
        (!cells.is_empty()).then_some(cells).ok_or_else(Error::full)
    }

    /// Computes tokens, and returns their paged cells.
    pub fn compute(&self, start: Position, tokens: &[Token]) -> Result<Vec<Cell>, Error> {
        let mut cells = Vec::new();
        for batch in Entry::consecutive(self.seq, start, tokens).chunks(self.context.batch_size()) {
            let seen = self.decode(batch, self.trace(Purpose::Test))?;
            cells.extend(seen.placed.iter().map(|(_, cell)| *cell));
        }
        self.context.synchronize();
        Ok(cells)
    }

    pub fn clear(&self) {
        self.context.remove_from(self.seq, Position::FIRST);
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Has a trace examine its first graph, and returns it with the place for the result.
pub fn examining<T: 'static>(
    trace: CallTrace,
    examine: impl FnOnce(Graph<'_>) -> T + 'static,
) -> (CallTrace, Rc<Slot<Option<T>>>) {
    let found = Rc::new(Slot::new(None));
    let place = Rc::clone(&found);
    (trace.examining(move |graph| place.set(Some(examine(graph)))), found)
}
