//! How long a tier on a disk or behind a network may keep its caller waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// The most transfers that share a link at a time.
pub const MAX_TRANSFERS: usize = 8;
/// In bytes a second, the least that is asked of a link where no other speed is known.
const SLOW_LINK: f64 = 1e6;
/// Work that nobody waits for gets this many times `--remote-deadline`.
const BACKGROUND_TIMEOUTS: u32 = 10;
const SLACK_DIVISOR: u32 = 10;

/// The part of a deadline that may be lost on a wait that gains nothing.
pub fn slack(timeout: Duration) -> Duration {
    timeout / SLACK_DIVISOR
}

/// A deadline that each transferred byte extends. So a large transfer may take long, but
/// one that stalls or trickles loses no more than the grace period against a given speed.
///
/// Clones count their bytes together.
#[derive(Clone, Debug)]
pub struct Deadline {
    began: Instant,
    grace: Duration,
    bytes_per_second: f64,
    moved: Arc<AtomicU64>,
}

/// The progress of one transfer under a [`Deadline`].
#[derive(Debug)]
pub struct Transfer {
    deadline: Deadline,
    began: Instant,
    moved: u64,
    moved_at: Instant,
}

impl Deadline {
    /// A deadline that starts to run now.
    pub fn new(grace: Duration, bytes_per_second: f64) -> Self {
        Self { began: Instant::now(), grace, bytes_per_second, moved: Arc::default() }
    }

    /// For work that nobody waits for.
    pub fn in_background(timeout: Duration) -> Self {
        Self::new(timeout * BACKGROUND_TIMEOUTS, SLOW_LINK)
    }

    /// The bytes that were moved so far.
    pub fn moved(&self) -> u64 {
        self.moved.load(Ordering::Relaxed)
    }

    /// The time since it began.
    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// How far it has fallen behind its speed.
    pub fn lost(&self) -> Duration {
        self.elapsed().saturating_sub(self.earned(self.moved()))
    }

    /// Starts a transfer.
    pub fn transfer(&self) -> Transfer {
        let now = Instant::now();
        Transfer { deadline: self.clone(), began: now, moved: 0, moved_at: now }
    }

    /// What is left of the grace period for something that began at a time, and has moved bytes.
    fn left(&self, began: Instant, bytes: u64) -> Duration {
        self.grace.saturating_add(self.earned(bytes)).saturating_sub(began.elapsed())
    }

    fn earned(&self, bytes: u64) -> Duration {
        Duration::try_from_secs_f64(bytes as f64 / self.bytes_per_second).unwrap_or_default()
    }
}

impl Transfer {
    /// Counts bytes that were sent or received.
    pub fn advance(&mut self, bytes: u64) {
        if bytes > 0 {
            self.deadline.moved.fetch_add(bytes, Ordering::Relaxed);
            self.moved += bytes;
            self.moved_at = Instant::now();
        }
    }

    /// Counts what the other transfers have moved as its own, for a thread that waits for them all.
    pub fn follow_others(&mut self) -> &Self {
        let moved = self.deadline.moved();
        if std::mem::replace(&mut self.moved, moved) < moved {
            self.moved_at = Instant::now();
        }
        self
    }

    /// How much longer it may be waited for. It must not stall, and it must do its share: one slow
    /// node gains nothing from what the others deliver.
    pub fn time_left(&self) -> Option<Duration> {
        let Self { deadline, began, moved, moved_at } = self;
        let together = deadline.left(deadline.began, deadline.moved());
        let alone = deadline.left(*began, moved.saturating_mul(MAX_TRANSFERS as u64));
        Some(together.min(alone).min(deadline.left(*moved_at, 0))).filter(|left| !left.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(1000);

    /// A transfer that began three grace periods ago, and has just moved some bytes.
    fn late(bytes: u64) -> Transfer {
        let mut transfer = Deadline::new(GRACE, 1.0).transfer();
        transfer.began -= 3 * GRACE;
        transfer.deadline.began = transfer.began;
        transfer.advance(bytes);
        transfer
    }

    #[test]
    fn a_transfer_may_take_long_but_not_trickle() {
        assert!(late(2900).time_left().is_some());
        assert_eq!(late(1999).time_left(), None);
    }

    #[test]
    fn a_transfer_may_not_stall_however_much_it_has_moved() {
        let mut transfer = late(1 << 30);
        transfer.moved_at -= GRACE;
        assert_eq!(transfer.time_left(), None);
    }

    #[test]
    fn a_slow_transfer_gains_nothing_from_a_fast_one() {
        let slow = late(100);
        slow.deadline.transfer().advance(1 << 30);
        assert_eq!(slow.time_left(), None);
    }
}
