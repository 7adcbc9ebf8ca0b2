//! Keeps the folder within its budget, and the disk from filling up.
//!
//! Files are dropped under the ledger's lock, a few at a time. They are chosen outside it, by a
//! [`VictimScan`] of this process's own. A write only makes room for itself, and leaves a folder
//! that is far too large to a [`Shrink`].

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{io, mem, thread};

use super::Folder;
use super::block_file::BlockFile;
use super::damage::{self, Unusable};
use super::disk::Kept;
use super::layout::{self, charge};
use super::ledger::{self, Locked};
use super::limit::Limit;
use super::stamp;
use super::sums::Totals;
use super::victim_scan::{STEP_FILES, Victim, VictimScan, Victims};
use crate::BlockId;
use crate::counters::{self, Counter};
use crate::eviction::{self, Priority};
use crate::tier::Tier;

/// Others get the lock after this many files are dropped, or after this time.
const ROUND_FILES: usize = 128;
const ROUND_TIME: Duration = Duration::from_millis(20);
/// A write advances a running scan by this many files. It need not wait for the scan to end,
/// so the folder may exceed its budget by one file in this many.
const FILES_PER_WRITE: u64 = 1024;
/// A write drops at most this many times its own size, so that a folder also shrinks under load.
const MAX_EVICTION_FACTOR: u64 = 2;
/// A write starts a shrink if the folder is too large by one part in this many of its budget.
const EXCESS_PARTS: u64 = 32;
/// A list of victims is made anew once one part in this many of the budget has been added.
const RESCAN_PARTS: u64 = 64;
/// Others may take all victims of a scan first, so one that finds none is tried again.
const MAX_EMPTY_SCANS: usize = 3;

/// What a process knows of the next files to go, and of the disk.
#[derive(Default)]
pub(super) struct Evictor {
    scan: Option<VictimScan>,
    victims: Option<Victims>,
    pub shrink: Option<Shrink>,
    kept: Kept,
    /// Whether the log has said that the disk sets the limit.
    has_warned: bool,
}

/// A shrink that is under way.
pub(super) struct Shrink {
    /// The second in which it began. What has been used since then goes last.
    pub began: u64,
    pub progress: SearchProgress,
    pub needs_scan: bool,
}

impl Shrink {
    pub fn new() -> Self {
        let began = stamp::seconds(SystemTime::now());
        Self { began, progress: SearchProgress::default(), needs_scan: false }
    }
}

/// A search for room.
pub(super) struct Search<'a> {
    folder: &'a Folder,
    evictor: &'a mut Evictor,
    path: &'a eviction::Path,
    /// A shrink has none.
    incoming: Option<Incoming>,
    progress: &'a mut SearchProgress,
}

/// The block that a write needs room for.
#[derive(Clone, Copy)]
struct Incoming {
    id: BlockId,
    needed: u64,
}

/// What a search has done so far.
#[derive(Clone, Copy, Default)]
pub(super) struct SearchProgress {
    /// Whether it has taken a step of a victim scan.
    has_looked: bool,
    /// The victim scans that have ended since it last dropped a file, if any has.
    empty_scans: Option<usize>,
    /// All that it has dropped, and the part of it that was for the budget's sake.
    dropped: u64,
    pub freed: u64,
}

/// How one hold of the ledger's lock ended.
pub(super) enum Round<T> {
    Fits(T),
    /// Nothing is left that may be dropped, or the incoming block gives way.
    Full,
    Paused,
    NeedsScan,
}

impl Evictor {
    pub fn is_scanning(&self) -> bool {
        self.scan.is_some()
    }
}

