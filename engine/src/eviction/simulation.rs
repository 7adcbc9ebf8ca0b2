//! A tier without payloads, to try the policy on a trace.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::Index;
use crate::{BlockId, BlockKind, Key};

/// The blocks of a trace are those of Mooncake's, on a model with 32 KiB a token.
const BLOCK_TOKENS: usize = 512;
const BLOCK_BYTES: u64 = 16 << 20;

/// The index and the policy of a pool, for blocks of one size that are known by number.
pub struct Simulation {
    index: Index<()>,
    capacity: usize,
    time: SystemTime,
}

impl Simulation {
    /// An empty tier with room for this many blocks.
    pub fn new(capacity: usize) -> Self {
        let budget = BLOCK_BYTES.saturating_mul(capacity as u64);
        Self { index: Index::new(budget, Arc::default()), capacity, time: UNIX_EPOCH }
    }

    /// Lets time pass before the next request.
    pub fn wait(&mut self, time: Duration) {
        self.time = self.time.checked_add(time).unwrap_or(UNIX_EPOCH);
    }

    /// Returns how many of a request's leading blocks the tier has, and then saves all that fit.
    /// Equal numbers stand for equal prefixes.
    pub fn request(&mut self, blocks: &[u64]) -> usize {
        let ids = Vec::from_iter(blocks.iter().enumerate().map(|(depth, &it)| name(it, depth)));
        let hits = ids.iter().take_while(|id| self.index.get(**id).is_some()).count();
        // Requests are told apart by their times.
        self.wait(Duration::from_nanos(1));
        let mut path = self.index.new_path(self.time);
        for id in ids {
            if self.index.get(id).is_some() {
                self.index.touch(id, &mut path, self.time);
            } else if self.index.len() < self.capacity || self.index.evict_one(&path, Some(id)) {
                self.index.insert(id, (), BLOCK_BYTES, &mut path, self.time);
            } else {
                break;
            }
        }
        hits
    }
}

fn name(number: u64, depth: usize) -> BlockId {
    let key = Key(blake3::hash(&number.to_le_bytes()).into());
    BlockId { key, start: depth * BLOCK_TOKENS, kind: BlockKind::Rows }
}
