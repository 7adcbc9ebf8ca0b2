//! Saves a draft head's rows, and finds them again.
//!
//! They are few beside the target's, and a window's cells soon go to other rows. So they are all
//! copied out as spills, inside the host's calls.

use std::sync::Arc;

use kvkeep_engine::kernels::Cell;
use kvkeep_engine::{Buffer, Prefix};

use super::{Draft, DraftPart};
use crate::batch::{Entry, SeqId};
use crate::cache::{Cache, Spill};
use crate::plan::Plan;

/// Notes that a part has a sequence's rows from one on in these cells.
pub fn append(cache: &mut Cache<'_>, seq: SeqId, part: usize, start: usize, cells: &[Cell]) {
    if start > cache.sequence(seq).draft.of(part).range().end {
        spill_part(cache, seq, part, usize::MAX);
    }
    let sequence = cache.sequence(seq);
    if !sequence.is_private && start + cells.len() <= sequence.len() {
        let rows = sequence.draft.of(part);
        rows.cells.truncate(start.saturating_sub(rows.start));
        rows.start = start - rows.cells.len();
        rows.cells.extend(cells);
    }
}

/// Copies out the rows that are due, and those whose cells the incoming entries may take.
pub fn spill_due(cache: &mut Cache<'_>, draft: &Draft, incoming: &[Entry]) {
    let block_size = cache.store.block_size();
    let now = cache.host.now();
    for seq in cache.those(|_, sequence| !sequence.draft.is_empty()) {
        let count = incoming.iter().filter(|entry| entry.seq == seq).count();
        for (index, part) in draft.parts.iter().enumerate() {
            let sequence = cache.sequence(seq);
            let rows = sequence.draft.of(index).range();
            let is_in_danger = part.window.is_some_and(|window| rows.len() + count > window);
            // A prompt does not wait for its last block to fill, as the next agent may need it now.
            let due = (rows.end / block_size * block_size).max(sequence.activity.answered);
            let is_done = is_in_danger || count == 0 && sequence.is_idle(now);
            spill_part(cache, seq, index, if is_done { rows.end } else { due });
        }
    }
}

pub fn spill_all(cache: &mut Cache<'_>) {
    for seq in cache.those(|_, _| true) {
        spill(cache, seq);
    }
}

/// Copies out all of a sequence's rows. The caller holds the host lock.
pub fn spill(cache: &mut Cache<'_>, seq: SeqId) {
    for part in Vec::from_iter(cache.sequence(seq).draft.0.keys().copied()) {
        spill_part(cache, seq, part, usize::MAX);
    }
}

/// Rows that are lost here are computed again by the next prompt that needs them.
fn spill_part(cache: &mut Cache<'_>, seq: SeqId, index: usize, end: usize) {
    let released = cache.sequence(seq).released();
    let rows = cache.sequence(seq).draft.of(index);
    let start = rows.start;
    let count = rows.cells.len().min(end.saturating_sub(start));
    let mut cells = Vec::from_iter(rows.cells.drain(..count));
    rows.start += count;
    cells.truncate(released.saturating_sub(start));

    let is_trusted = !cells.is_empty() && !cache.is_closed && !cache.host.has_changed_weights();
    let Some(draft) = cache.draft.clone().filter(|_| is_trusted) else { return };
    let part = &draft.parts[index];
    cells.truncate(cache.spill_room() / part.rows.token_bytes());
    draft.host.synchronize();
    if let Some(payload) = gather(part, &cells) {
        let prefix = cache.sequence(seq).prefix().under(part.root, start + cells.len());
        cache.spills.push_back(Arc::new(Spill {
            prefix,
            start,
            payload,
            draft: Some(part.clone()),
        }));
        cache.wake_writer();
    }
}

fn gather(part: &DraftPart, cells: &[Cell]) -> Option<Buffer> {
    let mut payload = part.store.buffer(part.rows.shape(cells.len()).bytes())?;
    let finite = part.rows.gather_finite(cells, payload.payload_mut());
    let warn = |error: &_| part.rows.warn("cannot copy a draft head's rows out", error);
    (finite.inspect_err(warn).ok()? == cells.len() && !cells.is_empty()).then_some(payload)
}

/// Looks for a part's rows along a prefix of the target's, from one row up to another.
pub fn find(
    cache: &mut Cache<'_>,
    seq: SeqId,
    (index, part): (usize, &DraftPart),
    prefix: &Prefix,
    rows: std::ops::Range<usize>,
) -> Plan<'static> {
    let has_some = cache.those(|_, other| {
        let unsaved = other.draft.0.get(&index).map_or(0..0, |it| it.range());
        let first = unsaved.start.max(rows.start);
        first < unsaved.end && first < other.prefix().shared_len(prefix)
    });
    for other in has_some {
        spill_part(cache, other, index, usize::MAX);
    }
    let prefix = Arc::new(prefix.under(part.root, rows.end));
    let mut cursor = cache.sequence(seq).draft.of(index).cursor.clone();
    let plan = Plan::find_stored(cache, &part.store, &prefix, rows.start, &mut cursor);
    cache.sequence(seq).draft.of(index).cursor = cursor;
    plan
}

/// Shortens a plan of the target's to what its draft head can follow, if it has one.
pub fn limit(cache: &mut Cache<'_>, seq: SeqId, prefix: &Prefix, plan: &mut Plan<'_>) {
    let Some(draft) = cache.draft.clone().filter(|_| !plan.rows.is_empty()) else { return };
    let mut reach = plan.rows.end;
    for (index, part) in draft.parts.iter().enumerate() {
        let found = find(cache, seq, (index, part), prefix, plan.rows.start..reach);
        reach = found.rows.end;
        cache.sequence(seq).draft.of(index).planned = Some((prefix.key(reach), found.into()));
    }
    // A head's row joins one token with the hidden state of its neighbour. So where prompts branch,
    // the token before is computed. A checkpoint cannot be moved, and may lie one row further than a
    // head that waits for the next token has come. One row of the head's stays empty then.
    plan.truncate(match cache.layout.state {
        Some(_) if reach > plan.rows.start => reach + 1,
        None if reach < prefix.len() => reach.saturating_sub(1),
        _ => reach,
    });
}
