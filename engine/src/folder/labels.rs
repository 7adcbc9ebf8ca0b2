//! Labels: notes that say what a root stands for. No lookup reads them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

use super::layout::{LABEL, Layout};
use super::notes::NoteFile;
use super::{Folder, Record, notes};
use crate::{Key, KeyBuilder};

/// A longer text is cut, so that a label fits a note.
const MAX_TEXT_BYTES: usize = 640;
const TEXTS: usize = 6;

/// What the blocks of one root belong to. A text that is not known is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    /// The identity of the model's first file.
    pub model_identity: Key,
    /// See [`Self::key_of_namespace`].
    pub namespace_key: Key,
    /// The path that this file was last loaded by.
    pub model_path: String,
    /// The name in the model's metadata.
    pub model_name: String,
    /// The namespace.
    pub namespace: String,
    /// How rows are encoded in the blocks.
    pub store_type: String,
    /// The element types of the KV cache.
    pub cache_type: String,
    /// llama.cpp's version and commit.
    pub llama_version: String,
    /// The first release wrote none, and a draft head has none.
    pub record: Option<Record>,
}

impl Label {
    /// Stands for all of a namespace, whose text may be cut.
    pub fn key_of_namespace(namespace: &str) -> Key {
        KeyBuilder::new("namespace").bytes(namespace).finish()
    }

    fn to_note(&self) -> Vec<u8> {
        let mut note = [self.model_identity.0, self.namespace_key.0].concat();
        for text in [
            &self.model_path,
            &self.model_name,
            &self.namespace,
            &self.store_type,
            &self.cache_type,
            &self.llama_version,
        ] {
            note.extend(text.bytes().filter(|byte| *byte != 0).take(MAX_TEXT_BYTES).chain([0]));
        }
        note.extend(self.record.into_iter().flat_map(Record::to_bytes));
        note
    }

    fn from_note(note: &[u8]) -> Option<Self> {
        let (model, rest) = note.split_first_chunk()?;
        let (namespace, texts) = rest.split_first_chunk()?;
        let mut fields = texts.splitn(TEXTS + 1, |byte| *byte == 0);
        let mut text = || fields.next().map(|text| String::from_utf8_lossy(text).into());
        Some(Self {
            model_identity: Key(*model),
            namespace_key: Key(*namespace),
            model_path: text()?,
            model_name: text()?,
            namespace: text()?,
            store_type: text()?,
            cache_type: text()?,
            llama_version: text()?,
            record: fields.next().and_then(Record::from_bytes),
        })
    }
}

/// The labels that can be read, by their roots.
pub(super) fn read_all(layout: &Layout) -> io::Result<BTreeMap<Key, Label>> {
    let notes = notes::list(layout)?.into_iter().filter(|note| note.kind == LABEL);
    Ok(notes.filter_map(|note| Some((note.key, Label::from_note(&note.read().ok()?)?))).collect())
}

impl Folder {
    /// The roots that have a record, the one that was claimed last first.
    pub(crate) fn records(&self) -> Vec<(Key, Record)> {
        let mut notes = notes::list(&self.layout).unwrap_or_default();
        notes.retain(|note| note.kind == LABEL);
        notes.sort_unstable_by_key(|note| Reverse(note.used));
        let record = |note: &NoteFile| Label::from_note(&note.read().ok()?)?.record;
        notes.iter().filter_map(|note| Some((note.key, record(note)?))).collect()
    }

    /// Labels a root's blocks, and does so again whenever the label turns out to be lost.
    /// A process that has only pools needs it too, so that a clear can choose its model.
    pub fn label(&self, root: Key, label: &Label) {
        self.keep_note(LABEL, root, label.to_note(), self.notes(LABEL).get(root));
    }
}
