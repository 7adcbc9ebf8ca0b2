//! Notes: small facts that are costly to find out again, such as a model's identity.

use std::fs;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use super::layout::{self, Layout};
use crate::Key;
use crate::checksum::{seal, unseal};

const MAX_NOTE_BYTES: u64 = 4096;

/// The notes of one kind. Any of them may be lost at any time.
pub struct Notes<'a> {
    layout: &'a Layout,
    kind: &'static str,
    limit: usize,
}

impl<'a> Notes<'a> {
    pub(super) fn new(layout: &'a Layout, kind: &'static str, limit: usize) -> Self {
        Self { layout, kind, limit }
    }

    /// What was noted under `key`.
    pub fn get(&self, key: Key) -> Option<Vec<u8>> {
        let file = layout::options().open(self.path(key)).ok()?;
        let mut sealed = Vec::new();
        (&file).take(MAX_NOTE_BYTES).read_to_end(&mut sealed).ok()?;
        let value = unseal(&sealed)?.strip_prefix(&key.0)?;
        let _ = file.set_modified(SystemTime::now());
        Some(value.to_vec())
    }

    /// Notes a value, and forgets the oldest notes if there are too many.
    pub fn put(&self, key: Key, value: &[u8]) {
        // A note that is lost only means that its fact is found out again.
        let _ = self.write(key, value).and_then(|()| self.prune());
    }

    fn path(&self, key: Key) -> PathBuf {
        self.layout.notes_dir().join(format!("{key}.{}", self.kind))
    }

    fn write(&self, key: Key, value: &[u8]) -> io::Result<()> {
        let draft = self.layout.new_draft_path();
        let mut file = layout::options().write(true).create_new(true).open(&draft)?;
        file.try_lock()?;
        file.write_all(&seal(&[&key.0, value].concat()))?;
        fs::rename(&draft, self.path(key))
    }

    fn prune(&self) -> io::Result<()> {
        let all = layout::list(&self.layout.notes_dir())?.into_iter();
        let mut notes: Vec<_> = all
            .map(|(entry, metadata)| (metadata.modified().ok(), entry.path()))
            .filter(|(_, path)| path.extension().is_some_and(|kind| kind == self.kind))
            .collect();
        notes.sort_unstable();
        notes.iter().rev().skip(self.limit).try_for_each(|(_, path)| fs::remove_file(path))
    }
}
