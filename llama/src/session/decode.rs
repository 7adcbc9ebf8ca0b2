//! One decode: its tokens by sequence, what is left after restoring, and where the rows went.

use std::collections::BTreeMap;
use std::ops::Range;

use kvkeep_engine::Token;
use kvkeep_engine::kernels::Cell;

use super::Session;
use super::restore::Hit;
use super::sequence::{MIN_TOKENS, Sequence};
use crate::api::{Batch, Context, Entry, SeqId};
use crate::attach::Streams;

/// A GPU is waited for when the host wants output, or else after this many tokens: more often
/// would stall a pipeline of several GPUs, and less often would delay the writes.
const MAX_UNCOMPUTED_TOKENS: usize = 8192;

/// A decode of this many tokens may take longer than a finished reply should wait to be saved.
const LONG_BATCH_TOKENS: usize = 32;

/// A batch on its way through a session.
pub struct Decode {
    batch: Batch,
    pub(super) runs: Vec<Run>,
    /// The other sequences in the batch, each with its lowest position there.
    untracked: Vec<(SeqId, usize)>,
}

/// A batch's tokens that continue one sequence's known prefix.
pub(super) struct Run {
    pub seq: SeqId,
    pub start: usize,
    pub tokens: Vec<Token>,
    /// The tokens before the first that wants output, which are those that may be restored.
    pub silent: usize,
    /// Whether cells were reserved for it.
    pub reserved: bool,
    /// The cells of its first tokens, which were restored.
    pub restored: Vec<Cell>,
    pub hit: Hit,
    /// Where its tokens stand in the batch.
    indices: Vec<usize>,
    outputs: usize,
}

/// The indices of the host's batch that llama.cpp never got, in ascending order.
#[derive(Debug, Default)]
pub struct Skipped(Vec<Range<usize>>);

impl Skipped {
    /// The index that llama.cpp knows for one of the host's. A negative one counts outputs from
    /// the end, and those are all there. A skipped one has no output, and gets one out of range.
    pub fn translate(&self, index: i32) -> i32 {
        let Ok(wanted) = usize::try_from(index) else { return index };
        let before = self.0.iter().take_while(|range| range.start <= wanted);
        if before.clone().any(|range| range.contains(&wanted)) {
            return i32::MAX;
        }
        index - before.map(Range::len).sum::<usize>() as i32
    }
}

impl Decode {
    pub fn skipped(&self) -> Skipped {
        let restored = self.runs.iter().flat_map(|run| &run.indices[..run.restored.len()]);
        let mut indices: Vec<usize> = restored.copied().collect();
        indices.sort_unstable();
        let ranges = indices.chunk_by(|a, b| a + 1 == *b);
        Skipped(ranges.map(|range| range[0]..range[0] + range.len()).collect())
    }

    /// The entries that are left to compute, or `None` if that is the host's batch as it is.
    pub fn rest(&self) -> Option<Vec<Entry>> {
        self.runs.iter().any(|run| !run.restored.is_empty()).then(|| self.computed().collect())
    }

    /// Frees the cells that were reserved, as the host expects of a decode that failed.
    pub fn take_back(&mut self, context: Context) {
        for run in self.runs.iter_mut().filter(|run| run.reserved) {
            context.remove_from(run.seq, run.start);
            run.restored.clear();
        }
    }

    fn computed(&self) -> impl Iterator<Item = Entry> {
        let mut restored = vec![false; self.batch.entries.len()];
        for run in &self.runs {
            run.indices[..run.restored.len()].iter().for_each(|&index| restored[index] = true);
        }
        self.batch.entries.iter().zip(restored).filter(|(_, skip)| !skip).map(|(entry, _)| *entry)
    }

    /// The computed tokens' cells by sequence. `None` if the graphs did not show the batch.
    ///
    /// llama.cpp keeps a batch's order within each stream. The tokens are compared in case that
    /// ever changes.
    fn locate(
        &self,
        placed: &[(Token, Cell)],
        streams: Streams,
    ) -> Option<BTreeMap<SeqId, Vec<Cell>>> {
        let mut by_stream = vec![Vec::new(); streams.count];
        for &(token, cell) in placed.iter().rev() {
            by_stream.get_mut(cell.index() / streams.cells)?.push((token, cell));
        }
        let mut cells = BTreeMap::<SeqId, Vec<Cell>>::new();
        for entry in self.computed() {
            let stream = if streams.count == 1 { 0 } else { usize::try_from(entry.seq.0).ok()? };
            let (_, cell) = by_stream.get_mut(stream)?.pop().filter(|(t, _)| *t == entry.token)?;
            cells.entry(entry.seq).or_default().push(cell);
        }
        by_stream.iter().all(Vec::is_empty).then_some(cells)
    }
}

