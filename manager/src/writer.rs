//! The thread that saves a context's rows, straight from their cells, while inference goes on.
//! It also maintains the pools.

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvkeep_engine::config::StoreType;
use kvkeep_engine::folder::Counters;
use kvkeep_engine::{Checkpoint, Cursor, KvCache, PayloadMut, Prefix, staged};
use parking_lot::RwLockWriteGuard;

use crate::batch::SeqId;
use crate::cache::{Cache, Prefetch, Shared, Spill, State};
use crate::checkpoint_queue::{PendingWrite, lies_on};
use crate::draft;
use crate::host::HOST_LOCK;
use crate::sequence::{IDLE, Sequence};

/// How much of one sequence is saved before the others get their turn.
const TURN_BYTES: usize = 128 << 20;
/// The writer counts as stuck when it makes no step for this long.
pub const STUCK: Duration = Duration::from_secs(5);
/// It tells nobody when it has finished a job.
const POLL: Duration = Duration::from_micros(500);
/// A sequence that has grown within this time may still be generating.
const SLOW_TOKEN: Duration = Duration::from_secs(1);
/// The folder's pace is noted again once it is off by this share.
const PACE_TOLERANCE: f64 = 0.2;

enum Job {
    Count(Counters),
    /// Memory of this size for the next checkpoint, whose page faults the host need not wait for.
    Buffer(usize),
    Spill(Arc<Spill>),
    Save(SaveJob),
    Checkpoint(PendingWrite),
    Prefetch(Prefetch),
    /// A sequence has stopped, and needs a checkpoint there.
    IdleCheckpoint(SeqId),
    /// A prompt was abandoned half-way, so nobody else is going to wait for the device. Or a draft
    /// head has stopped, so nobody else is going to copy its rows out.
    Synchronize,
}

/// The body of the thread. It returns once the cache is closed, or a back end is off.
pub fn run(shared: &Shared) {
    let Shared { store, layout, .. } = shared;
    store.fit_budget(&layout.rows);
    let mut staging = Vec::new();
    let mut maintain_at = Some(Instant::now());
    let mut cache = shared.lock();
    while !layout.rows.is_off() {
        if step(&mut cache, &mut staging) {
            maintain_at = Some(Instant::now());
        } else if cache.is_closed {
            // The process may be about to exit, which is no time to call the driver.
            return;
        } else if maintain_at.is_some_and(|time| time <= Instant::now()) {
            maintain_at = cache.unlocked(|| store.maintain(Instant::now()));
        } else {
            // While tokens are generated we look by ourselves, which spares each of them a wake-up.
            let is_watched =
                |it: &Sequence| it.has_anything_unsaved() || wants_checkpoint(shared, it);
            cache.writer.is_asleep = !cache.sequences.values().any(is_watched);
            // Nobody tells us of a process that starts, and needs the checkpoints that wait.
            let must_look = !cache.writer.is_asleep || !cache.checkpoints.is_empty();
            let look_at = must_look.then(|| Instant::now() + IDLE / 2);
            let until = look_at.into_iter().chain(maintain_at).min();
            cache.wait(&shared.writer_signal, until);
            cache.writer.is_asleep = false;
        }
    }
    drop(cache);
    // The host turns the cache off at its next decode, which may be long in coming.
    store.leave_gpus();
}

/// Does the most urgent job. False if there is none.
pub fn step(cache: &mut Cache<'_>, staging: &mut Vec<u8>) -> bool {
    let store = cache.store;
    let may_delay =
        cache.checkpoints.is_empty() || cache.unlocked(|| store.may_delay_checkpoints());
    let job = if cache.is_closed { None } else { next_job(cache, may_delay) };
    let Some(job) = job else {
        if mem::take(&mut cache.writer.is_finishing) {
            cache.close();
        }
        return false;
    };
    let shared = cache.shared;
    cache.unlocked(|| work(shared, job, staging));
    cache.writer.steps += 1;
    true
}

/// Waits until a condition holds. False if the writer is stuck or has ended, or at the deadline.
pub fn wait_until(
    cache: &mut Cache<'_>,
    deadline: Option<Instant>,
    is_done: impl Fn(&State) -> bool,
) -> bool {
    cache.wake_writer();
    let mut steps = cache.writer.steps;
    let mut since = Instant::now();
    while !is_done(cache) {
        let now = Instant::now();
        if mem::replace(&mut steps, cache.writer.steps) != steps {
            since = now;
        }
        if cache.is_closed || now > since + STUCK || deadline.is_some_and(|deadline| now > deadline)
        {
            return false;
        }
        if cache.writer.has_thread {
            cache.wait(&cache.shared.writer_signal, Some(now + POLL));
        } else if !step(cache, &mut Vec::new()) {
            return is_done(cache);
        }
    }
    true
}

