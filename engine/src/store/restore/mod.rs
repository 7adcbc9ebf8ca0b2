//! Restores what a lookup has found. Blocks in pools are scattered from where they lie, all at
//! once. Those in the [`folder`] and in the remote tier are verified on their way.

mod folder;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;

use super::remote::bytes_of;
use super::tier_view::{Shard, TierView};
use super::{Lookup, Piece, Store};
use crate::counters::{self, Counter};
use crate::finite::NOT_FINITE;
use crate::kernels::Cell;
use crate::pool::OpenPoolBlock;
use crate::tier::{MAX_TRANSFERS, OpenBlock, REMOTE, Tier};
use crate::{KvCache, PAGE_ROWS, Prefix, Rows, parallel, staged};

/// How much of a file a device gets at a time. Host memory gets one page, while that is in the
/// processor's cache.
const DEVICE_BYTES: usize = 16 << 20;

const FAILED: &str = "cannot restore rows, so they are computed";

/// A call's arguments.
struct Restore<'a> {
    store: &'a Store,
    prefix: &'a Prefix,
    cache: &'a KvCache,
    cells: &'a [Cell],
    /// The position of the first cell.
    start: usize,
    /// Keys are rotated to lie this many positions later.
    shift: i32,
    /// False once the caller has stopped waiting, and the cells may be gone.
    is_awaited: &'a RwLock<bool>,
}

/// The blocks for one scatter, which all hold the same planes.
struct Batch<'a> {
    planes: &'a KvCache,
    blocks: Vec<(&'a Piece, OpenPoolBlock)>,
}

impl Store {
    /// Fills `cells`, which stand for the lookup's positions. Returns the position up to which that
    /// worked: a block may have been damaged, or dropped from all tiers since the lookup was made.
    /// The cells behind that position get zeros.
    pub fn restore(
        &self,
        lookup: &Lookup,
        prefix: &Prefix,
        cache: &KvCache,
        cells: &[Cell],
    ) -> usize {
        self.restore_shifted(lookup, prefix, cache, cells, 0)
    }

    /// The same, with the keys rotated to lie `shift` positions later.
    pub(super) fn restore_shifted(
        &self,
        lookup: &Lookup,
        prefix: &Prefix,
        cache: &KvCache,
        cells: &[Cell],
        shift: i32,
    ) -> usize {
        let start = lookup.positions.start;
        let is_awaited = &RwLock::new(true);
        let restore = Restore { store: self, prefix, cache, cells, start, shift, is_awaited };
        let (local, remote) =
            lookup.pieces.split_at(lookup.pieces.partition_point(|it| it.tier != REMOTE));
        let (in_pools, in_folder) =
            local.split_at(local.partition_point(|piece| piece.tier != self.folder().name()));
        let end = restore
            .scatter_from_pools(in_pools)
            .and_then(|()| restore.read_from_folder(in_folder))
            .and_then(|()| restore.fetch(remote))
            .map_or_else(|end| end, |()| lookup.positions.end);
        restore.wipe(&cells[end - start..lookup.positions.len()]);
        for Piece { tier, positions, .. } in lookup.within(start..end).pieces {
            counters::add(
                Counter::RestoredBytes(tier),
                cache.shape(positions.len()).bytes() as u64,
            );
        }
        end
    }
}

