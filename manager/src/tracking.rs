//! Keeps what we know of the sequences in step with what the host does to its memory.

use std::time::Duration;

use kvkeep_engine::kernels::Cell;

use crate::batch::{Batch, DecodeMode, Edit, Entry, Position, Positions, SeqId};
use crate::cache::Cache;
use crate::sequence::{MIN_TOKENS, MediaChunk, Run, Sequence, StateSync};
use crate::stats::Hit;

/// A device that cannot tell how far it is gets waited for when the host wants output, or else after
/// this many tokens: more often would stall it, and less often would delay the writes.
pub const MAX_UNCOMPUTED_TOKENS: usize = 8192;
/// A decode of this many tokens may take longer than a finished reply should wait to be saved.
const LONG_BATCH_TOKENS: usize = 32;
/// A shorter batch says little about the pace of a prompt.
const MIN_TIMED_TOKENS: usize = 16;

/// A run whose rows are in the host's memory.
pub struct FilledRun {
    pub run: Run,
    pub cells: Vec<Cell>,
    /// What was restored of it. All of that counts as exact so far.
    pub hit: Hit,
    /// The row up to which the local tiers have it.
    pub stored: usize,
    /// The row behind the last one that was dequantized, or 0.
    pub lossy: usize,
}

/// To be called before a decode. Returns the runs that we can follow, and each other sequence of the
/// batch with its lowest position there.
pub fn begin_decode(cache: &mut Cache<'_>, batch: &Batch) -> (Vec<Run>, Vec<(SeqId, Position)>) {
    let mut runs = Vec::new();
    let mut untracked = Vec::new();
    for (seq, entries) in batch.by_sequence() {
        let lowest = entries.iter().map(|entry| entry.position).min().unwrap_or_default();
        match batch.mode.and_then(|mode| run_of(cache, entries, mode)) {
            Some(run) => {
                cache.sequence(seq).is_busy = true;
                runs.push(run);
            }
            None => untracked.push((seq, lowest)),
        }
    }
    if cache.layout.copies_need_host && batch.entries.len() >= LONG_BATCH_TOKENS {
        // The writer cannot reach the rows until this decode is over.
        let block_size = cache.store.block_size();
        for seq in cache.those(|_, it| !it.is_busy || it.due(block_size, false).is_some()) {
            cache.spill(seq);
        }
    }
    (runs, untracked)
}

/// The run of one sequence's next entries, unless we could not vouch for their rows.
pub fn run_of(cache: &mut Cache<'_>, entries: Vec<Entry>, mode: DecodeMode) -> Option<Run> {
    let Cache { host, layout, .. } = *cache;
    let seq = entries.first()?.seq;
    if layout.state.is_none() {
        return cache.sequence(seq).run_of(entries, mode, host);
    }
    cache.is_exact(seq).then_some(())?;
    let sequence = cache.sequence(seq);
    sequence.transcript.is_continued_by(&entries, mode, layout.has_window()).then_some(())?;
    let mut run = sequence.run_of(entries, mode, host)?;
    run.media.extend(MediaChunk::of(run.start, &run.entries, mode.causal));
    Some(run)
}

/// To be called for each sequence of a decode that has failed. The host may have removed all rows
/// at the batch's positions, also those of an image's earlier batches.
pub fn abandon(cache: &mut Cache<'_>, seq: SeqId, lowest: Position) {
    let sequence = cache.sequence(seq);
    sequence.is_busy = false;
    if lowest.next() == sequence.end() && sequence.transcript.ends_in_embeddings() {
        cache.cut(seq, lowest);
    }
}

