//! Restores from the folder. Several threads each read, verify and scatter a block, while the caller
//! waits under the deadline.
//!
//! With a GPU, a block is read straight into the pinned RAM pool and scattered from there. So its
//! rows are copied once in host memory, and never come back over the bus.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::{FAILED, Restore};
use crate::folder::BlockFile;
use crate::kernels::Cell;
use crate::pool::{Extent, Pool};
use crate::store::tier_view::TierView;
use crate::store::{Lookup, Piece, Store};
use crate::tier::{Access, Deadline, OpenBlock, Tier};
use crate::{KvCache, Prefix, Rows, Token, parallel};

/// With less to read than this, a thread costs more than it saves.
const BYTES_PER_THREAD: usize = 1 << 20;

/// All that the reading threads use, since they may outlive the call.
struct Read {
    pieces: Vec<Piece>,
    prefix: Prefix,
    cache: KvCache,
    cells: Vec<Cell>,
    start: usize,
    shift: i32,
    /// Threads hold this while they use the cells or a driver, and never over a file call.
    is_awaited: RwLock<bool>,
    /// For each piece, the position up to which its cells are filled.
    filled: Mutex<Vec<usize>>,
}

/// The RAM pool, where the first piece's block goes on from what that has.
struct Promotion {
    view: TierView,
    access: Mutex<Access>,
}

impl Restore<'_> {
    /// An error is the position at which the rows end early.
    pub(super) fn read_from_folder(&self, pieces: &[Piece]) -> Result<(), usize> {
        let (Some(first), Some(last)) = (pieces.first(), pieces.last()) else { return Ok(()) };
        let Range { start, end } = first.positions.start..last.positions.end;
        let read = Arc::new(Read {
            pieces: pieces.into(),
            prefix: self.prefix.clone(),
            cache: self.cache.alias(),
            cells: self.cells[start - self.start..end - self.start].into(),
            start,
            shift: self.shift,
            is_awaited: true.into(),
            filled: Vec::from_iter(pieces.iter().map(|piece| piece.positions.start)).into(),
        });
        let bytes = self.cache.shape(end - start).bytes();
        let theirs = Arc::clone(&read);
        let run = move |store: &Store, deadline: &Deadline| theirs.run(store, bytes, deadline);
        self.store.read(bytes, self.store.compute_cost(end - start), run);
        // From here on the cells are the caller's again, and the KV cache may be freed.
        *read.is_awaited.write() = false;
        let filled = read.filled.lock();
        let short = pieces.iter().zip(&*filled).find(|(piece, end)| **end < piece.positions.end);
        short.map_or(Ok(()), |(_, end)| Err(*end))
    }

    /// A pool may drop a block at any time, which the folder then still has.
    pub(super) fn replace_from_folder(&self, positions: Range<usize>) -> Result<(), usize> {
        let tier = self.store.folder().name();
        let has_folder = self.store.folder().budget() > 0;
        let blocks = has_folder.then(|| self.store.walk_folder(self.prefix, 0, positions.start));
        let blocks = blocks.flatten().into_iter().flatten();
        let pieces = blocks.map(|(block, positions)| Piece { tier, block, positions }).collect();
        let Lookup { pieces, .. } =
            Lookup { pieces, ..Lookup::empty_at(0) }.within(positions.clone());
        self.read_from_folder(&pieces)?;
        let end = pieces.last().map_or(positions.start, |piece| piece.positions.end);
        (end == positions.end).then_some(()).ok_or(end)
    }
}

impl Read {
    /// It goes on behind a damaged block, so that one restore drops all of those.
    fn run(&self, store: &Store, bytes: usize, deadline: &Deadline) {
        let Self { pieces, prefix, cache, cells, start, shift, is_awaited, .. } = self;
        let restore =
            Restore { store, prefix, cache, cells, start: *start, shift: *shift, is_awaited };
        let promotion = cache.gpu().and_then(|_| Promotion::begin(store, prefix, &pieces[0]));
        let bands = cache.bands();
        let read = |index: usize| {
            let piece = &pieces[index];
            let is_wanted = *is_awaited.read();
            let mut file = is_wanted.then(|| store.folder().open_file(piece.block))??;
            piece.is_in(&file, prefix, cache).then_some(())?;
            file.stream(deadline);
            let extent = promotion.as_ref().and_then(|it| it.read(&restore, piece, &file));
            let outcome = match &extent {
                Some(extent) => restore.scatter_block(piece, extent),
                None => store.with_staging(|it| restore.read_pages(piece, &file, &bands, it)),
            };
            self.filled.lock()[index] = outcome.err().unwrap_or(piece.positions.end);
            Some((file.tokens().to_vec(), extent?))
        };
        let blocks = parallel::map_waiting(pieces.len(), bytes / BYTES_PER_THREAD, read);
        if let Some(promotion) = promotion {
            // A block is of no use without its parent.
            for (piece, (tokens, extent)) in
                pieces.iter().zip(blocks.into_iter().map_while(|it| it))
            {
                promotion.keep(prefix, piece, &tokens, extent);
            }
        }
    }
}

impl Promotion {
    fn begin(store: &Store, prefix: &Prefix, first: &Piece) -> Option<Self> {
        let view = store.ram_view()?;
        let held = view.walk(prefix, 0..first.positions.end).last().map_or(0, |(_, it)| it.end);
        let access = (held == first.block.start).then(|| view.touch_prefix(prefix, held))?;
        Some(Self { view, access: access.into() })
    }

    fn pool(&self) -> Option<&Pool> {
        self.view.pools().next()
    }

    /// Reads a whole block into the pool's memory. `None` if there is no room, or it has a flaw.
    fn read(&self, restore: &Restore<'_>, piece: &Piece, file: &BlockFile) -> Option<Extent> {
        let shape = file.shape();
        self.view.can_hold(piece.block.start + shape.rows, restore.cache).then_some(())?;
        let reserve = || self.pool()?.reserve(piece.block, shape.bytes(), &self.access.lock());
        let mut extent = restore.while_awaited(reserve)??;
        let payload = extent.in_host_memory_mut()?;
        for page in 0..shape.pages() {
            let content = &mut payload[shape.page_bytes(page..page + 1)];
            let rows = shape.page_rows(page).len();
            file.read_into(page..page + 1, content, &mut |_| ())?;
            (restore.cache.finite_rows(content, rows) == rows).then_some(())?;
        }
        Some(extent)
    }

    fn keep(&self, prefix: &Prefix, piece: &Piece, tokens: &[Token], extent: Extent) {
        let access = self.access.lock();
        self.pool().map(|pool| pool.insert(prefix.root(), piece.block, tokens, extent, &access));
        // If another thread has put it there meanwhile, it is the parent of the next all the same.
        self.view.touch(piece.block, &access);
    }
}

impl Restore<'_> {
    fn scatter_block(&self, piece: &Piece, extent: &Extent) -> Result<(), usize> {
        let first_row = piece.positions.start - piece.block.start;
        let rows = Rows { payload: extent.payload(), first_row, cells: self.cells_of(piece) };
        let scattered = self.while_awaited(|| self.cache.scatter_all(&[rows], self.shift));
        let scattered =
            scattered.and_then(|it| it.inspect_err(|e| self.cache.warn(FAILED, e)).ok());
        scattered.ok_or(piece.positions.start)
    }
}
