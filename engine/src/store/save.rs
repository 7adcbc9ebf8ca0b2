//! Saving: walks each tier along a prefix, marks what it finds as used, and adds what it lacks.

use std::ops::Range;

use super::Store;
use super::tier_view::{Shard, TierView};
use crate::tier::{Access, Block, OpenBlock, Put};
use crate::{BlockId, KvCache, ParentLink, PayloadMut, Prefix, Token, staged};

/// A block of a model with very large rows ends early, to bound the buffer that it is built in.
const MAX_BLOCK_BYTES: usize = 64 << 20;

/// Where the rows of some positions come from. False means that they are not to be had any more.
#[derive(Clone, Copy)]
enum Source<'a> {
    /// It gathers these planes from their cells, to memory of any kind.
    Cells(&'a dyn Fn(Range<usize>, &KvCache, PayloadMut) -> bool),
    /// It copies all planes to host memory.
    Bytes(&'a dyn Fn(Range<usize>, &mut [u8]) -> bool),
}

/// How far one tier has got along the prefix.
struct Walker<'a> {
    view: &'a TierView,
    access: Access,
    /// The tier has the rows up to here.
    held: usize,
    /// The block that has the last of them.
    last: Option<BlockId>,
}

/// A call's arguments.
struct Save<'a> {
    store: &'a Store,
    prefix: &'a Prefix,
    cache: &'a KvCache,
}

impl Store {
    /// Extends every tier to `range.end`, with rows that `copy_out` supplies on demand.
    ///
    /// A tier that ends before `range.start` is left as it is, since a block without its parent
    /// could never be found.
    pub fn save(
        &self,
        prefix: &Prefix,
        range: Range<usize>,
        cache: &KvCache,
        staging: &mut Vec<u8>,
        copy_out: impl Fn(Range<usize>, &mut [u8]) -> bool,
    ) {
        let source = Source::Bytes(&copy_out);
        Save { store: self, prefix, cache }.extend(range.clone(), source, staging);
        self.queue_rows(prefix, range, cache, copy_out);
    }

    /// As [`Self::save`], for rows that are still in their cells. `gather` gets all or some of the
    /// cache's planes, and a payload that may lie in a pool.
    pub fn save_live(
        &self,
        prefix: &Prefix,
        range: Range<usize>,
        cache: &KvCache,
        staging: &mut Vec<u8>,
        gather: impl Fn(Range<usize>, &KvCache, PayloadMut) -> bool,
    ) {
        Save { store: self, prefix, cache }.extend(range.clone(), Source::Cells(&gather), staging);
        self.queue_rows(prefix, range, cache, |rows, payload| gather(rows, cache, payload.into()));
    }

    /// As [`Self::save`], for rows that come from the remote tier.
    pub(super) fn save_locally(
        &self,
        prefix: &Prefix,
        range: Range<usize>,
        cache: &KvCache,
        copy_out: impl Fn(Range<usize>, &mut [u8]) -> bool,
    ) {
        let save = Save { store: self, prefix, cache };
        self.with_staging(|staging| save.extend(range, Source::Bytes(&copy_out), staging));
    }

    /// Copies the blocks of a prefix from slower tiers to the pools, as long as `go_on` says so.
    /// This is for rows that have left their cells.
    pub fn promote(
        &self,
        prefix: &Prefix,
        cache: &KvCache,
        staging: &mut Vec<u8>,
        go_on: impl Fn() -> bool,
    ) {
        let save = Save { store: self, prefix, cache };
        for pair in self.views().windows(2).rev() {
            let mut walker = Walker::new(&pair[0], prefix, prefix.len());
            while walker.held < prefix.len()
                && go_on()
                && save.copy_up(&pair[1].shards[0], &walker, staging).is_some()
                && walker.advance(prefix, prefix.len())
            {}
        }
    }
}

impl<'a> Walker<'a> {
    fn new(view: &'a TierView, prefix: &Prefix, end: usize) -> Self {
        let mut walker = Self { view, access: Access::along(prefix), held: 0, last: None };
        walker.advance(prefix, end);
        walker
    }

    /// Passes the blocks that the tier has. False if there was none.
    fn advance(&mut self, prefix: &Prefix, end: usize) -> bool {
        let before = self.held;
        for (id, matched) in self.view.walk(prefix, before..end) {
            self.view.touch(id, &self.access);
            self.held = matched.end;
            self.last = Some(id);
        }
        self.held > before
    }
}

