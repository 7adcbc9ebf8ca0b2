//! Shifted reuse: which rows of a prompt come from where its text stood before, and moving them in.
//!
//! A stretch of moved rows has an approximate mark at its start and another behind its end. No exact
//! lookup has those, so it reaches neither these rows nor any that are computed behind them.

use std::ops::Range;
use std::time::Instant;

use kvkeep_engine::config::Config;
use kvkeep_engine::{Mark, MovedRun, Prefix, RunLimits, Store};

use super::Session;
use super::decode::Decode;
use super::origins::{Setting, first_moved};
use super::run::Run;
use super::tail::tail_start;
use crate::api::Entry;

/// Fewer rows than this are worth neither a decode of their own nor the loss of exactness.
const MIN_MOVED_ROWS: usize = 32;

/// The settings of a context that shifts.
#[derive(Clone, Copy)]
pub struct Shifting {
    head: usize,
    tail: usize,
}

impl Shifting {
    pub fn new(config: &Config) -> Self {
        Self { head: config.reuse_head, tail: config.reuse_tail }
    }
}

/// What comes next for some entries of one sequence.
pub enum Step {
    /// This many of them are decoded as usual, and a moved run follows.
    Decode(usize),
    /// Their first ones are a moved run.
    Move(Move),
}

/// A run that is about to be moved in.
pub struct Move {
    run: MovedRun,
    rows: usize,
    /// The approximate marks that its rows get.
    marks: Vec<Mark>,
}

impl Session {
    /// What to do next with a sequence's entries, unless they have no moved run. Only a batch's
    /// first step asks what other processes have written.
    pub fn next_step(
        &mut self,
        entries: &[Entry],
        setting: Setting,
        is_first: bool,
    ) -> Option<Step> {
        let shifting = self.shared.attachment.shifting?;
        let prompt = self.prompt_of(entries, (0..entries.len()).collect(), setting)?;
        // An exact match always wins, so runs are only looked for behind it.
        let (known, end) = (self.known(&prompt), prompt.prefix.len());
        if known == end {
            return None;
        }
        self.await_sources(&prompt, known);
        let mut cursor = self.shared.tracker.lock().sequence(prompt.seq).runs.clone();
        let limits = RunLimits { head: shifting.head, shortest: MIN_MOVED_ROWS };
        let find = if is_first { Store::find_runs } else { Store::find_known_runs };
        let runs = find(&self.shared.store, &prompt.prefix, known, limits, &mut cursor);
        let mut tracker = self.shared.tracker.lock();
        let mut shifts = tracker.hits.get(&prompt.seq).map(|hit| hit.shifts).unwrap_or_default();
        shifts.extend(runs.iter().map(|run| run.shift));
        let sequence = tracker.sequence(prompt.seq);
        sequence.runs = cursor;

        let moved = sequence.origins.moved().chain(runs.iter().map(|run| run.rows.clone()));
        let tail =
            if prompt.is_open { end } else { tail_start(end + 1, shifting.tail, shifts, moved) };
        // The finder also counts equal tokens of earlier batches, so it may offer a few rows. An
        // exact sequence only takes those if they are all of a batch, and more are likely to follow.
        let is_exact = sequence.origins.toggles().is_empty();
        let least = if is_exact { MIN_MOVED_ROWS.min(entries.len()) } else { 1 };
        runs.into_iter().find_map(|run| {
            let gap = run.rows.start - prompt.start;
            let planned = match gap {
                0 => Move::of(run, &sequence.prefix, sequence.origins.ends_moved(), tail),
                _ => Move::of(run, &prompt.prefix, false, tail),
            };
            (planned.rows >= least).then_some(if gap == 0 {
                Step::Move(planned)
            } else {
                Step::Decode(gap)
            })
        })
    }

