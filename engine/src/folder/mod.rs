//! The folder: the tier that all processes of a user share, without a daemon.
//!
//! Files are the truth. They are written aside and published by a rename, never change, and are
//! never mapped, since a mapped file that is cut short would kill the host.
//!
//! Its methods block for as long as the disk does, but for those of notes. The host's threads reach
//! the others through [`IoThreads`].

mod block_file;
mod budget;
mod checkpoint_search;
mod damage;
mod disk;
mod evidence;
mod excerpt;
mod header_cache;
mod io_threads;
mod labels;
mod layout;
mod leases;
mod ledger;
mod limit;
mod misses;
mod new_block_scan;
mod notes;
mod ownership;
mod pace;
mod pins;
mod record;
mod roots;
mod shrink;
mod stamp;
mod status;
mod stored_texts;
mod sums;
mod tier;
pub mod upkeep;
mod victim_scan;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

pub(crate) use self::block_file::BlockFile;
use self::budget::Evictor;
use self::checkpoint_search::Listing;
use self::disk::Disk;
pub use self::excerpt::Excerpt;
use self::header_cache::HeaderCache;
use self::io_threads::IoThreads;
pub use self::labels::Label;
use self::layout::Layout;
pub use self::leases::{Lease, PeerLease};
use self::ledger::Locked;
use self::limit::Limit;
pub use self::limit::{budget_of, remembered_budget};
pub use self::misses::{MissNotes, MissWriter};
pub(crate) use self::new_block_scan::NewBlockScan;
use self::notes::NoteFiles;
pub use self::notes::{Notes, copy_model_notes};
pub use self::pins::unpin_all;
pub use self::record::{Doubt, Record};
use self::roots::OwnNotes;
pub use self::status::{StatusFile, statuses};
pub use self::sums::Counters;
use self::sums::Totals;
use crate::eviction::{Clears, History, Requests, Retention};
use crate::tier::Tier;

/// A cache folder.
pub struct Folder {
    layout: Layout,
    pub(crate) io: Arc<IoThreads>,
    limit: Mutex<Limit>,
    /// Whether the log has said that the budget is too small.
    has_warned_of_room: AtomicBool,
    /// Tests put another disk under it.
    disk: fn(&Path) -> io::Result<Disk>,
    retention: Arc<Retention>,
    evictor: Mutex<Evictor>,
    requests: Mutex<Requests>,
    header_cache: Mutex<HeaderCache>,
    checkpoints: Mutex<Option<Arc<Listing>>>,
    /// When `processes/` was last changed, if it then had no other process's file.
    alone_since: Mutex<Option<SystemTime>>,
    own_notes: OwnNotes,
    /// How many files this process has added to `blocks/`.
    written: AtomicU64,
}

/// What a folder holds, and what the processes that used it have counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Prompt tokens that were restored.
    pub tokens_restored: u64,
    /// Prompt tokens that were computed.
    pub tokens_computed: u64,
    /// Prompt tokens that got approximate rows. They count neither as restored nor as computed.
    pub tokens_shifted: u64,
    /// Prompts with at least one restored token.
    pub hits: u64,
    /// The size of all blocks and checkpoints.
    pub disk_bytes: u64,
    /// The number of blocks.
    pub blocks: u64,
    /// The number of checkpoints.
    pub checkpoints: u64,
    /// The size of all blocks and checkpoints that were ever written.
    pub bytes_written: u64,
    /// The number of checkpoints that were ever written.
    pub checkpoints_written: u64,
    /// The number of pinned prefixes.
    pub pins: u64,
}

/// Reads a folder's statistics without changing it. One that does not exist is empty.
pub fn stats(dir: &Path) -> io::Result<Stats> {
    let layout = Layout::of_cache(dir)?;
    let ledger = ledger::peek(&layout);
    let Counters { tokens_restored, tokens_computed, tokens_shifted, hits } =
        ledger.map(|ledger| ledger.counters).unwrap_or_default();
    // Files are the truth, so they are counted wherever that is quick.
    let is_large = ledger.is_some_and(|ledger| ledger.totals.files() >= victim_scan::STEP_FILES);
    let known = is_large.then(|| ledger::certain_totals(&layout)).flatten();
    let Totals { bytes: disk_bytes, blocks, checkpoints, .. } =
        known.map_or_else(|| count_files(&layout), Ok)?;
    let written = ledger.map(|ledger| ledger.added).unwrap_or_default();
    let pins = layout.list_pins()?.len() as u64;
    Ok(Stats {
        tokens_restored,
        tokens_computed,
        tokens_shifted,
        hits,
        disk_bytes,
        blocks,
        checkpoints,
        bytes_written: written.bytes,
        checkpoints_written: written.checkpoints,
        pins,
    })
}

