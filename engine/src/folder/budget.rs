//! Keeps the folder within its budget, by dropping the blocks that were used longest ago.
//!
//! Everything here runs under the ledger's lock.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::layout::{self, Layout, Listed};
use super::ledger::Ledger;
use crate::tier::Visit;

/// The unit in which file systems allocate.
const SECTOR_BYTES: u64 = 4096;
/// The subfolders and the ledger.
const FIXED_FILES: u64 = 4;
const NOTE_KINDS: u64 = super::notes::KINDS.len() as u64;
/// We leave this much of a file system free, or a twentieth of a small one.
const HEADROOM_BYTES: u64 = 256 << 20;

pub(super) struct Budget {
    bytes: u64,
    /// The blocks at the last listing, with the next to go at the end. Uses only move forward in
    /// time, so one that is unchanged is still older than all that were put or used since.
    victims: Option<Vec<Listed>>,
}

impl Budget {
    pub fn new(bytes: u64) -> Self {
        let files = FIXED_FILES + NOTE_KINDS * notes_within(bytes);
        Self { bytes: bytes.saturating_sub(files * SECTOR_BYTES), victims: None }
    }

    /// What is left for blocks.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Makes room for a file of `bytes` bytes and books it. False if that is not possible.
    pub fn reserve(
        &mut self,
        layout: &Layout,
        ledger: &mut Ledger,
        bytes: u64,
        visit: &Visit,
    ) -> io::Result<bool> {
        let needed = charge(bytes);
        if needed > self.bytes {
            return Ok(false);
        }
        // A process counts for itself once, in case files came or went without the ledger.
        let (mut used, mut victims, mut fresh) = match (ledger.bytes, self.victims.take()) {
            (Some(used), Some(victims)) => (used, victims, false),
            _ => count(layout).map(|(used, victims)| (used, victims, true))?,
        };
        let mut spare = spare_space(layout.dir())?;
        let fits = loop {
            if used + needed <= self.bytes && needed <= spare {
                break true;
            }
            match victims.pop() {
                Some(victim) if visit.path.contains(&victim.id) => {}
                Some(victim) => {
                    let freed = evict(layout, &victim);
                    (used, spare) = (used.saturating_sub(freed), spare.saturating_add(freed));
                }
                None if fresh => break false,
                None => ((used, victims), fresh) = (count(layout)?, true),
            }
        };
        self.victims = Some(victims);
        ledger.bytes = Some(if fits { used + needed } else { used });
        Ok(fits)
    }
}

/// How many notes of each kind a folder with this budget keeps. One without blocks has all room.
pub(super) fn notes_within(budget: u64) -> u64 {
    if budget == 0 { 256 } else { (budget >> 19).clamp(2, 256) }
}

/// Gives back what was booked for a file that was removed, or not published.
pub(super) fn release(ledger: &mut Ledger, bytes: u64) {
    ledger.bytes = ledger.bytes.map(|used| used.saturating_sub(charge(bytes)));
}

/// Makes a draft at its full size, so that a count includes it, and locked while its writer lives.
pub(super) fn create_draft(path: &Path, bytes: u64) -> io::Result<File> {
    let file = layout::options().write(true).create_new(true).open(path)?;
    let prepared = file.try_lock().map_err(io::Error::from).and_then(|()| file.set_len(bytes));
    prepared.inspect_err(|_| drop(fs::remove_file(path)))?;
    Ok(file)
}

/// What a file takes on disk, with its entry in the folder.
fn charge(bytes: u64) -> u64 {
    if bytes == 0 { 0 } else { (bytes + 256).next_multiple_of(SECTOR_BYTES) }
}

/// The folder's size, and its blocks with the next to go at the end. Removes abandoned drafts.
fn count(layout: &Layout) -> io::Result<(u64, Vec<Listed>)> {
    let mut blocks = layout.list_blocks()?;
    blocks.sort_unstable_by_key(|block| (Reverse(block.used), block.id.start));
    let mut used = blocks.iter().map(|block| charge(block.bytes)).sum();
    for (path, bytes) in layout.list_drafts()? {
        let abandoned = layout::options().open(&path).is_ok_and(|file| file.try_lock().is_ok());
        if !abandoned || fs::remove_file(&path).is_err() {
            used += charge(bytes);
        }
    }
    Ok((used, blocks))
}

/// Removes a block unless it was used since it was listed, and returns the bytes freed.
fn evict(layout: &Layout, victim: &Listed) -> u64 {
    let path = layout.block_path(victim.id);
    let used = fs::symlink_metadata(&path).and_then(|metadata| metadata.modified());
    let removed = used.is_ok_and(|used| used == victim.used) && fs::remove_file(&path).is_ok();
    if removed { charge(victim.bytes) } else { 0 }
}

/// How much more the file system can take without being filled by us.
fn spare_space(dir: &Path) -> io::Result<u64> {
    let space = rustix::fs::statvfs(dir)?;
    let (total, free) = (space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize);
    // Some file systems report no size at all.
    Ok(if total == 0 { u64::MAX } else { free.saturating_sub(HEADROOM_BYTES.min(total / 20)) })
}
