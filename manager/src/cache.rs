//! All that the host's thread shares with our threads, under one lock, and the steps that rescue rows
//! and state before they are lost.
//!
//! Whoever also needs the host lock takes that first. Our threads touch the context only under this
//! lock, or under the one for cells, which they take under this. They do so only while the cache is open.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvkeep_engine::counters::{self, Counter};
use kvkeep_engine::kernels::KernelError;
use kvkeep_engine::tier::Tier;
use kvkeep_engine::{Buffer, Checkpoint, Key, Prefix, Role, Store};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::batch::{Position, SeqId};
use crate::checkpoint_queue::{CheckpointQueue, PendingWrite};
use crate::checkpoints::messages::Chat;
use crate::draft::{self, Draft, DraftPart};
use crate::host::Host;
use crate::layout::{MemoryLayout, Options};
use crate::leases::Leases;
use crate::sequence::{Sequence, StateSync, Transcript};
use crate::stats::Stats;

/// The most memory that spills take. Beyond it rows are lost, so that inference need not wait for a write.
const MAX_SPILL_BYTES: usize = 512 << 20;
/// A longer spill is cut into pieces of about this size, which a pool finds holes for.
const SPILL_PIECE_BYTES: usize = 16 << 20;

pub struct Shared {
    pub host: Arc<dyn Host>,
    pub layout: Arc<MemoryLayout>,
    pub options: Options,
    pub store: Store,
    state: Mutex<State>,
    /// The writer holds it while it reads cells, so that it can let go of the state meanwhile.
    cells: Mutex<()>,
    /// Tells the writer that there is work, and the host that the writer has ended.
    pub writer_signal: Condvar,
    /// Tells the leases' thread that they have changed, and the host that it has written them.
    pub lease_signal: Condvar,
}

pub struct State {
    first_root: Key,
    pub sequences: BTreeMap<SeqId, Sequence>,
    /// Whether the next decode begins with a context shift.
    pub is_shift_pending: bool,
    /// Whether it begins with a copy between streams.
    pub is_copy_pending: bool,
    /// Whether the cells are worth another look for a defragmentation.
    pub may_have_new_holes: bool,
    /// The oldest first. One stays here until it is written, so that lookups see it throughout.
    pub spills: VecDeque<Arc<Spill>>,
    pub checkpoints: CheckpointQueue,
    /// The oldest first.
    pub prefetches: VecDeque<Prefetch>,
    pub leases: Leases,
    pub draft: Option<Arc<Draft>>,
    pub stats: Stats,
    pub writer: WriterState,
    /// Once this is set, the context may be gone.
    pub is_closed: bool,
    has_met_bad_values: bool,
}

/// Rows that were copied out because their cells were needed before the writer got to them.
pub struct Spill {
    /// It ends where the rows do.
    pub prefix: Prefix,
    pub start: usize,
    pub payload: Buffer,
    /// The part of a draft head that they are of, unless they are the context's own.
    pub draft: Option<Arc<DraftPart>>,
}

/// Rows for the writer to bring closer, and to mark as used.
pub struct Prefetch {
    pub prefix: Prefix,
    /// Whether they have just been restored, so that reading their files would gain nothing.
    pub is_restored: bool,
}

#[derive(Default)]
pub struct WriterState {
    /// If not, its jobs run when somebody waits for them.
    pub has_thread: bool,
    /// Whether it sleeps until it is woken.
    pub is_asleep: bool,
    /// Counts its steps, so that whoever waits can tell slow from stuck.
    pub steps: u64,
    /// The step at which a prompt last waited for it in vain.
    pub stuck_at: Option<u64>,
    /// The sequence that it has last read cells of, and the row behind those.
    pub reading: Option<(SeqId, usize)>,
    /// How many callers wait for all checkpoints to be written.
    pub flushes: usize,
    /// Whether it is to save all that is left, and then close the cache.
    pub is_finishing: bool,
}

