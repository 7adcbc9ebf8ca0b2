//! The checkpoints that wait for the writer.
//!
//! A conversation makes two or three a turn, each often larger than the turn's rows, and soon
//! supersedes them. So they wait here until it pauses, and most never have to be written.

use std::collections::VecDeque;
use std::mem;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvkeep_engine::counters::{self, Counter};
use kvkeep_engine::{BlockId, Checkpoint, Prefix};

/// A conversation that has not gone on for this long may never do so in this process.
const PAUSE: Duration = Duration::from_secs(30);
/// The limits below are counted in checkpoints, but are no less than this.
const MIN_BYTES: usize = 128 << 20;
const MAX_HELD_BYTES: u64 = 1 << 30;
/// A late write evicts rows that were used since, so only this part of the folder's budget may wait.
const HELD_SHARE: u64 = 8;

pub struct PendingWrite {
    pub checkpoint: Arc<Checkpoint>,
    /// The checkpoints to drop once it is kept.
    pub supersedes: Vec<BlockId>,
    /// If it waits for a pause, when its conversation last went on.
    since: Option<Instant>,
    /// Whether its conversation's next turn can do without it.
    is_spare: bool,
}

impl PendingWrite {
    /// With `since`, it waits for a pause from then on.
    pub fn new(
        checkpoint: Arc<Checkpoint>,
        since: Option<Instant>,
        supersedes: Vec<BlockId>,
    ) -> Self {
        Self { checkpoint, supersedes, since, is_spare: false }
    }

    /// One that does not wait, and supersedes nothing.
    pub fn urgent(checkpoint: Arc<Checkpoint>) -> Self {
        Self::new(checkpoint, None, Vec::new())
    }

    fn has_paused(&self, now: Instant) -> bool {
        self.since.is_some_and(|since| since + PAUSE <= now)
    }
}

pub struct CheckpointQueue {
    /// The oldest first.
    waiting: VecDeque<PendingWrite>,
    /// Whether the writer has seen all of those, and has left them to wait.
    is_settled: bool,
    /// Lookups still see the one that is being written.
    writing: Option<Arc<Checkpoint>>,
    /// Fresh memory would cost more in page faults than the copy does.
    buffer: Vec<u8>,
    is_buffer_taken: bool,
    checkpoint_bytes: usize,
    max_held_bytes: usize,
}