impl Restore<'_> {
    /// Threads run ahead of a failure, and bands are scattered before their page is verified.
    /// Attention reads free cells too, so nothing of that may stay.
    fn wipe(&self, cells: &[Cell]) {
        let cache = self.cache;
        for cells in cells.chunks(cache.rows_within(DEVICE_BYTES)) {
            self.store.with_staging(|staging| {
                let zeros = staged(staging, cache.shape(cells.len()).bytes())?;
                zeros.fill(0);
                cache.scatter(cells, zeros, 0).ok()
            });
        }
    }

    /// An error is the position at which the rows end early.
    fn scatter_from_pools(&self, pieces: &[Piece]) -> Result<(), usize> {
        let views = self.store.pool_views();
        let mut batches = Vec::<Batch>::new();
        let opened = pieces.iter().try_for_each(|piece| {
            for (shard, block) in self.open_shards(&views, piece).ok_or(piece.positions.start)? {
                let planes = shard.of(self.cache);
                match batches.iter_mut().find(|batch| std::ptr::eq(batch.planes, planes)) {
                    Some(batch) => batch.blocks.push((piece, block)),
                    None => batches.push(Batch { planes, blocks: vec![(piece, block)] }),
                }
            }
            Ok(())
        });
        let rows = pieces.iter().map(|piece| piece.positions.len()).sum();
        let outcomes = parallel::map(batches.len(), self.cache.threads_for(rows), |index| {
            let Batch { planes, blocks } = &batches[index];
            let rows = blocks.iter().map(|(piece, block)| Rows {
                payload: block.extent().payload(),
                first_row: piece.positions.start - piece.block.start,
                cells: self.cells_of(piece),
            });
            planes.scatter_all(&Vec::from_iter(rows), self.shift)
        });
        if let Some(error) = outcomes.into_iter().find_map(Result::err) {
            self.cache.warn(FAILED, &error);
            return Err(self.start);
        }
        let end = pieces.last().map_or(self.start, |piece| piece.positions.end);
        opened.or_else(|start| self.replace_from_folder(start..end))
    }

    fn open_shards<'a>(
        &self,
        views: &'a [TierView],
        piece: &Piece,
    ) -> Option<Vec<(&'a Shard, OpenPoolBlock)>> {
        let open = |shard: &'a Shard| {
            let block = shard.pool.as_ref()?.get(shard.id(piece.block))?;
            piece.is_in(&block, self.prefix, shard.of(self.cache)).then_some((shard, block))
        };
        views.iter().find(|view| view.name() == piece.tier)?.shards.iter().map(open).collect()
    }

    /// Each connection has a thread, which scatters a page while the next one arrives.
    fn fetch(&self, pieces: &[Piece]) -> Result<(), usize> {
        self.store.fetching(pieces, |remote, deadline| {
            let first_failed = AtomicUsize::new(usize::MAX);
            let bands = self.cache.bands();
            let fetch = |index: usize| {
                let piece = &pieces[index];
                // Rows behind a gap are of no use.
                (index < first_failed.load(Relaxed)).then_some(()).ok_or(piece.positions.start)?;
                let bytes = bytes_of(piece, self.cache.token_bytes());
                let block = remote.tier.stream(piece.block, bytes, deadline);
                let outcome = self.read_block(piece, block, &bands);
                outcome.inspect_err(|_| _ = first_failed.fetch_min(index, Relaxed))
            };
            parallel::map_waiting(pieces.len(), MAX_TRANSFERS, fetch).into_iter().collect()
        })
    }

    fn read_block(
        &self,
        piece: &Piece,
        block: Option<Box<dyn OpenBlock>>,
        bands: &[KvCache],
    ) -> Result<(), usize> {
        let block = block.filter(|block| piece.is_in(&**block, self.prefix, self.cache));
        let block = block.ok_or(piece.positions.start)?;
        self.store.with_staging(|staging| self.read_pages(piece, &*block, bands, staging))
    }

    fn read_pages(
        &self,
        piece: &Piece,
        block: &dyn OpenBlock,
        bands: &[KvCache],
        staging: &mut Vec<u8>,
    ) -> Result<(), usize> {
        let cache = self.cache;
        let cells = self.cells_of(piece);
        let step = if cache.in_host_memory() { PAGE_ROWS } else { cache.rows_within(DEVICE_BYTES) };
        let mut filled = 0;
        while filled < cells.len() {
            let position = piece.positions.start + filled;
            let row = position - piece.block.start;
            let count = (step - row % PAGE_ROWS).min(cells.len() - filled);
            let pages = row / PAGE_ROWS..(row + count).div_ceil(PAGE_ROWS);
            // Returns how many rows it has scattered: those before the first that is not finite.
            let scatter = |planes: &KvCache, payload: &[u8], finite_rows: usize| {
                let first_row = row % PAGE_ROWS;
                let cells = &cells[filled..][..finite_rows.saturating_sub(first_row).min(count)];
                let rows = Rows { payload: payload.into(), first_row, cells };
                let scattered = self.while_awaited(|| planes.scatter_all(&[rows], self.shift))?;
                scattered.inspect_err(|error| cache.warn(FAILED, error)).ok().map(|()| cells.len())
            };
            let scattered = match bands {
                [] => cache
                    .read_finite(block, pages, staging)
                    .and_then(|(payload, finite_rows)| scatter(cache, payload, finite_rows)),
                _ => scatter_in_bands(block, pages.start, bands, staging, scatter),
            };
            let scattered = scattered.ok_or(position)?;
            if scattered < count {
                return Err(position + scattered);
            }
            filled += count;
        }
        Ok(())
    }

    /// Keeps the caller from going on until `work` is done. `None` if it has gone on.
    fn while_awaited<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let is_awaited = self.is_awaited.read();
        is_awaited.then(work)
    }

    fn cells_of(&self, piece: &Piece) -> &[Cell] {
        &self.cells[piece.positions.start - self.start..][..piece.positions.len()]
    }
}

/// Scatters each band of a page while it is in the processor's cache, which is before the page is
/// verified. Returns how many rows all bands had.
fn scatter_in_bands(
    block: &dyn OpenBlock,
    page: usize,
    bands: &[KvCache],
    staging: &mut Vec<u8>,
    scatter: impl Fn(&KvCache, &[u8], usize) -> Option<usize>,
) -> Option<usize> {
    let rows = block.shape().page_rows(page).len();
    let sizes = Vec::from_iter(bands.iter().map(|band| band.shape(rows).bytes()));
    let mut finite_rows = rows;
    let mut scattered = 0;
    block.read_slices(page, &sizes, staging, &mut |index, slice| {
        finite_rows = finite_rows.min(bands[index].finite_rows(slice, rows));
        scattered = scatter(&bands[index], slice, finite_rows)?;
        Some(())
    })?;
    if finite_rows < rows {
        block.discard(NOT_FINITE);
    }
    Some(scattered)
}
