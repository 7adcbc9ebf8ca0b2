//! A batch's entries that continue one sequence's known prefix.

use kvkeep_engine::kernels::Cell;
use kvkeep_engine::{Mark, Token};

use super::origins::Setting;
use super::restore::Hit;
use super::sequence::Sequence;
use crate::api::{Context, Entry, Position, SeqId};

pub(super) struct Run {
    pub seq: SeqId,
    /// The number of its first row.
    pub start: usize,
    /// At least one.
    pub entries: Vec<Entry>,
    pub marks: Vec<Mark>,
    pub setting: Setting,
    /// Where its entries stand in the batch.
    pub indices: Vec<usize>,
    pub outputs: usize,
    /// The entries before the first that wants output, which are those that may be restored.
    pub silent: usize,
    /// The batches that have computed other rows at its first position: the start of an image.
    earlier: Vec<Vec<Entry>>,
    /// Whether it holds cells that were reserved for it.
    pub reserved: bool,
    /// The cells of its first entries, which were restored.
    pub restored: Vec<Cell>,
    pub hit: Hit,
    /// Whether rows that the host had decoded before are gone through our fault.
    pub lost_rows: bool,
}

impl Run {
    /// The entries of a batch at `indices`, unless we could not vouch for their rows.
    pub fn of(
        batch: &[Entry],
        indices: Vec<usize>,
        setting: Setting,
        sequence: &Sequence,
        context: Context,
    ) -> Option<Self> {
        let entries = Vec::from_iter(indices.iter().map(|&index| batch[index].clone()));
        let (first, end) = (entries.first()?, sequence.origins.end());
        // llama.cpp itself refuses text at a position that is taken. All else might follow rows
        // that we do not know.
        let follows =
            first.position == end && !first.is_embedding() || context.ends_at(first.seq, end);
        let outputs = entries.iter().filter(|entry| entry.output).count();
        let is_valid = entries.iter().all(|entry| entry.is_embedding() || entry.token >= 0);
        if !follows || !is_valid || sequence.is_scored(outputs) {
            return None;
        }
        let marks = sequence.origins.marks(&entries, setting)?;
        let earlier = sequence.batches_at(first, setting);
        let may_restore = earlier.is_some() && !sequence.is_draft_step(entries.len(), outputs);
        Some(Self {
            seq: first.seq,
            start: sequence.len(),
            silent: entries.iter().take_while(|entry| may_restore && !entry.output).count(),
            entries,
            marks,
            setting,
            indices,
            outputs,
            earlier: earlier.unwrap_or_default(),
            reserved: false,
            restored: Vec::new(),
            hit: Hit::default(),
            lost_rows: false,
        })
    }

    pub fn tokens(&self) -> Vec<Token> {
        self.entries.iter().map(|entry| entry.token).collect()
    }

    pub fn first_position(&self) -> Position {
        self.entries[0].position
    }

    /// Frees the reserved cells from those of entry `first` on.
    ///
    /// llama.cpp removes rows by position, so all of an M-RoPE image goes together. What earlier
    /// batches had of it is computed again, and the tracker must have let go of that.
    pub fn give_back(&mut self, first: usize, context: Context) {
        let position = self.entries[first].position;
        context.remove_from(self.seq, position);
        let kept = self.entries.partition_point(|entry| entry.position < position);
        self.restored.truncate(kept);
        self.reserved = kept > 0;
        if kept == 0 {
            self.lost_rows |= self.earlier.iter().any(|batch| context.decode(batch) != 0);
        }
    }
}
