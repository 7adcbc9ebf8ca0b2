//! Queues jobs for the remote writer: saves, uses and prefetches. Nothing here waits for the
//! network.

use std::ops::Range;
use std::sync::Arc;

use super::lookup::{Purpose, chunks};
use super::queue::Job;
use crate::counters::{self, Counter};
use crate::store::Store;
use crate::tier::{REMOTE, Tier};
use crate::{BlockId, Checkpoint, KvCache, Prefix, staged};

impl Store {
    /// Has the remote writer copy to the local tiers what they lack of a prefix.
    pub fn prefetch_remote(&self, prefix: &Prefix, cache: &KvCache, has_checkpoints: bool) {
        if let Some(remote) = self.remote().filter(|it| it.tier.is_available()) {
            let prefix = prefix.clone();
            let layout = cache.layout_only().into();
            let most_bytes = self.sample(prefix.checkpoint_at(0)).most_bytes;
            let checkpoint_bytes = has_checkpoints.then_some(most_bytes);
            let format = self.state_format.clone();
            remote.queue.push(Job::Prefetch { prefix, layout, checkpoint_bytes, format });
        }
    }

    /// Queues rows that were just saved locally. The remote writer reads them from there.
    /// Only those that found no room are taken from `copy_out`.
    pub(in crate::store) fn queue_rows(
        &self,
        prefix: &Prefix,
        range: Range<usize>,
        cache: &KvCache,
        copy_out: impl Fn(Range<usize>, &mut [u8]) -> bool,
    ) {
        let Some(remote) = self.remote().filter(|_| !range.is_empty() && !self.is_cleared(prefix))
        else {
            return;
        };
        // Drop the jobs that a clear covers, or `carries` would count on rows that are never sent.
        let clears = self.follow_clears();
        remote.queue.retain(|job| !job.is_covered_by(&clears));
        let prefix = Arc::new(prefix.clone());
        let layout = Arc::new(cache.layout_only());
        let push = |positions, carried| {
            let prefix = Arc::clone(&prefix);
            let layout = Arc::clone(&layout);
            remote.queue.push(Job::Rows { prefix, positions, layout, carried });
        };
        let ends = self.host_views().filter_map(|view| {
            view.walk(&prefix, 0..range.end).last().map(|(_, positions)| positions.end)
        });
        let not_local = ends.fold(range.start, usize::max)..range.end;
        // Other processes wait for the folder, so its writes never wait for the store.
        let wait_on = (self.folder().budget() == 0).then_some(&remote.tier);
        for chunk in chunks(not_local.clone()) {
            let rows = chunk.start.max(not_local.start)..chunk.end;
            let is_there =
                remote.lookup_cache.lock().get(&prefix, rows.end, Purpose::Write).is_some();
            if is_there || remote.queue.carries(&prefix, &rows) {
                continue;
            }
            let bytes = cache.shape(rows.len()).bytes();
            let mut payload = Vec::new();
            if !remote.queue.has_room(bytes, wait_on) {
                counters::add(Counter::DroppedWrites(REMOTE), 1);
            } else if staged(&mut payload, bytes).is_some_and(|it| copy_out(rows.clone(), it)) {
                push(rows, Some(payload));
            }
        }
        push(range, None);
    }

    /// Marks the remote blocks of a prefix's first rows as used.
    pub(in crate::store) fn touch_remote(&self, prefix: &Prefix, len: usize, cache: &KvCache) {
        if let Some(remote) = self.remote() {
            let prefix = prefix.clone().into();
            let layout = cache.layout_only().into();
            remote.queue.push(Job::Rows { prefix, positions: 0..len, layout, carried: None });
        }
    }

    /// Queues a checkpoint that was just saved locally.
    pub(in crate::store) fn queue_checkpoint(&self, checkpoint: &Checkpoint) {
        let Some(remote) = self.remote() else { return };
        let is_here = self.checkpoint_tiers().iter().any(|it| it.open(checkpoint.id()).is_some());
        let wait_on = (self.folder().budget() == 0).then_some(&remote.tier);
        if !is_here && !remote.queue.has_room(checkpoint.bytes_in_memory(), wait_on) {
            return counters::add(Counter::DroppedWrites(REMOTE), 1);
        }
        let carried = (!is_here).then(|| checkpoint.payload().into());
        remote.queue.push(Job::Checkpoint {
            prefix: checkpoint.prefix().clone(),
            carried,
            format: None,
        });
    }

    /// Queues a local checkpoint that is in use.
    pub(in crate::store) fn queue_checkpoint_at(&self, prefix: &Prefix, position: usize) {
        if let Some(remote) = self.remote() {
            let mut prefix = prefix.clone();
            prefix.truncate(position);
            let format = self.state_format.clone();
            remote.queue.push(Job::Checkpoint { prefix, carried: None, format });
        }
    }

    pub(in crate::store) fn queue_removal(&self, id: BlockId) {
        self.remote().inspect(|remote| remote.queue.push(Job::Remove(id)));
    }
}
