//! A pool: a tier in the process's own memory, be that the host's or a GPU's.
//!
//! A [`Backing`] supplies address space and commits it page by page. Each block is one [`Extent`]
//! of it, at the lowest address that is free, so that kernels read and write blocks where they lie.

mod arena;
mod backing;
mod block;
mod compaction;
mod extent;
mod holes;
mod host;
mod sizing;

use std::cell::RefMut;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use self::arena::Arena;
pub use self::backing::{Backing, Driver, Page};
pub use self::block::OpenPoolBlock;
use self::block::PoolBlock;
pub use self::compaction::STEP_BYTES;
pub use self::extent::Extent;
pub use self::host::HostMemory;
pub(crate) use self::host::ask_for_huge_pages;
use self::sizing::Sizing;
pub use self::sizing::{AHEAD_BYTES, LATE};
use crate::counters::{self, Counter};
use crate::eviction::{Clears, Index, Path, Retention};
use crate::gauges::{self, Fill};
use crate::tier::{Access, Block, OpenBlock, Put, Tier};
use crate::{BlockId, Key, Token};

/// A pool. Its budget is the size of its backing's address space.
///
/// Looking a block up and reading it never wait for a page to be committed or released. A lookup
/// waits only for its own block, should that be sliding.
pub struct Pool {
    name: &'static str,
    /// See [`Config::defrag_thold`](crate::config::Config::defrag_thold).
    defrag_thold: f64,
    arena: Arc<Arena>,
    index: Mutex<Index<Arc<PoolBlock>>>,
    /// The clears that were applied to the index. It is locked only under the index's lock.
    clears: Mutex<Clears>,
    /// Held by whoever makes room, changes the size or moves blocks.
    sizing: Mutex<Sizing>,
}

impl Pool {
    /// An empty pool, with its name in logs. It moves no block of its own accord.
    pub fn new(name: &'static str, backing: Box<dyn Backing>) -> Self {
        Self::with_retention(name, backing, Arc::default())
    }

    pub(crate) fn with_retention(
        name: &'static str,
        backing: Box<dyn Backing>,
        retention: Arc<Retention>,
    ) -> Self {
        let index = Index::new(backing.bytes() as u64, retention).into();
        let sizing = Mutex::default();
        let budget = backing.bytes() as u64;
        let arena = Arena::new(backing);
        // The gauge must not hold the pool, since dropping the last reference to that calls the
        // driver.
        let holes = Arc::downgrade(&arena.holes);
        gauges::watch_pool(move || {
            let usage = holes.upgrade()?.lock().usage();
            Some(Fill { tier: name, used: usage.used as u64, span: usage.top as u64, budget })
        });
        Self { name, defrag_thold: -1.0, arena, index, clears: Mutex::default(), sizing }
    }

    /// The same, but compacted once holes are more than this share of its span, unless that is
    /// negative.
    pub fn compacted_at(self, defrag_thold: f64) -> Self {
        Self { defrag_thold, ..self }
    }

    /// Drops the blocks that have expired.
    pub(crate) fn sweep(&self) {
        self.index.lock().retain(|_| true);
    }

    /// Drops the blocks that these clears cover, unless that has been done.
    pub(crate) fn follow(&self, clears: &Clears) {
        let mut index = self.index.lock();
        let mut followed = self.clears.lock();
        if *followed != *clears {
            index.remove_unpinned(|block, used| clears.cover(block.root, used));
            *followed = *clears;
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.index.lock().len() == 0
    }

    /// How much memory it takes at present.
    pub fn committed(&self) -> usize {
        self.arena.committed()
    }

    /// As [`Tier::open`].
    pub fn get(&self, id: BlockId) -> Option<OpenPoolBlock> {
        let block = self.index.lock().get(id).cloned()?;
        block.open()
    }

    /// As [`Tier::put`], for a payload of `bytes` that `fill` writes in place. `None` if it cannot.
    pub(crate) fn put_with(
        &self,
        root: Key,
        id: BlockId,
        tokens: &[Token],
        bytes: usize,
        access: &Access,
        fill: impl FnOnce(&mut Extent) -> bool,
    ) -> Option<Put> {
        if self.get(id).is_some() {
            return Some(Put::Taken);
        }
        let Some(mut extent) = self.make_room(bytes, &self.path_of(access), Some(id)) else {
            Put::count(None, self.name, bytes);
            return Some(Put::Full);
        };
        fill(&mut extent).then(|| self.insert(root, id, tokens, extent, access))
    }

    fn insert(
        &self,
        root: Key,
        id: BlockId,
        tokens: &[Token],
        extent: Extent,
        access: &Access,
    ) -> Put {
        let bytes = extent.payload().bytes;
        let block = Arc::new(PoolBlock::new(root, tokens, extent));
        let mut path = self.path_of(access);
        let mut index = self.index.lock();
        if index.get(id).is_some() {
            return Put::Taken;
        }
        let is_kept = !self.clears.lock().cover(root, access.sent)
            && index.insert(id, block, bytes as u64, &mut path, access.time);
        let put = if is_kept { Put::Stored } else { Put::Full };
        Put::count(Some(&put), self.name, bytes);
        put
    }

    /// Memory that no block uses for as long as the result lives.
    pub(crate) fn lend(&self, bytes: usize) -> Option<Extent> {
        self.make_room(bytes, &Path::default(), None)
    }

    /// Whether it remembers having dropped this block to make room.
    pub(crate) fn has_evicted(&self, id: BlockId) -> bool {
        self.index.lock().recall(id).is_some()
    }

    /// The caller must not hold the index's lock.
    fn path_of<'a>(&self, access: &'a Access) -> RefMut<'a, Path> {
        let begin = || self.index.lock().new_path(access.sent);
        RefMut::map(access.path_in(self), |path| path.get_or_insert_with(begin))
    }

    /// See [`Index::evict_one`].
    fn evict_one(&self, path: &Path, incoming: Option<BlockId>) -> bool {
        let is_dropped = self.index.lock().evict_one(path, incoming);
        counters::add(Counter::Evictions(self.name), is_dropped.into());
        is_dropped
    }

    fn make_room(&self, bytes: usize, path: &Path, incoming: Option<BlockId>) -> Option<Extent> {
        let sizing = &mut *self.sizing.lock();
        sizing.compaction.is_settled = false;
        let (limit, _) = self.fit(sizing);
        if bytes > limit {
            return None;
        }
        loop {
            match self.arena.allocate(bytes, limit) {
                Ok(None) if self.evict_one(path, incoming) => {}
                Ok(range) => return range.map(|range| Extent::new(&self.arena, range, bytes)),
                Err(error) => {
                    self.back_off(sizing, Instant::now(), &error);
                    return None;
                }
            }
        }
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

    fn touch(&self, id: BlockId, access: &Access) {
        let mut path = self.path_of(access);
        self.index.lock().touch(id, &mut path, access.time);
    }

    fn put(&self, block: &Block<'_>, access: &Access) -> io::Result<Put> {
        let mut written = Ok(());
        let put = self.put_with(
            block.root,
            block.id,
            block.tokens,
            block.payload.len(),
            access,
            |extent| {
                written = extent.write(block.payload);
                written.is_ok()
            },
        );
        written.map(|()| put.unwrap_or(Put::Full))
    }

    fn remove(&self, id: BlockId) -> io::Result<()> {
        self.index.lock().remove(id);
        Ok(())
    }
}
