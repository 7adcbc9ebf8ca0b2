//! Keeps knowing a sequence when the host saves its unpaged part, and later rolls back to that.
//!
//! As with whole states, a receipt is kept under the checksum. It needs no tokens, since the
//! sequence that is rolled back still has them.

use std::collections::{BTreeMap, VecDeque};

use kvkeep_engine::{Checksum, Key, Prefix, checksum};

use super::footing::Standing;
use super::text::Text;
use super::{Session, State};
use crate::api::{Position, SeqId};

const MAX_RECEIPTS: usize = 4096;

/// A prefix, by its length and its key.
#[derive(Clone, Copy)]
pub struct Point {
    pub len: usize,
    key: Key,
}

impl Point {
    pub fn lies_on(self, prefix: &Prefix) -> bool {
        self.len <= prefix.len() && prefix.key(self.len) == self.key
    }
}

#[derive(Default)]
pub(super) struct PartialReceipts {
    /// The oldest first.
    in_memory: VecDeque<(Checksum, Point)>,
    /// llama.cpp keeps one state on the device for each sequence. Its bytes say little about it.
    on_device: BTreeMap<SeqId, (Checksum, Point)>,
}

impl Session {
    /// Notes that the host has saved a sequence's unpaged part as `state`.
    pub fn saved_partial(&mut self, seq: SeqId, state: State<'_>) {
        let mut tracker = self.shared.tracker.lock();
        let is_known = tracker.is_exact(seq, &self.shared.attachment);
        let sequence = tracker.sequence(seq);
        // More of an image may come at the same position, and could not be removed again.
        let point = (is_known && !sequence.moving && !sequence.ends_in_embeddings())
            .then(|| Point { len: sequence.len(), key: sequence.prefix.key(sequence.len()) });
        drop(tracker);
        let PartialReceipts { in_memory, on_device } = &mut self.partial_receipts;
        match (state, point) {
            (State::OnDevice(bytes), Some(point)) => {
                _ = on_device.insert(seq, (checksum(bytes), point))
            }
            (State::OnDevice(_), None) => _ = on_device.remove(&seq),
            (State::Bytes(bytes), Some(point)) => {
                in_memory.drain(..(in_memory.len() + 1).saturating_sub(MAX_RECEIPTS));
                in_memory.push_back((checksum(bytes), point));
            }
            _ => {}
        }
    }

    /// The prefix that a partial state was saved at. A window forgets, so several prefixes may
    /// have the same state: then it is the one that the sequence has.
    pub fn point_of(&self, seq: SeqId, state: &[u8]) -> Option<Point> {
        let (PartialReceipts { in_memory, on_device }, sum) =
            (&self.partial_receipts, checksum(state));
        let receipts = in_memory.iter().chain(on_device.get(&seq));
        let points = receipts.filter(|(known, _)| *known == sum).map(|(_, point)| *point);
        points.max_by_key(|point| self.has_rows_to(seq, *point))
    }

    /// Whether a sequence has the paged rows up to a point.
    pub fn has_rows_to(&self, seq: SeqId, point: Point) -> bool {
        point.lies_on(&self.shared.tracker.lock().sequence(seq).prefix)
    }

    /// To be called before the host rolls a sequence back: to `len` tokens, if we know the state.
    pub fn before_partial_load(&self, seq: SeqId, len: Option<usize>) {
        let (attachment, mut tracker) = (&self.shared.attachment, self.shared.tracker.lock());
        match len {
            Some(len) => tracker.keep(seq, len, attachment),
            // A load that fails may take the paged rows with it.
            None => tracker.spill(seq, attachment),
        }
        if tracker.has_work() {
            self.shared.changed.notify_all();
        }
    }

    /// Records that the host has rolled a sequence back: to `len` tokens, if we know the state.
    pub fn loaded_partial(&self, seq: SeqId, len: Option<usize>) {
        let mut tracker = self.shared.tracker.lock();
        let is_known = len.is_some() && self.may_write_state(&tracker);
        tracker.sequence(seq).footing.standing =
            if is_known { Standing::Dangling } else { Standing::Unknown };
    }

    /// A sequence's known prefix, whatever has become of its unpaged state.
    pub fn known_text(&self, seq: SeqId) -> Text {
        self.shared.tracker.lock().sequence(seq).text(None)
    }

    /// Whether we know any of a sequence's tokens.
    pub fn knows(&self, seq: SeqId) -> bool {
        self.shared.tracker.lock().sequence(seq).len() > 0
    }

    /// Whether removing all from a position on would leave a sequence a part of a picture.
    pub fn is_picture_split_at(&self, seq: SeqId, position: Position) -> bool {
        self.shared.tracker.lock().sequence(seq).origins.picture_split_at(position).is_some()
    }

    /// A sequence's text, if it was rolled back so far that its window has lost rows.
    pub fn text_without_window(&self, seq: SeqId) -> Option<Text> {
        let unpaged = self.shared.attachment.unpaged.as_ref()?;
        let mut tracker = self.shared.tracker.lock();
        let sequence = tracker.sequence(seq);
        let is_known = sequence.len() > 0 && sequence.footing.standing == Standing::Exact;
        (is_known && !unpaged.has_window_at(seq, sequence.len())).then(|| sequence.text(None))
    }

    /// A sequence's text, if its window came from a checkpoint and lacks its first rows.
    pub fn thin_text(&self, seq: SeqId) -> Option<Text> {
        let is_thin = self.shared.tracker.lock().sequence(seq).footing.is_thin
            && self.shared.attachment.context.first_position(seq) > Position::FIRST;
        is_thin.then(|| self.text(seq, None))?
    }
}
