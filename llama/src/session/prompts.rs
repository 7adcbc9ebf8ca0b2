//! The prompts in a batch, and the cold rows that they have in common.

use kvkeep_engine::Prefix;

use super::Session;
use super::origins::Setting;
use super::run::Run;
use crate::api::{Batch, Entry, SeqId};

/// Fewer rows than this are computed sooner than they are shared.
pub const MIN_SHARED_ROWS: usize = 16;

/// A sequence's part of a batch, as far as it could come from the cache.
pub struct Prompt {
    pub seq: SeqId,
    /// The number of its first row in the batch.
    pub start: usize,
    /// All its tokens, up to the first that wants output.
    pub prefix: Prefix,
    /// Whether it wants no output yet, so that more of it is to come.
    pub is_open: bool,
}

/// Where another prompt of the batch stops sharing a prompt's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fork {
    pub row: usize,
    /// Whether the other goes its own way from there within this batch.
    pub is_branch: bool,
}

impl Session {
    /// The prompts in a batch of a model without checkpoints.
    pub fn prompts(&self, batch: &Batch, setting: Setting) -> Vec<Prompt> {
        let prompt = |indices| self.prompt_of(&batch.entries, indices, setting);
        batch.by_sequence().into_values().filter_map(prompt).collect()
    }

    /// The prompt in some of a batch's entries, which are of one sequence.
    pub(super) fn prompt_of(
        &self,
        batch: &[Entry],
        indices: Vec<usize>,
        setting: Setting,
    ) -> Option<Prompt> {
        let seq = batch.get(*indices.first()?).filter(|first| !first.output)?.seq;
        let mut tracker = self.shared.tracker.lock();
        let sequence = tracker.sequence(seq);
        let run = Run::of(batch, indices, setting, sequence, self.shared.attachment.context)?;
        (run.silent > 0).then(|| {
            let mut prefix = sequence.prefix.clone();
            prefix.extend_marked(&run.tokens()[..run.silent], &run.marks);
            Prompt { seq, start: run.start, prefix, is_open: run.outputs == 0 }
        })
    }

    /// Where those of the others leave a prompt that share cold rows with it, in ascending order.
    pub fn forks(&self, prompt: &Prompt, others: &[Prompt]) -> Vec<Fork> {
        let fork = |other: &Prompt| {
            let row = prompt.prefix.shared_len(&other.prefix);
            Fork { row, is_branch: row < other.prefix.len() || !other.is_open }
        };
        let mut forks = Vec::from_iter(others.iter().map(fork));
        forks.retain(|fork| fork.row >= prompt.start + MIN_SHARED_ROWS);
        if !forks.is_empty() {
            let known = self.known(prompt);
            forks.retain(|fork| fork.row >= known + MIN_SHARED_ROWS);
        }
        forks.sort_unstable();
        forks
    }

    /// How many of a prompt's rows have been computed before.
    pub(super) fn known(&self, prompt: &Prompt) -> usize {
        // The lookup that restores them has to begin where this one did.
        let cursor = self.shared.tracker.lock().sequence(prompt.seq).cursor.clone();
        let known = self.find(prompt.seq, prompt.prefix.clone(), prompt.start).end();
        self.shared.tracker.lock().sequence(prompt.seq).cursor = cursor;
        known
    }
}
