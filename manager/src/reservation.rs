//! Runs plans. A reservation takes cells for a run's first rows and fills them, the host computes
//! the rest, and then all of it is committed or rolled back.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use kvkeep_engine::config::StoreType;
use kvkeep_engine::counters::{self, Counter, Reason};
use kvkeep_engine::kernels::{Cell, KernelError};
use kvkeep_engine::{Rows, staged};

use crate::batch::{Batch, DecodeMode, Entry, Position, SeqId};
use crate::cache::Cache;
use crate::error::{Error, Result};
use crate::host::{Host, Trace};
use crate::manager::CacheManager;
use crate::pending::Pending;
use crate::plan::{Plan, Source, Step};
use crate::sequence::{MIN_TOKENS, Run};
use crate::stats::Hit;
use crate::tracking::{self, FilledRun};

/// How much goes from cell to cell at a time.
const LIVE_COPY_BYTES: usize = 8 << 20;

/// The plans that have just been found for some of a batch's sequences.
pub type Plans = BTreeMap<SeqId, Plan<'static>>;

/// Decodes what is left of a batch. After a failure the memory is as it was.
pub fn decode(manager: &mut CacheManager, pending: &mut Pending<'_>, plans: Plans) -> Result<()> {
    if pending.is_done() {
        return Ok(());
    }
    let mut decode = Decode::begin(manager, &pending.batch);
    decode.restore(manager, plans)?;
    for reservation in &decode.reservations {
        pending.take_first(reservation.run.seq, reservation.cells.len());
    }
    let began = Instant::now();
    let computed = match pending.is_done() {
        true => Ok(Trace::default()),
        false => manager.host.decode(&pending.batch.entries, pending.original.take()),
    };
    match computed {
        Ok(trace) => decode.commit(manager, &pending.batch, trace, began),
        Err(error) => return decode.roll_back(manager).and(Err(error)),
    }
    Ok(())
}

/// The same for a batch of our own.
pub fn decode_own(manager: &mut CacheManager, entries: &[Entry], mode: DecodeMode) -> Result<()> {
    decode(manager, &mut Pending::new(Batch::new(entries.into(), mode), None), Plans::new())
}

/// Runs a plan outside a decode, and returns for how many of its rows that worked. The sequence has
/// those now, unless the plan has a checkpoint and was not completed.
pub fn restore(cache: &mut Cache<'_>, run: Run, plan: &Plan<'_>) -> Result<usize> {
    let seq = run.seq;
    let mut reservation = Reservation::new(&cache.shared.host, run);
    cache.sequence(seq).is_busy = true;
    let filled = reservation.fill(cache, plan);
    cache.sequence(seq).is_busy = false;
    if filled.is_ok() && !reservation.cells.is_empty() {
        let mut rows = reservation.commit(&mut Trace::default());
        rows.run.entries.truncate(rows.cells.len());
        tracking::end_decode(cache, vec![rows]);
    }
    filled
}

/// The sequences of a batch that is being decoded.
struct Decode {
    reservations: Vec<Reservation>,
    /// Those whose new rows we cannot vouch for, each with its lowest position in the batch.
    untracked: Vec<(SeqId, Position)>,
}

impl Decode {
    fn begin(manager: &mut CacheManager, batch: &Batch) -> Self {
        let (runs, untracked) =
            manager.cache.ask(|cache| tracking::begin_decode(cache, batch)).unwrap_or_default();
        let reservations = runs.into_iter().map(|run| Reservation::new(&manager.host, run));
        Self { reservations: reservations.collect(), untracked }
    }

    /// Fills in what the cache has of each run. If the cache turns itself off over that, the host
    /// computes the whole batch.
    fn restore(&mut self, manager: &mut CacheManager, mut plans: Plans) -> Result<()> {
        // With checkpoints, rows are only restored together with one. On request, only when asked.
        if manager.layout.state.is_some() || manager.options.on_request {
            return Ok(());
        }
        let filled = manager.cache.with(|cache| {
            self.reservations.iter_mut().try_for_each(|it| it.fill_prompt(cache, &mut plans))
        });
        filled.or_else(|error| {
            self.roll_back(manager)?;
            if manager.cache.is_on() { Err(error) } else { Ok(()) }
        })
    }

