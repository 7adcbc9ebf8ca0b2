//! The recent misses, which outlive their process in the folder's notes. `kvkeep why` reads them.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use kvkeep_engine::folder::{Excerpt, MissNotes, MissWriter};
use kvkeep_engine::{Key, Store};

use crate::snapshot::Request;

/// A request that had a miss. In the folder, its text is [`Excerpt`]s.
#[derive(Clone, Debug, PartialEq)]
pub struct MissRecord<Text = Vec<u8>> {
    /// The request.
    pub request: Request,
    /// How long it took to compute its tokens.
    pub compute_time: Duration,
    /// What its rows take, if it has missed because the folder's budget is less.
    pub needed_bytes: Option<u64>,
    /// The text around its first difference from a stored prompt.
    pub difference: Difference<Text>,
}

/// Two prompts around their first different token. Neither is there unless the folder holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Difference<Text = Vec<u8>> {
    /// The bytes that both have before that token.
    pub offset: usize,
    /// The stored prompt.
    pub old: Option<Text>,
    /// The one that missed.
    pub new: Option<Text>,
}

/// Where a request's miss is to be recorded.
pub struct Destination {
    /// The tiers, from [`Store::without_gpu`].
    pub store: Store,
    /// The root of its context, if that has one.
    pub root: Option<Key>,
}

/// Gathers records, so that a busy server does not write a note for each.
#[derive(Default)]
pub(crate) struct Journal {
    writer: MissWriter,
    pending: Vec<(Destination, MissRecord<Excerpt>)>,
    written: Option<Instant>,
}

impl<Text> Default for Difference<Text> {
    fn default() -> Self {
        Self { offset: 0, old: None, new: None }
    }
}

impl Journal {
    pub fn add(&mut self, destination: Destination, record: MissRecord<Excerpt>) {
        self.pending.push((destination, record));
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Writes what is pending, unless that was done within the pause.
    pub fn write(&mut self, pause: Duration) {
        if !self.has_pending() || self.written.is_some_and(|written| written.elapsed() < pause) {
            return;
        }
        while let Some((Destination { store, root }, first)) = self.take_first() {
            let is_alike = |(other, _): &mut (Destination, _)| {
                other.root == root && std::ptr::eq(other.store.folder(), store.folder())
            };
            let others = self.pending.extract_if(.., is_alike).map(|(_, record)| record);
            let records = [first].into_iter().chain(others).map(|record| record.encode());
            self.writer.add(store.folder(), root.unwrap_or(Key([0; 32])), records);
        }
        self.written = Some(Instant::now());
    }

    fn take_first(&mut self) -> Option<(Destination, MissRecord<Excerpt>)> {
        self.has_pending().then(|| self.pending.remove(0))
    }
}

/// The misses that a folder has recorded since it was cleared, the oldest first.
pub fn recent_misses(dir: &Path) -> io::Result<Vec<MissRecord>> {
    let folder = MissNotes::read(dir)?;
    let read = |record: MissRecord<Excerpt>| {
        let MissRecord { request, compute_time, needed_bytes, difference } = record;
        let Difference { offset, old, new } = difference;
        let [old, new] = [old, new].map(|excerpt| folder.text_of(&excerpt?));
        let difference = Difference { offset, old, new };
        MissRecord { request, compute_time, needed_bytes, difference }
    };
    let mut all = Vec::new();
    for (root, note) in &folder.notes {
        let records = MissRecord::decode_all(note).into_iter();
        all.extend(records.filter(|it| !folder.is_cleared(*root, it.request.ended)).map(read));
    }
    all.sort_by_key(|record| record.request.ended);
    Ok(all)
}
