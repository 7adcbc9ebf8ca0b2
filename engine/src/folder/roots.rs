//! The notes that belong to a root. A process writes those of its own roots again if they are lost.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::layout::{FINGERPRINT, VERDICT};
use super::{Folder, Notes};
use crate::{Fingerprint, Key};

/// The notes for the roots of this process, by kind.
pub(super) type OwnNotes = Mutex<BTreeMap<(Key, &'static str), Vec<u8>>>;

impl Folder {
    /// What self-tests have found, each under the key of all that it depends on.
    pub fn verdicts(&self) -> Notes<'_> {
        self.notes(VERDICT)
    }

    /// Whether a root's rows are those of a process with this fingerprint. `None` if it has none.
    pub(crate) fn has_fingerprint(&self, root: Key, fingerprint: &Fingerprint) -> Option<bool> {
        let own = || self.own_notes.lock().get(&(root, FINGERPRINT)).cloned();
        self.notes(FINGERPRINT).get(root).or_else(own).map(|note| fingerprint.agrees_with(&note))
    }

    /// Makes a root's fingerprint one of our notes. A root that has none gets this one.
    pub(crate) fn keep_fingerprint(&self, root: Key, fingerprint: &Fingerprint) {
        let noted = self.notes(FINGERPRINT).get(root);
        let own = || self.own_notes.lock().get(&(root, FINGERPRINT)).cloned();
        let note = noted.clone().or_else(own).unwrap_or_else(|| fingerprint.to_note());
        self.keep_note(FINGERPRINT, root, note, noted);
    }

    /// Makes a note one of ours, and writes it unless it is the one that was just `noted` there.
    pub(super) fn keep_note(
        &self,
        kind: &'static str,
        root: Key,
        note: Vec<u8>,
        noted: Option<Vec<u8>>,
    ) {
        if noted.as_ref() != Some(&note) {
            self.notes(kind).put(root, &note);
        }
        self.own_notes.lock().insert((root, kind), note);
    }

    /// Writes our notes for this root again if they are lost, or those for all roots.
    pub(super) fn restore_notes(&self, only: Option<Key>) {
        // The lock is not held over file calls.
        let own_notes = self.own_notes.lock().clone();
        for ((root, kind), note) in own_notes {
            if only.is_none_or(|only| only == root) && self.notes(kind).get(root).is_none() {
                self.notes(kind).put(root, &note);
            }
        }
    }
}
