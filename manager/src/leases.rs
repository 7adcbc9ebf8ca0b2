//! The thread that tells other processes which prompts this context has leased, and how far it has
//! got with them. That is not the writer, which may be held up for a whole decode.
//!
//! It alone has the leases' files, and writes them without the lock.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvkeep_engine::Prefix;
use kvkeep_engine::folder::{Folder, Lease};

use crate::batch::SeqId;
use crate::cache::{Cache, Shared};
use crate::sequence::IDLE;

/// How soon others learn that rows have arrived.
const RENEWAL: Duration = Duration::from_millis(10);
/// How long an exit waits for the files to be removed. Others sweep away those that stay.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);

/// The cold prompts that a context is computing.
#[derive(Default)]
pub struct Leases {
    pub held: BTreeMap<SeqId, HeldLease>,
    /// Whether the thread may have a file.
    has_files: bool,
}

pub struct HeldLease {
    /// It ends where the leased rows do.
    pub prefix: Arc<Prefix>,
    /// Whether more of its prompt is to come.
    pub is_open: bool,
    /// When the host's decode of its latest batch ended, if it has.
    pub decoded: Option<Instant>,
    /// The batches that the thread has yet to announce.
    batches: Vec<Range<usize>>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Any file that its sequence has is an earlier lease's.
    New,
    BeingWritten,
    Visible,
}

/// What a lease's file is to say.
struct Update {
    prefix: Arc<Prefix>,
    batches: Vec<Range<usize>>,
    delivered: usize,
    is_new: bool,
}

impl HeldLease {
    /// One for a batch of a prefix's rows, behind those of an earlier lease if that is given.
    pub fn new(
        earlier: Option<Self>,
        prefix: Arc<Prefix>,
        rows: Range<usize>,
        is_open: bool,
    ) -> Self {
        let (mut batches, stage) =
            earlier.map_or((Vec::new(), Stage::New), |it| (it.batches, it.stage));
        batches.push(rows);
        Self { prefix, is_open, decoded: None, batches, stage }
    }
}

/// The body of the thread. It returns once the cache is closed.
pub fn run(shared: &Shared) {
    let mut files = BTreeMap::new();
    let mut cache = shared.lock();
    loop {
        let updates = take_updates(&mut cache);
        cache.leases.has_files |= !updates.is_empty();
        cache.unlocked(|| write(shared.store.folder(), &mut files, updates));
        cache.leases.has_files = !files.is_empty();
        // Without a lease the rows are computed all the same, so a failure goes unreported.
        cache.leases.held.retain(|seq, held| held.stage == Stage::New || files.contains_key(seq));
        for held in cache.leases.held.values_mut().filter(|it| it.stage == Stage::BeingWritten) {
            held.stage = Stage::Visible;
        }
        shared.lease_signal.notify_all();

        let held = &cache.leases.held;
        if cache.is_closed && files.is_empty() {
            return;
        } else if held.len() == files.len() && held.values().all(|it| it.batches.is_empty()) {
            let until = (!files.is_empty()).then(|| Instant::now() + RENEWAL);
            cache.wait(&shared.lease_signal, until);
        }
    }
}

/// Waits until other processes can see all leases, unless the disk is slow to write.
pub fn wait_until_visible(cache: &mut Cache<'_>) {
    let until = Instant::now() + cache.store.disk_slack();
    while cache.writer.has_thread
        && cache.leases.held.values().any(|held| held.stage != Stage::Visible)
        && Instant::now() < until
    {
        cache.wait(&cache.shared.lease_signal, Some(until));
    }
}

/// Waits until a closed cache has no lease's file left.
pub fn finish(shared: &Shared) {
    let until = Instant::now() + EXIT_TIMEOUT;
    // `exit` may be called by a signal handler, on top of a hook that holds the lock.
    let Some(mut cache) = shared.try_lock_for(EXIT_TIMEOUT) else { return };
    while cache.leases.has_files && Instant::now() < until {
        cache.wait(&shared.lease_signal, Some(until));
    }
}

/// Ends the leases that nobody need wait for any more, and says what the others have to tell.
fn take_updates(cache: &mut Cache<'_>) -> BTreeMap<SeqId, Update> {
    let mut updates = BTreeMap::new();
    for seq in Vec::from_iter(cache.leases.held.keys().copied()) {
        let Some((delivered, held)) = delivered(cache, seq).zip(cache.leases.held.get_mut(&seq))
        else {
            cache.leases.held.remove(&seq);
            continue;
        };
        let is_new = held.stage == Stage::New;
        if is_new {
            held.stage = Stage::BeingWritten;
        }
        let batches = mem::take(&mut held.batches);
        updates.insert(seq, Update { prefix: held.prefix.clone(), batches, delivered, is_new });
    }
    updates
}

/// Leaves just the files that have an update, and could be written.
fn write(folder: &Folder, files: &mut BTreeMap<SeqId, Lease>, updates: BTreeMap<SeqId, Update>) {
    files.retain(|seq, _| updates.get(seq).is_some_and(|update| !update.is_new));
    for (seq, Update { prefix, batches, delivered, .. }) in updates {
        let mut file = files.remove(&seq);
        for rows in batches {
            // Others remove the file of a process that seems frozen.
            file.take_if(|file| file.extend(&prefix, rows.clone()).is_err());
            file = file.or_else(|| folder.lease(&prefix, rows).ok());
        }
        file.take_if(|file| file.renew(delivered).is_err());
        files.extend(file.map(|file| (seq, file)));
    }
}

/// How many rows of a leased prompt the folder has been offered, with the checkpoints among them.
/// `None` once there is nothing left to wait for.
fn delivered(cache: &Cache<'_>, seq: SeqId) -> Option<usize> {
    let held = cache.leases.held.get(&seq)?;
    let sequence = cache.sequences.get(&seq)?;
    let state = cache.layout.state.as_ref();
    let now = cache.host.now();

    let spills = cache.spills.iter().filter(|it| it.prefix.shared_len(&held.prefix) > it.start);
    let checkpoint = cache.checkpoints.first_imminent(&held.prefix).map(|position| position - 1);
    let queued = spills.map(|spill| spill.start).chain(checkpoint).min();
    let is_at_work = held.decoded.is_none_or(|at| held.is_open && now < at + IDLE);
    let is_due = sequence.due(cache.store.block_size(), false).is_some()
        || sequence.is_idle(now) && sequence.has_unsaved_rows();
    let is_saving = is_due && sequence.saved < sequence.prefix().shared_len(&held.prefix);
    let awaits_checkpoint = state.is_some()
        && held.is_open
        && sequence.wants_idle_checkpoint()
        && sequence.has_stopped(now);
    if !(is_at_work || is_saving || queued.is_some() || awaits_checkpoint) {
        return None;
    }
    // The last row is held back, so that nobody takes over between two batches. So is the one
    // before a checkpoint that is yet to be taken.
    let periodic = state.map(|state| state.spacing.next_periodic(&sequence.state.chain) - 1);
    [sequence.saved, held.prefix.len() - 1].into_iter().chain(queued).chain(periodic).min()
}