impl Folder {
    /// Makes room for a file of `bytes` bytes, and calls `take` under the lock once there is. Returns
    /// what that returned, unless there is no room.
    pub(super) fn make_room<T>(
        &self,
        id: BlockId,
        bytes: u64,
        path: &eviction::Path,
        take: impl Fn() -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        let needed = charge(bytes);
        if needed > self.room() {
            return Ok(None);
        }
        let evictor = &mut *self.evictor.lock();
        let progress = &mut SearchProgress::default();
        let incoming = Some(Incoming { id, needed });
        let mut search = Search { folder: self, evictor, path, incoming, progress };
        loop {
            match self.with_ledger(|locked| search.round(locked, &take))? {
                Round::Fits(taken) => return Ok(Some(taken)),
                Round::Full => return Ok(None),
                Round::Paused => thread::sleep(2 * ledger::POLL),
                Round::NeedsScan => search.scan()?,
            }
        }
    }

    /// Advances the victim scan by this many files, or starts one. True if it has ended.
    pub(super) fn scan_step(&self, evictor: &mut Evictor, files: u64) -> io::Result<bool> {
        let start = |locked: &mut Locked| {
            self.sweep_temp_files()?;
            let spared_from = evictor.shrink.as_ref().map(|shrink| shrink.began);
            VictimScan::start(&self.layout, locked.ledger, self.retention.pins(), spared_from)
        };
        let (mut scan, files) = match evictor.scan.take() {
            Some(scan) => (scan, files),
            // The first step is a whole one, which is all that a small folder takes.
            None => (self.with_ledger(start)?, STEP_FILES),
        };
        let (expired, has_ended) = scan.step(&self.retention, files)?;
        for (round, files) in expired.chunks(ROUND_FILES).enumerate() {
            if round > 0 {
                thread::sleep(2 * ledger::POLL);
            }
            self.with_ledger(|locked| {
                let left =
                    files.iter().filter(|it| !self.drop_file(locked, it.id, it.bytes, it.stamp));
                for file in left {
                    scan.totals += Totals::of(file.id, file.bytes);
                }
                Ok(())
            })?;
        }
        if has_ended {
            self.with_ledger(|locked| {
                locked.ledger.settle(&scan.ledger, scan.totals);
                self.measure(&mut locked.ledger);
                Ok(())
            })?;
            evictor.victims = Some(scan.finish(self.room()));
        } else {
            evictor.scan = Some(scan);
        }
        Ok(has_ended)
    }

    /// Removes the temp files of writers that have died. The caller holds the ledger's lock.
    pub(super) fn sweep_temp_files(&self) -> io::Result<()> {
        for path in self.layout.list_temp_files()? {
            if layout::options().open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
                let _ = fs::remove_file(&path);
            }
        }
        Ok(())
    }

    /// Deletes a block, unless it has a new stamp by now, or a later release wrote it.
    pub(super) fn delete(&self, id: BlockId, stamp: SystemTime) -> bool {
        let path = self.layout.block_path(id);
        !matches!(BlockFile::examine(&path, id), Err(Unusable::Newer))
            && self.stamp_of(id).is_ok_and(|present| present == stamp)
            && damage::vacate(&path).is_ok()
    }

    /// As [`Self::delete`], and tells the ledger.
    pub(super) fn drop_file(
        &self,
        locked: &mut Locked,
        id: BlockId,
        bytes: u64,
        stamp: SystemTime,
    ) -> bool {
        let is_dropped = self.delete(id, stamp);
        if is_dropped {
            locked.ledger.subtract(Totals::of(id, bytes));
        }
        is_dropped
    }
}

impl<'a> Search<'a> {
    pub fn for_shrink(
        folder: &'a Folder,
        evictor: &'a mut Evictor,
        path: &'a eviction::Path,
        progress: &'a mut SearchProgress,
    ) -> Self {
        Self { folder, evictor, path, incoming: None, progress }
    }

    /// Advances the victim scan by one step.
    pub fn scan(&mut self) -> io::Result<()> {
        self.progress.has_looked = true;
        let files = if self.incoming.is_some() { FILES_PER_WRITE } else { STEP_FILES };
        if self.folder.scan_step(self.evictor, files)? {
            *self.progress.empty_scans.get_or_insert(0) += 1;
        }
        Ok(())
    }