impl CheckpointQueue {
    /// `budget` is the folder's.
    pub fn new(checkpoint_bytes: usize, budget: u64) -> Self {
        Self {
            waiting: VecDeque::new(),
            is_settled: true,
            writing: None,
            buffer: Vec::new(),
            is_buffer_taken: false,
            checkpoint_bytes,
            max_held_bytes: (budget / HELD_SHARE).min(MAX_HELD_BYTES) as usize,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Memory for a new checkpoint.
    pub fn buffer(&mut self) -> Vec<u8> {
        self.is_buffer_taken = true;
        mem::take(&mut self.buffer)
    }

    /// The size of a buffer that should be made for the next checkpoint, if the last one has been taken.
    pub fn wanted_buffer(&mut self) -> Option<usize> {
        (mem::take(&mut self.is_buffer_taken) && self.buffer.is_empty())
            .then_some(self.checkpoint_bytes)
    }

    /// Keeps a buffer for the next checkpoint.
    pub fn recycle(&mut self, buffer: Vec<u8>) {
        if buffer.len() > self.buffer.len() {
            self.buffer = buffer;
        }
    }

    /// Adds one. If the writer is so far behind that there is no room, the oldest is lost.
    pub fn push(&mut self, mut write: PendingWrite) {
        // Whole states grow with their conversation.
        self.checkpoint_bytes = self.checkpoint_bytes.max(write.checkpoint.payload().len());
        let id = write.checkpoint.id();
        for other in mem::take(&mut self.waiting) {
            let other_id = other.checkpoint.id();
            if other_id == id {
                write.since = other.since.and(write.since);
            } else if !write.supersedes.contains(&other_id) {
                self.waiting.push_back(other);
                continue;
            } else if other.since.is_some() {
                // No tier has it, and a conversation without a pause must not grow this list.
                write.supersedes.retain(|gone| *gone != other_id);
            }
            write.supersedes.extend(other.supersedes);
            self.release(other.checkpoint);
        }
        write.supersedes.retain(|gone| *gone != id);
        self.waiting.push_back(write);
        self.is_settled = false;
        while self.bytes() > self.limit(7).min(MAX_HELD_BYTES as usize) + self.limit(2) {
            self.waiting.pop_front();
            counters::add(Counter::DroppedWrites("slot"), 1);
        }
    }

    /// A conversation goes on, so the pause of all checkpoints along its prefix begins anew.
    pub fn postpone(&mut self, prefix: &Prefix, now: Instant) {
        for write in self.waiting.iter_mut().filter(|write| lies_on(&write.checkpoint, prefix)) {
            write.since = write.since.map(|_| now);
        }
    }

    /// If memory runs short, these are given up before any other is written early.
    pub fn mark_spare(&mut self, ids: &[BlockId]) {
        for write in &mut self.waiting {
            write.is_spare |= write.since.is_some() && ids.contains(&write.checkpoint.id());
        }
    }

    /// Drops the waiting ones that `keep` refuses.
    pub fn retain(&mut self, keep: impl Fn(&Checkpoint) -> bool) {
        self.waiting.retain(|write| keep(&write.checkpoint));
    }

    /// The latest checkpoint of `prefix` at one of the positions.
    pub fn find(
        &self,
        prefix: &Prefix,
        positions: &RangeInclusive<usize>,
    ) -> Option<Arc<Checkpoint>> {
        let all = self.waiting.iter().map(|write| &write.checkpoint).chain(&self.writing);
        let on_path =
            all.filter(|it| positions.contains(&it.prefix().len()) && lies_on(it, prefix));
        on_path.max_by_key(|checkpoint| checkpoint.prefix().len()).cloned()
    }

    /// The position of the first checkpoint of `prefix` that may be about to be written.
    pub fn first_imminent(&self, prefix: &Prefix) -> Option<usize> {
        let next = self.waiting.iter().filter(|_| !self.is_settled);
        let all = next.map(|write| &write.checkpoint).chain(&self.writing);
        all.filter(|it| lies_on(it, prefix)).map(|it| it.prefix().len()).min()
    }

    /// Whether the pause of any is over.
    pub fn has_paused(&self, now: Instant) -> bool {
        self.waiting.iter().any(|write| write.has_paused(now))
    }

    /// The one to write now, which [`Self::written`] has to follow.
    pub fn take(&mut self, now: Instant, is_hurried: bool) -> Option<PendingWrite> {
        let urgent = self.waiting.iter().position(|write| write.since.is_none());
        // The newest come first, so that those of old conversations cannot evict their rows.
        let due = || self.waiting.iter().rposition(|write| is_hurried || write.has_paused(now));
        let index = urgent.or_else(due).or_else(|| self.make_room());
        self.is_settled = index.is_none();
        let write = self.waiting.remove(index?)?;
        self.writing = Some(Arc::clone(&write.checkpoint));
        Some(write)
    }

    /// Gives up spare ones while too much is waiting. If that is not enough, the oldest has to be
    /// written, and this returns its index.
    fn make_room(&mut self) -> Option<usize> {
        while self.bytes() > self.held_limit() {
            let Some(index) = self.waiting.iter().position(|write| write.is_spare) else {
                return Some(0);
            };
            let spare = self.waiting.remove(index)?;
            let is_later =
                |it: &&mut PendingWrite| lies_on(&spare.checkpoint, it.checkpoint.prefix());
            if let Some(later) = self.waiting.iter_mut().rfind(is_later) {
                later.supersedes.extend(spare.supersedes);
            }
            self.release(spare.checkpoint);
        }
        None
    }

    pub fn written(&mut self, write: PendingWrite) {
        self.writing = None;
        self.release(write.checkpoint);
    }

    fn release(&mut self, checkpoint: Arc<Checkpoint>) {
        self.recycle(Arc::into_inner(checkpoint).map(Checkpoint::into_buffer).unwrap_or_default());
    }

    fn bytes(&self) -> usize {
        self.waiting.iter().map(|write| write.checkpoint.bytes_in_memory()).sum()
    }

    /// The most that waits for a pause. One conversation's six fit.
    fn held_limit(&self) -> usize {
        self.limit(7).min(self.max_held_bytes)
    }

    fn limit(&self, checkpoints: usize) -> usize {
        (checkpoints * self.checkpoint_bytes).max(MIN_BYTES)
    }
}

/// Whether a checkpoint is that of the start of a prefix.
pub fn lies_on(checkpoint: &Checkpoint, prefix: &Prefix) -> bool {
    let position = checkpoint.prefix().len();
    position <= prefix.len() && checkpoint.id() == prefix.checkpoint_at(position)
}

#[cfg(test)]
mod tests {
    use kvkeep_engine::{CheckpointChain, Key};

    use super::*;

    const BYTES: usize = 50 << 20;

    fn prefix(len: usize) -> Prefix {
        let mut prefix = Prefix::new(Key([0; 32]));
        prefix.extend(&vec![1; len]);
        prefix
    }

    fn ids(positions: &[usize]) -> Vec<BlockId> {
        positions.iter().map(|&at| prefix(at).checkpoint_at(at)).collect()
    }

    fn push(
        queue: &mut CheckpointQueue,
        position: usize,
        since: Option<Instant>,
        supersedes: &[usize],
    ) {
        let mut state = vec![0; BYTES + 100];
        state.truncate(BYTES);
        let checkpoint = Checkpoint::new(prefix(position), state, &CheckpointChain::default());
        queue.push(PendingWrite::new(checkpoint.into(), since, ids(supersedes)));
    }

    /// The position of each that is written, with those that it drops.
    fn drain(queue: &mut CheckpointQueue, now: Instant) -> Vec<(usize, Vec<usize>)> {
        let next = || {
            let write = queue.take(now, false)?;
            let dropped = write.supersedes.iter().map(|id| id.start).collect();
            let position = write.checkpoint.prefix().len();
            queue.written(write);
            Some((position, dropped))
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_written_checkpoint_stays_until_one_that_supersedes_it_is_written() {
        let mut queue = CheckpointQueue::new(BYTES, u64::MAX);
        let now = Instant::now();
        for turn in 2..50 {
            push(&mut queue, turn, Some(now), &[turn - 1]);
            assert_eq!(drain(&mut queue, now), []);
        }
        assert_eq!(queue.find(&prefix(60), &(1..=60)).unwrap().prefix().len(), 49);
        assert_eq!(drain(&mut queue, now + PAUSE), [(49, vec![1])]);
    }

    #[test]
    fn little_waits_for_a_small_folder() {
        let mut queue = CheckpointQueue::new(BYTES, 12 * BYTES as u64);
        let now = Instant::now();
        push(&mut queue, 10, Some(now), &[]);
        push(&mut queue, 20, Some(now), &[]);
        assert_eq!(drain(&mut queue, now), [(10, vec![])]);
    }

    #[test]
    fn without_room_spare_checkpoints_are_given_up_and_then_the_oldest_are_written() {
        let mut queue = CheckpointQueue::new(BYTES, u64::MAX);
        let now = Instant::now();
        push(&mut queue, 10, Some(now), &[]);
        push(&mut queue, 11, Some(now), &[1]);
        queue.mark_spare(&ids(&[11]));
        (12..=16).for_each(|position| push(&mut queue, position, Some(now), &[]));
        assert_eq!(drain(&mut queue, now), []);
        push(&mut queue, 17, Some(now), &[]);
        assert_eq!(drain(&mut queue, now), [(10, vec![])]);
        let rest = drain(&mut queue, now + PAUSE);
        assert_eq!((rest.len(), &rest[1]), (6, &(16, vec![1])));
    }

    #[test]
    fn behind_a_stuck_disk_the_oldest_are_lost() {
        let mut queue = CheckpointQueue::new(BYTES, u64::MAX);
        (1..=20).for_each(|position| push(&mut queue, position, None, &[]));
        let kept = drain(&mut queue, Instant::now()).into_iter().map(|(at, _)| at);
        assert_eq!(Vec::from_iter(kept), Vec::from_iter(12..=20));
    }
}
