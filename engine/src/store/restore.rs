//! Runs a plan. Blocks in pools are scattered from where they lie, all at once. Those in the folder
//! are read into staging and verified first.

use std::ops::Range;

use super::level::{Level, Share};
use super::{Piece, Plan, Store};
use crate::kernels::Cell;
use crate::pool::OpenPoolBlock;
use crate::tier::{OpenBlock, Tier};
use crate::{KvCache, PAGE_ROWS, Prefix, Rows, parallel};

/// How much of a file a device gets at a time. Host memory gets one page, while that is in the
/// processor's cache.
const DEVICE_BYTES: usize = 16 << 20;

/// With less work than this, a thread costs more than it saves.
const BYTES_PER_THREAD: usize = 4 << 20;

const FAILED: &str = "cannot restore rows, so they are computed";

/// A call's arguments.
struct Restore<'a> {
    store: &'a Store,
    prefix: &'a Prefix,
    cache: &'a KvCache,
    cells: &'a [Cell],
    /// The position of the first cell.
    start: usize,
    /// Keys are turned to lie this many positions later.
    shift: i32,
}

/// The blocks for one scatter, which all hold the same planes.
struct Batch<'a> {
    planes: &'a KvCache,
    blocks: Vec<(&'a Piece, OpenPoolBlock)>,
}

impl Store {
    /// Fills `cells`, which stand for the plan's positions. Returns the position up to which that
    /// worked: a block may have been damaged, or dropped from all tiers since the plan was made.
    pub fn restore(&self, plan: &Plan, prefix: &Prefix, cache: &KvCache, cells: &[Cell]) -> usize {
        self.restore_shifted(plan, prefix, cache, cells, 0)
    }

    /// The same, with the keys turned to lie `shift` positions later.
    pub(super) fn restore_shifted(
        &self,
        plan: &Plan,
        prefix: &Prefix,
        cache: &KvCache,
        cells: &[Cell],
        shift: i32,
    ) -> usize {
        let start = plan.positions.start;
        let restore = Restore { store: self, prefix, cache, cells, start, shift };
        let in_pools = plan.pieces.partition_point(|piece| piece.tier != self.folder().name());
        let (in_pools, in_folder) = plan.pieces.split_at(in_pools);
        restore
            .scatter_from_pools(in_pools)
            .and_then(|()| restore.read_from_folder(in_folder))
            .map_or_else(|end| end, |()| plan.positions.end)
    }
}

impl Restore<'_> {
    /// An error is the position at which the rows end early.
    fn scatter_from_pools(&self, pieces: &[Piece]) -> Result<(), usize> {
        let levels = self.store.levels();
        let mut batches = Vec::<Batch>::new();
        let opened = pieces.iter().try_for_each(|piece| {
            for (share, block) in self.open_shares(&levels, piece).ok_or(piece.positions.start)? {
                let planes = share.of(self.cache);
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

    /// A pool may drop a block at any time, which the folder then still has.
    fn replace_from_folder(&self, positions: Range<usize>) -> Result<(), usize> {
        let (levels, tier) = (self.store.levels(), self.store.folder().name());
        let folder = levels.iter().find(|level| level.name() == tier).ok_or(positions.start)?;
        let blocks = folder.walk(self.prefix, 0..positions.end);
        let pieces = blocks.map(|(block, positions)| Piece { tier, block, positions }).collect();
        let Plan { pieces, .. } = Plan { positions: 0..0, pieces }.within(positions.clone());
        self.read_from_folder(&pieces)?;
        let end = pieces.last().map_or(positions.start, |piece| piece.positions.end);
        (end == positions.end).then_some(()).ok_or(end)
    }

    fn open_shares<'a>(
        &self,
        levels: &'a [Level],
        piece: &Piece,
    ) -> Option<Vec<(&'a Share, OpenPoolBlock)>> {
        let open = |share: &'a Share| {
            let block = share.tier.as_pool()?.get(share.id(piece.block))?;
            self.supplies(&block, piece, share.of(self.cache)).then_some((share, block))
        };
        levels.iter().find(|level| level.name() == piece.tier)?.shares.iter().map(open).collect()
    }

    /// An error is the position at which the rows end early.
    fn read_from_folder(&self, pieces: &[Piece]) -> Result<(), usize> {
        let rows = pieces.iter().map(|piece| piece.positions.len()).sum();
        let threads = self.cache.shape(rows).bytes() / BYTES_PER_THREAD;
        let outcomes = parallel::map(pieces.len(), threads, |index| {
            self.store.with_staging(|staging| self.read_file(&pieces[index], staging))
        });
        outcomes.into_iter().collect()
    }

    fn read_file(&self, piece: &Piece, staging: &mut Vec<u8>) -> Result<(), usize> {
        let (cache, cells) = (self.cache, self.cells_of(piece));
        let block = self.store.folder().open(piece.block);
        let block = block.filter(|block| self.supplies(&**block, piece, cache));
        let block = block.ok_or(piece.positions.start)?;

        let step = if cache.in_host_memory() { PAGE_ROWS } else { cache.rows_within(DEVICE_BYTES) };
        let mut filled = 0;
        while filled < cells.len() {
            let position = piece.positions.start + filled;
            let row = position - piece.block.start;
            let count = (step - row % PAGE_ROWS).min(cells.len() - filled);
            let pages = row / PAGE_ROWS..(row + count).div_ceil(PAGE_ROWS);
            let payload = block.read(pages, staging).ok_or(position)?.into();
            let rows =
                Rows { payload, first_row: row % PAGE_ROWS, cells: &cells[filled..][..count] };
            let scattered = cache.scatter_all(&[rows], self.shift);
            scattered.inspect_err(|error| cache.warn(FAILED, error)).or(Err(position))?;
            filled += count;
        }
        Ok(())
    }

    /// A plan holds no blocks open, as a long one would use up the host's descriptors. So a name
    /// may stand for another block by now.
    fn supplies(&self, block: &dyn OpenBlock, piece: &Piece, planes: &KvCache) -> bool {
        let matched = self.prefix.matching(piece.block.start, block.tokens());
        block.shape().token_bytes == planes.token_bytes()
            && piece.block.start + matched >= piece.positions.end
    }

    fn cells_of(&self, piece: &Piece) -> &[Cell] {
        &self.cells[piece.positions.start - self.start..][..piece.positions.len()]
    }
}
