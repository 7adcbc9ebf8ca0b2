//! The folder as a tier: opens, stamps, writes and removes blocks' files.

use std::cell::RefMut;
use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use super::block_file::{self, BlockFile};
use super::header_cache::FileIdentity;
use super::ledger::{self, Locked};
use super::sums::Totals;
use super::{Folder, layout, stamp};
use crate::tier::{Access, Block, OpenBlock, Put, Tier};
use crate::{BlockId, Prefix, eviction};

impl Tier for Folder {
    fn name(&self) -> &'static str {
        "disk"
    }

    fn budget(&self) -> u64 {
        self.limit.lock().bytes()
    }

    fn open(&self, id: BlockId) -> Option<Box<dyn OpenBlock>> {
        Some(Box::new(self.open_file(id)?))
    }

    fn matching(&self, id: BlockId, prefix: &Prefix) -> Option<usize> {
        let file = FileIdentity::of(&self.unexpired(&self.layout.block_path(id), id)?);
        let known =
            self.header_cache.lock().get(id, file).map(|tokens| prefix.matching(id.start, tokens));
        known.or_else(|| Some(prefix.matching(id.start, self.open(id)?.tokens())))
    }

    fn touch(&self, id: BlockId, access: &Access) {
        if let Ok(mut path) = self.path_of(access)
            && !path.contains(id)
            && let Ok(metadata) = fs::symlink_metadata(self.layout.block_path(id))
            && let Ok(stamp) = metadata.modified()
        {
            let priority = stamp::priority(stamp, path.began());
            path.pass(id, self.share(metadata.len()), priority);
            self.store_stamps(&mut path, access.time);
        }
    }

    fn put(&self, block: &Block<'_>, access: &Access) -> io::Result<Put> {
        self.restore_notes(Some(block.root));
        let put = self.write(block, access);
        Put::count(put.as_ref().ok(), self.name(), block.payload.len());
        put.map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", self.layout.dir().display()))
        })
    }

    fn remove(&self, id: BlockId) -> io::Result<()> {
        let path = self.layout.block_path(id);
        self.with_ledger(|locked| {
            if let Ok(metadata) = fs::symlink_metadata(&path) {
                self.drop_file(locked, id, metadata.len(), metadata.modified()?);
            }
            Ok(())
        })
    }
}

impl Folder {
    /// As [`Tier::open`].
    pub(crate) fn open_file(&self, id: BlockId) -> Option<BlockFile> {
        let path = self.layout.block_path(id);
        let file = FileIdentity::of(&self.unexpired(&path, id)?);
        let Some(block) = BlockFile::open(path, id) else {
            self.header_cache.lock().forget(id);
            return None;
        };
        self.header_cache.lock().insert(id, file, block.tokens());
        Some(block)
    }

    /// A block's metadata. One that has expired is deleted, so that it can be put again.
    fn unexpired(&self, path: &Path, id: BlockId) -> Option<Metadata> {
        let metadata = fs::symlink_metadata(path).ok()?;
        let has_expired =
            || metadata.modified().is_ok_and(|it| self.retention.has_expired(id, stamp::used(it)));
        // Another process may have pinned it.
        if self.retention.expiry.is_some() && has_expired() && !self.read_pins().cover(id) {
            // The ledger's lock could keep inference waiting.
            self.delete(id, metadata.modified().ok()?);
            return None;
        }
        Some(metadata)
    }

    /// A ledger that has no time yet gets one.
    fn path_of<'a>(&self, access: &'a Access) -> io::Result<RefMut<'a, eviction::Path>> {
        let mut slot = access.path_in(self);
        if slot.is_none() {
            let ledger = ledger::peek(&self.layout);
            let policy = ledger.map_or_else(|| self.with_ledger(|it| Ok(it.ledger)), Ok)?.policy;
            let request = self.requests.lock().find(access.sent, &policy);
            *slot = Some(eviction::Path::new(request, &policy));
        }
        Ok(RefMut::map(slot, Option::get_or_insert_default))
    }

    pub(super) fn stamp_of(&self, id: BlockId) -> io::Result<SystemTime> {
        fs::symlink_metadata(self.layout.block_path(id))?.modified()
    }

    /// Another process may have given a block a better priority meanwhile, and so may its children.
    fn store_stamps(&self, path: &mut eviction::Path, time: SystemTime) {
        let began = path.began();
        for &(id, priority) in path.take_changes() {
            let Ok(before) = self.stamp_of(id) else { continue };
            let known = stamp::priority(before, priority.tick);
            let merged = priority.over(known, began);
            let after = stamp::new(time, merged);
            // Among equals the earlier second goes first, and that must not be a parent's.
            if merged != known || after > before {
                // A block that cannot be stamped is merely dropped sooner.
                let _ = stamp::set(&self.layout.block_path(id), after);
            }
        }
    }

    /// There is no `fsync`: after a power cut, the checksums tell which files are whole.
    fn write(&self, block: &Block<'_>, access: &Access) -> io::Result<Put> {
        let time = access.time;
        if self.stamp_of(block.id).is_ok() {
            return Ok(Put::Taken);
        }
        let path = &mut *self.path_of(access)?;
        let header = block_file::header(block);
        let bytes = (header.len() + block.payload.len()) as u64;
        let temp_file = self.layout.new_temp_file_path();
        self.read_pins();
        let Some(mut file) =
            self.make_room(block.id, bytes, path, || layout::create_temp_file(&temp_file, bytes))?
        else {
            return Ok(Put::Full);
        };
        let written = file.write_all(&header).and_then(|()| file.write_all(block.payload));
        let put = written.and_then(|()| {
            self.with_ledger(|locked| {
                // Under the lock, so that a clear either finds the file or keeps it out.
                if locked.ledger.clears.cover(block.root, access.sent) {
                    return Ok(Put::Full);
                }
                self.publish(locked, &temp_file, (block.id, bytes), path, time)
            })
        });
        if matches!(put, Ok(Put::Stored)) {
            self.store_stamps(path, time);
        } else {
            let _ = fs::remove_file(&temp_file);
        }
        put
    }

    /// Gives a temp file its priority and its name.
    fn publish(
        &self,
        locked: &mut Locked,
        temp_file: &Path,
        (id, bytes): (BlockId, u64),
        path: &mut eviction::Path,
        time: SystemTime,
    ) -> io::Result<Put> {
        if self.stamp_of(id).is_ok() {
            return Ok(Put::Taken);
        }
        if path.last().is_some_and(|parent| self.stamp_of(parent).is_err()) {
            return Ok(Put::Full);
        }
        let target = self.layout.block_path(id);
        fs::rename(temp_file, &target)?;
        locked.ledger.add(Totals::of(id, bytes));
        self.written.fetch_add(1, Ordering::Relaxed);
        let evicted = locked.recall(self.history(), id);
        let priority = path.add(id, self.share(bytes), evicted, &mut locked.ledger.policy);
        let _ = stamp::set(&target, stamp::new(time, priority));
        Ok(Put::Stored)
    }
}
