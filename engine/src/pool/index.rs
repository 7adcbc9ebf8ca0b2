//! A pool's blocks by name, and in the order in which they go.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use super::PoolBlock;
use crate::BlockId;
use crate::tier::{Put, Visit};

#[derive(Default)]
pub(super) struct Index {
    blocks: HashMap<BlockId, (Arc<PoolBlock>, SystemTime)>,
    next_to_go: BTreeSet<(SystemTime, Reverse<usize>, BlockId)>,
}

impl Index {
    pub fn get(&self, id: BlockId) -> Option<Arc<PoolBlock>> {
        self.blocks.get(&id).map(|(block, _)| Arc::clone(block))
    }

    pub fn blocks(&self) -> impl Iterator<Item = (BlockId, &Arc<PoolBlock>)> {
        self.blocks.iter().map(|(id, (block, _))| (*id, block))
    }

    pub fn insert(&mut self, id: BlockId, block: Arc<PoolBlock>, used: SystemTime) -> Put {
        if self.blocks.contains_key(&id) {
            return Put::Taken;
        }
        self.next_to_go.insert((used, Reverse(id.start), id));
        self.blocks.insert(id, (block, used));
        Put::Stored
    }

    pub fn touch(&mut self, id: BlockId, time: SystemTime) {
        if let Some(block) = self.remove(id) {
            self.insert(id, block, time);
        }
    }

    /// Drops the next block that is not on the visit's path. False if there is none.
    pub fn evict_one(&mut self, visit: &Visit) -> bool {
        let victim = self.next_to_go.iter().map(|v| v.2).find(|id| !visit.path.contains(id));
        victim.and_then(|id| self.remove(id)).is_some()
    }

    /// Drops the blocks that end above an offset.
    pub fn evict_above(&mut self, limit: usize) {
        self.blocks.retain(|_, (block, _)| block.range().end <= limit);
        self.next_to_go.retain(|(_, _, id)| self.blocks.contains_key(id));
    }

    pub fn remove(&mut self, id: BlockId) -> Option<Arc<PoolBlock>> {
        let (block, used) = self.blocks.remove(&id)?;
        self.next_to_go.remove(&(used, Reverse(id.start), id));
        Some(block)
    }
}