/// Waits until all that may be saved by now has been. The caller must not hold the host lock.
pub fn flush(cache: &mut Cache<'_>) -> bool {
    end_prompts(cache);
    cache.writer.flushes += 1;
    let is_done = wait_until(cache, None, |state| {
        (state.writer.is_asleep || !state.writer.has_thread)
            && state.spills.is_empty()
            && state.prefetches.is_empty()
            && state.stats.counters == Counters::default()
            && state.checkpoints.is_empty()
            && !state.sequences.values().any(Sequence::has_anything_unsaved)
    });
    cache.writer.flushes -= 1;
    if is_done {
        // A remote store that fails is no error of the caller's.
        let store = cache.store;
        cache.unlocked(|| store.flush_remote());
    }
    is_done
}

/// Saves all that is left, and closes the cache. The caller must not hold the host lock.
pub fn finish(shared: &Shared) {
    // `exit` may be called by a signal handler, on top of a hook that holds the lock.
    let Some(mut cache) = shared.try_lock_for(STUCK) else { return };
    end_prompts(&mut cache);
    cache.writer.is_finishing = true;
    if !wait_until(&mut cache, None, |state| state.is_closed) {
        log::warn!("writing to the cache is stuck, so the last rows are not kept");
    }
    cache.close();
    drop(cache);
    shared.store.flush_remote();
}

fn end_prompts(cache: &mut Cache<'_>) {
    for seq in Vec::from_iter(cache.stats.hits.keys().copied()) {
        cache.end_prompt(seq);
    }
}

fn next_job(cache: &mut Cache<'_>, may_delay: bool) -> Option<Job> {
    let Cache { shared, host, store, layout, .. } = *cache;
    if cache.stats.counters != Counters::default() {
        return Some(Job::Count(mem::take(&mut cache.stats.counters)));
    }
    // Spills come first, as they may be the parents of live rows.
    if let Some(spill) = cache.spills.front() {
        return Some(Job::Spill(Arc::clone(spill)));
    }
    let now = host.now();
    let is_finishing = cache.writer.is_finishing;
    let is_done = |sequence: &Sequence| is_finishing || sequence.is_idle(now);
    let due = |(seq, it): (&SeqId, &Sequence)| {
        it.due(store.block_size(), is_done(it)).map(|end| (end - it.saved, end, *seq))
    };
    // The least work first, so that a short reply does not wait behind a long prompt.
    if let Some((_, end, seq)) = cache.sequences.iter().filter_map(due).min() {
        let sequence = cache.sequence(seq);
        let turn = sequence.saved + layout.rows.rows_within(TURN_BYTES);
        let prefix =
            sequence.transcript.prefix_to(end.min(turn.next_multiple_of(store.block_size())));
        // A prompt offers all its rows, which refills a tier that has dropped some. Generation does
        // not: two sequences that do not fit a tier together would rewrite it for every block.
        let from = if sequence.saved < sequence.activity.prompt_end { 0 } else { sequence.saved };
        return Some(Job::Save(SaveJob { seq, prefix, from, lossy: sequence.lossy }));
    }
    // A checkpoint is of no use before its rows.
    let is_hurried = is_finishing || cache.writer.flushes > 0 || !may_delay;
    if let Some(write) = next_checkpoint(cache, now, is_hurried) {
        return Some(Job::Checkpoint(write));
    }
    if let Some(bytes) = cache.checkpoints.wanted_buffer().filter(|_| !is_finishing) {
        return Some(Job::Buffer(bytes));
    }
    if let Some(prefetch) = cache.prefetches.pop_front() {
        return Some(Job::Prefetch(prefetch));
    }
    let stopped =
        cache.those(|_, it| wants_checkpoint(shared, it) && (is_finishing || it.has_stopped(now)));
    let is_abandoned = cache.sequences.values().any(|it| it.has_anything_unsaved() && is_done(it));
    stopped
        .first()
        .map(|seq| Job::IdleCheckpoint(*seq))
        .or(is_abandoned.then_some(Job::Synchronize))
}

