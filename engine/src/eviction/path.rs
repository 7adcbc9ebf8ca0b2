//! How an access changes the priority of the blocks along a prefix.
//!
//! All of them get the same tick, and none has a shorter pause than the one before it. So a parent
//! never ranks below a child. A [`Request`] may access its path any number of times, to the same
//! effect.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use super::pause::level_of;
use super::request::{Request, Return};
use super::{Evicted, Pause, Policy, Priority};
use crate::{BlockId, BlockKind};

/// The end of a request is what the next one most often changes. Its pause is this many levels
/// longer until it has a child.
const END_LEVELS: u8 = 24;
/// Blocks that come back from the history get a pause that is longer by less than this many levels,
/// by chance. In a cycle that is larger than the tier they would else all be equal, and each would
/// go just before its turn.
const HANDICAP: f64 = 2.5;
/// Text has come back once this much of it has. A block's name covers only its first token, so less
/// may be new text that merely begins alike.
const KNOWN_TOKENS: usize = 256;

/// The blocks that an access has passed in one tier, from the root on.
#[derive(Debug, Default)]
pub struct Path {
    request: Arc<Request>,
    /// The tick that its blocks get.
    tick: i64,
    steps: Vec<(BlockId, Priority)>,
    ids: HashSet<BlockId>,
    /// The tier has the priorities of this many steps.
    stored: usize,
}

impl Path {
    /// That of an access which begins now.
    pub fn new(request: Arc<Request>, policy: &Policy) -> Self {
        Self { tick: request.tick.max(policy.now()), request, ..Self::default() }
    }

    /// The tick at which its request began.
    pub fn began(&self) -> i64 {
        self.request.tick
    }

    pub fn contains(&self, id: BlockId) -> bool {
        self.ids.contains(&id)
    }

    /// The parent of the next block.
    pub fn last(&self) -> Option<BlockId> {
        self.steps.last().map(|(id, _)| *id)
    }

    /// Passes a block that the tier has, and that takes this share of its budget.
    pub fn pass(&mut self, id: BlockId, share: f64, Priority { tick, mut pause }: Priority) {
        let idle = self.began() - tick;
        if idle > 0 {
            let progress = &mut *self.request.progress.lock();
            progress.reused_share += share;
            progress.reused_levels += share * level_of(idle);
            pause = pause.after(idle, self.request.chance());
        }
        self.push(id, Priority { tick: self.tick.max(tick), pause });
    }

    /// If a block stays out rather than displace `victim`, the priority that the history is to keep
    /// for it. All that lies behind it then stays out for the rest of the request.
    ///
    /// Only rows that come back from the history give way, since nothing is known of new ones. They
    /// do so only to a quicker conversation that is under way, and not if the request before was
    /// their own.
    pub fn gives_way(
        &self,
        id: BlockId,
        evicted: Option<Evicted>,
        victim: Priority,
        policy: &Policy,
    ) -> Option<Priority> {
        let stays_out_from = self.request.progress.lock().stays_out_from;
        if stays_out_from.is_none_or(|from| id.start < from) {
            let returned = self.come_back(id, evicted.filter(|_| id.kind == BlockKind::Rows)?);
            let is_known = id.start >= returned.start + KNOWN_TOKENS && returned.idle > 1;
            let is_busy = victim.tick >= self.request.busy_since;
            if !(is_known && is_busy && policy.order().prefers(victim, returned.pause)) {
                return None;
            }
            self.request.progress.lock().stays_out_from = Some(id.start);
        }
        let returned = self.request.progress.lock().returned?;
        Some(Priority { tick: self.tick, pause: returned.pause })
    }

    /// Adds a block that takes this share of the tier's budget, and returns its priority.
    pub fn add(
        &mut self,
        id: BlockId,
        share: f64,
        evicted: Option<Evicted>,
        policy: &mut Policy,
    ) -> Priority {
        self.report(policy);
        self.catch_up(policy);
        let pause = match (id.kind, evicted) {
            // Rows are of no use without their checkpoint.
            (BlockKind::Checkpoint, _) => {
                self.extend_end().map_or(self.request.new_text, |(_, pause)| pause)
            }
            (BlockKind::Rows, Some(evicted)) => {
                let returned = self.come_back(id, evicted);
                policy.readmit(share, evicted, &mut self.request.progress.lock().taught);
                policy.observe(share, level_of(returned.idle));
                returned.pause
            }
            (BlockKind::Rows, None) => {
                policy.admit(share);
                let new_text = self.request.new_text;
                self.extend_end().map_or(new_text, |(start, pause)| {
                    pause.inherited(start, id.start, new_text).longer_by(END_LEVELS)
                })
            }
        };
        let priority = Priority { tick: self.tick, pause };
        self.push(id, priority);
        priority
    }

    /// The priorities that the tier has yet to store, parents first.
    pub fn take_changes(&mut self) -> &[(BlockId, Priority)] {
        &self.steps[mem::replace(&mut self.stored, self.steps.len())..]
    }

    /// Tells the policy of the request. That waits for a write, as only writers can change a
    /// folder's policy.
    fn report(&self, policy: &mut Policy) {
        policy.advance_to(self.began());
        let progress = &mut *self.request.progress.lock();
        let share = mem::take(&mut progress.reused_share);
        let levels = mem::take(&mut progress.reused_levels);
        if share > 0.0 {
            policy.observe(share, levels / share);
        }
    }

    fn come_back(&self, id: BlockId, Evicted { priority, .. }: Evicted) -> Return {
        *self.request.progress.lock().returned.get_or_insert_with(|| {
            let idle = self.began() - priority.tick;
            let chance = self.request.chance();
            let pause = priority.pause.after(idle, chance).longer_by((HANDICAP * chance) as u8);
            Return { start: id.start, idle, pause }
        })
    }

    /// Takes [`END_LEVELS`] back from the last block, which is getting a new child. Returns its start
    /// and its pause.
    fn extend_end(&mut self) -> Option<(usize, Pause)> {
        if let [.., (parent, above), (id, end)] = &mut self.steps[..] {
            let pause = above.pause.inherited(parent.start, id.start, self.request.new_text);
            if pause < end.pause {
                end.pause = pause;
                self.stored = self.stored.min(self.steps.len() - 1);
            }
        }
        self.steps.last().map(|(id, priority)| (id.start, priority.pause))
    }

    /// A block that gets a child must be recent or change its stamp, or a folder's list of victims
    /// could drop it.
    fn catch_up(&mut self, policy: &Policy) {
        if !policy.order().is_recent(self.tick) {
            self.tick = policy.now();
            self.stored = 0;
            for (_, priority) in &mut self.steps {
                priority.tick = self.tick;
            }
        }
    }

    fn push(&mut self, id: BlockId, priority: Priority) {
        for (index, (_, ancestor)) in self.steps.iter_mut().enumerate().rev() {
            if ancestor.pause <= priority.pause {
                break;
            }
            ancestor.pause = priority.pause;
            self.stored = self.stored.min(index);
        }
        self.steps.push((id, priority));
        self.ids.insert(id);
    }
}
