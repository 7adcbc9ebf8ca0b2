//! Has the system load the files that a restore is about to read.
//!
//! They go to the page cache, without a copy. So a read ahead that is wrong or late holds no memory
//! of ours, and nothing waits for it.

use std::ops::Range;

use parking_lot::Mutex;

use crate::folder::{BlockFile, Folder};
use crate::store::tier_view::TierView;
use crate::store::{Lookup, Store};
use crate::tier::{MAX_TRANSFERS, Tier};
use crate::{BlockId, Prefix, parallel};

/// Fewer rows than this are read as soon as they could be asked for.
const MIN_ROWS: usize = 256;

impl Store {
    /// Starts to load what the folder has of a whole prompt from a row on, and the RAM pool lacks.
    /// With checkpoints that includes the latest.
    pub fn start_reading_prompt(&self, prefix: Prefix, from: usize, has_checkpoints: bool) {
        let rows = prefix.len().saturating_sub(from);
        if rows >= MIN_ROWS
            && self.folder().budget() > 0
            && self.is_worth_reading(rows * self.token_bytes, self.compute_cost(rows))
        {
            let store = self.without_gpu();
            let load = move || store.load_files(&prefix, from, has_checkpoints, || true);
            self.folder().io.try_start(load);
        }
    }

    /// Starts to load the files of a lookup, unless its whole prompt may be on its way.
    pub fn start_reading(&self, lookup: &Lookup) {
        let folder = self.common.folder.clone();
        let pieces = lookup.pieces.iter().filter(|piece| piece.tier == folder.name());
        let rows: usize = pieces.clone().map(|piece| piece.positions.len()).sum();
        if rows >= MIN_ROWS && !folder.io.is_busy() {
            let blocks = Vec::from_iter(pieces.map(|piece| piece.block));
            self.folder().io.try_start(move || load(open_all(&folder, blocks.into_iter())));
        }
    }

    /// Loads a prefix's files from a row on that the RAM pool lacks, while `go_on` says so.
    pub(in crate::store) fn load_files(
        &self,
        prefix: &Prefix,
        from: usize,
        has_checkpoints: bool,
        go_on: impl Fn() -> bool + Sync,
    ) {
        let folder = &self.common.folder;
        let in_ram = self.ram_view().and_then(|ram| ram.walk(prefix, 0..prefix.len()).last());
        let from = in_ram.map_or(from, |(_, rows)| from.max(rows.end));
        if from >= prefix.len() {
            return;
        }
        // A restore reads the checkpoint first, and no row behind it.
        let checkpoint = has_checkpoints.then(|| {
            let latest = folder.latest_checkpoint(prefix, from + 1..=prefix.len());
            latest.map_or((0, None), |(position, file)| (position, Some(file)))
        });
        let (end, checkpoint) = checkpoint.unwrap_or((prefix.len(), None));
        let view = TierView::whole(folder.clone());
        let is_wanted = |(id, rows): (BlockId, Range<usize>)| (rows.end > from).then_some(id);
        let blocks = view.walk(prefix, 0..end).filter_map(is_wanted).take_while(|_| go_on());
        load(checkpoint.into_iter().chain(open_all(folder, blocks)));
    }
}

fn open_all(
    folder: &Folder,
    blocks: impl Iterator<Item = BlockId> + Send,
) -> impl Iterator<Item = BlockFile> + Send {
    blocks.filter_map(|id| folder.open_file(id))
}

/// Loads several files at a time, in order. It takes no thread if the system has them all.
fn load(files: impl Iterator<Item = BlockFile> + Send) {
    let mut cold = files.filter(|file| !file.is_cached()).peekable();
    if cold.peek().is_some() {
        let cold = Mutex::new(cold);
        let next = || cold.lock().next();
        parallel::map_waiting(MAX_TRANSFERS, MAX_TRANSFERS, |_| {
            std::iter::from_fn(next).for_each(|file| _ = file.load());
        });
    }
}
