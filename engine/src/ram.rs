//! The RAM pool: a tier in the process's own memory.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use crate::tier::{Block, OpenBlock, Put, Tier, Visit};
use crate::{BlockId, Shape, Token};

/// What a block is charged for its entries in the index.
const INDEX_BYTES: u64 = 256;

/// The RAM pool.
pub struct RamPool {
    budget: u64,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    blocks: HashMap<BlockId, (Arc<RamBlock>, SystemTime)>,
    next_to_go: BTreeSet<(SystemTime, Reverse<usize>, BlockId)>,
    bytes: u64,
}

struct RamBlock {
    tokens: Vec<Token>,
    payload: Vec<u8>,
    shape: Shape,
}

impl RamPool {
    /// An empty pool, which takes memory only as it fills.
    pub fn new(budget: u64) -> Self {
        Self { budget, index: Mutex::default() }
    }
}

impl Index {
    fn insert(&mut self, id: BlockId, block: Arc<RamBlock>, used: SystemTime) {
        self.bytes += block.charge();
        self.next_to_go.insert((used, Reverse(id.start), id));
        self.blocks.insert(id, (block, used));
    }

    fn remove(&mut self, id: BlockId) -> Option<Arc<RamBlock>> {
        let (block, used) = self.blocks.remove(&id)?;
        self.next_to_go.remove(&(used, Reverse(id.start), id));
        self.bytes -= block.charge();
        Some(block)
    }
}

impl RamBlock {
    fn charge(&self) -> u64 {
        (self.payload.len() + size_of_val(self.tokens.as_slice())) as u64 + INDEX_BYTES
    }
}

impl Tier for RamPool {
    fn name(&self) -> &'static str {
        "ram"
    }

    fn budget(&self) -> u64 {
        self.budget
    }

    fn open(&self, id: BlockId) -> Option<Box<dyn OpenBlock>> {
        Some(Box::new(Arc::clone(&self.index.lock().blocks.get(&id)?.0)))
    }

    fn touch(&self, id: BlockId, time: SystemTime) {
        let mut index = self.index.lock();
        if let Some(block) = index.remove(id) {
            index.insert(id, block, time);
        }
    }

    fn put(&self, block: &Block<'_>, visit: &Visit) -> io::Result<Put> {
        let mut payload = Vec::new();
        payload.try_reserve_exact(block.payload.len())?;
        payload.extend_from_slice(block.payload);
        let kept = RamBlock { tokens: block.tokens.to_vec(), payload, shape: block.shape() };
        if kept.charge() > self.budget {
            return Ok(Put::Full);
        }

        let mut index = self.index.lock();
        if index.blocks.contains_key(&block.id) {
            return Ok(Put::Taken);
        }
        while index.bytes + kept.charge() > self.budget {
            let victim = index.next_to_go.iter().map(|v| v.2).find(|id| !visit.path.contains(id));
            let Some(victim) = victim else { return Ok(Put::Full) };
            index.remove(victim);
        }
        index.insert(block.id, Arc::new(kept), visit.time);
        Ok(Put::Stored)
    }
}

impl OpenBlock for Arc<RamBlock> {
    fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    fn shape(&self) -> Shape {
        self.shape
    }

    fn read<'a>(&'a self, pages: Range<usize>, _: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        Some(&self.payload[self.shape.page_bytes(pages)])
    }
}
