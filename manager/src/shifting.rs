//! Shifted reuse: rows of a prompt come from where its text stood before, and what lies between such
//! moved runs is decoded as usual.
//!
//! A stretch of moved rows has an approximate mark at its start and another behind its end. No exact
//! lookup has those, so it reaches neither these rows nor any that are computed behind them.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use kvkeep_engine::{Mark, MovedRun, Prefix, RunLimits, Store, Token};

use crate::batch::{Batch, DecodeMode, Entry, SeqId};
use crate::cache::Cache;
use crate::error::{Error, Result};
use crate::layout::Shifting;
use crate::manager::CacheManager;
use crate::pending::Pending;
use crate::plan::{Plan, Source};
use crate::run_cost::Cut;
use crate::sequence::first_moved;
use crate::sharing::{self, Prompt};
use crate::tail::{Shifts, tail_start};
use crate::{reservation, tracking, writer};

/// Fewer rows than this are worth neither a decode of their own nor the loss of exactness.
const MIN_MOVED_ROWS: usize = 32;
/// Fewer rows before a run are computed without a word to other processes.
const MIN_LEASED_ROWS: usize = 256;
/// Texts that share a run have a piece of this many tokens in common, wherever one is cut up.
const PIECE_TOKENS: usize = 16;

/// What comes next for some entries of one sequence.
enum Next {
    /// This many of them are decoded as usual, and a moved run follows.
    Gap(usize),
    /// Their first ones are a moved run.
    Move(Move),
}

/// A run that is about to be moved in.
struct Move {
    run: MovedRun,
    rows: usize,
    /// The approximate marks that its rows get.
    boundaries: Vec<Mark>,
}

/// Takes each prompt of a batch up to the end of its last moved run, if the context shifts.
pub fn restore_moved_runs(manager: &mut CacheManager, pending: &mut Pending<'_>) -> Result<()> {
    // The rows of an image cannot be taken back one by one.
    let settings = manager.options.shifting.filter(|_| !pending.batch.has_embeddings());
    let Some((settings, mode)) = settings.zip(pending.batch.mode) else { return Ok(()) };
    let parts = pending.batch.by_sequence();
    for (&seq, entries) in &parts {
        let tail = manager.cache.ask(|cache| uncover_tail(cache, entries, mode, settings));
        // They take the cells that were just freed, so this is no failure that a retry mends.
        for part in tail.flatten().unwrap_or_default().chunks(manager.host.limits().batch) {
            reservation::decode_own(manager, part, mode).map_err(|_| Error::fatal())?;
        }
        let mut rest = &entries[..];
        let mut gap = None;
        loop {
            let began = manager.host.now();
            let is_first = rest.len() == entries.len();
            let rows = match manager
                .cache
                .ask(|cache| next(cache, rest, mode, settings, is_first))
                .flatten()
            {
                Some(Next::Gap(rows)) => {
                    if parts.len() == 1 && rows >= MIN_LEASED_ROWS {
                        let gap = Batch::new(rest[..rows].into(), mode);
                        sharing::wait_for_peers(manager, &gap, sharing::paged_prompt);
                    }
                    gap = Some((rows, began));
                    reservation::decode_own(manager, &rest[..rows], mode).map(|()| rows)?
                }
                Some(Next::Move(run)) => {
                    let rows = manager.cache.with(|cache| run.restore(cache, rest, mode));
                    // Only a restore waits until a device has computed the gap, so both are timed.
                    if let Some((tokens, began)) = gap.take() {
                        let cut = Cut { tokens, began, ended: manager.host.now() };
                        manager.cache.ask(|it| it.stats.run_cost.record_cut(cut));
                    }
                    rows.unwrap_or(0)
                }
                None => 0,
            };
            if rows == 0 {
                break;
            }
            pending.take_first(seq, rows);
            rest = &rest[rows..];
        }
    }
    Ok(())
}

