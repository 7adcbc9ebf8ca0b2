//! The small files beside the blocks: notes, pins and the ledger.

use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use crate::Key;
use crate::folder::damage::Unusable;
use crate::folder::layout::{FINGERPRINT, LABEL, Layout, MISSES};
use crate::folder::{ledger, misses, notes, pins};

/// One of them, read and verified.
pub(super) struct Record {
    pub path: PathBuf,
    pub verdict: Result<Purpose, Unusable>,
}

/// What a sound one is for.
pub(super) enum Purpose {
    /// It describes or pins this root's blocks.
    Root(Key),
    /// It has misses of this root, and was last added to at this time.
    Misses(Key, Option<SystemTime>),
    /// It is another kind of note.
    Note,
    Ledger,
}

pub(super) fn read_all(layout: &Layout) -> io::Result<Vec<Record>> {
    let notes = notes::list(layout)?.into_iter().map(|note| {
        let purpose = |value: Vec<u8>| match (note.kind, misses::split(&value)) {
            (LABEL | FINGERPRINT, _) => Purpose::Root(note.key),
            (MISSES, Some((root, _))) => Purpose::Misses(root, note.used),
            _ => Purpose::Note,
        };
        Record { verdict: note.read().map(purpose), path: note.path }
    });
    let pins = layout.list_pins()?.into_iter().map(|key| Record {
        path: layout.pin_path(key),
        verdict: pins::read(layout, key).map(|pin| Purpose::Root(pin.root)),
    });
    let verdict = ledger::examine(layout).map(|()| Purpose::Ledger);
    Ok(notes.chain(pins).chain([Record { path: layout.ledger_path(), verdict }]).collect())
}
