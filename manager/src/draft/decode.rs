//! The host decodes a batch of the draft head's.

use std::sync::Arc;

use kvkeep_engine::kernels::{Cell, KernelError};

use super::{Draft, DraftPart, rows};
use crate::batch::{Edit, Entry, Positions};
use crate::cache::Cache;
use crate::error::{Error, Result};
use crate::host::Original;
use crate::manager::CacheManager;
use crate::plan::{Plan, Source, Step};
use crate::sequence::Transcript;

impl CacheManager {
    /// Restores the entries whose hidden states the target has not computed, and has the head compute
    /// the others. `original` has it decode that very batch.
    pub fn decode_draft(
        &mut self,
        entries: &[Entry],
        lacks_state: impl Fn(&Entry) -> bool,
        original: Original<'_>,
    ) -> Result<()> {
        let Some(draft) = self.cache.ask(|cache| cache.draft.clone()).flatten() else {
            return Error::check_status(original());
        };
        let runs = || entries.chunk_by(|a, b| a.seq == b.seq);
        let lacking =
            |run: &[Entry]| run.iter().take_while(|it| !it.output && lacks_state(it)).count();
        // A larger batch could take a window's cells twice.
        let has_window = draft.parts.iter().any(|part| part.window.is_some());
        let is_split = has_window && entries.iter().all(|entry| !entry.output);
        let size = if is_split { draft.host.micro_batch() } else { usize::MAX };
        if entries.len() <= size && runs().all(|run| lacking(run) == 0) {
            return compute(self, &draft, entries, Some(original));
        }

        let mut restored = runs().flat_map(|run| run[..lacking(run)].chunks(size));
        let rest = Vec::from_iter(runs().flat_map(|run| &run[lacking(run)..]).cloned());
        let result = restored.try_for_each(|piece| restore(self, &draft, piece)).and_then(|()| {
            rest.chunks(size).try_for_each(|piece| compute(self, &draft, piece, None))
        });
        for first in runs().map(|run| &run[0]).filter(|_| result.is_err()) {
            self.edit_draft(Some(Edit::Remove(first.seq, Positions(first.position.0, -1))));
            draft.host.remove_from(first.seq, first.position);
        }
        result
    }
}

fn compute(
    manager: &mut CacheManager,
    draft: &Draft,
    entries: &[Entry],
    original: Option<Original<'_>>,
) -> Result<()> {
    manager.cache.ask(|cache| rows::spill_due(cache, draft, entries));
    let cells = draft.host.decode(entries, original)?;
    manager.cache.ask(|cache| {
        for ((part, seq), cells) in cells {
            let own = entries.iter().filter(|entry| entry.seq == seq);
            // The target does not have the positions of guesses.
            if let Some(start) = first_row(&cache.sequence(seq).transcript, own) {
                rows::append(cache, seq, part, start, &cells);
            }
        }
    });
    Ok(())
}

/// The entries are of one sequence. Rows that the cache lacks are filled with zeros.
fn restore(manager: &mut CacheManager, draft: &Draft, entries: &[Entry]) -> Result<()> {
    manager.cache.ask(|cache| rows::spill_due(cache, draft, entries));
    let reserved = draft.host.reserve(entries)?;
    draft.host.synchronize();
    for ((index, seq), cells) in reserved {
        let part = &*draft.parts[index];
        let loaded = manager.cache.ask(|cache| {
            let deferred = manager.deferred.get(seq);
            let (start, plan) = plan_for(cache, deferred, (index, part), entries, &cells)?;
            let count = load(cache, part, &plan, start, &cells);
            // The tokens behind one empty row are of use. Behind more, they should be computed again.
            if let [empty] = cells[count..] {
                rows::append(cache, seq, index, start + count, &[empty]);
            }
            Some(count)
        });
        if let Err(error) = clear(part, &cells[loaded.flatten().unwrap_or(0)..]) {
            part.rows.warn("cannot clear a draft head's cells", &error);
        }
    }
    Ok(())
}

/// The row of the first of a sequence's entries, and where a part's rows are for as many as it has
/// cells. Mostly they were found together with the target's.
fn plan_for(
    cache: &mut Cache<'_>,
    deferred: Option<&Transcript>,
    (index, part): (usize, &DraftPart),
    entries: &[Entry],
    cells: &[Cell],
) -> Option<(usize, Arc<Plan<'static>>)> {
    let seq = entries[0].seq;
    let sequence = cache.sequence(seq);
    let transcript = deferred.unwrap_or(&sequence.transcript);
    let start = first_row(transcript, entries.iter())?;
    let end = start + cells.len();
    let planned = &mut sequence.draft.of(index).planned;
    if let Some((key, plan)) = planned.take()
        && plan.rows.start <= start
        && (end..=transcript.len()).contains(&plan.rows.end)
        && transcript.prefix.key(plan.rows.end) == key
    {
        // A plan may hold spills, so it is kept only for further pieces of its rows.
        *planned = (end + 1 < plan.rows.end).then(|| (key, Arc::clone(&plan)));
        return Some((start, plan));
    }
    let prefix = transcript.prefix_to(end);
    Some((start, rows::find(cache, seq, (index, part), &prefix, start..end).into()))
}

/// Fills cells with a plan's rows from one on, and returns how many have theirs now.
fn load(
    cache: &mut Cache<'_>,
    part: &DraftPart,
    plan: &Plan<'_>,
    start: usize,
    cells: &[Cell],
) -> usize {
    let mut end = start;
    for step in &plan.steps {
        let Step::Load { rows, from } = step else { break };
        let rows = rows.start.max(start)..rows.end.min(start + cells.len());
        if rows.is_empty() {
            continue;
        }
        let cells = &cells[rows.start - start..rows.end - start];
        end = cache.unlocked(|| match from {
            Source::Tiers(lookup, prefix) => {
                part.store.restore(&lookup.within(rows.clone()), prefix, &part.rows, cells)
            }
            Source::Spill(spill) => {
                let scattered = part.rows.scatter(cells, &spill.payload, rows.start - spill.start);
                scattered.map_or(rows.start, |()| rows.end)
            }
            _ => rows.start,
        });
        if end < rows.end {
            break;
        }
    }
    end - start
}

fn clear(part: &DraftPart, cells: &[Cell]) -> Result<(), KernelError> {
    match cells.len() {
        0 => Ok(()),
        count => part.rows.scatter(cells, &vec![0; part.rows.shape(count).bytes()], 0),
    }
}

/// The row of a transcript at which it has the positions of these entries.
fn first_row<'a>(
    transcript: &Transcript,
    entries: impl Iterator<Item = &'a Entry> + Clone,
) -> Option<usize> {
    let count = entries.clone().count();
    let positions = || entries.clone().map(|entry| entry.position);
    let is_at = |row: &usize| {
        let own = transcript.metadata.positions().get(*row..row + count);
        own.is_some_and(|own| own.iter().copied().eq(positions()))
    };
    // The rows of an M-RoPE image have one position, and may come in several batches.
    let last = transcript.len().checked_sub(count)?;
    [last, transcript.rows_before(positions().next()?)].into_iter().find(is_at)
}
