//! The ledger: the one file of the folder that changes. Its lock orders all writers.
//!
//! | Bytes | Content |
//! |---|---|
//! | 0 to 512 | A [`Ledger`] in little-endian words of 8 bytes, zeros, and the XXH3-128 of those |
//! | The rest | The slots of the [`History`]. A missing one is empty. |
//!
//! It can be lost or damaged at any time. The counters and the history then start anew, and a
//! [victim scan](super::victim_scan) counts the files again.
//!
//! Nobody has to tell it of a block that they remove. It knows the time at which `blocks/` was last
//! changed under its lock, so any other change marks its totals as in doubt, and the next writer
//! starts a victim scan.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use bytemuck::{Pod, Zeroable};

use super::damage::{self, Preamble, Unusable};
use super::layout::{self, Layout};
use super::stamp;
use super::sums::{Counters, Totals};
use crate::BlockId;
use crate::checksum::{Checksum, seal, unseal};
use crate::eviction::{Clears, Evicted, History, Policy, Priority};

/// A process that is stopped while it holds the lock must not stop the others for good.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a process that waits for the lock tries it.
pub(super) const POLL: Duration = Duration::from_micros(500);
/// A read without the lock may meet a write, and is tried this often.
const UNLOCKED_READS: usize = 3;
const PREAMBLE: Preamble = Preamble::of(b'l');
const RECORD_BYTES: usize = 512;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Ledger {
    preamble: Preamble,
    /// 1 once a victim scan has ended.
    is_counted: u32,
    pub counters: Counters,
    /// What there is now, and what has ever been added.
    pub totals: Totals,
    pub added: Totals,
    /// The time of modification of `blocks/`, in nanoseconds.
    changed: u64,
    /// When the last doubt arose, in nanoseconds, and the last doubt that a victim scan has
    /// settled.
    doubt: u64,
    settled: u64,
    pub policy: Policy,
    /// The [budget](super::limit) that the folder remembers, or 0.
    pub budget: u64,
    pub clears: Clears,
}

const _: () = assert!(size_of::<Ledger>() + size_of::<Checksum>() <= RECORD_BYTES);

/// The ledger under its lock.
pub(super) struct Locked<'a> {
    pub ledger: Ledger,
    file: &'a File,
}

impl Ledger {
    /// Its clock starts anywhere, so that the blocks of a lost ledger do not look recent.
    fn new() -> Self {
        let policy = Policy::starting_at((wall_nanos() % u64::from(stamp::TICKS)).cast_signed());
        Self { preamble: PREAMBLE, doubt: wall_nanos(), policy, ..Zeroable::zeroed() }
    }

    pub fn is_in_doubt(&self) -> bool {
        self.doubt != self.settled
    }

    /// The number of files that have ever been added, and the last doubt about it.
    pub fn additions(&self) -> (u64, u64) {
        (self.added.files(), self.doubt)
    }

    pub fn add(&mut self, files: Totals) {
        self.totals += files;
        self.added += files;
    }

    pub fn subtract(&mut self, files: Totals) {
        self.totals = self.totals - files;
    }

    /// Takes the totals of a victim scan, given the ledger as it was when that began.
    pub fn settle(&mut self, before: &Self, mut found: Totals) {
        // It may have missed what was added meanwhile, and seen what has been removed.
        found += self.added - before.added;
        let is_better = self.changed == before.changed || found.charged < self.totals.charged;
        if is_better || self.is_in_doubt() {
            self.totals = found;
        }
        self.is_counted = 1;
        self.settled = before.doubt;
    }

    fn notice_changes(&mut self, layout: &Layout) -> io::Result<()> {
        let changed = last_change(layout)?;
        if std::mem::replace(&mut self.changed, changed) != changed {
            self.doubt = wall_nanos();
        }
        Ok(())
    }
}

impl Locked<'_> {
    pub fn recall(&self, history: History, id: BlockId) -> Option<Evicted> {
        recall(self.file, &self.ledger, history, id)
    }

    pub fn remember(&self, history: History, id: BlockId, priority: Priority) {
        let content = History::remember(id, priority, self.ledger.policy.now());
        // On a full disk, the block is merely forgotten.
        let _ = self.file.write_all_at(&content.to_le_bytes(), offset_of(history.slot_of(id)));
    }

    /// Cuts off the slots of a larger budget.
    pub fn fit(&self, history: History) -> io::Result<()> {
        let is_larger = self.file.metadata()?.len() > size_with(history);
        if is_larger { self.file.set_len(size_with(history)) } else { Ok(()) }
    }
}

/// The size that the file grows to.
pub(super) fn size_with(history: History) -> u64 {
    offset_of(history.slots)
}

/// Makes the file if needed, and fails unless it can be written. Anything else that has its name
/// makes way, so the folder has to be a cache.
pub(super) fn create(layout: &Layout) -> io::Result<()> {
    let path = layout.ledger_path();
    if fs::symlink_metadata(&path).is_ok_and(|metadata| !metadata.is_file()) {
        damage::vacate(&path)?;
    }
    layout::options().write(true).create(true).open(path).map(drop)
}

fn open(layout: &Layout) -> io::Result<File> {
    let path = layout.ledger_path();
    if !fs::symlink_metadata(&path)?.is_file() {
        return Err(ErrorKind::NotFound.into());
    }
    layout::options().write(true).open(path)
}

