//! Keeps knowing a sequence's tokens when the host saves it and loads it again.
//!
//! The server does that with its own RAM cache and with slot files. We change none of their bytes.
//! Instead we keep a receipt under their checksum, and trust a loaded state only if we have one:
//! llama.cpp also loads states that are damaged, shifted or from another model, and rows that are
//! computed on top of those would poison the cache.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use kvkeep_engine::kernels::Cell;
use kvkeep_engine::{Checksum, Key, KeyBuilder, Prefix, Token, checksum, checksum_file};

use super::Session;
use super::sequence::{MAX_DOUBTED, Sequence};
use super::state_format::{header_bytes, positions_in_state};
use crate::api::{Positions, SeqId};
use crate::session::Edit;
use crate::watch::Watch;

/// The most tokens in all receipts of states in memory.
const MAX_TOKENS: usize = 4 << 20;
/// A file begins with a magic number, a version and the number of tokens.
const FILE_HEADER_BYTES: usize = 12;

/// A sequence's state as the host has it.
#[derive(Clone, Copy)]
pub enum State<'a> {
    /// In memory.
    Bytes(&'a [u8]),
    /// In a file, together with these tokens.
    File(&'a Path, &'a [Token]),
}

/// The receipts of states in memory, the oldest first. Those of files are notes in the folder.
#[derive(Default)]
pub(super) struct Receipts(VecDeque<(Checksum, Prefix)>);

impl Receipts {
    fn add(&mut self, state: Checksum, prefix: Prefix) {
        self.0.retain(|(known, _)| *known != state);
        self.0.push_back((state, prefix));
        let mut tokens: usize = self.0.iter().map(|(_, prefix)| prefix.len()).sum();
        while tokens > MAX_TOKENS {
            tokens -= self.0.pop_front().map_or(tokens, |(_, prefix)| prefix.len());
        }
    }
}

impl Session {
    /// Notes that the host has saved a sequence as `state`.
    pub fn saved(&mut self, seq: SeqId, state: State<'_>) {
        let mut tracker = self.shared.tracker.lock();
        let sequence = tracker.sequence(seq);
        if sequence.moving || sequence.prefix.is_empty() {
            return;
        }
        let prefix = sequence.prefix.clone();
        drop(tracker);
        match state {
            State::Bytes(bytes) => self.receipts.add(checksum(bytes), prefix),
            State::File(path, _) => {
                // The file has the tokens, so a note needs only their number and their key.
                let note = [&prefix.key(prefix.len()).0[..], &prefix.len().to_le_bytes()].concat();
                if let Some(name) = self.note_name(path) {
                    self.shared.store.folder().notes("receipt").put(name, &note);
                }
            }
        }
    }

    /// To be called before the host loads a state. Returns the watch to run that call under.
    pub fn before_load(&self, seq: SeqId) -> Watch {
        self.edit(Edit::Remove(seq, Positions::ALL));
        // A pending copy between streams would copy the loaded rows instead. A pending shift looks
        // the same here, and a load between it and its decode is rare enough not to tell them apart.
        let mut tracker = self.shared.tracker.lock();
        tracker.sequences.values_mut().filter(|s| s.moving).for_each(|s| s.truncate(0));
        Watch::of_writes_to(self.shared.attachment.first_plane.0)
    }

    /// Takes up a sequence that the host has loaded. False if we have no receipt for the state.
    pub fn loaded(&self, seq: SeqId, state: State<'_>, seen: &Watch) -> bool {
        let recognized = self.recognize(state, &seen.written);
        let mut tracker = self.shared.tracker.lock();
        // What is pending would overwrite the loaded rows, or scale them.
        if tracker.shift_pending || tracker.sequence(seq).moving {
            return false;
        }
        let is_known = recognized.is_some();
        let mut sequence = recognized.unwrap_or_else(|| Sequence::new(self.shared.attachment.root));
        if let (false, State::File(_, tokens)) = (is_known, state) {
            sequence.doubted = tokens[..tokens.len().min(MAX_DOUBTED)].into();
        }
        *tracker.sequence(seq) = sequence;
        is_known
    }

    fn recognize(&self, state: State<'_>, written: &[Range<usize>]) -> Option<Sequence> {
        let (streams, row_bytes) =
            (self.shared.attachment.streams, self.shared.attachment.first_plane.1);
        let rows = |bytes: &Range<usize>| bytes.start / row_bytes..bytes.end / row_bytes;
        let filled: Vec<Cell> = written.iter().flat_map(rows).map(|row| Cell(row as u32)).collect();

        let (prefix, positions) = match state {
            State::Bytes(bytes) => {
                let state = checksum(bytes);
                let (_, prefix) = self.receipts.0.iter().find(|(known, _)| *known == state)?;
                (prefix.clone(), positions_in_state(bytes, streams, filled.len())?)
            }
            State::File(path, tokens) => {
                let mut header = vec![0; header_bytes(streams, filled.len())];
                let offset = FILE_HEADER_BYTES + size_of_val(tokens);
                File::open(path).ok()?.read_at(&mut header, offset as u64).ok()?;
                (
                    self.noted_prefix(path, tokens)?,
                    positions_in_state(&header, streams, filled.len())?,
                )
            }
        };
        let mut cells = vec![None; prefix.len()];
        for (position, cell) in positions.into_iter().zip(filled) {
            if let Some(slot) = usize::try_from(position).ok().and_then(|at| cells.get_mut(at)) {
                *slot = Some(cell);
            }
        }
        Some(Sequence::loaded(prefix, cells.into_iter().collect::<Option<_>>()?))
    }

    fn noted_prefix(&self, path: &Path, tokens: &[Token]) -> Option<Prefix> {
        let note = self.shared.store.folder().notes("receipt").get(self.note_name(path)?)?;
        let (key, len) = note.split_first_chunk()?;
        let mut prefix = Prefix::new(self.shared.attachment.root);
        prefix.extend(tokens.get(..usize::from_le_bytes(len.try_into().ok()?))?);
        (prefix.key(prefix.len()) == Key(*key)).then_some(prefix)
    }

    fn note_name(&self, path: &Path) -> Option<Key> {
        let content = checksum_file(&File::open(path).ok()?).ok()?;
        Some(
            KeyBuilder::new("receipt").bytes(self.shared.attachment.root.0).bytes(content).finish(),
        )
    }
}
