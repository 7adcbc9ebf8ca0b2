//! Parts of the host's batch that are seen to before the rest. None of them wants output, so the
//! last decode still has all logits.

use std::collections::BTreeMap;

use super::Keeper;
use crate::api::{Batch, Entry, Position, Positions, SeqId};
use crate::session::{Edit, Setting, Skipped};

/// The entries of a batch whose rows are in the memory already.
#[derive(Default)]
pub(super) struct Ahead {
    indices: Vec<usize>,
    /// Where each sequence ended before.
    starts: BTreeMap<SeqId, Position>,
}

impl Ahead {
    /// Adds the next entries of a sequence.
    pub fn add(&mut self, batch: &Batch, indices: &[usize]) {
        if let Some(first) = indices.first().map(|&index| &batch.entries[index]) {
            self.starts.entry(first.seq).or_insert(first.position);
        }
        self.indices.extend_from_slice(indices);
    }

    pub fn skipped(&self) -> Skipped {
        Skipped::of(self.indices.clone())
    }
}

impl Keeper {
    /// Decodes a batch of our own. An error is its status.
    pub(super) fn decode_part(
        &mut self,
        entries: &[Entry],
        setting: Option<Setting>,
    ) -> Result<(), i32> {
        let (context, part) = (self.context, Batch { entries: entries.into(), ..Batch::default() });
        let status = self.run(part, setting, || context.decode(entries));
        if status == 0 { Ok(()) } else { Err(status) }
    }

    /// Ends the host's decode with the status of its last part. If that is a failure, the host is
    /// going to retry from where it was, and will find the rows that went ahead in the cache.
    pub(super) fn conclude(&mut self, ahead: Ahead, status: i32) -> i32 {
        if status == 0 {
            self.outputs.leave_out(&ahead.skipped());
            return 0;
        }
        for (seq, position) in ahead.starts {
            self.tell_session(|session| session.edit(Edit::Remove(seq, Positions(position.0, -1))));
            self.context.remove_from(seq, position);
        }
        status
    }
}