/// `None` if the entries have no moved run. Only a batch's first step asks what other processes have
/// written.
fn next(
    cache: &mut Cache<'_>,
    entries: &[Entry],
    mode: DecodeMode,
    settings: Shifting,
    is_first: bool,
) -> Option<Next> {
    let store = cache.store;
    let mut prompt = Prompt::of(cache, entries.into(), mode)?;
    let end = prompt.prefix.len();
    // An exact match always wins, so runs are only looked for behind it.
    let known = Some(prompt.look_up(cache)).filter(|known| *known < end)?;
    wait_for_sources(cache, &prompt, known);
    let mut cursor = cache.sequence(prompt.seq).run_cursor.clone();
    let limits = RunLimits { head: settings.head, shortest: MIN_MOVED_ROWS };
    let find = if is_first { Store::find_runs } else { Store::find_known_runs };
    let mut runs = cache.unlocked(|| find(store, &prompt.prefix, known, limits, &mut cursor));
    runs.retain(|run| !is_repetition(cache, &prompt, run));
    let break_even = cache.stats.run_cost.break_even(cache.host.now());
    // The host cuts a batch into micro-batches itself, so one more cut costs at most one of those.
    let break_even = break_even.min(cache.host.limits().micro_batch);
    let mut shifts = shifts_of(cache, prompt.seq);
    shifts.extend(runs.iter().map(|run| run.shift));
    let sequence = cache.sequence(prompt.seq);
    sequence.run_cursor = cursor;

    let moved = sequence.metadata().moved().chain(runs.iter().map(|run| run.rows.clone()));
    let tail = if prompt.is_open { end } else { tail_start(end + 1, settings.tail, shifts, moved) };
    // The finder also counts equal tokens of earlier batches, so it may offer a few rows. An exact
    // sequence only takes those if they are all of a batch, and more are likely to follow.
    let is_exact = sequence.metadata().boundaries().is_empty();
    let least = if is_exact { MIN_MOVED_ROWS.max(break_even).min(entries.len()) } else { 1 };
    runs.into_iter().find_map(|run| match run.rows.start - prompt.start {
        0 => {
            let planned = Move::of(run, sequence.prefix(), sequence.metadata().ends_moved(), tail);
            (planned.rows >= least).then_some(Next::Move(planned))
        }
        gap => {
            let rows = Move::of(run, &prompt.prefix, false, tail).rows;
            (rows >= least.max(break_even)).then_some(Next::Gap(gap))
        }
    })
}

/// Whether a run's source was computed for this very prompt. The writer may have saved that by now,
/// but a prompt that is new to the cache has to get the host's own answer.
fn is_repetition(cache: &mut Cache<'_>, prompt: &Prompt, run: &MovedRun) -> bool {
    let restored = cache.stats.hits.get(&prompt.seq).map_or(0, |hit| hit.tokens + hit.shifted);
    let old_rows = cache.sequence(prompt.seq).activity.answered + restored;
    let end = run.source_rows().end;
    old_rows < end && end <= prompt.start && end <= run.source().shared_len(&prompt.prefix)
}

impl Move {
    /// What the prompt's tail leaves of a run. `before` has the rows that precede it, and `is_moved`
    /// says whether the last of those is a moved one.
    fn of(run: MovedRun, before: &Prefix, is_moved: bool, tail: usize) -> Self {
        let Range { start, end } = run.rows;
        if run.shift != 0 || run.source().shared_len(before) < start {
            let boundaries = Vec::from_iter((!is_moved).then(|| Mark::approximate(start)));
            return Self { run, rows: end.min(tail).saturating_sub(start), boundaries };
        }
        // It is this very conversation. Under the same marks, none of it is stored again.
        let marks = run.source().marks().iter().filter(|mark| mark.is_approximate());
        let rows = Vec::from_iter(marks.map(|mark| mark.row));
        let end = first_moved(&rows, tail.max(start)..end).unwrap_or(end);
        let within = rows.into_iter().filter(|row| (start..end).contains(row));
        Self { rows: end - start, boundaries: within.map(Mark::approximate).collect(), run }
    }

