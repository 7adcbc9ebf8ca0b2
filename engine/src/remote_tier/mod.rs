//! Blocks in a store that hosts share. Keys, checksums, deadlines and health are here, so
//! [Valkey](crate::valkey) and Mooncake only move bytes.

pub(crate) mod prober;
mod reader;
pub(crate) mod socket;
pub(crate) mod store;
pub mod value;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use self::reader::Reader;
use self::store::RemoteStore;
use self::value::{HEADER_BYTES, Header};
use crate::config::{RemoteConfig, StoreKind};
use crate::counters::{self, Counter, Fault};
use crate::mooncake::Mooncake;
use crate::tier::{Block, Deadline, OpenBlock};
use crate::valkey::Valkey;
use crate::{BlockId, BlockKind, Key, Token};

/// The tier that hosts share over a network. Each call is a round trip, and may fail.
///
/// It may be used from several threads. Blocks never change, and come back exactly as they were
/// put, or not at all. The store makes room by its own policy, so it may drop any block at any time.
#[derive(Clone)]
pub struct RemoteTier(Arc<dyn RemoteStore>);

/// Connects to a store, and describes it. An error says what is wrong.
pub fn examine(config: &RemoteConfig) -> io::Result<String> {
    match config.url.kind {
        StoreKind::Valkey => Valkey::examine(config),
        StoreKind::Mooncake => Mooncake::examine(config),
    }
}

impl RemoteTier {
    /// Begins to connect, in the background. It fails only if no thread can be started.
    pub fn open(config: &RemoteConfig, expiry: Option<Duration>) -> io::Result<Self> {
        Ok(Self(match config.url.kind {
            StoreKind::Valkey => Arc::new(Valkey::open(config, expiry)?),
            StoreKind::Mooncake => Arc::new(Mooncake::open(config)?),
        }))
    }

    /// The size of the largest block that it takes.
    pub fn max_block_bytes(&self) -> u64 {
        value::MAX_BYTES
    }

    /// Whether a call may succeed. A tier that has failed says no until it has recovered.
    pub fn is_available(&self) -> bool {
        self.0.is_available()
    }

    /// The tokens of each of these blocks that it has.
    pub fn tokens_of_all(
        &self,
        ids: &[BlockId],
        deadline: &Deadline,
    ) -> io::Result<Vec<Option<Vec<Token>>>> {
        let keys = Vec::from_iter(ids.iter().copied().map(value::key));
        let tokens = |(&id, head): (&BlockId, Option<Vec<u8>>)| {
            let header = Header::parse(&head?, id);
            Some(header.inspect_err(|why| self.discard(id, why, deadline)).ok()?.tokens().into())
        };
        Ok(ids.iter().zip(self.0.heads(&keys, HEADER_BYTES, deadline)?).map(tokens).collect())
    }

    /// Marks blocks as used, and tells which of them it has. They lie along a prefix in this order.
    pub fn touch_all(&self, ids: &[BlockId], deadline: &Deadline) -> io::Result<Vec<bool>> {
        let mut keys = Vec::new();
        let mut owners = Vec::new();
        // The first block is touched last, so that a store that evicts by age takes it last.
        for (index, &id) in ids.iter().enumerate().rev() {
            keys.extend(self.keys_of(id, deadline)?);
            owners.resize(keys.len(), index);
        }
        let mut present = vec![true; ids.len()];
        for (index, is_there) in owners.into_iter().zip(self.0.touch(&keys, deadline)?) {
            present[index] &= is_there;
        }
        Ok(present)
    }

    /// Opens a block whose pages will be read once, in ascending order, and only within `bytes` of
    /// its payload if those are given. They are read into the caller's staging buffer.
    pub fn stream(
        &self,
        id: BlockId,
        bytes: Option<Range<usize>>,
        deadline: &Deadline,
    ) -> Option<Box<dyn OpenBlock>> {
        Some(Box::new(Reader::open(self, id, bytes, deadline)?))
    }

    /// Keeps a block. False if it has one of that name.
    pub fn put(&self, block: &Block<'_>, deadline: &Deadline) -> io::Result<bool> {
        let header = Header::of(block).ok_or(io::ErrorKind::FileTooLarge)?;
        for (key, bytes) in header.other_parts(block.id) {
            self.0.add(&key, &[], &block.payload[bytes], deadline)?;
        }
        // The value with the header comes last, so a block is never found before it is whole.
        let first_part = &block.payload[..header.first_part()];
        self.0.add(&value::key(block.id), header.bytes(), first_part, deadline)
    }

    /// Drops a block, if it has it.
    pub fn remove(&self, id: BlockId, deadline: &Deadline) -> io::Result<()> {
        self.0.remove(&self.keys_of(id, deadline)?, deadline)
    }

    /// Reads notes: hints that hosts leave for each other. One may be lost at any time, and a
    /// longer one than `most_bytes` is cut short.
    pub fn notes(
        &self,
        names: &[Key],
        most_bytes: usize,
        deadline: &Deadline,
    ) -> io::Result<Vec<Option<Vec<u8>>>> {
        let keys = Vec::from_iter(names.iter().copied().map(value::note_key));
        self.0.heads(&keys, most_bytes, deadline)
    }

    /// Writes notes, each in the place of any other of its name.
    pub fn put_notes(&self, notes: &[(Key, &[u8])], deadline: &Deadline) -> io::Result<()> {
        let values = notes.iter().map(|&(name, note)| (value::note_key(name), note));
        self.0.replace(&Vec::from_iter(values), deadline)
    }

    /// Frees a damaged block's name, so that it can be put again.
    fn discard(&self, id: BlockId, why: &str, deadline: &Deadline) {
        log::warn!("dropped the damaged value {} of the remote store: {why}", value::key(id));
        counters::add(Counter::Errors(Fault::Damaged), 1);
        _ = self.remove(id, deadline);
    }

    /// The keys of a block's values. Only its header tells how many a checkpoint has.
    fn keys_of(&self, id: BlockId, deadline: &Deadline) -> io::Result<Vec<String>> {
        let mut keys = vec![value::key(id)];
        if id.kind == BlockKind::Checkpoint
            && let [Some(head)] = &self.0.heads(&keys, HEADER_BYTES, deadline)?[..]
            && let Ok(header) = Header::parse(head, id)
        {
            keys.extend(header.other_parts(id).into_iter().map(|(key, _)| key));
        }
        Ok(keys)
    }
}
