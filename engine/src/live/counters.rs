//! The events that a process counts.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

/// Where rows come from, the fastest first. `slot` is the KV cache itself.
pub const TIERS: [&str; 5] = ["slot", "gpu", "ram", "disk", "remote"];

/// The most labels that a kind of counter can ever have.
const LABELS: usize = 32;
const KINDS: usize = 16;

static COUNTS: [AtomicU64; KINDS * LABELS] = [const { AtomicU64::new(0) }; KINDS * LABELS];
/// 0 without a remote tier, 1 if it is down, 2 if it is up.
static REMOTE: AtomicU8 = AtomicU8::new(0);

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
    /// The remote tier has its rows, but computing was faster.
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

/// The counters' values at some time. Most are 0, and are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts(pub(super) BTreeMap<usize, u64>);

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

/// Counts an event, from any thread and under any lock.
pub fn add(counter: Counter, amount: u64) {
    if let Some(number) = counter.number().filter(|_| amount > 0) {
        COUNTS[number].fetch_add(amount, Ordering::Relaxed);
    }
}

/// Says that this process has a remote tier, and whether that is in use or being left alone.
pub fn set_remote_up(is_up: bool) {
    REMOTE.store(1 + u8::from(is_up), Ordering::Relaxed);
}

/// What [`set_remote_up`] was last told.
pub fn remote_is_up() -> Option<bool> {
    REMOTE.load(Ordering::Relaxed).checked_sub(1).map(|state| state == 1)
}