/// Records a decode or a restore that has succeeded. The host has then done all that was pending.
pub fn end_decode(cache: &mut Cache<'_>, filled: Vec<FilledRun>) {
    cache.is_shift_pending = false;
    cache.is_copy_pending = false;
    for sequence in cache.sequences.values_mut() {
        sequence.is_busy = false;
        sequence.is_moving = false;
        sequence.awaits_copy = false;
    }
    let wants_output = filled.iter().any(|rows| rows.run.entries.iter().any(|entry| entry.output));
    let mut has_news = cache.writer.is_asleep;
    for rows in filled {
        has_news |= append(cache, rows);
    }
    let uncomputed: usize = cache.sequences.values().map(|it| it.len() - it.computed).sum();
    if cache.layout.rows.in_host_memory() || wants_output || uncomputed > MAX_UNCOMPUTED_TOKENS {
        // This takes most of a token's time on a GPU, in which the writer must go on.
        let host = cache.host;
        cache.unlocked(|| host.synchronize());
        cache.count_all_as_computed();
    }
    if has_news {
        cache.wake_writer();
    }
}

/// Records that a sequence has got rows that we do not know, from a position on.
pub fn append_unknown(cache: &mut Cache<'_>, seq: SeqId, lowest: Position, may_be_shared: bool) {
    cache.sequence(seq).state.lower(StateSync::Ahead);
    cache.cut(seq, lowest);
    if may_be_shared {
        cache.sequence(seq).shared_rows.get_or_insert(0);
    }
}

/// Records how long the host has taken to compute some tokens.
pub fn record_pace(cache: &mut Cache<'_>, tokens: usize, time: Duration) {
    if tokens >= MIN_TIMED_TOKENS {
        cache.stats.latest_pace = Some(time / tokens as u32);
    }
    let micro_batch = cache.host.limits().micro_batch;
    cache.stats.run_cost.record_batch(tokens, time, micro_batch);
    // A draft head's rows are worth fetching where the target's are.
    let parts = cache.draft.iter().flat_map(|draft| &draft.parts);
    for store in parts.map(|part| &part.store).chain([cache.store]) {
        store.record_prefill(tokens, time);
    }
}

/// True if the rows are part of a prompt.
fn append(
    cache: &mut Cache<'_>,
    FilledRun { run, cells, mut hit, stored, lossy }: FilledRun,
) -> bool {
    let Cache { host, options, .. } = *cache;
    let sequence = cache.sequence(run.seq);
    // A restore that went wrong in the middle of an image has cut that off.
    if sequence.len() != run.start {
        return false;
    }
    // What the tiers have just supplied need not be offered to them.
    sequence.lossy = sequence.lossy.max(lossy);
    sequence.saved = sequence.saved.max(stored).max(sequence.lossy);
    let is_prompt = sequence.append(&run, &cells, host.now()) && sequence.len() >= MIN_TOKENS;
    if options.on_request || sequence.is_private {
        sequence.unreleased.rows += run.entries.len();
        sequence.state.has_grown = false;
    }
    let computed = run.entries.len() - hit.tokens;
    hit.shifted =
        (run.start + hit.tokens).saturating_sub(run.start.max(sequence.metadata().exact_len()));
    hit.tokens -= hit.shifted;
    cache.stats.add_hit(run.seq, &hit);
    if is_prompt {
        cache.stats.count_prompt(run.seq, &hit, computed);
    }
    if run.entries.iter().any(|entry| entry.output) {
        cache.end_prompt(run.seq);
    }
    is_prompt
}

/// To be called before the host changes its memory.
pub fn follow_edit(cache: &mut Cache<'_>, edit: Edit) {
    cache.may_have_new_holes = true;
    match edit {
        _ if edit.is_void() => return,
        Edit::Remove(seq, at) => {
            for seq in cache.those(|other, _| seq.includes(other)) {
                remove(cache, seq, at);
            }
        }
        Edit::Keep(kept) => {
            for seq in cache.those(|other, _| other != kept) {
                remove(cache, seq, Positions::ALL);
            }
        }
        Edit::Copy(from, to, _) if cache.layout.streams.count > 1 => copy_stream(cache, from, to),
        Edit::Copy(from, to, at) => share_cells(cache, from, to, at),
        Edit::Shift(seq, at, delta) => {
            shift(cache, seq, Position(at.range().start.0 + delta.min(0)))
        }
        Edit::Divide(seq, at, by) => shift(cache, seq, Position(at.range().start.0 / by.max(1))),
    }
    // A decode that failed may have left a shortfall, which would pass for the next prompt's.
    let on_request = cache.options.on_request;
    let state = &mut **cache;
    state.stats.requests.retain(|seq, request| {
        let len = state.sequences.get(seq).map_or(0, Sequence::len);
        request.shortfall.take_if(|(row, _)| *row > len);
        len > 0 || !on_request
    });
}

