//! Where the next rows of a prompt come from. A plan is plain data: it holds no lock and no open file.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvkeep_engine::{Cursor, Lookup, MovedRun, Payload, Prefix, Store};

use crate::batch::SeqId;
use crate::cache::{Cache, Spill};
use crate::draft;
use crate::sequence::Sequence;

#[derive(Default)]
pub struct Plan<'a> {
    /// The rows that the steps bring.
    pub rows: Range<usize>,
    /// Each begins where the one before it ends.
    pub steps: Vec<Step<'a>>,
    /// The row up to which the lookup was asked for rows, if there was one.
    pub wanted: usize,
    /// The row up to which the local tiers have them.
    pub stored: usize,
    /// Whether a tier may have further rows, which are faster to compute.
    pub is_declined: bool,
    /// How long it took to find all that.
    pub time: Duration,
    cursor: Cursor,
}

pub enum Step<'a> {
    Load {
        rows: Range<usize>,
        from: Source<'a>,
    },
    /// The unpaged state at the plan's end, which has been verified. No row is of use without it.
    Checkpoint {
        state: &'a [u8],
        from: &'static str,
    },
}

pub enum Source<'a> {
    /// Blocks of a prefix, in local tiers or in the remote one.
    Tiers(Lookup, Arc<Prefix>),
    /// The cells of a sequence that has this prefix.
    Sequence(SeqId, Arc<Prefix>),
    /// Rows that wait for the writer.
    Spill(Arc<Spill>),
    /// The same text at another position, whose keys have to be rotated.
    Moved(MovedRun),
    /// What anchors have estimated for a segment at position 0, which now begins at `start`.
    Anchors { payload: Payload<'a>, start: usize },
}

impl<'a> Plan<'a> {
    /// One that takes all its rows from one source.
    pub fn of(rows: Range<usize>, from: Source<'a>) -> Self {
        let mut plan = Self { rows: rows.start..rows.start, ..Self::default() };
        plan.load_to(rows.end, from);
        plan
    }

    /// Looks for a prefix's rows from `start` on, on behalf of a sequence.
    pub fn find(cache: &mut Cache<'_>, seq: SeqId, prefix: &Arc<Prefix>, start: usize) -> Self {
        let began = Instant::now();
        let store = cache.store;
        let sequence = cache.sequence(seq);
        let mut cursor = sequence.cursor.clone();
        let mut plan = Self { rows: start..start, wanted: prefix.len(), ..Self::default() };
        if sequence.is_private || cache.layout.has_pooled_rows && cache.is_shift_pending {
            return plan;
        }
        // These are taken before the tiers are asked, since a spill leaves the queue once a tier has it.
        let spills = Vec::from_iter(cache.spills.iter().cloned());

        let local = cache.unlocked(|| store.look_up(prefix, start, &mut cursor));
        let local = store.decline_slow_reads(local);
        plan.stored = local.positions.end;
        // Rows that a sequence has computed are better than those of a lossy tier.
        let computed = |other: &Sequence| start.max(other.lossy)..plan.stored;
        let better = cache.layout.rows.is_lossy().then(|| best_sequence(cache, prefix, computed));
        if let Some((rows, other)) = better.flatten() {
            plan.load_blocks(local.within(start..rows.start), prefix);
            plan.load_to(rows.end, Source::Sequence(other, prefix.clone()));
        }
        plan.load_blocks(local.within(plan.rows.end..plan.stored), prefix);

        // Rows that are still with this context may not have reached a tier.
        loop {
            let end = plan.rows.end;
            if let Some((rows, other)) = best_sequence(cache, prefix, |_| end..prefix.len()) {
                plan.load_to(rows.end, Source::Sequence(other, prefix.clone()));
            } else if let Some((reach, spill)) = best_spill(&spills, prefix, end) {
                plan.load_to(reach, Source::Spill(spill));
            } else {
                break;
            }
        }

        let remote = cache.unlocked(|| store.look_up_remote(prefix, plan.rows.end, &mut cursor));
        plan.is_declined = local.is_declined || remote.is_declined;
        plan.load_blocks(remote, prefix);
        draft::rows::limit(cache, seq, prefix, &mut plan);
        Self { cursor, time: began.elapsed(), ..plan }
    }

