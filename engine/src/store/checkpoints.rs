//! Finds, reads, keeps and drops checkpoints, in the RAM pool and all slower tiers.
//!
//! Like blocks they are found by name alone. A search of the pool tries each position from the
//! latest down, so it costs a microsecond for each token that then has to be computed.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Store;
use super::disk::FolderCheckpoint;
use super::remote::RemoteCheckpoint;
use super::tier_view::TierView;
use crate::tier::{OpenBlock, REMOTE, Tier};
use crate::{BlockId, Checkpoint, Prefix, StateFormat, finite};

/// A checkpoint that was found. It stays readable if its tier drops it.
pub struct OpenCheckpoint {
    /// The number of tokens before it.
    pub position: usize,
    /// The name of its tier.
    pub tier: &'static str,
    /// Whether a faster tier lacks it.
    pub is_slow: bool,
    place: Place,
    format: Option<Arc<dyn StateFormat>>,
}

enum Place {
    /// A pool takes nothing but finite values, so this one need not be scanned.
    Pool(Box<dyn OpenBlock>),
    Folder(Box<FolderCheckpoint>),
    Remote(RemoteCheckpoint),
}

impl OpenCheckpoint {
    /// Its payload, verified. One that turns out to be damaged is logged and dropped.
    pub fn read<'a>(&'a self, staging: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        match &self.place {
            Place::Pool(block) => finite::read_checkpoint(&**block, None, staging),
            Place::Folder(found) => found.read(self.format.clone(), staging),
            Place::Remote(found) => found.read(self.format.as_deref(), staging),
        }
    }
}

impl Store {
    /// The latest checkpoint of `prefix` at one of the positions. This counts as a use.
    pub fn find_checkpoint(
        &self,
        prefix: &Prefix,
        positions: RangeInclusive<usize>,
    ) -> Option<OpenCheckpoint> {
        let local = self.find_local_checkpoint(prefix, positions.clone());
        let from = local.as_ref().map_or(*positions.start(), |found| found.position + 1);
        let Some(found) = self.find_remote_checkpoint(prefix, from..=*positions.end()) else {
            return local.inspect(|found| self.queue_checkpoint_at(prefix, found.position));
        };
        let position = found.position();
        let place = Place::Remote(found);
        let format = self.state_format.clone();
        Some(OpenCheckpoint { position, tier: REMOTE, is_slow: true, place, format })
    }

    pub(super) fn find_local_checkpoint(
        &self,
        prefix: &Prefix,
        positions: RangeInclusive<usize>,
    ) -> Option<OpenCheckpoint> {
        let ram = self.current_ram();
        let first = *positions.start().max(&1);
        let last = *positions.end();
        let in_ram = ram.as_ref().and_then(|ram| {
            (first..=last).rev().find_map(|position| {
                let block = ram.shards[0].tier.open(prefix.checkpoint_at(position))?;
                let is_ours = block.tokens() == &prefix.tokens()[position - 1..position];
                is_ours.then(|| (position, ram.name(), Place::Pool(block)))
            })
        });
        let first = in_ram.as_ref().map_or(first, |(position, ..)| position + 1);
        let in_folder = self.find_folder_checkpoint(prefix, first..=last);
        let is_slow = ram.is_some() && in_folder.is_some();
        let in_folder =
            in_folder.map(|it| (it.position, self.folder().name(), Place::Folder(it.into())));
        let (position, tier, place) = in_folder.or(in_ram)?;

        let touch = move |view: TierView, prefix: &Prefix| {
            view.touch(prefix.checkpoint_at(position), &view.touch_prefix(prefix, position));
        };
        ram.into_iter().for_each(|ram| touch(ram, prefix));
        if let Some(folder) = self.folder_view() {
            let prefix = prefix.clone();
            self.try_call(move |_| touch(folder, &prefix));
        }
        Some(OpenCheckpoint { position, tier, is_slow, place, format: self.state_format.clone() })
    }

    /// Whether any tier's budget has room for a checkpoint of this size.
    pub fn can_keep_checkpoint(&self, bytes: usize) -> bool {
        let fits = |limit: u64| bytes as u64 <= limit;
        self.checkpoint_tiers().iter().any(|tier| fits(tier.budget()))
            || self.remote().is_some_and(|remote| fits(remote.tier.max_block_bytes()))
    }

    /// Whether a checkpoint may wait in memory before it is saved: it would wear a disk, and no other
    /// process could use it meanwhile.
    pub fn may_delay_checkpoints(&self) -> bool {
        let folder = self.folder();
        folder.budget() > 0 && self.remote().is_none() && !folder.is_shared()
    }

    /// The view for a model whose checkpoints have about this size.
    pub fn with_checkpoints_of(self, checkpoint_bytes: usize) -> Self {
        Self { checkpoint_bytes, ..self }
    }

    /// The same view, which drops the checkpoints that it reads unless they are finite.
    pub fn with_state_format(self, state_format: Option<Arc<dyn StateFormat>>) -> Self {
        Self { state_format, ..self }
    }

    /// Gives a checkpoint to each tier that lacks it. It is of no use without the blocks before it,
    /// so it never displaces those, and is dropped before them.
    pub fn save_checkpoint(&self, checkpoint: &Checkpoint) {
        if !self.is_cleared(checkpoint.prefix()) {
            self.save_checkpoint_locally(checkpoint);
            self.queue_checkpoint(checkpoint);
        }
    }

    pub(super) fn save_checkpoint_locally(&self, checkpoint: &Checkpoint) {
        let prefix = checkpoint.prefix();
        let block = checkpoint.as_block();
        for tier in self.checkpoint_tiers() {
            let access = TierView::whole(tier.clone()).touch_prefix(prefix, prefix.len());
            if tier.open(block.id).is_none() {
                self.report(tier.put(&block, &access));
            }
        }
    }

    /// Drops a checkpoint that another has superseded.
    pub fn remove_checkpoint(&self, id: BlockId) {
        for tier in self.checkpoint_tiers() {
            self.report(tier.remove(id));
        }
        self.queue_removal(id);
    }

    /// llama.cpp takes a state from host memory, so one in a GPU's pool would cross the bus twice.
    pub(super) fn checkpoint_tiers(&self) -> Vec<Arc<dyn Tier>> {
        self.host_views().map(|view| Arc::clone(&view.shards[0].tier)).collect()
    }
}