    /// Reserves cells for the first of a sequence's entries, and fills them from a run. Returns for
    /// how many that worked. An error says why this context must not be cached.
    pub fn move_in(
        &self,
        entries: &[Entry],
        setting: Setting,
        planned: &Move,
    ) -> Result<usize, String> {
        let (attachment, began) = (&self.shared.attachment, Instant::now());
        attachment.check_model()?;
        let (context, indices) = (attachment.context, (0..planned.rows).collect());
        let mut tracker = self.shared.tracker.lock();
        let sequence = tracker.sequence(entries[0].seq);
        let Some(mut run) = Run::of(entries, indices, setting, sequence, context) else {
            return Ok(0);
        };
        drop(tracker);
        let mut cells = self.reserve(&mut run, planned.rows).inspect_err(|_| {
            context.remove_from(run.seq, run.first_position());
        })?;
        run.hit.reserving = began.elapsed();
        if !cells.is_empty() {
            cells.truncate(self.shared.store.restore_run(&planned.run, &attachment.cache, &cells));
        }
        let filled = cells.len();
        run.restored = cells;
        if run.reserved && filled < planned.rows {
            run.give_back(filled, context);
        }
        if filled == 0 {
            return Ok(0);
        }
        run.entries.truncate(filled);
        run.marks.retain(|mark| !mark.is_approximate());
        run.marks.extend(&planned.marks);
        run.marks.sort_by_key(|mark| mark.row);
        planned.run.tiers().into_iter().for_each(|tier| run.hit.add_source(tier));
        (run.hit.tokens, run.hit.time) = (filled, began.elapsed());
        self.end(Decode::of(run), &Default::default())?;
        if let Some(hit) = self.shared.tracker.lock().hits.get_mut(&entries[0].seq) {
            hit.shifts.extend([planned.run.shift]);
        }
        Ok(filled)
    }

    /// A prompt's end only shows in its last batch, so an earlier one may have moved rows into its
    /// tail. This removes them with all behind them, and returns what has to be decoded in their
    /// place before the sequence's next entries.
    pub fn uncover_tail(&self, entries: &[Entry], setting: Setting) -> Option<Vec<Entry>> {
        let (shifting, context) =
            (self.shared.attachment.shifting?, self.shared.attachment.context);
        let (silent, seq) = (entries.iter().position(|entry| entry.output)?, entries[0].seq);
        let mut tracker = self.shared.tracker.lock();
        let shifts = tracker.hits.get(&seq).map(|hit| hit.shifts).unwrap_or_default();
        let sequence = tracker.sequence(seq);
        let (len, end) = (sequence.len(), sequence.origins.end());
        let tail = tail_start(len + silent + 1, shifting.tail, shifts, sequence.origins.moved());
        let first = first_moved(sequence.origins.toggles(), tail..len)?;
        let is_plain = |mark: &Mark| mark.row <= first || mark.is_approximate();
        // Cells that are shared would not come free, and the new rows might not fit.
        let can_replace = sequence.shared <= first
            && sequence.prefix.marks().iter().all(is_plain)
            && setting == (Setting { adapters: sequence.origins.adapters_at(first), causal: true })
            && entries[0].position == end
            && context.ends_at(seq, end);
        can_replace.then_some(())?;
        let position = sequence.origins.position_of(first);
        let replacements = Entry::silent(seq, position, &sequence.prefix.tokens()[first..]);
        sequence.truncate(position);
        context.remove_from(seq, position);
        if let Some(hit) = tracker.hits.get_mut(&seq) {
            hit.shifted = hit.shifted.saturating_sub(replacements.len());
        }
        Some(replacements)
    }
}

impl Move {
    /// What the prompt's tail leaves of a run. `before` has the rows that precede it, and `is_moved`
    /// says whether the last of those is a moved one.
    fn of(run: MovedRun, before: &Prefix, is_moved: bool, tail: usize) -> Self {
        let (Range { start, end }, source) = (run.rows.clone(), run.source());
        if run.shift != 0 || source.shared_len(before) < start {
            let marks = Vec::from_iter((!is_moved).then(|| Mark::approximate(start)));
            return Self { run, rows: end.min(tail).saturating_sub(start), marks };
        }
        // It is this very conversation. Under the same marks, none of it is stored again.
        let toggles = source.marks().iter().filter(|mark| mark.is_approximate());
        let toggles = Vec::from_iter(toggles.map(|mark| mark.row));
        let end = first_moved(&toggles, tail.max(start)..end).unwrap_or(end);
        let within = toggles.into_iter().filter(|row| (start..end).contains(row));
        Self { rows: end - start, marks: within.map(Mark::approximate).collect(), run }
    }
}
