//! The events that a process counts.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Sub};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use kvkeep_os::Wakeup;

/// Is notified of each change to a counter or a [gauge](crate::gauges).
pub static CHANGES: Wakeup = Wakeup::new();

/// Where rows come from, the fastest first. `slot` is the KV cache itself.
pub const TIERS: [&str; 5] = ["slot", "gpu", "ram", "disk", "remote"];

/// The upper ends of the histogram of restores, in microseconds. One more bucket has no end.
pub const BUCKETS: [u64; 13] = [
    1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    5_000_000, 10_000_000,
];

/// The most labels that a kind of counter can ever have.
const LABELS: usize = 32;
const KINDS: usize = 16;

static COUNTS: [AtomicU64; KINDS * LABELS] = [const { AtomicU64::new(0) }; KINDS * LABELS];

/// Something that only grows. A text is one of [`TIERS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// Whole prompts.
    Requests,
    /// Prompt tokens that were restored at their own positions.
    TokensRestored,
    /// Prompt tokens whose rows were reused from other positions.
    TokensShifted,
    /// Prompt tokens that were computed.
    TokensComputed,
    /// Requests with reused rows, by the slowest tier that gave any.
    Hits(&'static str),
    /// Rows and checkpoints that were restored from a tier.
    RestoredBytes(&'static str),
    /// Blocks and checkpoints that a tier has taken.
    StoredBytes(&'static str),
    /// Requests that had to be computed, wholly or in part.
    Misses(Reason),
    /// The tokens that were computed for those.
    MissedTokens(Reason),
    /// Blocks and checkpoints that a tier dropped to make room.
    Evictions(&'static str),
    /// Blocks and checkpoints that a tier should have got, and did not.
    DroppedWrites(&'static str),
    /// Failures, whether or not they were logged.
    Errors(Fault),
    /// Restores whose time falls into the histogram's bucket of this index.
    Restores(usize),
    /// The time of all restores.
    RestoreMicros,
    /// The time that computing would have taken, less that of restoring.
    SavedMicros,
    /// Cells that defragmentation has moved.
    MovedCells,
}

/// Why a prompt, or its rest, was computed. Files have these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// No stored text goes on from there.
    NewText,
    /// A stored text begins like it, and then goes another way.
    Diverged,
    /// The same tokens are stored under another key.
    OtherSettings,
    /// Its rows were computed before, and are gone.
    Evicted,
    /// The cache was not asked.
    PassedThrough,
    /// The folder or the remote tier may have its rows, but computing was faster.
    ComputingFaster,
    /// Its rows are stored, but no checkpoint that goes with them.
    NoCheckpoint,
    /// Its rows were found, and could not be restored.
    RestoreFailed,
}

/// What has failed. Files have these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A block or checkpoint was not as it had been written.
    Damaged,
    /// A write to the folder or a pool.
    Write,
    /// A call to the remote tier, also by missing its deadline.
    Remote,
    /// A kernel, or the GPU's driver.
    BackEnd,
    /// A panic of ours.
    Internal,
}

/// The counters' values at some time, by their numbers. Most are 0, and are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts(pub BTreeMap<usize, u64>);

impl Counter {
    /// Its number in files and messages, which never changes.
    fn number(self) -> Option<usize> {
        let tier = |name| TIERS.iter().position(|tier| *tier == name);
        let (kind, label) = match self {
            Self::Requests => (0, 0),
            Self::TokensRestored => (1, 0),
            Self::TokensShifted => (2, 0),
            Self::TokensComputed => (3, 0),
            Self::Hits(name) => (4, tier(name)?),
            Self::RestoredBytes(name) => (5, tier(name)?),
            Self::StoredBytes(name) => (6, tier(name)?),
            Self::Misses(reason) => (7, reason as usize),
            Self::MissedTokens(reason) => (8, reason as usize),
            Self::Evictions(name) => (9, tier(name)?),
            Self::DroppedWrites(name) => (10, tier(name)?),
            Self::Errors(fault) => (11, fault as usize),
            Self::Restores(bucket) => (12, bucket.min(LABELS - 1)),
            Self::RestoreMicros => (13, 0),
            Self::SavedMicros => (14, 0),
            Self::MovedCells => (15, 0),
        };
        Some(kind * LABELS + label)
    }
}

impl Reason {
    /// In the order of their numbers.
    pub const ALL: [Self; 8] = [
        Self::NewText,
        Self::Diverged,
        Self::OtherSettings,
        Self::Evicted,
        Self::PassedThrough,
        Self::ComputingFaster,
        Self::NoCheckpoint,
        Self::RestoreFailed,
    ];

    /// Its name in metrics and JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::NewText => "new_text",
            Self::Diverged => "diverged",
            Self::OtherSettings => "other_settings",
            Self::Evicted => "evicted",
            Self::PassedThrough => "passed_through",
            Self::ComputingFaster => "computing_faster",
            Self::NoCheckpoint => "no_checkpoint",
            Self::RestoreFailed => "restore_failed",
        }
    }
}

impl Fault {
    /// Each with its name in metrics.
    pub const ALL: [(Self, &str); 5] = [
        (Self::Damaged, "damaged"),
        (Self::Write, "write"),
        (Self::Remote, "remote"),
        (Self::BackEnd, "back_end"),
        (Self::Internal, "internal"),
    ];
}

impl Counts {
    /// Those of this process.
    pub fn now() -> Self {
        let values = COUNTS.iter().map(|count| count.load(Ordering::Relaxed));
        Self(values.enumerate().filter(|(_, value)| *value > 0).collect())
    }

    /// One counter's value.
    pub fn get(&self, counter: Counter) -> u64 {
        counter.number().and_then(|number| self.0.get(&number)).copied().unwrap_or(0)
    }
}

impl AddAssign<&Self> for Counts {
    fn add_assign(&mut self, more: &Self) {
        for (&number, &value) in more.0.iter().filter(|(number, _)| **number < COUNTS.len()) {
            let sum = self.0.entry(number).or_default();
            *sum = sum.saturating_add(value);
        }
    }
}

impl Sub for &Counts {
    type Output = Counts;

    fn sub(self, earlier: Self) -> Counts {
        let before = |number| earlier.0.get(number).copied().unwrap_or(0);
        let gains =
            self.0.iter().map(|(number, now)| (*number, now.saturating_sub(before(number))));
        Counts(gains.filter(|(_, gain)| *gain > 0).collect())
    }
}

impl FromIterator<(Counter, u64)> for Counts {
    fn from_iter<T: IntoIterator<Item = (Counter, u64)>>(values: T) -> Self {
        Self(values.into_iter().filter_map(|(it, value)| Some((it.number()?, value))).collect())
    }
}

/// Counts an event, from any thread and under any lock.
pub fn add(counter: Counter, amount: u64) {
    if let Some(number) = counter.number().filter(|_| amount > 0) {
        COUNTS[number].fetch_add(amount, Ordering::Relaxed);
        CHANGES.notify();
    }
}

/// Counts the time that a request's rows took to restore.
pub fn count_restore(time: Duration) {
    let micros = time.as_micros() as u64;
    add(Counter::Restores(BUCKETS.partition_point(|end| *end < micros)), 1);
    add(Counter::RestoreMicros, micros);
}
