//! A decode on a model with checkpoints.
//!
//! Each sequence's first tokens may leave the batch: they are deferred, or restored, or computed
//! ahead so as to stop for a checkpoint. What is left is then decoded as on any other model.

use super::{FATAL, Keeper};
use crate::api::{Batch, Entry, SeqId};
use crate::session::{PROMPT_TAIL, Route, Setting, Skipped, Text};

/// What became of the first entries of one sequence.
enum Lead {
    /// All are owed now, as the end of this text.
    Deferred(Text),
    /// llama.cpp has this many, and all before them.
    Reached(usize),
}

impl Keeper {
    pub(super) fn decode_deferring(
        &mut self,
        mut batch: Batch,
        setting: Option<Setting>,
        real: impl FnOnce() -> i32,
    ) -> i32 {
        self.correct_positions(&mut batch);
        let by_sequence = batch.by_sequence();
        let (mut taken, mut deferred) = (Vec::new(), Vec::new());
        let led = by_sequence.iter().try_for_each(|(&seq, indices)| {
            let entries = Vec::from_iter(indices.iter().map(|&index| &batch.entries[index]));
            match self.lead(seq, &entries, setting)? {
                Lead::Reached(count) => taken.extend_from_slice(&indices[..count]),
                Lead::Deferred(text) => {
                    taken.extend_from_slice(indices);
                    deferred.push((seq, text));
                }
            }
            Ok(())
        });
        let (wanted, skipped) = (batch.output_indices(), Skipped::of(taken));
        let status = led.err().unwrap_or_else(|| self.decode_rest(batch, &skipped, setting, real));
        if status == 0 {
            by_sequence.keys().for_each(|seq| self.debts.cancel(*seq));
            let owes_output = wanted.iter().any(|&index| skipped.contains(index as usize));
            self.debts.texts.extend(deferred);
            self.outputs.replace(skipped, wanted);
            self.outputs.is_owed = owes_output;
        } else {
            // The host is going to retry from where it was. Our work is not lost, as each stop
            // has left a checkpoint.
            by_sequence.keys().for_each(|seq| self.fall_back(*seq));
        }
        status
    }

    /// An error is the status of a decode.
    fn lead(
        &mut self,
        seq: SeqId,
        entries: &[&Entry],
        setting: Option<Setting>,
    ) -> Result<Lead, i32> {
        if self.debts.lost.contains(&seq) {
            return Err(FATAL);
        }
        let Some(mut text) =
            setting.and_then(|setting| self.text_continued_by(seq, entries, setting))
        else {
            return self.settle(seq).map(|()| Lead::Reached(0));
        };
        let outputs = entries.iter().filter(|entry| entry.output).count();
        let kind = self.with_session(|session| Ok(session.classify(seq, entries.len(), outputs)));
        let (ends_prompt, is_draft_step) = kind.unwrap_or_default();
        let may_wait = self.is_output_in_vain(entries, text.len());
        let ends_prompt = !may_wait && (ends_prompt || outputs > 0 && self.owed(seq).is_some());
        let silent = entries.iter().take_while(|entry| !entry.output && !is_draft_step);
        let silent = Vec::from_iter(silent.map(|entry| entry.token));

        let (start, end) = (text.len(), text.len() + silent.len());
        // A stop at the batch's end is left to the next batch, which spares this one a split.
        let last = end.min(start + entries.len() - 1);
        let prompt = ends_prompt.then(|| (end + 1).saturating_sub(PROMPT_TAIL));
        let route = Route { last, prompt, branch: None };
        if silent.is_empty() && !ends_prompt && !self.debts.texts.contains_key(&seq) {
            return self.walk(seq, &text, start, route).map(|_| Lead::Reached(0));
        }
        // From here on, llama.cpp's sequence and the host's may differ.
        self.debts.texts.entry(seq).or_insert_with(|| text.clone());
        if silent.len() == entries.len() || may_wait {
            let mut whole = text.clone();
            whole.extend(&Vec::from_iter(entries.iter().map(|entry| entry.token)));
            if self.with_session(|session| Ok(session.defer(seq, &whole, start))) == Some(true) {
                return Ok(Lead::Deferred(whole));
            }
        }
        text.extend(&silent);
        self.advance(seq, &text, start, route).map(|reached| Lead::Reached(reached - start))
    }

    /// Many programs ask for the last output of each batch of a prompt, and read only that of the
    /// last, which is seldom full. So a full one's may wait until it is read, if it cannot fail then.
    fn is_output_in_vain(&self, entries: &[&Entry], start: usize) -> bool {
        let (context, count) = (self.context, entries.len());
        count == context.batch_size()
            && count > PROMPT_TAIL
            && entries.iter().position(|entry| entry.output) == Some(count - 1)
            && context.sequences().count() == 1
            && start + count <= context.cells()
    }

    /// What the host takes a sequence to hold, if that is a text and the entries make more of it.
    fn text_continued_by(
        &mut self,
        seq: SeqId,
        entries: &[&Entry],
        setting: Setting,
    ) -> Option<Text> {
        let text = match self.debts.texts.get(&seq) {
            Some(text) => text.clone(),
            None => self.with_session(|session| Ok(session.text(seq, setting.adapters)))??,
        };
        text.is_continued_by(entries.iter().copied(), setting).then_some(text)
    }

    fn decode_rest(
        &mut self,
        mut batch: Batch,
        skipped: &Skipped,
        setting: Option<Setting>,
        real: impl FnOnce() -> i32,
    ) -> i32 {
        if skipped.is_empty() {
            return self.run(batch, setting, real);
        }
        skipped.remove_from(&mut batch.entries);
        let (context, entries) = (self.context, batch.entries.clone());
        if entries.is_empty() { 0 } else { self.run(batch, setting, || context.decode(&entries)) }
    }

    /// Where a batch leaves its positions to llama.cpp, they go on from what the host has sent.
    fn correct_positions(&self, batch: &mut Batch) {
        for (&seq, text) in self.debts.texts.iter().filter(|_| batch.implies_positions) {
            let lag = text.end().0 - self.context.next_position(seq).0;
            let entries = batch.entries.iter_mut().filter(|entry| entry.seq == seq);
            entries.for_each(|entry| entry.position.0 += lag);
        }
    }
}
