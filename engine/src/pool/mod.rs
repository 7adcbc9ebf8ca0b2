//! A pool: a tier in the process's own memory, be that the host's or a GPU's.
//!
//! A [`Backing`] supplies address space and commits it page by page. Each block is one [`Extent`]
//! of it, at the lowest address that is free, so that kernels read and write blocks where they lie.

mod arena;
mod backing;
mod holes;
mod host;
mod index;
mod sizing;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;

use self::arena::Arena;
pub use self::arena::Extent;
pub use self::backing::{Backing, Driver, Page};
pub use self::host::HostMemory;
use self::index::Index;
use self::sizing::Sizing;
pub use self::sizing::{AHEAD_BYTES, LATE};
use crate::tier::{Block, OpenBlock, Put, Tier, Visit};
use crate::{BlockId, Shape, Token};

/// A pool. Its budget is the size of its backing's address space.
///
/// Looking a block up and reading it never wait for the driver: they take only the index's lock,
/// which nobody holds while a page is committed or released.
pub struct Pool {
    name: &'static str,
    arena: Arc<Arena>,
    index: Mutex<Index>,
    /// Held by whoever makes room or changes the size.
    sizing: Mutex<Sizing>,
}

/// A block in a pool. Its extent comes free when both the index and all readers have let go of it.
pub struct PoolBlock {
    tokens: Vec<Token>,
    extent: Extent,
}

impl Pool {
    /// An empty pool, with its name in logs.
    pub fn new(name: &'static str, backing: Box<dyn Backing>) -> Self {
        Self { name, arena: Arena::new(backing), index: Mutex::default(), sizing: Mutex::default() }
    }

    /// How much memory it takes at present.
    pub fn committed(&self) -> usize {
        self.arena.committed()
    }

    /// As [`Tier::open`].
    pub fn get(&self, id: BlockId) -> Option<Arc<PoolBlock>> {
        self.index.lock().get(id)
    }

    /// As [`Tier::put`], for a payload of `bytes` that `fill` writes in place. `None` if it cannot.
    pub(crate) fn put_with(
        &self,
        id: BlockId,
        tokens: &[Token],
        bytes: usize,
        visit: &Visit,
        fill: impl FnOnce(&mut Extent) -> bool,
    ) -> Option<Put> {
        if self.get(id).is_some() {
            return Some(Put::Taken);
        }
        let Some(mut extent) = self.make_room(bytes, visit) else { return Some(Put::Full) };
        fill(&mut extent).then(|| {
            let block = Arc::new(PoolBlock { tokens: tokens.into(), extent });
            self.index.lock().insert(id, block, visit.time)
        })
    }

    fn make_room(&self, bytes: usize, visit: &Visit) -> Option<Extent> {
        let sizing = &mut *self.sizing.lock();
        let (limit, _) = self.fit(sizing);
        if bytes > limit {
            return None;
        }
        loop {
            match self.arena.allocate(bytes, limit) {
                Ok(None) if self.index.lock().evict_one(visit) => {}
                Ok(extent) => return extent,
                Err(error) => {
                    self.back_off(sizing, Instant::now(), &error);
                    return None;
                }
            }
        }
    }
}

impl PoolBlock {
    /// Its payload.
    pub fn extent(&self) -> &Extent {
        &self.extent
    }
}

impl Tier for Pool {
    fn name(&self) -> &'static str {
        self.name
    }

    fn budget(&self) -> u64 {
        self.arena.backing.bytes() as u64
    }

    fn open(&self, id: BlockId) -> Option<Box<dyn OpenBlock>> {
        Some(Box::new(self.get(id)?))
    }

    fn touch(&self, id: BlockId, time: SystemTime) {
        self.index.lock().touch(id, time);
    }

    fn put(&self, block: &Block<'_>, visit: &Visit) -> io::Result<Put> {
        let mut written = Ok(());
        let put = self.put_with(block.id, block.tokens, block.payload.len(), visit, |extent| {
            written = extent.write(block.payload);
            written.is_ok()
        });
        written.map(|()| put.unwrap_or(Put::Full))
    }

    fn remove(&self, id: BlockId) -> io::Result<()> {
        self.index.lock().remove(id);
        Ok(())
    }

    fn as_pool(&self) -> Option<&Pool> {
        Some(self)
    }
}

impl OpenBlock for Arc<PoolBlock> {
    fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    fn shape(&self) -> Shape {
        let rows = self.tokens.len();
        Shape { rows, token_bytes: self.extent.payload().bytes / rows }
    }

    fn read<'a>(&'a self, pages: Range<usize>, staging: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        self.extent.read(self.shape().page_bytes(pages), staging)
    }
}
