//! Finds and reads the folder's checkpoints.

use std::mem;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use crate::folder::BlockFile;
use crate::store::Store;
use crate::store::cost_model::ComputeCost;
use crate::store::tier_view::TierView;
use crate::tier::{OpenBlock, Tier};
use crate::{KvCache, Prefix, StateFormat, finite, staged};

/// A checkpoint's open file.
pub struct FolderCheckpoint {
    pub position: usize,
    store: Store,
    /// It is `None` once this is dropped.
    file: Option<Arc<Mutex<BlockFile>>>,
    /// Its size, and what computing in its place would take.
    worth: (usize, ComputeCost),
}

impl FolderCheckpoint {
    /// Its payload, verified. A read that is abandoned keeps the buffer that it got.
    pub fn read<'a>(
        &self,
        format: Option<Arc<dyn StateFormat>>,
        staging: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        let file = self.file.clone()?;
        let (bytes, compute_cost) = self.worth;
        // A large buffer's page faults are not the disk's fault.
        staged(staging, bytes)?;
        let mut buffer = mem::take(staging);
        let (buffer, is_read) = self.store.read(bytes, compute_cost, move |_, deadline| {
            let mut file = file.lock();
            file.stream(deadline);
            let is_read = finite::read_checkpoint(&*file, format.as_deref(), &mut buffer).is_some();
            (buffer, is_read)
        })?;
        *staging = buffer;
        staging.get(..bytes).filter(|_| is_read)
    }
}

impl Drop for FolderCheckpoint {
    fn drop(&mut self) {
        self.store.folder().io.close(self.file.take());
    }
}

impl Store {
    /// The folder's latest checkpoint of a prefix at one of the positions, if reading it is faster
    /// than computing up to it from the position before those.
    pub(in crate::store) fn find_folder_checkpoint(
        &self,
        prefix: &Prefix,
        positions: RangeInclusive<usize>,
    ) -> Option<FolderCheckpoint> {
        (self.folder().budget() > 0 && !positions.is_empty()).then_some(())?;
        let first = *positions.start();
        let prefix = prefix.clone();
        let answer = self.call(move |store| store.folder().latest_checkpoint(&prefix, positions));
        self.has_declined_checkpoint.fetch_or(answer.is_none(), Ordering::Relaxed);
        let (position, file) = answer??;
        let worth = (file.shape().bytes(), self.compute_cost(position + 1 - first));
        let file = Some(Arc::new(file.into()));
        let found = FolderCheckpoint { position, store: self.without_gpu(), file, worth };
        let is_worth = self.is_worth_reading(worth.0, worth.1);
        self.has_declined_checkpoint.fetch_or(!is_worth, Ordering::Relaxed);
        is_worth.then_some(found)
    }

    /// Reads the folder's blocks along a prefix, which drops those that are damaged. This is for when
    /// its checkpoint was: no restore reaches them then, and they would spoil the next one too.
    pub fn drop_damaged_blocks(&self, prefix: &Prefix, cache: &KvCache) {
        let prefix = prefix.clone();
        let layout = cache.layout_only();
        self.try_call(move |store| {
            let folder = &store.common.folder;
            let view = TierView::whole(folder.clone());
            let blocks = Vec::from_iter(view.walk(&prefix, 0..prefix.len()));
            store.with_staging(|staging| {
                for block in blocks.into_iter().filter_map(|(id, _)| folder.open(id)) {
                    let is_ours = block.shape().token_bytes == layout.token_bytes();
                    for page in (0..block.shape().pages()).filter(|_| is_ours) {
                        layout.read_finite(&*block, page..page + 1, staging);
                    }
                }
            });
        });
    }
}
