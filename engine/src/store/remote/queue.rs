//! What waits for the remote writer. Most jobs only name rows that a local tier has, so the work of
//! a long outage fits.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::counters::{self, Counter};
use crate::eviction::Clears;
use crate::parallel::OwnerProcess;
use crate::remote_tier::RemoteTier;
use crate::tier::{Deadline, REMOTE};
use crate::{BlockId, KvCache, Prefix, StateFormat};

/// No job is taken that would make the queue carry more, unless it carries nothing.
const MAX_CARRIED_BYTES: usize = 256 << 20;
/// Beyond either of these the oldest jobs are dropped.
const MAX_TOKENS: usize = 16 << 20;
const MAX_JOBS: usize = 4096;
/// How often the remote writer looks whether the tier is back, and a waiter whether the writes make
/// progress.
const POLL: Duration = Duration::from_millis(20);
/// Nobody waits for the remote writer for longer, or once it moves fewer bytes a second.
const MAX_WAIT: Duration = Duration::from_secs(30);
const WAIT_SPEED: f64 = 8e6;
/// For that speed, each call counts as this many bytes. Small blocks are bound by round trips.
const CALL_BYTES: u64 = 256 << 10;
/// The link is timed for a tenth of the time at most, with pauses between these.
const TIMING_PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];

pub enum Job {
    /// Gives the tier the rows that it lacks, and marks the others as used.
    Rows { prefix: Arc<Prefix>, positions: Range<usize>, layout: Arc<KvCache>, carried: Carried },
    /// The same for the checkpoint behind a prefix.
    Checkpoint { prefix: Prefix, carried: Carried, format: Option<Arc<dyn StateFormat>> },
    /// Drops a checkpoint.
    Remove(BlockId),
    /// Gives the local tiers the rows that they lack, and the latest checkpoint up to this size.
    Prefetch {
        prefix: Prefix,
        layout: Arc<KvCache>,
        checkpoint_bytes: Option<usize>,
        format: Option<Arc<dyn StateFormat>>,
    },
}

/// A job's payload, if no local tier has it.
pub type Carried = Option<Vec<u8>>;

/// A block to time the link with.
#[derive(Clone, Copy)]
pub struct Sample {
    pub id: BlockId,
    /// If it is larger than this, it is not ours.
    pub most_bytes: usize,
}

pub enum Task {
    Job(Arc<Job>),
    Time(Sample),
}

pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    timeout: Duration,
    process: OwnerProcess,
}

struct State {
    /// The first stays here while it is at work.
    jobs: VecDeque<Arc<Job>>,
    sample: Option<Sample>,
    next_timing: Instant,
    /// The deadline of the writer's latest call, and the bytes that its earlier calls moved.
    deadline: Deadline,
    moved: u64,
    /// A wait has timed out, and no job has ended since.
    is_stuck: bool,
    is_closed: bool,
}

impl Job {
    pub fn is_covered_by(&self, clears: &Clears) -> bool {
        let prefix = match self {
            Self::Rows { prefix, .. } => prefix,
            Self::Checkpoint { prefix, .. } | Self::Prefetch { prefix, .. } => prefix,
            Self::Remove(_) => return false,
        };
        clears.cover(prefix.root(), prefix.sent())
    }

    fn carried_bytes(&self) -> usize {
        match self {
            Self::Rows { carried, .. } | Self::Checkpoint { carried, .. } => {
                carried.as_ref().map_or(0, Vec::len)
            }
            Self::Prefetch { .. } | Self::Remove(_) => 0,
        }
    }

    /// A job that carries rows shares its prefix with one that does not.
    fn tokens(&self) -> usize {
        match self {
            Self::Rows { carried: Some(_), .. } | Self::Remove(_) => 0,
            Self::Rows { prefix, .. } => prefix.len(),
            Self::Checkpoint { prefix, .. } | Self::Prefetch { prefix, .. } => prefix.len(),
        }
    }

    fn checkpoint(&self) -> Option<BlockId> {
        let Self::Checkpoint { prefix, .. } = self else { return None };
        Some(prefix.checkpoint_at(prefix.len()))
    }

    /// Whether an earlier job is of no use any more beside this one.
    fn replaces(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (
                Self::Rows { prefix, positions, carried: None, .. },
                Self::Rows { prefix: other, positions: theirs, carried: None, .. },
            ) => {
                positions.start <= theirs.start
                    && theirs.end <= positions.end.min(prefix.shared_len(other))
            }
            (Self::Checkpoint { .. }, Self::Checkpoint { carried: None, .. }) => {
                self.checkpoint() == earlier.checkpoint()
            }
            (Self::Remove(id), _) => Some(*id) == earlier.checkpoint(),
            _ => false,
        }
    }
}

impl Queue {
    pub fn new(timeout: Duration) -> Self {
        let state = State {
            jobs: VecDeque::new(),
            sample: None,
            next_timing: Instant::now(),
            deadline: Deadline::in_background(timeout),
            moved: 0,
            is_stuck: false,
            is_closed: false,
        };
        Self { state: state.into(), changed: Condvar::new(), timeout, process: OwnerProcess::now() }
    }

