//! Notes: small facts that are costly to find out again, such as a model's identity.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::damage::{self, Preamble, Unusable, ensure};
use super::io_threads::IoThreads;
use super::layout::{self, Layout};
use crate::checksum::{seal, unseal};
use crate::{Key, identity};

const PREAMBLE: Preamble = Preamble::of(b'n');
/// One sector, which is what the budget sets aside for each.
const MAX_NOTE_BYTES: usize = 4096;

/// The notes of one kind. Any of them may be lost at any time, as one is whose disk does not answer.
pub struct Notes<'a> {
    pub(super) io: &'a IoThreads,
    pub(super) files: NoteFiles,
}

/// Their files.
#[derive(Clone)]
pub(super) struct NoteFiles {
    layout: Layout,
    kind: &'static str,
    limit: usize,
}

/// Whatever has a note's name.
pub(super) struct NoteFile {
    pub path: PathBuf,
    pub key: Key,
    pub kind: &'static str,
    pub used: Option<SystemTime>,
}

impl Notes<'_> {
    /// What is noted under `key` in a folder that need not exist, and is not changed.
    pub(crate) fn peek(dir: &Path, kind: &'static str, key: Key) -> Option<Vec<u8>> {
        read(&NoteFiles::new(&Layout::new(dir), kind, 0).path(key), key).ok()
    }

    /// What was noted under `key`.
    pub fn get(&self, key: Key) -> Option<Vec<u8>> {
        self.call(move |files| files.get(key))?
    }

    /// Notes a value, and forgets the oldest notes if there are too many.
    pub fn put(&self, key: Key, value: &[u8]) {
        let value = value.to_vec();
        self.call(move |files| files.put(key, &value));
    }

    /// Only receipts are needed within a request.
    fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(NoteFiles) -> T + Send + 'static,
    ) -> Option<T> {
        let files = self.files.clone();
        match files.kind {
            layout::RECEIPT => self.io.call(|| work(files)),
            _ => self.io.call_at_start(|| work(files)),
        }
    }
}

impl NoteFiles {
    pub fn new(layout: &Layout, kind: &'static str, limit: usize) -> Self {
        Self { layout: layout.clone(), kind, limit }
    }

    fn get(&self, key: Key) -> Option<Vec<u8>> {
        let path = self.path(key);
        let value = read(&path, key).ok()?;
        let _ = layout::options().open(path).and_then(|file| file.set_modified(SystemTime::now()));
        Some(value)
    }

    fn put(&self, key: Key, value: &[u8]) {
        let sealed = seal(&[bytemuck::bytes_of(&PREAMBLE), &key.0, value].concat());
        if sealed.len() > MAX_NOTE_BYTES || self.limit == 0 {
            return;
        }
        let path = self.path(key);
        match read(&path, key) {
            Err(Unusable::Newer) => return,
            Err(Unusable::Damaged(_)) => _ = damage::vacate(&path),
            _ => {}
        }
        let written = self.layout.recreating(|| self.layout.write_file(&path, &sealed));
        // A note that is lost only means that its fact is found out again.
        let _ = written.and_then(|()| self.prune());
    }

    fn path(&self, key: Key) -> PathBuf {
        self.layout.notes_dir().join(format!("{key}.{}", self.kind))
    }

    fn prune(&self) -> io::Result<()> {
        let mut notes = list(&self.layout)?;
        notes.retain(|note| note.kind == self.kind);
        notes.sort_unstable_by_key(|note| note.used);
        for note in notes.iter().rev().skip(self.limit) {
            if !matches!(note.read(), Err(Unusable::Newer)) {
                let _ = damage::vacate(&note.path);
            }
        }
        Ok(())
    }
}

impl NoteFile {
    /// Its value. This does not count as a use.
    pub fn read(&self) -> Result<Vec<u8>, Unusable> {
        read(&self.path, self.key)
    }
}

/// Makes a folder that knows what `from` knows of models: their identities, and the verdicts of
/// their self-tests. `from` is not changed.
pub fn copy_model_notes(from: &Path, to: &Path) -> io::Result<()> {
    let layout = Layout::new(to);
    layout.create()?;
    for note in list(&Layout::new(from)).unwrap_or_default() {
        if [identity::NOTE_KIND, layout::VERDICT].contains(&note.kind)
            && let Ok(value) = note.read()
        {
            NoteFiles::new(&layout, note.kind, usize::MAX).put(note.key, &value);
        }
    }
    Ok(())
}

/// The notes of all kinds. Files of other names are none of our business.
pub(super) fn list(layout: &Layout) -> io::Result<Vec<NoteFile>> {
    let notes = layout::list(&layout.notes_dir())?.into_iter().filter_map(|(entry, metadata)| {
        let (key, kind) = layout::parse_note_name(entry.file_name().to_str()?)?;
        Some(NoteFile { path: entry.path(), key, kind, used: metadata.modified().ok() })
    });
    Ok(notes.collect())
}

fn read(path: &Path, key: Key) -> Result<Vec<u8>, Unusable> {
    let mut sealed = Vec::new();
    damage::open(path)?.0.take(MAX_NOTE_BYTES as u64 + 1).read_to_end(&mut sealed)?;
    let is_later = Preamble::take_back_version(&mut sealed);
    let value = value_in(&sealed, key).map(<[u8]>::to_vec);
    if is_later { Err(Unusable::of_later_version(value)) } else { value }
}

fn value_in(sealed: &[u8], key: Key) -> Result<&[u8], Unusable> {
    let start = [bytemuck::bytes_of(&PREAMBLE), &key.0].concat();
    let record = unseal(sealed).unwrap_or_default();
    ensure(!record.is_empty(), "its checksum is wrong")?;
    ensure(record.starts_with(&start), "it is another note")?;
    Ok(&record[start.len()..])
}