impl Save<'_> {
    fn extend(&self, range: Range<usize>, source: Source<'_>, staging: &mut Vec<u8>) {
        if self.store.is_cleared(self.prefix) {
            return;
        }
        self.store.pin_if_asked(self.prefix, self.cache);
        self.store.check_room(range.end, self.cache);
        let views = self.store.views();
        let mut walkers =
            Vec::from_iter(views.iter().map(|view| Walker::new(view, self.prefix, range.end)));
        let in_folder = self.store.folder_view().and(walkers.last()).map_or(0, |it| it.held);
        walkers.retain(|walker| range.contains(&walker.held));
        // The slowest tier sets the pace, as other processes are waiting for it. Those that lack
        // the same block get it in the same round.
        while let Some(&Walker { held: start, .. }) = walkers.last() {
            let boundary = (start + 1).next_multiple_of(self.store.block_size());
            let largest = start + self.cache.rows_within(MAX_BLOCK_BYTES);
            let limit = self.prefix.block_limit(start);
            let positions = start..range.end.min(boundary).min(largest).min(limit);
            let mut in_ram = None;
            walkers.retain_mut(|walker| {
                let mut add = || {
                    let read =
                        (start < in_folder).then(|| self.read_in_place_of_gather(walker, staging));
                    read.flatten()
                        .or_else(|| self.add(walker, &positions, source, &mut in_ram, staging))
                };
                walker.held != start
                    || add().is_some()
                        // Stop if the block of this name matches no token, or it would be put for
                        // ever.
                        && walker.advance(self.prefix, range.end)
                        && walker.held < range.end
            });
        }
        self.store.note_text(self.prefix, range.end);
    }

    /// Gives a tier one block. `None` if it has no room, or the rows are gone.
    ///
    /// Rows cross the bus once: they go straight to the RAM pool, and from there to the folder.
    fn add(
        &self,
        walker @ Walker { view, access, .. }: &Walker<'_>,
        positions: &Range<usize>,
        source: Source<'_>,
        in_ram: &mut Option<Box<dyn OpenBlock>>,
        staging: &mut Vec<u8>,
    ) -> Option<()> {
        if !view.can_hold(positions.end, self.cache) {
            Put::count(None, view.name(), 0);
            return None;
        }
        let id = self.prefix.block_at(positions.start);
        let shape = self.cache.shape(positions.len());
        let tokens = &self.prefix.tokens()[positions.clone()];
        if let (Source::Cells(gather), Some(_)) = (source, view.pools().next()) {
            for (shard, pool) in view.shards.iter().zip(view.pools()) {
                let planes = shard.of(self.cache);
                let bytes = planes.shape(shape.rows).bytes();
                let put = pool.put_with(
                    self.prefix.root(),
                    shard.id(id),
                    tokens,
                    bytes,
                    access,
                    |extent| gather(positions.clone(), planes, extent.payload_mut()),
                );
                put.filter(|put| *put != Put::Full)?;
            }
            // Of all pools, only the RAM pool knows a block by its own name.
            *in_ram = view.shards[0].tier.open(id).filter(|block| block.tokens() == tokens);
            return Some(());
        }
        let payload = match in_ram.as_ref().filter(|block| block.shape() == shape) {
            Some(block) => block.read(0..shape.pages(), staging)?,
            None => {
                let payload = staged(staging, shape.bytes())?;
                let is_copied = match source {
                    Source::Cells(gather) => {
                        gather(positions.clone(), self.cache, (&mut *payload).into())
                    }
                    Source::Bytes(copy_out) => copy_out(positions.clone(), payload),
                };
                is_copied.then_some(payload)?
            }
        };
        self.put(walker, tokens, payload)
    }

    /// Gives the RAM pool the folder's next block, if its rows would otherwise come back from a GPU.
    fn read_in_place_of_gather(&self, walker: &Walker<'_>, staging: &mut Vec<u8>) -> Option<()> {
        let is_ram = self.store.ram_view()?.name() == walker.view.name();
        let folder = self.store.folder_view().filter(|_| is_ram && self.cache.gpu().is_some())?;
        self.copy_up(&folder.shards[0], walker, staging)
    }

    /// Gives a tier the block that it lacks next, as a slower one has it.
    fn copy_up(&self, slower: &Shard, walker: &Walker, staging: &mut Vec<u8>) -> Option<()> {
        let Walker { view, held, .. } = *walker;
        let block = slower.tier.open(self.prefix.block_at(held))?;
        let shape = block.shape();
        let fits = shape == self.cache.shape(shape.rows);
        (fits && view.can_hold(held + shape.rows, self.cache)).then_some(())?;
        let (payload, finite_rows) = self.cache.read_finite(&*block, 0..shape.pages(), staging)?;
        (finite_rows == shape.rows).then(|| self.put(walker, block.tokens(), payload))?
    }

    /// Gives each of a tier's shards its planes of a payload in host memory.
    fn put(&self, walker: &Walker, tokens: &[Token], payload: &[u8]) -> Option<()> {
        let Walker { view, ref access, held: start, last } = *walker;
        let parent_link = ParentLink::of(self.prefix, start, last);
        let root = self.prefix.root();
        let id = self.prefix.block_at(start);
        view.shards.iter().try_for_each(|shard| {
            let put = |payload: &[u8]| {
                let block = Block { root, id: shard.id(id), parent_link, tokens, payload };
                let put = shard.tier.put(&block, access);
                // A back end that is off has said why.
                let put = if self.cache.is_off() { put.ok() } else { self.store.report(put) };
                (put? != Put::Full).then_some(())
            };
            let Some(planes) = &shard.planes else { return put(payload) };
            self.store.with_staging(|staging| {
                let part = staged(staging, planes.shape(tokens.len()).bytes())?;
                self.cache.extract(payload, planes, part);
                put(part)
            })
        })
    }
}
