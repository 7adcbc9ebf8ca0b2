//! The threads that make the folder's file calls for the host's threads.
//!
//! A file call cannot be interrupted, so whoever must not hang has another thread make it, and
//! stops waiting at a [`Deadline`]. The abandoned call runs on, and owns all that it uses. Our own
//! threads make their calls themselves, so the same code serves both.
//!
//! A request asks the folder many times, so all waits share one deadline. Each takes from it what
//! its rows do not save, and it grows back with time.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, Once};

use crate::deadline::{self, Deadline};
use crate::parallel::OwnerProcess;

/// The deadline grows back by one part in this many of the time that passes.
const REFILL_DIVISOR: u32 = 8;
/// With less than this part of it left, the folder is skipped.
const LEAST_DIVISOR: u32 = 4;
/// A wait of this part of it takes nothing, so that a fast disk may be asked without a pause.
const FREE_DIVISOR: u32 = 100;
/// A process that starts waits this many deadlines, which lets a disk spin up.
const START_DEADLINES: u32 = 60;
/// More jobs than this in the background mean that the disk cannot keep up.
const MAX_BACKGROUND_JOBS: usize = 4;
/// How often a waiter looks whether bytes have been read.
const POLL: Duration = Duration::from_millis(20);

/// Threads are started when all others are busy, and end when this is dropped.
pub(crate) struct IoThreads {
    queue: Arc<Queue>,
    deadline: Duration,
    /// When the deadline will have grown back whole.
    whole_at: Mutex<Instant>,
    abandoned: Tally,
    in_background: Tally,
    warning: Once,
    process: OwnerProcess,
}

#[derive(Default)]
struct Queue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    /// The threads that are not running a job.
    idle: usize,
    is_closed: bool,
}

/// Counts jobs that have not ended.
#[derive(Clone, Default)]
struct Tally(Arc<AtomicUsize>);

/// A job that has been handed over.
struct Job<T> {
    state: Mutex<JobState<T>>,
    ended: Condvar,
}

enum JobState<T> {
    Awaited,
    /// Nobody waits for it any more, and this counts it until it ends.
    Left(Tally),
    Ended(thread::Result<T>),
}

impl IoThreads {
    pub fn new(deadline: Duration) -> Self {
        Self {
            queue: Arc::default(),
            deadline,
            whole_at: Instant::now().into(),
            abandoned: Tally::default(),
            in_background: Tally::default(),
            warning: Once::new(),
            process: OwnerProcess::now(),
        }
    }