fn next_checkpoint(state: &mut State, now: Instant, is_hurried: bool) -> Option<PendingWrite> {
    let State { sequences, checkpoints, .. } = state;
    // A long prompt or reply is no pause, although it takes no checkpoint.
    if checkpoints.has_paused(now) {
        let is_active = |it: &&Sequence| it.is_busy || !it.activity.is_idle(now, SLOW_TOKEN);
        for sequence in sequences.values().filter(is_active) {
            checkpoints.postpone(sequence.prefix(), now);
        }
    }
    checkpoints.take(now, is_hurried)
}

fn wants_checkpoint(shared: &Shared, sequence: &Sequence) -> bool {
    shared.layout.state.is_some() && sequence.wants_idle_checkpoint()
}

fn work(shared: &Shared, job: Job, staging: &mut Vec<u8>) {
    let Shared { store, layout, .. } = shared;
    let rows = &layout.rows;
    match job {
        Job::Count(counters) => {
            store.count(counters);
            note_pace(shared);
        }
        Job::Buffer(bytes) => {
            let mut buffer = Vec::new();
            staged(&mut buffer, bytes);
            shared.lock().checkpoints.recycle(buffer);
        }
        Job::Spill(spill) => {
            let Spill { prefix, start, payload, draft } = &*spill;
            let (store, rows) = draft.as_ref().map_or((store, rows), |it| (&it.store, &it.rows));
            store.save(prefix, *start..prefix.len(), rows, staging, |positions, to| {
                shared.lock().writer.steps += 1;
                rows.slice(payload, positions.start - start..positions.end - start, to);
                true
            });
            shared.lock().spills.pop_front();
            // Rows before the spill that were restored may not have reached the pools yet.
            store.refresh(prefix, rows, staging, || has_time(shared));
        }
        Job::Save(job) => job.run(shared, staging),
        Job::Prefetch(Prefetch { prefix, is_restored }) => {
            store.refresh(&prefix, rows, staging, || has_time(shared));
            if !is_restored {
                store.prefetch_remote(&prefix, rows, layout.state.is_some());
                store.read_ahead(&prefix, layout.state.is_some(), staging, || has_time(shared));
            }
        }
        Job::Checkpoint(write) => {
            let is_finite = shared.lock().is_finite(&write.checkpoint);
            if is_finite && !has_lost_rows(shared, &write.checkpoint) {
                store.save_checkpoint(&write.checkpoint);
                for id in &write.supersedes {
                    store.remove_checkpoint(*id);
                }
            }
            shared.lock().checkpoints.written(write);
        }
        Job::IdleCheckpoint(seq) => {
            // A long decode of another sequence must not keep us from other work.
            let host_lock = HOST_LOCK.try_write_for(IDLE / 2);
            let mut cache = shared.lock();
            let is_finishing = cache.writer.is_finishing;
            if host_lock.is_none() {
                // `exit` may have been called on top of a hook, which then never ends.
                cache.sequence(seq).state.has_grown &= !is_finishing;
            } else if !cache.is_closed
                && (is_finishing || cache.sequence(seq).has_stopped(shared.host.now()))
            {
                cache.checkpoint_idle(seq);
            }
        }
        Job::Synchronize => {
            // The host may be inside a decode, waiting for a spill to be written.
            let is_finishing = shared.lock().writer.is_finishing;
            let host_lock = if is_finishing {
                Some(HOST_LOCK.write())
            } else {
                HOST_LOCK.try_write_for(IDLE / 2)
            };
            let mut cache = shared.lock();
            if host_lock.is_some() && !cache.is_closed {
                cache.synchronize();
                draft::rows::spill_all(&mut cache);
            }
        }
    }
}

/// Whether the rows before a checkpoint were evicted while it waited, which makes it useless.
fn has_lost_rows(shared: &Shared, checkpoint: &Checkpoint) -> bool {
    let prefix = checkpoint.prefix();
    let cache = shared.lock();
    // Those may have yet to be saved.
    let is_in_memory = !cache.spills.is_empty()
        || cache.sequences.values().any(|it| lies_on(checkpoint, it.prefix()));
    drop(cache);
    !is_in_memory
        && shared.store.may_delay_checkpoints()
        && shared.store.look_up(prefix, 0, &mut Cursor::default()).positions.end < prefix.len()
}

