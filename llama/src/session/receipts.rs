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
use super::origins::{Origins, Setting};
use super::sequence::{MAX_DOUBTED, Sequence};
use super::state_format::{header_bytes, positions_in_state};
use crate::api::{Entry, Position, Positions, SeqId};
use crate::session::Edit;
use crate::watch::Watch;

/// The most tokens in all receipts of states in memory.
const MAX_TOKENS: usize = 2 << 20;
/// A file begins with a magic number, a version and the number of tokens.
const FILE_HEADER_BYTES: usize = 12;
const NO_ADAPTERS: Key = Key([0; 32]);

/// A sequence's state as the host has it.
#[derive(Clone, Copy)]
pub enum State<'a> {
    /// In memory.
    Bytes(&'a [u8]),
    /// In a file, together with these tokens.
    File(&'a Path, &'a [Token]),
}

/// What we knew of a sequence when it was saved.
#[derive(Clone)]
struct Receipt {
    prefix: Prefix,
    origins: Origins,
    /// The rows by position, and those of one position as the state lists them.
    order: Vec<u32>,
}

impl Receipt {
    fn of(sequence: &Sequence) -> Self {
        let Sequence { prefix, origins, cells, .. } = sequence;
        let mut order = Vec::from_iter(0..prefix.len() as u32);
        order.sort_by_key(|&row| (origins.positions()[row as usize], cells[row as usize]));
        Self { prefix: prefix.clone(), origins: origins.clone(), order }
    }

    /// The sequence, given the position and the new cell of each of its state's rows.
    fn redeem(self, mut loaded: Vec<(i32, Cell)>) -> Option<Sequence> {
        loaded.sort_by_key(|(position, _)| *position);
        let mut cells = vec![Cell(0); self.order.len()];
        for (&row, &(position, cell)) in self.order.iter().zip(loaded.get(..cells.len())?) {
            (self.origins.positions()[row as usize] == Position(position)).then_some(())?;
            cells[row as usize] = cell;
        }
        Some(Sequence::loaded(self.prefix, self.origins, cells))
    }

    /// The note for a file, which has the tokens of a sequence's text but not its images: the key
    /// of that text, and each stretch of it as its length and the key of its adapters or zeros.
    fn note(sequence: &Sequence) -> Vec<u8> {
        let len = sequence.text_len();
        let mut note = Vec::from(sequence.prefix.key(len).0);
        let adapters = Vec::from_iter((0..len).map(|row| sequence.origins.adapters_at(row)));
        for stretch in adapters.chunk_by(PartialEq::eq) {
            note.extend(stretch.len().to_le_bytes());
            note.extend(stretch[0].unwrap_or(NO_ADAPTERS).0);
        }
        note
    }

    fn from_note(note: &[u8], root: Key, mut tokens: &[Token]) -> Option<Self> {
        let (key, mut stretches) = note.split_first_chunk()?;
        let (mut prefix, mut origins) = (Prefix::new(root), Origins::default());
        while let Some((len, rest)) = stretches.split_first_chunk() {
            let (adapters, rest) = rest.split_first_chunk()?;
            let adapters = Some(Key(*adapters)).filter(|key| *key != NO_ADAPTERS);
            let stretch = tokens.split_off(..usize::from_le_bytes(*len))?;
            let entries = Entry::silent(SeqId(0), origins.end(), stretch);
            prefix.extend_marked(
                stretch,
                &origins.marks(&entries, Setting { adapters, causal: true })?,
            );
            origins.extend(&entries, adapters);
            stretches = rest;
        }
        let order = Vec::from_iter(0..prefix.len() as u32);
        (prefix.key(prefix.len()) == Key(*key)).then_some(Self { prefix, origins, order })
    }
}

/// The receipts of states in memory, the oldest first. Those of files are notes in the folder.
#[derive(Default)]
pub(super) struct Receipts(VecDeque<(Checksum, Receipt)>);