    /// The host has its rows now, whatever becomes of the cache.
    fn commit(self, manager: &mut CacheManager, batch: &Batch, mut trace: Trace, began: Instant) {
        let mut filled =
            Vec::from_iter(self.reservations.into_iter().map(|it| it.commit(&mut trace)));
        let _ = manager.cache.with(|cache| {
            if filled.iter().any(|it| it.cells.len() != it.run.entries.len()) {
                return Err("the graphs do not show where a batch's tokens went".into());
            }
            if trace.has_finished_earlier {
                cache.count_all_as_computed();
            }
            for (seq, lowest) in self.untracked {
                tracking::append_unknown(cache, seq, lowest, batch.shares_tokens);
            }
            for wrong in filled.extract_if(.., |it| trace.short_windows.contains(&it.run.seq)) {
                tracking::append_unknown(cache, wrong.run.seq, wrong.run.first_position(), false);
            }
            tracking::end_decode(cache, filled);
            tracking::record_pace(cache, batch.entries.len(), began.elapsed());
            Ok(())
        });
    }

    fn roll_back(&mut self, manager: &mut CacheManager) -> Result<()> {
        let runs = self.reservations.iter().map(|it| (it.run.seq, it.run.first_position()));
        for (seq, lowest) in runs.chain(self.untracked.drain(..)) {
            manager.cache.ask(|cache| tracking::abandon(cache, seq, lowest));
        }
        self.reservations.drain(..).map(|mut it| it.free_from(0)).fold(Ok(()), Result::and)
    }
}

/// A run, and the cells that hold its first rows.
struct Reservation {
    run: Run,
    reserved: ReservedCells,
    cells: Vec<Cell>,
    hit: Hit,
    /// See [`FilledRun::stored`].
    stored: usize,
    /// See [`FilledRun::lossy`].
    lossy: usize,
}

/// Frees a sequence's cells from an entry on when it is dropped. That is the last resort, as it cannot
/// bring back the start of an image.
struct ReservedCells {
    host: Arc<dyn Host>,
    first: Option<Entry>,
}

impl Drop for ReservedCells {
    fn drop(&mut self) {
        if let Some(first) = &self.first {
            self.host.remove_from(first.seq, first.position);
        }
    }
}

impl Reservation {
    /// One without cells.
    fn new(host: &Arc<dyn Host>, run: Run) -> Self {
        let reserved = ReservedCells { host: Arc::clone(host), first: None };
        Self { run, reserved, cells: Vec::new(), hit: Hit::default(), stored: 0, lossy: 0 }
    }

    /// Fills in what the cache has of a prompt. If there are too few cells, the host's decode is
    /// going to fail as it would without us.
    fn fill_prompt(&mut self, cache: &mut Cache<'_>, plans: &mut Plans) -> Result<()> {
        let Run { seq, start, restorable, ref entries, .. } = self.run;
        if restorable == 0 || start + entries.len() < MIN_TOKENS {
            return Ok(());
        }
        let found = plans
            .remove(&seq)
            .filter(|plan| plan.rows.start == start && plan.wanted == start + restorable);
        let plan = found.unwrap_or_else(|| {
            let prefix = Arc::new(cache.sequence(seq).prefix_with(&self.run));
            Plan::find(cache, seq, &prefix, start)
        });
        plan.adopt(cache, seq);
        plan.start_reading(cache.store);
        match self.fill(cache, &plan) {
            Err(error) if !error.is_full() => Err(error),
            _ => Ok(()),
        }
    }