/// Changes the ledger under its lock.
pub(super) fn update<T>(
    layout: &Layout,
    change: impl FnOnce(&mut Locked) -> io::Result<T>,
) -> io::Result<T> {
    let file = open(layout)?;
    let _lock = Lock::take(&file)?;
    let mut ledger = match read(&file) {
        Ok(ledger) => ledger,
        Err(Unusable::Newer) => {
            return Err(io::Error::new(ErrorKind::Unsupported, "a later release has its ledger"));
        }
        Err(_) => Ledger::new(),
    };
    ledger.notice_changes(layout)?;
    let mut locked = Locked { ledger, file: &file };
    let result = change(&mut locked);
    // After an error the old time stays, so that an unrecorded change puts the totals in doubt.
    if result.is_ok() {
        locked.ledger.changed = last_change(layout)?;
    }
    let mut record = bytemuck::bytes_of(&locked.ledger).to_vec();
    record.resize(RECORD_BYTES - size_of::<Checksum>(), 0);
    file.write_all_at(&seal(&record), 0)?;
    result
}

/// The ledger as it is, if there is one to be read.
pub(super) fn peek(layout: &Layout) -> Option<Ledger> {
    let (file, _) = damage::open(&layout.ledger_path()).ok()?;
    // Only a read that met a write needs the lock.
    read(&file).ok().or_else(|| Lock::take(&file).ok().and_then(|_lock| read(&file).ok()))
}

/// The same without the lock, for callers that must never wait.
pub(super) fn read_unlocked(layout: &Layout) -> Option<Ledger> {
    let (file, _) = damage::open(&layout.ledger_path()).ok()?;
    (0..UNLOCKED_READS).find_map(|_| read(&file).ok())
}

/// Why the ledger cannot be used, if it cannot. An empty one is new.
pub(super) fn examine(layout: &Layout) -> Result<(), Unusable> {
    let (file, size) = damage::open(&layout.ledger_path())?;
    if size == 0 || read(&file).is_ok() {
        return Ok(());
    }
    let _lock = Lock::take(&file).map_err(Unusable::Unread)?;
    read(&file).map(drop)
}

/// The totals, if they are known to be right.
pub(super) fn certain_totals(layout: &Layout) -> Option<Totals> {
    let (file, _) = damage::open(&layout.ledger_path()).ok()?;
    let _lock = Lock::take(&file).ok()?;
    let mut ledger = read(&file).ok()?;
    ledger.notice_changes(layout).ok()?;
    (!ledger.is_in_doubt()).then_some(ledger.totals)
}

/// The same without the lock, so also `None` if a writer is at work.
pub(super) fn current_totals(layout: &Layout) -> Option<Totals> {
    let mut ledger = read_unlocked(layout)?;
    ledger.notice_changes(layout).ok()?;
    (!ledger.is_in_doubt()).then_some(ledger.totals)
}

/// Changes whenever a checkpoint is added, through the ledger or behind its back.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct CheckpointVersion([u64; 3]);

/// That version, and about how many files there are. It never waits for the lock.
pub(super) fn checkpoint_version(layout: &Layout) -> Option<(CheckpointVersion, u64)> {
    let ledger = read_unlocked(layout)?;
    let changed = last_change(layout).ok()?;
    let unrecorded = if changed == ledger.changed { 0 } else { changed };
    let version = CheckpointVersion([ledger.added.checkpoints, ledger.doubt, unrecorded]);
    Some((version, ledger.totals.files()))
}

/// Whether the history has a block.
pub(super) fn recalls(layout: &Layout, history: History, id: BlockId) -> bool {
    let opened = damage::open(&layout.ledger_path()).ok().zip(peek(layout));
    opened.is_some_and(|((file, _), ledger)| recall(&file, &ledger, history, id).is_some())
}

fn recall(file: &File, ledger: &Ledger, history: History, id: BlockId) -> Option<Evicted> {
    let mut content = [0; 8];
    file.read_exact_at(&mut content, offset_of(history.slot_of(id))).ok()?;
    History::recall(id, u64::from_le_bytes(content), ledger.policy.now())
}

fn read(file: &File) -> Result<Ledger, Unusable> {
    let mut sealed = [0; RECORD_BYTES];
    file.read_at(&mut sealed, 0)?;
    let is_later = Preamble::take_back_version(&mut sealed);
    let ledger = unseal(&sealed)
        .map(|record| bytemuck::pod_read_unaligned::<Ledger>(&record[..size_of::<Ledger>()]))
        .filter(|ledger| ledger.preamble == PREAMBLE)
        .map(|ledger| Ledger { policy: ledger.policy.checked(), ..ledger })
        .ok_or_else(|| Unusable::Damaged("its checksum is wrong".into()));
    if is_later { Err(Unusable::of_later_version(ledger)) } else { ledger }
}

fn offset_of(slot: usize) -> u64 {
    (RECORD_BYTES + slot * size_of::<u64>()) as u64
}

fn last_change(layout: &Layout) -> io::Result<u64> {
    let metadata = fs::metadata(layout.blocks_dir())?;
    let nanos = metadata.mtime().wrapping_mul(1_000_000_000).wrapping_add(metadata.mtime_nsec());
    Ok(nanos.cast_unsigned())
}

fn wall_nanos() -> u64 {
    UNIX_EPOCH.elapsed().map_or(1, |time| time.as_nanos() as u64)
}

struct Lock<'a>(&'a File);

impl<'a> Lock<'a> {
    fn take(file: &'a File) -> io::Result<Self> {
        let start = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if start.elapsed() > LOCK_TIMEOUT => {
                    return Err(io::Error::new(
                        ErrorKind::TimedOut,
                        "another process has its lock",
                    ));
                }
                Err(TryLockError::WouldBlock) => thread::sleep(POLL),
            }
        }
    }
}

impl Drop for Lock<'_> {
    /// Closing the file would not do: a child that the host forked meanwhile shares the lock.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