    /// Gives the first of a sequence's entries their rows, and returns for how many that worked.
    fn restore(self, cache: &mut Cache<'_>, entries: &[Entry], mode: DecodeMode) -> Result<usize> {
        let Some(mut run) = tracking::run_of(cache, entries[..self.rows].into(), mode) else {
            return Ok(0);
        };
        run.set_boundaries(self.boundaries);
        let shift = self.run.shift;
        let plan = Plan::of(run.start..run.start + self.rows, Source::Moved(self.run));
        let rows = reservation::restore(cache, run, &plan)?;
        if let Some(hit) = cache.stats.hits.get_mut(&entries[0].seq).filter(|_| rows > 0) {
            hit.shifts.extend([shift]);
        }
        Ok(rows)
    }
}

/// A prompt's end only shows in its last batch, so an earlier one may have moved rows into its tail.
/// This removes them with all behind them, and returns what has to be decoded in their place before
/// the sequence's next entries.
fn uncover_tail(
    cache: &mut Cache<'_>,
    entries: &[Entry],
    mode: DecodeMode,
    settings: Shifting,
) -> Option<Vec<Entry>> {
    let host = cache.host;
    let before_output = entries.iter().position(|entry| entry.output)?;
    let seq = entries[0].seq;
    let shifts = shifts_of(cache, seq);
    let sequence = cache.sequence(seq);
    let metadata = sequence.metadata();
    let tail =
        tail_start(sequence.len() + before_output + 1, settings.tail, shifts, metadata.moved());
    let first = first_moved(metadata.boundaries(), tail..sequence.len())?;
    // Cells that are shared would not come free, and the new rows might not fit.
    let can_replace = sequence.shared_rows.unwrap_or(0) <= first
        && sequence.prefix().marks().iter().all(|mark| mark.row <= first || mark.is_approximate())
        && mode == DecodeMode::causal(metadata.adapters_at(first))
        && entries[0].position == sequence.end()
        && host.ends_at(seq, sequence.end());
    can_replace.then_some(())?;
    let position = metadata.position_of(first);
    let replacements = Entry::consecutive(seq, position, &sequence.prefix().tokens()[first..]);
    sequence.truncate(position);
    cache.wait_until_no_cell_is_read();
    host.remove_from(seq, position);
    if let Some(hit) = cache.stats.hits.get_mut(&seq) {
        hit.shifted = hit.shifted.saturating_sub(replacements.len());
    }
    Some(replacements)
}

fn shifts_of(cache: &Cache<'_>, seq: SeqId) -> Shifts {
    cache.stats.hits.get(&seq).map(|hit| hit.shifts).unwrap_or_default()
}

/// Runs are found in the tiers, and a prompt often comes before the one that it was edited from has
/// got there. So this waits until the writer has saved all rows that share text with a prompt's cold
/// ones, which takes far less time than computing. A writer that was too slow is not waited for again
/// until it stirs.
fn wait_for_sources(cache: &mut Cache<'_>, prompt: &Prompt, known: usize) {
    if cache.writer.stuck_at == Some(cache.writer.steps) {
        return;
    }
    let cold = &prompt.prefix.tokens()[known..];
    let windows =
        std::cell::LazyCell::new(|| HashSet::<&[Token]>::from_iter(cold.windows(PIECE_TOKENS)));
    let is_wanted =
        |tokens: &[Token]| tokens.chunks_exact(PIECE_TOKENS).any(|it| windows.contains(it));
    for seq in
        cache.those(|seq, it| seq != prompt.seq && is_wanted(&it.prefix().tokens()[it.saved..]))
    {
        // A writer that needs the host lock cannot reach their cells while we are here.
        cache.spill(seq);
    }
    let last = cache.spills.iter().rfind(|spill| is_wanted(&spill.prefix.tokens()[spill.start..]));
    let Some(last) = last.map(Arc::downgrade) else { return };
    let computing = cache.store.prefill_pace().unwrap_or_default() * cold.len() as u32;
    let longest = cache.store.disk_deadline().saturating_add(computing / 2);
    if !writer::wait_until(cache, Instant::now().checked_add(longest), |it| {
        it.spills.iter().all(|it| Arc::as_ptr(it) != last.as_ptr())
    }) {
        cache.writer.stuck_at = Some(cache.writer.steps);
    }
}