    /// Reserves cells for a plan, runs its steps, and frees what stays empty. Returns for how many
    /// rows that worked. Without its checkpoint, a plan's last row counts as missing.
    fn fill(&mut self, cache: &mut Cache<'_>, plan: &Plan<'_>) -> Result<usize> {
        if cache.host.has_changed_weights() {
            return Err("the model's file was written while it is loaded".into());
        }
        let began = Instant::now();
        let seq = self.run.seq;
        if let Err(error) = self.reserve(cache, plan.rows.len()) {
            if error.is_full() {
                self.keep_first(cache, 0)?;
            }
            return Err(error);
        }
        self.hit.reserving = began.elapsed();

        let end = plan
            .steps
            .iter()
            .find_map(|step| self.run_step(cache, step).err())
            .unwrap_or(plan.rows.end);
        let filled = end - plan.rows.start;
        if end < plan.rows.end {
            self.keep_first(cache, if plan.has_checkpoint() { 0 } else { filled })?;
        }
        let kept = self.run.start + self.cells.len();
        self.hit.tokens = self.cells.len();
        if !plan.rows.is_empty() {
            self.hit.time = plan.time + began.elapsed();
        }
        self.stored = Some(plan.stored.min(kept)).filter(|row| *row > self.run.start).unwrap_or(0);
        self.lossy = self.lossy.min(kept);
        if kept < plan.wanted && !plan.has_checkpoint() {
            let declined = plan.is_declined.then_some(Reason::ComputingFaster);
            let failed = (kept < plan.rows.end).then_some(Reason::RestoreFailed);
            cache.stats.fall_short(seq, kept, failed.or(declined));
        }
        Ok(filled)
    }

    fn reserve(&mut self, cache: &mut Cache<'_>, count: usize) -> Result<()> {
        let Cache { host, layout, .. } = *cache;
        let seq = self.run.seq;
        if count == 0 || !layout.has_rows() {
            self.cells = vec![Cell(0); count];
            return Ok(());
        }
        // If the sequence goes on with rows that we do not know, the batch is the host's mistake.
        if !host.ends_at(seq, cache.sequence(seq).end()) {
            return Err(Error::full());
        }
        self.reserved.first = self.run.entries.first().cloned();
        let is_first = !cache.stats.hits.contains_key(&seq);
        let needs_decode = is_first || cache.has_pending_update();
        let cells = cache.unlocked(|| host.reserve(&self.run.entries[..count], needs_decode));
        // A device may still be computing, or shifting keys in the very cells that we are to fill.
        cache.synchronize();
        self.cells = cells?;
        Ok(())
    }

    /// An error is the row at which the step has ended early.
    fn run_step(&mut self, cache: &mut Cache<'_>, step: &Step<'_>) -> Result<(), usize> {
        match step {
            Step::Load { rows, from } => {
                let loaded = self.load(cache, rows.clone(), from).unwrap_or_else(|error| {
                    cache.layout.rows.warn("cannot restore rows, so they are computed", &error);
                    0
                });
                if loaded == rows.len() { Ok(()) } else { Err(rows.start + loaded) }
            }
            Step::Checkpoint { state, from } => {
                let host = cache.host;
                let loaded = cache.unlocked(|| host.load_state(self.run.seq, state));
                loaded.ok_or(self.run.start + self.cells.len() - 1)?;
                counters::add(Counter::RestoredBytes(from), state.len() as u64);
                self.hit.checkpoint_bytes = state.len();
                self.hit.add_source(from);
                Ok(())
            }
        }
    }