/// Counts a step, and says whether copies between tiers are still of any use.
fn has_time(shared: &Shared) -> bool {
    let mut cache = shared.lock();
    cache.writer.steps += 1;
    !cache.writer.is_finishing && !cache.is_closed
}

/// Tells later processes how long a token takes.
fn note_pace(shared: &Shared) {
    let Some(pace) = shared.store.prefill_pace() else { return };
    let noted = shared.lock().stats.noted_pace;
    if noted.is_none_or(|noted| noted.abs_diff(pace) > pace.mul_f64(PACE_TOLERANCE)) {
        shared.lock().stats.noted_pace = Some(pace);
        shared.store.folder().note_pace(shared.options.root, pace);
    }
}

/// A sequence's rows, from one on to the end of a prefix.
struct SaveJob {
    seq: SeqId,
    prefix: Prefix,
    from: usize,
    /// See [`Sequence::lossy`].
    lossy: usize,
}

impl SaveJob {
    /// Gives each tier the rows that it lacks, as far as they are still in their cells.
    fn run(&self, shared: &Shared, staging: &mut Vec<u8>) {
        if self.from < self.lossy {
            self.save_lossy(shared, staging);
        }
        let offered = self.from.max(self.lossy)..self.prefix.len();
        let gather = |rows, planes: &KvCache, to: PayloadMut| self.gather(shared, rows, planes, to);
        shared.store.save_live(&self.prefix, offered, &shared.layout.rows, staging, gather);
        let mut cache = shared.lock();
        let sequence = cache.sequence(self.seq);
        let offered = sequence.prefix().shared_len(&self.prefix);
        // If a bad row has turned up, the good ones of its block are yet to be offered.
        if sequence.bad_row.is_none_or(|row| row >= offered) {
            sequence.saved = sequence.saved.max(offered);
        }
    }

    /// Rows that were dequantized go from tier to tier as they are stored. Where no slower tier
    /// has them any more, their q8_0 is recovered from the cells.
    fn save_lossy(&self, shared: &Shared, staging: &mut Vec<u8>) {
        let stored = &shared.layout.rows;
        let native = stored.stored_as(StoreType::Native);
        let mut prefix = self.prefix.clone();
        prefix.truncate(self.lossy);
        shared.store.promote(&prefix, stored, staging, || has_time(shared));
        shared.store.save(&prefix, self.from..prefix.len(), stored, staging, |rows, recovered| {
            let mut buffer = Vec::new();
            staged(&mut buffer, native.shape(rows.len()).bytes()).is_some_and(|values| {
                let is_copied = self.gather(shared, rows, &native, (&mut *values).into());
                is_copied.then(|| stored.recover(values, recovered)).is_some()
            })
        });
    }

    /// False if the rows cannot be had, or cannot be trusted.
    fn gather(
        &self,
        shared: &Shared,
        rows: Range<usize>,
        planes: &KvCache,
        to: PayloadMut,
    ) -> bool {
        let host_lock = shared.layout.copies_need_host.then(|| self.wait_for_host(shared));
        if matches!(host_lock, Some(None)) {
            return false;
        }
        let mut cache = shared.lock();
        cache.writer.steps += 1;
        let sequence = cache.sequence(self.seq);
        let is_there = rows.end <= sequence.computed.min(sequence.readable_rows_of(&self.prefix));
        // The same tokens may have been removed and restored since the job began.
        let would_requantize = planes.is_lossy() && rows.start < sequence.lossy;
        if !is_there || would_requantize || cache.is_closed || shared.host.has_changed_weights() {
            return false;
        }
        if planes.token_bytes() == 0 {
            return true;
        }
        let cells = cache.sequence(self.seq).cells[rows.clone()].to_vec();
        let gathered = cache.reading_cells(self.seq, rows.end, || planes.gather_finite(&cells, to));
        cache.is_gathered(self.seq, &self.prefix, rows, gathered)
    }

    /// `None` once the rows need the host lock no more: before a long decode the host spills them,
    /// and spills must not wait behind us.
    fn wait_for_host(&self, shared: &Shared) -> Option<RwLockWriteGuard<'static, ()>> {
        loop {
            if let Some(host_lock) = HOST_LOCK.try_write_for(IDLE / 2) {
                return Some(host_lock);
            }
            let mut cache = shared.lock();
            if cache.is_closed || cache.sequence(self.seq).saved >= self.prefix.len() {
                return None;
            }
        }
    }
}