impl Session {
    /// If a batch begins a prompt on top of just a few doubted rows, removes those, and returns
    /// the entries that must be decoded in their place first.
    pub fn replace_doubted(&self, batch: &Batch) -> Vec<Entry> {
        let context = self.shared.attachment.context;
        let mut replacements = Vec::new();
        for (&seq, sequence) in &mut self.shared.tracker.lock().sequences {
            // Cells that are shared would not come free, and the new rows might not fit.
            if sequence.doubted.is_empty() || sequence.shares_cells {
                continue;
            }
            let kept = sequence.doubted.len();
            let first = batch.entries.iter().find(|entry| entry.seq == seq);
            if first.is_some_and(|entry| entry.position == kept as i32 && !entry.output)
                && context.next_position(seq) == kept as i32
                && replacements.len() + kept <= context.batch_size()
            {
                context.remove_from(seq, 0);
                replacements.extend(Entry::silent(seq, 0, &std::mem::take(&mut sequence.doubted)));
            }
        }
        replacements
    }

    /// Sorts a batch by sequence. Unless it is `plain`, its rows are not those of its tokens alone.
    pub fn begin(&self, batch: Batch, plain: bool) -> Decode {
        let mut by_sequence = BTreeMap::<SeqId, Vec<usize>>::new();
        for (index, entry) in batch.entries.iter().enumerate() {
            by_sequence.entry(entry.seq).or_default().push(index);
        }
        let (mut runs, mut untracked) = (Vec::new(), Vec::new());
        let mut tracker = self.shared.tracker.lock();
        for (seq, indices) in by_sequence {
            let entries = || indices.iter().map(|&index| batch.entries[index]);
            let sequence = tracker.sequence(seq);
            let start = sequence.len();
            if !plain || !(start as i32..).zip(entries()).all(|(at, entry)| entry.position == at) {
                let lowest = entries().map(|entry| entry.position).min().unwrap_or(0);
                untracked.push((seq, lowest.max(0) as usize));
                continue;
            }
            sequence.busy = true;
            let outputs = entries().filter(|entry| entry.output).count();
            let is_draft = sequence.is_draft_step(indices.len(), outputs);
            runs.push(Run {
                seq,
                start,
                tokens: entries().map(|entry| entry.token).collect(),
                silent: entries().take_while(|entry| !entry.output && !is_draft).count(),
                outputs,
                reserved: false,
                restored: Vec::new(),
                hit: Hit::default(),
                indices,
            });
        }
        let attachment = &self.shared.attachment;
        if attachment.calls_ggml && batch.entries.len() >= LONG_BATCH_TOKENS {
            // The saver cannot reach the rows until this decode is over.
            let block_size = self.shared.store.block_size();
            let waits = |s: &Sequence| !s.busy || s.due(block_size, false).is_some();
            let waiting = tracker.sequences.iter().filter(|(_, s)| waits(s)).map(|(seq, _)| *seq);
            Vec::from_iter(waiting).into_iter().for_each(|seq| tracker.spill(seq, attachment));
            self.shared.changed.notify_all();
        }
        Decode { batch, runs, untracked }
    }

    /// Records a decode, with what its graphs placed if it succeeded.
    pub fn end(&self, decode: Decode, placed: Option<&[(Token, Cell)]>) -> Result<(), String> {
        let attachment = &self.shared.attachment;
        let mut tracker = self.shared.tracker.lock();
        decode.runs.iter().for_each(|run| tracker.sequence(run.seq).busy = false);
        let Some(placed) = placed else { return Ok(()) };

        tracker.sequences.values_mut().for_each(|sequence| sequence.moving = false);
        tracker.shift_pending = false;
        for &(seq, lowest) in &decode.untracked {
            tracker.cut(seq, lowest, attachment);
            tracker.sequence(seq).shares_cells |= decode.batch.shares_tokens;
        }
        let mut located = BTreeMap::new();
        if !decode.runs.is_empty() {
            located = decode
                .locate(placed, attachment.streams)
                .ok_or("the graphs do not show where a batch's tokens went")?;
        }
        let wants_output = decode.runs.iter().any(|run| run.outputs > 0);
        let mut has_news = tracker.saver_asleep;
        for Run { seq, start, tokens, restored, hit, outputs, .. } in decode.runs {
            let cells = [&restored[..], &located.remove(&seq).unwrap_or_default()].concat();
            let sequence = tracker.sequence(seq);
            // What the tiers have just supplied need not be offered to them.
            if hit.from_tiers > 0 {
                sequence.saved = sequence.saved.max(start + hit.from_tiers);
            }
            if sequence.append(&tokens, &cells, outputs) && sequence.len() >= MIN_TOKENS {
                tracker.counters.tokens_restored += restored.len() as u64;
                tracker.counters.tokens_computed += (tokens.len() - restored.len()) as u64;
                has_news = true;
            }
            if !restored.is_empty() {
                tracker.hits.entry(seq).or_default().add(&hit);
            }
            if outputs > 0 {
                tracker.end_prompt(seq, attachment);
            }
        }

        let uncomputed: usize = tracker.sequences.values().map(|s| s.len() - s.computed).sum();
        if attachment.cache.in_host_memory() || wants_output || uncomputed > MAX_UNCOMPUTED_TOKENS {
            tracker.synchronize(attachment);
        }
        if has_news {
            self.shared.changed.notify_all();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indices_move_down_past_skipped_tokens() {
        let skipped = Skipped(vec![1..4, 6..8]);
        let translated = Vec::from_iter((-1..10).map(|index| skipped.translate(index)));
        let none = i32::MAX;
        assert_eq!(translated, [-1, 0, none, none, none, 1, 2, none, none, 3, 4]);
    }
}