impl Shared {
    pub fn new(
        host: Arc<dyn Host>,
        layout: Arc<MemoryLayout>,
        options: Options,
        store: Store,
    ) -> Self {
        let state = Mutex::new(State {
            first_root: options.first_root(),
            sequences: BTreeMap::new(),
            is_shift_pending: false,
            is_copy_pending: false,
            may_have_new_holes: true,
            spills: VecDeque::new(),
            checkpoints: CheckpointQueue::new(
                layout.state.as_ref().map_or(0, |state| state.bytes),
                store.folder().budget(),
            ),
            prefetches: VecDeque::new(),
            leases: Leases::default(),
            draft: None,
            stats: Stats::new(store.folder().pace(options.root)),
            writer: WriterState::default(),
            is_closed: false,
            has_met_bad_values: false,
        });
        let [writer_signal, lease_signal] = Default::default();
        Self {
            host,
            layout,
            options,
            store,
            state,
            cells: Mutex::new(()),
            writer_signal,
            lease_signal,
        }
    }

    pub fn lock(&self) -> Cache<'_> {
        self.locked(self.state.lock())
    }

    pub fn try_lock_for(&self, time: Duration) -> Option<Cache<'_>> {
        self.state.try_lock_for(time).map(|state| self.locked(state))
    }

    fn locked<'a>(&'a self, state: MutexGuard<'a, State>) -> Cache<'a> {
        let Self { host, layout, options, store, .. } = self;
        Cache { shared: self, host: &**host, layout, options, store, state }
    }
}

impl State {
    pub fn sequence(&mut self, seq: SeqId) -> &mut Sequence {
        self.sequences.entry(seq).or_insert_with(|| Sequence::empty(self.first_root))
    }

    /// The sequences that a test holds for.
    pub fn those(&self, test: impl Fn(SeqId, &Sequence) -> bool) -> Vec<SeqId> {
        self.sequences.iter().filter(|(seq, it)| test(**seq, it)).map(|(seq, _)| *seq).collect()
    }

    /// Whether the next decode begins with a shift, or with a copy between streams.
    pub fn has_pending_update(&self) -> bool {
        self.is_shift_pending || self.is_copy_pending
    }

    /// How many more bytes may be spilled.
    pub fn spill_room(&self) -> usize {
        let bytes = |spill: &Arc<Spill>| spill.payload.len() + size_of_val(spill.prefix.tokens());
        MAX_SPILL_BYTES.saturating_sub(self.spills.iter().map(bytes).sum())
    }

    /// Says once that the model has computed a value that is not finite, at or before a token.
    fn warn_of_bad_values(&mut self, place: &str, token: usize) {
        if !mem::replace(&mut self.has_met_bad_values, true) {
            log::warn!(
                "the model has computed values that are not finite {place} token {token} of a \
                 prompt; no prompt is kept past such a token"
            );
        }
    }
}

/// The locked state, with all that does not change.
pub struct Cache<'a> {
    pub shared: &'a Shared,
    pub host: &'a (dyn Host + 'static),
    pub layout: &'a MemoryLayout,
    pub options: &'a Options,
    pub store: &'a Store,
    state: MutexGuard<'a, State>,
}