    /// Runs work that a request needs. `None` if it is late, or the folder is being skipped.
    pub fn call<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        self.transfer(f64::INFINITY, |_| work())
    }

    /// The same for work that extends its deadline by what it reads.
    pub fn transfer<T: Send + 'static>(
        &self,
        bytes_per_second: f64,
        work: impl FnOnce(&Deadline) -> T + Send + 'static,
    ) -> Option<T> {
        let deadline = Deadline::new(self.time_left(), bytes_per_second);
        if self.may_block() {
            return Some(work(&deadline));
        }
        (!self.is_skipped()).then_some(())?;
        let theirs = deadline.clone();
        let result = self.start(move || work(&theirs))?.wait(&deadline, &self.abandoned);
        if result.is_some() {
            self.charge(deadline.lost());
        } else {
            self.charge(self.deadline);
            self.warning.call_once(|| {
                log::warn!(
                    "the cache folder is too slow, so prompts are computed until it answers in \
                     time; --disk-deadline says how long to wait"
                );
            });
        }
        result
    }

    /// Runs work without which a process or a context cannot start to cache. `None` if the disk
    /// seems to hang.
    pub fn call_at_start<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        if self.may_block() {
            return Some(work());
        }
        let deadline = Deadline::new(self.deadline.saturating_mul(START_DEADLINES), f64::INFINITY);
        self.start(work)?.wait(&deadline, &self.abandoned)
    }

    /// Runs work that a request can do without, and that keeps nothing from being read if it is
    /// slow. It is waited for briefly, and left out if the disk is behind.
    pub fn try_call(&self, work: impl FnOnce() + Send + 'static) {
        if self.may_block() {
            return work();
        }
        let spare = self.time_left().saturating_sub(self.deadline / 2);
        let deadline = Deadline::new(spare.min(self.slack()), f64::INFINITY);
        if let Some(job) = self.has_room().then(|| self.start(work)).flatten() {
            job.wait(&deadline, &self.in_background);
            self.charge(deadline.lost());
        }
    }

    /// The same without any wait.
    pub fn try_start(&self, work: impl FnOnce() + Send + 'static) {
        if let Some(job) = self.has_room().then(|| self.start(work)).flatten() {
            job.wait(&Deadline::new(Duration::ZERO, f64::INFINITY), &self.in_background);
        }
    }

    /// Runs work on this thread and on others, `threads` in all, and waits for them without a deadline.
    /// A thread that is woken gets an idle core, where a new one often queues behind its parent.
    pub fn share(&self, threads: usize, work: impl Fn() + Send + Sync + 'static) {
        let work = Arc::new(work);
        let start = |_| {
            let work = Arc::clone(&work);
            self.start(move || work())
        };
        let others = if self.process.is_forked() { 0..0 } else { 1..threads };
        let jobs = Vec::from_iter(others.filter_map(start));
        work();
        for job in jobs {
            job.join();
        }
    }

    /// Drops something that has an open file.
    pub fn close(&self, file: impl Send + 'static) {
        if !self.may_block() {
            self.start(|| drop(file));
        }
    }

    /// Whether some work runs in the background.
    pub fn is_busy(&self) -> bool {
        self.in_background.count() > 0
    }

    /// How long a request may wait for something that it can do without.
    pub fn slack(&self) -> Duration {
        deadline::slack(self.deadline)
    }

    /// A fork has none of the threads, and their locks may be held for good.
    fn may_block(&self) -> bool {
        self.deadline == Duration::MAX || kvkeep_os::is_own_thread() || self.process.is_forked()
    }

    fn is_skipped(&self) -> bool {
        self.abandoned.count() > 0 || self.time_left() < self.deadline / LEAST_DIVISOR
    }

    fn has_room(&self) -> bool {
        !self.process.is_forked()
            && !self.is_skipped()
            && self.in_background.count() < MAX_BACKGROUND_JOBS
    }

    fn time_left(&self) -> Duration {
        let refill = self.whole_at.lock().saturating_duration_since(Instant::now());
        self.deadline.saturating_sub(refill / REFILL_DIVISOR)
    }

    /// Takes a wait from the deadline.
    fn charge(&self, wait: Duration) {
        let now = Instant::now();
        let refill = wait.saturating_sub(self.deadline / FREE_DIVISOR) * REFILL_DIVISOR;
        let mut whole_at = self.whole_at.lock();
        *whole_at = (now.max(*whole_at) + refill).min(now + self.deadline * REFILL_DIVISOR);
    }

    /// `None` if no thread can be started.
    fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Option<Arc<Job<T>>> {
        let job = Arc::new(Job { state: JobState::Awaited.into(), ended: Condvar::new() });
        let theirs = Arc::clone(&job);
        let mut state = self.queue.state.lock();
        if state.idle == state.jobs.len() {
            let queue = Arc::clone(&self.queue);
            kvkeep_os::spawn("kvkeep-io", move || queue.serve()).ok()?;
            state.idle += 1;
        }
        state.jobs.push_back(Box::new(move || theirs.run(work)));
        drop(state);
        self.queue.changed.notify_one();
        Some(job)
    }
}

impl Drop for IoThreads {
    fn drop(&mut self) {
        if !self.process.is_forked() {
            self.queue.state.lock().is_closed = true;
            self.queue.changed.notify_all();
        }
    }
}

