//! The blocks of a tier in memory: by name, and in the order in which they go.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use super::{
    Evicted, History, Path, Pause, Pins, Policy, Priority, Requests, Retention, pinned_share,
};
use crate::BlockId;

/// A place among the blocks of one pause. The first goes first, whatever pauses weigh.
type Place = (i64, Reverse<usize>, BlockId);

/// Blocks, each with a `T` that stands for its content.
pub struct Index<T> {
    budget: u64,
    entries: HashMap<BlockId, Entry<T>>,
    /// One for each level of pause. Together with `spared`, they have each block once.
    queues: Vec<BTreeSet<Place>>,
    spared: Spared,
    policy: Policy,
    requests: Requests,
    history: History,
    slots: Vec<u64>,
    retention: Arc<Retention>,
}

struct Entry<T> {
    value: T,
    bytes: u64,
    priority: Priority,
    used: SystemTime,
}

/// The pinned blocks that would have been evicted by now. They are set aside, so that no search
/// passes them again.
#[derive(Default)]
struct Spared {
    pins: Arc<Pins>,
    by_start: BTreeSet<(usize, BlockId)>,
    bytes: u64,
}

impl<T> Index<T> {
    pub fn new(budget: u64, retention: Arc<Retention>) -> Self {
        let history = History::within(budget);
        Self {
            budget,
            entries: HashMap::new(),
            queues: vec![BTreeSet::new(); Pause::LEVELS.into()],
            spared: Spared::default(),
            policy: Policy::starting_at(0),
            requests: Requests::default(),
            history,
            slots: vec![0; history.slots],
            retention,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// A block, unless it has expired. This does not count as a use.
    pub fn get(&self, id: BlockId) -> Option<&T> {
        let entry = self.entries.get(&id)?;
        (!self.retention.has_expired(id, entry.used)).then_some(&entry.value)
    }

    /// All blocks, in no order.
    pub fn blocks(&self) -> impl Iterator<Item = (BlockId, &T)> {
        self.entries.iter().map(|(id, entry)| (*id, &entry.value))
    }

    /// The path of an access that begins now, for the request that was sent at this time.
    pub fn new_path(&mut self, sent: SystemTime) -> Path {
        Path::new(self.requests.find(sent, &self.policy), &self.policy)
    }

    /// Puts a block on a path, as used at `time`.
    pub fn touch(&mut self, id: BlockId, path: &mut Path, time: SystemTime) {
        if let Some(entry) = self.entries.get(&id).filter(|_| !path.contains(id)) {
            path.pass(id, self.share(entry.bytes), entry.priority);
            self.store(path, time);
        }
    }

    /// Adds a block at the end of a path, in the place of any that has its name. False if its
    /// parent has gone meanwhile.
    pub fn insert(
        &mut self,
        id: BlockId,
        value: T,
        bytes: u64,
        path: &mut Path,
        time: SystemTime,
    ) -> bool {
        if path.last().is_some_and(|parent| !self.entries.contains_key(&parent)) {
            return false;
        }
        self.remove(id);
        let evicted = self.recall(id);
        let priority = path.add(id, self.share(bytes), evicted, &mut self.policy);
        self.entries.insert(id, Entry { value, bytes, priority, used: time });
        self.enqueue(id, priority);
        self.store(path, time);
        true
    }

    /// Drops the next block that is neither on the path nor guarded. False if there is none, or if
    /// the `incoming` block gives way to it.
    pub fn evict_one(&mut self, path: &Path, incoming: Option<BlockId>) -> bool {
        let Some(victim) = self.next_to_go(path) else { return false };
        let Entry { bytes, priority, .. } = self.entries[&victim];
        if let Some(id) = incoming.filter(|id| !self.retention.protects(*id))
            && let Some(own) = path.gives_way(id, self.recall(id), priority, &self.policy)
        {
            self.remember(id, own);
            return false;
        }
        self.take(victim);
        self.policy.evict(self.share(bytes), priority);
        self.remember(victim, priority);
        true
    }

    /// What is remembered of a block that was dropped.
    pub fn recall(&self, id: BlockId) -> Option<Evicted> {
        History::recall(id, self.slots[self.history.slot_of(id)], self.policy.now())
    }

    /// Drops a block without remembering it.
    pub fn remove(&mut self, id: BlockId) -> Option<T> {
        self.take(id).map(|entry| entry.value)
    }

    /// Drops the blocks that have expired, and those that `keep` refuses.
    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        let doomed = self.entries.keys().filter(|id| !self.get(**id).is_some_and(&keep));
        for id in Vec::from_iter(doomed.copied()) {
            self.take(id);
        }
    }

    /// Drops the blocks that are not pinned and that `is_doomed` chooses, given their last use.
    pub fn remove_unpinned(&mut self, is_doomed: impl Fn(&T, SystemTime) -> bool) {
        let pins = self.retention.pins();
        let doomed = self.entries.iter().filter(|(_, entry)| is_doomed(&entry.value, entry.used));
        for id in Vec::from_iter(doomed.map(|(id, _)| *id).filter(|id| !pins.cover(*id))) {
            self.take(id);
        }
    }

    fn remember(&mut self, id: BlockId, priority: Priority) {
        self.slots[self.history.slot_of(id)] = History::remember(id, priority, self.policy.now());
    }

    fn next_to_go(&mut self, path: &Path) -> Option<BlockId> {
        self.follow_pins();
        let retention = Arc::clone(&self.retention);
        let may_go = |id: &BlockId| !path.contains(*id) && !retention.is_guarded(*id);
        loop {
            if self.spared.bytes > pinned_share(self.budget)
                && let Some(id) = self.spared.by_start.iter().rev().map(|(_, id)| *id).find(may_go)
            {
                return Some(id);
            }
            // Most often the lowest of all may go, and no other has to be asked.
            let id = self.lowest(|_| true).filter(may_go).or_else(|| self.lowest(may_go))?;
            if !self.spared.pins.cover(id) {
                return Some(id);
            }
            let &Entry { priority, bytes, .. } = &self.entries[&id];
            self.dequeue(id, priority, bytes);
            self.spared.by_start.insert((id.start, id));
            self.spared.bytes += bytes;
        }
    }

    /// The block with the lowest rank among those in the queues that are admitted.
    fn lowest(&self, admits: impl Fn(&BlockId) -> bool) -> Option<BlockId> {
        let order = self.policy.order();
        let heads = (0..).map(Pause::at).zip(&self.queues).filter_map(|(pause, queue)| {
            let &(tick, _, id) = queue.iter().find(|(.., id)| admits(id))?;
            Some((order.place(Priority { tick, pause }, id.start), id))
        });
        heads.min_by_key(|(place, _)| *place).map(|(_, id)| id)
    }

    /// When the pins change, the spared blocks take their places again.
    fn follow_pins(&mut self) {
        let pins = self.retention.pins();
        if !Arc::ptr_eq(&pins, &self.spared.pins) {
            let before = std::mem::replace(&mut self.spared, Spared { pins, ..Spared::default() });
            for (_, id) in before.by_start {
                self.enqueue(id, self.entries[&id].priority);
            }
        }
    }

    fn store(&mut self, path: &mut Path, time: SystemTime) {
        let began = path.began();
        for &(id, priority) in path.take_changes() {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            let before = entry.priority;
            let after = priority.over(before, began);
            entry.priority = after;
            entry.used = time;
            let bytes = entry.bytes;
            self.dequeue(id, before, bytes);
            self.enqueue(id, after);
        }
    }

    fn take(&mut self, id: BlockId) -> Option<Entry<T>> {
        let entry = self.entries.remove(&id)?;
        self.dequeue(id, entry.priority, entry.bytes);
        Some(entry)
    }

    fn enqueue(&mut self, id: BlockId, priority: Priority) {
        let (queue, place) = self.place_of(id, priority);
        queue.insert(place);
    }

    fn dequeue(&mut self, id: BlockId, priority: Priority, bytes: u64) {
        let (queue, place) = self.place_of(id, priority);
        queue.remove(&place);
        if self.spared.by_start.remove(&(id.start, id)) {
            self.spared.bytes -= bytes;
        }
    }

    fn place_of(&mut self, id: BlockId, priority: Priority) -> (&mut BTreeSet<Place>, Place) {
        let queue = &mut self.queues[usize::from(priority.pause.level())];
        (queue, (priority.tick, Reverse(id.start), id))
    }

    fn share(&self, bytes: u64) -> f64 {
        bytes as f64 / self.budget as f64
    }
}
