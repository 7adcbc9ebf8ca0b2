//! The ledger: a small file that holds the folder's size and counters. Its lock orders all writers.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::ops::AddAssign;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use super::layout::{self, Layout};
use crate::FORMAT_VERSION;
use crate::checksum::{Checksum, seal, unseal};

/// A process that is stopped while it holds the lock must not stop the others for good.
const PATIENCE: Duration = Duration::from_secs(2);
const UNKNOWN_SIZE: u64 = u64::MAX;

/// The format version, the size, and the three counters.
type Record = [u64; 5];

/// What the processes on a folder have done with their prompts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Prompt tokens that were restored.
    pub tokens_restored: u64,
    /// Prompt tokens that were computed.
    pub tokens_computed: u64,
    /// Prompts with at least one restored token.
    pub hits: u64,
}

impl AddAssign for Counters {
    fn add_assign(&mut self, more: Self) {
        self.tokens_restored += more.tokens_restored;
        self.tokens_computed += more.tokens_computed;
        self.hits += more.hits;
    }
}

/// The ledger's content. A new or damaged ledger starts from the default.
#[derive(Default)]
pub(super) struct Ledger {
    /// At least what the blocks and drafts take, if they have been counted.
    pub bytes: Option<u64>,
    pub counters: Counters,
}

pub(super) fn open(layout: &Layout) -> io::Result<File> {
    layout::options().write(true).create(true).open(layout.ledger_path())
}

/// Changes the ledger under its lock.
pub(super) fn update<T>(
    layout: &Layout,
    change: impl FnOnce(&mut Ledger) -> io::Result<T>,
) -> io::Result<T> {
    let file = open(layout)?;
    let _lock = Lock::take(&file)?;
    let mut ledger = read(&file).unwrap_or_default();
    let result = change(&mut ledger);
    let Counters { tokens_restored, tokens_computed, hits } = ledger.counters;
    let bytes = ledger.bytes.filter(|_| result.is_ok()).unwrap_or(UNKNOWN_SIZE);
    let record: Record = [FORMAT_VERSION.into(), bytes, tokens_restored, tokens_computed, hits];
    file.write_all_at(&seal(bytemuck::bytes_of(&record)), 0)?;
    result
}

pub(super) fn read_counters(layout: &Layout) -> io::Result<Counters> {
    let file = match layout::options().open(layout.ledger_path()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Counters::default()),
        file => file?,
    };
    // Only a read that met a write needs the lock.
    let ledger = read(&file).or_else(|| Lock::take(&file).ok().and_then(|_lock| read(&file)));
    Ok(ledger.unwrap_or_default().counters)
}

fn read(file: &File) -> Option<Ledger> {
    let mut sealed = [0; size_of::<Record>() + size_of::<Checksum>()];
    file.read_exact_at(&mut sealed, 0).ok()?;
    let [version, bytes, tokens_restored, tokens_computed, hits]: Record =
        bytemuck::pod_read_unaligned(unseal(&sealed)?);
    (version == FORMAT_VERSION.into()).then_some(Ledger {
        bytes: (bytes != UNKNOWN_SIZE).then_some(bytes),
        counters: Counters { tokens_restored, tokens_computed, hits },
    })
}

struct Lock<'a>(&'a File);

impl<'a> Lock<'a> {
    fn take(file: &'a File) -> io::Result<Self> {
        let start = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if start.elapsed() > PATIENCE => {
                    return Err(io::Error::new(
                        ErrorKind::TimedOut,
                        "another process has its lock",
                    ));
                }
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_micros(500)),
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
