//! Restores from the folder. Several threads each read, verify and scatter a block, while the caller
//! waits under the deadline.
//!
//! With a GPU, each thread reads a few pages at a time into pinned memory that the RAM pool lends, so
//! rows are copied once in host memory. The pool gets its own copy later: growing it by a whole prompt
//! would take three times as long as the restore.

use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, RwLock};

use super::{FAILED, Restore};
use crate::folder::BlockFile;
use crate::kernels::Cell;
use crate::pool::Pool;
use crate::store::{Lookup, Piece, Store};
use crate::tier::{Deadline, MAX_TRANSFERS, OpenBlock, Tier};
use crate::{KvCache, PAGE_ROWS, Prefix, Rows};

/// With less to read than this, a thread costs more than it saves.
const BYTES_PER_THREAD: usize = 1 << 20;
/// How much a thread reads for a GPU at a time.
const SLICE_BYTES: usize = 4 << 20;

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
    /// The first piece that no thread has taken.
    next: AtomicUsize,
    /// For each piece, the position up to which its cells are filled.
    filled: Mutex<Vec<usize>>,
}

impl Restore<'_> {
    /// An error is the position at which the rows end early.
    pub(super) fn read_from_folder(&self, pieces: &[Piece]) -> Result<(), usize> {
        let (Some(first), Some(last)) = (pieces.first(), pieces.last()) else { return Ok(()) };
        let Range { start, end } = first.positions.start..last.positions.end;
        let pieces = self.slice(pieces);
        let read = Arc::new(Read {
            prefix: self.prefix.clone(),
            cache: self.cache.alias(),
            cells: self.cells[start - self.start..end - self.start].into(),
            start,
            shift: self.shift,
            is_awaited: true.into(),
            next: AtomicUsize::new(0),
            filled: Vec::from_iter(pieces.iter().map(|piece| piece.positions.start)).into(),
            pieces,
        });
        let bytes = self.cache.shape(end - start).bytes();
        let theirs = Arc::clone(&read);
        let threads = (bytes / BYTES_PER_THREAD).min(read.pieces.len()).min(MAX_TRANSFERS);
        let run = move |store: &Store, deadline: &Deadline| {
            let view = store.without_gpu();
            let deadline = deadline.clone();
            store.folder().io.share(threads, move || theirs.run(&view, &deadline));
        };
        self.store.read(bytes, self.store.compute_cost(end - start), run);
        // From here on the cells are the caller's again, and the KV cache may be freed.
        *read.is_awaited.write() = false;
        let filled = read.filled.lock();
        let short =
            read.pieces.iter().zip(&*filled).find(|(piece, end)| **end < piece.positions.end);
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
    fn run(&self, store: &Store, deadline: &Deadline) {
        let Self { pieces, prefix, cache, cells, start, shift, is_awaited, .. } = self;
        let restore =
            Restore { store, prefix, cache, cells, start: *start, shift: *shift, is_awaited };
        let ram = cache.gpu().and_then(|_| store.ram_view());
        let pinned = ram.as_ref().and_then(|ram| ram.pools().next());
        let bands = cache.bands();
        let read = |index: usize| {
            let piece = &pieces[index];
            let is_wanted = *is_awaited.read();
            let mut file = is_wanted.then(|| store.folder().open_file(piece.block))??;
            piece.is_in(&file, prefix, cache).then_some(())?;
            file.stream(deadline);
            let outcome = match pinned.and_then(|pool| restore.read_pinned(piece, &file, pool)) {
                Some(()) => Ok(()),
                None => store.with_staging(|it| restore.read_pages(piece, &file, &bands, it)),
            };
            self.filled.lock()[index] = outcome.err().unwrap_or(piece.positions.end);
            Some(())
        };
        let claimed = iter::repeat_with(|| self.next.fetch_add(1, Ordering::Relaxed));
        for index in claimed.take_while(|index| *index < pieces.len()) {
            read(index);
        }
    }
}

impl Restore<'_> {
    /// For a GPU, cuts pieces between their pages, so that a short batch keeps all threads busy too.
    fn slice(&self, pieces: &[Piece]) -> Vec<Piece> {
        if self.cache.gpu().is_none() {
            return pieces.into();
        }
        let step = self.cache.rows_within(SLICE_BYTES);
        let mut slices = Vec::new();
        for piece @ Piece { block, positions: Range { start, end }, .. } in pieces {
            let first_page = start - (start - block.start) % PAGE_ROWS;
            for from in (first_page..*end).step_by(step) {
                slices
                    .push(Piece { positions: from.max(*start)..(from + step).min(*end), ..*piece });
            }
        }
        slices
    }

    /// `None` if the pool has no room, or the rows have a flaw.
    fn read_pinned(&self, piece: &Piece, file: &BlockFile, pool: &Pool) -> Option<()> {
        let shape = file.shape();
        let first_row = piece.positions.start - piece.block.start;
        let pages = first_row / PAGE_ROWS..(first_row + piece.positions.len()).div_ceil(PAGE_ROWS);
        let mut extent =
            self.while_awaited(|| pool.lend(shape.page_bytes(pages.clone()).len()))??;
        let mut rest = extent.in_host_memory_mut()?;
        for page in pages {
            let content = rest.split_off_mut(..shape.page_bytes(page..page + 1).len())?;
            let rows = shape.page_rows(page).len();
            file.read_into(page..page + 1, content, &mut |_| ())?;
            (self.cache.finite_rows(content, rows) == rows).then_some(())?;
        }
        let first_row = first_row % PAGE_ROWS;
        let rows = Rows { payload: extent.payload(), first_row, cells: self.cells_of(piece) };
        let scattered = self.while_awaited(|| self.cache.scatter_all(&[rows], self.shift))?;
        scattered.inspect_err(|error| self.cache.warn(FAILED, error)).ok()
    }
}
