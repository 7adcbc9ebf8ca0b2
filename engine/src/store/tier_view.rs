//! A tier as one context sees it: whole, or made of a pool on each of the context's devices.

use std::ops::Range;
use std::sync::Arc;

use crate::pool::Pool;
use crate::tier::{Access, Tier};
use crate::{BlockId, Key, KvCache, Prefix};

/// A tier, split into shards by device. It has a position's row only if each of its shards has its
/// part.
#[derive(Clone)]
pub(super) struct TierView {
    /// At least one.
    pub shards: Vec<Shard>,
}

/// A tier that keeps some planes of each block, or all.
#[derive(Clone)]
pub(super) struct Shard {
    pub tier: Arc<dyn Tier>,
    /// The same tier, if it is a pool. Kernels reach a pool's blocks where they lie.
    pub pool: Option<Arc<Pool>>,
    /// The planes that it keeps. `None` means all of them.
    pub planes: Option<Arc<KvCache>>,
    /// A hash of the choice of planes, which becomes part of each block's name. A context that is
    /// split in another way thus finds nothing.
    pub tag: Key,
}

impl Shard {
    /// The shard's name for a block. Pins and guards go by its first bytes, so those stay.
    pub fn id(&self, mut id: BlockId) -> BlockId {
        for (byte, tag) in id.key.0.iter_mut().zip(self.tag.0).skip(8) {
            *byte ^= tag;
        }
        id
    }

    /// Its planes of the context's cache.
    pub fn of<'a>(&'a self, cache: &'a KvCache) -> &'a KvCache {
        self.planes.as_deref().unwrap_or(cache)
    }
}

impl TierView {
    /// One tier for all planes.
    pub fn whole(tier: Arc<dyn Tier>) -> Self {
        Self { shards: vec![Shard { tier, pool: None, planes: None, tag: Key([0; 32]) }] }
    }

    /// One pool for all planes.
    pub fn of_pool(pool: Arc<Pool>) -> Self {
        let mut view = Self::whole(pool.clone());
        view.shards[0].pool = Some(pool);
        view
    }

    pub fn name(&self) -> &'static str {
        self.shards[0].tier.name()
    }

    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.shards.iter().filter_map(|shard| shard.pool.as_deref())
    }

    /// Whether the budgets have room for this many rows.
    pub fn can_hold(&self, rows: usize, cache: &KvCache) -> bool {
        self.shards.iter().all(|s| s.of(cache).shape(rows).bytes() as u64 <= s.tier.budget())
    }

    /// Puts a block on an access's path.
    pub fn touch(&self, id: BlockId, access: &Access) {
        for shard in &self.shards {
            shard.tier.touch(shard.id(id), access);
        }
    }

    /// Marks the blocks of a prefix's first `len` tokens as used, and returns that access.
    pub fn touch_prefix(&self, prefix: &Prefix, len: usize) -> Access {
        let access = Access::along(prefix);
        for (id, _) in self.walk(prefix, 0..len) {
            self.touch(id, &access);
        }
        access
    }

    /// The blocks along a whole prefix, from the one at `hint` on, or else from the first.
    pub fn walk_from<'a>(
        &'a self,
        prefix: &'a Prefix,
        hint: usize,
    ) -> impl Iterator<Item = (BlockId, Range<usize>)> + 'a {
        let mut blocks = self.walk(prefix, hint..prefix.len()).peekable();
        if hint > 0 && blocks.peek().is_none() {
            blocks = self.walk(prefix, 0..prefix.len()).peekable();
        }
        blocks
    }

    /// The blocks along a prefix, from the one at `positions.start` on, each with the positions for
    /// which it matches. Tokens are compared, so a match never rests on a key alone.
    ///
    /// Shards evict on their own, so their blocks of one name may differ in length.
    pub fn walk<'a>(
        &'a self,
        prefix: &'a Prefix,
        positions: Range<usize>,
    ) -> impl Iterator<Item = (BlockId, Range<usize>)> + 'a {
        let Range { mut start, end } = positions;
        std::iter::from_fn(move || {
            let id = (start < end).then(|| prefix.block_at(start))?;
            start = self.shards.iter().try_fold(end, |end, shard| {
                Some(end.min(id.start + shard.tier.matching(shard.id(id), prefix)?))
            })?;
            (start > id.start).then_some((id, id.start..start))
        })
    }
}