impl Queue {
    /// The body of each thread.
    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                state.idle -= 1;
                parking_lot::MutexGuard::unlocked(&mut state, job);
                state.idle += 1;
            } else if state.is_closed {
                return;
            } else {
                self.changed.wait(&mut state);
            }
        }
    }
}

impl Tally {
    fn count(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl<T> Job<T> {
    fn run(&self, work: impl FnOnce() -> T) {
        let result = panic::catch_unwind(AssertUnwindSafe(work));
        let mut state = self.state.lock();
        match &*state {
            JobState::Left(tally) => _ = tally.0.fetch_sub(1, Ordering::Relaxed),
            _ => *state = JobState::Ended(result),
        }
        drop(state);
        self.ended.notify_one();
    }

    /// Waits for its end, and passes its panic on.
    fn join(&self) {
        let mut state = self.state.lock();
        self.ended.wait_while(&mut state, |state| matches!(state, JobState::Awaited));
        if let JobState::Ended(Err(panic)) = std::mem::replace(&mut *state, JobState::Awaited) {
            panic::resume_unwind(panic);
        }
    }

    /// Its result, or its panic. If the deadline comes first, `tally` counts it until it ends.
    fn wait(&self, deadline: &Deadline, tally: &Tally) -> Option<T> {
        let mut transfer = deadline.transfer();
        let mut state = self.state.lock();
        while matches!(*state, JobState::Awaited)
            && let Some(time) = transfer.follow_others().time_left()
        {
            self.ended.wait_for(&mut state, time.min(POLL));
        }
        match std::mem::replace(&mut *state, JobState::Left(tally.clone())) {
            JobState::Ended(result) => Some(result.unwrap_or_else(|it| panic::resume_unwind(it))),
            _ => {
                tally.0.fetch_add(1, Ordering::Relaxed);
                None
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const DEADLINE: Duration = Duration::from_millis(200);

    /// Work that hangs until the sender is dropped.
    fn hanging() -> (mpsc::Sender<()>, impl FnOnce() + Send) {
        let (sender, receiver) = mpsc::channel();
        (sender, move || _ = receiver.recv())
    }

    #[test]
    fn the_folder_is_skipped_until_an_abandoned_call_has_returned() {
        let io = IoThreads::new(DEADLINE);
        let (release, work) = hanging();
        assert_eq!(io.call(work), None);
        *io.whole_at.lock() = Instant::now();
        assert_eq!(io.call(|| unreachable!()), None::<()>);
        drop(release);
        while io.call(|| ()).is_none() {
            thread::sleep(POLL);
        }
    }

    #[test]
    fn calls_that_are_each_in_time_share_one_deadline() {
        let io = IoThreads::new(DEADLINE);
        let answered = (0..20).filter_map(|_| io.call(|| thread::sleep(DEADLINE / 4)));
        assert!(answered.count() <= 5);
    }

    #[test]
    fn what_is_read_extends_the_deadline_unless_it_comes_too_slowly() {
        let read = |bytes_per_second| {
            IoThreads::new(4 * DEADLINE).transfer(bytes_per_second, |deadline| {
                for _ in 0..60 {
                    deadline.transfer().advance(1000);
                    thread::sleep(DEADLINE / 10);
                }
            })
        };
        assert_eq!([1e3, 1e9].map(read), [Some(()), None]);
    }

    #[test]
    fn background_work_that_hangs_is_bounded_and_keeps_no_call_from_being_made() {
        let io = IoThreads::new(100 * DEADLINE);
        let releases = [(); 2 * MAX_BACKGROUND_JOBS].map(|()| {
            let (release, work) = hanging();
            io.try_start(work);
            release
        });
        let running = releases.iter().filter(|release| release.send(()).is_ok());
        assert_eq!((io.call(|| 1), running.count()), (Some(1), MAX_BACKGROUND_JOBS));
    }
}