    /// The same for rows that no sequence offers, in any view of the tiers.
    pub fn find_stored(
        cache: &mut Cache<'_>,
        store: &Store,
        prefix: &Arc<Prefix>,
        start: usize,
        cursor: &mut Cursor,
    ) -> Self {
        let spills = Vec::from_iter(cache.spills.iter().cloned());
        let mut plan = Self { rows: start..start, ..Self::default() };
        cache.unlocked(|| {
            plan.load_blocks(store.look_up(prefix, start, cursor), prefix);
            while let Some((reach, spill)) = best_spill(&spills, prefix, plan.rows.end) {
                plan.load_to(reach, Source::Spill(spill));
            }
            plan.load_blocks(store.look_up_remote(prefix, plan.rows.end, cursor), prefix);
        });
        plan
    }

    /// Leaves out all from a row on.
    pub fn truncate(&mut self, end: usize) {
        let end = end.clamp(self.rows.start, self.rows.end);
        self.rows.end = end;
        self.steps.retain_mut(|step| {
            let Step::Load { rows, from } = step else { return false };
            *rows = rows.start.min(end)..rows.end.min(end);
            if let Source::Tiers(lookup, _) = from {
                *lookup = lookup.within(rows.clone());
            }
            rows.start < rows.end
        });
    }

    /// The sequence's next lookup is going to begin where this one has ended.
    pub fn adopt(&self, cache: &mut Cache<'_>, seq: SeqId) {
        cache.sequence(seq).cursor = self.cursor.clone();
    }

    /// Has its files loaded in the background, while the host reserves cells.
    pub fn start_reading(&self, store: &Store) {
        for step in &self.steps {
            if let Step::Load { from: Source::Tiers(lookup, _), .. } = step {
                store.start_reading(lookup);
            }
        }
    }

    pub fn has_checkpoint(&self) -> bool {
        matches!(self.steps.last(), Some(Step::Checkpoint { .. }))
    }

    fn load_blocks(&mut self, lookup: Lookup, prefix: &Arc<Prefix>) {
        self.load_to(lookup.positions.end, Source::Tiers(lookup, prefix.clone()));
    }

    fn load_to(&mut self, end: usize, from: Source<'a>) {
        if end > self.rows.end {
            self.steps.push(Step::Load { rows: self.rows.end..end, from });
            self.rows.end = end;
        }
    }
}

/// The sequence that has the most rows of a prefix, among those that `wanted` gives for it.
fn best_sequence(
    cache: &Cache<'_>,
    prefix: &Prefix,
    wanted: impl Fn(&Sequence) -> Range<usize>,
) -> Option<(Range<usize>, SeqId)> {
    let offer = |(seq, sequence): (&SeqId, &Sequence)| {
        let Range { start, end } = wanted(sequence);
        (start..end.min(sequence.readable_rows_of(prefix)), *seq)
    };
    let offers = cache.sequences.iter().map(offer).filter(|(rows, _)| !rows.is_empty());
    offers.max_by_key(|(rows, _)| rows.len())
}

/// The spill that continues a prefix furthest from a row, and how far that is.
fn best_spill(spills: &[Arc<Spill>], prefix: &Prefix, from: usize) -> Option<(usize, Arc<Spill>)> {
    let begun = spills.iter().filter(|spill| spill.start <= from);
    let (end, spill) =
        begun.map(|it| (it.prefix.shared_len(prefix), it)).max_by_key(|(end, _)| *end)?;
    (end > from).then(|| (end, Arc::clone(spill)))
}
