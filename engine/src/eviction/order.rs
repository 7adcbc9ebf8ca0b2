//! How blocks are ranked: one goes the sooner, the longer ago it was used and the longer its usual
//! [`Pause`] is.

use std::cmp::Reverse;

use super::Pause;
use super::pause::{RISE, requests_in};

/// Blocks go after all others until more than this many requests have followed their use.
const RECENT: i64 = 2;
/// What a tick of pause weighs against a tick of age, at most.
const WEIGHT: f64 = 2.0;

// A use must never lower a block's rank, or children that it does not pass could outlast their
// parent. A pause grows by `RISE` of the ticks that the block gains, and an eighth by rounding.
const _: () = assert!(WEIGHT * (RISE + 0.125) < 1.0);

/// All that the policy knows of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Priority {
    /// When it was last used.
    pub tick: i64,
    pub pause: Pause,
}

impl Priority {
    /// What a request that began at a tick stores over `stored`. If the block has been used since
    /// then, that is the better of the two in each respect.
    pub fn over(self, stored: Self, began: i64) -> Self {
        if stored.tick < began {
            return self;
        }
        Self { tick: self.tick.max(stored.tick), pause: self.pause.min(stored.pause) }
    }
}

/// The order of blocks at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub(super) now: i64,
    /// A pause weighs fully up to about this many ticks, and by its logarithm beyond.
    pub(super) scale: f64,
}

/// The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// Whether one of the latest requests has used the block, and whether the very latest has.
    pub is_recent: bool,
    is_current: bool,
    score: i64,
}

impl Order {
    /// A block never ranks below one that has no later tick and no shorter pause.
    pub fn rank(&self, priority: Priority) -> Rank {
        let is_recent = self.is_recent(priority.tick);
        Rank { is_recent, is_current: priority.tick >= self.now, score: self.score(priority) }
    }

    /// As [`Self::rank`], with the block that starts later first among equals.
    pub fn place(&self, priority: Priority, start: usize) -> (Rank, Reverse<usize>) {
        (self.rank(priority), Reverse(start))
    }

    pub(super) fn is_recent(&self, tick: i64) -> bool {
        self.now - tick <= RECENT
    }

    /// Whether a block that the tier has would outlast one that got in now with this pause, which is
    /// recent only for a while.
    pub(super) fn prefers(&self, held: Priority, pause: Pause) -> bool {
        held.pause < pause
            && self.score(held) > self.score(Priority { tick: self.now - RECENT, pause })
    }

    /// In 1,024ths of a tick.
    fn score(&self, Priority { tick, pause }: Priority) -> i64 {
        let weighed =
            WEIGHT * self.scale * (requests_in(pause.level().into()) / self.scale).ln_1p();
        tick * 1024 - (weighed * 1024.0) as i64
    }
}
