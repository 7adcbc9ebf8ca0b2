//! The folder: the tier that all processes of a user share, without a daemon.
//!
//! Files are the truth. They are written aside and published by a rename, never change, and are
//! never mapped, since a mapped file that is cut short would kill the host.

mod block_file;
mod budget;
mod damage;
mod labels;
mod layout;
mod leases;
mod ledger;
mod notes;

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::SystemTime;

use parking_lot::Mutex;

use self::block_file::BlockFile;
use self::budget::Budget;
pub use self::labels::Label;
use self::labels::OwnLabels;
use self::layout::Layout;
pub use self::leases::{Lease, Promise};
pub use self::ledger::Counters;
use self::ledger::Ledger;
pub use self::notes::Notes;
use crate::tier::{Block, OpenBlock, Put, Tier, Visit};
use crate::{BlockId, BlockKind};

/// A cache folder.
pub struct Folder {
    layout: Layout,
    budget_bytes: u64,
    budget: Mutex<Budget>,
    labels: OwnLabels,
}

/// What a folder holds, and what the processes that used it have counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Prompt tokens that were restored.
    pub tokens_restored: u64,
    /// Prompt tokens that were computed.
    pub tokens_computed: u64,
    /// Prompts with at least one restored token.
    pub hits: u64,
    /// The size of all blocks and checkpoints.
    pub disk_bytes: u64,
    /// The number of blocks.
    pub blocks: u64,
    /// The number of checkpoints.
    pub checkpoints: u64,
}

/// Reads a folder's statistics without changing it. One that does not exist is empty.
pub fn stats(dir: &Path) -> io::Result<Stats> {
    let layout = Layout::new(dir);
    let Counters { tokens_restored, tokens_computed, hits } = ledger::read_counters(&layout)?;
    let files = layout.list_blocks()?;
    let disk_bytes = files.iter().map(|file| file.bytes).sum();
    let count = |kind| files.iter().filter(|file| file.id.kind == kind).count() as u64;
    let (blocks, checkpoints) = (count(BlockKind::Rows), count(BlockKind::Checkpoint));
    Ok(Stats { tokens_restored, tokens_computed, hits, disk_bytes, blocks, checkpoints })
}

/// Makes the folder if needed, and checks that it is private and can be written.
pub fn check(dir: &Path) -> io::Result<()> {
    Folder::open(dir, 0).map(drop)
}

impl Folder {
    /// Opens a folder, and makes it if needed.
    pub fn open(dir: &Path, budget: u64) -> io::Result<Self> {
        let layout = Layout::new(dir);
        layout.create()?;
        ledger::open(&layout)?;
        let labels = OwnLabels::default();
        Ok(Self { layout, budget_bytes: budget, budget: Mutex::new(Budget::new(budget)), labels })
    }

    /// The small facts that are kept beside the blocks.
    pub fn notes(&self, kind: &'static str) -> Notes<'_> {
        Notes::new(&self.layout, kind, budget::notes_within(self.budget_bytes) as usize)
    }

    /// Adds to the counters that [`stats`] reports.
    pub fn count(&self, counters: Counters) -> io::Result<()> {
        self.restore_labels(None);
        self.with_ledger(|ledger| {
            ledger.counters += counters;
            Ok(())
        })
    }

    /// The part of the budget that is for blocks.
    pub fn room(&self) -> u64 {
        self.budget.lock().bytes()
    }

    /// Drops blocks until the folder is within its budget, and returns how many bytes that freed.
    pub fn trim(&self) -> io::Result<u64> {
        let visit = Visit::at(SystemTime::now());
        self.with_ledger(|ledger| {
            let before = ledger.bytes.filter(|&bytes| bytes > self.room());
            self.budget.lock().reserve(&self.layout, ledger, 0, &visit)?;
            Ok(before.zip(ledger.bytes).map_or(0, |(before, after)| before.saturating_sub(after)))
        })
    }

    /// Runs one short step while no other writer runs any.
    fn with_ledger<T>(&self, step: impl Fn(&mut Ledger) -> io::Result<T>) -> io::Result<T> {
        match ledger::update(&self.layout, &step) {
            // People clear a cache by deleting it, also under a running server.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.layout.create()?;
                ledger::update(&self.layout, &step)
            }
            result => result,
        }
    }

    fn write(&self, block: &Block<'_>, visit: &Visit) -> io::Result<Put> {
        let header = block_file::header(block);
        let bytes = (header.len() + block.payload.len()) as u64;
        let draft = self.layout.new_draft_path();
        let file = self.with_ledger(|ledger| {
            if !self.budget.lock().reserve(&self.layout, ledger, bytes, visit)? {
                return Ok(None);
            }
            budget::create_draft(&draft, bytes).map(Some)
        })?;
        let Some(file) = file else { return Ok(Put::Full) };

        let written = fill(&file, &header, block.payload, visit.time);
        let target = self.layout.block_path(block.id);
        self.with_ledger(|ledger| {
            if written.is_ok() && fs::symlink_metadata(&target).is_err() {
                return fs::rename(&draft, &target).map(|()| Put::Stored);
            }
            fs::remove_file(&draft)?;
            budget::release(ledger, bytes);
            Ok(Put::Taken)
        })
        .and_then(|put| written.map(|()| put))
    }
}

/// There is no `fsync`: after a power cut, the checksums tell which files are whole.
fn fill(mut file: &File, header: &[u8], payload: &[u8], used: SystemTime) -> io::Result<()> {
    io::Write::write_all(&mut file, header)?;
    io::Write::write_all(&mut file, payload)?;
    file.set_modified(used)
}

impl Tier for Folder {
    fn name(&self) -> &'static str {
        "disk"
    }

    fn budget(&self) -> u64 {
        self.budget_bytes
    }

    fn open(&self, id: BlockId) -> Option<Box<dyn OpenBlock>> {
        Some(Box::new(BlockFile::open(self.layout.block_path(id), id)?))
    }

    fn touch(&self, id: BlockId, time: SystemTime) {
        // A block that cannot be touched is merely dropped sooner.
        let _ = layout::touch(&self.layout.block_path(id), time);
    }

    fn put(&self, block: &Block<'_>, visit: &Visit) -> io::Result<Put> {
        self.restore_labels(Some(block.root));
        self.write(block, visit).map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", self.layout.dir().display()))
        })
    }

    fn remove(&self, id: BlockId) -> io::Result<()> {
        let path = self.layout.block_path(id);
        self.with_ledger(|ledger| {
            if let Ok(metadata) = fs::symlink_metadata(&path) {
                fs::remove_file(&path)?;
                budget::release(ledger, metadata.len());
            }
            Ok(())
        })
    }
}