impl Deref for Cache<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Cache<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Cache<'_> {
    /// Runs slow work without the lock. Our threads save rows meanwhile, but change no sequence's rows.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        MutexGuard::unlocked(&mut self.state, work)
    }

    /// Has the writer read a sequence's cells below a row, without the lock.
    pub fn reading_cells<T>(&mut self, seq: SeqId, end: usize, read: impl FnOnce() -> T) -> T {
        self.writer.reading = Some((seq, end));
        let cells = self.shared.cells.lock();
        self.unlocked(|| {
            let _cells = cells;
            read()
        })
    }

    /// To be called before cells are freed or changed. It takes as long as one block's copy at most,
    /// and holds until the lock is let go.
    pub fn wait_until_no_cell_is_read(&self) {
        drop(self.shared.cells.lock());
    }

    /// Waits for a signal, or until a time.
    pub fn wait(&mut self, signal: &Condvar, until: Option<Instant>) {
        match until {
            Some(time) => _ = signal.wait_until(&mut self.state, time),
            None => signal.wait(&mut self.state),
        }
    }

    pub fn wake_writer(&self) {
        self.shared.writer_signal.notify_all();
    }

    /// Ends all access to the context at once.
    pub fn close(&mut self) {
        self.wait_until_no_cell_is_read();
        self.is_closed = true;
        self.leases.held.clear();
        self.wake_writer();
        self.shared.lease_signal.notify_all();
    }

    /// Waits for all that was decoded. The caller holds the host lock.
    pub fn synchronize(&mut self) {
        self.host.synchronize();
        self.count_all_as_computed();
    }

    pub fn count_all_as_computed(&mut self) {
        for sequence in self.sequences.values_mut() {
            sequence.computed = sequence.len();
        }
    }

    pub fn end_prompt(&mut self, seq: SeqId) {
        let tokens = self.sequence(seq).len();
        if self.state.stats.end_prompt(seq, tokens, self.layout.rows.token_bytes()) {
            self.wake_writer();
        }
    }

    /// A sequence's rows stop being known from a position on. What is worth keeping is saved first.
    pub fn cut(&mut self, seq: SeqId, from: Position) {
        let sequence = self.sequence(seq);
        let len = sequence.transcript.rows_before(from);
        if len < sequence.len() {
            if !sequence.activity.is_draft_cut(sequence.len(), len) {
                let is_left = sequence.activity.is_left_at(len);
                self.spill(seq);
                if is_left {
                    self.checkpoint_idle(seq);
                }
            }
            self.end_prompt(seq);
            self.may_have_new_holes = true;
        }
        if self.writer.reading.is_some_and(|(read, end)| read == seq && end > len) {
            self.wait_until_no_cell_is_read();
        }
        self.sequence(seq).truncate(from);
    }

    /// The same from a row on, and for those before it that have its position.
    pub fn cut_to(&mut self, seq: SeqId, len: usize) {
        let from = self.sequence(seq).metadata().position_of(len);
        self.cut(seq, from);
    }

    /// Copies out as many of a sequence's unsaved rows as there is room for.
    pub fn spill(&mut self, seq: SeqId) {
        draft::rows::spill(self, seq);
        let rows = &self.layout.rows;
        if self.is_closed || rows.is_off() || !self.sequence(seq).has_unsaved_rows() {
            return;
        }
        self.synchronize();
        while self.spill_piece(seq).is_some() {}
        let is_dropped = self.sequence(seq).has_unsaved_rows();
        counters::add(Counter::DroppedWrites("slot"), is_dropped.into());
    }

    /// `None` if no further rows can be spilled.
    fn spill_piece(&mut self, seq: SeqId) -> Option<()> {
        let Self { host, store, layout: MemoryLayout { rows, .. }, .. } = *self;
        let room = self.spill_room() / rows.token_bytes().max(1);
        let sequence = self.sequence(seq);
        let start = sequence.saved;
        let piece = start + rows.rows_within(SPILL_PIECE_BYTES);
        let end = sequence.released().min(start + room);
        let end = end.min(piece.next_multiple_of(store.block_size()));
        (start < end && !host.has_changed_weights()).then_some(())?;

        let mut payload = store.buffer(rows.shape(end - start).bytes())?;
        let gathered = match rows.token_bytes() {
            0 => Ok(end - start),
            _ => rows.gather_finite(&sequence.cells[start..end], payload.payload_mut()),
        };
        let prefix = sequence.transcript.prefix_to(end);
        if !self.is_gathered(seq, &prefix, start..end, gathered) {
            // The rows before a bad one are good.
            return (self.sequence(seq).released() < end).then_some(());
        }
        self.sequence(seq).saved = end;
        self.spills.push_back(Arc::new(Spill { prefix, start, payload, draft: None }));
        self.wake_writer();
        Some(())
    }

    /// Whether a gather has brought all these rows of a prefix from a sequence's cells.
    pub fn is_gathered(
        &mut self,
        seq: SeqId,
        prefix: &Prefix,
        rows: Range<usize>,
        gathered: Result<usize, KernelError>,
    ) -> bool {
        match gathered {
            Ok(finite) if finite == rows.len() => return true,
            Ok(finite) => {
                let bad_row = rows.start + finite;
                let sequence = self.sequence(seq);
                if sequence.prefix().shared_len(prefix) > bad_row {
                    sequence.bad_row = Some(sequence.bad_row.map_or(bad_row, |it| it.min(bad_row)));
                }
                self.checkpoints.retain(|it| it.prefix().shared_len(prefix) <= bad_row);
                self.warn_of_bad_values("at", bad_row);
            }
            Err(error) => {
                self.layout.rows.warn("cannot copy rows out, so they are not kept", &error)
            }
        }
        false
    }

    /// Whether all that a sequence holds, its unpaged state included, is that of its transcript.
    /// The caller holds the host lock.
    pub fn is_exact(&mut self, seq: SeqId) -> bool {
        let sequence = self.sequence(seq);
        let len = sequence.len();
        let end = sequence.end();
        let is_in_sync = sequence.state.sync == StateSync::Exact;
        self.host.ends_at(seq, end) && (len == 0 || is_in_sync && self.has_window_at(seq, len))
    }

    /// A copy of a sequence's transcript, if [`Self::is_exact`] holds.
    pub fn exact_transcript(&mut self, seq: SeqId) -> Option<Transcript> {
        self.is_exact(seq).then(|| self.sequence(seq).transcript.clone())
    }

    /// Whether a sequence has all rows of the window that a token behind `len` others sees.
    pub fn has_window_at(&self, seq: SeqId, len: usize) -> bool {
        let window = self.layout.state.as_ref().and_then(|state| state.visible_window());
        window.is_none_or(|window| {
            let first = usize::try_from(self.host.first_position(seq).0);
            first.is_ok_and(|first| first <= window.first_seen_by(len))
        })
    }

    /// A shift or a copy between streams that is pending would go over a window that is loaded now.
    pub fn may_load_state(&self) -> bool {
        !self.layout.has_cells_in_state()
            || !self.sequences.values().any(|sequence| sequence.is_moving)
    }

    /// Takes a checkpoint where a sequence has stopped, if it needs one there. The caller holds the
    /// host lock.
    pub fn checkpoint_idle(&mut self, seq: SeqId) {
        let Some(layout) = &self.layout.state else { return };
        let sequence = self.sequence(seq);
        let is_needed = sequence.wants_idle_checkpoint() && sequence.len() >= layout.spacing.first;
        sequence.state.has_grown = false;
        if is_needed {
            self.checkpoint(seq, Role::Idle);
        }
    }

    /// Takes a checkpoint where a sequence is, if its state is exact. The chain gets it even if it
    /// cannot be copied out, so that it is not tried for ever.
    pub fn checkpoint(&mut self, seq: SeqId, role: Role) {
        if !self.is_exact(seq) {
            return;
        }
        let host = self.host;
        let sequence = self.sequence(seq);
        let prefix = sequence.prefix().clone();
        let state = &mut sequence.state;
        state.message =
            Chat::of(host, &prefix, &state.chain).and_then(|chat| chat.user_messages().next_back());
        let may_wait = role != Role::Lasting && !state.is_first(role);
        state.chain.push(prefix.len(), role);
        let superseded = state.chain.remove_superseded(state.message.as_ref());
        let spare = state.chain.spare(state.message.as_ref());
        let dropped = state.take_dropped(role);
        state.idle_checkpoints = if role == Role::Idle { state.idle_checkpoints + 1 } else { 0 };
        let chain = state.chain.clone();
        let is_untrusted = sequence.is_moving || sequence.bad_row.is_some();
        if is_untrusted || self.is_closed || host.has_changed_weights() {
            return;
        }
        let mut bytes = self.checkpoints.buffer();
        if host.save_state(seq, &mut bytes).is_none() {
            return log::warn!("cannot copy a checkpoint out, so it is not kept");
        }
        let checkpoint = Checkpoint::new(prefix, bytes, &chain);
        if self.options.on_request {
            return self.sequence(seq).unreleased.keep(checkpoint, &superseded);
        }
        let id = |at| checkpoint.prefix().checkpoint_at(at);
        let supersedes = superseded.into_iter().map(id).chain(dropped).collect();
        self.checkpoints.mark_spare(&Vec::from_iter(spare.into_iter().map(id)));
        self.checkpoints.postpone(checkpoint.prefix(), host.now());
        let since = may_wait.then(|| host.now());
        self.checkpoints.push(PendingWrite::new(checkpoint.into(), since, supersedes));
        self.wake_writer();
    }

    /// Whether a checkpoint from the queue is fit to use.
    pub fn is_finite(&mut self, checkpoint: &Checkpoint) -> bool {
        let state = self.layout.state.as_ref();
        let is_finite =
            self.unlocked(|| state.is_some_and(|it| it.format.is_finite(checkpoint.payload())));
        if !is_finite {
            self.warn_of_bad_values("before", checkpoint.prefix().len());
        }
        is_finite
    }
}