    /// Evicts some files under the lock, and calls `take` if there is room then.
    pub fn round<T>(
        &mut self,
        locked: &mut Locked,
        take: impl Fn() -> io::Result<T>,
    ) -> io::Result<Round<T>> {
        // Each process counts a small folder once, as files may have been changed in place.
        let is_first = self.evictor.victims.is_none() && locked.ledger.totals.files() < STEP_FILES;
        let needs_count = is_first || locked.ledger.is_in_doubt();
        if !needs_count {
            self.folder.measure(&mut locked.ledger);
        }
        let (over_budget, over_disk) = self.excess(locked)?;
        let excess = over_budget.max(over_disk);
        let due = self.incoming.map_or(u64::MAX, |it| MAX_EVICTION_FACTOR * it.needed);
        let mut lack = excess.min(due.saturating_sub(self.progress.dropped));

        let pins = self.folder.retention.pins();
        let victims = &mut self.evictor.victims;
        if let Some(victims) = victims.as_mut().filter(|it| !Arc::ptr_eq(&it.pins, &pins)) {
            victims.list.clear();
        }
        // Blocks that have come since a victim scan may be due before those that it found.
        let added = |it: &Victims| locked.ledger.added.charged.wrapping_sub(it.added);
        let is_stale =
            victims.as_ref().is_none_or(|it| added(it) >= self.folder.budget() / RESCAN_PARTS);
        let is_far_over = excess - lack > self.folder.budget() / EXCESS_PARTS;
        if !self.progress.has_looked && (needs_count || lack > 0 && is_stale && !is_far_over) {
            return Ok(Round::NeedsScan);
        }
        if is_far_over {
            self.evictor.shrink.get_or_insert_with(Shrink::new);
        }

        let enough = self.progress.freed.saturating_add(over_budget);
        let began = Instant::now();
        for _ in 0..ROUND_FILES {
            if lack == 0 {
                return take().map(Round::Fits);
            }
            if began.elapsed() > ROUND_TIME {
                break;
            }
            let Some(victim) = self.next_victim() else {
                return if self.progress.has_looked && self.evictor.is_scanning() && over_disk == 0 {
                    take().map(Round::Fits)
                } else if self.progress.empty_scans >= Some(MAX_EMPTY_SCANS) {
                    Ok(Round::Full)
                } else {
                    Ok(Round::NeedsScan)
                };
            };
            let Some(bytes) = self.evict(locked, victim) else { return Ok(Round::Full) };
            self.progress.dropped += bytes;
            self.progress.freed += if self.progress.freed < enough { bytes } else { 0 };
            lack = lack.saturating_sub(bytes);
        }
        Ok(Round::Paused)
    }

    /// By how much the folder would exceed its budget, and by how much what it may take of its disk.
    fn excess(&mut self, locked: &Locked) -> io::Result<(u64, u64)> {
        let layout = &self.folder.layout;
        let needed = self.incoming.map_or(0, |it| it.needed);
        let used = locked.ledger.totals.charged.saturating_add(layout.transient_bytes()?);
        let is_unmeasured = *self.folder.limit.lock() == Limit::Unmeasured;
        let room = if is_unmeasured { u64::MAX } else { self.folder.room() };
        let over_budget = used.saturating_add(needed).saturating_sub(room);
        let disk = (self.folder.disk)(layout.dir())?;
        self.evictor.kept.follow(used);
        let over_disk = disk.shortfall(used, needed, self.evictor.kept)?;
        if over_disk > over_budget && !mem::replace(&mut self.evictor.has_warned, true) {
            let dir = layout.dir().display();
            let free = disk.free >> 20;
            log::warn!(
                "the disk of {dir} has only {free} MiB free, so the cache keeps less than --disk \
                 allows, or nothing; make room, or choose another --dir"
            );
        }
        Ok((over_budget, over_disk))
    }

