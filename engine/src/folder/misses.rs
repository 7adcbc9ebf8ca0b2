//! Notes of recent misses, for `kvkeep why`. Each is a root, and records that one process has added.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{io, process};

use super::layout::{Layout, MISSES};
use super::{Excerpt, Folder, ledger, notes};
use crate::eviction::Clears;
use crate::{Key, KeyBuilder};

/// A note has room for this much, beside its own fields.
const MAX_VALUE_BYTES: usize = 4000;

/// Adds records to a folder's notes. Its calls block.
pub struct MissWriter {
    /// With the process's id, this tells our notes from those of other processes.
    created: i64,
    /// How many notes have been filled.
    filled: i64,
}

/// What a folder has noted of misses.
pub struct MissNotes {
    layout: Layout,
    clears: Clears,
    /// The root and the records of each note.
    pub notes: Vec<(Key, Vec<u8>)>,
}

impl Default for MissWriter {
    fn default() -> Self {
        Self { created: UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64, filled: 0 }
    }
}

impl MissWriter {
    /// Adds to our latest note of a root, as the folder has it, so that nothing returns after a
    /// clear. A folder that has been deleted is left to the next block to make again.
    pub fn add(&mut self, folder: &Folder, root: Key, records: impl Iterator<Item = Vec<u8>>) {
        if !folder.layout.notes_dir().exists() {
            return;
        }
        let notes = folder.notes(MISSES);
        let mut value = notes.get(self.key(root)).unwrap_or_else(|| root.0.into());
        for record in records {
            if value.len() + record.len() > MAX_VALUE_BYTES {
                notes.put(self.key(root), &value);
                self.filled += 1;
                value = root.0.into();
            }
            value.extend(record);
        }
        notes.put(self.key(root), &value);
    }

    fn key(&self, root: Key) -> Key {
        let mut key = KeyBuilder::new("misses");
        key.bytes(root.0).number(process::id().into()).number(self.created).number(self.filled);
        key.finish()
    }
}

impl MissNotes {
    /// Reads them, and changes nothing. A folder that does not exist has none.
    pub fn read(dir: &Path) -> io::Result<Self> {
        let layout = Layout::of_cache(dir)?;
        let clears = ledger::read_unlocked(&layout).map(|ledger| ledger.clears).unwrap_or_default();
        let files = notes::list(&layout)?.into_iter().filter(|note| note.kind == MISSES);
        let notes = files.filter_map(|note| {
            let value = note.read().ok()?;
            split(&value).map(|(root, records)| (root, records.into()))
        });
        Ok(Self { notes: notes.collect(), layout, clears })
    }

    /// Whether a clear covers a request that ended at this time.
    pub fn is_cleared(&self, root: Key, ended: SystemTime) -> bool {
        self.clears.cover(root, ended)
    }

    /// An excerpt's text, if the folder holds its tokens.
    pub fn text_of(&self, excerpt: &Excerpt) -> Option<Vec<u8>> {
        excerpt.read(&self.layout)
    }
}

/// A note's root, and its records.
pub(super) fn split(value: &[u8]) -> Option<(Key, &[u8])> {
    value.split_first_chunk().map(|(root, records)| (Key(*root), records))
}