impl Receipts {
    fn add(&mut self, state: Checksum, receipt: Receipt) {
        self.0.retain(|(known, _)| *known != state);
        self.0.push_back((state, receipt));
        let mut tokens: usize = self.0.iter().map(|(_, receipt)| receipt.prefix.len()).sum();
        while tokens > MAX_TOKENS {
            tokens -= self.0.pop_front().map_or(tokens, |(_, receipt)| receipt.prefix.len());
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
        let sequence = sequence.clone();
        drop(tracker);
        match state {
            State::Bytes(bytes) => self.receipts.add(checksum(bytes), Receipt::of(&sequence)),
            State::File(path, _) => {
                if let Some(name) = self.note_name(path) {
                    self.shared
                        .store
                        .folder()
                        .notes("receipt")
                        .put(name, &Receipt::note(&sequence));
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
        tracker
            .sequences
            .values_mut()
            .filter(|s| s.moving)
            .for_each(|s| s.truncate(Position::FIRST));
        Watch::of_writes_to(self.shared.attachment.first_plane.0)
    }

    /// Takes up a sequence that the host has loaded while it applies `adapters`. False if we have
    /// no receipt for the state.
    pub fn loaded(
        &self,
        seq: SeqId,
        state: State<'_>,
        seen: &Watch,
        adapters: Option<Key>,
    ) -> bool {
        let recognized = self.recognize(state, &seen.written);
        let mut tracker = self.shared.tracker.lock();
        // What is pending would overwrite the loaded rows, or scale them.
        if tracker.shift_pending || tracker.sequence(seq).moving {
            return false;
        }
        let is_known = recognized.is_some();
        let mut sequence = recognized.unwrap_or_else(|| Sequence::new(self.shared.attachment.root));
        if let (false, State::File(_, tokens)) = (is_known, state) {
            let text = tokens.iter().take(MAX_DOUBTED).take_while(|token| **token >= 0);
            (sequence.doubted, sequence.doubted_adapters) = (text.copied().collect(), adapters);
        }
        *tracker.sequence(seq) = sequence;
        is_known
    }

    fn recognize(&self, state: State<'_>, written: &[Range<usize>]) -> Option<Sequence> {
        let (streams, row_bytes) =
            (self.shared.attachment.streams, self.shared.attachment.first_plane.1);
        let rows = |bytes: &Range<usize>| bytes.start / row_bytes..bytes.end / row_bytes;
        let filled: Vec<Cell> = written.iter().flat_map(rows).map(|row| Cell(row as u32)).collect();

        let (receipt, positions) = match state {
            State::Bytes(bytes) => {
                let state = checksum(bytes);
                let (_, receipt) = self.receipts.0.iter().find(|(known, _)| *known == state)?;
                (receipt.clone(), positions_in_state(bytes, streams, filled.len())?)
            }
            State::File(path, tokens) => {
                let mut header = vec![0; header_bytes(streams, filled.len())];
                let offset = FILE_HEADER_BYTES + size_of_val(tokens);
                File::open(path).ok()?.read_at(&mut header, offset as u64).ok()?;
                (
                    self.noted_receipt(path, tokens)?,
                    positions_in_state(&header, streams, filled.len())?,
                )
            }
        };
        receipt.redeem(positions.into_iter().zip(filled).collect())
    }

    fn noted_receipt(&self, path: &Path, tokens: &[Token]) -> Option<Receipt> {
        let note = self.shared.store.folder().notes("receipt").get(self.note_name(path)?)?;
        Receipt::from_note(&note, self.shared.attachment.root, tokens)
    }

    fn note_name(&self, path: &Path) -> Option<Key> {
        let content = checksum_file(&File::open(path).ok()?).ok()?;
        Some(
            KeyBuilder::new("receipt").bytes(self.shared.attachment.root.0).bytes(content).finish(),
        )
    }
}