    /// Returns how many of the rows are in their cells now.
    fn load(
        &mut self,
        cache: &mut Cache<'_>,
        rows: Range<usize>,
        from: &Source<'_>,
    ) -> Result<usize, KernelError> {
        let Cache { store, layout, .. } = *cache;
        let stored = &layout.rows;
        let cells = &self.cells[rows.start - self.run.start..][..rows.len()];
        let mut lossy = if stored.is_lossy() { rows.end } else { 0 };
        let mut sources = vec!["slot"];
        let loaded = match from {
            Source::Tiers(lookup, prefix) => {
                let end = cache.unlocked(|| store.restore(lookup, prefix, stored, cells));
                sources = lookup.within(rows.start..end).pieces.iter().map(|it| it.tier).collect();
                end - rows.start
            }
            Source::Sequence(seq, prefix) => {
                let other = cache.sequence(*seq);
                lossy = other.lossy;
                let end = rows.end.min(other.readable_rows_of(prefix));
                let originals = other.cells.get(rows.start..end).unwrap_or_default().to_vec();
                copy_cells(cache, &originals, cells)?
            }
            Source::Spill(spill) => {
                cache
                    .unlocked(|| stored.scatter(cells, &spill.payload, rows.start - spill.start))?;
                rows.len()
            }
            Source::Moved(run) => {
                lossy = 0;
                sources = run.tiers();
                cache.unlocked(|| store.restore_run(run, stored, cells))
            }
            Source::Anchors { payload, start } => {
                lossy = 0;
                sources = vec!["anchors"];
                let estimated = Rows { payload: *payload, first_row: rows.start - start, cells };
                stored.stored_as(StoreType::Native).scatter_all(&[estimated], *start as i32)?;
                rows.len()
            }
        };
        if sources == ["slot"] {
            counters::add(Counter::RestoredBytes("slot"), stored.shape(loaded).bytes() as u64);
        }
        if loaded > 0 && lossy > rows.start {
            self.lossy = lossy.min(rows.start + loaded);
        }
        for source in sources.into_iter().filter(|_| loaded > 0) {
            self.hit.add_source(source);
        }
        Ok(loaded)
    }

    /// Frees the cells behind those of its first entries, and has the cache let go of what goes with them.
    fn keep_first(&mut self, cache: &mut Cache<'_>, count: usize) -> Result<()> {
        if self.reserved.first.is_some() {
            cache.cut(self.run.seq, self.run.entries[count].position);
        }
        self.free_from(count)
    }

    /// The host removes rows by position, so all of an M-RoPE image goes together. What earlier
    /// batches had of it is computed again. If that fails, rows are lost that the host counts on.
    fn free_from(&mut self, first: usize) -> Result<()> {
        let Run { seq, entries, earlier, .. } = &self.run;
        let position = entries[first].position;
        let kept = entries.partition_point(|entry| entry.position < position);
        self.cells.truncate(kept);
        let host = &self.reserved.host;
        if self.reserved.first.is_some() {
            host.remove_from(*seq, position);
            if self.reserved.first.take_if(|_| kept == 0).is_some() {
                for batch in earlier {
                    host.decode(batch, None).map_err(|_| Error::fatal())?;
                }
            }
        }
        Ok(())
    }

    /// Hands the cells over to the sequence, with those that the host has computed behind them.
    fn commit(self, trace: &mut Trace) -> FilledRun {
        let Self { run, mut reserved, mut cells, hit, stored, lossy } = self;
        reserved.first = None;
        cells.extend(trace.cells.remove(&run.seq).unwrap_or_default());
        FilledRun { run, cells, hit, stored, lossy }
    }
}

/// Copies cells to others, bit for bit whatever the tiers keep. Returns how many it has copied:
/// those before the first that is not finite.
fn copy_cells(
    cache: &mut Cache<'_>,
    originals: &[Cell],
    targets: &[Cell],
) -> Result<usize, KernelError> {
    let store = cache.store;
    let native = cache.layout.rows.stored_as(StoreType::Native);
    let step = native.rows_within(LIVE_COPY_BYTES);
    let copy = |staging: &mut Vec<u8>| {
        let mut copied = 0;
        for (from, to) in originals.chunks(step).zip(targets.chunks(step)) {
            let payload = staged(staging, native.shape(from.len()).bytes());
            let payload = payload.ok_or_else(|| KernelError("out of memory".into()))?;
            let finite = native.gather_finite(from, (&mut *payload).into())?;
            native.scatter(&to[..finite], payload, 0)?;
            copied += finite;
            if finite < from.len() {
                break;
            }
        }
        Ok(copied)
    };
    cache.unlocked(|| store.with_staging(copy))
}