    /// A recent block may have got a child without a new stamp, so only a scan that this search ran
    /// can tell that it is next.
    fn next_victim(&mut self) -> Option<Victim> {
        let is_fresh = self.progress.empty_scans.is_some();
        self.evictor.victims.as_mut()?.list.pop_if(|victim| is_fresh || !victim.rank.is_recent)
    }

    /// Returns the bytes that were freed, or `None` if the incoming block gives way to the victim.
    fn evict(&mut self, locked: &mut Locked, victim: Victim) -> Option<u64> {
        let folder = self.folder;
        let id = victim.id;
        if self.path.contains(id) || folder.retention.is_guarded(id) {
            return Some(0);
        }
        let priority = stamp::priority(victim.stamp, locked.ledger.policy.now());
        if folder.stamp_of(id).is_ok_and(|stamp| stamp == victim.stamp)
            && self.gives_way(locked, priority)
        {
            self.evictor.victims.as_mut()?.list.push(victim);
            return None;
        }
        if !folder.drop_file(locked, id, victim.bytes, victim.stamp) {
            return Some(0);
        }
        locked.ledger.policy.evict(folder.share(victim.bytes), priority);
        locked.remember(folder.history(), id, priority);
        counters::add(Counter::Evictions(folder.name()), 1);
        self.progress.empty_scans = self.progress.empty_scans.map(|_| 0);
        Some(charge(victim.bytes))
    }

    /// Whether the incoming block stays out for a victim's sake, which the history then notes.
    fn gives_way(&self, locked: &Locked, victim: Priority) -> bool {
        let history = self.folder.history();
        let incoming = self.incoming.filter(|it| !self.folder.retention.protects(it.id));
        let Some(Incoming { id, .. }) = incoming else { return false };
        let evicted = locked.recall(history, id);
        let own = self.path.gives_way(id, evicted, victim, &locked.ledger.policy);
        own.inspect(|own| locked.remember(history, id, *own)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::folder::disk::Disk;
    use crate::tier::{Access, Block, Put};
    use crate::{Key, Prefix, Token};

    fn with_free<const MIB: u64>(_: &Path) -> io::Result<Disk> {
        Ok(Disk { total: 500 << 30, free: MIB << 20 })
    }

    fn id(token: Token) -> BlockId {
        let mut prefix = Prefix::new(Key([0; 32]));
        prefix.extend(&[token]);
        prefix.block_at(0)
    }

    fn put(folder: &Folder, token: Token) -> Result<Put, io::ErrorKind> {
        let block = Block {
            root: Key([0; 32]),
            id: id(token),
            parent_link: Default::default(),
            tokens: &[token],
            payload: &[0; 64],
        };
        folder.put(&block, &Access::at(SystemTime::now())).map_err(|error| error.kind())
    }

    #[test]
    fn a_disk_that_others_fill_stops_the_growth_with_a_warning_and_empties_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let mut folder =
            Folder { disk: with_free::<9000>, ..Folder::open(dir.path(), 1 << 30).unwrap() };
        let kept = |folder: &Folder| (0..9).filter(|it| folder.open(id(*it)).is_some()).count();
        for token in 0..4 {
            assert_eq!(put(&folder, token), Ok(Put::Stored));
        }
        assert!(!folder.evictor.lock().has_warned);

        folder.disk = with_free::<0>;
        assert_eq!(folder.trim().unwrap(), 0);
        assert_eq!((put(&folder, 4), kept(&folder)), (Err(io::ErrorKind::StorageFull), 4));

        folder.disk = with_free::<100>;
        assert_eq!(folder.trim().unwrap(), 0);
        assert_eq!((put(&folder, 4), kept(&folder)), (Ok(Put::Stored), 4));
        assert!(folder.evictor.lock().has_warned);

        folder.disk = with_free::<9000>;
        assert_eq!((put(&folder, 5), kept(&folder)), (Ok(Put::Stored), 5));
    }
}