    pub fn push(&self, job: Job) {
        let state = &mut *self.state.lock();
        state.jobs.retain(|earlier| !job.replaces(earlier));
        state.jobs.push_back(job.into());
        let mut tokens: usize = state.jobs.iter().map(|job| job.tokens()).sum();
        while state.jobs.len() > MAX_JOBS || tokens > MAX_TOKENS {
            tokens -= state.jobs.pop_front().map_or(0, |job| job.tokens());
            counters::add(Counter::DroppedWrites(REMOTE), 1);
        }
        self.changed.notify_all();
    }

    pub fn retain(&self, keep: impl Fn(&Job) -> bool) {
        self.state.lock().jobs.retain(|job| keep(job));
    }

    /// Whether a job carries the rows at these positions of a prefix already.
    pub fn carries(&self, wanted: &Prefix, rows: &Range<usize>) -> bool {
        self.state.lock().jobs.iter().any(|job| {
            matches!(&**job, Job::Rows { prefix, positions, carried: Some(_), .. }
                if positions == rows && prefix.shared_len(wanted) >= rows.end)
        })
    }

    /// Whether a job may carry this many bytes. With a tier, it waits for that.
    pub fn has_room(&self, bytes: usize, tier: Option<&RemoteTier>) -> bool {
        let has_room = |state: &State| {
            let carried: usize = state.jobs.iter().map(|job| job.carried_bytes()).sum();
            carried == 0 || carried + bytes <= MAX_CARRIED_BYTES
        };
        tier.map_or_else(|| has_room(&self.state.lock()), |tier| self.wait(tier, has_room))
    }

    /// Waits until no job is left. False if the writes make no progress.
    pub fn drain(&self, tier: &RemoteTier) -> bool {
        self.wait(tier, |state| state.jobs.is_empty())
    }

    /// Has the link timed soon. A block that is known to be there is the better sample.
    pub fn ask_to_time(&self, sample: Sample, is_there: bool) {
        let mut state = self.state.lock();
        state.sample = state.sample.filter(|_| !is_there).or(Some(sample));
        self.changed.notify_all();
    }

    pub fn close(&self) {
        if !self.process.is_forked() {
            self.state.lock().is_closed = true;
            self.changed.notify_all();
        }
    }

    /// The remote writer's next task, once the tier is there for it. `None` when it is to end.
    pub fn next(&self, tier: &RemoteTier) -> Option<Task> {
        let mut state = self.state.lock();
        while !state.is_closed {
            if tier.is_available() {
                if let Some(sample) = state.sample.filter(|_| state.next_timing <= Instant::now()) {
                    return Some(Task::Time(sample));
                }
                if let Some(job) = state.jobs.front() {
                    return Some(Task::Job(Arc::clone(job)));
                }
            }
            match state.sample.is_some() || !state.jobs.is_empty() {
                true => _ = self.changed.wait_for(&mut state, POLL),
                false => self.changed.wait(&mut state),
            }
        }
        None
    }

    /// The deadline for the remote writer's next call, which waiters can watch.
    pub fn deadline(&self) -> Deadline {
        let mut state = self.state.lock();
        state.moved += state.deadline.moved() + CALL_BYTES;
        state.deadline = Deadline::in_background(self.timeout);
        state.deadline.clone()
    }

    pub fn finish(&self, job: &Arc<Job>) {
        let mut state = self.state.lock();
        if state.jobs.front().is_some_and(|first| Arc::ptr_eq(first, job)) {
            state.jobs.pop_front();
        }
        state.is_stuck = false;
        self.changed.notify_all();
    }

    /// A timing that has failed is tried again.
    pub fn finish_timing(&self, time: Duration, has_worked: bool) {
        let mut state = self.state.lock();
        state.next_timing = Instant::now() + (10 * time).clamp(TIMING_PAUSES[0], TIMING_PAUSES[1]);
        state.sample = state.sample.filter(|_| !has_worked);
    }

    fn wait(&self, tier: &RemoteTier, is_done: impl Fn(&State) -> bool) -> bool {
        let deadline = Deadline::new(self.timeout, WAIT_SPEED);
        // `exit` may be called by a signal handler, on top of a call that holds the lock.
        let Some(mut state) = self.state.try_lock_for(self.timeout) else { return false };
        let moved = |state: &State| state.moved + state.deadline.moved();
        let mut transfer = deadline.transfer();
        let before = moved(&state);
        while !is_done(&state) {
            transfer.advance(moved(&state) - before - deadline.moved());
            state.is_stuck |= transfer.time_left().is_none();
            if state.is_stuck || !tier.is_available() || deadline.elapsed() > MAX_WAIT {
                return false;
            }
            self.changed.wait_for(&mut state, POLL);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Key;

    fn checkpoint(token: i32, carried: Carried) -> Job {
        let mut prefix = Prefix::new(Key([0; 32]));
        prefix.extend(&[token]);
        Job::Checkpoint { prefix, carried, format: None }
    }

    #[test]
    fn what_is_carried_is_bounded_on_entry_and_only_a_flood_of_jobs_pushes_it_out() {
        let queue = Queue::new(Duration::ZERO);
        assert!(queue.has_room(2 * MAX_CARRIED_BYTES, None));
        queue.push(checkpoint(0, Some(vec![0; MAX_CARRIED_BYTES])));
        let id = checkpoint(1, None).checkpoint().unwrap();
        for _ in 1..MAX_JOBS {
            queue.push(Job::Remove(id));
        }
        assert!(!queue.has_room(1, None));
        queue.push(checkpoint(2, None));
        assert!(queue.has_room(1, None));
    }
}