/// To be called when the host has set a sequence's exact state back to an earlier token's.
pub fn follow_rollback(cache: &mut Cache<'_>, seq: SeqId) {
    let host = cache.host;
    let sequence = cache.sequence(seq);
    if host.ends_at(seq, sequence.end()) {
        sequence.state.sync = StateSync::Exact;
    }
}

/// To be called before any call of the host's that may write rows outside a decode.
///
/// The host copies between streams when its next decode begins, so a copy that is pending would take
/// those rows in the place of the ones that were meant.
pub fn distrust_pending_copies(cache: &mut Cache<'_>) {
    for sequence in cache.sequences.values_mut().filter(|sequence| sequence.awaits_copy) {
        sequence.distrust();
    }
}

fn remove(cache: &mut Cache<'_>, seq: SeqId, positions: Positions) {
    let Cache { layout, options, .. } = *cache;
    let from = positions.range().start;
    let sequence = cache.sequence(seq);
    let stays_exact = !sequence.transcript.splits_media_at(from)
        && sequence.state.is_exact_without(positions, sequence.end(), layout.is_recurrent());
    cache.is_shift_pending |=
        layout.has_pooled_rows && positions.range().end < cache.host.next_position(seq);
    cache.cut(seq, from);
    let sequence = cache.sequence(seq);
    if stays_exact {
        sequence.state.sync = StateSync::Exact;
    }
    if options.on_request && sequence.len() == 0 {
        sequence.unbind_salt(options.first_root());
    }
}

/// Shifted rows are not those that the host would compute at their new positions.
fn shift(cache: &mut Cache<'_>, seq: SeqId, lowest: Position) {
    // A cell has one position, whichever sequences it is in.
    let shares = cache.sequence(seq).shared_rows.is_some();
    for seq in cache.those(|id, other| id == seq || shares && other.shared_rows.is_some()) {
        cache.cut(seq, lowest);
    }
    // The next decode rewrites all keys in place, also those that stay where they are.
    cache.wait_until_no_cell_is_read();
    for seq in cache.those(|_, _| true) {
        cache.spill(seq);
        if cache.layout.shift_scales_keys {
            cache.end_prompt(seq);
            cache.sequence(seq).distrust();
        }
        cache.sequence(seq).is_moving = true;
    }
    cache.is_shift_pending = true;
}

/// The host replaces the whole stream, and copies its rows when the next decode begins.
fn copy_stream(cache: &mut Cache<'_>, from: SeqId, to: SeqId) {
    cache.cut(to, Position::FIRST);
    let size = cache.layout.streams.cells as u32;
    let first = to.0.cast_unsigned().wrapping_mul(size);
    let mut copy = cache.sequence(from).clone();
    for cell in &mut copy.cells {
        cell.0 = first.wrapping_add(cell.0 % size);
    }
    copy.is_moving = true;
    copy.awaits_copy = true;
    *cache.sequence(to) = copy;
    cache.is_copy_pending = true;
}

fn share_cells(cache: &mut Cache<'_>, from: SeqId, to: SeqId, positions: Positions) {
    let range = positions.range();
    let original = cache.sequence(from);
    original.shared_rows = Some(original.len());
    if range.start == Position::FIRST && cache.host.next_position(to) == Position::FIRST {
        let mut copy = cache.sequence(from).clone();
        copy.truncate(range.end);
        *cache.sequence(to) = copy;
    } else {
        cache.cut(to, range.start);
        let target = cache.sequence(to);
        target.shared_rows.get_or_insert(0);
        target.state.lower(StateSync::Unknown);
    }
}