/// What [`Stats::disk_bytes`] says, without taking the ledger's lock. 0 if the folder cannot be read.
pub fn used_bytes(dir: &Path) -> u64 {
    let layout = Layout::new(dir);
    ledger::current_totals(&layout).or_else(|| count_files(&layout).ok()).unwrap_or_default().bytes
}

fn count_files(layout: &Layout) -> io::Result<Totals> {
    let mut totals = Totals::default();
    for block in layout.blocks()? {
        totals += block.map(|block| Totals::of(block.id, block.bytes))?;
    }
    Ok(totals)
}

/// Makes the folder if needed, and checks that it is a cache, is private and can be written.
pub fn check(dir: &Path) -> io::Result<()> {
    Layout::new(dir).create()
}

impl Folder {
    /// Opens a folder, and makes it if needed. A full or read-only disk is no error until a write.
    /// A folder that is neither empty nor a cache is refused, and stays as it is.
    pub fn open(dir: &Path, budget: u64) -> io::Result<Self> {
        Self::with_retention(dir, Some(budget), Arc::default(), Duration::MAX)
    }

    /// Without a budget, it has the one that it remembers.
    pub(crate) fn with_retention(
        dir: &Path,
        budget: Option<u64>,
        retention: Arc<Retention>,
        deadline: Duration,
    ) -> io::Result<Self> {
        let io = Arc::new(IoThreads::new(deadline));
        let theirs = Arc::clone(&io);
        let dir = dir.to_owned();
        let opened = io.call_at_start(move || Self::create(&dir, budget, retention, theirs));
        opened.ok_or_else(|| io::Error::new(ErrorKind::TimedOut, "it does not answer"))?
    }

    fn create(
        dir: &Path,
        budget: Option<u64>,
        retention: Arc<Retention>,
        io: Arc<IoThreads>,
    ) -> io::Result<Self> {
        let layout = Layout::of_cache(dir)?;
        layout.create().or_else(|e| if layout.is_usable_despite(&e) { Ok(()) } else { Err(e) })?;
        let limit = Limit::new(&layout, budget);
        let folder = Self {
            layout,
            io,
            limit: limit.into(),
            has_warned_of_room: AtomicBool::default(),
            disk: Disk::of,
            retention,
            evictor: Mutex::default(),
            requests: Mutex::default(),
            header_cache: Mutex::default(),
            checkpoints: Mutex::default(),
            alone_since: Mutex::default(),
            own_notes: OwnNotes::default(),
            written: AtomicU64::default(),
        };
        if let Limit::Given(_) = limit {
            // If this fails, the next write tells the ledger, or reports the failure.
            let _ = folder.with_ledger(|_| Ok(()));
        }
        folder.read_pins();
        Ok(folder)
    }

    /// The small facts that are kept beside the blocks.
    pub fn notes(&self, kind: &'static str) -> Notes<'_> {
        let limit = limit::notes_within(self.budget(), kind) as usize;
        Notes { io: &self.io, files: NoteFiles::new(&self.layout, kind, limit) }
    }

    /// Adds to the counters that [`stats`] reports.
    pub fn count(&self, counters: Counters) -> io::Result<()> {
        self.restore_notes(None);
        self.with_ledger(|locked| {
            locked.ledger.counters += counters;
            Ok(())
        })
    }

    /// The part of the budget that is for blocks.
    pub fn room(&self) -> u64 {
        let pins = pins::bytes_of(&self.retention.pins());
        let budget = self.budget();
        budget.saturating_sub(limit::overhead(budget) + pins)
    }

    /// What has been cleared. This never waits for the ledger's lock.
    pub(crate) fn clears(&self) -> Clears {
        ledger::read_unlocked(&self.layout).map(|ledger| ledger.clears).unwrap_or_default()
    }

    fn history(&self) -> History {
        History::within(self.budget())
    }

    /// The part of the budget that a file takes.
    fn share(&self, bytes: u64) -> f64 {
        layout::charge(bytes) as f64 / self.budget() as f64
    }

    /// Runs one short step while no other writer runs any.
    fn with_ledger<T>(&self, mut step: impl FnMut(&mut Locked) -> io::Result<T>) -> io::Result<T> {
        let mut step = |locked: &mut Locked| {
            self.limit.lock().agree_with(&mut locked.ledger);
            step(locked)
        };
        self.layout.recreating(|| ledger::update(&self.layout, &mut step))
    }
}
